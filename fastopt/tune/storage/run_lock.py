"""The files of a live run: its lock, and the list of trials that it has started."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from fastopt._runtime.extras import require_extra

from ..errors import DirectoryError
from ..record import Record
from ..space.configs import Config

if TYPE_CHECKING:
    from filelock import BaseFileLock

_RUNNING_FILENAME = "running.jsonl"
_MAX_STALE_LINES = 200


class RunLock:
    """Reserves a directory for one run, and lists the run's started trials for `load`."""

    def __init__(self, run_directory: Path) -> None:
        self._file_lock, self._path = _create_file_lock(run_directory), run_directory / _RUNNING_FILENAME
        self._running_lines: dict[int, bytes] = {}  # By trial.
        self._file: BinaryIO | None = None
        self._line_count = 0
        try:
            self._file_lock.acquire(timeout=0.3)  # `load` may hold the lock briefly.
        except TimeoutError:
            raise DirectoryError(
                f"{run_directory.parent} is in use by another run. On a file system without locks, a killed "
                f"run also causes this error: if no run is alive, delete {self._file_lock.lock_file}."
            ) from None

    @property
    def is_held(self) -> bool:
        return self._file_lock.is_locked

    def mark_started(self, record: Record, json_config: Config) -> None:
        """Append a line, or rewrite the file if most of its lines belong to finished trials."""
        values = [record.trial, record.member, record.round, record.parent, record.copied_from]
        content = f"{json.dumps([*values, json_config, record.started])}\n".encode()
        self._running_lines[record.trial] = content
        with suppress(OSError):  # The file is only for display.
            if self._file is None or self._line_count > 2 * len(self._running_lines) + _MAX_STALE_LINES:
                self._file = self._file or self._path.open("ab", buffering=0)
                self._file.truncate(0)
                content, self._line_count = b"".join(self._running_lines.values()), len(self._running_lines)
            self._file.write(content)
            self._line_count += 1

    def mark_finished(self, trial: int) -> None:
        self._running_lines.pop(trial, None)

    def release(self) -> None:
        try:
            if self._file is not None:
                self._file.close()
                self._file = None
                with suppress(OSError):
                    self._path.unlink()
        finally:
            self._file_lock.release()


def read_started_trials(run_directory: Path) -> list[Record] | None:
    """Return the trials that a live run has recently started, finished or not; None if no run is live."""
    path = run_directory / _RUNNING_FILENAME
    if not path.exists():
        return None
    # An `OSError` means that a run holds the lock, or that this user may not open it.
    with suppress(OSError), _create_file_lock(run_directory).acquire(blocking=False):
        return None
    records = []
    # The run may delete or rewrite the file at any time.
    with suppress(FileNotFoundError, ValueError, TypeError), open(path, "rb") as file:
        for trial, member, round_index, parent, copied_from, config, started in map(json.loads, file):
            records.append(Record(trial, member, round_index, config, parent, copied_from, started=started))
    return records


def _create_file_lock(run_directory: Path) -> BaseFileLock:
    with require_extra("tune"):
        import filelock

    return filelock.FileLock(run_directory / "lock", thread_local=False)
