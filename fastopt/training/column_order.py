"""Matching of named columns by name, so that all batches have the column order of the training data.

The named columns are those of DataFrames, structured arrays, dicts and named tuples. A model reads them by
position once it converts them to a matrix, so another order would silently give wrong results.
"""

from collections import UserDict
from collections.abc import Hashable, Iterable, Mapping
from copy import copy
from typing import Any

import numpy as np

from fastopt._core.tree import MAX_DEPTH
from fastopt.training.frames import get_column_names, select_columns
from fastopt.training.memory_maps import RowSubset


class ColumnOrder:
    """The column names of `reference` and of its nested containers. It keeps no reference to their values."""

    def __init__(self, reference: object, depth: int = 0) -> None:
        self._names = _get_names(reference)
        self._named_tuple_type: Any = type(reference) if _is_named_tuple(reference) else None
        items: Iterable[tuple[Hashable, object]] = ()
        if depth < MAX_DEPTH and isinstance(reference, Mapping | tuple | list):
            items = reference.items() if isinstance(reference, Mapping) else enumerate(reference)
        children = {key: ColumnOrder(item, depth + 1) for key, item in items}
        self._children = {key: child for key, child in children.items() if child.has_names}
        # A list of samples may grow in later batches. Its further items follow the last one.
        self._length = len(children)
        self.has_names: bool = bool(self._names or self._children)

    def align_columns(self, data: Any, path: str, strict: bool) -> Any:
        """Return `data` with its columns in this order, or `data` itself if they already are.

        Dicts and structured arrays may have further or missing keys, since they are usually read by key.

        Args:
            data: A data set or a batch, which is not modified.
            path: The name of `data` in error messages.
            strict: Whether a DataFrame with other column names raises `ValueError`, or passes unchanged.
        """
        if not self.has_names:
            return data
        if isinstance(data, Mapping):
            return self._align_mapping(data, path, strict)
        if isinstance(data, tuple | list):
            return self._align_sequence(data, path, strict)
        names = _get_names(data)
        if not names or not self._names or names == self._names:
            return data
        if get_column_names(data) is not None:
            return self._align_frame(data, names, path, strict)
        if (ordered_names := self._sort_names(names)) == names:
            return data
        # Selecting fields only relabels their offsets. The cast also reorders them in memory.
        return np.asanyarray(data)[ordered_names].astype([(name, data.dtype[name]) for name in ordered_names])

    def _sort_names(self, names: list[Any]) -> list[Any]:
        """Return `names` in the reference's order, followed by those that the reference lacks."""
        if names == self._names:
            return names
        remaining = dict.fromkeys(names, True)
        return [name for name in self._names if remaining.pop(name, False)] + list(remaining)

    def _align_frame(self, frame: Any, names: list[str], path: str, strict: bool) -> Any:
        indices = {name: index for index, name in enumerate(names)}
        if len(indices) == len(names) == len(self._names) and indices.keys() == set(self._names):
            return select_columns(frame, [indices[name] for name in self._names])
        is_positional = _are_default_names(names) or _are_default_names(self._names)
        if not strict or (
            is_positional and len(names) == len(self._names) and indices.keys().isdisjoint(self._names)
        ):
            return frame
        raise ValueError(
            f"{path} has the columns {names}, which cannot be matched by name to the training data's "
            f"{self._names}; rename or select the columns, or pass .to_numpy() to match them by position"
        )

    def _align_mapping(self, mapping: Mapping[Any, Any], path: str, strict: bool) -> Mapping[Any, Any]:
        keys = list(mapping)
        ordered_keys = self._sort_names(keys)
        replacements = {}
        for key, child in self._children.items():
            if key in mapping:
                value = mapping[key]
                if (aligned := child.align_columns(value, f"{path}[{key!r}]", strict)) is not value:
                    replacements[key] = aligned
        if ordered_keys == keys and not replacements:
            return mapping
        # A copy preserves the type and attributes of a subclass, such as a tokenizer's BatchEncoding.
        result = copy(mapping) if isinstance(mapping, dict | UserDict) else {}
        result.clear()
        result.update({key: mapping[key] for key in ordered_keys} | replacements)
        return result

    def _align_sequence(self, sequence: Any, path: str, strict: bool) -> Any:
        if self._named_tuple_type and _is_named_tuple(sequence):
            fields = list(sequence._fields)
            if fields != self._names and set(fields) == set(self._names):
                sequence = self._named_tuple_type(**sequence._asdict())
        items = list(sequence)
        for index, item in enumerate(items):
            if child := self._children.get(min(index, self._length - 1) if type(sequence) is list else index):
                items[index] = child.align_columns(item, f"{path}[{index}]", strict)
        if all(item is original for item, original in zip(items, sequence, strict=True)):
            return sequence
        return items if isinstance(sequence, list) else getattr(sequence, "_make", tuple)(items)


def _is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _get_names(data: Any) -> list[Any]:
    """Return the names of the columns of `data`, or an empty list if it has none."""
    if isinstance(data, np.ndarray | RowSubset):
        return list(data.dtype.names or ())
    if isinstance(data, Mapping):
        return list(data)
    if _is_named_tuple(data):
        return list(data._fields)
    return get_column_names(data) or []


def _are_default_names(names: list[Any]) -> bool:
    """Return whether `names` are those that pandas or polars gives to the columns of a plain array."""
    return any(names == [f"{prefix}{index}" for index in range(len(names))] for prefix in ("", "column_"))
