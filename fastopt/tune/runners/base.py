"""The interface between the main loop and the place where trials run."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack

from .outcome import Outcome
from .trial_functions import Task, TrialFunction


class Runner(ExitStack, ABC):
    """Accepts tasks and returns their outcomes as they finish. Leaving its context stops its workers."""

    capacity: int
    """The maximum number of submitted tasks without an outcome."""
    concurrency: int
    """The number of tasks that run at the same time."""
    trains_in_place = False
    """Whether tasks run one at a time on the storage's own buffers."""

    def __init__(self, function: TrialFunction) -> None:
        super().__init__()
        self._function = function

    @abstractmethod
    def submit(self, trial: int, task: Task) -> None: ...

    @abstractmethod
    def wait_for_outcome(self) -> tuple[int, Outcome | None]:
        """Return a finished trial and its outcome. None tells the caller to recheck `capacity`."""

    def cancel_queued(self) -> Iterable[int]:
        """Cancel the trials that have not started, and return their numbers."""
        return ()
