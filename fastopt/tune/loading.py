"""Opens a stored run, live or finished, without the code that created it."""

import os
from pathlib import Path

from .errors import DirectoryError
from .record import Record
from .result import Result, create_result
from .schedulers.race import find_leaders
from .storage.history import read_history_file
from .storage.run_file import RUN_SUBDIRECTORY, is_run_started, read_run_file
from .storage.run_lock import read_started_trials
from .storage.snapshots import deserialize_state
from .storage.state_files import StateFile
from .validation import get_sign

_MAX_ATTEMPTS = 20  # A live run may delete the leader's state before it is opened.


def load(directory: str | os.PathLike[str], *, state: bool = True) -> Result:
    """Return what a run has stored so far, even while it is running.

    In each config, an option that JSON cannot represent appears as its description, and a tuple as a list.

    Args:
        directory: The run's `directory=`.
        state: Whether to unpickle the leader's state, which can run arbitrary code and needs the state's
            classes. With False, this function is safe on an untrusted directory.

    Returns:
        A result whose winner is the current leader, with `live` and the trials that are `running`.
    """
    run_directory = _find_run_directory(directory)
    if not is_run_started(run_directory):
        raise FileNotFoundError(f"the run in {directory} has not started")
    for attempts_left in reversed(range(_MAX_ATTEMPTS)):
        result, state_file = _read_result(run_directory)
        if state_file is None or not state:
            break
        try:
            result.best_state = deserialize_state(state_file)
            break
        except DirectoryError, FileNotFoundError:
            if not (result.live and attempts_left):
                raise
        except Exception as error:
            error.add_note("This came from unpickling the leader's state. state=False loads the rest.")
            raise
    return result


def read_history(directory: str | os.PathLike[str]) -> list[Record]:
    """Return `load(directory, state=False).history`, or an empty list if the run has not started.

    Nothing is unpickled, so this function is safe on an untrusted directory.
    """
    if not is_run_started(run_directory := _find_run_directory(directory)):
        return []
    records = read_history_file(run_directory, read_run_file(run_directory)).records
    return [records[trial] for trial in sorted(records)]


def _find_run_directory(directory: str | os.PathLike[str]) -> Path:
    if not (run_directory := Path(directory, RUN_SUBDIRECTORY).expanduser()).is_dir():
        raise FileNotFoundError(f"{directory} holds no tuning run")
    return run_directory


def _read_result(run_directory: Path) -> tuple[Result, StateFile | None]:
    """Return the result without a state, and the file of the leader's state."""
    started_trials, run = read_started_trials(run_directory), read_run_file(run_directory)
    history = read_history_file(run_directory, run)
    method, mode, seed = run.settings["method"], run.settings["mode"], run.settings["seed"]
    winner = next(iter(find_leaders(method, get_sign(mode), history.records, history.race_scores, 1)), None)
    result = create_result(history.records, winner, history.race_scores, mode, seed, run.metadata["space"])
    result.method, result.live = method, started_trials is not None
    result.threads, result.replayable = run.metadata.get("threads"), run.metadata["replayable"]

    def is_running(record: Record) -> bool:
        stored = history.records.get(record.trial)  # A stored failure may be running again.
        return stored is None or (stored.score is None and (stored.ended or 0) < (record.started or 0))

    result.running = list(filter(is_running, started_trials or ()))
    return result, None if winner is None else history.state_files.get(winner.trial)
