"""Hyperparameters as validated attributes of an optimizer and of its parameter groups."""

from collections.abc import Iterable, Sequence
from typing import Any, overload

from fastopt._core.options import OPTIMIZER_WIDE_OPTIONS, OPTION_DEFAULTS, are_values_equal
from fastopt._core.rule import evaluate_lr
from fastopt._core.state import State


class Hyperparameters:
    """Reads and writes the hyperparameters of the groups in `_group_indices`, by default all."""

    _state: State

    @property
    def _group_indices(self) -> Sequence[int]:
        return range(len(self._state.settings))

    def _get_hyperparameter(self, name: str) -> Any:
        return _get_common_value(
            name, [getattr(self._state.settings[group], name) for group in self._group_indices]
        )

    def _set_hyperparameter(self, name: str, value: Any) -> None:
        state, groups = self._state, self._group_indices
        state.rule._check_name(name, AttributeError)
        if name in OPTIMIZER_WIDE_OPTIONS and len(groups) < len(state.settings):
            raise AttributeError(f"{name} applies to the whole optimizer; set opt.{name}")
        state.set_hyperparameters(groups, {name: value})

    @property
    def current_lr(self) -> float:
        """The learning rate of the next step. Unlike `lr`, it is a number even with a schedule."""
        state = self._state
        return float(
            _get_common_value(
                "current_lr",
                [
                    evaluate_lr(state.settings[group].lr, state.engine.step_count)
                    for group in self._group_indices
                ],
            )
        )

    def __repr__(self) -> str:
        state = self._state
        groups = self._group_indices
        sizes = [state.tree.arrays[index].size for group in groups for index in state.group_members[group]]
        summary = f"{sum(sizes):,} elements in {len(sizes)} array{'' if len(sizes) == 1 else 's'}"
        parts = [f"<{summary}, {len(groups)} groups>" if len(groups) > 1 else f"<{summary}>"]
        for name in state.rule._validators:
            values = [getattr(state.settings[group], name) for group in self._group_indices]
            if not all(are_values_equal(value, values[0]) for value in values):
                parts.append(f"{name}={values!r}")
            elif name not in OPTION_DEFAULTS or not are_values_equal(values[0], OPTION_DEFAULTS[name]):
                parts.append(f"{name}={values[0]!r}")
        return f"{type(self).__name__}({', '.join(parts)})"


def _get_common_value(name: str, values: list[Any]) -> Any:
    # Returning one group's value would make `opt.lr *= 0.1` give all groups the same learning rate.
    if not all(are_values_equal(value, values[0]) for value in values[1:]):
        raise AttributeError(f"the groups differ in {name}; read opt.groups[i].{name}")
    return values[0]


class ParamGroup(Hyperparameters):
    """One of `opt.groups`. Its attributes read and change the hyperparameters of that group alone."""

    def __init__(self, optimizer: Hyperparameters, index: int) -> None:
        self._optimizer, self._index = optimizer, index

    @property
    def _state(self) -> State:  # type: ignore[override]
        # This is looked up on each use, since a group can be unpickled before its optimizer.
        return self._optimizer._state

    @property
    def _group_indices(self) -> Sequence[int]:
        return [self._index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._state.rule._check_name(name, AttributeError)
        return self._get_hyperparameter(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            object.__setattr__(self, name, value)
        else:
            self._set_hyperparameter(name, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ParamGroup) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((id(self._optimizer), self._index))

    def __dir__(self) -> Iterable[str]:
        return [*super().__dir__(), *self._state.rule._validators]

    def __reduce__(self) -> tuple[Any, ...]:
        return ParamGroup, (self._optimizer, self._index)


class ParamGroups(Sequence[ParamGroup]):
    """Creates each `ParamGroup` on access, so that `opt.groups[i]` takes constant time."""

    def __init__(self, optimizer: Hyperparameters) -> None:
        self._optimizer = optimizer

    def __len__(self) -> int:
        return len(self._optimizer._group_indices)

    @overload
    def __getitem__(self, index: int) -> ParamGroup: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[ParamGroup, ...]: ...
    def __getitem__(self, index: int | slice) -> ParamGroup | tuple[ParamGroup, ...]:
        selected = self._optimizer._group_indices[index]
        if isinstance(selected, int):
            return ParamGroup(self._optimizer, selected)
        return tuple(ParamGroup(self._optimizer, group) for group in selected)

    def __repr__(self) -> str:
        return repr(self[:])


class HyperparameterDescriptor:
    """Reads one hyperparameter of an optimizer. `Optimizer.__setattr__` handles assignments."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, optimizer: Hyperparameters | None, owner: type) -> Any:
        return self if optimizer is None else optimizer._get_hyperparameter(self.name)
