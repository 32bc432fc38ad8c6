"""The validation score of early stopping.

scikit-learn's metrics validate their input on each call, which takes longer than a small network's epoch.
The default scores and the log loss are therefore computed directly.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn import metrics
from sklearn.base import is_classifier
from sklearn.neural_network._base import log_loss

from fastopt._core.dtypes import Array


def _compute_accuracy(y: Array, predictions: Array, sample_weight: Array | None) -> Any:
    if issparse(y):
        return metrics.accuracy_score(y, predictions, sample_weight=sample_weight)
    return float(np.average((y == predictions).reshape(len(y), -1).all(axis=1), weights=sample_weight))


def _compute_r2(y: Array, predictions: Array, sample_weight: Array | None) -> Any:
    variances = np.average((y - np.average(y, 0, sample_weight)) ** 2, 0, sample_weight)
    if y.dtype not in (np.float32, np.float64) or y.shape[1] > 1 or not variances.all():
        return metrics.r2_score(y, predictions, sample_weight=sample_weight)
    return float(1 - np.average((y[:, 0] - predictions) ** 2, weights=sample_weight) / variances[0])


FAST_METRICS: dict[object, Callable[..., Any]] = {
    metrics.accuracy_score: _compute_accuracy,
    metrics.r2_score: _compute_r2,
}


def apply_scorer(model: Any, x: Any, y: Array, sample_weight: Array | None) -> float:
    """Return the score that `model.scoring` selects, or NaN if the weights have diverged."""
    output = model._forward_pass_fast(x, check_input=False)
    if not np.isfinite(output).all():
        return np.nan
    if model.scoring == "neg_log_loss" and is_classifier(model) and y.ndim == 1:
        # Unlike the scorer, this accepts validation rows that lack a rare class.
        is_true_class = y[:, None] == model.classes_[-output.shape[1] :]
        return -float(log_loss(is_true_class, output, sample_weight))
    if not is_classifier(model) and model.n_outputs_ == 1:
        y = y.ravel()
    weight_argument = {} if sample_weight is None else {"sample_weight": sample_weight}
    feature_names = vars(model).pop("feature_names_in_", None)  # `predict` would warn that `x` lacks them.
    try:
        return float(metrics.get_scorer(model.scoring)(model, x, y, **weight_argument))
    finally:
        if feature_names is not None:
            model.feature_names_in_ = feature_names
