"""A data set as nested tuples and dicts of arrays with equal row counts, and the gathering of its rows.

A leaf of that structure is an array, a memory map, a sparse matrix, a DataFrame or a Series.
"""

import sys
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from fastopt._core.dtypes import Array
from fastopt._core.parameters import is_masked
from fastopt._core.tree import MAX_DEPTH
from fastopt.training.frames import frame_to_array, is_frame
from fastopt.training.memory_maps import RowSubset, create_row_prefetcher

type Gather = Callable[[Array], Any]
"""Takes row indices of shape (batch_size,), and returns copies of those rows."""


def map_leaves(function: Callable[[Any, str], Any], data: Any, path: str, depth: int = 0) -> Any:
    """Return `data` with each leaf replaced by `function(leaf, its path)`. None stays None."""
    if depth > MAX_DEPTH:
        raise ValueError(f"the data is nested more than {MAX_DEPTH} levels deep")
    if isinstance(data, Mapping):
        return {key: map_leaves(function, data[key], f"{path}[{key!r}]", depth + 1) for key in data}
    if isinstance(data, tuple):
        items = [map_leaves(function, item, f"{path}[{index}]", depth + 1) for index, item in enumerate(data)]
        return getattr(data, "_make", tuple)(items)
    return None if data is None else function(data, path)


def validate_data(data: Any, name: str) -> tuple[Any, int]:
    """Return `data` with leaves that can be indexed by row, and their common row count."""
    if isinstance(data, list):
        raise TypeError(
            f"{name} is a list, whose items could be samples or arrays; pass a tuple such as (x, y), "
            "an array, or a function that returns the batches"
        )
    row_counts: dict[str, int] = {}

    def convert_leaf(value: Any, path: str) -> Any:
        leaf = _to_indexable(value, path)
        row_counts[path] = leaf.shape[0]
        return leaf

    converted = map_leaves(convert_leaf, data, name)
    first_path, expected_count = next(iter(row_counts.items()), (name, 0))
    for path, row_count in row_counts.items():
        if row_count != expected_count:
            raise ValueError(f"{path} has {row_count:,} rows, but {first_path} has {expected_count:,}")
    if not expected_count:
        raise ValueError(f"{name} has no rows")
    return converted, expected_count


def _is_sparse(value: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def _to_indexable(value: Any, path: str) -> Any:
    if _is_sparse(value):
        return value.tocsr()
    if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.api.extensions.ExtensionArray):
        return pandas.Series(value, copy=False)
    if is_frame(value) or isinstance(value, RowSubset):
        return value
    try:
        array = np.asanyarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{path} cannot be read as an array (rows of unequal length require dtype=object): {error}"
        ) from error
    if array.ndim == 0:
        raise TypeError(f"{path} is a {type(value).__name__}, which has no rows; pass an array")
    return array


class Dataset:
    """Provides batches in the structure of the data, with DataFrames and Series converted to arrays.

    Attributes:
        name: The argument of `fit` that it comes from.
        data: The validated data, in which DataFrames still have their column names.
        arrays: The same with arrays in place of DataFrames and Series.
        row_count: The length of every leaf.
        gather: Returns a batch with copies of the rows at the given indices.
    """

    def __init__(self, data: Any, name: str) -> None:
        self.name = name
        self.data, self.row_count = validate_data(data, name)
        self.arrays = map_leaves(_to_plain_ndarray, self.data, name)
        self.gather = _create_gather(self.arrays)

    @cached_property
    def full_batch(self) -> Any:
        """All rows as views, which are read-only because every epoch receives the same ones."""
        return map_leaves(_create_read_only_view, self.arrays, "")


def _to_plain_ndarray(leaf: Any, path: str) -> Any:
    if isinstance(leaf, np.ndarray) and not is_masked(leaf):
        return np.asarray(leaf)  # np.memmap is slow to index, and np.matrix has its own arithmetic
    return frame_to_array(leaf, path) if is_frame(leaf) else leaf


def _create_read_only_view(leaf: Any, path: str) -> Any:
    if _is_sparse(leaf):
        return leaf
    view = np.asanyarray(leaf).view()
    view.flags.writeable = False
    return view


def _create_gather(data: Any) -> Gather:
    """Choose each leaf's indexing method once, so that a batch costs no type checks."""
    if isinstance(data, dict):
        keyed_gathers = [(key, _create_gather(item)) for key, item in data.items()]
        return lambda indices: {key: gather(indices) for key, gather in keyed_gathers}
    if isinstance(data, tuple):
        gathers, make_tuple = [_create_gather(item) for item in data], getattr(data, "_make", tuple)
        return lambda indices: make_tuple([gather(indices) for gather in gathers])
    if data is None:
        return lambda indices: None
    if isinstance(data, RowSubset):
        gather_source, source_indices = _create_gather(data.source), data.rows
        return lambda indices: gather_source(source_indices[indices])
    if prefetch_rows := create_row_prefetcher(data):
        return lambda indices: data[prefetch_rows(indices)]
    # `take` is faster than indexing, but first copies the whole array unless it is aligned and in C order.
    if type(data) is np.ndarray and data.ndim > 1 and data.flags.c_contiguous and data.flags.aligned:
        return partial(data.take, axis=0)
    return data.__getitem__  # type: ignore[no-any-return]
