"""Snapshots: the versioned description of an optimizer that state dicts, checkpoints and pickles share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastopt._core import dtypes
from fastopt._core.dtypes import Array
from fastopt._core.state import State
from fastopt._serialization import schedule_records

FORMAT = 2
VALUE_KEY = "value"  # The parameter itself, which only a checkpoint stores.
RESERVED_KEYS = ("group", "shape", "dtype", "step", "position", VALUE_KEY)
"""The keys of a parameter's entry, which no slot or scalar state may use as its name."""


def create_snapshot(state: State, copy_arrays: bool = False) -> dict[str, Any]:
    """Return the snapshot. It refers to the live state arrays unless `copy_arrays` is set."""
    state.flush_pending_updates()
    tree, engine, rule = state.tree, state.engine, state.rule
    entries = {}
    for index, (param, path, positional_path) in enumerate(
        zip(tree.arrays, tree.paths, tree.positional_paths, strict=True)
    ):
        entries[f"params{path}"] = {
            "group": tree.group_indices[index],
            "shape": list(param.shape),
            "dtype": dtypes.get_dtype_name(param.dtype),
            **({"position": f"params{positional_path}"} if positional_path != path else {}),
            "step": int(engine.steps[index]),
            **dict(zip(rule._scalar_state, engine.scalar_state[index].tolist(), strict=True)),
            **(_copy_state_arrays(state, index) if copy_arrays else state.arrays[index]),
        }
    lr_records = schedule_records.serialize_schedules([settings.lr for settings in state.settings])
    return {
        "format": FORMAT,
        "rule": rule.__name__,
        "step_count": engine.step_count,
        "skipped_steps": int(engine.counts[1]),
        "groups": [
            vars(settings) | {"lr": lr} for settings, lr in zip(state.settings, lr_records, strict=True)
        ],
        "state": entries,
    }


def _copy_state_arrays(state: State, index: int) -> dict[str, Array]:
    """Return one parameter's arrays for a state dict: complex like the parameter, bfloat16 decoded."""
    state_dtype = state.settings[state.tree.group_indices[index]].state_dtype

    def copy_array(array: Array) -> Array:
        if array.itemsize > 2:
            return np.array(dtypes.view_like_parameter(array, state.tree.arrays[index]))
        if state_dtype == "bfloat16" and array.dtype == dtypes.BFLOAT16:
            return dtypes.decode_array(np.asarray(array))
        # int8 state is not decoded, since its codes could not be recovered exactly from the values.
        return np.array(array)

    return {name: copy_array(array) for name, array in state.arrays[index].items()}


def check_format(snapshot: object, max_format: int) -> None:
    if not isinstance(snapshot, Mapping) or type(snapshot.get("format")) is not int or snapshot["format"] < 1:
        raise ValueError("it is not the state of a fastopt optimizer")
    if snapshot["format"] > max_format:
        raise ValueError(
            f"it has format {snapshot['format']} and this fastopt reads up to {max_format}; upgrade fastopt"
        )
