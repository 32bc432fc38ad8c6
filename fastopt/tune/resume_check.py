"""Detects changed data, constants and code on resuming, by repeating one stored trial."""

import math

from .errors import DirectoryError
from .experiment import Experiment
from .progress import logger
from .record import Record, iterate_ancestors
from .runners.base import Runner
from .runners.outcome import Outcome
from .runners.trial_functions import Task

_RELATIVE_TOLERANCE = 1e-6  # Another CPU or BLAS library rounds differently.


def check_stored_score(experiment: Experiment, runner: Runner) -> None:
    """Repeat the first trial of the leader's lineage, which needs no stored state, and compare its score.

    Nothing is written to the run's directory.

    Raises:
        DirectoryError: Two repetitions agree with each other, but not with the stored score.
    """
    if not (leaders := experiment.get_leaders()):
        return
    *_, record = iterate_ancestors(experiment.storage.records, leaders[0])
    first = _repeat_trial(experiment, runner, record)
    if _are_scores_close(first.score, record.score):
        return
    second = _repeat_trial(experiment, runner, record)
    if not _are_scores_close(first.score, second.score):
        logger.warning(
            "The score is random: trial %d gave %s, and now %s and %s. The run resumes without a check "
            "for changed data or constants.",
            record.trial,
            record.score,
            first.score,
            second.score,
        )
        return
    change = f"fails with {second.error!r}" if second.score is None else f"gives {second.score!r}"
    raise DirectoryError(
        f"the directory holds scores from other code or data: trial {record.trial} gave {record.score!r} "
        f"and now {change}. Use another directory, or pass allow_changed_code=True to keep the stored scores."
    ) from second.error


def _repeat_trial(experiment: Experiment, runner: Runner, record: Record) -> Outcome:
    runner.submit(record.trial, Task(experiment.recreate_proposal(record), score_only=True))
    while (outcome := runner.wait_for_outcome()[1]) is None:
        pass
    return outcome


def _are_scores_close(first: float | None, second: float | None) -> bool:
    """Compare two scores, where None stands for a failure."""
    if first is None or second is None:
        return first is second
    return math.isclose(first, second, rel_tol=_RELATIVE_TOLERANCE)
