"""Stores a run in a directory, so that it survives a kill, a full disk or a power failure.

A state is written before the history line that names it, and deleted after the lines that supersede it. That
order suffices for a kill. For a power failure, a commit syncs the files, and its states are kept until the
next commit. Commits are rate-limited, because short rounds would otherwise wait for the disk.
"""

import json
import logging
import os
import time
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fastopt._serialization.files import TEMPORARY_FILE_PATTERN, sync_directory

from ..errors import DirectoryError
from ..record import Record
from ..space.descriptions import describe
from ..space.search_space import Codes, SearchSpace
from .history import History, encode_race_line, encode_trial_line, read_history_file
from .memory import TrialStorage
from .run_file import (
    HISTORY_FILENAME,
    RUN_SUBDIRECTORY,
    STATES_SUBDIRECTORY,
    RunFile,
    is_run_started,
    read_run_file,
    write_run_file,
)
from .run_lock import RunLock
from .snapshots import RemoteState, Snapshot
from .state_files import StateFile, get_state_path, write_temporary_state

_COMMIT_INTERVAL_SECONDS = 5.0


class DirectoryStorage(TrialStorage):
    """Writes nothing until a trial starts, so a directory that is rejected on resuming stays unchanged.

    The configs of loaded records hold descriptions until `Experiment` replaces them with objects.
    """

    is_persistent = True

    def __init__(
        self, directory: Path, space: SearchSpace, run: RunFile, seed: int | None, allow_changed_code: bool
    ) -> None:
        super().__init__(seed)
        self._directory, self._space = directory.expanduser().resolve() / RUN_SUBDIRECTORY, space
        self._history_path = self._directory / HISTORY_FILENAME
        self._state_directory = self._directory / STATES_SUBDIRECTORY
        self._run = run._replace(settings=run.settings | {"seed": self.seed})
        self._remote_states: dict[int, RemoteState] = {}
        self._released_paths: dict[int, Path] = {}
        self._protected_states: set[int] = set()  # The states that the last commit may need.
        self._synced_states: set[int] = set()
        self._history_bytes = 0
        self._next_commit_time = time.monotonic() + _COMMIT_INTERVAL_SECONDS
        self._is_writing = self._has_changed_source = False
        self._unsynced_directories = [
            path for path in [self._directory, *self._directory.parents] if not path.exists()
        ]
        self._directory.mkdir(parents=True, exist_ok=True)
        self._lock = RunLock(self._directory)
        try:
            if is_run_started(self._directory):
                self._load_run(use_stored_seed=seed is None, allow_changed_code=allow_changed_code)
        except BaseException:
            self._lock.release()
            raise

    def _load_run(
        self, use_stored_seed: bool = False, allow_changed_code: bool = True, committed_only: bool = False
    ) -> None:
        stored = read_run_file(self._directory)
        history = read_history_file(self._directory, stored, committed_only)
        if any(record.score is not None for record in history.records.values()):
            if use_stored_seed:
                self.seed = self._run.settings["seed"] = stored.settings.get("seed", self.seed)
            self._check_same_experiment(stored, allow_changed_code)
            self._run, self._next_commit_time = (
                self._run._replace(committed_bytes=stored.committed_bytes),
                0.0,
            )
        else:  # A run without a successful trial may be overwritten by any experiment.
            self._run, history = self._run._replace(committed_bytes=0), History()
        self.records, self.codes, self.race_scores = history.records, history.codes, history.race_scores
        self.snapshots, self._history_bytes = dict(history.state_files), history.valid_bytes

    def _check_same_experiment(self, stored: RunFile, allow_changed_code: bool) -> None:
        ignored = {"space": None} if self._run.settings["method"] == "grid" else {}  # A grid may be widened.
        if change := next(_find_differences(stored.settings | ignored, self._run.settings | ignored), None):
            raise DirectoryError(
                f"{self._directory.parent} holds a different experiment: {change}. "
                "Repeat the original arguments to resume it, or use another directory."
            )
        checksums = self._run.source_checksums
        changed = [
            name for name, crc32 in stored.source_checksums.items() if checksums.get(name, crc32) != crc32
        ]
        if changed and not allow_changed_code:
            raise DirectoryError(
                f"{self._directory.parent} holds scores from other code: {changed[0]} has changed. Use "
                "another directory, or pass allow_changed_code=True to keep the stored scores."
            )
        self._has_changed_source = bool(changed)

    def add_trial(self, record: Record, codes: Codes, snapshot: Snapshot | None) -> None:
        self._start_writing()
        state_file = None if snapshot is None else self._store_state(record.trial, snapshot)
        self._append_line(encode_trial_line(record, self._space.decode_to_json(codes), codes, state_file))
        super().add_trial(record, codes, state_file)
        self._lock.mark_finished(record.trial)
        if isinstance(snapshot, RemoteState):
            self._remote_states[record.trial] = snapshot

    def add_race_scores(self, trial: int, scores: Sequence[float]) -> None:
        self._start_writing()
        self._append_line(encode_race_line(trial, scores))
        super().add_race_scores(trial, scores)

    def mark_started(self, record: Record, codes: Codes) -> None:
        self._start_writing()
        self._lock.mark_started(record, self._space.decode_to_json(codes))

    def has_state(self, trial: int) -> bool:
        return isinstance(state_file := self.snapshots.get(trial), StateFile) and state_file.path.is_file()

    def get_snapshot(self, trial: int) -> Snapshot:
        return self._remote_states.get(trial) or self.snapshots[trial]

    def get_state_directory(self) -> Path:
        self._start_writing()  # Later, it would delete the workers' temporary files as leftovers.
        return self._state_directory

    def release_state(self, trial: int) -> None:
        self.mark_state_lost(trial)
        state_file = self.snapshots.pop(trial, None)
        if isinstance(state_file, StateFile) and self._is_writing:  # Otherwise `_start_writing` finds it.
            self._released_paths[trial] = state_file.path

    def mark_state_lost(self, trial: int) -> None:
        self._remote_states.pop(trial, None)

    def keep_states(self, trials: Container[int]) -> None:
        super().keep_states(trials)
        for state_file in self.snapshots.values():
            assert isinstance(state_file, StateFile)
            state_file.open_verified().close()

    def roll_back(self) -> bool:
        if self._history_bytes <= self._run.committed_bytes:
            return False
        message = "The last trials in %s were not stored completely, and will run again."
        logging.getLogger("fastopt.tune").warning(message, self._directory.parent)
        self._load_run(committed_only=True)
        return True

    def delete_released_states(self) -> None:
        if self._is_writing:
            if time.monotonic() >= self._next_commit_time:
                self.commit()
            self._delete_unprotected_states()

    def commit(self) -> None:
        if self._history_bytes == self._run.committed_bytes and not (
            self._has_changed_source or self._released_paths
        ):
            return
        self._start_writing()
        # Sync the files and then their directory entries, before `run.json` refers to them.
        unsynced_states = self.snapshots.keys() - self._synced_states
        for path in [
            *(get_state_path(self._directory, trial) for trial in unsynced_states),
            self._history_path,
        ]:
            with suppress(FileNotFoundError), open(path, "r+b") as file:
                os.fsync(file.fileno())
        parents = (path.parent for path in self._unsynced_directories)
        for directory in [self._state_directory, self._directory, *parents]:
            sync_directory(directory)
        self._unsynced_directories.clear()
        self._write_run_file(self._history_bytes)
        for trial in self._protected_states - self.snapshots.keys():
            self._released_paths[trial] = get_state_path(self._directory, trial)
        self._protected_states = self._synced_states = set(self.snapshots)
        self._next_commit_time = time.monotonic() + _COMMIT_INTERVAL_SECONDS
        self._delete_unprotected_states()

    def close(self) -> None:
        try:
            if self._is_writing:
                with suppress(OSError):  # The directory is consistent, and the run raises its own error.
                    self.commit()
        finally:
            self._is_writing = False
            self._exit_stack.close()
            self._lock.release()

    def _store_state(self, trial: int, snapshot: Snapshot) -> StateFile:
        if isinstance(snapshot, RemoteState):
            snapshot = snapshot.file or snapshot.fetch()
        if isinstance(snapshot, bytes):
            snapshot = write_temporary_state(self._state_directory, [snapshot])
        assert isinstance(snapshot, StateFile)
        return snapshot._replace(path=snapshot.path.replace(get_state_path(self._directory, trial)))

    def _delete_unprotected_states(self) -> None:
        while self._released_paths:
            trial, path = self._released_paths.popitem()
            if trial not in self._protected_states:
                path.unlink(missing_ok=True)

    def _start_writing(self) -> None:
        """Make the first changes to the directory, after all of its content has been checked."""
        if self._is_writing:
            return
        if not self._lock.is_held:
            raise RuntimeError("the controller is closed")
        # Truncate a discarded history first, or a kill would leave its lines under this run's settings.
        if not self._history_bytes and self._history_path.exists():
            write_run_file(self._directory, read_run_file(self._directory)._replace(committed_bytes=0))
            os.truncate(self._history_path, 0)
        self._write_run_file(self._run.committed_bytes)
        self._state_directory.mkdir(exist_ok=True)
        self._history_file = self._exit_stack.enter_context(self._history_path.open("ab", buffering=0))
        for path in self._directory.rglob(TEMPORARY_FILE_PATTERN):
            path.unlink(missing_ok=True)
        stems = (path.stem for path in self._state_directory.glob("*.pkl"))
        self._protected_states = {int(stem) for stem in stems if stem.isdecimal()}
        self._is_writing = True

    def _write_run_file(self, committed_bytes: int) -> None:
        run = self._run._replace(committed_bytes=committed_bytes)
        write_run_file(self._directory, run)
        self._run, self._has_changed_source = run, False

    def _append_line(self, line: bytes) -> None:
        file = self._history_file
        if file.seek(0, os.SEEK_END) != self._history_bytes:  # A kill or a full disk left a partial line.
            file.truncate(self._history_bytes)
        written_bytes = 0
        while written_bytes < len(line):
            written_bytes += file.write(line[written_bytes:])
        self._history_bytes += written_bytes


def _find_differences(stored: object, current: object, name: str = "") -> Iterator[str]:
    """Yield a description of each difference between two JSON values."""
    if isinstance(stored, dict) and isinstance(current, dict):
        for key in stored | current:
            item_name = f"{name}[{key!r}]" if name else key
            if key in stored and key in current:
                yield from _find_differences(stored[key], current[key], item_name)
            else:
                yield f"{item_name} was {'removed' if key in stored else 'added'}"
    elif json.dumps(stored) != json.dumps(current):  # As text, 1, 1.0 and True differ.
        yield f"{name} was {describe(stored)!r} and is now {describe(current)!r}"
