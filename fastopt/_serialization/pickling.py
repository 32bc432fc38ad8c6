"""Pickles and copies an optimizer so that the copy trains the arrays of the copied model."""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from fastopt._compat import pickle_format_1, pickle_format_2
from fastopt._core.containers import Attributes
from fastopt._core.rule import Rule
from fastopt._core.slots import EMA
from fastopt._core.state import State
from fastopt._core.tree import Tree
from fastopt._serialization import base_arrays, loading, snapshot, structure
from fastopt._serialization.context import current_context

PICKLE_FORMAT = 3

type DetachedError = str | Callable[[], str | None] | None
"""Why a copy must not step, or a function that determines it once the whole model has been loaded."""

_SOURCE = "this pickled optimizer"
_JOBLIB_ERROR = (
    "joblib stores an array once per reference, so this optimizer and its model may no longer share params. "
    "Call opt.rebind(params) with the model's arrays, or store both with pickle or fastopt.dumps."
)
_TREE_ATTRIBUTES = {
    "paths": "paths",
    "positional_paths": "positional_paths",
    "membership": "group_indices",
    "overrides": "overrides",
    "ungrouped": "ungrouped",
}
"""The attribute of `Tree` for each stored key."""


class RestoredOptimizer(NamedTuple):
    state: State
    attributes: dict[str, Any]  # the other instance attributes
    detached_error: DetachedError


def serialize_state(state: State) -> dict[str, Any]:
    """Return the entries that every copy needs. They refer to the live arrays and omit the containers."""
    saved = snapshot.create_snapshot(state)
    saved["format"] = PICKLE_FORMAT
    # Store the schedule objects themselves, so that a copied model shares them with its optimizer.
    for group, settings in zip(saved["groups"], state.settings, strict=True):
        group["lr"] = settings.lr
    tree_fields = {key: getattr(state.tree, name) for key, name in _TREE_ATTRIBUTES.items()}
    return {"snapshot": saved, "arrays": state.tree.arrays, "tree": tree_fields, "defaults": state.defaults}


def serialize_optimizer(optimizer: Rule, state: State) -> dict[str, Any]:
    """Return the entries of `serialize_state`, and those that link the copy to the copied model."""
    context = current_context.get()

    def get_owner(container: object) -> object | None:
        if isinstance(container, Attributes) and _has_attribute_value(container.owner, optimizer):
            return container.owner
        return context.get_owner(container)

    pickled = serialize_state(state)
    params = state.tree.arrays
    pickled["nodes"], pickled["arrays"] = structure.serialize_tree(state.tree, get_owner)
    pickled["bases"] = [
        (base, layouts)
        for base, layouts in base_arrays.find_covered_bases(params)
        if context.is_copied(base) and all(context.is_copied(params[index]) for index, _, _ in layouts)
    ]
    pickled["aliased"] = [
        (index, name)
        for index, arrays in enumerate(state.arrays)
        for name, array in arrays.items()
        if context.is_aliased(array)
    ]
    pickled["probe"] = [np.zeros(1)] * 2  # Its items stay identical unless the pickler duplicates arrays.
    if state.engine.shared:
        from fastopt._serialization import sharing  # multiprocessing is slow to import.

        pickled["sharing"] = sharing.SharedStateHandle(state)
    return pickled


def _has_attribute_value(owner: object, value: object) -> bool:
    slot_names = [name for name, member in vars(type(owner)).items() if inspect.ismemberdescriptor(member)]
    attributes = [
        *getattr(owner, "__dict__", {}).values(),
        *(getattr(owner, name, None) for name in slot_names),
    ]
    return any(attribute is value for attribute in attributes)


def deserialize_optimizer(rule: type[Rule], pickled: dict[str, Any]) -> RestoredOptimizer:
    """Restore an optimizer from a pickle of any format."""
    snapshot.check_format(pickled["snapshot"], PICKLE_FORMAT)
    if pickled["snapshot"]["format"] == 1:
        state, is_detached = pickle_format_1.create_state(rule, pickled)
        loading.restore_snapshot(state, pickled["snapshot"], _SOURCE)
        return RestoredOptimizer(state, pickled["extras"], lambda: _JOBLIB_ERROR if is_detached() else None)
    if pickled["snapshot"]["format"] == 2:
        restored = _deserialize_current_format(rule, pickle_format_2.upgrade_pickle(pickled))
        pickle_format_2.attach_state_views(restored.state, pickled)
        return restored
    return _deserialize_current_format(rule, pickled)


def _deserialize_current_format(rule: type[Rule], pickled: dict[str, Any]) -> RestoredOptimizer:
    params = structure.deserialize_arrays(pickled["arrays"])
    entries = list(pickled["snapshot"]["state"].values())
    detached_error, aliased = pickled.get("detached_error"), pickled.get("aliased", ())
    shared_counters = None
    if handle := pickled.get("sharing"):
        from fastopt._serialization import sharing

        detached_error = detached_error or sharing.get_private_copy_error(handle)
        if shared_counters := handle.get("counters"):
            sharing.attach_received_arrays(handle)
            aliased = handle["state_keys"]
    if "probe" in pickled and pickled["probe"][0] is not pickled["probe"][1]:
        detached_error = _JOBLIB_ERROR
    else:
        base_arrays.attach_to_bases(params, pickled.get("bases", ()))

    tree = Tree(params, allow_read_only=True)  # A read-only memory-mapped model can still predict.
    vars(tree).update({_TREE_ATTRIBUTES[key]: value for key, value in pickled["tree"].items()})
    state = State(rule, tree)
    for index, name in aliased:  # Restoring reuses the arrays that are present, so views stay live.
        state.arrays[index][name] = entries[index][name]
    loading.restore_snapshot(state, pickled["snapshot"] | {"format": snapshot.FORMAT}, _SOURCE)
    for index, name in pickled.get("aliased", ()):
        if name == EMA:  # The model's view is unknown here, so assume that it lives as long as the EMA.
            state.lazy_ema.track_view(index, state.arrays[index][EMA])
    state.defaults = dict(rule._defaults) | pickled["defaults"]

    tree = copy.copy(tree)
    tree.root = (
        structure.deserialize_node(pickled["nodes"]) if "nodes" in pickled else pickled.get("root", tree.root)
    )
    state.set_tree(tree)
    with suppress(AttributeError):  # A container that is still empty is read on the optimizer's first use.
        state.set_tree(tree.with_replacements())
    if shared_counters:
        sharing.use_shared_counters(state, shared_counters)
    return RestoredOptimizer(state, pickled["extras"], detached_error)
