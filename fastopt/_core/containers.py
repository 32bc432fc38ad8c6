"""`Group` and `Attributes`, and tests for the kinds of container that hold parameters or gradients."""

from collections.abc import Iterator, Mapping, Sequence, ValuesView
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NoReturn


class Group:
    """Marks parameters that have hyperparameters of their own.

    A group can appear anywhere in an optimizer's `params` and adds no level of nesting to the gradients.
    Parameters outside every `Group` form one group together. Change a running optimizer's groups through
    `opt.groups`, which lists them in order of appearance.

    Args:
        params: An array, or a nested container of arrays.
        **overrides: Hyperparameters that replace the optimizer's.

    Examples:
        >>> weights, biases = [np.ones((3, 2))], [np.zeros(2)]
        >>> opt = fastopt.AdamW([fastopt.Group(weights), fastopt.Group(biases, weight_decay=0.0)])
        >>> [group.weight_decay for group in opt.groups]
        [0.01, 0.0]
    """

    params: Any
    overrides: dict[str, Any]

    def __init__(self, params: Any, **overrides: Any) -> None:
        vars(self).update(params=params, overrides=overrides)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a Group only describes how to build an optimizer; set opt.groups[i].{name}")

    def __repr__(self) -> str:
        return f"Group(...{''.join(f', {name}={value!r}' for name, value in self.overrides.items())})"


class Attributes(Mapping[str, Any]):
    """A live dict of some attributes of an object, such as the weights of a custom layer.

    Args:
        owner: Any object.
        *names: Attribute names, which are also the keys.
        **renamed: Further keys, each with the name of its attribute.

    Examples:
        >>> class Layer:
        ...     def __init__(self):
        ...         self.W, self.dW, self.name = np.ones(2), np.ones(2), "output"
        >>> layers = [Layer()]
        >>> opt = fastopt.SGD([fastopt.Attributes(layer, "W") for layer in layers], lr=0.5)
        >>> opt.step([fastopt.Attributes(layer, W="dW") for layer in layers])
        >>> layers[0].W
        array([0.5, 0.5])
    """

    def __init__(self, owner: object, /, *names: str, **renamed: str) -> None:
        self.owner, self.names = owner, {name: name for name in names} | renamed
        if not self.names:
            raise TypeError("name the attributes to include, as in Attributes(layer, 'W', 'b')")
        for name in self.names.values():
            getattr(owner, name)

    def __getitem__(self, key: str) -> Any:
        return getattr(self.owner, self.names[key])

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self.owner, self.names[key], value)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __reduce__(self) -> tuple[Any, ...]:
        # The owner may hold an optimizer that is unpickled before this object's state would be set.
        return attributes_of, (self.owner, self.names)


def attributes_of(owner: object, names: dict[Any, str]) -> Attributes:
    """Create `Attributes` without reading `owner`, which may be incomplete. Stored pickles refer to this."""
    attributes = object.__new__(Attributes)
    attributes.owner, attributes.names = owner, names
    return attributes


def is_sequence(item: object) -> bool:
    """Return whether `item` is treated as a list: a sequence, an iterator or `dict.values()`."""
    return isinstance(item, Sequence | Iterator | ValuesView) and not isinstance(item, str | bytes)


def get_field_names(item: Any) -> tuple[str, ...] | None:
    """Return the field names of a record (a namedtuple, dataclass or SimpleNamespace), otherwise None."""
    if isinstance(item, tuple):
        return getattr(item, "_fields", None)
    if isinstance(item, SimpleNamespace):
        return tuple(vars(item))
    if not hasattr(type(item), "__dataclass_fields__") or isinstance(item, Mapping):
        return None
    return tuple([name for name in _get_dataclass_fields(item.__class__) if hasattr(item, name)])


@lru_cache(256)
def _get_dataclass_fields(cls: type) -> tuple[str, ...]:
    import dataclasses  # This import is slow unless the program uses dataclasses anyway.

    return tuple(field.name for field in dataclasses.fields(cls))
