"""Checks that arrays can be trained in place."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fastopt._core.dtypes import Array, is_16_bit
from fastopt._kernels.engine.engine import Memory


def check_parameter(array: object, path: str, allow_read_only: bool) -> None:
    """Raise unless `array` is a native float or complex NumPy array whose elements do not overlap."""
    name = f"params{path}"
    if not isinstance(array, np.ndarray):
        if any(map(is_float_array, getattr(array, "__dict__", {}).values())) and not hasattr(array, "shape"):
            raise TypeError(
                f"{name} is a {type(array).__name__}; name its weights, as in Attributes(layer, 'W', 'b')"
            )
        raise TypeError(
            f"{name} is a {type(array).__module__}.{type(array).__name__}, which cannot be updated in place; "
            "pass a NumPy array, such as np.array(value, dtype=np.float32), and use that array in the model"
        )
    if is_masked(array):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass its .data")
    if not (array.dtype.char in "fdFD" or is_16_bit(array.dtype)):
        raise TypeError(f"{name} has dtype {array.dtype}; convert it to float32 or float64 with .astype()")
    if not array.dtype.isnative:
        raise TypeError(f"{name} is byte-swapped; convert it with .astype(np.{array.dtype.name})")
    if _has_internal_overlap(array):
        raise ValueError(f"{name} has elements that overlap in memory; train its .copy()")
    if not (array.flags.writeable or allow_read_only):
        raise ValueError(f"{name} is read-only; train its .copy()")


def check_replacement(old: Array, new: Array, path: str) -> None:
    if (new.shape, new.dtype) != (old.shape, old.dtype):
        raise ValueError(
            f"params{path} was replaced by {new.dtype} of shape {new.shape}, but the optimizer expects "
            f"{old.dtype} of shape {old.shape}; keep the dtype and shape, or call opt.rebind(params)"
        )


def is_float_array(item: object) -> bool:
    return isinstance(item, np.ndarray) and (item.dtype.kind in "fc" or is_16_bit(item.dtype))


def is_masked(array: object) -> bool:
    # The first test avoids importing numpy.ma for plain arrays.
    return type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray)


def _has_internal_overlap(array: Array) -> bool:
    if array.flags.forc:
        return False
    extent_bytes = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < extent_bytes:
            return True
        extent_bytes += stride * (length - 1)
    return False


def check_disjoint(arrays: Sequence[Array], paths: Sequence[str]) -> None:
    """Raise if two parameters share memory. Interleaved views, such as columns, are accepted."""
    for cluster in Memory(arrays).clusters:
        if (
            len(cluster) > 1
            and (overlap := _find_first_overlap([arrays[index] for index in cluster])) is not None
        ):
            second = cluster[overlap]
            first = next(
                index for index in cluster[:overlap] if np.shares_memory(arrays[index], arrays[second])
            )
            raise ValueError(
                f"params{paths[min(first, second)]} and params{paths[max(first, second)]} share memory; "
                "pass tied weights once and add their gradients"
            )


def _find_first_overlap(arrays: list[Array]) -> int | None:
    """Return the index of the first array that shares memory with an earlier one, or None."""
    # An occupancy map takes linear time, whereas `np.shares_memory` on every pair would be quadratic.
    begins, ends = zip(*map(byte_bounds, arrays), strict=True)
    begin = min(begins)
    offsets = [array.ctypes.data - begin for array in arrays]
    unit_bytes = math.gcd(*offsets, *(size for array in arrays for size in (array.itemsize, *array.strides)))
    occupied = np.zeros((max(ends) - begin) // unit_bytes, bool)
    for index, (array, offset) in enumerate(zip(map(np.squeeze, arrays), offsets, strict=True)):
        strides = (*(stride // unit_bytes for stride in array.strides), 1)
        footprint = np.ndarray(
            (*array.shape, array.itemsize // unit_bytes), bool, occupied, offset // unit_bytes, strides
        )
        if footprint.any():
            return index
        footprint[...] = True
    return None
