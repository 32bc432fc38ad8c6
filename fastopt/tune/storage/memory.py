"""The storage of a run without a directory, and the base class of `DirectoryStorage`."""

from collections.abc import Container, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from ..record import Record
from ..seeds import generate_seed
from ..space.search_space import Codes
from .snapshots import Snapshot
from .state_files import StateFile


class TrialStorage:
    """Every finished trial, and the states that are still needed. All dicts are keyed by trial number."""

    is_persistent = False

    def __init__(self, seed: int | None) -> None:
        self.seed = generate_seed() if seed is None else seed
        self.records: dict[int, Record] = {}
        self.codes: dict[int, Codes] = {}  # Includes failures that were removed from `records` for a retry.
        self.race_scores: dict[int, list[float]] = {}  # Valid until the next successful trial.
        self.snapshots: dict[int, Snapshot] = {}
        self._exit_stack = ExitStack()
        self._temporary_directory: Path | None = None

    def add_trial(self, record: Record, codes: Codes, snapshot: Snapshot | None) -> None:
        self.records[record.trial], self.codes[record.trial] = record, codes
        if record.score is not None:
            self.race_scores.clear()
        if snapshot is not None:
            self.snapshots[record.trial] = snapshot

    def add_race_scores(self, trial: int, scores: Sequence[float]) -> None:
        self.race_scores[trial] = list(scores)

    def has_state(self, trial: int) -> bool:
        return trial in self.snapshots

    def get_snapshot(self, trial: int) -> Snapshot:
        """Return the state in the form from which a trial starts fastest."""
        return self.snapshots[trial]

    def release_state(self, trial: int) -> None:
        """Record that the run no longer needs this trial's state."""
        if isinstance(snapshot := self.snapshots.pop(trial, None), StateFile):
            snapshot.path.unlink(missing_ok=True)

    def mark_state_lost(self, trial: int) -> None:
        """Record that the cluster no longer has this trial's state."""
        self.release_state(trial)

    def keep_states(self, trials: Container[int]) -> None:
        """Release the states of an earlier call that are not in `trials`, and verify the others."""
        for trial in [trial for trial in self.snapshots if trial not in trials]:
            self.release_state(trial)

    def get_state_directory(self) -> Path:
        """Return the directory to which local workers write states, which is faster than a pipe."""
        if self._temporary_directory is None:
            self._temporary_directory = Path(
                self._exit_stack.enter_context(TemporaryDirectory(prefix="fastopt-"))
            )
        return self._temporary_directory

    def roll_back(self) -> bool:
        """Discard the trials after the last commit of an earlier call, and return whether there were any."""
        return False

    def mark_started(self, record: Record, codes: Codes) -> None:
        """Show a running trial to other processes that call `load`."""

    def delete_released_states(self) -> None:
        """Free the disk space of released states, as far as that is safe."""

    def commit(self) -> None:
        """Make every added trial durable."""

    def close(self) -> None:
        self._exit_stack.close()
