"""Reads optimizers that were pickled in format 1, which stores `params` in their containers."""

import sys
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from fastopt._core.rule import Rule
from fastopt._core.state import State
from fastopt._core.tree import Branch, Tree


def create_state(rule: type[Rule], pickled: dict[str, Any]) -> tuple[State, Callable[[], bool]]:
    """Return an empty state over the parameters, and a function that tells whether they are detached.

    joblib duplicates arrays but keeps containers shared. Format 1 allows a step after joblib if the model
    holds a container of every parameter, so call the function only after the model has been loaded.
    """

    def create_empty_state(params: Any) -> State:
        tree = Tree(params, allow_read_only=True)
        tree.overrides = [{} for _ in pickled["snapshot"]["groups"]]
        tree.group_indices = [entry["group"] for entry in pickled["snapshot"]["state"].values()]
        return State(rule, tree)

    state = create_empty_state(pickled["params"])
    if pickled["extras"].pop("_maybe_detached", False):
        return state, lambda: True
    if pickled["probe"][0] is pickled["probe"][1]:
        return state, lambda: False
    baseline = create_empty_state(
        deepcopy(pickled["params"], {id(array): array for array in state.tree.arrays})
    )
    return state, lambda: _has_detached_array(state.tree.root, baseline.tree.root)


def _has_detached_array(node: int | Branch, baseline: int | Branch) -> bool:
    """Compare the reference counts with those of `baseline`, whose containers only an optimizer holds."""
    if isinstance(node, int) or isinstance(baseline, int):
        return True
    is_held_by_model = sys.getrefcount(node.source) > sys.getrefcount(baseline.source)
    return not is_held_by_model and any(map(_has_detached_array, node.children, baseline.children))
