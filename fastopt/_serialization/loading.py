"""Restores an optimizer from a snapshot. Everything is validated first, then written in one commit."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fastopt._compat.snapshots import upgrade_snapshot
from fastopt._core import validation
from fastopt._core.options import OPTIMIZER_WIDE_OPTIONS, Settings, are_values_equal
from fastopt._core.slots import Call
from fastopt._core.state import State, StateContents
from fastopt._serialization import matching, schedule_records, stored_arrays
from fastopt._serialization.errors import convert_load_errors
from fastopt._serialization.matching import Unmatched
from fastopt._serialization.snapshot import FORMAT, check_format

_check_count = validation.make_integer_check(0)


def validate_keep(state: State, keep: str | Iterable[str]) -> list[str]:
    """Return the hyperparameter names in the `keep` argument of `load` or `load_state_dict`."""
    names = [keep] if isinstance(keep, str) else list(keep)
    for name in names:
        state.rule._check_name(name, ValueError)
        if name in state.rule._immutable_hyperparameters:
            raise ValueError(f"keep cannot contain {name}, because the stored state depends on its value")
    return names


def restore_snapshot(
    state: State,
    snapshot: Mapping[str, Any],
    source: str,
    *,
    load_params: bool = False,
    strict: bool = True,
    keep: Collection[str] = (),
    extra_calls: Iterable[Call] = (),
) -> Unmatched:
    """Copy `snapshot` into `state`, or raise ValueError and change nothing.

    Args:
        state: The optimizer's state.
        snapshot: The result of `create_snapshot`, or a checkpoint's header.
        source: What to call the snapshot in error messages.
        load_params: Also load the parameter values, which only a checkpoint has.
        strict: Require that all parameters and groups match.
        keep: The hyperparameters that keep their current values.
        extra_calls: Further calls for the same commit.
    """
    state.sync_replaced_params()
    if not strict:
        state.flush_pending_updates()  # The EMAs of unmatched parameters are kept.
    rule, engine, tree = state.rule, state.engine, state.tree
    with convert_load_errors(source):
        check_format(snapshot, FORMAT)
        if snapshot["rule"] != rule.__name__:
            raise ValueError(f"it was saved by {snapshot['rule']}, and this optimizer is {rule.__name__}")
        snapshot = upgrade_snapshot(snapshot)
        engine.check_parameters(range(len(tree.arrays)), load_params)
        entries, unmatched = matching.match_params(state, snapshot["state"], strict)
        counts = np.array([_check_count(name, snapshot[name]) for name in ("step_count", "skipped_steps")])
        stored_groups = snapshot["groups"]
        stored_indices = matching.match_groups(state, len(stored_groups), entries, strict)
        settings, calls = _read_settings(state, snapshot, stored_indices, keep)
        if not strict:
            matching.check_immutable_hyperparameters(state, stored_groups, entries, stored_indices)
        arrays, params = list(state.arrays), list(tree.arrays)
        steps, scalar_state = engine.steps.copy(), engine.scalar_state.copy()
        for index, entry in entries.items():
            steps[index] = _check_count("step", entry["step"])
            scalar_state[index] = [validation.check_finite(name, entry[name]) for name in rule._scalar_state]
            arrays[index] = stored_arrays.read_state_arrays(
                state, index, entry, settings[tree.group_indices[index]], stored_groups[entry["group"]]
            )
            if load_params:
                params[index] = stored_arrays.read_param(state, index, entry)
        contents = StateContents(
            settings, arrays, counts, steps, scalar_state, params if load_params else None
        )
        state.restore(contents, [*calls, *extra_calls])
    return unmatched


def _read_settings(
    state: State, snapshot: Mapping[str, Any], stored_indices: Sequence[int | None], keep: Collection[str]
) -> tuple[list[Settings], list[Call]]:
    """Return each group's validated settings, and the calls that restore the schedules and the defaults."""
    rule, stored_groups = state.rule, snapshot["groups"]
    for name in OPTIMIZER_WIDE_OPTIONS:
        if any(group.get(name) != stored_groups[0].get(name) for group in stored_groups):
            raise ValueError(f"its groups have different values for {name}")
    optimizer_options = {
        name: stored_groups[0].get(name, rule._defaults[name]) for name in OPTIMIZER_WIDE_OPTIONS
    }
    groups = [
        vars(current) | optimizer_options if index is None else {**rule._defaults, **stored_groups[index]}
        for current, index in zip(state.settings, stored_indices, strict=True)
    ]

    lr_sources = (
        {}
        if "lr" in keep
        else {group: index for group, index in enumerate(stored_indices) if index is not None}
    )
    records = [stored_groups[index]["lr"] for index in lr_sources.values()]
    current_lrs = [
        getattr(state.settings[group], "lr", None) for group in lr_sources
    ]  # Unset when unpickling.
    learning_rates, restore_schedules = schedule_records.deserialize_schedules(records, current_lrs)
    samples = snapshot.get("function_rates") or [None] * len(stored_groups)
    schedule_records.check_samples(records, current_lrs, [samples[index] for index in lr_sources.values()])
    for group, lr in zip(lr_sources, learning_rates, strict=True):
        groups[group]["lr"] = lr

    settings = []
    for values, current, has_float32 in zip(groups, state.settings, state.has_float32, strict=True):
        options = {
            name: getattr(current, name) if name in keep else _read_option(value)
            for name, value in values.items()
        }
        settings.append(rule._validate_settings({}, options, has_float32, stored=True))
    common_values = {
        name: value
        for name, value in vars(settings[0]).items()
        if all(are_values_equal(value, getattr(other, name)) for other in settings[1:])
    }
    return settings, [(restore_schedules,), (state.defaults.update, common_values)]


def _read_option(value: object) -> object:
    """Read an option that is an array (`lr_scale`) or a pair with arrays (`bounds`)."""
    if isinstance(value, list) and len(value) == 2:
        return [item.read_values() if isinstance(item, stored_arrays.LazyArray) else item for item in value]
    return value.read_values() if isinstance(value, stored_arrays.LazyArray) else value
