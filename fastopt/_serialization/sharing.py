"""Places parameters and optimizer state in shared memory, for Hogwild training."""

import os
import weakref
from collections.abc import Iterator, ValuesView
from copy import deepcopy
from multiprocessing import parent_process
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import numpy as np

from fastopt._core.dtypes import Array
from fastopt._core.slots import EMA
from fastopt._core.state import State
from fastopt._core.tree import Tree
from fastopt._kernels.common.relocation import relocate_array
from fastopt._kernels.engine.engine import commit_calls
from fastopt._serialization import segments
from fastopt._serialization.base_arrays import find_covered_bases

type Counters = dict[str | int, Array]
"""The counter arrays by name, and the row timestamps of each lazy EMA by its parameter's index."""

# A spawned process receives its descriptors only after pickling has ended, so they must outlive the pickler.
_opened_segments: weakref.WeakKeyDictionary[State, dict[segments.FileMapping, segments.Segment]] = (
    weakref.WeakKeyDictionary()
)


def to_shared(params: Any) -> Any:
    """Return a copy of `params`, in the same structure, whose arrays are in shared memory.

    Build the model and its optimizer on the result, and then call `share_memory`. `multiprocessing` and
    `concurrent.futures` send these arrays and their views by reference.

    Examples:
        >>> params = fastopt.to_shared({"table": np.zeros((100, 8))})
        >>> opt = fastopt.Adagrad(params).share_memory()
    """
    if isinstance(params, Iterator | ValuesView):
        params = list(params)
    arrays = Tree(params, allow_read_only=True).arrays
    return deepcopy(params, dict(zip(map(id, arrays), segments.copy_to_segment(arrays), strict=True)))


def share_state(state: State) -> None:
    """Replace the state arrays and counters with copies in shared memory."""
    state.flush_pending_updates()
    state.engine.check_not_stepping()
    state.engine.check_parameters(range(len(state.arrays)), True)
    if state.engine.shared:
        return
    for param, path in zip(state.tree.arrays, state.tree.paths, strict=True):
        if param.size and not segments.is_shared(param):
            raise ValueError(
                f"params{path} is not in shared memory, so other processes would train private copies; build "
                "the model and the optimizer on fastopt.to_shared(params)"
            )
    arrays, counters = _copy_state_arrays(state), _copy_counters(state)
    try:
        state.arrays[:] = arrays
    finally:
        state.restore(state.get_contents()._replace(values=None))  # Passes the new arrays to the engine.
    use_shared_counters(state, counters)


def _copy_state_arrays(state: State) -> list[dict[str, Array]]:
    ranks = {name: rank for rank, name in enumerate(state.slots.slots, 1)}
    copies: list[dict[str, Array]] = [{} for _ in state.arrays]
    for name in dict.fromkeys(name for arrays in state.arrays for name in arrays):
        indices = [index for index, arrays in enumerate(state.arrays) if name in arrays]
        sources = [state.arrays[index][name] for index in indices]
        params = [state.tree.real_views[index] for index in indices]
        for index, array in zip(
            indices, segments.copy_to_segment(sources, params, ranks.get(name, 0)), strict=True
        ):
            copies[index][name] = array
    return copies


def _get_counters(state: State) -> Counters:
    engine, lazy_ema = state.engine, state.lazy_ema
    counters: Counters = {"counts": engine.counts, "steps": engine.steps, "scalar_state": engine.scalar_state}
    return counters | {"ages": lazy_ema.ages} | lazy_ema.row_ages


def _copy_counters(state: State) -> Counters:
    counters = _get_counters(state)
    for index, param in enumerate(state.tree.arrays):
        if param.ndim and EMA in state.arrays[index]:  # Any process may later step it by rows.
            counters[index] = np.zeros(len(param))
    return dict(zip(counters, segments.copy_to_segment(list(counters.values())), strict=True))


def use_shared_counters(state: State, counters: Counters) -> None:
    """Switch the optimizer to `counters`, and mark it as shared."""
    engine = state.engine
    row_ages = {index: array for index, array in counters.items() if isinstance(index, int)}
    commit_calls(
        [
            (engine.move_counters, counters["counts"], counters["steps"], counters["scalar_state"]),
            (setattr, state.lazy_ema, "ages", counters["ages"]),
            (setattr, state.lazy_ema, "row_ages", row_ages),
            (setattr, state.slots, "allocator", _reject_allocation),
            (setattr, engine, "shared", True),
            (setattr, engine, "has_pending_ema", True),  # Another process may leave EMA updates pending.
        ]
    )


def _reject_allocation(byte_count: int) -> NoReturn:
    raise RuntimeError(
        "this operation needs new state arrays, which the other processes would not see; set the options "
        'before share_memory(), and use state_dtype="bfloat16" instead of "int8" with a RowGrad'
    )


class SharedStateHandle:
    """The entry of a shared optimizer's pickle. It is unpickled as a dict that depends on the pickler.

    Under `multiprocessing` the dict refers to the shared memory. Any other pickler makes a private copy of
    the optimizer, and the dict has only the id of the original process.
    """

    def __init__(self, state: State) -> None:
        self.state = state

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({"origin_pid": os.getpid()},)

    def reduce_by_reference(self) -> tuple[Any, ...]:
        state, opened_segments = self.state, _opened_segments.setdefault(self.state, {})
        bases = [base for base, _ in find_covered_bases(state.tree.arrays)]
        handle = {
            "counters": _get_counters(state),
            "state_keys": [(index, name) for index, arrays in enumerate(state.arrays) for name in arrays],
            # Other array types, such as np.memmap, are pickled by value even if they are in shared memory.
            "references": [
                (array, segments.view_as_shared(array, opened_segments))
                for array in (*bases, *state.tree.arrays)
                if array.size and not isinstance(array, segments.SharedArray)
            ],
        }
        return dict, (handle,)


ForkingPickler.register(SharedStateHandle, SharedStateHandle.reduce_by_reference)


def attach_received_arrays(handle: dict[str, Any]) -> None:
    """Point the just unpickled copies of shared parameters at the shared memory."""
    for array, shared in handle["references"]:
        relocate_array(array, shared, shared)


def get_private_copy_error(handle: dict[str, Any]) -> str | None:
    """Return an error message if a private copy has reached a child process, as under `joblib.Parallel`."""
    parent = parent_process()
    if parent is None or parent.pid != handle.get("origin_pid"):
        return None
    return (
        "this is a private copy of an optimizer in shared memory, so its steps would not reach the other "
        "processes. Send it with multiprocessing or concurrent.futures, or call opt.rebind(opt.params) "
        "to train the copy alone."
    )
