"""Describes a parameter tree as plain data that refers to the user's containers.

A copied optimizer must keep tracking the copied containers. It cannot flatten them again, because a model
that holds its optimizer is still empty when the optimizer is restored.
"""

import gc
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence
from typing import Any

import numpy as np

from fastopt._core.containers import Attributes, attributes_of
from fastopt._core.dtypes import Array
from fastopt._core.tree import Branch, Tree

type NodeRecord = int | tuple[list[NodeRecord], tuple[Any, ...] | None, str, Any, bool, bool]
"""A parameter's index, or the fields of a `Branch` without its items."""

type ArrayRecord = Array | tuple[Any, Any]
"""A parameter, or the container and key at which it is stored."""

_DICT_VALUES: type[Any] = type({}.values())


class DeferredCall:
    """Is unpickled or deep-copied as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def serialize_tree(
    tree: Tree, get_owner: Callable[[object], object | None]
) -> tuple[NodeRecord, list[ArrayRecord]]:
    """Return the records of the root and of the parameters. For `get_owner`, see `CopyContext`."""
    array_records: list[ArrayRecord] = list(tree.arrays)
    return _serialize_node(tree.root, tree, get_owner, array_records)[0], array_records


def _serialize_node(
    node: int | Branch,
    tree: Tree,
    get_owner: Callable[[object], object | None],
    array_records: list[ArrayRecord],
) -> tuple[NodeRecord, Any]:
    """Return the node's record, and the object that represents it in its parent container.

    A recursive closure would be a reference cycle, and keep the pickled arrays alive after the call.
    """
    if isinstance(node, int):
        return node, tree.arrays[node]
    serialized = [_serialize_node(child, tree, get_owner, array_records) for child in node.children]
    items = [item for _, item in serialized]
    container = _get_picklable_container(node, items, get_owner)
    if container is None and items:
        container = items if node.keys is None else dict(zip(node.keys, items, strict=True))
    # joblib writes an array once per reference, so refer to the container's array where possible.
    if _holds_only_arrays(container):
        for key, child, item in zip(node.keys or range(len(items)), node.children, items, strict=True):
            if isinstance(child, int) and _is_stored_at(container, key, item):
                array_records[child] = container, key
    children = [record for record, _ in serialized]
    return (children, node.keys, node.path, container, node.is_record, node.ignores_non_arrays), container


def _get_picklable_container(
    node: Branch, items: list[Any], get_owner: Callable[[object], object | None]
) -> Any:
    """Return the node's container in a picklable form, or None if a plain list or dict must replace it."""
    container = node.source
    if not node.children:
        return [] if isinstance(container, Iterator | _DICT_VALUES) else container
    if isinstance(container, Attributes):
        return None if get_owner(container) is None else container
    if node.keys and type(container) is dict and (owner := get_owner(container)) is not None:
        return attributes_of(owner, {key: key for key in node.keys})  # The owner's copy gets a new `vars`.
    if node.is_record:
        return container
    for child, item in zip(node.children, items, strict=True):
        if isinstance(child, Branch) and item is not child.source:
            return None
    if isinstance(container, _DICT_VALUES):
        # The view's `mapping` attribute is only a proxy of the dict, and cannot be pickled.
        return DeferredCall(dict.values, *gc.get_referents(container))
    is_tracked = isinstance(container, MutableMapping | MutableSequence) and all(
        item is None or _is_stored_at(container, key, item)
        for key, item in zip(node.keys or range(len(items)), node.items, strict=True)
    )
    return container if is_tracked or isinstance(container, tuple) else None


def _holds_only_arrays(container: Any) -> bool:
    """Such a container is in no reference cycle, so it is complete before the optimizer is restored."""
    if type(container) not in (list, dict):
        return False
    items = container.values() if isinstance(container, dict) else container
    return all(isinstance(item, np.ndarray) for item in items)


def _is_stored_at(container: Any, key: Any, item: object) -> bool:
    try:
        return container[key] is item  # False for a shelf, which creates its items on each access.
    except LookupError:
        return False


def deserialize_arrays(records: list[ArrayRecord]) -> list[Array]:
    return [record[0][record[1]] if isinstance(record, tuple) else record for record in records]


def deserialize_node(record: NodeRecord) -> int | Branch:
    """Return the node. A mutable container's items are None until the tree reads them from the container."""
    if isinstance(record, int):
        return record
    children, keys, path, container, is_record, lenient = record
    items = (None,) * len(children)
    if children and isinstance(container, tuple):
        items = tuple(getattr(container, key) for key in keys or ()) if is_record else tuple(container)
    return Branch(tuple(map(deserialize_node, children)), keys, path, container, items, is_record, lenient)
