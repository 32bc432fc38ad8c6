"""The inner nodes of a parameter tree: reading, writing and copying one container."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from itertools import islice
from operator import is_, setitem
from types import MappingProxyType
from typing import Any, NamedTuple

from fastopt._core.containers import Attributes

type Node = int | Branch
"""The index of an array, or a container."""

type Getter = Callable[[Any, Any, Any], Any]
"""Takes `(container, key, default)`, like `getattr`."""

_DICT_VALUES: type[Any] = type({}.values())


class Branch(NamedTuple):
    """One container. The engine reads `children` and `keys` by position.

    Attributes:
        children: Empty if the container holds no array at any depth, or if `source` is not a container.
        keys: The key or field name of each child, or None for a sequence.
        path: The container's path, such as `['layer']`.
        source: The user's container.
        items: The object that `source` held for each child, still wrapped in its `Group`.
        is_record: Whether `source` is a dataclass, namedtuple or SimpleNamespace.
        lenient: Whether `source` is a record or inside one, where anything but float arrays is ignored.
    """

    children: tuple[Node, ...]
    keys: tuple[Any, ...] | None
    path: str
    source: Any
    items: tuple[Any, ...] = ()
    is_record: bool = False
    ignores_non_arrays: bool = False

    def iter_locations(self, include_immutable: bool = False) -> Iterator[tuple[Any, Any, Getter]]:
        """Yield `(container, key, getter)` for each child. An immutable container yields none by default."""
        source = self.source
        keys: Sequence[Any] = self.keys or range(len(self.children))
        if isinstance(source, Attributes):
            yield from ((source.owner, source.names[key], getattr) for key in keys)
        elif isinstance(source, _DICT_VALUES):
            mapping = source.mapping
            names: list[Any] = list(mapping)
            for index in keys:
                yield (mapping, names[index], _get_item) if index < len(names) else (source, index, _get_nth)
        elif self.is_record:
            if include_immutable or not isinstance(source, tuple):
                yield from ((source, key, getattr) for key in keys)
        elif include_immutable or isinstance(source, MutableMapping | MutableSequence):
            yield from ((source, key, _get_item) for key in keys)

    def read_items(self, include_immutable: bool = False) -> tuple[Any, ...]:
        """Return what `source` holds now for each child, with None for a missing item."""
        locations = self.iter_locations(include_immutable)
        return tuple(getter(container, key, None) for container, key, getter in locations) or self.items

    def write_items(self) -> None:
        """Store `items` in `source`, except where either has no item."""
        for (container, key, getter), item in zip(self.iter_locations(), self.items, strict=False):
            current = getter(container, key, None)
            if item is not None and current is not None and current is not item:
                (object.__setattr__ if getter is getattr else setitem)(container, key, item)

    def holds_exactly(self, items: Sequence[Any]) -> bool:
        """Return whether `source` holds these very objects and no further parameters."""
        source, current = self.source, self.read_items()
        return all(map(is_, current, items)) and (
            self.ignores_non_arrays
            or (isinstance(source, dict | list | tuple | Attributes) and len(source) == len(current))
        )

    def create_container(self, items: list[Any]) -> Any:
        """Return a new container like `source` with `items` as its children. It may be `items` itself."""
        source = self.source
        if self.keys is None:
            return tuple(items) if isinstance(source, tuple) else items
        items_by_key = dict(zip(self.keys, items, strict=True))
        if not self.is_record:
            return {**source, **items_by_key} if self.ignores_non_arrays else items_by_key
        if isinstance(source, tuple):
            return source._replace(**items_by_key)  # type: ignore[attr-defined]
        record = copy.copy(source)
        for name, item in items_by_key.items():
            object.__setattr__(record, name, item)  # A dataclass may be frozen.
        return record

    def create_read_only_container(self, items: list[Any]) -> Any:
        container = self.create_container(items)
        if self.is_record:
            return container
        return tuple(container) if self.keys is None else MappingProxyType(container)


def rebuild_node(
    node: Node, leaves: Sequence[Any], create_container: Callable[[Branch, list[Any]], Any]
) -> Any:
    """Return `leaves` in the structure of `node`, reusing each container that holds exactly those."""
    if isinstance(node, int):
        return leaves[node]
    if not node.children:
        return node.source
    items = [rebuild_node(child, leaves, create_container) for child in node.children]
    return node.source if node.holds_exactly(items) else create_container(node, items)


def _get_item(container: Any, key: Any, default: Any) -> Any:
    if isinstance(container, Mapping):
        return container.get(key, default)
    return container[key] if key < len(container) else default


def _get_nth(values: Any, index: int, default: Any) -> Any:
    return next(islice(values, index, None), default)
