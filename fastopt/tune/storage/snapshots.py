"""Serializes the user's states.

Between trials a state exists only as a pickle, on every runner. Each trial therefore gets its own writable
copy, and a state that pickling alters is altered equally in one process, on a cluster and after a resume.
"""

import io
import math
import pickle
import pkgutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Buffer, Iterable, Mapping
from functools import cache
from operator import attrgetter
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastopt._compat.tune_code_objects import load_untagged_code
from fastopt._runtime.extras import require_extra
from fastopt._serialization.views import dump_with_views

from ..errors import InvalidReturnError
from .code_objects import reduce_code
from .state_files import StateFile

_PICKLE_PROTOCOL = 5
_BUFFER_ALIGNMENT = 16


class SplitPickle(NamedTuple):
    """A pickle with its out-of-band buffers, which are bytearrays or one-dimensional uint8 arrays."""

    data: bytes
    buffers: list[Any]


class RemoteState(ABC):
    """A state that a cluster holds."""

    file: StateFile | None = None  # Set if a worker has also written the state to the run's directory.

    @abstractmethod
    def fetch(self) -> bytes | SplitPickle:
        """Return a copy that the caller owns."""


Snapshot = bytes | SplitPickle | StateFile | RemoteState
"""A serialized state."""

Definitions = Mapping[str, Any]
"""The classes and functions of the user's script by qualified name, for a process that did not run it."""

NO_DEFINITIONS: Definitions = {}


def serialize_state(state: object, definitions: Definitions = NO_DEFINITIONS) -> bytes:
    return b"".join(serialize_in_chunks(state, definitions)[0])


def serialize_in_chunks(
    state: object, definitions: Definitions, min_buffer_bytes: float = math.inf
) -> tuple[list[bytes], list[pickle.PickleBuffer]]:
    """Return the chunks of a pickle, and its out-of-band buffers of at least `min_buffer_bytes`.

    Both may share memory with `state`.
    """
    try:
        return _pickle_state(pickle.Pickler, state, definitions, min_buffer_bytes)
    except pickle.PicklingError, AttributeError, TypeError:  # The state may hold a lambda or a local class.
        with require_extra("tune"):
            import cloudpickle  # type: ignore[import-untyped, unused-ignore]
    try:
        return _pickle_state(cloudpickle.Pickler, state, definitions, min_buffer_bytes)
    except Exception as error:
        raise InvalidReturnError(f"the state must be picklable, so that it can be copied: {error}") from error


def deserialize_state(snapshot: Snapshot, definitions: Definitions = NO_DEFINITIONS) -> Any:
    """Return a writable state that shares no memory with `snapshot`."""
    if isinstance(snapshot, StateFile):
        with snapshot.open_verified() as file:
            return StateUnpickler(file, definitions).load()
    local = snapshot.fetch() if isinstance(snapshot, RemoteState) else snapshot
    if not isinstance(local, SplitPickle):
        return StateUnpickler(io.BytesIO(local), definitions).load()
    # Fetched buffers are already copies.
    prepare_buffer = _make_writable_and_aligned if isinstance(snapshot, RemoteState) else bytearray
    return StateUnpickler(io.BytesIO(local.data), definitions, map(prepare_buffer, local.buffers)).load()


def _make_writable_and_aligned(buffer: NDArray[np.uint8]) -> Buffer:
    return buffer if buffer.flags.writeable and not buffer.ctypes.data % _BUFFER_ALIGNMENT else buffer.copy()


def make_portable(snapshot: Snapshot | None) -> Snapshot | None:
    """Return a snapshot that does not depend on a file of this machine."""
    if not isinstance(snapshot, StateFile):
        return snapshot
    with snapshot.open_verified() as file:
        return file.read()


def is_script_definition(value: object) -> bool:
    """Return whether `value` is a class or function that `__main__` has under its qualified name."""
    if not isinstance(value, type | FunctionType) or value.__module__ != "__main__":
        return False
    try:
        return attrgetter(value.__qualname__)(sys.modules["__main__"]) is value
    except AttributeError:
        return False


class StateUnpickler(pickle.Unpickler):
    """Looks up names of `__main__` in `definitions` first, and rejects bytecode of another Python version."""

    def __init__(self, file: BinaryIO, definitions: Definitions, buffers: Iterable[Buffer] = ()) -> None:
        super().__init__(file, buffers=buffers)
        self._definitions = definitions

    def find_class(self, module: str, name: str) -> Any:
        if module == "__main__" and name in self._definitions:
            return self._definitions[name]
        if (module, name) == ("pkgutil", "resolve_name"):
            return self._resolve_name
        if (module, name) == ("cloudpickle.cloudpickle", "_builtin_type"):
            get_type = super().find_class(module, name)
            return lambda type_name: load_untagged_code if type_name == "CodeType" else get_type(type_name)
        return super().find_class(module, name)

    def _resolve_name(self, path: str) -> Any:
        module, _, name = path.partition(":")
        return self.find_class(module, name) if module == "__main__" else pkgutil.resolve_name(path)


class _StatePicklerMixin:
    """Pickles the script's definitions by name. By value, a class would include the data that it uses."""

    definition_names: dict[int, str]  # By the id of each of the run's definitions.

    def reducer_override(self, value: Any) -> Any:
        if is_script_definition(value):
            return NotImplemented
        if id(value) in self.definition_names:  # Pickle would reject a name that `__main__` lacks.
            return pkgutil.resolve_name, (f"__main__:{self.definition_names[id(value)]}",)
        if not hasattr(super(), "reducer_override"):
            return NotImplemented
        return reduce_code(value) if isinstance(value, CodeType) else super().reducer_override(value)  # type: ignore[misc]


@cache
def _create_pickler_class(base: type) -> type:
    return type("StatePickler", (_StatePicklerMixin, base), {})


def _pickle_state(
    base: type, state: object, definitions: Definitions, min_buffer_bytes: float
) -> tuple[list[bytes], list[pickle.PickleBuffer]]:
    chunks: list[bytes] = []
    buffers: list[pickle.PickleBuffer] = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        if memoryview(buffer).nbytes < min_buffer_bytes:
            return True
        buffers.append(buffer)
        return False

    def create_pickler(pickler_class: type) -> Any:
        chunks.clear()
        buffers.clear()
        file = SimpleNamespace(write=chunks.append)
        pickler = pickler_class(file, _PICKLE_PROTOCOL, buffer_callback=keep_in_band)
        pickler.definition_names = {id(definition): name for name, definition in definitions.items()}
        return pickler

    dump_with_views(state, _create_pickler_class(base), create_pickler)
    return chunks, buffers
