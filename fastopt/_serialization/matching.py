"""Matches the parameters and groups of a snapshot to those of an optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fastopt._core import dtypes, validation
from fastopt._core.options import are_values_equal
from fastopt._core.state import State

type Entry = Mapping[str, Any]
"""A parameter's entry in a snapshot's `state`, or a group's in its `groups`."""

_PARTIAL_LOAD_HINT = "With strict=False, the parameters that match are loaded."


class Unmatched(NamedTuple):
    """The parameters that `strict=False` has skipped, as paths such as `params['w']`.

    Attributes:
        missing: The optimizer's parameters that were not loaded.
        unexpected: The stored parameters that were not used. A shape or dtype mismatch is in both lists.
    """

    missing: list[str]
    unexpected: list[str]


def match_params(
    state: State, stored_entries: Mapping[str, Entry], strict: bool
) -> tuple[dict[int, Entry], Unmatched]:
    """Return the entries by parameter index. A namedtuple also matches a plain sequence, by position."""
    tree, entries, missing, unused = state.tree, {}, [], dict(stored_entries)
    first_names = ", ".join(list(stored_entries)[:3])
    names_by_position = {entry["position"]: name for name, entry in unused.items() if "position" in entry}
    for index, (param, path, positional_path) in enumerate(
        zip(tree.arrays, tree.paths, tree.positional_paths, strict=True)
    ):
        name = f"params{path}"
        candidates = name, f"params{positional_path}", names_by_position.get(name)
        stored_name = next((candidate for candidate in candidates if candidate in unused), None)
        if stored_name is None:
            mismatch = f"it has no {name}; its parameters begin with {first_names}"
        else:
            stored_dtype, stored_shape = unused[stored_name]["dtype"], tuple(unused[stored_name]["shape"])
            dtype = dtypes.get_dtype_name(param.dtype)
            if (stored_dtype, stored_shape) == (dtype, param.shape):
                entries[index] = unused.pop(stored_name)
                continue
            mismatch = (
                f"its {name} is {stored_dtype} of shape {stored_shape}, not {dtype} of shape {param.shape}"
            )
        if strict:
            raise ValueError(f"{mismatch}. {_PARTIAL_LOAD_HINT}")
        missing.append(name)
    if strict and unused:
        raise ValueError(f"it has {next(iter(unused))}, which this optimizer lacks. {_PARTIAL_LOAD_HINT}")
    if not entries:
        raise ValueError(f"none of its parameters matches; they begin with {first_names}")
    return entries, Unmatched(missing, list(unused))


def match_groups(
    state: State, stored_group_count: int, entries: Mapping[int, Entry], strict: bool
) -> list[int | None]:
    """Return each group's index among the stored groups, or None for a group that keeps its settings.

    Groups are matched through their members, since a dict of groups may be in another order. Empty groups are
    matched in order.
    """
    check_index = validation.make_integer_check(0, stored_group_count - 1)
    candidate_sets = [
        {check_index("group", entries[index]["group"]) for index in members if index in entries}
        for members in state.group_members
    ]
    if not strict:
        return [next(iter(candidates)) if len(candidates) == 1 else None for candidates in candidate_sets]
    empty_groups = iter(sorted(set(range(stored_group_count)).difference(*candidate_sets)))
    stored_indices = [
        index for candidates in candidate_sets for index in candidates or [next(empty_groups, -1)]
    ]
    if stored_group_count != len(candidate_sets) or sorted(stored_indices) != list(range(stored_group_count)):
        raise ValueError(
            f"its parameters are grouped differently ({stored_group_count} stored groups, "
            f"{len(candidate_sets)} in this optimizer)"
        )
    return list(stored_indices)


def check_immutable_hyperparameters(
    state: State,
    stored_groups: Sequence[Entry],
    entries: Mapping[int, Entry],
    stored_indices: Sequence[int | None],
) -> None:
    """Raise ValueError if a partial load would mix different immutable hyperparameters in one group."""
    rule = state.rule
    for members, settings, stored_index in zip(
        state.group_members, state.settings, stored_indices, strict=True
    ):
        keeps_state = any(index not in entries and state.engine.steps[index] for index in members)
        if stored_index is not None and not keeps_state:
            continue
        for source_index in {entries[index]["group"] for index in members if index in entries}:
            for name in rule._immutable_hyperparameters:
                stored_value = stored_groups[source_index].get(name, rule._defaults[name])
                if not are_values_equal(rule._validators[name](name, stored_value), getattr(settings, name)):
                    raise ValueError(
                        f"its {name}={stored_value!r} differs from this optimizer's, and determines the state"
                    )
