"""Runs trials on Dask workers, which keep the states and send them to each other.

A trial consists of several Dask tasks, so that its outcome can return without its state: the trial itself,
a report that extracts the outcome, and one task for each replica of the state.
"""

import math
import os
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import dask
from distributed import CancelledError, KilledWorker

from ..errors import StateLostError
from ..runners.base import Runner
from ..runners.outcome import Outcome, create_failure, create_timeout_failure
from ..runners.transfer import decode_error, load_trial_function, pack, run_on_worker
from ..runners.trial_functions import Task, TrialFunction
from ..storage.memory import TrialStorage
from ..storage.snapshots import Snapshot, make_portable
from ..storage.state_files import StateFile, write_temporary_state
from .cluster import (
    REFRESH_SECONDS,
    Cluster,
    DaskFuture,
    ReplicatedState,
    StateParts,
    join_parts,
    split_into_parts,
)
from .trial_timer import TrialTimer, report_task_start

_REPORT_TIMEOUT_SECONDS = 5
_NO_OUTCOME = -1, None


@dataclass(eq=False)
class _PendingTrial:
    trial: int
    task: Task
    worker: str | None
    key: str  # Of the Dask task that runs the trial.
    parent_state: DaskFuture | None
    replicas: dict[DaskFuture, str | None]  # Of the state that the trial produces.


class DaskRunner(Runner):
    def __init__(self, function: TrialFunction, storage: TrialStorage, cluster: Cluster) -> None:
        super().__init__(function)
        self._storage, self._cluster = storage, cluster
        self._run_id = os.urandom(16).hex()
        self._payload: DaskFuture | None = None
        self._shared_directory: Path | None = None  # For states, if every worker can access the storage.
        self._needs_directory_probe = storage.is_persistent
        self._pending: dict[DaskFuture, _PendingTrial] = {}  # By the future of the report.
        self._finished_reports: SimpleQueue[DaskFuture] = SimpleQueue()
        self._failure_counts: Counter[int] = Counter()
        self._timer = TrialTimer(cluster, self._run_id)
        function.splits_buffers = not storage.is_persistent
        if function.context.trial_timeout < math.inf:
            self.enter_context(self._timer)
        self.callback(self._cancel_all)

    @property
    def capacity(self) -> int:  # type: ignore[override]
        return max(1, sum(self._cluster.thread_counts.values()))

    concurrency = capacity

    def submit(self, trial: int, task: Task) -> None:
        cluster, snapshot = self._cluster, task.snapshot
        if self._payload is None:
            self._payload = cluster.share_value(pack(self._function, self._function.definitions)[0])
        if self._needs_directory_probe and not task.score_only:
            self._shared_directory, self._needs_directory_probe = self._find_shared_directory(), False
        worker, parent_state = self._select_worker(snapshot), None
        if isinstance(snapshot, ReplicatedState):
            parent_state, snapshot = snapshot.select_replica(worker), None
        elif snapshot is not None and self._shared_directory is None:
            snapshot = make_portable(snapshot)
            if worker is not None:
                (parent_state,), snapshot = (
                    cluster.client.scatter([split_into_parts(snapshot)], hash=False),
                    None,
                )
        run_trial = partial(_run_trial, self._run_id, task._replace(snapshot=snapshot))
        inputs = [self._payload] if parent_state is None else [self._payload, parent_state]
        output = cluster.submit("trial", run_trial, *inputs, worker=worker, priority=0)
        report = cluster.submit(
            "report", partial(_create_report, self._shared_directory), output, worker=worker
        )
        targets = [] if task.heats or task.score_only else [worker]
        if targets and worker and (second_worker := cluster.select_replica_worker({worker})):
            targets.append(second_worker)
        replicas = {
            cluster.submit("state", itemgetter(1), output, worker=target): target for target in targets
        }
        self._pending[report] = _PendingTrial(trial, task, worker, output.key, parent_state, replicas)
        report.add_done_callback(self._finished_reports.put)

    def wait_for_outcome(self) -> tuple[int, Outcome | None]:
        if self._cluster.poll() and (failure := self._check_pending_trials()):
            return failure
        try:
            report = self._finished_reports.get(timeout=REFRESH_SECONDS / 5)
        except Empty:
            return _NO_OUTCOME
        if (pending := self._pending.get(report)) is None:
            return _NO_OUTCOME
        if report.status == "lost":  # Its worker has died since it finished.
            return self._restart_trial(report) or _NO_OUTCOME
        try:
            outcome, has_state, state_file = report.result(timeout=_REPORT_TIMEOUT_SECONDS)
        except TimeoutError:
            return self._restart_trial(report) or _NO_OUTCOME
        except (Exception, CancelledError) as error:
            self._cluster.check_connected()
            self._cancel_trial(report)
            # If the task that failed only supplies the state or extracts the report, the trial is retried.
            is_own_failure = isinstance(error, KilledWorker) and error.task == pending.key
            is_final = is_own_failure or self._count_failures(pending.trial, 1)
            return pending.trial, create_failure(error if is_final else StateLostError(error))
        del self._pending[report]
        self._failure_counts.pop(pending.trial, None)
        report.release()
        if has_state:
            outcome.snapshot = ReplicatedState(self._cluster, pending.replicas)
            outcome.snapshot.file = state_file
        return pending.trial, decode_error(outcome, self._function.definitions)

    def cancel_queued(self) -> list[int]:
        return [] if self._cluster.thread_counts else self._cancel_all()

    def _find_shared_directory(self) -> Path | None:
        probe = write_temporary_state(self._storage.get_state_directory(), []).path
        visibility = self._cluster.client.run(os.path.exists, probe, on_error="ignore")
        probe.unlink()
        return probe.parent if visibility and all(visibility.values()) else None

    def _select_worker(self, snapshot: Snapshot | None) -> str | None:
        """Prefer a worker with an idle thread, and among those one that holds `snapshot`."""
        thread_counts = self._cluster.thread_counts
        loads = Counter(pending.worker for pending in self._pending.values())
        holders = snapshot.replicas.values() if isinstance(snapshot, ReplicatedState) else ()

        def get_cost(worker: str) -> tuple[int, bool, int]:
            return loads[worker] // thread_counts[worker], worker not in holders, loads[worker]

        return min(thread_counts, key=get_cost, default=None)

    def _check_pending_trials(self) -> tuple[int, Outcome] | None:
        """Restart trials whose replica of the parent state is lost, and fail one that has timed out."""
        timeout = self._function.context.trial_timeout
        keys = [pending.key for pending in self._pending.values()]
        running_tasks = self._timer.measure_tasks(keys) if timeout < math.inf else {}
        for report, pending in list(self._pending.items()):
            if report.done():
                continue
            snapshot, replica = pending.task.snapshot, pending.parent_state
            if (
                isinstance(snapshot, ReplicatedState)
                and replica
                and replica not in snapshot.replicas
                and replica.status != "finished"
            ):
                if failure := self._restart_trial(report):
                    return failure
            elif pending.key in running_tasks:
                start, seconds = running_tasks[pending.key]
                if seconds > timeout:
                    self._cancel_trial(report)
                    self._timer.kill_worker(start)
                    return pending.trial, create_timeout_failure(timeout, time.time() - seconds)
        return None

    def _restart_trial(self, report: DaskFuture) -> tuple[int, Outcome] | None:
        """Submit a trial again, or return its failure if too many workers have died while running it."""
        death_count = self._cluster.client.run_on_scheduler(_count_worker_deaths, self._pending[report].key)
        pending = self._cancel_trial(report)
        if self._count_failures(pending.trial, death_count):
            return pending.trial, create_failure(
                RuntimeError("the worker died each time that this trial ran")
            )
        self.submit(pending.trial, pending.task)
        return None

    def _count_failures(self, trial: int, count: int) -> bool:
        """Add `count` failures, and return whether all attempts together exceed Dask's limit for one task."""
        self._failure_counts[trial] += count
        return bool(self._failure_counts[trial] > dask.config.get("distributed.scheduler.allowed-failures"))

    def _cancel_trial(self, report: DaskFuture) -> _PendingTrial:
        pending = self._pending.pop(report)
        for future in [report, *pending.replicas]:
            future.release()
        return pending

    def _cancel_all(self) -> list[int]:
        return [self._cancel_trial(report).trial for report in list(self._pending)]


def _run_trial(
    run_id: str, task: Task, payload: bytes, *parent_state: StateParts | None
) -> tuple[Outcome, StateParts | None]:
    """On a worker, return a trial's outcome and its state. A `parent_state` of None is a lost state."""
    if parent_state:
        task = task._replace(snapshot=join_parts(*parent_state))
    function = load_trial_function(run_id, payload)
    assert function is not None
    if function.context.trial_timeout < math.inf:
        report_task_start(run_id)
    outcome = run_on_worker(function, task)
    if outcome.score is None:
        return outcome, None
    return replace(outcome, snapshot=None), split_into_parts(outcome.snapshot)


def _create_report(
    state_directory: Path | None, output: tuple[Outcome, StateParts | None]
) -> tuple[Outcome, bool, StateFile | None]:
    """On a worker, return the outcome, whether there is a state, and its file in `state_directory`."""
    outcome, parts = output
    if state_directory is not None and parts is not None:
        with suppress(OSError):  # The caller then fetches the state, and raises the error itself.
            return outcome, True, write_temporary_state(state_directory, parts)
    return outcome, parts is not None, None


def _count_worker_deaths(key: str, dask_scheduler: Any) -> int:
    return getattr(dask_scheduler.tasks.get(key), "suspicious", 0)
