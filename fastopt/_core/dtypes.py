"""Low-precision formats: their dtypes, and encoding and decoding them outside a step.

An encoded array may have a companion array. `name + SCALE_SUFFIX` holds the block scales of int8 state, and
`COMPENSATION` holds the low 16 bits of a 16-bit parameter's float32 value. `_kernels/step/codecs.pxi` defines
the bit layouts.
"""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fastopt import _kernels

type Array = NDArray[Any]
type Shape = tuple[int, ...]

BFLOAT16 = np.dtype(np.uint16)  # For state. NumPy has no bfloat16, so the bits are stored as integers.
BFLOAT16_BITS = np.dtype([("bfloat16", np.uint16)])  # For a parameter or gradient, without ml_dtypes.
INT8 = np.dtype(np.int8)
BFLOAT16_MAX = 255 * 2.0**120
SCALE_SUFFIX = "_scale"
COMPENSATION = "remainder"  # The key in stored files.
MIN_SCALED_ROW_LENGTH = 8

_codecs = _kernels.load("step")


def get_dtype_name(dtype: np.dtype[Any]) -> str:
    return "bfloat16" if dtype == BFLOAT16_BITS else dtype.name


def is_16_bit(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize == 2 and get_dtype_name(dtype) in ("bfloat16", "float16")


def get_compute_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the real dtype, float32 or float64, in which a parameter of `dtype` is updated."""
    return np.dtype(np.float64 if dtype.char in "dD" else np.float32)


def view_as_real(array: Array) -> Array:
    """Return a real array itself, and a complex one as a real view of shape `(*array.shape, 2)`."""
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


def view_like_parameter(real_view: Array, param: Array) -> Array:
    """Undo `view_as_real` for a state array that has the shape of a complex parameter's real view."""
    if param.dtype.kind != "c" or real_view.shape != (*param.shape, 2):
        return real_view
    return real_view.view(np.result_type(real_view.dtype, np.complex64))[..., 0]


def get_scale_layout(param: Array) -> tuple[Shape, Literal["C", "F"]]:
    """Return the shape of the scales of a parameter's int8 state, and the memory order of both arrays.

    Blocks restart with each row in memory, so that a row can be updated alone. Short rows share blocks.
    """
    is_column_major = param.ndim == 2 and abs(param.strides[0]) < abs(param.strides[1]) and param.shape[1] > 1
    row_count = param.shape[int(is_column_major)]
    if param.ndim == 1 or param.size // row_count < MIN_SCALED_ROW_LENGTH:
        return (_count_blocks(param.size),), "C"
    block_count = _count_blocks(param.size // row_count)
    return ((block_count, row_count), "F") if is_column_major else ((row_count, block_count), "C")


def _count_blocks(row_length: int) -> int:
    return int(-(-row_length // _codecs.SCALED_BLOCK))


def _convert(values: Array, stored: Array, companion: Array | None, is_encoding: bool) -> None:
    """Encode the 2-d float32 `values` into `stored` and `companion`, or decode in the other direction."""
    name = "bfloat16" if stored.dtype == BFLOAT16 else get_dtype_name(stored.dtype)
    _codecs.convert_rows(_codecs.FORMATS[name], values, stored, companion, is_encoding)


def _view_as_scaled_rows(array: Array, scale_shape: Shape) -> Array:
    """Return `array` as a matrix with one row for each row of scales."""
    if len(scale_shape) == 1:
        row_view, block_count = array.reshape(1, -1), scale_shape[0]
    elif scale_shape[0] == len(array):
        row_view, block_count = array.reshape(len(array), -1), scale_shape[1]
    else:
        row_view, block_count = array.T, scale_shape[0]
    if (
        row_view.ndim != 2
        or block_count != _count_blocks(row_view.shape[1])
        or len(row_view) * block_count != np.prod(scale_shape)
    ):
        raise ValueError(f"scales of shape {scale_shape} do not fit int8 state of shape {array.shape}")
    return row_view


def decode_array(stored: Array, companion: Array | None = None) -> Array:
    """Return a float32 or float64 array itself, and any other as a decoded float32 copy."""
    if stored.dtype.itemsize > 2:
        return stored
    if stored.dtype == INT8:
        assert companion is not None
        is_column_major = companion.ndim == 2 and len(companion) != len(stored)
        values = np.empty(stored.shape, np.float32, order="F" if is_column_major else "C")
        codes = np.ascontiguousarray(_view_as_scaled_rows(stored, companion.shape))
        _convert(
            _view_as_scaled_rows(values, companion.shape),
            codes,
            np.ascontiguousarray(companion.T if is_column_major else companion),
            is_encoding=False,
        )
        return values
    if stored.flags.fnc:
        return decode_array(stored.T, None if companion is None else companion.T).T
    values = np.empty(stored.shape, np.float32)
    companion = None if companion is None else np.ascontiguousarray(companion)
    _convert(values.reshape(1, -1), np.ascontiguousarray(stored), companion, is_encoding=False)
    return values


def decode_slot(arrays: Mapping[str, Array], name: str) -> Array:
    """Return the values of one of a parameter's state arrays, decoded as by `decode_array`."""
    return (
        arrays[name] if name == COMPENSATION else decode_array(arrays[name], arrays.get(name + SCALE_SUFFIX))
    )


def encode_slot(values: Array, name: str, targets: Mapping[str, Array]) -> dict[str, Array]:
    """Return `values`, rounded to nearest, in the formats of `targets[name]` and of its scales."""
    dtype = targets[name].dtype
    if dtype not in (BFLOAT16, INT8):
        return {name: values.astype(dtype, copy=False)}
    scales = np.empty_like(targets[name + SCALE_SUFFIX]) if dtype == INT8 else None
    order: Literal["C", "F"] = "F" if scales is not None and targets[name].flags.fnc else "C"
    floats, stored = values.astype(np.float32, order), np.empty(values.shape, dtype, order)
    if scales is None:
        _convert(floats.reshape(1, -1), stored, None, is_encoding=True)
        return {name: stored}
    _convert(_view_as_scaled_rows(floats, scales.shape), stored, scales, is_encoding=True)
    return {name: stored, name + SCALE_SUFFIX: scales}


def split_compensated(values: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Return `values` as an array of the 16-bit `dtype` and its int16 compensation term."""
    stored, compensation = np.empty(values.shape, dtype), np.empty(values.shape, np.int16)
    _convert(values.astype(np.float32, "C").reshape(1, -1), stored, compensation, is_encoding=True)
    return stored, compensation
