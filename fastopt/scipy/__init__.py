"""Each optimizer as a `method=` of `scipy.optimize.minimize`, such as `fastopt.scipy.Adam`."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from fastopt import rules
from fastopt._core import validation
from fastopt._optimizer.optimizer import Optimizer
from fastopt._runtime.extras import require_extra
from fastopt.rules._lookup import find_rule, get_keyword_defaults

with require_extra("scipy"):
    from scipy.optimize import OptimizeResult, OptimizeWarning

    from fastopt.scipy._bounds import prepare_initial_point
    from fastopt.scipy._differences import FiniteDifferences
    from fastopt.scipy._minimizer import Minimizer
    from fastopt.scipy._objective import Objective


@dataclass(frozen=True, init=False)
class Method:
    """An optimizer as a method of SciPy's `minimize`. `fastopt.scipy.Adam` is `Method(fastopt.Adam)`.

    Each iteration takes one gradient, from `jac` or by finite differences, steps, and projects into
    `bounds`. `options` holds the optimizer's hyperparameters and [options][fastopt.Options], and these:

    - `maxiter`: the maximum number of steps, 10,000 by default.
    - `maxfun`: stop before a step that would exceed this number of function evaluations.
    - `finite_diff_rel_step`, `finite_diff_abs_step`: the finite-difference step, relative to `x` or
      absolute. Each is a number, or one for each variable.
    - `gtol`: succeed when no element of the projected gradient exceeds this. It defaults to `tol`, or 1e-5.
    - `disp`: print the result.

    The result has `x`, `fun`, `jac`, `nit`, `nfev`, `njev`, `success`, `message` and `status`: 0 converged,
    1 reached `maxiter` or `maxfun`, 2 the finite differences vanish away from a minimum, 3 a value is not
    finite, 99 stopped by the callback. With `ema_decay`, `x_ema` is the EMA of the iterates.

    Args:
        rule: Any subclass of [`Optimizer`][fastopt.Optimizer], or a key of `fastopt.RULES`.

    Examples:
        >>> from scipy.optimize import minimize
        >>> result = minimize(lambda x: (x - 3) ** 2, [0.0], method=fastopt.scipy.Adam, options={"lr": 0.1})
        >>> result.success, result.x.round(3)
        (True, array([3.]))
    """

    rule: type[Optimizer]

    def __init__(self, rule: type[Optimizer] | str) -> None:
        object.__setattr__(self, "rule", find_rule(rule, "rule"))

    def __call__(
        self,
        fun: Callable[..., Any],
        x0: ArrayLike,
        args: tuple[Any, ...] = (),
        *,
        jac: Callable[..., Any] | bool | None = None,
        hess: object = None,
        hessp: object = None,
        bounds: Any = None,
        constraints: object = (),
        callback: Callable[..., Any] | None = None,
        tol: float = 1e-5,
        gtol: float | None = None,
        maxiter: float | None = None,
        maxfun: float | None = None,
        finite_diff_rel_step: ArrayLike | None = None,
        finite_diff_abs_step: ArrayLike | None = None,
        disp: bool = False,
        **options: Any,
    ) -> OptimizeResult:
        if constraints:
            raise ValueError(f"{self.rule.__name__} can handle bounds, but no other constraints")
        if hess is not None or hessp is not None:
            warnings.warn(f"{self.rule.__name__} does not use the Hessian", RuntimeWarning, stacklevel=3)
        keywords = get_keyword_defaults(self.rule)
        if unknown := [name for name in options if name not in keywords]:
            warnings.warn(f"Unknown solver options: {', '.join(unknown)}", OptimizeWarning, stacklevel=3)
        gtol = validation.check_non_negative("gtol", tol if gtol is None else gtol)
        maxiter, maxfun = _check_budget("maxiter", maxiter, 10_000), _check_budget("maxfun", maxfun, math.inf)
        x, bound_arrays = prepare_initial_point(x0, bounds)
        rule_class: Any = self.rule
        optimizer = rule_class(x, **{name: value for name, value in options.items() if name in keywords})
        objective = Objective(fun, jac, args)
        steps = finite_diff_rel_step, finite_diff_abs_step
        differences = None if jac else FiniteDifferences(objective, x, bound_arrays, *steps)
        result = Minimizer(optimizer, objective, differences, bound_arrays).run(
            callback, gtol, maxiter, maxfun
        )
        if disp:
            print(result)
        return result


def _check_budget(name: str, value: float | None, default: float) -> float:
    """Return `maxiter` or `maxfun` as an integer or infinity. SciPy accepts floats such as 1e4."""
    value = default if value is None else value
    return value if value == math.inf else int(validation.check_non_negative(name, value))


AdaBelief = Method(rules.AdaBelief)
AdaBound = Method(rules.AdaBound)
Adadelta = Method(rules.Adadelta)
Adafactor = Method(rules.Adafactor)
Adagrad = Method(rules.Adagrad)
Adam = Method(rules.Adam)
Adamax = Method(rules.Adamax)
AdamW = Method(rules.AdamW)
AMSBound = Method(rules.AMSBound)
AMSGrad = Method(rules.AMSGrad)
ASGD = Method(rules.ASGD)
LAMB = Method(rules.LAMB)
LARS = Method(rules.LARS)
Lion = Method(rules.Lion)
Momentum = Method(rules.Momentum)
Muon = Method(rules.Muon)
NAdam = Method(rules.NAdam)
Nesterov = Method(rules.Nesterov)
Prodigy = Method(rules.Prodigy)
RAdam = Method(rules.RAdam)
RMSprop = Method(rules.RMSprop)
Rprop = Method(rules.Rprop)
ScheduleFreeAdamW = Method(rules.ScheduleFreeAdamW)
ScheduleFreeSGD = Method(rules.ScheduleFreeSGD)
SGD = Method(rules.SGD)
SOAP = Method(rules.SOAP)

if not TYPE_CHECKING:
    __all__ = ["Method", *(rule.__name__ for rule in rules.RULES.values())]

    def __getattr__(name: str) -> Method:
        # This covers every entry of RULES. The assignments above are for editors and type checkers.
        if name not in __all__:
            raise AttributeError(f"module 'fastopt.scipy' has no attribute {name!r}")
        return Method(name)
