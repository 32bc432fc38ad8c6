"""Keeps parameters attached to a base array that they cover, such as slices of one flat vector.

NumPy pickles each view as an independent array. A base that the parameters cover holds no other data, so it
can be pickled with them. If the model holds it too, both receive the same copy.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fastopt._core.dtypes import Array, Shape
from fastopt._kernels.common.relocation import relocate_array

type CoveredBase = tuple[Array, list[tuple[int, int, Shape]]]
"""A base array, and the index, byte offset and strides of each parameter in it."""


def iterate_bases(array: Array) -> Iterator[Any]:
    """Yield the chain of objects that `array` is a view of, ending with the owner of the memory."""
    base: Any = array
    with suppress(ValueError):  # A released memoryview has no `obj`.
        while (base := base.obj if type(base) is memoryview else getattr(base, "base", None)) is not None:
            yield base


def view_as_bytes(array: Array) -> Array:
    """Return the memory of a C- or F-contiguous array as a 1-D uint8 view."""
    return np.asarray(array).reshape(-1, order="A").view(np.uint8)


def find_covered_bases(params: Sequence[Array]) -> list[CoveredBase]:
    """Return each contiguous base array whose every byte belongs to one of the disjoint `params`."""
    candidates: dict[int, CoveredBase] = {}
    for index, param in enumerate(params):
        for base in iterate_bases(param) if param.size else ():
            if isinstance(base, np.ndarray) and base.flags.forc and base.dtype.isnative:
                layout = index, param.ctypes.data - base.ctypes.data, param.strides
                candidates.setdefault(id(base), (base, []))[1].append(layout)
    covered_bases: list[CoveredBase] = []
    attached_indices: set[int] = set()
    for base, layouts in candidates.values():
        indices = [index for index, _, _ in layouts]
        is_covered = sum(params[index].nbytes for index in indices) == base.nbytes
        # NumPy unpickles an array as a view of `np.frombuffer`'s result, which no model holds.
        is_internal = len(indices) == 1 and isinstance(base.base, memoryview | bytearray)
        if is_covered and not is_internal and attached_indices.isdisjoint(indices):
            covered_bases.append((base, layouts))
            attached_indices.update(indices)
    return covered_bases


def attach_to_bases(params: Sequence[Array], covered_bases: Sequence[CoveredBase]) -> None:
    """Make just unpickled `params` views of their just unpickled bases."""
    for base, layouts in covered_bases:
        for index, offset, strides in layouts:
            param = params[index]
            is_whole_base = len(layouts) == 1 and param.flags.forc and param.strides == strides
            former = _relocate_into(param, base, offset, strides)
            if is_whole_base and former is not None:
                # Use the parameter's memory for both, since a `__setstate__` may have taken views of it.
                _relocate_into(base, former, 0, base.strides)
                _relocate_into(param, base, 0, strides)


def _relocate_into(array: Array, base: Array, offset: int, strides: Shape) -> Array | None:
    return relocate_array(
        array, np.ndarray(array.shape, array.dtype, view_as_bytes(base), offset, strides), base
    )
