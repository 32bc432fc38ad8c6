"""A fastopt optimizer behind the interface of scikit-learn's private `_optimizer` objects."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, Never

import numpy as np
from sklearn.neural_network._stochastic_optimizers import SGDOptimizer

from fastopt._core.dtypes import Array
from fastopt._core.options import are_values_equal
from fastopt._core.tree import Group
from fastopt._optimizer.interface import check_attached, get_state
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules import SGD, Adam
from fastopt.rules._lookup import get_keyword_defaults
from fastopt.sklearn._arguments import (
    SolverArguments,
    are_arguments_equal,
    get_lr_policy,
    read_solver_arguments,
    translate_arguments,
)
from fastopt.training.monitor import find_plateau_schedules

_LR_ATTRIBUTES = ("learning_rate_init", "learning_rate")

_PICKLE_KEYS = {
    "optimizer": "core",
    "can_fuse_l2": "decay_is_free",
    "fused_l2": "penalty",
    "early_stopping": "best_is_kept",
}
"""The attributes whose key in a pickle differs from their name."""


def _create_optimizer(
    rule: Any, coefs: list[Array], intercepts: list[Array], hyperparameters: dict[str, Any]
) -> Optimizer:
    optimizer: Optimizer = rule([Group(coefs), Group(intercepts, weight_decay=0.0)], **hyperparameters)
    return optimizer


def _resolve_hyperparameters(rule: type[Optimizer], arguments: SolverArguments, model: Any) -> dict[str, Any]:
    """Return every hyperparameter of the weights under `arguments`, with the defaults filled in.

    Only the constructor can validate and derive them, so this builds a temporary optimizer.
    """
    coefs, intercepts = (list(map(np.zeros_like, arrays)) for arrays in (model.coefs_, model.intercepts_))
    group = _create_optimizer(rule, coefs, intercepts, translate_arguments(arguments, rule)).groups[0]
    return {name: getattr(group, name) for name in get_keyword_defaults(rule) if hasattr(group, name)}


def _create_forwarding_property(name: str, index: int | None = None) -> property:
    """Return a property for the optimizer's hyperparameter `name`, or for its element `index`."""

    def get_value(self: Solver) -> Any:
        value = getattr(self.optimizer, name)
        return value if index is None else value[index]

    def set_value(self: Solver, value: Any) -> None:
        if index is not None:
            elements = list(getattr(self.optimizer, name))
            elements[index] = value
            value = elements
        setattr(self.optimizer, name, value)

    return property(get_value, set_value)


def _raise_state_error(*_: object) -> Never:
    raise AttributeError(
        "fastopt keeps the moments and the step count in optimizer_; use its state or state_dict()"
    )


class Solver(SGDOptimizer):  # type: ignore[misc]
    """Inherits scikit-learn's learning rate policies, and forwards its SGD and Adam attributes.

    Attributes:
        optimizer: The fastopt optimizer, with one group for `coefs_` and one for `intercepts_`.
        arguments: The estimator's solver arguments that have been applied to `optimizer`.
        can_fuse_l2: Whether the `weight_decay` of `coefs_` is unused, and so can apply the `alpha` penalty.
        fused_l2: The L2 coefficient that `weight_decay` currently holds for that purpose.
    """

    beta_1 = _create_forwarding_property("betas", 0)
    beta_2 = _create_forwarding_property("betas", 1)
    epsilon = _create_forwarding_property("eps")
    momentum = _create_forwarding_property("momentum")
    nesterov = _create_forwarding_property("nesterov")
    ms = vs = t = velocities = property(_raise_state_error, _raise_state_error)

    def __init__(self, model: Any, rule: type[Optimizer]) -> None:
        self.arguments = read_solver_arguments(model)
        self.lr_schedule, self.power_t = get_lr_policy(self.arguments, rule), model.power_t
        hyperparameters = deepcopy(translate_arguments(self.arguments, rule))  # fit mutates a ReduceOnPlateau
        self.optimizer = _create_optimizer(rule, model.coefs_, model.intercepts_, hyperparameters)
        self._reset_lr_attributes()
        self._reset_l2_fusion()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _LR_ATTRIBUTES and self.lr_schedule == "constant":
            # scikit-learn's Adam and SGD each read only one of the two attributes. Other rules accept both.
            ignored_name = {Adam: "learning_rate", SGD: "learning_rate_init"}.get(type(self.optimizer))
            if name != ignored_name:
                self.optimizer.lr = value

    def __getstate__(self) -> dict[str, Any]:
        return {_PICKLE_KEYS.get(name, name): value for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        names = {key: name for name, key in _PICKLE_KEYS.items()}
        self.__dict__.update({names.get(key, key): value for key, value in state.items()})

    def _reset_lr_attributes(self) -> None:
        # This bypasses __setattr__, which would replace a schedule with its current value.
        self.__dict__.update(dict.fromkeys(_LR_ATTRIBUTES, self.optimizer.current_lr))

    def _reset_l2_fusion(self) -> None:
        coef_group = self.optimizer.groups[0]
        self.can_fuse_l2 = not (coef_group.weight_decay or coef_group.decoupled_weight_decay)
        self.fused_l2 = 0.0

    def begin_fit(self, model: Any) -> None:
        """Adopt the estimator's current weights and arguments, at the start of `fit` or `partial_fit`."""
        self.early_stopping, self.loss_curve = model.early_stopping, model.loss_curve_
        self.sync_weights(model)
        arguments = read_solver_arguments(model)
        if not are_arguments_equal(arguments, self.arguments):
            self._apply_arguments(arguments, model)

    def _apply_arguments(self, arguments: SolverArguments, model: Any) -> None:
        """Set the hyperparameters that `arguments` changes. The others may have been adapted, and stay."""
        rule = type(self.optimizer)
        policy = get_lr_policy(arguments, rule)
        previous = _resolve_hyperparameters(rule, self.arguments, model)
        current = _resolve_hyperparameters(rule, arguments, model)
        changes = {
            name: deepcopy(value)
            for name, value in current.items()
            if not are_values_equal(value, previous[name])
        }
        if policy != self.lr_schedule:
            changes["lr"] = deepcopy(current["lr"])
        changes_decay = not changes.keys().isdisjoint(("weight_decay", "decoupled_weight_decay"))
        changes.pop("weight_decay", None)  # the intercepts have none
        # One call, because hyperparameters such as momentum and nesterov are validated together.
        get_state(self.optimizer).set_hyperparameters(range(len(self.optimizer.groups)), changes)
        if changes_decay:
            self.optimizer.groups[0].weight_decay = current["weight_decay"]
            self._reset_l2_fusion()
        if "lr" in changes:
            self._reset_lr_attributes()
        self.arguments, self.lr_schedule, self.power_t = arguments, policy, model.power_t
        super().iteration_ends(model.t_)  # "invscaling" recomputes the rate for the samples seen so far

    def sync_weights(self, model: Any) -> None:
        """Move the state to the model's arrays, which early stopping, a user or joblib may have replaced."""
        coefs, intercepts = self.optimizer.params
        params = model.coefs_ + model.intercepts_
        if list(map(id, coefs + intercepts)) == list(map(id, params)) and _is_attached(self.optimizer):
            return
        state_dict = self.optimizer.state_dict()
        for entry, param in zip(state_dict["state"].values(), params, strict=True):
            arrays = {name: value for name, value in entry.items() if isinstance(value, np.ndarray)}
            if entry["dtype"] != param.dtype.name:
                entry.update({name: value.astype(param.dtype) for name, value in arrays.items()})
                entry["dtype"] = param.dtype.name
        rule = type(self.optimizer)
        hyperparameters = translate_arguments(self.arguments, rule) | {"lr": self.optimizer.groups[0].lr}
        optimizer = _create_optimizer(rule, model.coefs_, model.intercepts_, hyperparameters)
        optimizer.load_state_dict(state_dict)
        self.optimizer = optimizer

    def set_fused_l2(self, coefficient: float) -> None:
        """Make the update add `coefficient * coef` to each gradient. Without `can_fuse_l2`, it must be 0."""
        if coefficient != self.fused_l2:
            self.optimizer.groups[0].weight_decay = self.fused_l2 = coefficient

    def apply_l2_penalty(self, coefficient: float, coefs: list[Array], grads: list[Any]) -> None:
        """Add `coefficient * coef` to each gradient, within the optimizer's update pass if possible."""
        if self.can_fuse_l2:
            self.set_fused_l2(coefficient)
        elif coefficient:
            for layer, coef in enumerate(coefs):
                grads[layer] = np.asarray(grads[layer])
                grads[layer] += coefficient * coef

    def iteration_ends(self, time_step: int) -> None:
        super().iteration_ends(time_step)
        for schedule in find_plateau_schedules(self.optimizer.groups, "loss", "min"):
            schedule.update(self.loss_curve[-1])

    def update_params(self, params: list[Array], grads: list[Array]) -> None:
        layer_count = len(grads) // 2
        with self.run_steps(params):
            self.optimizer.step([grads[:layer_count], grads[layer_count:]])

    @contextmanager
    def run_steps(self, params: list[Array]) -> Iterator[None]:
        """Apply the learning rate policy to the steps in the block, and handle their non-finite gradients."""
        if self.lr_schedule != "constant":
            self.optimizer.lr = self.learning_rate
        try:
            yield
        except FloatingPointError as error:
            if not self.early_stopping:
                raise ValueError(
                    "Solver produced non-finite gradients. Scale the input data or lower learning_rate_init."
                ) from error
            # As in scikit-learn, the remaining epochs score NaN, and the fit ends with the best weights.
            for param in params:
                param.fill(np.nan)


def _is_attached(optimizer: Optimizer) -> bool:
    try:
        check_attached(optimizer)
    except RuntimeError:
        return False
    return True
