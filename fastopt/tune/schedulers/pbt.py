"""The decisions of Population Based Training: which state and config each member trains next."""

from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from fastopt._core.validation import check_bool, check_integer

from ..errors import DirectoryError
from ..record import Record, find_most_trained
from ..seeds import Stream, create_rng
from ..space.descriptions import describe
from ..space.search_space import Codes, SearchSpace
from ..storage.memory import TrialStorage
from ..validation import Mode, check_callable
from .base import Proposal, Scheduler
from .exploit import Exploit, Ranking, Tournament, Truncation, TTest
from .explore import Explore, Perturb
from .initial_configs import InitialConfigs, describe_initial_configs, encode_initial_configs
from .multifrequency import Inheritance, MultiFrequency
from .pb2 import PB2, GainModel

ExploitOption = (
    Exploit | MultiFrequency | Literal["truncation", "tournament", "ttest", "multifrequency"] | None
)
ExploreOption = Explore | PB2 | Literal["perturb", "pb2"] | None

_MAX_POPULATION = 100_000
# Streaks of failures that indicate a bug or an outage. A small population has shorter ones by chance.
_FAILURES_TO_STOP = 50
_FAILURES_TO_RAISE = 12
_EXPLOIT_CLASSES = {
    "truncation": Truncation,
    "tournament": Tournament,
    "ttest": TTest,
    "multifrequency": MultiFrequency,
}
_EXPLORE_CLASSES = {"perturb": Perturb, "pb2": PB2}


class PBTScheduler(Scheduler):
    """Decides a whole round at once in lockstep, and otherwise each member when its own trial has finished.

    A member's last good state is kept until it has a newer one, and so is the state that it started to copy.
    A resumed run can therefore retry the failures on which no later decision depends.
    """

    method = "pbt"

    def __init__(
        self,
        space: SearchSpace,
        mode: Mode,
        population: int,
        rounds: int,
        initial_configs: InitialConfigs,
        exploit: ExploitOption,
        explore: ExploreOption,
        copy_config: bool,
        asynchronous: bool,
    ) -> None:
        super().__init__(space, mode)
        self._population = check_integer("population", population, 1, _MAX_POPULATION)
        self._rounds = check_integer("rounds", rounds, 1)
        self._exploit = _resolve_strategy("exploit", exploit, _EXPLOIT_CLASSES, "record", "ranking", "rng")
        if isinstance(self._exploit, MultiFrequency):
            self._exploit = self._exploit.resolve_periods(self._population)
        self._explore = _resolve_strategy("explore", explore, _EXPLORE_CLASSES, "config", "space", "rng")
        self._copies_config = check_bool("copy_config", copy_config)
        self.is_adaptive = check_bool("asynchronous", asynchronous)
        self._is_lockstep = not self.is_adaptive and self._exploit is not None
        self._initial_codes = encode_initial_configs(space, initial_configs, "population", self._population)
        self._fixed_names = [
            name for name, distribution in space.distributions.items() if distribution.is_fixed
        ]
        self.total_trials = self._population * self._rounds
        self.functions = {"exploit": self._exploit, "explore": self._explore}
        self.settings |= {
            "population": self._population,
            "initial_configs": describe_initial_configs(space, self._initial_codes),
            "exploit": _describe_strategy(self._exploit, _EXPLOIT_CLASSES),
            "explore": _describe_strategy(self._explore, _EXPLORE_CLASSES),
            "copy_config": self._copies_config,
            "asynchronous": self.is_adaptive,
        }

    def get_trials_to_retry(self, storage: TrialStorage) -> list[int]:
        successes = (record for _, record in sorted(storage.records.items()) if record.score is not None)
        last_successes = {record.member: record for record in successes}
        last_good_round = max((record.round for record in last_successes.values()), default=-1)

        def should_retry(failure: Record) -> bool:
            last_success = last_successes.get(failure.member)
            if last_success is not None and last_success.round > failure.round:
                return False
            if self._is_lockstep:
                return failure.round >= last_good_round
            return last_success is None or storage.has_state(last_success.trial)

        return [
            trial
            for trial, record in storage.records.items()
            if record.score is None and should_retry(record)
        ]

    def start(self, storage: TrialStorage) -> None:
        super().start(storage)
        stored_rounds = 1 + max((record.round for record in storage.records.values()), default=-1)
        if stored_rounds > self._rounds:
            raise DirectoryError(
                f"rounds={self._rounds} is less than the {stored_rounds} rounds stored in the directory"
            )
        # What decisions are based on. In lockstep, it changes only when a round is complete.
        self._ranking = Ranking(storage.records, self.sign)
        self._latest_records: dict[int, Record] = {}  # By member.
        self._recovery_record: Record | None = None  # The parent of all members while the ranking is empty.
        self._failure_streak = 0
        self._recent_records: deque[Record] = deque(
            maxlen=self._explore.window if isinstance(self._explore, PB2) else 0
        )
        # Which states are retained, by member.
        self._last_good_trials: dict[int, int] = {}
        self._retained_parents: dict[int, list[tuple[int, int]]] = {}  # Round and parent of each later trial.
        # The stages of a trial: ready to be decided, queued, and finished but not yet ranked.
        self._ready_rounds = OrderedDict.fromkeys(range(self._population), 0)  # By member.
        self._queue: deque[Proposal] = deque()
        self._queued_child_counts: Counter[int | None] = Counter()  # By parent.
        self._unranked_proposals: dict[int, Proposal] = {}  # By trial, from its decision until its ranking.
        self._unranked_records: list[Record] = []
        for trial, record in sorted(storage.records.items()):
            is_next_round = self._ready_rounds.pop(record.member, None) == record.round
            if not is_next_round or trial != record.round * self._population + record.member:
                raise DirectoryError(f"the history is damaged: trial {trial} is out of order")
            codes = storage.codes[trial]
            self._unranked_proposals[trial] = Proposal(
                trial, record.member, record.round, codes, record.parent
            )
            self.observe(record)
        for member, trial in list(self._last_good_trials.items()):
            # Format 1 deleted a member's last good state when its next trial failed.
            if trial + self._population in storage.records and not storage.has_state(trial):
                self._release_state(self._last_good_trials.pop(member))
        if self._is_lockstep:
            self._decide_ready_members()

    def can_propose(self) -> bool:
        return bool(self._queue) or self._can_decide()

    def can_recover(self) -> bool:
        has_state = self._exploit is not None and self._recovery_record is not None
        return has_state and self._failure_streak < max(_FAILURES_TO_RAISE, self._population)

    def propose(self) -> Proposal | None:
        if not self._queue:
            self._decide_ready_members()
        if not self._queue:
            return None
        proposal = self._queue.popleft()
        self._queued_child_counts[proposal.parent] -= 1
        if self._queued_child_counts[proposal.parent]:
            return proposal
        del self._queued_child_counts[proposal.parent]
        is_recovery_state = (
            self._recovery_record is not None and proposal.parent == self._recovery_record.trial
        )
        return proposal._replace(
            is_last_use=self._exploit is None or (self._is_lockstep and not is_recovery_state)
        )

    def observe(self, record: Record) -> None:
        member, parents = record.member, self._retained_parents.setdefault(record.member, [])
        # Keep the parents of the failures that `get_trials_to_retry` could return in lockstep.
        recovery = self._recovery_record if record.score is None and self._is_lockstep else None
        while parents and (recovery is None or parents[0][0] < recovery.round):
            self._release_state(parents.pop(0)[1])
        if record.score is not None:
            self._retain_state(record.trial)
            if member in self._last_good_trials:
                self._release_state(self._last_good_trials[member])
            self._last_good_trials[member] = record.trial
        self._unranked_records.append(record)
        if not self._is_lockstep or len(self._unranked_records) == self._population:
            for unranked in sorted(self._unranked_records, key=lambda record: record.member):
                self._rank_record(unranked)
            self._unranked_records.clear()

    def get_best_score(self) -> float | None:
        leader = self._ranking[0] if self._ranking else self._recovery_record
        return None if leader is None else leader.score

    def _rank_record(self, record: Record) -> None:
        """Make `record` visible to decisions."""
        del self._unranked_proposals[record.trial]
        previous = self._latest_records.get(record.member)
        if previous is not None and previous.score is not None:
            self._ranking._remove_record(previous)
        self._latest_records[record.member] = record
        if record.score is not None:
            self._ranking._add_record(record)
            self._recovery_record = find_most_trained([self._recovery_record, record], self.sign)
        self._failure_streak = self._failure_streak + 1 if record.score is None else 0
        if record.parent is not None:
            self._recent_records.append(record)
        if record.round + 1 < self._rounds and (record.score is not None or self._exploit is not None):
            self._ready_rounds[record.member] = record.round + 1

    def _can_decide(self) -> bool:
        if not self._ready_rounds:
            return False
        if self._ranking or next(iter(self._ready_rounds.values())) == 0:
            return True
        max_failures = max(_FAILURES_TO_STOP, 3 * self._population)
        return self._recovery_record is not None and self._failure_streak < max_failures

    def _decide_ready_members(self) -> None:
        """Queue a trial for each ready member in lockstep, and otherwise for the first one."""
        while self._can_decide():
            member, round_index = next(iter(self._ready_rounds.items()))
            proposal = self._decide_trial(member, round_index)
            del self._ready_rounds[member]
            self._unranked_proposals[proposal.trial] = proposal
            self._queue.append(proposal)
            self._queued_child_counts[proposal.parent] += 1
            if proposal.parent is not None:
                self._retain_state(proposal.parent)
                self._retained_parents.setdefault(member, []).append((round_index, proposal.parent))
            if not self._is_lockstep:
                return

    def _decide_trial(self, member: int, round_index: int) -> Proposal:
        trial, space, stored_codes = round_index * self._population + member, self.space, self.storage.codes
        rng = create_rng(self.storage.seed, Stream.DECISION, trial)
        if round_index == 0:
            given = self._initial_codes[member] if member < len(self._initial_codes) else {}
            return Proposal(trial, member, 0, space.sample_codes(rng, space.sample_codes(rng) | given))
        previous = self._latest_records[member]
        if (inheritance := self._select_inheritance(previous, rng)) is None:
            return Proposal(trial, member, round_index, stored_codes[previous.trial], previous.trial)
        parent, config_source, explores = inheritance
        if not self._copies_config and previous.score is not None:  # A config that failed is always replaced.
            config_source = previous
        parent_codes = stored_codes[parent.trial]
        fixed_codes = {name: parent_codes[name] for name in self._fixed_names if name in parent_codes}
        codes = stored_codes[config_source.trial] | fixed_codes
        if explores and isinstance(self._explore, PB2):
            codes = self._explore_with_pb2(self._explore, trial, parent, fixed_codes, rng)
        elif explores and self._explore is not None:
            free = {
                name: leaf
                for name, leaf in space.distributions.items()
                if name in codes and not leaf.is_fixed
            }
            changes = self._explore(space.decode_by_name(codes), free, rng)
            codes |= space.encode(changes, "the config from explore", by_name=True)
        codes = space.sample_codes(rng, codes | fixed_codes)  # Exploration may have activated another branch.
        copied_from = None if parent.member == member else parent.member
        return Proposal(trial, member, round_index, codes, parent.trial, copied_from)

    def _select_inheritance(self, previous: Record, rng: np.random.Generator) -> Inheritance | None:
        """Return what the member copies after the trial `previous`, or None if it continues unchanged."""
        if previous.score is None:
            truncation = self._exploit if isinstance(self._exploit, Truncation) else Truncation()
            leader = truncation.pick_leader(self._ranking, rng) if self._ranking else self._recovery_record
            assert leader is not None
            return Inheritance(leader, leader, explores=True)
        if isinstance(self._exploit, MultiFrequency):
            return self._exploit.select_inheritance(previous, self._ranking, rng)
        parent = None if self._exploit is None else self._exploit(previous, self._ranking, rng)
        if parent is None or parent is previous:
            return None
        if (
            not isinstance(parent, Record)
            or parent is not self._latest_records.get(parent.member)
            or parent.error
        ):
            raise TypeError(f"exploit must return a record from the ranking or None, not {parent!r}")
        # After a resume, a nondeterministic user function may select a state that was deleted.
        if type(self._exploit) not in _EXPLOIT_CLASSES.values() and not self.storage.has_state(parent.trial):
            return None
        return Inheritance(parent, parent, explores=True)

    def _explore_with_pb2(
        self, pb2: PB2, trial: int, parent: Record, fixed_codes: Codes, rng: np.random.Generator
    ) -> Codes:
        model = self._ranking._get_cached(
            GainModel, lambda: GainModel(self.space, self.storage, self.sign, self._recent_records)
        )
        pending = [
            (self.storage.records[proposal.parent], proposal.codes)
            for other_trial, proposal in sorted(self._unranked_proposals.items())
            if proposal.parent is not None and (other_trial < trial or not self._is_lockstep)
        ]
        candidates = [self.space.sample_codes(rng, fixed_codes) for _ in range(pb2.candidates)]
        return model.select_candidate(candidates, parent, pending[-pb2.window :])


def _resolve_strategy(name: str, strategy: Any, classes: Mapping[str, type], *parameters: str) -> Any:
    """Instantiate a built-in strategy from its name or class, or check that a function takes `parameters`."""
    if isinstance(strategy, str):
        if strategy not in classes:
            raise ValueError(
                f"{name} must be {', '.join(map(repr, classes))}, a function or None, not {strategy!r}"
            )
        return classes[strategy]()
    if strategy in classes.values():
        return strategy()
    if strategy is not None and not isinstance(strategy, tuple(classes.values())):
        check_callable(name, strategy, *parameters)
    return strategy


def _describe_strategy(strategy: object, classes: Mapping[str, type]) -> object:
    for name, strategy_class in classes.items():
        if type(strategy) is strategy_class:
            return {"name": name} | {key: describe(value) for key, value in vars(strategy).items()}
    return describe(strategy)
