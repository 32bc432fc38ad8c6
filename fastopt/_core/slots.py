"""Decides which state arrays a parameter has and in which formats, and allocates and fills them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fastopt._core import dtypes, storage
from fastopt._core.dtypes import BFLOAT16, COMPENSATION, INT8, SCALE_SUFFIX, Array
from fastopt._core.options import Settings
from fastopt._core.rule import Rule, Slot, get_per_element_options
from fastopt._core.storage import Spec
from fastopt._core.tree import Tree
from fastopt._kernels.engine.engine import copy_if_changed

EMA = "ema"

type Arrays = dict[str, Array]
"""One parameter's state arrays by name, as stored."""

type ArraysByParam = Mapping[int, Arrays] | Sequence[Arrays]

type Call = tuple[Any, ...]
"""An item for `commit_calls`: a compiled function that cannot fail, followed by its arguments."""


class Slots:
    """The slots of an update rule, followed by the EMA and the compensation term.

    A slot that is disabled keeps its array, so that enabling it again resumes from the same values. Each
    `param` below is a parameter's real view.
    """

    def __init__(self, rule: type[Rule]) -> None:
        self.allocator: storage.Allocator = storage.allocate_private_bytes
        self.slots = {**rule._slots, EMA: Slot(exact=True), COMPENSATION: Slot(exact=True)}

    def get_names(self, arrays: Arrays) -> list[str]:
        """Return the names of the slots in `arrays`, without their scales."""
        return [name for name in self.slots if name in arrays]

    def get_layout_key(self, settings: Settings) -> object:
        """Return a value that is equal for settings that require the same operands."""
        switches = [
            bool(getattr(settings, name))
            for slot in self.slots.values()
            for name in (slot.when, slot.exact)
            if isinstance(name, str)
        ]
        option_ids = {name: id(array) for name, array in get_per_element_options(settings).items()}
        return switches, option_ids, settings.ema_decay is None, settings.state_dtype, settings.param_rounding

    def is_enabled(self, name: str, settings: Settings, param: Array) -> bool:
        """Return whether a step with these settings uses the slot."""
        if name == EMA:
            return settings.ema_decay is not None
        if name == COMPENSATION:
            return param.itemsize == 2 and settings.param_rounding == "compensated"
        slot = self.slots[name]
        is_enabled = not slot.transient and (not slot.when or bool(getattr(settings, slot.when)))
        return is_enabled and (not slot.shape or slot.shape(settings, param.shape) is not None)

    def select_enabled(self, settings: Settings, param: Array, arrays: Arrays) -> Arrays:
        """Return the arrays that a step uses, with their scales."""
        names = [name for name in self.get_names(arrays) if self.is_enabled(name, settings, param)]
        return {key: arrays[key] for name in names for key in (name, name + SCALE_SUFFIX) if key in arrays}

    def has_bfloat16(self, arrays: Arrays) -> bool:
        return any(arrays[name].dtype == BFLOAT16 for name in self.get_names(arrays))

    def get_specs(
        self, name: str, settings: Settings, param: Array, is_widened: bool = False
    ) -> dict[str, Spec]:
        """Return the layouts of a slot's array and of its scales. `is_widened` replaces int8 by bfloat16."""
        slot, compute_dtype = self.slots[name], dtypes.get_compute_dtype(param.dtype)
        shape = slot.shape(settings, param.shape) if slot.shape else param.shape
        if shape is None:
            return {}
        if name == COMPENSATION:
            return {name: Spec(shape, np.dtype(np.int16))}
        if shape != param.shape:
            return {name: Spec(shape, compute_dtype, "C")}
        is_exact = getattr(settings, slot.exact) if isinstance(slot.exact, str) else slot.exact
        if is_exact or not settings.state_dtype:
            return {name: Spec(shape, compute_dtype)}
        if settings.state_dtype == "bfloat16" or is_widened or param.size < 2:
            return {name: Spec(shape, BFLOAT16)}
        scale_shape, order = dtypes.get_scale_layout(param)
        return {name: Spec(shape, INT8, order), name + SCALE_SUFFIX: Spec(scale_shape, BFLOAT16, order)}

    def prepare_arrays(
        self,
        tree: Tree,
        current_arrays: Sequence[Arrays],
        settings_by_param: Mapping[int, Settings],
        sources: ArraysByParam,
        widened_indices: Collection[int],
        param_values: Sequence[Array] | None,
    ) -> tuple[dict[int, Arrays], list[Call]]:
        """Return state arrays with the values of `sources` for the parameters in `settings_by_param`.

        A current array with the right layout is reused, which keeps the user's views of it live. It is filled
        by the returned calls, whereas a new array is filled at once. A slot that `sources` lacks gets its
        initial value. `param_values` are the values that the same commit gives the parameters, if any.
        """
        params = tree.real_views
        values = params if param_values is None else list(map(dtypes.view_as_real, param_values))
        arrays: dict[int, Arrays] = {index: {} for index in settings_by_param}
        calls: list[Call] = []
        for slot_number, name in enumerate(self.slots, 1):
            required = {
                index: specs
                for index, settings in settings_by_param.items()
                if self.is_enabled(name, settings, params[index])
                or (name in sources[index] and name != COMPENSATION)
                if (specs := self.get_specs(name, settings, params[index], index in widened_indices))
            }
            allocated = self._allocate_missing(params, current_arrays, required, slot_number)
            for index, specs in required.items():
                targets = allocated.get(index) or {key: current_arrays[index][key] for key in specs}
                arrays[index] |= targets
                contents = self._get_contents(
                    name, targets, sources[index], settings_by_param[index], values[index], tree.paths[index]
                )
                for key, target in targets.items():
                    if index in allocated:
                        if key in contents:
                            copy_if_changed(target, contents[key])
                    elif contents.get(key) is not target:
                        calls.append((copy_if_changed, target, contents.get(key, np.zeros((), target.dtype))))
        return arrays, calls

    def _allocate_missing(
        self,
        params: Sequence[Array],
        current_arrays: Sequence[Arrays],
        required: Mapping[int, Mapping[str, Spec]],
        slot_number: int,
    ) -> dict[int, Arrays]:
        """Allocate one slot, in one block, for each parameter whose current arrays do not match."""
        allocated: dict[int, Arrays] = {
            index: {}
            for index, specs in required.items()
            if not all(spec.matches(current_arrays[index].get(key)) for key, spec in specs.items())
        }
        if missing := [(index, key) for index in allocated for key in required[index]]:
            new_arrays = storage.allocate(
                [params[index] for index, _ in missing],
                [required[index][key] for index, key in missing],
                slot_number,
                self.allocator,
            )
            for (index, key), array in zip(missing, new_arrays, strict=True):
                allocated[index][key] = array
        return allocated

    def _get_contents(
        self, name: str, targets: Arrays, source: Arrays, settings: Settings, param: Array, path: str
    ) -> Arrays:
        """Return what `targets` must hold, in their own formats. An absent key stands for zeros."""
        if name not in source:
            if name == EMA:
                return {name: dtypes.decode_array(param, source.get(COMPENSATION))}
            initial = self.slots[name].initial
            if initial and (value := getattr(settings, initial)):
                return dtypes.encode_slot(np.broadcast_to(value, targets[name].shape), name, targets)
            return {}
        if all(Spec(target.shape, target.dtype).matches(source.get(key)) for key, target in targets.items()):
            return source
        values = dtypes.decode_slot(source, name)
        is_low_precision = targets[name].itemsize < 4
        if is_low_precision and max(values.max(initial=0), -values.min(initial=0)) > dtypes.BFLOAT16_MAX:
            raise ValueError(f"the {name} of params{path} is too large for {settings.state_dtype}")
        return dtypes.encode_slot(values, name, targets)
