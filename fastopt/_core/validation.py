"""Argument validators.

Each takes a name and a value, and returns the value as plain Python data. It raises TypeError for a wrong
type and ValueError for a value out of range.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Annotated, Any, SupportsIndex

import numpy as np

from fastopt._core.dtypes import Array

type Check = Callable[[str, Any], Any]

FLOAT32_MAX = float(np.finfo(np.float32).max)
MAX_COUNT = 2**63 - 2  # An int64 counter with this value can still be incremented.


def check_number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    is_excluded = isinstance(value, bool | np.bool_ | str | np.complexfloating)
    if is_excluded or getattr(value, "ndim", 0) != 0 or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def _make_range_check(description: str, is_in_range: Callable[[float], bool]) -> Callable[[str, Any], float]:
    def check(name: str, value: Any) -> float:
        number = check_number(name, value)
        if not is_in_range(number):
            raise ValueError(f"{name} must be {description}, not {value!r}")
        return number

    return check


check_finite = _make_range_check("finite", math.isfinite)
check_non_negative = _make_range_check(
    "at least 0 and finite in float32", lambda value: 0 <= value <= FLOAT32_MAX
)
check_positive = _make_range_check("above 0 and finite in float32", lambda value: 0 < value <= FLOAT32_MAX)
check_limit = _make_range_check("above 0", lambda value: value > 0)
check_fraction = _make_range_check("in [0, 1]", lambda value: 0 <= value <= 1)
check_decay = _make_range_check("in [0, 1)", lambda value: 0 <= value < 1)


def check_integer(name: str, value: object, minimum: int = 0, maximum: int = MAX_COUNT) -> int:
    """Accept a Python or NumPy integer in `[minimum, maximum]`. Booleans and floats raise `TypeError`."""
    try:
        if isinstance(value, bool) or not isinstance(value, SupportsIndex):
            raise TypeError
        integer = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not minimum <= integer <= maximum:
        limit = f"at least {minimum}" if integer < minimum else f"at most {maximum}"
        raise ValueError(f"{name} must be {limit}, not {value!r}")
    return integer


def make_integer_check(minimum: int, maximum: int = MAX_COUNT) -> Callable[[str, object], int]:
    """Return `check_integer` with these inclusive limits."""
    return lambda name, value: check_integer(name, value, minimum, maximum)


def check_seed(name: str, value: object) -> int:
    """Accept an unsigned 64-bit integer."""
    return check_integer(name, value, 0, 2**64 - 1)


def check_bool(name: str, value: object) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def make_choice_check(*choices: str | None) -> Check:
    def check(name: str, value: Any) -> str | None:
        if not isinstance(value, str | None) or value not in choices:
            raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
        return choices[choices.index(value)]

    return check


def make_optional_check(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def make_pair_check(check: Check) -> Check:
    def check_pair(name: str, value: Any) -> tuple[Any, Any]:
        is_sequence = isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0
        if not is_sequence or isinstance(value, str | bytes) or len(value) != 2:
            raise TypeError(f"{name} must be a pair of numbers, not {value!r}")
        return check(f"{name}[0]", value[0]), check(f"{name}[1]", value[1])

    return check_pair


def check_number_or_array(name: str, value: Any) -> float | Array:
    """Return a float, or a read-only float32 or float64 copy, which cannot change after validation."""
    if not isinstance(value, Sequence) and getattr(value, "ndim", 0) == 0:
        return check_number(name, value)
    array = np.array(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be a number or an array of numbers, not {value!r}")
    array = array if array.dtype in (np.float32, np.float64) else array.astype(np.float64)
    array.flags.writeable = False
    return array


def check_bounds(name: str, value: object) -> tuple[float | Array | None, float | Array | None]:
    low, high = make_pair_check(make_optional_check(check_number_or_array))(name, value)
    lowest, highest = -math.inf if low is None else low, math.inf if high is None else high
    try:
        is_valid = np.all((lowest <= highest) & (lowest <= FLOAT32_MAX) & (highest >= -FLOAT32_MAX))
    except ValueError:
        raise ValueError(f"{name} has arrays of shapes {np.shape(low)} and {np.shape(high)}") from None
    if not is_valid:
        raise ValueError(f"{name} must be (low, high) with finite numbers between them, not {value!r}")
    return low, high


def check_lr_scale(name: str, value: object) -> float | Array:
    scale = check_number_or_array(name, value)
    if not np.all((scale >= 0) & (scale <= FLOAT32_MAX)):
        raise ValueError(f"{name} must be at least 0 and finite in float32, not {value!r}")
    return scale


def check_constant_lr(name: str, value: object) -> float:
    # A schedule that ends at 0 can miss it by a rounding error.
    number = check_number(name, value)
    return 0.0 if -1e-12 < number < 0 else check_non_negative(name, number)


def check_lr(name: str, value: object) -> float | Callable[[int], float]:
    return value if callable(value) else check_constant_lr(name, value)


class Checked:
    """Annotation metadata that declares an `__init__` argument as a hyperparameter with a validator."""

    def __init__(self, check: Check) -> None:
        self.check = check


type LearningRate = Annotated[float | Callable[[int], float], Checked(check_lr)]
type Betas = Annotated[tuple[float, float], Checked(make_pair_check(check_decay))]
type Decay = Annotated[float, Checked(check_decay)]
type Flag = Annotated[bool, Checked(check_bool)]
type Fraction = Annotated[float, Checked(check_fraction)]
type NonNegative = Annotated[float, Checked(check_non_negative)]
type Positive = Annotated[float, Checked(check_positive)]
type OptionalPositive = Annotated[float | None, Checked(make_optional_check(check_positive))]
