"""Validation of an MLP's parameters and data, and conversion to what the compiled network reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastopt._core import dtypes, loss_errors
from fastopt._core.dtypes import Array
from fastopt._core.gradients import to_real_array
from fastopt.training.compiled_model import RowError
from fastopt.training.frames import frame_to_array, is_frame

_GATHERED_DTYPES = frozenset(map(np.dtype, ("bool", "uint8", "int32", "int64", "float32", "float64")))


class LabelledData(NamedTuple):
    """Rows of a batch or of a whole data set, in dtypes that the compiled network can gather.

    Attributes:
        features: Shape `(row_count, input_count)`.
        targets: Shape `(row_count, output_count)`, or `(row_count,)` for class labels or a single output.
        sample_weights: Shape `(row_count,)`, or None.
    """

    features: Array
    targets: Array
    sample_weights: Array | None


def get_layer_sizes(params: Any) -> list[int]:
    """Return the input count and each layer's output count, or raise if `params` is not a valid network."""
    if not isinstance(params, Sequence) or not params or len(params) % 2:
        length = f" of length {len(params)}" if isinstance(params, Sequence) else ""
        raise TypeError(f"params must be a list [weights, bias, ...], not a {type(params).__name__}{length}")
    sizes: list[int] = []
    for index, param in enumerate(params):
        if not isinstance(param, np.ndarray) or not (
            param.dtype.kind == "f" or dtypes.is_16_bit(param.dtype)
        ):
            raise TypeError(f"params[{index}] must be a NumPy array of floats, not {_describe_type(param)}")
        if index % 2:
            if param.shape != (sizes[-1],):
                raise ValueError(f"params[{index}] is a bias of shape {param.shape}, not {(sizes[-1],)}")
        elif param.ndim != 2 or not param.size or (sizes and len(param) != sizes[-1]):
            expected = f"({sizes[-1] if sizes else 'input_count'}, output_count)"
            raise ValueError(f"params[{index}] is a weight matrix of shape {param.shape}, not {expected}")
        else:
            sizes += param.shape[1:] if sizes else param.shape
    return sizes


def _describe_type(value: object) -> str:
    return f"dtype {value.dtype}" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"


def to_network_params(params: Sequence[Array]) -> list[Array]:
    """Return the parameters as aligned arrays of one compute dtype, copying only those that are not."""
    dtype = np.dtype(np.float64 if any(param.itemsize > 4 for param in params) else np.float32)
    return [
        param
        if type(param) is np.ndarray and param.dtype == dtype and _is_readable_layout(param)
        else np.require(dtypes.decode_array(param), dtype, ["A", "E"] if param.ndim == 2 else ["A", "C", "E"])
        for param in params
    ]


def _is_readable_layout(param: Array) -> bool:
    flags = param.flags
    return flags.aligned and (param.ndim == 2 or flags.c_contiguous)


def is_gatherable(array: object) -> bool:
    """Return whether the compiled network can read rows of `array` without a conversion."""
    return type(array) is np.ndarray and array.dtype in _GATHERED_DTYPES and array.flags.aligned


def to_gatherable(value: Any, name: str) -> Array:
    if is_gatherable(value):
        return value  # type: ignore[no-any-return]
    value = frame_to_array(value, name) if is_frame(value) else value
    array = to_real_array(value.toarray() if hasattr(value, "toarray") else value, name)
    array = dtypes.decode_array(array) if dtypes.is_16_bit(array.dtype) else array
    return array if is_gatherable(array) else array.astype(np.float64)


def read_features(value: Any, input_count: int) -> Array:
    features = to_gatherable(value, "x")
    if features.ndim != 2 or features.shape[1] != input_count:
        raise ValueError(f"x has shape {features.shape}, but the model takes (batch_size, {input_count})")
    return features


def check_batch_structure(data: Any) -> None:
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise TypeError(f"a batch must be (x, y) or (x, y, sample_weight), not this {type(data).__name__}")


def read_labelled_data(data: Any, sizes: Sequence[int], loss: str) -> LabelledData:
    """Convert `(x, y)` or `(x, y, sample_weight)`, and validate all but the values of `x` and `y`."""
    check_batch_structure(data)
    features = read_features(data[0], sizes[0])
    return LabelledData(features, *read_targets(data, len(features), sizes[-1], loss))


def read_targets(data: Any, row_count: int, output_count: int, loss: str) -> tuple[Array, Array | None]:
    """Return the `targets` and `sample_weights` of `LabelledData`."""
    if loss == "softmax_cross_entropy" and output_count == 1:
        raise ValueError(
            "a softmax over 1 output is constant; pass loss='binary_cross_entropy' or 'mean_squared_error'"
        )
    targets = to_gatherable(data[1], "y")
    valid_shapes: list[tuple[int, ...]] = [(row_count, output_count)]
    if loss == "softmax_cross_entropy" or output_count == 1:
        valid_shapes.insert(0, (row_count,))
    if targets.shape not in valid_shapes:
        expected = " or ".join(map(str, valid_shapes))
        raise ValueError(f"y has shape {targets.shape}, but {loss} on this x and model requires {expected}")
    if not row_count:
        raise ValueError("x has no rows")
    if len(data) == 2 or data[2] is None:
        return targets, None
    weights = to_gatherable(data[2], "sample_weight")
    if weights.shape != (row_count,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but must have shape {(row_count,)}")
    if not (weights.min() >= 0 and np.isfinite(weights.sum(dtype=np.float64))):
        raise loss_errors.make_weight_value_error(weights)
    return targets, weights


def check_targets(targets: Array, weights: Array | None, output_count: int, loss: str) -> None:
    """Raise a ValueError that names the first invalid target, if there is one."""
    if loss == "mean_squared_error":
        loss_errors.check_targets(targets, weights, np.isfinite(targets), "targets must be finite")
    elif loss == "softmax_cross_entropy" and targets.ndim == 1:
        loss_errors.check_labels(targets, weights, output_count)
    else:
        loss_errors.check_probabilities(targets, weights)


def make_feature_error(features: Array, rows: Array, dtype: np.dtype[Any], name: str = "x") -> ValueError:
    """Describe the first element among `rows` of `features` that is not finite in `dtype`."""
    rows = np.sort(rows)
    with np.errstate(over="ignore"):
        position, column = np.argwhere(~np.isfinite(features[rows].astype(dtype)))[0]
    template = (
        f"{{name}} has {features[rows[position], column]} at row {{row}}, column {column}, but features must "
        f"be finite in {dtype}; impute or drop such values"
    )
    return RowError(template, name, int(rows[position]))
