"""Implements `Optimizer.rebind`: transfers an optimizer's state to a model that has changed."""

from collections.abc import Sequence
from typing import Any

from fastopt._core import dtypes, reindexing
from fastopt._core.dtypes import COMPENSATION, Array
from fastopt._core.options import are_values_equal, check_group_overrides
from fastopt._core.reindexing import AxisIndices
from fastopt._core.slots import EMA, Arrays
from fastopt._core.state import State, StateContents
from fastopt._core.tree import Tree
from fastopt._kernels.engine.engine import copy_if_changed


def rebind(state: State, params: Any, indices: Any = None) -> None:
    """Make `state` train `params`, or raise and leave it unchanged."""
    state.engine.check_not_stepping()
    tree = Tree(params)
    old_indices = _match_params(state.tree, tree)
    selections = reindexing.parse_indices(indices, tree, state.tree, old_indices)
    for index, old_index in enumerate(old_indices):
        if old_index is not None and index not in selections:
            _check_leading_part(state, old_index, tree, index)
    settings = _regroup(state, tree, old_indices)
    if not selections and _is_same_model(state, tree, old_indices, settings):
        state.set_tree(tree)
        return
    if state.engine.shared:
        raise RuntimeError("an optimizer in shared memory cannot change its shapes or groups; rebind a copy")
    state.lazy_ema.flush(state, filter(state.engine.is_layout_unchanged, range(len(state.arrays))))

    new = State(state.rule, tree)
    contents = StateContents(
        [
            state.rule._validate_settings({}, values, has_float32)
            for values, has_float32 in zip(settings, new.has_float32, strict=True)
        ],
        [{} for _ in tree.arrays],
        state.engine.counts,
        new.engine.steps.copy(),
        new.engine.scalar_state.copy(),
    )
    resized: dict[int, int] = {}
    for index, old_index in enumerate(old_indices):
        if old_index is None:
            continue
        if index not in selections and _has_same_layout(state, old_index, tree.real_views[index]):
            contents.arrays[index] = _get_started_arrays(state, old_index)
        elif _can_keep_part(state, old_index, tree.real_views[index], index in selections):
            resized[index] = old_index
        else:
            continue
        contents.steps[index] = state.engine.steps[old_index]
        contents.scalar_state[index] = state.engine.scalar_state[old_index]
    new.restore(contents)
    for index, old_index in resized.items():
        _copy_kept_elements(state, old_index, new, index, selections.get(index, ()))
    state.replace_with(new)


def _match_params(old: Tree, new: Tree) -> list[int | None]:
    """Return each new parameter's index in `old`, or None.

    Parameters match by path, unless an array has traded paths with others, as after `del layers[0]`.
    """
    by_path = {path: index for index, path in enumerate(old.paths)}
    by_identity = {id(array): index for index, array in enumerate(old.arrays)}
    new_paths = set(new.paths)
    identical = {
        path: index
        for path, array in zip(new.paths, new.arrays, strict=True)
        if (index := by_identity.get(id(array))) is not None
        if path in by_path or old.paths[index] in new_paths
    }
    claimed = set(identical.values())
    matches = {path: index for path, index in by_path.items() if index not in claimed} | identical
    return [matches.get(path) for path in new.paths]


def _is_same_model(
    state: State, tree: Tree, old_indices: Sequence[int | None], settings: Sequence[dict[str, Any]]
) -> bool:
    """Return whether at most the array objects have changed, so that all state can stay in place."""
    return (
        (tree.paths, tree.group_indices) == (state.tree.paths, state.tree.group_indices)
        and old_indices == list(range(len(tree.arrays)))
        and len(settings) == len(state.settings)
        and all(_has_same_layout(state, index, array) for index, array in enumerate(tree.real_views))
        and all(
            are_values_equal(value, getattr(current, name))
            for values, current in zip(settings, state.settings, strict=True)
            for name, value in values.items()
        )
    )


def _has_same_layout(state: State, old_index: int, array: Array) -> bool:
    old = state.tree.real_views[old_index]
    # After an in-place `resize`, only the state arrays still have the old shape.
    state_fits = state.engine.is_layout_unchanged(old_index) or all(
        slot.shape == array.shape for slot in state.arrays[old_index].values()
    )
    return state_fits and (old.shape, old.dtype) == (array.shape, array.dtype)


def _get_started_arrays(state: State, index: int) -> Arrays:
    """Return a parameter's state arrays, without an EMA that must still start from the parameter."""
    is_unstarted = index in state.lazy_ema.unstarted_checksums
    return {name: array for name, array in state.arrays[index].items() if name != EMA or not is_unstarted}


def _can_keep_part(state: State, old_index: int, array: Array, is_reindexed: bool) -> bool:
    old, settings = state.tree.real_views[old_index], state.get_param_settings(old_index)
    restarts = any(
        slot.resized == "restarts"
        and (name in state.arrays[old_index] or state.slots.is_enabled(name, settings, array))
        for name, slot in state.slots.slots.items()
    )
    is_resized = is_reindexed or array.shape != old.shape or not state.engine.is_layout_unchanged(old_index)
    return array.ndim == old.ndim and not (restarts and is_resized)


def _check_leading_part(state: State, old_index: int, tree: Tree, index: int) -> None:
    """Raise if the elements of a replaced parameter may have moved away from the state that it would keep."""
    old, new = state.tree.real_views[old_index], tree.real_views[index]
    has_state = state.engine.steps[old_index] and state.arrays[old_index].keys() - {COMPENSATION}
    # An in-place `resize` has freed the old values, but it always keeps the leading part.
    if old is new or not (has_state and state.engine.is_layout_unchanged(old_index)):
        return
    if _can_keep_part(state, old_index, new, is_reindexed=False) and reindexing.may_have_moved(old, new):
        raise ValueError(
            f"params{tree.paths[index]} of shape {state.tree.arrays[old_index].shape} was replaced by shape "
            f"{tree.arrays[index].shape}, and its values do not show that it kept its leading part; pass the "
            "old index of each row, as in rebind(params, indices={'table': [1, 2]}), or slice(n) to keep the "
            "state of the first n rows"
        )


def _regroup(state: State, tree: Tree, old_indices: Sequence[int | None]) -> list[dict[str, Any]]:
    """Renumber the groups of `tree` in place, and return the unvalidated settings of each.

    A known parameter outside every `Group` stays in its old group.
    """
    old = state.tree
    old_groups: dict[int, int] = {}  # For each explicit `Group`, the old group of its first known parameter.
    # A key is (True, a group of `tree`) for an explicit `Group`, and otherwise (False, a group of `old`).
    keys: list[tuple[bool, Any]] = []
    for old_index, group in zip(old_indices, tree.group_indices, strict=True):
        if group == tree.ungrouped:
            keys.append((False, old.ungrouped if old_index is None else old.group_indices[old_index]))
        else:
            keys.append((True, group))
            if old_index is not None:
                old_groups.setdefault(group, old.group_indices[old_index])
    # Groups are numbered in order of appearance, and empty groups come last.
    empty_keys = [
        (True, group) for group in sorted(set(range(len(tree.overrides))) - set(tree.group_indices))
    ]
    group_by_key = {key: group for group, key in enumerate(dict.fromkeys(keys + empty_keys))}
    all_settings, all_overrides = [], []
    for is_explicit, group in group_by_key:
        old_group = old_groups.get(group) if is_explicit else group
        old_overrides = {} if old_group is None else old.overrides[old_group]
        overrides = check_group_overrides(tree.overrides[group]) if is_explicit else old_overrides
        # An override that is only repeated must not undo a later change through `opt.groups`.
        changed = {
            name: value
            for name, value in overrides.items()
            if name not in old_overrides or not are_values_equal(value, old_overrides[name])
        }
        removed = {name: state.defaults[name] for name in old_overrides.keys() - overrides}
        current = state.defaults if old_group is None else vars(state.settings[old_group])
        all_settings.append(current | removed | changed)
        all_overrides.append(overrides)
    tree.group_indices, tree.overrides = [group_by_key[key] for key in keys], all_overrides
    tree.ungrouped = group_by_key.get((False, old.ungrouped))
    return all_settings


def _copy_kept_elements(old: State, old_index: int, new: State, index: int, selection: AxisIndices) -> None:
    """Copy the state of the elements that a resized or reindexed parameter has kept."""
    sources, targets = _get_started_arrays(old, old_index), new.arrays[index]
    param_shapes = old.tree.real_views[old_index].shape, new.tree.real_views[index].shape
    for name in new.slots.get_names(targets):
        if name not in sources or name == COMPENSATION or sources[name].ndim != targets[name].ndim:
            continue
        values = dtypes.decode_slot(targets, name)
        if new.slots.slots[name].resized == "at_parameter":
            copy_if_changed(values, new.get_param_values(index))
        # A factored slot, such as Adafactor's, is reindexed only along the axes that it shares.
        slot_selection = [
            indices if (sources[name].shape[axis], values.shape[axis]) == lengths else None
            for axis, (indices, lengths) in enumerate(
                zip(selection, zip(*param_shapes, strict=True), strict=False)
            )
        ]
        reindexing.copy_selected(values, dtypes.decode_slot(sources, name), slot_selection)
        for key, encoded in dtypes.encode_slot(values, name, targets).items():
            if encoded is not targets[key]:
                copy_if_changed(targets[key], encoded)
