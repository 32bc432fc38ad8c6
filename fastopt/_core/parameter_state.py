"""The mapping that `opt.state` has for each parameter."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastopt._core import dtypes, validation
from fastopt._core.dtypes import COMPENSATION, Array
from fastopt._core.gradients import to_real_array
from fastopt._core.slots import EMA
from fastopt._core.state import State
from fastopt._kernels.engine.engine import commit_calls, copy_if_changed


class ParameterState(Mapping[str, Any]):
    """One parameter's `step`, scalar state and live state arrays.

    An assignment copies the values. An array in a low-precision `state_dtype` is returned as a float32 copy,
    which is read-only so that an edit cannot be silently lost.
    """

    def __init__(self, state: State, index: int) -> None:
        self._state, self._paths, self._index = state, state.tree.paths, index

    def __iter__(self) -> Iterator[str]:
        state = self._state
        names = state.slots.get_names(state.arrays[self._get_index()])
        return iter(["step", *state.rule._scalar_state, *(name for name in names if name != COMPENSATION)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        state = self._state
        with state.lock:
            if (scalar := self._get_scalar_view(name)) is not None:
                return scalar.item()
            index = self._get_index()
            state.flush_pending_updates([index])
            if name == EMA:
                values = state.lazy_ema.read(state, index)
            else:
                values = dtypes.decode_slot(state.arrays[index], name).view()
                values.flags.writeable = state.arrays[index][name].itemsize > 2
            return dtypes.view_like_parameter(values, state.tree.arrays[index])

    def __setitem__(self, name: str, value: Any) -> None:
        with self._state.lock:
            if (scalar := self._get_scalar_view(name)) is not None:
                check = validation.check_integer if name == "step" else validation.check_finite
                scalar[...] = check(name, value)
                return
            current = self[name]
            values = np.broadcast_to(to_real_array(value, name, current.dtype.kind == "c"), current.shape)
            if not np.isfinite(values).all():
                raise ValueError(f"{name} must be finite")
            arrays = self._state.arrays[self._get_index()]
            encoded = dtypes.encode_slot(dtypes.view_as_real(values.astype(current.dtype)), name, arrays)
            commit_calls([(copy_if_changed, arrays[key], array) for key, array in encoded.items()])

    def __repr__(self) -> str:
        return repr(dict(self))

    def _get_index(self) -> int:
        paths = self._state.tree.paths
        if paths is not self._paths:  # `rebind` has replaced the list.
            self._index, self._paths = paths.index(self._paths[self._index]), paths
        return self._index

    def _get_scalar_view(self, name: str) -> Array | None:
        """Return a 0-d view of the step count or of a state scalar, or None if `name` is an array."""
        state, index = self._state, self._get_index()
        if name not in iter(self):
            raise KeyError(name)
        if name in state.rule._scalar_state:
            return state.engine.scalar_state[index, list(state.rule._scalar_state).index(name), ...]
        return state.engine.steps[index, ...] if name == "step" else None
