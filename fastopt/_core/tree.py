"""Flattens nested containers of parameters, tracks replacements in them, and rebuilds their structure.

`opt.params` must not contain `Group` objects, so a container that holds any is shown as a mirror: a container
of the same kind with the groups unwrapped. The user can assign an array into either one, and the assignment
is copied to the other.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastopt._core.branches import Branch as Branch
from fastopt._core.branches import Getter, Node, rebuild_node
from fastopt._core.containers import Group as Group
from fastopt._core.containers import get_field_names, is_sequence
from fastopt._core.dtypes import Array as Array
from fastopt._core.dtypes import view_as_real
from fastopt._core.parameters import check_disjoint, check_parameter, check_replacement, is_float_array

MAX_DEPTH = 64

type Watch = tuple[Any, Any, Any, Getter]
"""`(container, key, expected_item, getter)`, which the engine checks before each step."""


class Tree:
    """The validated arrays of a `params` argument, with their paths and groups.

    Attributes:
        root: The structure of the containers.
        arrays: The user's array objects, in depth-first order.
        real_views: The same, with each complex array viewed as real with a last axis of length 2.
        paths: The path of each array, such as `['layer'].w`.
        positional_paths: The same with indices for the fields of namedtuples, such as `['layer'][0]`.
        group_indices: The group of each array.
        overrides: The hyperparameters that each group sets itself.
        ungrouped: The index of the group for arrays outside every `Group`, or None.
    """

    def __init__(self, params: Any, *, allow_read_only: bool = False) -> None:
        self.arrays: list[Array] = []
        self.paths: list[str] = []
        self.positional_paths: list[str] = []
        self.group_indices: list[int] = []
        self.overrides: list[dict[str, Any]] = []
        self.ungrouped: int | None = None
        self._allow_read_only = allow_read_only
        self._mirrors: dict[str, Branch] = {}  # By path.
        self._pending_writes: list[Branch] = []
        # By id, each container with its path and its branch, which is None until it is flattened.
        self._visited: dict[int, tuple[Any, str, Branch | None]] = {}
        self.root = self._flatten(params, "", "", group=None, depth=0, ignores_non_arrays=False)
        del self._visited
        if not self.arrays:
            raise ValueError("params holds no arrays; pass a NumPy array, or a list, tuple or dict of them")
        if len(set(self.paths)) < len(self.paths):
            raise ValueError("params has different keys with the same repr; use strings or integers as keys")
        self._update_views_and_mirrors()

    def params(self) -> Any:
        """Return the arrays without their Groups, in containers whose replacements are tracked."""

        def get_container(branch: Branch, children: list[Any]) -> Any:
            mirror = self._mirrors.get(branch.path)
            if mirror and mirror.holds_exactly(children):
                return mirror.source
            return branch.create_container(children)

        return rebuild_node(self.root, self.arrays, get_container)

    def rebuild(self, leaves: Sequence[Any], read_only: bool = False) -> Any:
        """Return `leaves` in the structure of `params`, reusing each container that holds exactly those."""
        create = Branch.create_read_only_container if read_only else Branch.create_container
        return rebuild_node(self.root, leaves, create)

    def get_watches(self) -> list[Watch]:
        """Return every location where the user can assign another array or container of arrays."""
        mirror_watches = [
            (container, key, item, getter)
            for mirror in self._mirrors.values()
            for (container, key, getter), item in zip(mirror.iter_locations(), mirror.items, strict=False)
        ]
        return [*_iter_watches(self.root), *mirror_watches]

    def with_replacements(self) -> Tree:
        """Return a tree of the arrays that the containers hold now. An array that was only removed stays."""
        tree = copy.copy(self)
        tree.arrays, tree._pending_writes = self.arrays.copy(), []
        if isinstance(self.root, Branch):
            tree.root = tree._refresh_node(self.root, self.root.source)
        tree._update_views_and_mirrors()
        return tree

    def write_pending_replacements(self) -> None:
        """Copy the replacements that `with_replacements` found between the containers and their mirrors."""
        while self._pending_writes:
            self._pending_writes.pop(0).write_items()

    def _flatten(
        self,
        item: Any,
        path: str,
        positional_path: str,
        group: int | None,
        depth: int,
        ignores_non_arrays: bool,
    ) -> Node:
        if isinstance(item, Group):
            if group is not None:
                raise ValueError(f"params{path} is a Group inside a Group; put them side by side")
            group = self._add_group(item.overrides)
            return self._flatten(item.params, path, positional_path, group, depth, ignores_non_arrays)
        if not isinstance(item, np.ndarray) and (
            isinstance(item, Mapping)
            or get_field_names(item) is not None
            or (isinstance(item, list | tuple) if ignores_non_arrays else is_sequence(item))
        ):
            return self._flatten_container(item, path, positional_path, group, depth, ignores_non_arrays)
        if item is None or (ignores_non_arrays and not is_float_array(item)):
            return Branch((), None, path, item, ignores_non_arrays=ignores_non_arrays)
        check_parameter(item, path, self._allow_read_only)
        if group is None:
            if self.ungrouped is None:
                self.ungrouped = self._add_group({})
            group = self.ungrouped
        self.arrays.append(item)
        self.paths.append(path)
        self.positional_paths.append(positional_path)
        self.group_indices.append(group)
        return len(self.arrays) - 1

    def _flatten_container(
        self,
        container: Any,
        path: str,
        positional_path: str,
        group: int | None,
        depth: int,
        ignores_non_arrays: bool,
    ) -> Branch:
        if id(container) in self._visited:
            _, first_path, first_branch = self._visited[id(container)]
            # A record may refer to its parent, and a container without arrays may occur twice.
            if ignores_non_arrays if first_branch is None else not first_branch.children:
                return Branch((), None, path, container, ignores_non_arrays=ignores_non_arrays)
            cause = "contains itself" if first_branch is None else "holds tied weights; pass each array once"
            raise ValueError(f"params{path} is the same container as params{first_path}, so params {cause}")
        if depth == MAX_DEPTH:
            raise ValueError(f"params is nested more than {MAX_DEPTH} levels deep")
        self._visited[id(container)] = container, path, None
        fields = get_field_names(container)
        ignores_non_arrays |= fields is not None
        keys = tuple(container) if isinstance(container, Mapping) else fields
        previous_array_count, entries = len(self.arrays), []
        for position, key in enumerate(container if keys is None else keys):
            if keys is None:
                item, label = key, f"[{position}]"
            elif fields is None:
                item, label = container[key], _format_key(key, position)
            else:
                item, label = getattr(container, key), f".{key}"
            positional_label = f"[{position}]" if isinstance(container, tuple) else label
            node = self._flatten(
                item, path + label, positional_path + positional_label, group, depth + 1, ignores_non_arrays
            )
            if keys is None or not ignores_non_arrays or isinstance(node, int) or node.children:
                entries.append((node, key, item))
        branch = Branch((), None, path, container, ignores_non_arrays=ignores_non_arrays)
        if len(self.arrays) > previous_array_count:
            children, child_keys, items = zip(*entries, strict=True)
            branch = Branch(
                children, keys and child_keys, path, container, items, fields is not None, ignores_non_arrays
            )
        self._visited[id(container)] = container, path, branch
        return branch

    def _add_group(self, overrides: dict[str, Any]) -> int:
        self.overrides.append(overrides)
        return len(self.overrides) - 1

    def _update_views_and_mirrors(self) -> None:
        check_disjoint(self.arrays, self.paths)
        self.real_views = list(map(view_as_real, self.arrays))
        old_mirrors, self._mirrors = self._mirrors, {}
        if old_mirrors or self.ungrouped is None or len(self.overrides) > 1:
            self._create_mirrors(self.root, old_mirrors)

    def _create_mirrors(self, node: Node, old_mirrors: dict[str, Branch]) -> Any:
        """Create the mirrors at and below `node`, and return what `params` shows for it."""
        if isinstance(node, int):
            return self.arrays[node]
        children = [self._create_mirrors(child, old_mirrors) for child in node.children]
        if not (
            node.path in old_mirrors
            or any(isinstance(item, Group) for item in node.items)
            or any(isinstance(child, Branch) and child.path in self._mirrors for child in node.children)
        ):
            return node.source
        mirror = node._replace(source=node.create_container(children.copy()), items=tuple(children))
        old = old_mirrors.get(node.path)
        # The user may hold the old mirror, so it is reused if it is mutable and complete.
        if old and any(old.iter_locations()) and all(item is not None for item in old.read_items()):
            mirror = mirror._replace(source=old.source)
            self._pending_writes.append(mirror)
        self._mirrors[node.path] = mirror
        return mirror.source

    def _refresh_node(self, node: Node, item: Any) -> Node:
        """Return `node` updated for `item`, which is now at its location, and record replaced arrays."""
        item = item.params if isinstance(item, Group) else item
        if isinstance(node, int):
            if item is not None and item is not self.arrays[node]:
                check_parameter(item, self.paths[node], self._allow_read_only)
                check_replacement(self.arrays[node], item, self.paths[node])
                self.arrays[node] = item
            return node
        if not node.children:
            return node
        is_replaced = item is not None and item is not node.source
        if is_replaced:
            if _get_container_kind(item) != _get_container_kind(node.source):
                raise TypeError(f"params{node.path} is now a {type(item).__name__}; call opt.rebind(params)")
            node = node._replace(source=item)
        node = node._replace(items=node.read_items(include_immutable=is_replaced))
        if (mirror := self._mirrors.get(node.path)) and not mirror.holds_exactly(mirror.items):
            node = node._replace(items=tuple(map(_merge_item, node.items, mirror.items, mirror.read_items())))
            self._pending_writes.append(node)
        return node._replace(children=tuple(map(self._refresh_node, node.children, node.items)))


def _merge_item(item: Any, old_mirror_item: Any, mirror_item: Any) -> Any:
    """Return a container's `item`, or the replacement from its mirror, wrapped in the same Group."""
    if mirror_item is old_mirror_item or mirror_item is None:
        return item
    if isinstance(item, Group) and not isinstance(mirror_item, Group):
        return Group(mirror_item, **item.overrides)
    return mirror_item


def _get_container_kind(container: Any) -> tuple[bool, bool, bool]:
    is_record = get_field_names(container) is not None
    return is_record, isinstance(container, Mapping), isinstance(container, Sequence) and not is_record


def _format_key(key: Any, position: int) -> str:
    key = key.item() if isinstance(key, np.generic) else key
    # Checkpoints match by path, so a path must not contain a memory address.
    return f"[<key {position}>]" if repr(key) == object.__repr__(key) else f"[{key!r}]"


def _iter_watches(node: Node) -> Iterator[Watch]:
    if isinstance(node, int):
        return
    locations = node.iter_locations()
    for (container, key, getter), child, item in zip(locations, node.children, node.items, strict=False):
        if isinstance(child, Branch) and not child.children:
            continue
        if item is None:
            # The engine's fast paths report a missing key as a change, so this watch bypasses them.
            yield None, None, None, partial(_read_location, getter, container, key)
        elif getter(container, key, None) is item:  # A `shelve.Shelf` returns a new object on each access.
            yield container, key, item, getter
    for child in node.children:
        yield from _iter_watches(child)


def _read_location(getter: Getter, container: Any, key: Any, *_: Any) -> Any:
    return getter(container, key, None)
