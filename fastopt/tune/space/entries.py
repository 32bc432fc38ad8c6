"""Classifies each entry of the user's space as a distribution, a constant or a nested space."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from typing import Any

import numpy as np

from .distributions import Choice, Constant, Distribution

_FOREIGN_DISTRIBUTION_MODULES = {
    "optuna.distributions": "Optuna",
    "ray.tune.search.sample": "Ray Tune",
    "hyperopt.pyll.base": "Hyperopt",
    "scipy.stats._distribution_infrastructure": "SciPy",
}


def _is_option_list(value: Any) -> bool:
    # Other iterables, such as a data loader, a pipeline or a data frame, are single values.
    is_collection = isinstance(value, Sequence | Set | ValuesView | Iterator) and not isinstance(
        value, str | bytes
    )
    return (
        is_collection or getattr(value, "ndim", 0) == 1 or (isinstance(value, np.ndarray) and value.ndim > 0)
    )


def _iterate_leaves(value: Any) -> Iterator[Any]:
    """Yield the values of nested dicts that are not dicts themselves."""
    pending, visited = [value], set()
    while pending:
        if not isinstance(value := pending.pop(), Mapping):
            yield value
        elif id(value) not in visited:
            visited.add(id(value))
            pending += value.values()


def _get_foreign_library(value: object) -> str | None:
    """Return the name of the other tuning library whose distribution `value` is, or None."""
    libraries = (_FOREIGN_DISTRIBUTION_MODULES.get(base.__module__) for base in type(value).__mro__)
    return next(filter(None, libraries), "SciPy" if hasattr(value, "rvs") else None)


def _create_foreign_distribution_error(value: object) -> TypeError:
    return TypeError(
        f"{type(value).__name__} is a distribution of {_get_foreign_library(value)}, which is not supported: "
        "use tune.uniform, loguniform, randint or choice, or tune.constant to pass the object itself"
    )


def _is_array(value: object) -> bool:
    """Return whether `value` is an array, a tensor, a sparse matrix or a data frame."""
    return isinstance(shape := getattr(value, "shape", None), tuple) and len(shape) > 0


def is_nested_space(value: object) -> bool:
    """Return whether `value` is a dict that holds a distribution or a list of options at any depth.

    Raises:
        ValueError: The dict could also be a data set, because it holds an array and no distribution.
    """
    if not isinstance(value, Mapping):
        return False
    entries = list(_iterate_leaves(value))
    explicit = (entry for entry in entries if not isinstance(entry, Constant))
    if any(isinstance(entry, Distribution) or _get_foreign_library(entry) for entry in explicit):
        return True
    if not any(isinstance(entry, Constant) or _is_option_list(entry) for entry in entries):
        return False
    if any(map(_is_array, entries)):
        raise ValueError(
            "a dict that holds an array and no distribution is ambiguous. To search the array's values, "
            "write tune.choice(array). To pass the dict unchanged, such as a data set, write "
            "tune.constant(dict)."
        )
    return True


def holds_distribution(option: object) -> bool:
    """Return whether an option of a choice has a distribution in its dicts, lists and tuples."""
    pending, visited = [option], set()
    while pending:
        if isinstance(value := pending.pop(), Distribution):
            return True
        if _get_foreign_library(value) not in (None, "SciPy"):  # A model may take SciPy's as an argument.
            raise _create_foreign_distribution_error(value)
        if isinstance(value, dict | list | tuple) and id(value) not in visited:
            visited.add(id(value))
            pending += value.values() if isinstance(value, dict) else value
    return False


def convert_to_distribution(value: Any) -> Distribution:
    """Convert a collection to a choice, and any other value to a distribution with one option."""
    if isinstance(value, Distribution):
        return value
    if _get_foreign_library(value):
        raise _create_foreign_distribution_error(value)
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if _is_option_list(value):
        return Choice(value)
    # Each trial gets a copy of a `Choice`'s option, whereas all trials share a `Constant`.
    is_model = hasattr(value, "fit") or hasattr(value, "state_dict")
    is_settings = isinstance(value, Mapping) and not any(map(_is_array, _iterate_leaves(value)))
    return Choice([value]) if is_model or is_settings else Constant([value])


def constant(value: object) -> Distribution:
    """Pass `value` to every trial as it is, even if it is a list, an array or a dict that holds them.

    Trials share the value and must not modify it, so it may be a large data set.
    """
    return Constant([value])


def fixed(distribution: Distribution | Iterable[Any]) -> Any:
    """Mark a hyperparameter, or a nested space, that is built into the state, such as a layer's width.

    PBT samples it for `init` and never explores it. A member that copies a state also copies this value.
    """
    if isinstance(distribution, Mapping) and is_nested_space(distribution):
        return {name: fixed(entry) for name, entry in distribution.items()}
    marked = copy.copy(convert_to_distribution(distribution))
    marked.is_fixed = True
    return marked
