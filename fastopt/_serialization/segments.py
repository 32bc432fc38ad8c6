"""Shared memory segments, and arrays in them that `multiprocessing` sends by reference."""

import os
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.heap import Arena
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from fastopt._core import storage
from fastopt._core.dtypes import Array
from fastopt._kernels.engine.engine import copy_if_changed
from fastopt._serialization.base_arrays import iterate_bases


class Segment:
    """A buffer of shared memory. It has no name, so it is freed with the last process that maps it."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.address = np.frombuffer(arena.buffer, np.uint8).ctypes.data

    def __buffer__(self, flags: int) -> memoryview:
        return memoryview(self.arena.buffer)

    def __reduce__(self) -> tuple[Any, ...]:
        return _create_owning_segment, (self.arena,)


def _create_owning_segment(arena: Arena) -> Segment:
    """Wrap an arena that was given a file descriptor, which `Arena` itself never closes."""
    if sys.platform != "win32":
        weakref.finalize(arena, os.close, arena.fd).atexit = False
    return Segment(arena)


class SharedArray(np.ndarray):
    """An array in shared memory. `multiprocessing` sends it by reference, and `pickle` copies it."""

    def __array_wrap__(self, array: Array, context: Any = None, return_scalar: bool = False) -> Any:
        # The result of an operation is in private memory, unless the operation was in place.
        if array is self:
            return self
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any] | None) -> Any:
        return np.array(self)


def _reduce_shared_array(array: SharedArray) -> Any:
    if (segment := _get_segment(array)) is None or not array.size:
        return np.asarray(array).__reduce__()
    offset = array.ctypes.data - segment.address
    return SharedArray, (array.shape, array.dtype, segment, offset, array.strides)


ForkingPickler.register(SharedArray, _reduce_shared_array)


def copy_to_segment(
    arrays: Sequence[Array], aligned_with: Sequence[Array] | None = None, rank: int = 0
) -> list[Array]:
    """Return copies of `arrays` in one new segment. For `aligned_with` and `rank`, see `storage.allocate`."""
    specs = [
        storage.Spec(
            array.shape, array.dtype, "C" if array.flags.c_contiguous else "F" if array.flags.fnc else "K"
        )
        for array in arrays
    ]
    allocated = storage.allocate(
        aligned_with or arrays, specs, rank, lambda size: np.ndarray(size, np.uint8, Segment(Arena(size)))
    )
    for target, source in zip(allocated, arrays, strict=True):
        copy_if_changed(target, source)
    return [view_as_shared(array, {}) for array in allocated]


def _get_segment(array: Array) -> Segment | None:
    return next((base for base in iterate_bases(array) if isinstance(base, Segment)), None)


class FileMapping(NamedTuple):
    """A shared mapping of this process, as listed in `/proc/self/maps`."""

    address: int
    file_offset: int
    inode: int
    path: str


def _find_file_mapping(array: Array) -> FileMapping | None:
    """Ask Linux whether `array` is in a shared mapping, since `mmap` objects do not record their flags."""
    if sys.platform != "linux":
        return None
    address = array.ctypes.data
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        address_range, permissions, file_offset, _, inode, *path = line.split(maxsplit=5)
        start, stop = (int(bound, 16) for bound in address_range.split("-"))
        if start <= address < stop and permissions.endswith("s"):
            return FileMapping(start, int(file_offset, 16), int(inode), "".join(path))
    return None


def is_shared(array: Array) -> bool:
    return _get_segment(array) is not None or _find_file_mapping(array) is not None


def view_as_shared(array: Array, opened_segments: dict[FileMapping, Segment]) -> SharedArray:
    """Return a `SharedArray` over the memory of `array`, for which `is_shared` is true.

    `opened_segments` caches the files that are opened for memory that the user has mapped.
    """
    if (segment := _get_segment(array)) is not None:
        offset = array.ctypes.data - segment.address
    else:
        mapping = _find_file_mapping(array)
        assert mapping is not None
        if mapping not in opened_segments:
            descriptor = _open_mapped_file(mapping)
            opened_segments[mapping] = _create_owning_segment(Arena(os.fstat(descriptor).st_size, descriptor))
        segment, offset = opened_segments[mapping], array.ctypes.data - mapping.address + mapping.file_offset
    return SharedArray(array.shape, array.dtype, segment, offset, array.strides)


def _open_mapped_file(mapping: FileMapping) -> int:
    # An unlinked file can still be opened through one of its descriptors.
    for path in [*Path("/proc/self/fd").iterdir(), Path(mapping.path)]:
        with suppress(OSError):
            if os.path.realpath(path) == mapping.path and path.stat().st_ino == mapping.inode:
                return os.open(path, os.O_RDWR)
    raise ValueError(
        "a parameter is in an anonymous shared mapping, which only a forked process can inherit; "
        "build the model on fastopt.to_shared(params) instead"
    )
