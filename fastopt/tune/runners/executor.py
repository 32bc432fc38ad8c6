"""Runs trials on the user's `concurrent.futures.Executor`.

An executor cannot address a particular worker. Tasks are therefore sent without the pickled trial function,
which may include a data set, until a worker replies that it lacks the function.
"""

import os
import socket
from collections import Counter
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from itertools import count
from queue import SimpleQueue

from ..storage.snapshots import make_portable
from .base import Runner
from .outcome import Outcome, create_failure
from .transfer import decode_error, load_trial_function, pack, run_on_worker
from .trial_functions import Task, TrialFunction

_MAX_QUEUED_TASKS = 4096
_DEFAULT_CONCURRENCY = 8
_SMALL_PAYLOAD_BYTES = 32_768  # A payload up to this size is sent with every task.

_local_functions: dict[str, TrialFunction] = {}  # By run id. Threads and forked workers need no payload.


class ExecutorRunner(Runner):
    capacity = _MAX_QUEUED_TASKS

    def __init__(self, function: TrialFunction, executor: Executor) -> None:
        super().__init__(function)
        self.concurrency = getattr(executor, "_max_workers", _DEFAULT_CONCURRENCY)
        self._executor, self._run_id, self._serial_numbers = executor, os.urandom(16).hex(), count()
        self._pending: dict[Future[Outcome | str], tuple[int, Task, int]] = {}  # Trial, task, serial number.
        self._finished: SimpleQueue[Future[Outcome | str]] = SimpleQueue()
        self._payload: bytes | None = None
        self._last_payload_serials: dict[str, int] = {}  # By the worker that requested the payload.
        self._request_counts: Counter[str] = Counter()
        _local_functions[self._run_id] = function
        self.callback(_local_functions.pop, self._run_id)
        self.callback(self.cancel_queued)

    def submit(self, trial: int, task: Task, requester: str | None = None) -> None:
        serial, task = next(self._serial_numbers), task._replace(snapshot=make_portable(task.snapshot))
        if requester is not None:
            self._payload = self._payload or pack(self._function)[0]
            self._last_payload_serials[requester] = serial
        sends_payload = requester is not None or len(self._payload or b"") <= _SMALL_PAYLOAD_BYTES
        future = self._executor.submit(
            _run_task, self._run_id, self._payload if sends_payload else None, task, serial
        )
        self._pending[future] = trial, task, serial
        future.add_done_callback(self._finished.put)

    def wait_for_outcome(self) -> tuple[int, Outcome]:
        while True:
            if (future := self._finished.get()) not in self._pending:
                continue
            trial, task, serial = self._pending.pop(future)
            try:
                reply = future.result()
            except (BrokenExecutor, CancelledError) as error:
                error.add_note("The executor stopped. With directory=, the same call resumes the run.")
                raise
            except Exception as error:  # For example, Dask gives up on a task that kills its workers.
                return trial, create_failure(error)
            if isinstance(reply, Outcome):
                return trial, decode_error(reply)
            self.submit(trial, task, reply if self._should_send_payload(reply, serial) else None)

    def cancel_queued(self) -> list[int]:
        return [self._pending.pop(future)[0] for future in reversed(list(self._pending)) if future.cancel()]

    def _should_send_payload(self, worker: str, serial: int) -> bool:
        if serial < self._last_payload_serials.get(worker, 0):  # This request predates the last payload.
            return False
        # The payload may reach another worker. Answering only requests 1, 2, 4, 8, ... bounds that waste.
        self._request_counts[worker] += 1
        return self._request_counts[worker].bit_count() == 1


def _run_task(run_id: str, payload: bytes | None, task: Task, serial: int) -> Outcome | str:
    """On a worker, return the task's outcome, or the worker's name if it lacks the trial function.

    `serial` makes each call unique, so that no executor answers it from a cache.
    """
    function = _local_functions.get(run_id) or load_trial_function(run_id, payload)
    return f"{socket.gethostname()}:{os.getpid()}" if function is None else run_on_worker(function, task)
