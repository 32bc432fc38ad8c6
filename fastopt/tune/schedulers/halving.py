"""Asynchronous successive halving (Li et al. 2020), with decisions that do not depend on timing.

Each config is one member. A rung admits members in the order in which they were sent to it, and waits for
one that is late, so its promotions are those of a single worker. Idle workers start new members meanwhile.
"""

from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import pairwise

from fastopt._core.validation import check_integer

from ..errors import DirectoryError
from ..record import Record, find_most_trained, get_sort_key
from ..space.search_space import MAX_CONFIGS, Codes, SearchSpace
from ..storage.memory import TrialStorage
from ..validation import Mode
from .base import Proposal, Scheduler
from .initial_configs import InitialConfigs
from .samplers import SamplerFactory


@dataclass
class _Rung:
    max_kept_states: int  # This many of the best members may yet be promoted, so their states are kept.
    expected_members: deque[int] = field(default_factory=deque)
    early_records: dict[int, Record] = field(default_factory=dict)  # By member, until it is admitted.
    admitted_count: int = 0
    sorted_keys: list[tuple[float, int]] = field(default_factory=list)  # Of the admitted successes.
    unpromoted_heap: list[tuple[float, int]] = field(default_factory=list)
    promoted_trials: set[int] = field(default_factory=set)


class HalvingScheduler(Scheduler):
    method = "halving"
    is_adaptive = True

    def __init__(
        self,
        space: SearchSpace,
        mode: Mode,
        trials: int,
        rounds: int,
        reduction: int,
        min_rounds: int,
        sampler: object,
        initial_configs: InitialConfigs,
    ) -> None:
        super().__init__(space, mode)
        self._member_count = check_integer("trials", trials, 1, MAX_CONFIGS)
        self._rounds = check_integer("rounds", rounds, 1)
        self._reduction = check_integer("reduction", reduction, 2)
        self._rung_rounds = [check_integer("min_rounds", min_rounds, 1, self._rounds)]
        while self._rung_rounds[-1] < self._rounds:
            self._rung_rounds.append(min(self._rung_rounds[-1] * self._reduction, self._rounds))
        self._sampler_factory = SamplerFactory(space, mode, self._member_count, sampler, initial_configs)
        self.has_sampler = sampler is not None
        self.settings |= {
            "rounds": self._rounds,
            "reduction": self._reduction,
            "min_rounds": self._rung_rounds[0],
            **self._sampler_factory.settings,
        }
        config_count = int(min(self._member_count, space.count_configs()))
        self.total_trials = sum(
            max(1, config_count // self._reduction**level) * (stop - start)
            for level, (start, stop) in enumerate(pairwise([0, *self._rung_rounds]))
        )

    def start(self, storage: TrialStorage) -> None:
        super().start(storage)
        stored_count = 1 + max((record.member for record in storage.records.values()), default=0)
        if stored_count > self._member_count:
            raise DirectoryError(
                f"trials={self._member_count} is less than the {stored_count} configs stored in the directory"
            )
        self._sampler = self._sampler_factory.create_sampler(storage.seed)
        # Early promotions send more than the nominal share of members to the higher rungs.
        self._rungs = [
            _Rung(1 + (2 if level else 1) * self._member_count // self._reduction ** (level + 1))
            for level in range(len(self._rung_rounds))
        ]
        self._new_members = iter(range(self._member_count))
        self._member_codes: dict[int, Codes] = {}
        self._ready_heap: list[tuple[int, int]] = []  # Pairs (-round, member).
        self._running_count = 0
        self._leader: Record | None = None
        latest = {record.member: record for _, record in sorted(storage.records.items())}
        self._kept_trials = {  # By member, the trial whose state is kept.
            member: record.trial
            for member, record in latest.items()
            if record.round + 1 == self._rounds or storage.has_state(record.trial)
        }
        self.state_reference_counts.update(self._kept_trials.values())

    def propose(self) -> Proposal | None:
        while self._ready_heap or self._start_member() or self._force_promotion():
            negated_round, member = heappop(self._ready_heap)
            round_index = -negated_round
            trial = member * self._rounds + round_index
            self._running_count += 1
            if trial not in self.storage.records:
                parent = trial - 1 if round_index else None
                return Proposal(trial, member, round_index, self._member_codes[member], parent)
            self.observe(self.storage.records[trial])  # A resumed run replays its stored trials.
        return None

    def observe(self, record: Record) -> None:
        member, level = record.member, bisect_left(self._rung_rounds, record.round + 1)
        self._running_count -= 1
        if record.score is not None:
            if record.trial > self._kept_trials.get(member, -1) and self.storage.has_state(record.trial):
                self._release_member_state(member)
                self._kept_trials[member] = record.trial
                self._retain_state(record.trial)
            self._leader = find_most_trained([self._leader, record], self.sign)
            if record.round + 1 < self._rung_rounds[level]:
                heappush(self._ready_heap, (-record.round - 1, member))
                return
        rung = self._rungs[level]
        if rung is self._rungs[-1]:
            self._sampler.tell(member, record.score)
            return
        rung.early_records[member] = record
        while rung.expected_members and rung.expected_members[0] in rung.early_records:
            self._admit_record(level, rung.early_records.pop(rung.expected_members.popleft()))

    def get_best_score(self) -> float | None:
        return None if self._leader is None else self._leader.score

    def _start_member(self) -> bool:
        """Schedule the first round of a new config, and return whether there was one."""
        if (member := next(self._new_members, None)) is None:
            return False
        if (codes := self._sampler.ask(member, self.storage.codes.get(member * self._rounds))) is None:
            self._new_members = iter(())
            return False
        self._member_codes[member] = codes
        self._send_to_rung(member, 0)
        return True

    def _admit_record(self, level: int, record: Record) -> None:
        rung = self._rungs[level]
        rung.admitted_count += 1
        if record.score is not None:
            insort(rung.sorted_keys, key := get_sort_key(record, self.sign))
            heappush(rung.unpromoted_heap, key)
            if len(rung.sorted_keys) > rung.max_kept_states:
                # If the evicted member is promoted after all, its state is recomputed.
                _, evicted = max(key, rung.sorted_keys[rung.max_kept_states])
                member = evicted // self._rounds
                if evicted not in rung.promoted_trials and self._kept_trials.get(member) == evicted:
                    self._release_member_state(member)
        quota = rung.admitted_count // self._reduction
        while rung.unpromoted_heap and bisect_left(rung.sorted_keys, rung.unpromoted_heap[0]) < quota:
            self._promote_best(level)
        if record.trial not in rung.promoted_trials:  # The sampler gets the score at a config's first pause.
            self._sampler.tell(record.member, record.score)

    def _promote_best(self, level: int) -> None:
        _, trial = heappop(self._rungs[level].unpromoted_heap)
        self._rungs[level].promoted_trials.add(trial)
        self._send_to_rung(trial // self._rounds, level + 1)

    def _force_promotion(self) -> bool:
        """Promote a member if the run would otherwise end before any member has trained for all rounds."""
        levels = [level for level, rung in enumerate(self._rungs) if rung.unpromoted_heap]
        has_finisher = self._leader is not None and self._leader.round + 1 == self._rounds
        if self._running_count or has_finisher or not levels:
            return False
        self._promote_best(levels[-1])
        return True

    def _send_to_rung(self, member: int, level: int) -> None:
        self._rungs[level].expected_members.append(member)
        heappush(self._ready_heap, (-self._rung_rounds[level - 1] if level else 0, member))

    def _release_member_state(self, member: int) -> None:
        if member in self._kept_trials:
            self._release_state(self._kept_trials.pop(member))
