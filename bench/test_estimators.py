"""The whole `fit` of the scikit-learn estimators, against scikit-learn's own."""

import time
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import datasets, neural_network
from sklearn.exceptions import ConvergenceWarning

import fastopt
from fastopt._runtime.timing import TimedFunction
from image_data import load_digits, load_fashion_mnist
from peaks import BLAS_SPIN_SECONDS, count_step_flops, measure_fma_peak


@cache
def load_data(name):
    if name == "table":
        return datasets.make_classification(10_000, 20, n_informative=12, n_classes=4, random_state=0)
    if name == "sparse":
        x = sparse.random_array((4000, 10_000), density=0.005, format="csr", rng=0)
        return x, (x @ np.random.default_rng(0).normal(size=(10_000, 10))).argmax(axis=1)
    if name == "6,000 of Fashion-MNIST":
        return [array[:6000] for array in load_data("Fashion-MNIST")]
    return (load_digits() if name == "digits" else load_fashion_mnist())[:2]


def create_fit_timer(estimator, x, y, **arguments):
    def fit():
        time.sleep(BLAS_SPIN_SECONDS)
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            estimator(random_state=0, **arguments).fit(x, y)
        return time.perf_counter() - start

    return fit


CASES = {
    "small": ("table", "float32", (64, 64), 64, 20, 10),
    "small-float64": ("table", "float64", (64, 64), 64, 20, 10),
    "defaults": ("table", "float32", (100,), 200, 40, 6),
    "defaults-float64": ("table", "float64", (100,), 200, 40, 6),
    "digits": ("digits", "float64", (100,), 200, 100, None),
    "fashion": ("Fashion-MNIST", "float32", (300, 100), 200, 2, 3),
    "fashion-float64": ("Fashion-MNIST", "float64", (300, 100), 200, 1, 3),
    "fashion-frame": ("Fashion-MNIST in a DataFrame", "float32", (300, 100), 200, 2, 3),
    "wide": ("6,000 of Fashion-MNIST", "float32", (1030, 1010, 140), 48, 1, 9),
    "large-batch": ("Fashion-MNIST", "float32", (256, 128), 4096, 2, None),
    "sparse": ("sparse", "float64", (100,), 200, 3, None),
}


@pytest.mark.parametrize(("data", "dtype", "hidden", "batch", "epochs", "target"), CASES.values(), ids=CASES)
def test_sklearn_fit(compare, data, dtype, hidden, batch, epochs, target):
    x, y = load_data(data.removesuffix(" in a DataFrame"))
    x = x.astype(dtype)
    table = pd.DataFrame(np.asfortranarray(x)) if "DataFrame" in data else x  # by column, as from read_csv
    arguments = {"hidden_layer_sizes": hidden, "batch_size": batch, "max_iter": epochs}
    runs = {
        name: create_fit_timer(module.MLPClassifier, table, y, **arguments)
        for name, module in [("fastopt", fastopt.sklearn), ("scikit-learn", neural_network)]
    }
    if not sparse.issparse(x):  # The limit is the time of the matmuls alone, at the processor's peak.
        operations = count_step_flops([x.shape[1], *hidden, y.max() + 1], epochs * len(x))
        runs["limit"] = lambda: operations * x.itemsize / 4 / measure_fma_peak()
    compare(
        "scikit-learn: the whole fit",
        f"{data}, {dtype}, hidden units {hidden}, batch {batch}, {epochs} epochs",
        {name: TimedFunction(run, self_timed=True) for name, run in runs.items()},
        target=target,
        rounds=3,
    )
