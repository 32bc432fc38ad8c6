"""Print the test log loss and fit time of docs/sklearn.md's configuration and its peers on three tables."""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import neural_network
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler, TargetEncoder

from fastopt.sklearn import MLPClassifier

TABLES = {
    "adult": ("adult-train.csv", lambda target: target == ">50K"),
    "mammography": ("mammography.csv", lambda target: target == "'1'"),
    "wine": ("winequality-white.csv", lambda target: target >= 6),
}
SEEDS = (0, 1, 2)  # The configuration was chosen on the seeds 100 to 102.
BLAS_SPIN_SECONDS = 0.15


def load_table(path, binarize):
    """Read a CSV file, gzipped or not, that has no header and its target in the last column."""
    table = pd.read_csv(path if path.exists() else f"{path}.gz", header=None, skipinitialspace=True)
    x = table.iloc[:, :-1].rename(columns=str)
    return x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category")), binarize(table.iloc[:, -1])


def create_pipeline(model, seed, encoding="target"):
    """Standardize the numeric columns, and add a target encoding of all columns or one-hot categories."""
    if encoding == "target":
        folds = StratifiedKFold(shuffle=True, random_state=seed)
        encoder = make_pipeline(TargetEncoder(smooth=10, cv=folds), StandardScaler()), make_column_selector()
    else:
        one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        encoder = one_hot, make_column_selector(dtype_exclude="number")
    scaler = StandardScaler(), make_column_selector(dtype_include="number")
    return make_pipeline(make_column_transformer(scaler, encoder), FunctionTransformer(np.float32), model)


def create_models(seed):
    shared_arguments = {"hidden_layer_sizes": (64, 64), "early_stopping": True, "random_state": seed}
    ensemble = MLPClassifier(
        learning_rate_init=0.01,
        dropout=0.1,
        n_estimators=4,
        scoring="neg_log_loss",
        n_iter_no_change=5,
        **shared_arguments,
    )
    return {
        "fastopt, target encoding": create_pipeline(ensemble, seed),
        "fastopt, one-hot": create_pipeline(clone(ensemble), seed, "one-hot"),
        "scikit-learn, target encoding": create_pipeline(
            neural_network.MLPClassifier(**shared_arguments), seed
        ),
        "scikit-learn, one-hot": create_pipeline(
            neural_network.MLPClassifier(**shared_arguments), seed, "one-hot"
        ),
        "HistGradientBoosting": HistGradientBoostingClassifier(random_state=seed),
    }


def evaluate_models(x, y):
    """Return each model's mean test log loss, and the mean seconds of its fit with the encoding."""
    results = {}
    for seed in SEEDS:
        train_x, test_x, train_y, test_y = train_test_split(
            x, y, test_size=0.2, stratify=y, random_state=seed
        )
        for name, model in create_models(seed).items():
            time.sleep(BLAS_SPIN_SECONDS)
            start = time.perf_counter()
            model.fit(train_x, train_y)
            seconds = time.perf_counter() - start
            results.setdefault(name, []).append((log_loss(test_y, model.predict_proba(test_x)), seconds))
    return {name: "{:.4f} in {:.2f} s".format(*np.mean(values, axis=0)) for name, values in results.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="has " + ", ".join(name for name, _ in TABLES.values()))
    directory = parser.parse_args().directory
    results = {
        table: evaluate_models(*load_table(directory / file_name, binarize))
        for table, (file_name, binarize) in TABLES.items()
    }
    print(pd.DataFrame(results).to_string())


if __name__ == "__main__":
    main()
