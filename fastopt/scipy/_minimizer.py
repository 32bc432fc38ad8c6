"""The iteration loop behind `Method`, and its termination criteria."""

from collections.abc import Callable
from enum import Enum

import numpy as np
from scipy.optimize import OptimizeResult

from fastopt._core.dtypes import Array
from fastopt._core.signatures import get_signature
from fastopt._optimizer.optimizer import Optimizer
from fastopt.scipy._bounds import BoundArrays
from fastopt.scipy._differences import FiniteDifferences
from fastopt.scipy._objective import Objective


class Termination(Enum):
    """The `status`, numbered as in SciPy's BFGS, and the `message` of a result."""

    CONVERGED = 0, "The projected gradient is within gtol."
    MAX_ITERATIONS = 1, "The gradient is above gtol after maxiter steps."
    MAX_EVALUATIONS = 1, "Another step would take more than maxfun evaluations."
    PRECISION_LOSS = (
        2,
        "The finite differences vanish away from a minimum; pass jac, or change the step or x0.",
    )
    NOT_FINITE = 3, "The function or its gradient is not finite; a lower lr may help."
    STOPPED = 99, "The callback raised StopIteration."


class Minimizer:
    """Minimizes `objective` over the optimizer's parameter, a vector of shape (n,), in place."""

    def __init__(
        self,
        optimizer: Optimizer,
        objective: Objective,
        differences: FiniteDifferences | None,
        bound_arrays: BoundArrays | None,
    ) -> None:
        self._optimizer, self._objective, self._differences = optimizer, objective, differences
        self._bound_arrays = bound_arrays
        self._x: Array = optimizer.params
        self._iteration_count = self._gradient_count = 0

    def run(
        self, callback: Callable[..., object] | None, gtol: float, maxiter: float, maxfun: float
    ) -> OptimizeResult:
        termination = self._run_iterations(
            self._wrap_callback(callback) if callback else None, gtol, maxiter, maxfun
        )
        value = self._objective.evaluate_cached(self._x)
        status, message = (termination if np.isfinite(value) else Termination.NOT_FINITE).value
        result = OptimizeResult(
            x=self._x,
            fun=value,
            jac=self._gradient.copy(),
            nit=self._iteration_count,
            nfev=self._objective.evaluation_count,
            njev=self._gradient_count,
            status=status,
            success=status == 0,
            message=message,
        )
        if (ema := self._optimizer.ema_params) is not None:
            result.x_ema = ema.clip(*self._bound_arrays) if self._bound_arrays else ema.copy()
        return result

    def _run_iterations(
        self, notify_callback: Callable[[], object] | None, gtol: float, maxiter: float, maxfun: float
    ) -> Termination:
        x, bound_arrays, objective, differences = (
            self._x,
            self._bound_arrays,
            self._objective,
            self._differences,
        )
        descent_sign = 1 if self._optimizer.maximize else -1
        stops_at_nonfinite = self._optimizer.nonfinite == "raise"
        termination, previous_evaluation_count = None, 0
        while True:
            self._gradient_count += 1
            gradient = self._gradient = (differences or objective).compute_gradient(x)
            if termination:
                return termination
            # Clipping the direction, not the point, keeps a small gradient from being rounded away.
            direction = (
                (descent_sign * gradient).clip(bound_arrays[0] - x, bound_arrays[1] - x)
                if bound_arrays
                else gradient
            )
            max_norm = max(direction.max(initial=0), -direction.min(initial=0))
            if max_norm <= gtol:
                if (
                    not differences
                    or (step := differences.find_inconsistent_step(x, gtol, descent_sign)) is None
                ):
                    return Termination.CONVERGED
                if not differences.increase_step(step):
                    return Termination.PRECISION_LOSS
                previous_evaluation_count = objective.evaluation_count
                continue
            if stops_at_nonfinite and not max_norm < np.inf:
                return Termination.NOT_FINITE
            if self._iteration_count >= maxiter:
                return Termination.MAX_ITERATIONS
            # The next step is assumed to take as many evaluations as the previous one.
            evaluations_per_step = objective.evaluation_count - previous_evaluation_count or 1
            if objective.evaluation_count + evaluations_per_step > maxfun:
                return Termination.MAX_EVALUATIONS
            previous_evaluation_count = objective.evaluation_count
            termination = self._take_step(notify_callback, self._iteration_count + 1 >= maxiter)

    def _take_step(self, notify_callback: Callable[[], object] | None, is_last: bool) -> Termination | None:
        termination = None
        try:
            self._optimizer.step(self._gradient)
        except FloatingPointError:  # an element was too large to square; the others have been updated
            termination = Termination.NOT_FINITE
        if is_last:
            self._optimizer.eval()
        if self._bound_arrays:
            self._project_to_bounds(self._bound_arrays)
        self._iteration_count += 1
        if notify_callback:
            try:
                notify_callback()
            except StopIteration:
                termination = Termination.STOPPED
        return termination

    def _project_to_bounds(self, bound_arrays: BoundArrays) -> None:
        """Clip the iterate, and correct the EMA, which the step updated with the unclipped one."""
        projected = self._x.clip(*bound_arrays)
        if (ema := self._optimizer.ema_params) is not None:
            ema += (1 - self._optimizer.ema_decay) * (projected - self._x)
        self._x[...] = projected

    def _wrap_callback(self, callback: Callable[..., object]) -> Callable[[], object]:
        """Support both of SciPy's callback signatures, which differ in the name of the argument."""
        x, evaluate_cached = self._x, self._objective.evaluate_cached
        try:
            takes_result = set(get_signature(callback).parameters) == {"intermediate_result"}
        except ValueError:  # some builtins have no signature
            takes_result = False
        if takes_result:
            return lambda: callback(
                intermediate_result=OptimizeResult(
                    x=x.copy(), fun=evaluate_cached(x), nit=self._iteration_count
                )
            )
        return lambda: callback(x.copy())
