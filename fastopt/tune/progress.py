"""The output of a run in progress: an optional progress bar, and a log of the first distinct failures."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from fastopt._runtime.progress import create_progress_bar

from .record import Record
from .schedulers.base import Scheduler

logger = logging.getLogger("fastopt.tune")

_MAX_LOGGED_ERRORS = 10


@contextmanager
def track_progress(scheduler: Scheduler, show_bar: bool) -> Iterator[Callable[[Record], None]]:
    """Yield a function to call with the record of each finished trial."""
    logged_errors: set[str] = set()

    def report_trial(record: Record) -> None:
        if record.error and record.error not in logged_errors and len(logged_errors) < _MAX_LOGGED_ERRORS:
            logged_errors.add(record.error)
            logger.warning("Trial %d failed (result.failures lists all):\n%s", record.trial, record.error)
        if bar is not None:
            if (best_score := scheduler.get_best_score()) is not None:
                bar.set_postfix(best=f"{best_score:.6g}", refresh=False)
            bar.update()

    total, initial = scheduler.total_trials, len(scheduler.storage.records)
    with create_progress_bar(total, unit="trial", initial=initial) if show_bar else nullcontext() as bar:
        yield report_trial
