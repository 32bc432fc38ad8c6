"""The keyword arguments that every tuning method takes, and their validation."""

import os
from collections.abc import Callable, Iterable
from typing import Any, TypedDict

from fastopt._core.validation import check_bool, check_integer

from .record import Record
from .validation import check_callable, check_timeout

_MAX_THREADS = 4096


class RunOptions(TypedDict, total=False):
    """The keyword arguments that `grid_search`, `random_search`, `halving` and `pbt` all take.

    A trial is one call of `objective`, or one round of `train` by one member.

    Attributes:
        metric: The key to rank by, if scores are dicts. Each record keeps all values in `metrics`.
        workers: Run trials in this many local processes, or in one per core if -1.
        executor: Run trials on this `concurrent.futures.Executor` or Dask `Client`, which is left running.
        threads: The number of threads that BLAS, OpenMP and fastopt may use in each trial. The default is 1.
            None sets no limit, and rounding may then depend on where a trial runs.
        directory: Store the run here, and resume the run that is stored here. States are pickles, so use only
            a directory that you trust.
        allow_changed_code: Resume without comparing the source code of your functions, and without repeating
            a stored trial to compare its score.
        timeout: Start no more trials after this many seconds. Trials in progress finish.
        trial_timeout: Fail a trial after this many seconds, and replace its worker. Without `workers` or a
            Dask client, trials then run in one worker process.
        callbacks: Functions that are called with the record of each trial when it finishes. If one returns
            True, no more trials start.
        progress: Show a progress bar with the leader's score.
    """

    metric: str | None
    workers: int | None
    executor: Any
    threads: int | None
    directory: str | os.PathLike[str] | None
    allow_changed_code: bool
    timeout: float | None
    trial_timeout: float | None
    callbacks: Iterable[Callable[[Record], object]] | None
    progress: bool


class ValidatedOptions:
    """`RunOptions` with its defaults, checked before anything is started or stored. No timeout is `inf`."""

    def __init__(self, options: RunOptions) -> None:
        if unknown := options.keys() - RunOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self.metric = options.get("metric")
        if not isinstance(self.metric, str | None):
            raise TypeError(f"metric must be the key of the score in your dict, not {self.metric!r}")
        workers, self.executor = options.get("workers"), options.get("executor")
        if workers is not None and self.executor is not None:
            raise ValueError("pass workers or executor, not both")
        self.workers = workers if workers in (None, -1) else check_integer("workers", workers, 1)
        threads = options.get("threads", 1)
        self.threads = None if threads is None else check_integer("threads", threads, 1, _MAX_THREADS)
        self.directory = options.get("directory")
        self.allow_changed_code = check_bool("allow_changed_code", options.get("allow_changed_code", False))
        self.timeout = check_timeout("timeout", options.get("timeout"))
        self.trial_timeout = check_timeout("trial_timeout", options.get("trial_timeout"))
        callbacks = options.get("callbacks") or ()
        self.callbacks = [callbacks] if callable(callbacks) else list(callbacks)
        for callback in self.callbacks:
            check_callable("callback", callback, "record")
        self.progress = options.get("progress", False)
