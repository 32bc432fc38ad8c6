"""Runs trials one at a time in the calling thread."""

import sys

from ..storage.memory import TrialStorage
from ..threads import ThreadLimit
from .base import Runner
from .outcome import Outcome, capture_outcome
from .trial_functions import Task, TrialFunction


class InProcessRunner(Runner):
    capacity = concurrency = 1

    def __init__(self, function: TrialFunction, storage: TrialStorage) -> None:
        super().__init__(function)
        self._storage = storage
        self._queue: list[tuple[int, Task]] = []
        self.trains_in_place = function.splits_buffers = not storage.is_persistent
        self._limit_threads()

    def submit(self, trial: int, task: Task) -> None:
        if not (self.trains_in_place or task.score_only):
            task = task._replace(state_directory=self._storage.get_state_directory())
        self._queue.append((trial, task))

    def wait_for_outcome(self) -> tuple[int, Outcome]:
        trial, task = self._queue.pop()
        if len(sys.modules) != self._module_count:  # A trial may have loaded a threaded library.
            self._limit_threads()
        try:
            return trial, capture_outcome(self._function, task, threads=None)
        finally:
            del task  # The traceback of a failure refers to this frame, and would keep the state alive.

    def _limit_threads(self) -> None:
        self.enter_context(ThreadLimit(self._function.context.threads))
        self._module_count = len(sys.modules)
