"""Pickles an object so that the arrays and tensors in it that share memory still do after loading.

The first pass is an ordinary pickle that records what the object contains. Only if arrays overlap, or if an
optimizer tracks the attributes of a pickled object, a second pass writes the pickle again with those links.
"""

import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fastopt._core.containers import Attributes
from fastopt._core.dtypes import Array, Shape
from fastopt._kernels.engine.engine import Memory
from fastopt._serialization import torch_objects
from fastopt._serialization.base_arrays import view_as_bytes
from fastopt._serialization.context import CopyContext, current_context
from fastopt._serialization.segments import SharedArray

type Layout = tuple[int, Shape, Shape, np.dtype[Any]]

_ARRAY_TYPES = np.ndarray, np.memmap, np.matrix, SharedArray  # Other subclasses may have state of their own.


def dump_with_views(value: object, base: type, create_pickler: Callable[[type], pickle.Pickler]) -> None:
    """Pickle `value` and preserve its views.

    Args:
        value: The object to pickle.
        base: The pickler class to extend.
        create_pickler: Returns an instance of the given subclass of `base`. If it is called a second time, it
            must discard the output of the first pickler.
    """
    context = _DumpContext()
    for is_first_pass in (True, False):
        pickler: Any = create_pickler(_create_pickler_class(base))
        pickler.context = context
        with current_context.set(context):
            pickler.dump(value)
        if not (is_first_pass and context.find_links()):
            break


def _get_layout(array: Array) -> Layout:
    """Identify an array by its memory, since `__getstate__` may create a new view on each pass."""
    return array.ctypes.data, array.shape, array.strides, array.dtype


class _DumpContext(CopyContext):
    """What the first pass has recorded, and the links that the second pass writes."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self.instances: list[object] = []
        self.requested_ids: set[int] = set()
        self.owners: dict[int, object] = {}  # by the id of the object and of its `vars`
        self.blocks: dict[Layout, tuple[Array, int]] = {}  # each view's uint8 block and byte offset

    def get_owner(self, container: object) -> object | None:
        key = id(container.owner if isinstance(container, Attributes) else container)
        self.requested_ids.add(key)
        return self.owners.get(key)

    def is_aliased(self, array: Array) -> bool:
        return _get_layout(array) in self.blocks

    def find_links(self) -> bool:
        """Fill `owners` and `blocks`, and return whether there is anything in them."""
        for instance in self.instances if self.requested_ids else ():
            for key in self.requested_ids & {id(instance), id(getattr(instance, "__dict__", None))}:
                self.owners[key] = instance
        for cluster in Memory(self.arrays).clusters:
            if len(cluster) > 1:
                self.blocks.update(_locate_in_block([self.arrays[index] for index in cluster]))
        return bool(self.owners or self.blocks)


def _locate_in_block(arrays: Sequence[Array]) -> Iterator[tuple[Layout, tuple[Array, int]]]:
    """Yield the block and offset of arrays whose address ranges overlap, unless they only interleave."""
    starts, stops = zip(*map(byte_bounds, arrays), strict=True)
    start, byte_count = min(starts), max(stops) - min(starts)
    offsets = [array.ctypes.data - start for array in arrays]
    for array in arrays:
        if array.nbytes == byte_count and array.flags.forc and array.flags.writeable:
            block = view_as_bytes(array)
            break
    else:
        # The gaps between the arrays are not part of the pickled object, so they are written as zeros.
        block, is_used = np.zeros(byte_count, np.uint8), np.zeros(byte_count, bool)
        for array, offset in zip(arrays, offsets, strict=True):
            np.ndarray((*array.shape, array.itemsize), bool, is_used, offset, (*array.strides, 1))[...] = True
            np.ndarray(array.shape, array.dtype, block, offset, array.strides)[...] = array
        if np.count_nonzero(is_used) == sum(array.nbytes for array in arrays):
            return
    for array, offset in zip(arrays, offsets, strict=True):
        yield _get_layout(array), (block, offset)


class _ViewPicklerMixin:
    context: _DumpContext

    def reducer_override(self, value: Any) -> Any:
        array = value if type(value) in _ARRAY_TYPES else torch_objects.view_tensor_as_array(value)
        if array is None or not array.size or array.dtype.hasobject:
            self.context.instances.append(value)
            if torch_objects.is_parametrized_module(value):
                return torch_objects.reduce_parametrized_module(value)
            inherited = getattr(super(), "reducer_override", None)
            return inherited(value) if inherited else NotImplemented
        self.context.arrays.append(array)
        location = self.context.blocks.get(_get_layout(array)) if self.context.blocks else None
        if location is None or location[0] is value:
            return NotImplemented
        if value is not array:
            return torch_objects.reduce_tensor(value, array)
        if isinstance(array, np.memmap | np.matrix):
            return methodcaller("view", type(array)), (np.asarray(array),)
        constructor = np.ndarray, (array.shape, array.dtype, *location, array.strides)
        return (
            constructor if array.flags.writeable else (*constructor, False, None, None, np.ndarray.setflags)
        )


@cache
def _create_pickler_class(base: type) -> type:
    return type(base.__name__, (_ViewPicklerMixin, base), {})
