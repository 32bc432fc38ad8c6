"""Conversion of `x0` and of SciPy's forms of `bounds` to arrays."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import Bounds

from fastopt._core.dtypes import Array

type BoundArrays = tuple[Array, Array]
"""The lower and upper bounds, each of shape (n,) and infinite where a variable is unbounded."""


def prepare_initial_point(x0: ArrayLike, bounds: Any) -> tuple[Array, BoundArrays | None]:
    """Return a float32 or float64 copy of `x0`, clipped to the bounds, and the bounds in its dtype."""
    x = np.atleast_1d(x0)
    x = x.astype(np.float32 if x.dtype == np.float32 else np.float64, casting="same_kind")
    if bounds is None:
        return x, None
    exact = _parse_bounds(bounds, x)
    low, high = _round_inward(exact[0], x.dtype, np.inf), _round_inward(exact[1], x.dtype, -np.inf)
    if np.any(low > high):  # no float32 lies between them, as for a variable that is fixed at 0.7
        low, high = exact
    return x.clip(low, high), (low, high)


def _parse_bounds(bounds: Any, x: Array) -> BoundArrays:
    if not isinstance(bounds, Bounds):
        pairs = [(_parse_bound(low, -np.inf), _parse_bound(high, np.inf)) for low, high in bounds]
        bounds = Bounds(*np.array(pairs, float).reshape(-1, 2).T)
    if bounds.lb.shape not in ((1,), x.shape):
        raise ValueError(f"there are {bounds.lb.size} bounds for {x.size} variables")
    if not np.all(bounds.lb <= bounds.ub):
        raise ValueError("each lower bound must be a number no greater than its upper bound")
    return np.full(x.shape, bounds.lb, float), np.full(x.shape, bounds.ub, float)


def _parse_bound(bound: Any, default: float) -> float:
    if np.size(bound) != 1:
        raise ValueError(f"each bound must be one number or None, not {bound!r}")
    return default if bound is None else float(np.asarray(bound).item())


def _round_inward(bound: Array, dtype: np.dtype[Any], inward: float) -> Array:
    """Cast `bound` to `dtype`, rounding towards `inward`: +inf for a lower bound, -inf for an upper one."""
    with np.errstate(over="ignore"):
        nearest = bound.astype(dtype)
        is_outside = nearest < bound if inward > 0 else nearest > bound
        return np.where(is_outside, np.nextafter(nearest, dtype.type(inward)), nearest)
