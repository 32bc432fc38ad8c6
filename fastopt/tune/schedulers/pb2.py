"""Population Based Bandits (Parker-Holder et al. 2020): exploration with a model of the score's gain."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastopt._core.validation import check_integer
from fastopt._runtime.extras import require_extra

from ..record import Record
from ..space.search_space import Codes, SearchSpace
from ..storage.memory import TrialStorage
from ..threads import ThreadLimit

_INFINITE_LENGTH_SCALE = 1e9  # A kernel ignores a coordinate that has this length scale.
# The grid of kernel hyperparameters, from which the marginal likelihood selects.
_CONFIG_LENGTH_SCALES = (0.15, 0.4, 1.0)
_ROUND_LENGTH_SCALES = (4.0, 20.0, 200.0)
_NOISE_VARIANCES = (0.01, 0.1, 0.8)


@dataclass
class PB2:
    """Choose each new config with a Gaussian process. This suits populations of about 4 to 8.

    The process models a round's gain in score from the config and the previous score, and discounts old
    rounds. It selects by upper confidence bound, and avoids configs that other members are about to try.
    Until the second round has produced gains, configs are sampled from their priors.

    Args:
        window: The number of most recent trials to which the process is fitted.
        candidates: The number of samples from the space among which it selects.
    """

    window: int = 200
    candidates: int = 500

    def __post_init__(self) -> None:
        with require_extra("sklearn"):  # Fail now, not after two rounds of training.
            import sklearn.gaussian_process  # noqa: F401

        self.window = check_integer("window", self.window, 2, 2000)
        self.candidates = check_integer("candidates", self.candidates, 1, 100_000)


class GainModel:
    """A Gaussian process that predicts a trial's score minus its parent's score, fitted to `records`."""

    def __init__(
        self, space: SearchSpace, storage: TrialStorage, sign: int, records: Sequence[Record]
    ) -> None:
        self._space, self._sample_count = space, len(records)
        self._coordinate_counts = {
            name: len(distribution.get_coordinates(distribution.sample_code(np.random.default_rng(0))))
            for name, distribution in sorted(space.distributions.items())
            if distribution.size > 1
        }
        if self._sample_count < 2:
            return
        parent_scores = np.array([storage.records[record.parent or 0].score for record in records], float)
        self._sorted_parent_scores = np.sort(parent_scores)
        self._features = self._create_features(
            (record.round, parent_score, storage.codes[record.trial])
            for record, parent_score in zip(records, parent_scores, strict=True)
        )
        # Halved scores cannot overflow. Failures and the worst 5% are clipped to the same gain.
        gains = sign * (np.array([record.score for record in records], float) / 2 - parent_scores / 2)
        finite_gains = gains[np.isfinite(gains)]
        low, high = np.percentile(finite_gains, [5, 100], method="higher") if finite_gains.size else (0, 0)
        gains = (np.clip(np.nan_to_num(gains, nan=low), low, high) - low) / (high - low or 1)
        targets = (gains - gains.mean()) / (gains.std() or 1)
        grid = product(_CONFIG_LENGTH_SCALES, _ROUND_LENGTH_SCALES, _NOISE_VARIANCES)
        with ThreadLimit(1):  # Decisions must not depend on the thread count.
            regressors = (self._create_regressor(*point).fit(self._features, targets) for point in grid)
            self._regressor = max(regressors, key=lambda regressor: regressor.log_marginal_likelihood_value_)

    def select_candidate(
        self, candidates: list[Codes], parent: Record, pending: list[tuple[Record, Codes]]
    ) -> Codes:
        """`pending` has the parent and the codes of each trial that is decided but has no score yet."""
        if self._sample_count < 2:
            return candidates[0]
        from sklearn.base import clone

        features = self._create_features((parent.round + 1, parent.score, codes) for codes in candidates)
        pending_rows = (
            self._create_features([(source.round + 1, source.score, codes)]) for source, codes in pending
        )
        tried = np.vstack([self._features, *pending_rows])
        exploration_weight = math.sqrt(0.2 + max(0, math.log(0.4 * self._sample_count)))
        with ThreadLimit(1):  # The variance does not depend on the targets, so it can include pending trials.
            _, std = (
                clone(self._regressor).fit(tried, np.zeros(len(tried))).predict(features, return_std=True)
            )
            upper_confidence_bound = self._regressor.predict(features) + exploration_weight * std
        return candidates[int(upper_confidence_bound.argmax())]

    def _create_features(self, trials: Iterable[tuple[int, Any, Codes]]) -> NDArray[np.float64]:
        """Convert triples of round, parent score and codes to shape (n_trials, 2 + n_coordinates).

        The columns are the round, the quantile of the parent score, and the config in the unit cube.
        """
        rows = []
        for round_index, parent_score, codes in trials:
            row = [
                round_index,
                self._sorted_parent_scores.searchsorted(parent_score).item() / self._sample_count,
            ]
            for name, count in self._coordinate_counts.items():
                row += (
                    self._space.distributions[name].get_coordinates(codes[name])
                    if name in codes
                    else [0.5] * count
                )
            rows.append(row)
        return np.array(rows, float)

    def _create_regressor(self, config_scale: float, round_scale: float, noise_variance: float) -> Any:
        from sklearn.gaussian_process import GaussianProcessRegressor, kernels

        coordinate_count = self._features.shape[1] - 2
        similarity = kernels.RBF([_INFINITE_LENGTH_SCALE, 0.5] + [config_scale] * coordinate_count, "fixed")
        time_decay = kernels.Matern(
            [round_scale] + [_INFINITE_LENGTH_SCALE] * (1 + coordinate_count), "fixed", nu=0.5
        )
        return GaussianProcessRegressor(similarity * time_decay, alpha=noise_variance, optimizer=None)
