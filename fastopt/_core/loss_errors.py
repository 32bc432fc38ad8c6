"""Exceptions of the losses. The kernels detect invalid input, and these functions name the cause."""

from collections.abc import Iterable

import numpy as np

from fastopt._core.dtypes import Array
from fastopt._core.gradients import to_real_array as to_real_array


def make_reduction_error(reduction: object) -> ValueError:
    return ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")


def make_class_axis_error(logits: Array) -> ValueError:
    return ValueError(f"logits has shape {logits.shape}, but its last axis must hold the classes")


def make_target_shape_error(name: str, outputs: Array, targets: Array) -> ValueError:
    return ValueError(
        f"targets has shape {targets.shape}, but {name} has shape {outputs.shape}"
        + _format_reshape_hint(targets, outputs.shape)
    )


def make_class_target_shape_error(logits: Array, targets: Array) -> ValueError:
    return ValueError(
        f"targets has shape {targets.shape}, but logits of shape {logits.shape} require labels of shape "
        f"{logits.shape[:-1]} or probabilities of shape {logits.shape}"
        + _format_reshape_hint(targets, logits.shape[:-1])
    )


def _format_reshape_hint(targets: Array, shape: tuple[int, ...]) -> str:
    is_reshapable = targets.squeeze().shape == tuple(length for length in shape if length != 1)
    return f"; nothing is broadcast, so pass targets.reshape({shape})" if is_reshapable else ""


def make_weight_shape_error(weights: Array, outputs: Array, valid_ndims: Iterable[int]) -> ValueError:
    shapes = " or ".join(str(outputs.shape[:ndim]) for ndim in valid_ndims) or "()"
    return ValueError(f"sample_weight has shape {weights.shape}, but must have shape {shapes}")


def make_weight_value_error(weights: Array) -> ValueError:
    is_invalid = ~(np.isfinite(weights) & (weights >= 0))
    if not is_invalid.any():
        return ValueError("the sum of sample_weight overflows; scale the weights down")
    description = _describe_first_invalid("sample_weight", weights, is_invalid)
    return ValueError(f"{description}, but weights must be finite and at least 0")


def check_labels(labels: Array, weights: Array | None, class_count: int) -> None:
    values = labels.astype(np.float64)
    is_valid = (values >= 0) & (values < class_count) & (values == np.floor(values))
    check_targets(labels, weights, is_valid, f"labels must be whole numbers from 0 to {class_count - 1}")


def check_probabilities(targets: Array, weights: Array | None) -> None:
    check_targets(targets, weights, (targets >= 0) & (targets <= 1), "probabilities must be in [0, 1]")


def check_not_nan(targets: Array, weights: Array | None) -> None:
    check_targets(targets, weights, ~np.isnan(targets), "targets must be numbers")


def check_targets(targets: Array, weights: Array | None, is_valid: Array, requirement: str) -> None:
    is_invalid = ~is_valid if weights is None else (~is_valid.T & (weights.T != 0)).T
    if is_invalid.any():
        description = _describe_first_invalid("targets", targets, is_invalid)
        raise ValueError(f"{description}, but {requirement}; a sample_weight of 0 excludes a sample")


def _describe_first_invalid(name: str, values: Array, is_invalid: Array) -> str:
    index = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
    subscript = f"[{', '.join(map(str, index))}]" if index else ""
    return f"{name}{subscript} is {values[index]}"
