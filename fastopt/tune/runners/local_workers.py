"""Runs trials in local worker processes, each of which can be killed without affecting the others."""

import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from fastopt._runtime.extras import require_extra

from ..storage.memory import TrialStorage
from ..threads import get_thread_environment
from .base import Runner
from .outcome import Outcome, create_failure, create_timeout_failure
from .transfer import decode_error, encode_error, pack, run_on_worker, unpack
from .trial_functions import Task, TrialFunction

_POLL_SECONDS = 0.2
_EXIT_TIMEOUT_SECONDS = 10


class _StartupMessage(Enum):
    NEEDS_PAYLOAD = auto()
    READY = auto()


@dataclass(eq=False)
class _Worker:
    process: BaseProcess
    connection: Connection
    trial: int = -1
    first_task: Task | None = None  # Waits here until the worker is ready.
    task_start_time: float | None = None

    def send_message(self, message: Task | bytes | None) -> None:
        with suppress(OSError):  # The worker has died, which the next poll detects.
            self.connection.send(message)

    def start_task(self, task: Task) -> None:
        self.task_start_time, self.first_task = time.time(), None
        self.send_message(task)

    def kill(self) -> None:
        if os.name == "posix" and self.process.pid is not None:
            with suppress(OSError):  # The group includes the processes that the trial started.
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.terminate()
        self.process.join()
        self.connection.close()


class LocalWorkerRunner(Runner):
    def __init__(self, function: TrialFunction, storage: TrialStorage, worker_count: int) -> None:
        super().__init__(function)
        with require_extra("tune"):
            import loky  # type: ignore[import-untyped, unused-ignore]

        self.capacity = self.concurrency = loky.cpu_count() if worker_count == -1 else worker_count
        self._context = loky.backend.get_context("loky")  # Unlike "spawn", it does not rerun the script.
        self._storage, self._trial_timeout = storage, function.context.trial_timeout
        self._payload: bytes | None = None
        self._idle_workers: list[_Worker] = []
        self._busy_workers: dict[Connection, _Worker] = {}
        self.callback(self._stop_workers)

    def submit(self, trial: int, task: Task) -> None:
        if not task.score_only:
            task = task._replace(state_directory=self._storage.get_state_directory())
        while self._idle_workers and not self._idle_workers[-1].process.is_alive():
            self._idle_workers.pop().kill()  # A worker that died while idle must not fail this trial.
        if self._idle_workers:
            worker = self._idle_workers.pop()
            worker.start_task(task)
        else:
            worker = self._spawn_worker()
            worker.first_task = task
        worker.trial, self._busy_workers[worker.connection] = trial, worker

    def wait_for_outcome(self) -> tuple[int, Outcome]:
        while True:
            readable = wait(self._busy_workers, min(_POLL_SECONDS, self._trial_timeout / 4))
            for connection, worker in list(self._busy_workers.items()):  # Oldest first, so none starves.
                outcome = (
                    self._receive_message(worker) if connection in readable else self._poll_worker(worker)
                )
                if outcome is not None:
                    del self._busy_workers[connection]
                    return worker.trial, outcome

    def _spawn_worker(self) -> _Worker:
        self._payload = self._payload or pack(self._function)[0]
        parent_end, child_end = self._context.Pipe()
        arguments = child_end, os.getpid(), multiprocessing.get_start_method(allow_none=True)
        environment = get_thread_environment(self._function.context.threads)
        process = self._context.Process(target=_run_worker, args=arguments, env=environment)
        process.start()
        child_end.close()
        return _Worker(process, parent_end)

    def _receive_message(self, worker: _Worker) -> Outcome | None:
        try:
            message = worker.connection.recv()
        except EOFError, OSError:
            worker.process.join(1)
            return self._handle_worker_exit(worker)
        if worker.first_task is None:
            self._idle_workers.append(worker)
            return decode_error(message)
        if message is _StartupMessage.NEEDS_PAYLOAD:
            worker.send_message(self._payload)
        elif message is _StartupMessage.READY:  # The startup does not count toward the timeout.
            worker.start_task(worker.first_task)
        else:
            raise decode_error(message).error or AssertionError
        return None

    def _poll_worker(self, worker: _Worker) -> Outcome | None:
        """Return a failure if the worker has timed out or died."""
        has_timed_out = time.time() - (worker.task_start_time or math.inf) > self._trial_timeout
        # A process that the trial started may keep the connection of a dead worker open.
        if (not has_timed_out and worker.process.is_alive()) or worker.connection.poll():
            return None
        if not has_timed_out:
            return self._handle_worker_exit(worker)
        worker.kill()
        return create_timeout_failure(self._trial_timeout, worker.task_start_time)

    def _handle_worker_exit(self, worker: _Worker) -> Outcome:
        worker.kill()
        causes = {-number.value: f"was killed by {number.name}" for number in signal.Signals}
        exit_code = worker.process.exitcode or 0
        cause = causes.get(exit_code, f"exited with status {exit_code}")
        return create_failure(RuntimeError(f"the worker {cause}"), worker.task_start_time)

    def _stop_workers(self) -> None:
        for worker in self._idle_workers:
            worker.send_message(None)
        for worker in self._busy_workers.values():
            worker.kill()
        for worker in self._idle_workers:  # They exit in parallel.
            worker.process.join(_EXIT_TIMEOUT_SECONDS)
            if worker.process.is_alive():
                worker.kill()
            worker.connection.close()


def _run_worker(connection: Connection, parent_pid: int, start_method: str | None) -> None:
    # loky makes itself the default start method, under which the processes of a data loader fail.
    multiprocessing.set_start_method(start_method, force=True)
    if os.name == "posix":
        os.setpgid(0, 0)
        os.set_inheritable(connection.fileno(), False)
        os.register_at_fork(after_in_child=connection.close)
        threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()
    with suppress(EOFError, ConnectionError):
        connection.send(_StartupMessage.NEEDS_PAYLOAD)
        try:
            function, definitions = unpack(connection.recv())
        except Exception as error:
            error.add_note("A worker could not load your functions.")
            connection.send(encode_error(create_failure(error)))
            return
        # This process serves one run, so its `__main__` can stand for the script, as in `multiprocessing`.
        function.definitions = definitions
        vars(sys.modules["__main__"]).update(definitions)
        connection.send(_StartupMessage.READY)
        while (task := connection.recv()) is not None:
            connection.send(run_on_worker(function, task))


def _exit_with_parent(parent_pid: int) -> None:
    """Kill this worker's process group when the run's process has been killed."""
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)
