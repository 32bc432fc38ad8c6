"""The interface between `Experiment` and the scheduler of a tuning method."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from ..record import Record
from ..space.search_space import Codes, SearchSpace
from ..storage.memory import TrialStorage
from ..validation import Mode, get_sign


class Proposal(NamedTuple):
    """A trial to run. The fields have the same meaning as in `Record`."""

    trial: int
    member: int
    round: int
    codes: Codes
    parent: int | None = None
    copied_from: int | None = None
    is_last_use: bool = False  # Whether no later proposal will read the parent's state.


class Scheduler(ABC):
    method: Literal["grid", "random", "halving", "pbt"]
    total_trials: int
    """The number of trials in the whole run, or an estimate."""
    trial_limit: int | None = None
    """Stored trials from this number on are ignored, because this call asks for fewer."""
    is_adaptive = False
    """Whether each proposal must wait until the previous outcome has been observed."""
    has_sampler = False
    """Whether proposals improve with each outcome, so that they should not be queued in advance."""

    def __init__(self, space: SearchSpace, mode: Mode) -> None:
        self.space, self.mode, self.sign = space, mode, get_sign(mode)
        # What a resuming call must match.
        self.settings: dict[str, Any] = {"method": self.method, "mode": mode, "space": space.description}
        self.functions: dict[str, object] = {}  # The user's functions on which decisions depend.

    def get_stored_codes(self, storage: TrialStorage) -> Mapping[int, Codes]:
        """Return the codes of each stored trial in this call's space."""
        return storage.codes

    def get_trials_to_retry(self, storage: TrialStorage) -> list[int]:
        """Return the stored failures that a resumed run repeats."""
        return [trial for trial, record in storage.records.items() if record.score is None]

    def start(self, storage: TrialStorage) -> None:
        """Reset the scheduler to the trials in `storage`."""
        self.storage = storage
        self.state_reference_counts: Counter[int] = Counter()  # By trial. The storage keeps these states.
        self.released_states: list[int] = []  # The trials whose count has dropped to zero.

    @abstractmethod
    def propose(self) -> Proposal | None:
        """Return a trial that can start now."""

    @abstractmethod
    def observe(self, record: Record) -> None:
        """Process a proposed trial that has been added to the storage."""

    @abstractmethod
    def get_best_score(self) -> float | None: ...

    def can_recover(self) -> bool:
        """Return whether the run still has a winner when every member's latest trial has failed."""
        return False

    def _retain_state(self, trial: int) -> None:
        self.state_reference_counts[trial] += 1

    def _release_state(self, trial: int) -> None:
        self.state_reference_counts[trial] -= 1
        if not self.state_reference_counts[trial]:
            del self.state_reference_counts[trial]
            self.released_states.append(trial)
