"""Access to scattered rows of a memory map without reading the other rows."""

import math
import mmap
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fastopt._core.dtypes import Array


class RowSubset(NDArrayOperatorsMixin):
    """A lazy view of rows of a memory map. Indexing reads only the requested rows; any other use reads all.

    Attributes:
        source: The memory-mapped array.
        rows: Integer indices of shape (len(self),) into the first axis of `source`.
    """

    def __init__(self, source: Array | RowSubset, rows: Array) -> None:
        self.source: Array = source.source if isinstance(source, RowSubset) else np.asarray(source)
        self.rows: Array = source.rows[rows] if isinstance(source, RowSubset) else rows
        self.shape = (len(rows), *self.source.shape[1:])
        self.dtype, self.ndim = self.source.dtype, self.source.ndim
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'RowSubset' object has no attribute {name!r}")
        array = np.asarray(self)
        array.flags.writeable = False  # a method that works in place would change only this copy
        return getattr(array, name)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, tuple):
            return self.source[self.rows[index]]
        # Indexing broadcast coordinate grids maps any index to `source` without reading an element.
        axes = np.ix_(self.rows, *map(np.arange, self.shape[1:]))
        return self.source[tuple(np.broadcast_to(axis, self.shape)[index] for axis in axes)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("copy=False is impossible, because the rows are scattered over a memory map")
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(operand, RowSubset) for operand in options.get("out", ())):
            return NotImplemented
        arrays = [np.asarray(operand) if isinstance(operand, RowSubset) else operand for operand in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __repr__(self) -> str:
        return f"RowSubset(shape={self.shape}, dtype={self.dtype})"


def get_page_cache_limit() -> int:
    """Return the size in bytes up to which a file is assumed to stay in the page cache: half of RAM."""
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2


def create_row_prefetcher(array: Any) -> Callable[[Array], Array] | None:
    """Return a function that prefetches the rows at given indices and returns the indices.

    Without prefetching, each row blocks on its own page fault, and triggers up to megabytes of readahead.
    The result is None unless `array` is a C-ordered memory map that is too large for the page cache.
    """
    mapping = array
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    if sys.platform == "win32" or not isinstance(mapping, mmap.mmap):
        return None
    if not array.flags.c_contiguous or array.nbytes <= get_page_cache_limit():
        return None
    base_offset = array.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
    row_bytes = array.nbytes // len(array)

    def prefetch_rows(indices: Array) -> Array:
        for offset in (base_offset + indices * row_bytes).tolist():
            page_offset = offset % mmap.PAGESIZE
            mapping.madvise(mmap.MADV_WILLNEED, offset - page_offset, row_bytes + page_offset)
        return indices

    return prefetch_rows
