"""The distributions of single hyperparameters.

Schedulers and directories represent each value by its code: the number itself, or the index of an option.
"""

import math
import numbers
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, KeysView, Mapping, Sequence, Set
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from fastopt._core.validation import check_finite, check_integer

from .descriptions import describe

MAX_OPTIONS = 100_000
ATOMIC_TYPES = frozenset([type(None), bool, int, float, str])


class Distribution(ABC):
    """The range and prior of one hyperparameter."""

    is_fixed = False

    @property
    def size(self) -> float:
        """The number of distinct values."""
        return math.inf

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> Any:
        """Draw a value from the prior."""

    @abstractmethod
    def perturb(self, value: Any, factor: float) -> Any:
        """Return `value * factor`, adjusted to be a valid value of this distribution."""

    @abstractmethod
    def encode(self, name: str, value: Any) -> Any:
        """Check that `value` is in this distribution, and return its code. Errors mention `name`."""

    def decode(self, code: Any) -> Any:
        """Undo `encode`."""
        return code

    def sample_code(self, rng: np.random.Generator) -> Any:
        """Draw a value from the prior, and return its code."""
        return self.encode("a sample", self.sample(rng))

    def get_coordinates(self, code: Any) -> list[float]:
        """Map a code to the unit cube, as input for PB2's Gaussian process."""
        raise TypeError(f"{self!r} has no coordinates, which PB2 requires")

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return the JSON that identifies this distribution in a directory."""


class Uniform(Distribution):
    kind = "uniform"

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = self._check_value("low", low), self._check_value("high", high)
        if self.low > self.high:
            raise ValueError(f"{self.kind} needs low <= high, not low={low} and high={high}")
        if math.isinf(self.high - self.low):
            raise ValueError(f"{self!r} is too wide: high - low must be finite")

    def _check_value(self, name: str, value: Any) -> float:
        return check_finite(name, value)

    def _clip(self, value: float) -> float:
        return min(max(value, self.low), self.high)

    def _to_prior_scale(self, value: float) -> float:
        """Map a value to the scale on which the prior is uniform."""
        return value

    @property
    def size(self) -> float:
        return 1 if self.low == self.high else math.inf

    def sample(self, rng: np.random.Generator) -> float:
        return self._clip(rng.uniform(self.low, self.high))

    def sample_code(self, rng: np.random.Generator) -> float:
        return self.sample(rng)

    def get_coordinates(self, code: float) -> list[float]:
        low, high = self._to_prior_scale(self.low), self._to_prior_scale(self.high)
        return [(self._to_prior_scale(code) - low) / (high - low or 1)]

    def perturb(self, value: float, factor: float) -> float:
        # The factor scales the distance from the nearer end: 0.99 below 1 moves as 0.01 above 0 does.
        near_end, far_end = (
            (self.low, self.high) if value - self.low <= self.high - value else (self.high, self.low)
        )
        if value == near_end:  # No factor changes a distance of zero.
            step = abs(factor - 1) * (far_end - near_end)
        else:
            is_toward_far_end = _get_direction(value, factor) * (far_end - near_end) > 0
            step = (value - near_end) * ((factor if is_toward_far_end == (factor > 1) else 1 / factor) - 1)
        return self._clip(value + _limit_step(value, step, self.low, self.high))

    def encode(self, name: str, value: Any) -> float:
        number = self._check_value(name, value)
        # float32(0.1) exceeds 0.1 but is in a range that ends at 0.1, so compare at the value's precision.
        nearest = type(value)(self._clip(number)) if isinstance(value, np.floating) else self._clip(number)
        if nearest != value:
            raise ValueError(f"{name} is {value}, outside {self!r}")
        return self._clip(number)

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "low": self.low, "high": self.high}

    def __repr__(self) -> str:
        return f"{self.kind}({self.low}, {self.high})"


class LogUniform(Uniform):
    kind = "loguniform"

    def __init__(self, low: float, high: float) -> None:
        super().__init__(low, high)
        if self.low <= 0:
            raise ValueError(f"loguniform needs low > 0, not {low}; uniform can include 0")

    def _to_prior_scale(self, value: float) -> float:
        return math.log(value)

    def perturb(self, value: float, factor: float) -> float:
        if value == (self.high if factor > 1 else self.low):
            factor = 1 / factor
        step = math.log(factor)
        limited_step = _limit_step(math.log(value), step, math.log(self.low), math.log(self.high))
        return self._clip(value * (factor if limited_step == step else math.exp(limited_step)))

    def sample(self, rng: np.random.Generator) -> float:
        return self._clip(math.exp(rng.uniform(math.log(self.low), math.log(self.high))))


class RandInt(Uniform):
    kind = "randint"

    def _check_value(self, name: str, value: Any) -> int:
        if isinstance(value, float | np.floating) and value.is_integer():
            value = int(value)
        return check_integer(name, value, -(2**63), 2**63 - 1)

    @property
    def size(self) -> float:
        return self.high - self.low + 1

    def list_codes(self) -> Iterable[int]:
        return range(int(self.low), int(self.high) + 1)

    def sample(self, rng: np.random.Generator) -> int:
        return int(rng.integers(int(self.low), int(self.high), endpoint=True))

    def perturb(self, value: float, factor: float) -> float:
        step = _limit_step(value, value * (factor - 1), self.low, self.high)
        # Rounding alone would leave a small integer unchanged.
        return self._clip(value + (round(step) or _get_direction(value, factor)))


class LogRandInt(RandInt):
    kind = "lograndint"

    def __init__(self, low: int, high: int) -> None:
        super().__init__(low, high)
        if self.low < 1:
            raise ValueError(f"lograndint needs low >= 1, not {low}; randint can include 0")

    def _to_prior_scale(self, value: float) -> float:
        return math.log(value)

    def sample(self, rng: np.random.Generator) -> int:
        return int(self._clip(int(math.exp(rng.uniform(math.log(self.low), math.log(self.high + 1))))))


class Choice(Distribution):
    def __init__(self, options: Iterable[Any]) -> None:
        if isinstance(options, str | bytes | Mapping) or not isinstance(options, Iterable):
            raise TypeError(f"choice needs a list of options, not {options!r}")
        self.options = [_to_python_scalar(option) for option in islice(options, MAX_OPTIONS + 1)]
        if not 0 < len(self.options) <= MAX_OPTIONS:
            raise ValueError(f"a choice needs from 1 to {MAX_OPTIONS:,} options")
        if isinstance(options, Set) and not isinstance(options, KeysView):
            self.options.sort(key=lambda option: str(describe(option)))  # Set order varies by process.

    def __getstate__(self) -> dict[str, Any]:
        # The cached properties are omitted because they hold object ids.
        return {"options": self.options, "is_fixed": self.is_fixed}

    @cached_property
    def _codes_by_key(self) -> dict[Any, int]:
        """An option that is listed twice is drawn twice as often, but has one code."""
        return {get_option_key(option): index for index, option in reversed(list(enumerate(self.options)))}

    @property
    def size(self) -> float:
        return len(self._codes_by_key)

    def list_codes(self) -> Iterable[int]:
        return sorted(self._codes_by_key.values())

    @cached_property
    def sorted_numbers(self) -> Sequence[Any]:
        """The options in ascending order if all are numbers, and otherwise empty."""
        is_numeric = all(
            isinstance(option, numbers.Real) and not isinstance(option, bool) for option in self.options
        )
        return sorted(self.options) if is_numeric else ()

    @cached_property
    def descriptions(self) -> list[Any]:
        return [describe(option) for option in self.options]

    def sample(self, rng: np.random.Generator) -> Any:
        return self.options[rng.integers(len(self.options))]

    def get_coordinates(self, code: int) -> list[float]:
        if self.sorted_numbers:
            return [
                bisect_left(self.sorted_numbers, self.options[code]) / max(len(self.sorted_numbers) - 1, 1)
            ]
        return [0.5 * (index == code) for index in range(len(self.options))]

    def perturb(self, value: Any, factor: float) -> Any:
        if not self.sorted_numbers or factor == 1:
            return value
        is_increase = _get_direction(value, factor) > 0
        index = (
            bisect_right(self.sorted_numbers, value)
            if is_increase
            else bisect_left(self.sorted_numbers, value) - 1
        )
        return self.sorted_numbers[index] if 0 <= index < len(self.sorted_numbers) else value

    def encode(self, name: str, value: Any) -> int:
        if (index := self._codes_by_key.get(get_option_key(value))) is not None:
            return index
        if isinstance(value, np.floating) and self.sorted_numbers:  # Compare at the value's precision.
            value = next((option for option in self.options if type(value)(option) == value), value)
        try:
            return self.descriptions.index(describe(value))
        except ValueError:
            raise ValueError(f"{name} is {value!r}, which is not in {self!r}") from None

    def decode(self, code: int) -> Any:
        return self.options[code]

    def describe(self) -> dict[str, Any]:
        return {"kind": "choice", "options": self.descriptions}

    def __repr__(self) -> str:
        return f"choice({describe(self.options)})"


class Constant(Choice):
    """A single value that trials share without copying, because it may be a data set."""


def get_option_key(value: Any) -> Any:
    """Return a hashable key that identifies an option: atomic values by equality, and others by identity."""
    return (type(value), value) if type(value) in ATOMIC_TYPES and value == value else id(value)


def _limit_step(value: float, step: float, low: float, high: float) -> float:
    """Limit `step` to half the distance to the bound, so that values do not accumulate at the bound."""
    return min(max(step, (low - value) / 2), (high - value) / 2)


def _get_direction(value: float, factor: float) -> int:
    """Return the sign of the change from `value` to `value * factor`, taking zero as positive."""
    return ((factor > 1) - (factor < 1)) * (-1 if value < 0 else 1)


def _to_python_scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value


def uniform(low: float, high: float) -> Distribution:
    """A float that is uniformly distributed between `low` and `high`."""
    return Uniform(low, high)


def loguniform(low: float, high: float) -> Distribution:
    """A float between `low` and `high` whose logarithm is uniformly distributed. `low` must be above 0."""
    return LogUniform(low, high)


def randint(low: int, high: int) -> Distribution:
    """An integer that is uniformly distributed between `low` and `high`, both inclusive."""
    return RandInt(low, high)


def lograndint(low: int, high: int) -> Distribution:
    """An integer between `low` and `high`, both inclusive, whose logarithm is uniformly distributed."""
    return LogRandInt(low, high)


def choice(options: Iterable[Any]) -> Distribution:
    """One of up to 100,000 `options`, which may be any objects.

    An option may hold distributions, which are sampled only when that option is chosen.

    PBT perturbs a choice of numbers to the next larger or smaller one. Other choices change only when they
    are resampled.
    """
    return Choice(options)
