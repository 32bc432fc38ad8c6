"""The typed interface through which the adapters and `fit` reach an optimizer's internals.

Code above this layer uses these functions and the public attributes of `State`, and no underscored attribute
of an optimizer or of its class.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastopt._core.dtypes import COMPENSATION, SCALE_SUFFIX, Array, Shape
from fastopt._core.options import Settings
from fastopt._core.slots import EMA
from fastopt._core.state import State
from fastopt._core.tree import Tree
from fastopt._optimizer.optimizer import Optimizer


class RuleDescription:
    """What an optimizer class declares about its update rule.

    Attributes:
        optimizer_class: The class that is described.
        name: The name of that class.
        defaults: The default of each hyperparameter, and then of each shared option.
        immutable_hyperparameters: Those that cannot change after construction.
        slots: The rule's state arrays, by name.
        array_names: Every name that a parameter's stored arrays can have: the slots, their int8 scales, the
            EMA and the compensation term of a 16-bit parameter.
        scalar_state: The initial value of each float64 scalar in a parameter's state.
        supports_complex: Whether parameters may be complex.
        is_elementwise: Whether the update of an element is independent of the rest of its array.
        has_joint_state: Whether the update depends on sums over all parameters, as Prodigy's does.
        has_eval_mode: Whether `eval` and `train` switch between two sets of weights.
    """

    def __init__(self, optimizer_class: type[Optimizer]) -> None:
        self.optimizer_class = optimizer_class
        self.name = optimizer_class.__name__
        self.defaults = optimizer_class._defaults
        self.immutable_hyperparameters = optimizer_class._immutable_hyperparameters
        self.slots = optimizer_class._slots
        self.array_names = (*self.slots, *(name + SCALE_SUFFIX for name in self.slots), EMA, COMPENSATION)
        self.scalar_state = optimizer_class._scalar_state
        self.supports_complex = optimizer_class._supports_complex
        self.is_elementwise = not hasattr(optimizer_class, "_generate_passes")
        self.has_joint_state = bool(optimizer_class._joint_hyperparameters)
        self.has_eval_mode = optimizer_class.eval is not Optimizer.eval

    def check_hyperparameter(self, name: str, value: object) -> object:
        """Return the normalized value of one hyperparameter or option, or raise if it is invalid."""
        return self.optimizer_class._validators[name](name, value)

    def validate_settings(
        self, values: Mapping[str, object], *, has_float32: bool, is_stored: bool = False
    ) -> Settings:
        """Return the settings of one group, given a value for each name in `defaults`.

        Args:
            values: The unchecked hyperparameters and options.
            has_float32: Whether the group has a parameter that is updated in float32, which limits `eps`.
            is_stored: Whether the values come from a file. Too small an `eps` is then increased.
        """
        return self.optimizer_class._validate_settings({}, values, has_float32, is_stored)

    def supports_row_updates(self, settings: Settings, shape: Shape) -> bool:
        """Return whether a parameter of this shape accepts a lazy `RowGrad`."""
        return self.optimizer_class._supports_row_updates(settings, shape)


class InitialState(NamedTuple):
    """The existing state of one parameter.

    Attributes:
        step: The parameter's step count.
        scalar_state: A value for each of `RuleDescription.scalar_state`.
        arrays: Real arrays, named as in `RuleDescription.array_names`. Missing ones are allocated.
    """

    step: int
    scalar_state: Sequence[float]
    arrays: dict[str, Array]


def create_optimizer_from_state(
    rule: RuleDescription,
    params: object,
    hyperparameters: Mapping[str, object],
    initial_states: Sequence[InitialState],
) -> Optimizer:
    """Return an optimizer over existing state, with one `InitialState` for each array in `params`.

    A state array that has the dtype and layout which the settings call for is updated in place. Any other is
    converted into a new array. The class's `__init__` does not run.
    """
    optimizer = object.__new__(rule.optimizer_class)
    state = optimizer._state = State(rule.optimizer_class, Tree(params))
    for index, initial in enumerate(initial_states):
        state.engine.steps[index] = initial.step
        state.engine.scalar_state[index] = initial.scalar_state
        state.arrays[index] = initial.arrays
    state.initialize(hyperparameters)
    return optimizer


def get_state(optimizer: Optimizer) -> State:
    """Return the optimizer's mutable state. Hold its `lock` while using it."""
    return optimizer._state


def get_rule_attributes(optimizer: Optimizer) -> dict[str, object]:
    """Return the instance attributes that the rule keeps outside of `State`."""
    return {name: value for name, value in vars(optimizer).items() if name != "_state"}


def copy_pending_ema_updates(source: State, source_index: int, target: State, target_index: int) -> None:
    """Transfer the lazy EMA updates of one parameter to another state that has the same EMA array."""
    if source_index in source.lazy_ema.sparse_indices:
        target.lazy_ema.sparse_indices.add(target_index)
    if age := source.lazy_ema.ages[source_index]:
        target.lazy_ema.ages[target_index], target.engine.has_pending_ema = age, True
        if source_index in source.lazy_ema.row_ages:
            target.lazy_ema.row_ages[target_index] = source.lazy_ema.row_ages[source_index]


def check_attached(optimizer: Optimizer) -> None:
    """Raise `RuntimeError` if the optimizer is a copy that may have lost the link to its model's arrays."""
    optimizer._check_attached()
