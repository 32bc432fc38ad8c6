"""The base of both estimators: their additional arguments, and the private hooks that they override."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import is_classifier
from sklearn.metrics import get_scorer_names
from sklearn.neural_network import _multilayer_perceptron
from sklearn.neural_network._multilayer_perceptron import BaseMultilayerPerceptron
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import validate_data

from fastopt._core.dtypes import Array
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules import RULES
from fastopt.rules._lookup import find_rule
from fastopt.sklearn._arguments import RULE_DEFAULT_ARGUMENTS, read_solver_arguments
from fastopt.sklearn._ensemble import fit_ensemble
from fastopt.sklearn._epochs import CUSTOM_DROPOUT_MESSAGE
from fastopt.sklearn._labels import apply_class_weight
from fastopt.sklearn._loop import run_epochs
from fastopt.sklearn._overrides import is_activation_unmodified, is_defined_in, is_loop_unmodified
from fastopt.sklearn._passes import is_blas_faster, predict
from fastopt.sklearn._scoring import FAST_METRICS, apply_scorer
from fastopt.sklearn._solver import Solver

_TRAINING_SOLVER_NAME = "fastopt"
"""The value of `solver` in the training loop. With "sgd" or "adam", scikit-learn would set `_optimizer`."""

_OPTION_PREFIX = "solver_options__"


_ADDED_CONSTRAINTS = {
    "solver_options": [dict, None],
    "dropout": [Interval(Real, 0, 1, closed="left")],
    "scoring": [StrOptions(set(get_scorer_names())), callable, None],
    "n_estimators": [Interval(Integral, 1, None, closed="left")],
    "class_weight": [StrOptions({"balanced"}), dict, None],
}
"""The arguments that scikit-learn's estimators lack. Only the classifier has `class_weight`."""


class BaseMLP(BaseMultilayerPerceptron):  # type: ignore[misc]
    """The base of both estimators, which replaces scikit-learn's optimizer, training loop and passes."""

    # The defaults of the added arguments, which also serve pickles from before an argument existed.
    solver_options: dict[str, Any] | None = None
    dropout: float = 0.0
    scoring: str | Callable[..., float] | None = None
    n_estimators: int = 1
    class_weight: str | dict[Any, float] | None = None

    solver: str | type[Optimizer]
    _optimizer: Any  # a Solver, unless the user has assigned one of scikit-learn's optimizers

    @property
    def optimizer_(self) -> Optimizer:
        """The fitted optimizer, whose parameters are `[coefs_, intercepts_]`."""
        if not isinstance(solver := getattr(self, "_optimizer", None), Solver):
            raise AttributeError(
                "optimizer_ exists only after a fit with n_estimators=1 and a solver other than 'lbfgs'"
            )
        return solver.optimizer

    def set_params(self, **params: Any) -> Self:
        """Set the estimator's arguments. `solver_options__<name>` sets one entry of `solver_options`."""
        option_keys = [key for key in params if key.startswith(_OPTION_PREFIX)]
        options = {key.removeprefix(_OPTION_PREFIX): params.pop(key) for key in option_keys}
        super().set_params(**params)
        if options:  # a new dict, because the caller may share the current one with other estimators
            self.solver_options = {**(self.solver_options or {}), **options}
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # A pickle from an earlier release does not record which arguments its solver has applied.
        if isinstance(solver := state.get("_optimizer"), Solver) and not hasattr(solver, "arguments"):
            solver.arguments = read_solver_arguments(self)

    def _check_solver(self) -> bool:
        return self.solver != "lbfgs" or super()._check_solver()

    @contextmanager
    def _override_solver_name(self, solver: str) -> Iterator[None]:
        original_solver, self.solver = self.solver, solver
        try:
            yield
        finally:
            self.solver = original_solver

    @contextmanager
    def _switch_mode(self, training: bool) -> Iterator[None]:
        """Switch a schedule-free optimizer to train or eval mode for the block, and to the other after it."""
        if not isinstance(self._optimizer, Solver):
            yield
            return
        optimizer = self.optimizer_
        (optimizer.train if training else optimizer.eval)()
        try:
            yield
        finally:
            (optimizer.eval if training else optimizer.train)()

    def _fit(self, X: Any, y: Any, sample_weight: Any = None, incremental: bool = False) -> Any:
        self._check_arguments(incremental)
        if self.n_estimators > 1:
            fit_ensemble(self, X, y, sample_weight, incremental)
            return self
        self.__dict__.pop("estimators_", None)
        if self.solver == "lbfgs":
            self.__dict__.pop("_optimizer", None)  # its state would describe other weights
            return super()._fit(X, y, sample_weight, incremental)
        self._rule = find_rule(self.solver, "solver")
        with self._override_solver_name("sgd"):  # scikit-learn dispatches on the names of its own solvers
            return super()._fit(X, y, sample_weight, incremental)

    def _check_arguments(self, incremental: bool) -> None:
        """Reject the combinations that `_parameter_constraints` cannot express."""
        if self.dropout and self.solver == "lbfgs":
            raise ValueError(f"dropout={self.dropout} requires a stochastic solver, not solver='lbfgs'")
        if self.dropout and not is_loop_unmodified():
            raise ValueError(CUSTOM_DROPOUT_MESSAGE.format(self.dropout))
        if incremental and self.class_weight == "balanced":
            raise ValueError(
                "partial_fit does not support class_weight='balanced', which depends on all of y. Pass a "
                "dict, such as one made with sklearn.utils.class_weight.compute_class_weight."
            )
        fitted_count = len(getattr(self, "estimators_", ())) or int(hasattr(self, "coefs_"))
        if (incremental or self.warm_start) and fitted_count not in (0, self.n_estimators):
            raise ValueError(
                f"n_estimators={self.n_estimators}, but partial_fit and warm_start=True continue the "
                f"{fitted_count} fitted networks. Call fit with warm_start=False to change their number."
            )

    def _fit_lbfgs(self, x: Any, y: Array, sample_weight: Array | None, *args: Any) -> None:
        super()._fit_lbfgs(x, y, apply_class_weight(self, y, sample_weight), *args)

    def _fit_stochastic(self, x: Any, y: Any, sample_weight: Array | None, *args: Any) -> None:
        incremental, sample_weight = args[-1], apply_class_weight(self, y, sample_weight)
        y = y.toarray() if issparse(y) else y
        # Gathering rows is slow in column-major data, such as a DataFrame's values or a CSC matrix.
        if issparse(x):
            x = x.tocsr()
        elif x.flags.fnc and not incremental:
            x = np.ascontiguousarray(x)  # the copy is amortized from the second epoch
        self._initialize_missing_progress()
        self._prepare_solver(incremental)
        self._best_ema_arrays: list[Array] = []
        with self._override_solver_name(_TRAINING_SOLVER_NAME), self._switch_mode(training=True):
            if is_loop_unmodified():
                run_epochs(self, x, y, sample_weight, incremental)
            else:
                if isinstance(self._optimizer, Solver):  # scikit-learn's gradients include the L2 term.
                    self._optimizer.set_fused_l2(0.0)
                super()._fit_stochastic(x, y, sample_weight, *args)
        best_ema_arrays = self.__dict__.pop("_best_ema_arrays")
        if not isinstance(self._optimizer, Solver):
            return
        self._optimizer.sync_weights(self)
        for ema, best_ema in zip(self._get_ema_arrays(), best_ema_arrays, strict=False):
            ema[...] = best_ema
        if not incremental and self.optimizer_.skipped_steps and not self.optimizer_.step_count:
            raise ValueError(
                "Solver produced non-finite gradients in every batch, and nonfinite='skip' skipped every "
                "step. Scale the input data."
            )

    def _initialize_missing_progress(self) -> None:
        """Create the attributes that scikit-learn's loop reads, but sets only with new weights.

        They are missing if the weights came from the user, from "lbfgs", or from a fit with the other value
        of `early_stopping`.
        """
        initial_values: dict[str, object] = {"t_": 0, "loss_curve_": [], "_no_improvement_count": 0}
        if not self.early_stopping:
            initial_values["best_loss_"] = np.inf
        elif getattr(self, "validation_scores_", None) is None or not hasattr(self, "_best_coefs"):
            self.validation_scores_: list[float] = []
            self.best_validation_score_ = -np.inf
            self._best_coefs = [coef.copy() for coef in self.coefs_]
            self._best_intercepts = [intercept.copy() for intercept in self.intercepts_]
        for name, value in initial_values.items():
            if getattr(self, name, None) is None:
                setattr(self, name, value)

    def _prepare_solver(self, incremental: bool) -> None:
        """Create the solver. As in scikit-learn, only `partial_fit` continues with the existing one."""
        solver = getattr(self, "_optimizer", None) if incremental else None
        if solver is None or (isinstance(solver, Solver) and type(solver.optimizer) is not self._rule):
            solver = self._optimizer = Solver(self, self._rule)
        if isinstance(solver, Solver):
            solver.begin_fit(self)

    def _get_ema_arrays(self) -> list[Array]:
        groups = self.optimizer_.ema_params if isinstance(self._optimizer, Solver) else None
        return [ema for group in groups or () for ema in group]

    def _update_no_improvement_count(self, *args: Any) -> None:
        previous_best = getattr(self, "_best_coefs", None)
        with self._switch_mode(training=False) if self.early_stopping else nullcontext():
            super()._update_no_improvement_count(*args)
        if getattr(self, "_best_coefs", None) is not previous_best:  # early stopping may restore this epoch
            self._best_ema_arrays = [ema.copy() for ema in self._get_ema_arrays()]

    def _score_with_function(self, X: Any, y: Array, sample_weight: Array | None, score_function: Any) -> Any:
        if self.scoring is not None:
            return apply_scorer(self, X, y, sample_weight)
        return super()._score_with_function(
            X, y, sample_weight, FAST_METRICS.get(score_function, score_function)
        )

    def _forward_pass_fast(self, x: Any, check_input: bool = True) -> Any:
        members = getattr(self, "estimators_", None)
        if not members and (
            self.solver == "lbfgs"
            or not is_defined_in(_multilayer_perceptron, super()._forward_pass_fast)
            or not is_activation_unmodified(self.activation)
            or is_blas_faster(self, x)
        ):
            return super()._forward_pass_fast(x, check_input)
        if check_input and not self._is_valid_array(x):
            x = validate_data(self, x, accept_sparse=["csr", "csc"], reset=False)
        if members:  # A subclass's override of this method applies once, to the mean.
            return sum(BaseMLP._forward_pass_fast(member, x, False) for member in members) / len(members)
        return predict(self, x)

    def _is_valid_array(self, x: Any) -> bool:
        """Return whether `validate_data`, which is slower than a small prediction, would just return `x`."""
        return (
            type(x) is np.ndarray
            and x.dtype.kind == "f"
            and x.shape[1:] == (getattr(self, "n_features_in_", None),)
            and not hasattr(self, "feature_names_in_")
            and bool(len(x) and np.isfinite(x).all())
        )


def add_arguments[Class: type](cls: Class) -> Class:
    """Give `cls` the constructor arguments of its scikit-learn base class, followed by the added ones."""
    estimator: Any = cls
    original = estimator.__bases__[0]
    rule_defaults = dict.fromkeys(RULE_DEFAULT_ARGUMENTS)
    added_names = [name for name in _ADDED_CONSTRAINTS if name != "class_weight" or is_classifier(original())]
    added_defaults = {name: getattr(BaseMLP, name) for name in added_names}

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        for name, default in added_defaults.items():
            setattr(self, name, kwargs.pop(name, default))
        original.__init__(self, *args, **(rule_defaults | kwargs))

    arguments = [
        parameter.replace(default=None) if name in rule_defaults else parameter
        for name, parameter in inspect.signature(original.__init__).parameters.items()
    ]
    for name, default in added_defaults.items():
        arguments.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
    vars(__init__)["__signature__"] = inspect.Signature(arguments)
    estimator.__init__ = __init__
    constraints = original._parameter_constraints
    estimator._parameter_constraints = {
        **constraints,
        **{name: [*constraints[name], None] for name in rule_defaults},
        **{name: _ADDED_CONSTRAINTS[name] for name in added_names},
        "solver": [StrOptions({"lbfgs", *RULES}), type],
    }
    return cls
