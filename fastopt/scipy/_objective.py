"""The objective function `fun` and its optional gradient `jac`."""

from typing import Any

import numpy as np
from scipy.optimize._optimize import MemoizeJac

from fastopt._core.dtypes import Array


class Objective:
    """Counts evaluations, and passes copies of `x` that `fun` and `jac` may keep or modify.

    Attributes:
        has_float32_precision: Whether every value so far is exactly representable in float32.
    """

    def __init__(self, fun: Any, jac: Any, args: tuple[Any, ...]) -> None:
        if isinstance(fun, MemoizeJac):  # minimize's wrapper for jac=True, which would hide the evaluations
            fun, jac = fun.fun, True
        self.fun, self.jac, self.args = fun, jac, args
        self.evaluation_count = 0
        self.has_float32_precision = True
        self._cache: tuple[Array, float] | None = None

    def evaluate(self, x: Array) -> float:
        return self._call_objective(x)[0]

    def evaluate_cached(self, x: Array) -> float:
        """Like `evaluate`, but reuse the previous result if `x` is unchanged."""
        if self._cache is None or not np.array_equal(self._cache[0], x):
            self._cache = x.copy(), self.evaluate(x)
        return self._cache[1]

    def compute_gradient(self, x: Array) -> Array:
        if self.jac is True:
            value, raw_gradient = self._call_objective(x)
            self._cache = x.copy(), value
        else:
            raw_gradient = self.jac(x.copy(), *self.args)
        gradient: Array = np.atleast_1d(raw_gradient)
        if gradient.shape != x.shape:
            raise ValueError(f"the gradient has shape {gradient.shape}, but x has shape {x.shape}")
        if gradient.dtype == x.dtype:
            return gradient
        with np.errstate(over="ignore"):  # the run ends at a gradient that is not finite
            return gradient.astype(x.dtype, casting="same_kind", copy=False)

    def _call_objective(self, x: Array) -> tuple[float, Any]:
        self.evaluation_count += 1
        result = self.fun(x.copy(), *self.args)
        value, gradient = (
            (np.asarray(result[0]), result[1]) if self.jac is True else (np.asarray(result), None)
        )
        if value.size != 1:
            raise ValueError(f"the objective must return one number, not an array of shape {value.shape}")
        number = float(value.item())
        if self.has_float32_precision and abs(number) < 1e38:
            self.has_float32_precision = float(np.float32(number)) == number
        return number, gradient
