"""Converts the return values of the user's functions to a score and metrics."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from .errors import InvalidReturnError, NonFiniteScoreError
from .space.descriptions import describe

Metrics = dict[str, Any]


def parse_score(returned: object, metric: str | None) -> tuple[float, Metrics]:
    """Return the score, and all the values if `returned` is a dict in which `metric` is the score's key."""
    if (type(returned) is float or type(returned) is int) and math.isfinite(returned):
        return float(returned), {}
    metrics = {}
    if isinstance(returned, Mapping):
        if metric not in returned:
            problem = "a dict" if metric is None else f"a dict without {metric!r}"
            raise InvalidReturnError(f"the score is {problem}: pass one of {list(returned)} as metric=")
        returned, metrics = returned[metric], convert_metrics(returned)
    if (score := _convert_to_float(returned)) is None:
        shape = getattr(returned, "shape", ())
        actual = f"an array of shape {tuple(shape)}" if shape else type(returned).__name__
        raise InvalidReturnError(f"the score must be one number, or a dict with metric=, not {actual}")
    if not math.isfinite(score):
        error = NonFiniteScoreError(f"the score is {score}")
        error.metrics = metrics
        raise error
    return score, metrics


def convert_metrics(values: Mapping[Any, object]) -> Metrics:
    """Return `values` as plain data: scalars become numbers, and other objects become descriptions."""
    metrics = {}
    for name, value in values.items():
        number = None if isinstance(value, numbers.Integral) else _convert_to_float(value)
        metrics[str(name)] = describe(value) if number is None else number
    return metrics


def _convert_to_float(value: Any) -> float | None:
    """Convert a real number, or an array or tensor of one element. Return None for anything else."""
    if (shape := getattr(value, "shape", None)) is not None:
        if math.prod(shape) != 1 or not hasattr(value, "item"):
            return None
        value = math.nan if isinstance(value, np.ndarray) and np.ma.is_masked(value) else value.item()
    return float(value) if hasattr(value, "__float__") else None
