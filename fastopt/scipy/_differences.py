"""Gradients by finite differences, with steps that the objective's precision can resolve."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize._numdiff import approx_derivative

from fastopt._core.dtypes import Array
from fastopt.scipy._bounds import BoundArrays
from fastopt.scipy._objective import Objective

CENTRAL_STEPS = (3e-4, 1e-2, 0.3)
"""Steps of central differences, relative to `max(1, |x|)`. The first is about sqrt(float32's epsilon)."""

ROUNDING_ULPS = 4
"""The assumed rounding error of the objective's value, in units in the last place."""


class FiniteDifferences:
    """Uses SciPy's forward differences, and central ones with a larger step if rounding defeats those."""

    def __init__(
        self,
        objective: Objective,
        x: Array,
        bound_arrays: BoundArrays | None,
        rel_step: ArrayLike | None,
        abs_step: ArrayLike | None,
    ) -> None:
        self._objective = objective
        self._low, self._high = bound_arrays or (np.full_like(x, -np.inf), np.full_like(x, np.inf))
        self._is_free = self._low < self._high
        self._user_steps = {
            name: self._broadcast_step(f"finite_diff_{name}", step)
            for name, step in (("rel_step", rel_step), ("abs_step", abs_step))
            if step is not None
        }
        self._central_step = CENTRAL_STEPS[0] if x.dtype == np.float32 and not self._user_steps else 0.0

    def _broadcast_step(self, name: str, step: ArrayLike) -> Array:
        steps = np.asarray(step, float)
        if steps.shape not in ((), (1,), self._is_free.shape) or not np.all((steps > 0) & (steps < np.inf)):
            raise ValueError(f"{name} must be a number above 0, or one for each variable, not {step!r}")
        return np.broadcast_to(steps, self._is_free.shape)[self._is_free]

    def compute_gradient(self, x: Array) -> Array:
        free, point, gradient = self._is_free, x.copy(), np.zeros_like(x)
        start, low, high = x[free].astype(float), self._low[free], self._high[free]
        value = self._objective.evaluate_cached(x)

        def evaluate_free_variables(values: Array) -> float:
            point[free] = values.clip(low, high)
            return self._objective.evaluate(point)

        method, steps = "2-point", self._user_steps
        if self._central_step:
            method, steps = "3-point", {"abs_step": self._central_step * np.maximum(1, np.abs(start))}
        if free.any():
            gradient[free] = approx_derivative(
                evaluate_free_variables, start, method, f0=value, bounds=(low, high), **steps
            )
        # One value may be a float32 by chance, so the precision is tested after the neighbors' values too.
        if self._objective.has_float32_precision and self.increase_step(CENTRAL_STEPS[0]):
            return self.compute_gradient(x)
        return gradient

    def increase_step(self, step: float) -> bool:
        """Switch to `step` if it is larger and the user has set no step. Return whether it was adopted."""
        if self._user_steps or step <= self._central_step:
            return False
        self._central_step = step
        return True

    def find_inconsistent_step(self, x: Array, gtol: float, descent_sign: int) -> float | None:
        """Return a step at which the objective contradicts a gradient within `gtol`, or None if none does.

        Differences also vanish where a step is lost in rounding, inside the objective or in its result.
        `descent_sign` is -1 when minimizing and 1 when maximizing.
        """
        value = self._objective.evaluate_cached(x)
        noise = (
            ROUNDING_ULPS
            * abs(value)
            * float(np.finfo("f" if self._objective.has_float32_precision else "d").eps)
        )
        flat_indices = np.flatnonzero(self._is_free).tolist()
        for step in CENTRAL_STEPS:
            still_flat = []
            for index in flat_indices:
                width = step * max(1.0, abs(float(x[index])))
                neighbor_values = [
                    self._evaluate_neighbor(x, index, offset, gtol) for offset in (-width, width)
                ]
                if any(
                    descent_sign * (neighbor_value - value) > 2 * gtol * width + noise
                    for neighbor_value in neighbor_values
                ):
                    return step
                if not any(abs(value - neighbor_value) > noise for neighbor_value in neighbor_values):
                    still_flat.append(index)
            flat_indices = still_flat
        is_unresolvable = 0 < len(flat_indices) == self._is_free.sum() and noise > gtol
        return CENTRAL_STEPS[-1] if is_unresolvable else None

    def _evaluate_neighbor(self, x: Array, index: int, offset: float, gtol: float) -> float:
        """Return the objective with `offset` added to `x[index]`, or NaN if it is not defined there."""
        point, target = x.copy(), float(x[index]) + offset
        point[index] = np.clip(target, self._low[index], self._high[index])
        if not self._low[index] <= target <= self._high[index] and abs(point[index] - x[index]) <= gtol:
            return math.nan  # the variable counts as being at its bound
        try:
            with np.errstate(all="ignore"):
                return self._objective.evaluate(point)
        except ArithmeticError, ValueError:  # the point is outside the objective's domain
            return math.nan
