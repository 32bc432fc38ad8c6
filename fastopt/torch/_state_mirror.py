"""Exposes the core's state arrays and counters in torch's `state`, as tensors on the same memory."""

from collections.abc import Iterable, Sequence
from operator import is_
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fastopt._core import dtypes
from fastopt._core.dtypes import Array
from fastopt._core.state import State
from fastopt._optimizer.interface import RuleDescription
from fastopt.torch._sharding import distribute_like, get_local_tensor
from fastopt.torch._state_entries import StateEntry, TorchState
from fastopt.torch._tensors import STATE_DTYPES, view_as_array, view_as_tensor


class StateBuffer(NamedTuple):
    """One state array of the core, and the tensor on the same memory."""

    array: Array
    tensor: Tensor


class SharedCounter(NamedTuple):
    """A step count or scalar state as two 0-d arrays: the one in shared memory, and the engine's own."""

    shared: Array
    local: Array


class StateMirror:
    """Keeps torch's `state` in agreement with the core's, and detects the user's edits to it.

    Attributes:
        buffers: For each parameter, its state arrays and their tensors by name.
        unpublished: The indices of parameters that have no entry yet. As in torch, the first step creates it.
        shared_counters: The counters that the user has moved to shared memory, for Hogwild.
    """

    def __init__(
        self,
        rule: RuleDescription,
        core: State,
        params: list[Tensor],
        state: TorchState,
        buffers: list[dict[str, StateBuffer]],
    ) -> None:
        self._rule, self._core, self._params, self._state = rule, core, params, state
        self.buffers = buffers
        self.shared_counters: list[SharedCounter] = []
        self._published_arrays: list[dict[str, Array] | None] = [None] * len(params)
        self.unpublished = set(range(len(params)))
        self.publish_entries([index for index, param in enumerate(params) if state.get(param)])

    def publish_entries(self, indices: Iterable[int]) -> None:
        """Create or refresh the entries of these parameters."""
        for index in sorted(indices):
            entry = self._state.setdefault(self._params[index], {})
            if index in self.unpublished:
                self._publish_counters(index, entry)
            self._publish_arrays(index, entry)
            self.unpublished.discard(index)
        self._values = self._list_values()
        self._tensors = [get_local_tensor(value) for value in self._values if isinstance(value, Tensor)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def _publish_counters(self, index: int, entry: StateEntry) -> None:
        engine = self._core.engine
        counters = {"step": engine.steps[index, ...]}
        for column, name in enumerate(self._rule.scalar_state):
            counters[name] = engine.scalar_state[index, column, ...]
        for name, counter in counters.items():
            given = entry.get(name)
            if (
                type(given) is Tensor
                and given.untyped_storage().is_shared()
                and not given.ndim
                and given.dtype in STATE_DTYPES
            ):
                self.shared_counters.append(
                    SharedCounter(view_as_array(given.detach(), STATE_DTYPES), counter)
                )
            else:
                entry[name] = view_as_tensor(counter)

    def _publish_arrays(self, index: int, entry: StateEntry) -> None:
        arrays, buffers = self._core.arrays[index], self.buffers[index]
        for name in self._rule.array_names:
            if name not in arrays:
                entry.pop(name, None)
                buffers.pop(name, None)
        for name, array in arrays.items():
            # An adopted tensor must stay the published one, since its storage can be moved only through it.
            if name not in buffers or buffers[name].array is not array:
                view = array
                if array.itemsize > 2 and array.strides[-1:] == (
                    array.itemsize,
                ):  # it can be viewed as complex
                    view = dtypes.view_like_parameter(array, self._core.tree.arrays[index])
                buffers[name] = StateBuffer(array, view_as_tensor(view))
            if name not in entry or get_local_tensor(entry[name]) is not buffers[name].tensor:
                entry[name] = distribute_like(self._params[index], buffers[name].tensor)
        self._published_arrays[index] = arrays

    def publish_reallocated(self) -> None:
        """Refresh the entries of parameters to which the core has given other arrays."""
        reallocated = [
            index
            for index, published in enumerate(self._published_arrays)
            if published is not None and published is not self._core.arrays[index]
        ]
        if reallocated:
            self.publish_entries(reallocated)

    def publish_stepped(self) -> None:
        """Create the entries of parameters that have taken their first step."""
        steps = self._core.engine.steps
        if stepped := [index for index in self.unpublished if steps[index]]:
            self.publish_entries(stepped)

    def matches_state(self, state: TorchState) -> bool:
        """Return whether `state` still holds the published values, at the same addresses."""
        return (
            state is self._state
            and are_identical(self._list_values(), self._values)
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
        )

    def _list_values(self) -> list[object]:
        entries = self._state.values()
        return [value for entry in entries if isinstance(entry, dict) for value in entry.values()]

    def get_shared_step_count(self) -> int:
        """Return the highest step count in shared memory."""
        return max(
            (int(shared) for shared, local in self.shared_counters if local.dtype.kind == "i"), default=0
        )

    def load_shared_counters(self) -> list[float]:
        """Copy the shared counters into the engine, and return their values."""
        for shared, local in self.shared_counters:
            local[...] = shared
        return [local.item() for _, local in self.shared_counters]

    def store_shared_counters(self, loaded_values: list[float]) -> None:
        """Apply a step's changes to the shared counters, which other processes may have advanced too."""
        for (shared, local), loaded in zip(self.shared_counters, loaded_values, strict=True):
            if local.dtype.kind == "i":
                np.add(shared, local.item() - loaded, out=shared)
            elif local != loaded:
                shared[...] = local


def are_identical(first: Sequence[object], second: Sequence[object]) -> bool:
    """Return whether two sequences hold the same objects. `==` would compare tensors by element."""
    return len(first) == len(second) and all(map(is_, first, second))
