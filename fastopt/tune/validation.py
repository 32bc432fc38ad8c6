"""Argument checks that only tuning needs. The general ones are in `fastopt._core.validation`."""

import math
from collections.abc import Callable
from typing import Literal

from fastopt._core.signatures import get_signature
from fastopt._core.validation import check_finite, check_limit, make_choice_check

Mode = Literal["min", "max"]


def check_range(name: str, value: object, minimum: float, maximum: float) -> float:
    number = check_finite(name, value)
    if not minimum <= number <= maximum:
        raise ValueError(f"{name} must be between {minimum} and {maximum}, not {value}")
    return number


def get_sign(mode: Mode) -> int:
    """Return the factor that makes the better of two scores the larger."""
    return 1 if make_choice_check("min", "max")("mode", mode) == "max" else -1


def check_timeout(name: str, value: object) -> float:
    """Return a time limit in seconds, which is infinite for None."""
    return math.inf if value is None else check_limit(name, value)


def check_callable(name: str, function: Callable[..., object], *parameters: str) -> None:
    """Raise `TypeError` before any training if `function` cannot take these positional arguments."""
    try:
        get_signature(function, follow_wrapped=False).bind(*parameters)
    except ValueError:  # A compiled function may have no signature.
        pass
    except TypeError as error:
        raise TypeError(f"{name} must be callable as {name}({', '.join(parameters)}): {error}") from None
