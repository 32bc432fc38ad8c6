"""Grid search and random search: trials are independent, and only the best one's state is kept."""

import json
from collections.abc import Iterator, Mapping
from itertools import count

from fastopt._core.validation import check_integer

from ..errors import DirectoryError
from ..record import Record, get_sort_key
from ..space.configs import Config
from ..space.distributions import get_option_key
from ..space.search_space import MAX_CONFIGS, Codes, SearchSpace
from ..storage.memory import TrialStorage
from ..validation import Mode
from .base import Proposal, Scheduler
from .initial_configs import InitialConfigs
from .samplers import SamplerFactory


class _SearchScheduler(Scheduler):
    def start(self, storage: TrialStorage) -> None:
        super().start(storage)
        self._best: Record | None = None
        for record in storage.records.values():
            self._update_best(record)

    def observe(self, record: Record) -> None:
        self._update_best(record)

    def get_best_score(self) -> float | None:
        return None if self._best is None else self._best.score

    def _update_best(self, record: Record) -> None:
        if record.score is None:
            return
        if self._best is None or get_sort_key(record, self.sign) < get_sort_key(self._best, self.sign):
            if self._best is not None:
                self._release_state(self._best.trial)
            self._best = record
            self._retain_state(record.trial)


class RandomScheduler(_SearchScheduler):
    method = "random"

    def __init__(
        self, space: SearchSpace, mode: Mode, trials: int, sampler: object, initial_configs: InitialConfigs
    ) -> None:
        super().__init__(space, mode)
        self._trial_count = self.trial_limit = check_integer("trials", trials, 1, MAX_CONFIGS)
        self.total_trials = int(min(self._trial_count, space.count_configs()))
        self._sampler_factory = SamplerFactory(space, mode, self._trial_count, sampler, initial_configs)
        self.settings |= self._sampler_factory.settings
        self.is_adaptive = self.has_sampler = sampler is not None

    def start(self, storage: TrialStorage) -> None:
        super().start(storage)
        self._sampler = self._sampler_factory.create_sampler(storage.seed)
        self._remaining_trials = iter(range(self._trial_count))

    def propose(self) -> Proposal | None:
        for trial in self._remaining_trials:
            if (codes := self._sampler.ask(trial, self.storage.codes.get(trial))) is None:
                self._remaining_trials = iter(())
                break
            if trial not in self.storage.records:
                return Proposal(trial, trial, 0, codes)
            self._sampler.tell(trial, self.storage.records[trial].score)
        return None

    def observe(self, record: Record) -> None:
        super().observe(record)
        self._sampler.tell(record.trial, record.score)


class GridScheduler(_SearchScheduler):
    """Identifies stored trials by their configs, so that a grid can be widened."""

    method = "grid"

    def __init__(self, space: SearchSpace, mode: Mode) -> None:
        super().__init__(space, mode)
        space.iterate_grid()  # This raises if the space is not a grid.
        self.total_trials = (
            sum(1 for _ in self._iterate_points()) if space.is_list else int(space.count_configs())
        )

    def _iterate_points(self) -> Iterator[Codes]:
        """Yield each point once, although the grids of a list may overlap."""
        if not self.space.is_list:
            yield from self.space.iterate_grid()
            return
        seen_points = set()
        for codes in self.space.iterate_grid():
            values = self.space.decode_by_path(codes)
            point = frozenset((path, get_option_key(value)) for path, value in values.items())
            if point not in seen_points:
                seen_points.add(point)
                yield codes

    def get_stored_codes(self, storage: TrialStorage) -> Mapping[int, Codes]:
        if not storage.is_persistent:
            return storage.codes
        successes = (record for record in storage.records.values() if record.score is not None)
        stored_keys = {record.trial: _get_point_key(record.config) for record in successes}
        matches: dict[str, list[Codes]] = {key: [] for key in stored_keys.values()}
        for codes in self._iterate_points() if stored_keys else ():
            matches.get(_get_point_key(self.space.decode_to_json(codes)), []).append(codes)
        if missing := [key for key, points in matches.items() if not points]:
            raise DirectoryError(
                f"the directory holds a different experiment: its point {missing[0]} is not in this grid. "
                "A stored grid can only be widened."
            )
        # Options such as lambdas may share a description. The stored codes then identify the one that ran.
        return {
            trial: max(matches[key], key=lambda codes: len(codes.items() & storage.codes[trial].items()))
            for trial, key in stored_keys.items()
        }

    def start(self, storage: TrialStorage) -> None:
        super().start(storage)
        finished = {frozenset(storage.codes[trial].items()) for trial in storage.records}
        points = (
            codes
            for codes in self._iterate_points()
            if not finished or frozenset(codes.items()) not in finished
        )
        unused_trials = (trial for trial in count() if trial not in storage.records)
        self._proposals = (
            Proposal(trial, trial, 0, codes) for codes, trial in zip(points, unused_trials, strict=False)
        )

    def propose(self) -> Proposal | None:
        return next(self._proposals, None)


def _get_point_key(json_config: Config) -> str:
    return json.dumps(json_config, sort_keys=True)
