"""Rejects gradients for the numeric fields of a record that are not trained.

Only the NumPy float arrays in a record are parameters. Dropping the gradient of another numeric field, such
as a float or a JAX array, would leave it untrained without notice. However, gradient records are often copies
of the model, so a field that merely repeats a setting such as `dropout=0.1` must be accepted.
"""

import math
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from fastopt._core.containers import Group, get_field_names
from fastopt._core.dtypes import is_16_bit
from fastopt._core.parameters import is_float_array
from fastopt._core.tree import MAX_DEPTH, Branch


class UntrainedField(NamedTuple):
    """A numeric value, or a container whose `children` lead to such values."""

    key: Any
    value: Any
    children: list[UntrainedField] | None


def find_untrained_fields(root: int | Branch) -> dict[str, UntrainedField]:
    """Return the untrained values under the branches that the engine passes to Python, by path."""
    branches = list(_iter_branches(root))
    visited = {id(branch.source) for branch in branches}  # A record may refer to its parent.
    fields_by_path: dict[str, UntrainedField] = {}
    for branch in branches:
        fields = _find_fields(branch.source, visited, 0) if branch.ignores_non_arrays else []
        if branch.keys is None:  # Every item of a sequence is a node, even if it is not trained.
            fields_by_path |= {f"{branch.path}[{field.key}]": field for field in fields}
        elif fields:
            fields_by_path[branch.path] = UntrainedField(None, branch.source, fields)
    return fields_by_path


def check_untrained_field(field: UntrainedField, grad: Any, path: str, copies: tuple[Any, ...] = ()) -> None:
    """Raise TypeError if `grad` is or contains a gradient for `field`, and equals none of `copies`."""
    if field.children is None:
        if _is_gradient(grad, field.value, (field.value, *copies)):
            value_type = type(field.value)
            raise TypeError(
                f"grads{path} is a gradient, but params{path} is a {value_type.__module__}."
                f"{value_type.__name__}, which cannot be updated in place; make it a NumPy float array, such "
                "as np.array(value, dtype=np.float32), or pass None as its gradient"
            )
        return
    # Most fields of a gradient record hold the model's own objects, which are the quickest to rule out.
    candidates = [child for child in field.children if getattr(grad, str(child.key), None) is not child.value]
    if not candidates:
        return
    param_names, grad_names = get_field_names(field.value), get_field_names(grad)
    for child in candidates:
        child_grad = _get_item(grad, grad_names, child.key, param_names)
        if child_grad is not None and child_grad is not child.value:
            child_path = f"{path}[{child.key!r}]" if param_names is None else f"{path}.{child.key}"
            current_value = _get_item(field.value, param_names, child.key, None)
            check_untrained_field(
                child, child_grad, child_path, (current_value, _get_default(grad, child.key))
            )


def _iter_branches(node: int | Branch) -> Iterator[Branch]:
    if isinstance(node, Branch) and node.children:
        yield node
        for child in node.children:
            yield from _iter_branches(child)


def _find_fields(container: Any, visited: set[int], depth: int) -> list[UntrainedField]:
    items: list[tuple[Any, Any]]
    if (names := get_field_names(container)) is not None:
        items = [(name, getattr(container, name)) for name in names]
    else:
        items = list(container.items() if isinstance(container, Mapping) else enumerate(container))
    fields = []
    for key, item in items:
        value = item.params if isinstance(item, Group) else item
        if id(value) in visited or is_float_array(value) or (type(value) is int and names is None):
            continue  # Integers are skipped outside records because vocabularies hold very many.
        if _is_numeric(value):
            fields.append(UntrainedField(key, value, None))
        elif depth < MAX_DEPTH and (isinstance(value, Mapping | list | tuple) or get_field_names(value)):
            visited.add(id(value))
            if children := _find_fields(value, visited, depth + 1):
                fields.append(UntrainedField(key, value, children))
    return fields


def _is_numeric(value: Any) -> bool:
    """Return whether `value` is a number, an array of any library, or a flat list of numbers."""
    if type(value) in (list, tuple):
        return bool(value) and all(isinstance(item, Number) for item in value)
    return isinstance(value, Number) or (hasattr(value, "dtype") and hasattr(value, "shape"))


def _get_item(
    container: Any, names: tuple[str, ...] | None, key: Any, param_names: tuple[str, ...] | None
) -> Any:
    """Return the item for `key`, by name or else by position, or None."""
    if isinstance(container, Mapping):
        return container.get(key)
    if names is not None and key in names:
        return getattr(container, key)
    if not isinstance(container, list | tuple):
        return None
    if param_names is not None:
        return (
            container[param_names.index(key)]
            if key in param_names and len(container) == len(param_names)
            else None
        )
    return container[key] if isinstance(key, int) and 0 <= key < len(container) else None


def _get_default(record: Any, name: Any) -> Any:
    if (field := getattr(type(record), "__dataclass_fields__", {}).get(name)) is not None:
        return field.default
    return getattr(type(record), "_field_defaults", {}).get(name)


def _is_gradient(grad: Any, value: Any, copies: tuple[Any, ...]) -> bool:
    """Return whether `grad` is a nonzero number or array of the size of `value`, and none of `copies`."""
    is_python_data = isinstance(grad, Number | list | tuple)
    if any(grad is copy for copy in copies):
        return False
    if hasattr(grad, "_buffer") or hasattr(grad, "terms"):  # A RowGrad or a ProductGrad.
        return True
    if not _is_numeric(grad):
        return False
    if is_python_data and any(
        type(grad) is type(copy) and _is_numeric(copy) and grad == copy for copy in copies
    ):
        return False
    has_same_size = math.prod(np.shape(grad)) == math.prod(np.shape(value))
    return has_same_size and (_is_float(grad) or _is_float(value)) and _has_nonzero(grad)


def _has_nonzero(grad: Any) -> bool:
    return (
        any(grad)
        if isinstance(grad, list | tuple)
        else bool(grad if isinstance(grad, Number) else grad.any())
    )


def _is_float(value: Any) -> bool:
    dtype = value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype
    if isinstance(dtype, np.dtype):
        return dtype.kind in "fc" or is_16_bit(dtype)
    return "float" in str(dtype) or "complex" in str(dtype)  # Such as torch.float32.
