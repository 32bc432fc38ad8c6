"""State dicts in torch's format, which torch's own optimizers can load too.

Format 3 holds plain values and copies of the state. A schedule is a record in its group's `lr`.
`_compat/torch_formats.py` reads what differs in earlier formats.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fastopt._compat.torch_formats import unwrap_values
from fastopt._core import validation
from fastopt._core.dtypes import SCALE_SUFFIX
from fastopt._core.options import Settings
from fastopt._core.signatures import get_signature
from fastopt._kernels.engine.engine import commit_calls
from fastopt._optimizer.interface import RuleDescription
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules import RULES
from fastopt.torch import _schedules
from fastopt.torch._driver import Driver
from fastopt.torch._groups import (
    IMPLEMENTATION_OPTIONS,
    ParamGroup,
    ParamGroups,
    get_param_name,
    read_optimizer_wide_options,
    to_storable_value,
    validate_group,
)
from fastopt.torch._quantized import dequantize_state
from fastopt.torch._schedules import POSITION, SCHEDULE, STEP_COUNT_KEY
from fastopt.torch._sharding import distribute_like, get_local_tensor, is_distributed
from fastopt.torch._state_entries import (
    FLOAT64_SUFFIX,
    IMPLIED_SCALARS,
    StateEntry,
    TorchState,
    validate_entry,
)
from fastopt.torch._tensors import get_compute_dtype

FORMAT_VERSION = 3
METADATA = "fastopt"  # a top-level key, which torch ignores
# The step count minus the highest count of a parameter. It stays valid if the metadata is not loaded, as
# under torch.distributed.checkpoint's allow_partial_load.
STEP_OFFSET = "lead"

_MAX_FLOAT32_INTEGER = 2**24
_KNOWN_STATE_NAMES = {
    name for rule in map(RuleDescription, RULES.values()) for name in (*rule.slots, *rule.scalar_state)
} | {"z"}  # of the schedulefree package, whose groups have the same entries as ours


@cache
def _get_torch_hyperparameters(rule: RuleDescription) -> set[str] | None:
    """Return the group entries of the rule's counterpart in `torch.optim`, or None if there is none."""
    bases = rule.optimizer_class.__mro__
    for base in bases[: bases.index(Optimizer)]:
        if counterpart := getattr(torch.optim, base.__name__, None):
            return set(counterpart([torch.zeros(1, 1)]).defaults)
    return None


def export_state_dict(driver: Driver, state_dict: dict[str, Any]) -> None:
    """Replace the live objects that torch's `state_dict` has packed with copies for `weights_only=True`."""
    rule, params = driver.rule, driver.list_params()
    records = _schedules.serialize_schedules(driver.read_schedules(), driver.step_count)
    state, max_step = dict(state_dict["state"]), 0
    for group, record in zip(state_dict["param_groups"], records, strict=True):
        group.update({name: to_storable_value(group[name]) for name in rule.defaults})
        if record is not None:
            group["lr"] = record
        if SCHEDULE in group:  # torch's swap_in_optimizer_params_and_state requires the live group's keys
            group[SCHEDULE] = group[POSITION] = None
        for key in group["params"]:
            if isinstance(state.get(key), dict):
                state[key] = _export_entry(rule, group, params[key], state[key])
                max_step = max(max_step, int(state[key].get("step", 0)))
    state_dict["state"] = state
    state_dict[METADATA] = {
        "format": FORMAT_VERSION,
        STEP_OFFSET: driver.step_count - max_step,
        "skipped_steps": driver.skipped_steps,
    }


def _export_entry(rule: RuleDescription, group: ParamGroup, param: Tensor, entry: StateEntry) -> StateEntry:
    """Return a copy of one parameter's state, in the dtypes and shapes that torch's optimizer has."""
    entry = unwrap_values(entry)
    exported = {name: _clone_tensor(value) for name, value in entry.items() if name not in rule.array_names}
    for name, value in entry.items():
        if name == "step":
            dtype = torch.float32 if value <= _MAX_FLOAT32_INTEGER else torch.float64
            exported[name] = torch.tensor(float(value), dtype=dtype)
        elif name in rule.scalar_state:
            has_counterpart = _get_torch_hyperparameters(rule) is not None
            dtype = get_compute_dtype(param.dtype).to_real() if has_counterpart else torch.float64
            exported[name] = torch.tensor(float(value), dtype=dtype)
            if dtype == torch.float32 and name not in IMPLIED_SCALARS:
                exported[name + FLOAT64_SUFFIX] = float(value)
        elif name in rule.array_names and (name in rule.slots or not name.endswith(SCALE_SUFFIX)):
            if isinstance(value, Tensor):
                value = _export_tensor(group, param, get_local_tensor(value), entry.get(name + SCALE_SUFFIX))
            exported[name] = value
    return exported


def _export_tensor(group: ParamGroup, param: Tensor, tensor: Tensor, scales: Tensor | None) -> Tensor:
    compute_dtype = get_compute_dtype(param.dtype)
    has_complex_axis = param.is_complex() and tensor.shape == (*get_local_tensor(param).shape, 2)
    tensor = tensor.detach()
    if tensor.dtype == torch.int8 or (tensor.dtype == torch.bfloat16 and group["state_dtype"] == "int8"):
        is_float64 = compute_dtype.to_real() == torch.float64
        tensor = dequantize_state(tensor.clone(), _clone_tensor(scales), has_complex_axis, is_float64)
        # A shard is saved as floats, because its blocks would not fit another number of ranks.
        return distribute_like(param, tensor.detach()) if is_distributed(param) else tensor
    if has_complex_axis:
        tensor = torch.complex(*tensor.to(compute_dtype.to_real()).unbind(-1))
    elif tensor.dtype == torch.bfloat16 and param.dtype != torch.bfloat16:
        tensor = tensor.to(compute_dtype)
    else:
        tensor = tensor.clone()
    return distribute_like(param, tensor)


def _clone_tensor(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


class AssignedState:
    """State-dict tensors that were assigned to `state`, as `swap_in_optimizer_params_and_state` does.

    torch's optimizers update such tensors in place. A binding replaces the counters and any tensor in another
    format than the core's, so `write_back` copies the results into the originals.
    """

    def __init__(self, state: TorchState) -> None:
        self._state = state
        self._originals = {
            param: dict(entry)
            for param, entry in state.items()
            # The step count of a state dict is a float, and that of live state an integer.
            if isinstance(entry, dict)
            and torch.is_tensor(step := entry.get("step"))
            and step.is_floating_point()
        }

    def write_back(self, rule: RuleDescription) -> None:
        for param, original_entry in self._originals.items():
            entry = self._state.get(param, {})
            for name, original in original_entry.items():
                value = entry.get(name)
                if isinstance(original, Tensor) and isinstance(value, Tensor) and value is not original:
                    parts = {key: entry[key] for key in (name, name + SCALE_SUFFIX) if key in entry}
                    original.detach().copy_(_export_entry(rule, {"state_dtype": None}, param, parts)[name])


class PendingLoad:
    """A validated state dict, which `commit` then loads atomically.

    In between, torch's `load_state_dict` runs its hooks and copies the groups of `remainder`. That omits the
    parameters' state, because torch would cast each tensor to its parameter's dtype.
    """

    def __init__(self, driver: Driver, state_dict: Mapping[str, Any]) -> None:
        driver.complete_groups()
        self._driver, rule, live_groups = driver, driver.rule, driver.groups
        stored_groups = list(map(unwrap_values, state_dict["param_groups"]))
        if [len(group["params"]) for group in stored_groups] != [
            len(group["params"]) for group in live_groups
        ]:
            raise ValueError("its parameter groups differ from the optimizer's in number or size")
        metadata = unwrap_values(state_dict.get(METADATA, {}))
        if metadata.get("format", FORMAT_VERSION) > FORMAT_VERSION:
            raise ValueError(
                f"it has format {metadata['format']}, newer than {FORMAT_VERSION}; upgrade fastopt"
            )

        groups = _merge_groups(rule, stored_groups, live_groups)
        stored_lrs = [group["lr"] for group in groups]
        lrs, self._restore_schedules = _schedules.deserialize_schedules(stored_lrs, driver.read_schedules())
        other_state, self._state = dict(state_dict["state"]), {}
        for group_index, (group, live_group) in enumerate(zip(groups, live_groups, strict=True)):
            group["lr"] = lrs[group_index]
            settings = validate_group(rule, group, live_group["params"], is_stored=True)
            for param_index, (key, param) in enumerate(
                zip(group["params"], live_group["params"], strict=True)
            ):
                if key in other_state:
                    name = get_param_name(live_group, group_index, param_index)
                    self._state[param] = _import_entry(
                        rule, settings, param, other_state.pop(key), name, is_from_fastopt=bool(metadata)
                    )
        read_optimizer_wide_options(groups)

        max_step = max((int(entry.get("step", 0)) for entry in self._state.values()), default=0)
        step_count = next(
            (
                record[STEP_COUNT_KEY]
                for record in (*stored_lrs, metadata)
                if type(record) is dict and STEP_COUNT_KEY in record
            ),
            max(max_step + metadata.get(STEP_OFFSET, 0), 0),
        )
        self._step_count = validation.check_integer("step_count", step_count)
        self._skipped_steps = validation.check_integer("skipped_steps", metadata.get("skipped_steps", 0))

        # These bypass torch, which would deep-copy the user's schedule object.
        self._schedule_entries = {}
        for index, schedule in enumerate(lrs):
            if callable(schedule):
                lr = groups[index]["lr"] = _schedules.get_stored_lr(
                    schedule, stored_lrs[index], self._step_count
                )
                self._schedule_entries[index] = schedule, self._step_count, lr
        self.remainder = {**state_dict, "state": other_state, "param_groups": groups}

    def commit(self, state: TorchState, groups: ParamGroups) -> None:
        """Install the state and groups that torch has built, even if a signal handler raises meanwhile."""
        state.update(self._state)
        for index, schedule_entry in self._schedule_entries.items():
            self._driver.schedules.write_schedule(index, groups[index], *schedule_entry)
        attributes = {
            "state": state,
            "groups": groups,
            "binding": None,
            "is_state_exposed": True,
            "grad_norm": None,
            "step_count": self._step_count,
            "skipped_steps": self._skipped_steps,
        }
        commit_calls([(self._restore_schedules,), (vars(self._driver).update, attributes)])


def _import_entry(
    rule: RuleDescription,
    settings: Settings,
    param: Tensor,
    stored: Mapping[str, Any],
    param_name: str,
    *,
    is_from_fastopt: bool,
) -> StateEntry:
    """Return a validated copy of one parameter's state."""
    stored = unwrap_values(stored)
    if foreign_names := sorted(stored.keys() & _KNOWN_STATE_NAMES - {*rule.slots, *rule.scalar_state}):
        raise ValueError(f"it holds {', '.join(foreign_names)}, so it is not the state of {rule.name}")
    step, scalar_state, tensors = validate_entry(rule, settings, param, stored, param_name)
    consumed_names = {*rule.array_names, *(name + FLOAT64_SUFFIX for name in rule.scalar_state)}
    entry = {name: _clone_tensor(value) for name, value in stored.items() if name not in consumed_names}
    if stored:
        entry["step"] = torch.tensor(step)
        entry |= dict(zip(rule.scalar_state, torch.tensor(scalar_state, dtype=torch.float64), strict=True))
    for name, tensor in tensors.items():
        # Under int8 the core would keep torch's bfloat16 state, since it uses that dtype for sparse updates.
        upcast = not is_from_fastopt and settings.state_dtype == "int8" and name in rule.slots
        dtype = get_compute_dtype(tensor.dtype) if upcast and tensor.is_floating_point() else tensor.dtype
        entry[name] = distribute_like(param, tensor.detach().to(dtype, copy=True))
    return entry


def _merge_groups(rule: RuleDescription, stored_groups: ParamGroups, live_groups: ParamGroups) -> ParamGroups:
    """Return the stored groups, with the optimizer's current value for each setting that they lack."""
    torch_names = _get_torch_hyperparameters(rule)
    for name, argument in get_signature(rule.optimizer_class).parameters.items():
        is_required = (
            name in rule.defaults
            and argument.kind is argument.POSITIONAL_OR_KEYWORD
            and (torch_names is None or name in torch_names)
        )
        if is_required and any(name not in group for group in stored_groups):
            raise ValueError(f"its groups have no {name}, so it is not the state of {rule.name}")
    groups = []
    for stored, live in zip(stored_groups, live_groups, strict=True):
        group = {
            name: live[name] for name in (*rule.defaults, *IMPLEMENTATION_OPTIONS) if name in live
        } | stored
        # As in torch, AdamW keeps its decoupled weight decay when it loads the state of Adam.
        if rule.defaults["decoupled_weight_decay"] and live["decoupled_weight_decay"]:
            group["decoupled_weight_decay"] = True
        groups.append(group)
    return groups
