"""Population Based Training behind an ask/tell interface, for an external job system."""

import math
import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from .errors import NonFiniteScoreError
from .experiment import Experiment, RunningTrial, open_storage
from .options import ValidatedOptions
from .result import Result
from .runners.outcome import Outcome, create_failure
from .schedulers.base import Proposal
from .schedulers.pbt import ExploitOption, ExploreOption, PBTScheduler
from .scores import parse_score
from .seeds import Stream, create_rng
from .space.configs import Config, copy_config
from .space.search_space import SearchSpace
from .storage.snapshots import Snapshot, deserialize_state, make_portable, serialize_state
from .validation import Mode, check_timeout

_MIN_LEASE_SECONDS = 60.0
_LEASE_FACTOR = 10  # The default lease is this multiple of the slowest trial's duration.


@dataclass(eq=False)
class Trial:
    """One round of training for one member. It can be pickled and sent to another machine.

    Attributes:
        number: The trial number, which is `trial` in its record.
        member: The member to train.
        round: Counts from 0. In round 0, the caller creates the state.
        config: The hyperparameters to train with.
        copied_from: The member whose state this trial starts from, if that is another member.
    """

    number: int
    member: int
    round: int
    config: Config
    copied_from: int | None
    _seed: int = field(repr=False)
    _snapshot: Snapshot | None = field(repr=False)

    @cached_property
    def state(self) -> Any:
        """This trial's own copy of the state to start from, or None in round 0."""
        return None if self._snapshot is None else deserialize_state(self._snapshot)

    @cached_property
    def rng(self) -> np.random.Generator:
        """The generator to pass to `init` and then to `train`, so that `replay` can repeat the trial."""
        return create_rng(self._seed, Stream.TRAINING, self.number)


class Controller:
    """Population Based Training for your own job system: `ask` for a trial, run it, and `tell` the outcome.

    Any number of trials may run at once, and they may finish in any order. Call the controller from one
    thread at a time. With `directory=`, use it in a `with` block; a new controller on the same directory
    returns the unreported trials again.

    Args:
        lease: `ask` returns a trial again if it has not been reported or renewed for this many seconds. The
            first report then counts, and later ones are ignored. The default is ten times the slowest trial
            so far, and at least one minute. A lease of `math.inf` never expires.

    The other arguments are those of [`pbt`][fastopt.tune.pbt].
    """

    def __init__(
        self,
        space: Mapping[str, Any],
        *,
        population: int = 20,
        rounds: int,
        mode: Mode,
        seed: int | None = 0,
        initial_configs: Iterable[Mapping[str, Any]] | None = None,
        exploit: ExploitOption = "truncation",
        explore: ExploreOption = "perturb",
        copy_config: bool = True,
        asynchronous: bool = False,
        lease: float | None = None,
        metric: str | None = None,
        directory: str | os.PathLike[str] | None = None,
        allow_changed_code: bool = False,
    ) -> None:
        self._scheduler = PBTScheduler(
            SearchSpace(space),
            mode,
            population,
            rounds,
            initial_configs,
            exploit,
            explore,
            copy_config,
            asynchronous,
        )
        self._metric, self._lease = metric, None if lease is None else check_timeout("lease", lease)
        options = ValidatedOptions(
            {
                "metric": metric,
                "directory": directory,
                "allow_changed_code": allow_changed_code,
                "threads": None,
            }
        )
        self._storage = open_storage(self._scheduler, seed, {}, options)
        self._experiment = Experiment(self._scheduler, self._storage)
        self._lease_starts: dict[int, float] = {}  # By trial, oldest first.
        self._reissued_trials: set[int] = set()
        self._max_seconds = max((record.seconds for record in self._storage.records.values()), default=None)

    @property
    def done(self) -> bool:
        """Whether no trial is running and none is left to start."""
        return not self._experiment.running and not self._scheduler.can_propose()

    @property
    def best_score(self) -> float | None:
        """The current leader's score, or None if there is no leader yet."""
        return self._scheduler.get_best_score()

    def ask(self) -> Trial | None:
        """Return the next trial, or None if the run is done or is waiting for running trials."""
        proposal = self._reissue_expired_trial() or self._experiment.ask()
        if proposal is None:
            return None
        self.renew(proposal.trial)
        space, storage = self._scheduler.space, self._storage
        config = copy_config(space.decode(proposal.codes), space.schema)
        snapshot = None if proposal.parent is None else make_portable(storage.get_snapshot(proposal.parent))
        return Trial(
            proposal.trial,
            proposal.member,
            proposal.round,
            config,
            proposal.copied_from,
            storage.seed,
            snapshot,
        )

    def renew(self, trial: Trial | int) -> None:
        """Restart a trial's lease, to signal that the trial is still running."""
        if (number := self._get_running_number(trial)) is not None:
            self._lease_starts.pop(number, None)
            self._lease_starts[number] = time.monotonic()

    def tell(self, trial: Trial | int, state: Any, score: Any) -> None:
        """Report a finished trial.

        Args:
            trial: What `ask` returned, or its number.
            state: Anything picklable, which is copied immediately. It may be the path of your own checkpoint.
            score: A number, or a dict that has `metric`. A score that is not finite fails the trial.
        """
        try:
            parsed_score, metrics = parse_score(score, self._metric)
        except NonFiniteScoreError as error:
            self.fail(trial, error)
        else:
            self._report_outcome(trial, Outcome(parsed_score, serialize_state(state), metrics))

    def fail(self, trial: Trial | int, error: BaseException | str) -> None:
        """Report a trial that raised or was lost. Its member continues from a copy of one of the best."""
        self._report_outcome(
            trial, create_failure(error if isinstance(error, BaseException) else RuntimeError(error))
        )

    def result(self) -> Result:
        """Return the current leader, with the history so far.

        Raises:
            Exception: The first error, if the run has ended because every member failed.
        """
        if self.done:
            self._experiment.raise_if_all_failed()
        if self.best_score is None:
            raise RuntimeError("there is no result before a round has finished")
        return self._experiment.get_result()

    def close(self) -> None:
        """Release the directory's lock. Every reported trial is already stored."""
        self._storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reissue_expired_trial(self) -> Proposal | None:
        lease = self._lease or (
            math.inf
            if self._max_seconds is None
            else max(_MIN_LEASE_SECONDS, _LEASE_FACTOR * self._max_seconds)
        )
        number = next(iter(self._lease_starts), None)
        if number is None or time.monotonic() - self._lease_starts[number] < lease:
            return None
        self._reissued_trials.add(number)
        proposal = self._experiment.running[number].proposal
        self._experiment.running[number] = RunningTrial(proposal, time.time())
        return proposal

    def _get_running_number(self, trial: Trial | int) -> int | None:
        """Return the trial's number, or None if it was reissued and has been reported since."""
        number = trial.number if isinstance(trial, Trial) else trial
        if number in self._experiment.running:
            return number
        if number not in self._reissued_trials:
            raise ValueError(
                f"trial {number!r} is not running: ask has not returned it, or it was already reported"
            )
        return None

    def _report_outcome(self, trial: Trial | int, outcome: Outcome) -> None:
        if (number := self._get_running_number(trial)) is None:
            return
        self._experiment.tell(number, outcome)
        del self._lease_starts[number]
        self._max_seconds = max(self._max_seconds or 0.0, outcome.seconds)
        if self.done:
            self._storage.commit()
