"""Reusable memory for the temporary matrices of Muon and SOAP.

The allocator returns large blocks to the operating system when they are freed. Without reuse, the page faults
of each step's temporaries would double the step time.
"""

import weakref
from math import prod
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from fastopt._core.dtypes import Array, Shape

MIN_POOLED_BYTES = 32 * 1024  # The allocator reuses smaller blocks, and does so faster.
MAX_IDLE_BYTES = 64 * 1024**2

_idle_buffers: dict[int, list[Array]] = {}
"""Unused uint8 buffers by size. Threads share them through dict and list operations, which are atomic."""


def allocate_temporary(shape: Shape, dtype: DTypeLike, order: Literal["C", "F"] = "C") -> Array:
    """Return an uninitialized array whose memory is reused once the array and all its views are released."""
    byte_count = prod(shape) * np.dtype(dtype).itemsize
    if not MIN_POOLED_BYTES <= byte_count <= MAX_IDLE_BYTES:
        return np.empty(shape, dtype, order)
    try:
        buffer = _idle_buffers[byte_count].pop()
    except LookupError:
        buffer = np.empty(byte_count, np.uint8)
    # The memoryview makes `elements`, and not `buffer`, the base of all views.
    elements = np.frombuffer(buffer.data, dtype)
    weakref.finalize(elements, _release_buffer, buffer)
    return elements.reshape(shape, order=order)


def _release_buffer(buffer: Array) -> None:
    idle_bytes = sum(size * len(buffers) for size, buffers in _idle_buffers.copy().items())
    if idle_bytes + buffer.size > MAX_IDLE_BYTES:
        _idle_buffers.clear()
    _idle_buffers.setdefault(buffer.size, []).append(buffer)
