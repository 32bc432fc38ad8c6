"""Passes a state from one trial to the next in this process without copying its large arrays.

The state is pickled as on every other runner, but its large arrays stay outside the pickle, in buffers that
the next trial uses directly. A buffer is copied only if another trial also starts from it, or if the user's
code keeps a reference to it after the trial.
"""

import io
import pickle
import weakref
from collections.abc import Buffer
from typing import Any

import numpy as np

from .snapshots import Definitions, SplitPickle, StateUnpickler, serialize_in_chunks

_MIN_BUFFER_BYTES = 65_536

type _TrackedBuffer = tuple[bytearray, weakref.ref[Any] | None]
"""A buffer, and a reference that is alive while any array uses the buffer."""


class BufferRecycler:
    """Deserializes the input state of one trial, and reuses its buffers for the output state."""

    def __init__(self, definitions: Definitions) -> None:
        self._definitions = definitions
        self._buffers: dict[tuple[int, int], _TrackedBuffer] = {}  # By address and size.

    def deserialize_state(self, snapshot: SplitPickle, owns_snapshot: bool) -> Any:
        buffers = snapshot.buffers if owns_snapshot else [bytearray(buffer) for buffer in snapshot.buffers]
        # Each unpickled array, and each view of it, keeps one of these alive.
        bases = [np.frombuffer(buffer, np.uint8) for buffer in buffers]
        self._buffers = {
            _get_memory_range(buffer): (buffer, weakref.ref(base))
            for buffer, base in zip(buffers, bases, strict=True)
        }
        return StateUnpickler(io.BytesIO(snapshot.data), self._definitions, bases).load()

    def serialize_state(self, holder: list[Any]) -> SplitPickle:
        """Remove the state from `holder`, which should be the caller's only reference to it."""
        chunks, pickle_buffers = serialize_in_chunks(holder.pop(), self._definitions, _MIN_BUFFER_BYTES)
        data = b"".join(chunks)
        tracked = list(map(self._reclaim_buffer, pickle_buffers))
        del chunks, pickle_buffers  # From here on, only the user's code can keep a base alive.
        return SplitPickle(
            data, [buffer if not base or base() is None else buffer[:] for buffer, base in tracked]
        )

    def _reclaim_buffer(self, buffer: pickle.PickleBuffer) -> _TrackedBuffer:
        """Return the input buffer that `buffer` covers exactly, or else an untracked copy."""
        return self._buffers.pop(_get_memory_range(buffer.raw()), None) or (bytearray(buffer.raw()), None)


def _get_memory_range(buffer: Buffer) -> tuple[int, int]:
    array = np.frombuffer(buffer, np.uint8)
    return array.ctypes.data, array.nbytes
