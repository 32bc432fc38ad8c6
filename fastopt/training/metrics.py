"""Parsing and averaging of the losses and metrics that `loss_and_grad` and `evaluate` return."""

import math
import re
from collections.abc import Mapping

import numpy as np

from fastopt._core.validation import check_number

type Metrics = dict[str, float]

_FLOAT_TYPES = float, np.floating
_RESERVED_NAMES = re.compile(r"seconds|lr(_\d+)?|val_.*")


class WeightedMeans:
    """Accumulates a weighted mean for each metric. A batch may omit metrics."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = {}  # [sum of value * weight, sum of weight]

    def add(self, metrics: Metrics, weight: float) -> None:
        for name, value in metrics.items():
            sums = self._sums.get(name) or self._sums.setdefault(name, [0.0, 0.0])
            if weight:  # an empty batch has weight 0 and may have a NaN mean
                sums[0] += value * weight
                sums[1] += weight

    def compute_means(self) -> Metrics:
        return {name: total / weight if weight else math.nan for name, (total, weight) in self._sums.items()}


def parse_loss_and_grad(result: object) -> tuple[float, object, Metrics]:
    """Return the loss, the gradients and the other metrics in the `result` of `loss_and_grad`."""
    if not isinstance(result, (tuple, list)) or len(result) not in (2, 3):
        raise TypeError(
            "loss_and_grad must return a pair (loss, grads), or (loss, grads, metrics), "
            f"not this {type(result).__name__}"
        )
    if len(result) == 2 and isinstance(result[0], _FLOAT_TYPES):
        return float(result[0]), result[1], {}
    metrics = parse_metrics(result[0] if len(result) == 2 else (result[0], result[2]), "loss_and_grad")
    if "loss" not in metrics:
        raise ValueError(f"the dict from loss_and_grad needs a 'loss'; its keys are {list(metrics)}")
    for name in metrics:
        if not isinstance(name, str) or _RESERVED_NAMES.fullmatch(name):
            raise ValueError(f"the history cannot store a training metric named {name!r}; rename it")
    return metrics.pop("loss"), result[1], metrics


def parse_metrics(result: object, function_name: str) -> Metrics:
    """Convert a loss, a dict of metrics, or a pair `(loss, metrics)` to a dict of floats."""
    if isinstance(result, tuple) and len(result) == 2:
        loss, metrics = result
        if not isinstance(metrics, Mapping):
            raise TypeError(
                f"the metrics from {function_name} must be a dict, not a {type(metrics).__name__}"
            )
        result = {"loss": None, **metrics} | {"loss": loss}  # the loss comes first, and overrides a metric
    return {
        name: float(value) if isinstance(value, _FLOAT_TYPES) else _to_float(value, name, function_name)
        for name, value in (result.items() if isinstance(result, Mapping) else [("loss", result)])
    }


def _to_float(value: object, name: str, function_name: str) -> float:
    description = f"the {name} from {function_name}"
    if shape := getattr(value, "shape", ()):
        raise TypeError(f"{description} must be a number, not an array of shape {shape}")
    return check_number(description, value)
