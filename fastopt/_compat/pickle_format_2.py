"""Reads optimizers that were pickled in format 2, which lists the arrays that share memory with them.

Every array that this module relocates has just been created by the unpickler.
"""

from typing import Any

import numpy as np

from fastopt._core.dtypes import Array, view_like_parameter
from fastopt._core.slots import EMA
from fastopt._core.state import State
from fastopt._kernels.common.relocation import relocate_array


class Overlap:
    """Arrays that shared a block of memory. Unpickling it makes them views of one block again."""

    def __setstate__(self, stored: dict[str, Any]) -> None:
        arrays: list[Array] = stored["arrays"]
        byte_count, misalignment = stored["size"], stored["phase"]
        layouts = list(zip(arrays, stored["places"], strict=True))  # each with its offset and strides
        start_addresses = {array.ctypes.data - offset for array, (offset, _) in layouts}
        if len(start_addresses) == 1 and all(array.strides == strides for array, (_, strides) in layouts):
            return  # The pickler has kept the views.
        covering_arrays = [
            array
            for array, layout in layouts
            if array.nbytes == byte_count and layout == (0, array.strides)
            if array.flags.forc and array.flags.writeable
        ]
        if covering_arrays:
            base = covering_arrays[0]
        else:
            base = np.zeros(misalignment + byte_count, np.uint8)[misalignment:]
        block = np.asarray(base).reshape(-1, order="A").view(np.uint8)
        for array, (offset, strides) in layouts:
            view = np.ndarray(array.shape, array.dtype, block, offset, strides)
            if not covering_arrays:
                view[...] = array
            relocate_array(array, view, base)


def load_shared_snapshot(snapshot: dict[str, Any], origin_pid: int) -> dict[str, Any]:
    """Return the snapshot of an optimizer that was in shared memory in the process `origin_pid`."""
    return snapshot | {"origin_pid": origin_pid}


def upgrade_pickle(pickled: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of the current format."""
    extras, origin_pid = dict(pickled["extras"]), pickled["snapshot"].get("origin_pid")
    return pickled | {
        "detached_error": extras.pop("_doubt", None) or pickled.get("doubt"),
        "extras": extras,
        "sharing": origin_pid and {"origin_pid": origin_pid},
    }


def attach_state_views(state: State, pickled: dict[str, Any]) -> None:
    """Make the arrays that the model kept from `ema_params` and `state` views of the restored state."""
    for array, index, name in pickled.get("mirrors", ()):
        stored = state.arrays[index][name]
        relocate_array(array, view_like_parameter(stored, state.tree.arrays[index]), stored)
        if name == EMA:
            state.lazy_ema.track_view(index, array)
