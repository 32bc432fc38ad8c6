"""Bounds for 16-bit parameters.

A step clips in float32 and then rounds to 16 bits, which could cross a bound such as 0.999. Rounding is
monotonic, so it cannot cross a bound that is itself a 16-bit number.
"""

from typing import Any

import numpy as np

from fastopt._core import dtypes
from fastopt._core.dtypes import Array
from fastopt._core.options import Settings

# The significand's bits, and the `np.frexp` exponent of the smallest normal number.
_FORMATS = {"float16": (11, -13), "bfloat16": (8, -125)}


def check_bounds_representable(settings: Settings, dtype: np.dtype[Any]) -> None:
    """Raise ValueError if `dtype` has 16 bits, and none of its numbers is within an interval of `bounds`."""
    if settings.bounds and dtypes.is_16_bit(dtype) and _round_bounds(settings, dtype)[2].any():
        name = dtypes.get_dtype_name(dtype)
        raise ValueError(f"bounds={settings.bounds!r} has an interval that contains no {name} number")


def round_bounds_inward(settings: Settings, dtype: np.dtype[Any]) -> dict[str, Array]:
    """Return those of the operands "low" and "high" that the 16-bit `dtype` cannot represent, rounded.

    An interval without a 16-bit number, which a checkpoint of an earlier release may have, is not rounded.
    """
    exact, rounded, is_empty = _round_bounds(settings, dtype)
    if is_empty.any():
        rounded = {key: np.where(is_empty, exact[key], bound) for key, bound in rounded.items()}
    return {key: np.asarray(bound) for key, bound in rounded.items() if (bound != exact[key]).any()}


def _round_bounds(
    settings: Settings, dtype: np.dtype[Any]
) -> tuple[dict[str, Array], dict[str, Array], Array]:
    """Return the exact bounds, the bounds rounded inward, and a mask of the intervals that this empties."""
    name = dtypes.get_dtype_name(dtype)
    low, high = settings.bounds or (None, None)
    exact = {
        "low": np.asarray(-np.inf if low is None else low, np.float64),
        "high": np.asarray(np.inf if high is None else high, np.float64),
    }
    rounded = {"low": -_round_down(-exact["low"], name), "high": _round_down(exact["high"], name)}
    return exact, rounded, rounded["low"] > rounded["high"]


def _round_down(values: Array, dtype_name: str) -> Array:
    bit_count, min_exponent = _FORMATS[dtype_name]
    spacing = np.ldexp(1.0, np.maximum(np.frexp(values)[1], min_exponent) - bit_count)
    with np.errstate(over="ignore"):
        rounded: Array = np.floor(values / spacing) * spacing
    return rounded
