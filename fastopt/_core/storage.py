"""Allocates the memory of optimizer state."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from fastopt._core.dtypes import Array, Shape

CACHE_LINE_BYTES = 64
PAGE_BYTES = 4096
STAGGER_BYTES = 13 * CACHE_LINE_BYTES
MIN_STAGGERED_BYTES = 4 * PAGE_BYTES

type Allocator = Callable[[int], Array]
"""Returns a zeroed uint8 array of the given length."""


class Spec(NamedTuple):
    """The layout of one state array. Order "K" follows the memory order of its parameter."""

    shape: Shape
    dtype: np.dtype[Any]
    order: Literal["C", "F", "K"] = "K"

    def matches(self, array: Array | None) -> bool:
        return (
            array is not None
            and (array.shape, array.dtype) == (self.shape, self.dtype)
            and (self.order == "K" or array.flags[self.order])
        )


def allocate_private_bytes(byte_count: int) -> Array:
    return np.zeros(byte_count, np.uint8)


def allocate(
    params: Sequence[Array], specs: Sequence[Spec], slot_number: int, allocator: Allocator
) -> list[Array]:
    """Return one zeroed, dense array for each parameter and its spec.

    The arrays share one block, so that many small ones share huge pages and a hardware prefetch stream. Each
    has its parameter's offset within a cache line, so that one aligned loop serves both. A large array is
    also shifted by `slot_number * STAGGER_BYTES` within its page, to avoid 4K aliasing between slots.
    """
    sizes = [math.prod(spec.shape) * spec.dtype.itemsize for spec in specs]
    alignments = [PAGE_BYTES if size >= MIN_STAGGERED_BYTES else CACHE_LINE_BYTES for size in sizes]
    block = allocator(sum(sizes) + sum(alignments))
    block_address, offset, arrays = block.ctypes.data, 0, []
    for param, spec, size, alignment in zip(params, specs, sizes, alignments, strict=True):
        # A 16-bit parameter is staged through a copy, so its offset does not matter.
        element_offset = -(-param.ctypes.data // param.itemsize) if param.itemsize > 2 else 0
        target_address = element_offset * spec.dtype.itemsize + slot_number * STAGGER_BYTES
        offset += (target_address - block_address - offset) % alignment
        arrays.append(np.ndarray(spec.shape, spec.dtype, block, offset, _compute_strides(spec, param)))
        offset += size
    return arrays


def _compute_strides(spec: Spec, param: Array) -> list[int]:
    axes = sorted(range(len(spec.shape)), reverse=spec.order != "F")  # The fastest axis comes first.
    if spec.order == "K":
        axes.sort(key=lambda axis: abs(param.strides[axis]))
    strides, stride = [0] * len(axes), spec.dtype.itemsize
    for axis in axes:
        strides[axis] = stride
        stride *= spec.shape[axis]
    return strides
