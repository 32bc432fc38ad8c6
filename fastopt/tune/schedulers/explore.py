"""PBT's explore step: how a member changes its hyperparameters after copying a state."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastopt._core.validation import check_finite

from ..space.distributions import Distribution
from ..validation import check_range

Explore = Callable[[dict[str, Any], Mapping[str, Distribution], np.random.Generator], Mapping[str, Any]]


@dataclass
class Perturb:
    """Resample each hyperparameter from its prior, or else multiply it by one of `factors`.

    Values keep their type, and move at most halfway to the end of their range. For `uniform`, the factor
    scales the distance from the nearer end. An integer moves by at least 1, and a choice of numbers moves to
    the adjacent number.

    Args:
        factors: The multipliers, which are equally likely. `(0.99, 1.01)` is a jitter of 1%.
        resample: The probability of resampling, for each hyperparameter independently.
    """

    factors: Sequence[float] = (0.8, 1.2)
    resample: float = 0.25

    def __post_init__(self) -> None:
        if not isinstance(self.factors, Iterable):
            raise TypeError(f"factors must be a list such as (0.8, 1.2), not {self.factors!r}")
        self.factors = tuple(check_finite("a factor", factor) for factor in self.factors)
        if min(self.factors, default=0) <= 0:
            raise ValueError(f"factors must be one or more numbers above 0, not {self.factors}")
        self.resample = check_range("resample", self.resample, 0, 1)

    def __call__(
        self, config: dict[str, Any], space: Mapping[str, Distribution], rng: np.random.Generator
    ) -> dict[str, Any]:
        return {name: self._perturb_value(config[name], space[name], rng) for name in sorted(space)}

    def _perturb_value(self, value: Any, distribution: Distribution, rng: np.random.Generator) -> Any:
        if rng.random() < self.resample:
            return distribution.sample(rng)
        return distribution.perturb(value, self.factors[int(rng.integers(len(self.factors)))])
