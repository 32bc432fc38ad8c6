"""A classifier's labels: binarizing them quickly, and weighting their classes."""

from typing import Any

import numpy as np
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.validation import validate_data

from fastopt._core.dtypes import Array


def validate_labelled_input(
    model: Any, x: Any, y: Any, incremental: bool, reset: bool
) -> tuple[Any, Array] | None:
    """Return the result of scikit-learn's `_validate_input`, without its six inspections of all labels.

    The result is None unless `y` is a valid vector of integers, booleans or strings. scikit-learn then
    handles it, with its own errors and warnings.
    """
    if getattr(y, "ndim", None) != 1 or getattr(getattr(y, "dtype", None), "kind", None) not in tuple(
        "biuUO"
    ):
        return None
    x, y = validate_data(
        model,
        x,
        y,
        accept_sparse=["csr", "csc"],
        multi_output=True,
        dtype=(np.float64, np.float32),
        reset=reset,
    )
    if y.dtype.kind == "O" and set(map(type, y)) == {str}:
        y = y.astype(str)
    if y.dtype.kind not in "biuU":
        return None
    classes = np.array(list(np.unique(y)))  # The list narrows a string dtype to the longest label.
    if len(y) > 20 and 2 * len(classes) > len(y):  # scikit-learn warns that this resembles a regression.
        return None
    if not (hasattr(model, "classes_") and (model.warm_start or incremental)):
        binarizer = model._label_binarizer = LabelBinarizer()
        binarizer.y_type_, binarizer.sparse_input_ = "multiclass" if len(classes) > 2 else "binary", False
        model.classes_ = binarizer.classes_ = classes
    elif _are_classes_accepted(model, set(classes.tolist())):
        classes = model._label_binarizer.classes_
    else:
        return None
    columns = np.arange(len(classes)) if len(classes) > 2 else 1
    return x, np.searchsorted(classes, y)[:, None] == columns


def _are_classes_accepted(model: Any, classes: set[object]) -> bool:
    known_classes = set(model._label_binarizer.classes_.tolist())
    return model._label_binarizer.y_type_ in ("binary", "multiclass") and (
        classes == known_classes if model.warm_start else classes <= known_classes
    )


def apply_class_weight(model: Any, y: Array, sample_weight: Array | None) -> Array | None:
    """Return `sample_weight` times the weight of each row's class. `y` has the binarized labels."""
    if model.class_weight is None:
        return sample_weight
    if model._label_binarizer.y_type_ not in ("binary", "multiclass"):
        raise ValueError("class_weight does not support multilabel targets; pass sample_weight instead")
    indices = y.argmax(axis=1) if y.shape[1] > 1 else y[:, 0].astype(np.intp)
    if model.class_weight == "balanced":
        totals = np.bincount(indices, sample_weight)
        weights = np.divide(
            totals.sum() / np.count_nonzero(totals), totals, np.zeros(len(totals)), where=totals != 0
        )
    else:
        weights = compute_class_weight(model.class_weight, classes=model.classes_, y=model.classes_)
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise ValueError(f"class_weight must be finite, non-negative and not all 0, not {model.class_weight}")
    row_weights: Array = weights[indices] if sample_weight is None else weights[indices] * sample_weight
    return row_weights.astype(model.coefs_[0].dtype)
