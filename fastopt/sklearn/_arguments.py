"""Translation of an estimator's solver arguments to the hyperparameters of an optimizer class."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from fastopt._core.options import are_values_equal
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules import SGD, Adam
from fastopt.rules._lookup import get_keyword_defaults

RULE_DEFAULT_ARGUMENTS = ("learning_rate_init", "beta_1", "beta_2", "epsilon", "momentum")
"""The estimator's arguments whose default, None, selects the optimizer's own default."""

_SOLVER_ARGUMENTS = (*RULE_DEFAULT_ARGUMENTS, "nesterovs_momentum", "learning_rate", "power_t")

type SolverArguments = dict[str, Any]
"""The values of `_SOLVER_ARGUMENTS` and of `solver_options` at one time."""


def read_solver_arguments(model: Any) -> SolverArguments:
    """Return the estimator's solver arguments, unaffected by later in-place edits of `solver_options`."""
    options = {name: _copy_option(value) for name, value in (model.solver_options or {}).items()}
    return {name: getattr(model, name) for name in _SOLVER_ARGUMENTS} | {"solver_options": options}


def _copy_option(value: object) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(_copy_option, value))
    return value if callable(value) else deepcopy(value)  # a schedule may be compared by identity


def are_arguments_equal(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Compare two `SolverArguments`, whose options may contain arrays."""
    return first.keys() == second.keys() and all(
        (are_arguments_equal if name == "solver_options" else are_values_equal)(value, second[name])
        for name, value in first.items()
    )


def get_lr_policy(arguments: SolverArguments, rule: type[Optimizer]) -> str:
    """Return the `learning_rate` policy in effect. As in scikit-learn, Adam ignores that argument."""
    policy: str = "constant" if rule is Adam else arguments["learning_rate"]
    if policy != "constant" and "lr" in arguments["solver_options"]:
        raise ValueError(f"solver_options['lr'] and learning_rate={policy!r} both set the rate; remove one")
    return policy


def translate_arguments(arguments: SolverArguments, rule: type[Optimizer]) -> dict[str, Any]:
    """Return the keyword arguments for the constructor of `rule`."""
    defaults = get_keyword_defaults(rule)
    candidates = {"lr": arguments["learning_rate_init"], "eps": arguments["epsilon"], "output_axis": -1}
    candidates["adjust_lr_fn"] = "match_rms_adamw"  # Muon's learning rate must also suit the intercepts
    betas, momentum = {0: arguments["beta_1"], 1: arguments["beta_2"]}, arguments["momentum"]
    explicit_betas = {index: beta for index, beta in betas.items() if beta is not None}
    if defaults.get("betas") and explicit_betas:
        candidates["betas"] = tuple((dict(enumerate(defaults["betas"])) | explicit_betas).values())
    if defaults.get("momentum") or issubclass(rule, SGD):
        candidates["momentum"] = 0.9 if rule is SGD and momentum is None else momentum
    # These three select scikit-learn's variants of the formulas.
    if issubclass(rule, SGD):
        candidates["lr_in_momentum"] = True
    if rule is SGD:
        candidates["nesterov"] = arguments["nesterovs_momentum"] and candidates["momentum"] > 0
    if rule is Adam:
        candidates["eps_hat"] = True
    keywords = {name: value for name, value in candidates.items() if name in defaults and value is not None}
    return {**keywords, **arguments["solver_options"]}
