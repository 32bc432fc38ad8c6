"""The correspondence between the old and new elements of a parameter that `rebind` finds replaced."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fastopt._core import dtypes
from fastopt._core.containers import get_field_names
from fastopt._core.dtypes import Array
from fastopt._core.tree import Branch, Tree
from fastopt._kernels.engine.engine import copy_if_changed

NEW = -1

type AxisIndices = Sequence[Array | None]
"""For each leading axis, the old index or `NEW` at every new index. None keeps the leading part."""


def parse_indices(
    indices: Any, tree: Tree, old_tree: Tree, old_indices: Sequence[int | None]
) -> dict[int, AxisIndices]:
    """Validate the `indices` argument of `rebind`, and return its entries by parameter index."""
    selections: dict[int, AxisIndices] = {}
    for index, selector in _iter_selectors(indices, tree.root):
        path, shape, old_index = tree.paths[index], tree.arrays[index].shape, old_indices[index]
        if old_index is None:
            raise ValueError(f"indices{path} is given, but params{path} is new and has no state")
        old_shape = old_tree.real_views[old_index].shape[: old_tree.arrays[old_index].ndim]
        selectors = selector if isinstance(selector, tuple) else (selector,)
        if not len(selectors) <= len(shape) == len(old_shape):
            raise ValueError(f"indices{path} cannot map shape {old_shape} to shape {shape}")
        selections[index] = [
            _parse_axis(*arguments, f"indices{path}")
            for arguments in zip(selectors, old_shape, shape, strict=False)
        ]
    return selections


def _iter_selectors(indices: Any, node: int | Branch) -> Iterator[tuple[int, Any]]:
    if indices is None:
        return
    if isinstance(node, int):
        yield node, indices
        return
    children = dict(zip(node.keys or range(len(node.children)), node.children, strict=True))
    items: list[tuple[Any, Any]]
    if (names := get_field_names(indices)) is not None:
        items = [(name, getattr(indices, name)) for name in names if name in children]
    elif isinstance(indices, Mapping):
        items = list(indices.items())
    elif isinstance(indices, list | tuple) and len(indices) == len(children):
        items = list(zip(children, indices, strict=True))
    else:
        raise TypeError(f"indices{node.path} must be a dict, or have the structure of params{node.path}")
    for key, item in items:
        if key not in children:
            raise ValueError(f"indices{node.path} has the key {key!r}, which params{node.path} lacks")
        yield from _iter_selectors(item, children[key])


def _parse_axis(selector: Any, old_length: int, length: int, name: str) -> Array:
    """Return intp of shape (length,). New indices beyond the end of `selector` are `NEW`."""
    if isinstance(selector, slice):
        selected = np.arange(old_length)[selector]
    else:
        is_new = [item is None for item in selector] if isinstance(selector, list) else False
        selected = np.asarray([0 if item is None else item for item in selector] if is_new else selector)
        if selected.dtype == bool and selected.shape == (old_length,):
            selected, is_new = np.flatnonzero(selected), False
        if selected.ndim != 1 or (selected.size and selected.dtype.kind not in "iu"):
            raise TypeError(f"{name} must be a slice, 1-d integers, or a boolean mask of length {old_length}")
        if (
            outside := np.extract(
                ((selected < 0) | (selected >= old_length)) & np.logical_not(is_new), selected
            )
        ).size:
            raise IndexError(f"{name} has the index {outside[0]}, outside the old range(0, {old_length})")
        selected = np.where(is_new, NEW, selected.astype(np.intp))
    if len(selected) > length:
        raise ValueError(f"{name} selects {len(selected)} indices for an axis of length {length}")
    return np.pad(selected, (0, length - len(selected)), constant_values=NEW)


def copy_selected(target: Array, source: Array, selection: AxisIndices) -> None:
    """Copy the selected elements of `source` to their new indices in `target`, which has as many axes."""
    common_shape = np.minimum(source.shape, target.shape)
    if not selection:
        leading: Any = (*map(slice, common_shape), ...)
        copy_if_changed(target[leading], source[leading])
        return
    axes = [np.arange(length) for length in common_shape]
    axes[: len(selection)] = [axes[axis] if given is None else given for axis, given in enumerate(selection)]
    new_indices = np.ix_(*(np.flatnonzero(indices != NEW) for indices in axes))
    target[new_indices] = source[np.ix_(*(indices[indices != NEW] for indices in axes))]


def may_have_moved(old: Array, new: Array) -> bool:
    """Return whether the values leave doubt that `new` is `old` cut or extended at the end of each axis."""
    if not (old.size and new.size):
        return False
    tolerance = 0.0 if old.dtype == new.dtype else 2.0**-8  # The rounding error of bfloat16.
    old, new = dtypes.decode_array(old), dtypes.decode_array(new)
    leading = tuple(map(slice, np.minimum(old.shape, new.shape)))
    shrunk_axes = [axis for axis in range(old.ndim) if new.shape[axis] < old.shape[axis]]
    if np.allclose(old[leading], new[leading], tolerance, tolerance * 2.0**-16, equal_nan=True):
        return any(_is_last_kept_row_repeated(old, leading, axis) for axis in shrunk_axes)
    if not shrunk_axes:
        old = old.astype(new.dtype, copy=False)
        if any(_has_displaced_row(old, new, leading, axis) for axis in range(old.ndim)):
            return True
        return old.shape != new.shape and bool(np.isin(old, new).all())
    # A constant array, such as a new `np.zeros`, has no rows that could have moved unless `old` had them.
    fill_value = new.flat[0]
    return not (new == fill_value).all() or int(np.count_nonzero(old == fill_value)) >= new.size


def _get_rows(array: Array, leading: tuple[slice, ...], axis: int) -> Array:
    """Return `array` with `axis` first, and the other axes cut to `leading`."""
    return np.moveaxis(array[(*leading[:axis], slice(None), *leading[axis + 1 :])], axis, 0)


def _has_displaced_row(old: Array, new: Array, leading: tuple[slice, ...], axis: int) -> bool:
    """Return whether a row of `old` is at another index of `new`, which is at least as long along `axis`."""
    old_rows, new_rows = _get_rows(old, leading, axis), _get_rows(new, leading, axis)
    if old_rows[0].size < 2:  # Single numbers can be equal by chance, as can rows of zeros.
        return False
    displaced = {
        row.tobytes()
        for row, new_row in zip(old_rows, new_rows, strict=False)
        if row.any() and row.tobytes() != new_row.tobytes()
    }
    return any(
        row.tobytes() in displaced and not (index < len(old_rows) and np.array_equal(row, old_rows[index]))
        for index, row in enumerate(new_rows if displaced else ())
    )


def _is_last_kept_row_repeated(old: Array, leading: tuple[slice, ...], axis: int) -> bool:
    """Return whether deleting other rows than the last ones along `axis` could give the same values."""
    rows, kept_count = _get_rows(old, leading, axis), leading[axis].stop
    return bool((rows[kept_count:] == rows[kept_count - 1]).all(axis=tuple(range(1, old.ndim))).any())
