"""Reads and validates the arrays in one parameter's snapshot entry."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from fastopt._core import dtypes
from fastopt._core.dtypes import BFLOAT16, COMPENSATION, INT8, SCALE_SUFFIX, Array, Shape
from fastopt._core.options import Settings
from fastopt._core.slots import EMA
from fastopt._core.state import State
from fastopt._serialization.matching import Entry
from fastopt._serialization.snapshot import VALUE_KEY


class LazyArray(ABC):
    """An array in a file, whose values are read on demand."""

    shape: Shape
    dtype: np.dtype[Any]

    @abstractmethod
    def read_values(self, is_shape_validated: bool = False) -> Array:
        """Return the array. Unless the caller has validated the shape, an implausible size raises."""


def read_param(state: State, index: int, entry: Entry) -> Array:
    """Return the stored values of parameter `index`, with its shape and dtype."""
    param = state.tree.arrays[index]
    dtype = BFLOAT16 if dtypes.get_dtype_name(param.dtype) == "bfloat16" else param.dtype
    return _read_array(state, index, VALUE_KEY, entry[VALUE_KEY], [param.shape], [dtype]).view(param.dtype)


def read_state_arrays(
    state: State, index: int, entry: Entry, settings: Settings, stored_group: Entry
) -> dict[str, Array]:
    """Return the state arrays of parameter `index` in their stored precision, with complex ones as real.

    `settings` are those after the load. They differ from `stored_group` in the hyperparameters named by
    `keep`. A slot that only a kept hyperparameter enables is omitted, so that it is initialized.
    """
    slots, param, arrays = state.slots, state.tree.real_views[index], {}
    stored_settings = Settings(
        **{name: stored_group.get(name, value) for name, value in vars(settings).items()}
    )
    any_precision = [dtypes.get_compute_dtype(param.dtype), np.dtype(np.float32), BFLOAT16, INT8]
    for name in slots.slots:
        spec = slots.get_specs(name, settings, param).get(name)
        is_required = slots.is_enabled(name, settings, param) and slots.is_enabled(
            name, stored_settings, param
        )
        is_stale = name == EMA and settings.ema_decay is not None and not is_required
        if spec is None or is_stale or not (is_required or name in entry):
            continue
        stored = _convert_array_like(entry[name])
        if isinstance(stored, np.ndarray):
            stored = dtypes.view_as_real(stored)
        has_fixed_dtype = name in (EMA, COMPENSATION) or spec.shape != param.shape
        array = _read_array(
            state, index, name, stored, [spec.shape], [spec.dtype] if has_fixed_dtype else any_precision
        )
        if array.dtype == INT8:
            arrays[name + SCALE_SUFFIX] = _read_scales(state, index, name + SCALE_SUFFIX, entry)
        elif array.dtype == BFLOAT16 and settings.state_dtype == "int8" != stored_settings.state_dtype:
            # With state_dtype="int8", bfloat16 marks a parameter with row updates and would be kept.
            array = dtypes.decode_array(array)
        arrays[name] = array
    return arrays


def _read_scales(state: State, index: int, name: str, entry: Entry) -> Array:
    """Return the block scales of int8 state as bfloat16 bits, in C or Fortran block order."""
    param = state.tree.real_views[index]
    # Only the order of these strides matters; the views are never read.
    layouts = [
        np.lib.stride_tricks.as_strided(param, strides=sorted(range(param.ndim), reverse=is_c_order))
        for is_c_order in (True, False)
    ]
    shapes = [dtypes.get_scale_layout(layout)[0] for layout in layouts if param.size > 1]
    scales = _read_array(state, index, name, _convert_array_like(entry[name]), shapes, [BFLOAT16])
    # A scale is a power of two. Its sign selects the codes' exponent range, which must not overflow.
    mantissas, exponents, exponent_ranges = scales & 0x7F, scales >> 7 & 0xFF, np.where(scales >> 15, 16, 32)
    if mantissas.any() or (exponents + exponent_ranges > 0xFF).any():
        raise ValueError(f"its {name} of params{state.tree.paths[index]} contains invalid scales")
    return scales


def _convert_array_like(value: object) -> object:
    # An array keeps its identity, by which `State.restore` skips copying shared state onto itself.
    return np.asarray(value) if hasattr(value, "__array__") and not isinstance(value, np.ndarray) else value


def _read_array(
    state: State,
    index: int,
    name: str,
    stored: object,
    shapes: list[Shape],
    accepted_dtypes: list[np.dtype[Any]],
) -> Array:
    """Return `stored` in native byte order, after checking that its shape and dtype are among those given."""
    description = f"its {name} of params{state.tree.paths[index]}"
    if not isinstance(stored, LazyArray | np.ndarray):
        raise ValueError(f"{description} is not an array")
    dtype = stored.dtype.newbyteorder("=")
    if stored.shape not in shapes or dtype not in accepted_dtypes:
        expected = f"{accepted_dtypes[0]} of shape {shapes[0]}" if shapes else "absent"
        raise ValueError(f"{description} is {dtype} of shape {stored.shape}, not {expected}")
    array = stored.read_values(is_shape_validated=True) if isinstance(stored, LazyArray) else stored
    return array if array.dtype.isnative else array.astype(dtype)
