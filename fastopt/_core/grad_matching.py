"""Matches a container of gradients to the children of a container of parameters."""

from collections.abc import Mapping, Sized
from functools import lru_cache
from itertools import islice
from typing import Any

from fastopt._core.containers import get_field_names, is_sequence
from fastopt._core.tree import Branch


def get_child_grads(grads: Any, branch: Branch) -> list[Any]:
    """Return the items of `grads` in the order of `branch.children`, or raise if the structures differ."""
    path = branch.path
    if not branch.children:
        if branch.ignores_non_arrays or isinstance(grads, Mapping) or is_sequence(grads):
            return []
        raise TypeError(f"grads{path} is a {type(grads).__name__}, but params{path} holds no array")
    if branch.keys is None:
        return _match_sequence(grads, len(branch.children), path)
    if isinstance(grads, Mapping):
        return _match_mapping(grads, branch, branch.keys)
    fields = get_field_names(grads)
    if fields is None and not branch.is_record:
        raise TypeError(f"grads{path} must be a dict, as params{path} is, not a {type(grads).__name__}")
    return _match_record(grads, fields, branch, branch.keys)


def _match_sequence(grads: Any, expected_count: int, path: str) -> list[Any]:
    if not is_sequence(grads):
        raise TypeError(
            f"grads{path} must be a list or tuple, as params{path} is, not a {type(grads).__name__}"
        )
    items = list(islice(grads, expected_count + 1))  # An iterator may be infinite.
    if len(items) != expected_count:
        count = len(grads) if isinstance(grads, Sized) else min(len(items), expected_count)
        qualifier = "more than " if count == expected_count else ""
        raise ValueError(f"grads{path} has {qualifier}{count} items, but params{path} has {expected_count}")
    return items


def _match_mapping(grads: Mapping[Any, Any], branch: Branch, keys: tuple[Any, ...]) -> list[Any]:
    path = branch.path
    for key in keys:
        if key not in grads:
            raise ValueError(f"grads{path} lacks the key {key!r}; give it None to skip that parameter")
    if len(grads) > len(keys) and not branch.ignores_non_arrays:
        expected_keys = set(keys)
        extra_key = next(key for key in grads if key not in expected_keys)
        raise ValueError(f"grads{path} has the key {extra_key!r}, which params{path} lacks")
    return [grads[key] for key in keys]


def _match_record(
    grads: Any, grad_fields: tuple[str, ...] | None, branch: Branch, keys: tuple[Any, ...]
) -> list[Any]:
    """Match by name, also with an affix as in `dW` or `W_grad`. Other sequences are matched by position."""
    path = branch.path
    if isinstance(grads, tuple) and grad_fields and (names := _find_affixed_fields(grad_fields, keys)):
        return [getattr(grads, name) for name in names]
    param_fields = get_field_names(branch.source) or ()
    if grad_fields is not None and (
        not isinstance(grads, tuple) or not branch.is_record or _has_order_conflict(grad_fields, param_fields)
    ):
        for key in keys:
            if key not in grad_fields:
                raise ValueError(f"grads{path} lacks the field {key!r}; give it None to skip that parameter")
        return [getattr(grads, key) for key in keys]
    if not is_sequence(grads):
        raise TypeError(
            f"grads{path} must have the fields of params{path}, or be a dict, not a {type(grads).__name__}"
        )
    items = list(islice(grads, len(param_fields) + 1))
    if len(items) not in (len(param_fields), len(keys)):
        raise ValueError(f"grads{path} must have an item for each of {', '.join(keys)}")
    return items if len(items) == len(keys) else [items[param_fields.index(key)] for key in keys]


def _has_order_conflict(grad_fields: tuple[str, ...], param_fields: tuple[str, ...]) -> bool:
    """Return whether the names that both records have rule out matching by position."""
    return any(
        len(grad_fields) != len(param_fields) or grad_fields.index(name) != param_fields.index(name)
        for name in set(grad_fields) & set(param_fields)
    )


@lru_cache(256)
def _find_affixed_fields(fields: tuple[str, ...], keys: tuple[Any, ...]) -> tuple[str, ...]:
    """Return the field for each key if all fields are keys with one prefix and suffix, otherwise ()."""
    if len(fields) != len(keys):
        return ()
    first_key = str(keys[0])
    for field in fields:
        for start in range(len(field)):
            if field.startswith(first_key, start):
                prefix, suffix = field[:start], field[start + len(first_key) :]
                names = tuple(f"{prefix}{key}{suffix}" for key in keys)
                if set(names) == set(fields):
                    return names
    return ()
