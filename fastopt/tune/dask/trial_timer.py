"""Measures how long tasks have been running on Dask, and kills the worker of one that exceeds its timeout.

Dask's own task durations come from heartbeats, which stop while a trial holds the GIL. Each trial therefore
reports its start to the scheduler before it runs any of the user's code.
"""

import os
import signal
import time
from typing import Any, NamedTuple

from distributed import get_worker
from distributed.utils import sync

from .cluster import Cluster


class TaskStart(NamedTuple):
    worker: str
    has_nanny: bool
    worker_time: float  # Distinguishes the attempts at one task.


class TrialTimer:
    """A context manager, inside which the scheduler's metadata collects the start reports of one run."""

    def __init__(self, cluster: Cluster, run_id: str) -> None:
        self._cluster, self._run_id = cluster, run_id
        self._first_seen_times: dict[TaskStart, float] = {}

    def __enter__(self) -> None:
        self._cluster.client.set_metadata(_get_metadata_key(self._run_id), {})

    def __exit__(self, *_: object) -> None:
        if self._cluster.client.status == "running":
            self._cluster.client.run_on_scheduler(_delete_starts, self._run_id)

    def measure_tasks(self, keys: list[str]) -> dict[str, tuple[TaskStart, float]]:
        """Return the start and the elapsed seconds of those tasks in `keys` that are running."""
        starts = self._cluster.client.run_on_scheduler(_collect_starts, self._run_id, keys)
        now = time.monotonic()
        self._first_seen_times = {start: self._first_seen_times.get(start, now) for start in starts.values()}
        return {key: (start, now - self._first_seen_times[start]) for key, start in starts.items()}

    def kill_worker(self, start: TaskStart) -> None:
        """A thread cannot be stopped, so a nanny restarts its process. A worker without one is removed."""
        client = self._cluster.client
        if start.has_nanny:
            client.run(_kill_worker_process, workers=[start.worker], nanny=True, on_error="ignore")
        else:
            client.run_on_scheduler(_remove_worker, start.worker)
        self._cluster.thread_counts.pop(start.worker, None)


def report_task_start(run_id: str) -> None:
    """On a worker, store the start of the current task in the scheduler's metadata, and wait for that."""
    worker: Any = get_worker()
    run_key, scheduler = _get_metadata_key(run_id), worker.scheduler
    # Dask may recompute a lost state after the run has ended, when nothing would delete the report.
    if sync(worker.loop, scheduler.get_metadata, keys=[run_key], default=None) is not None:
        keys = [run_key, worker.get_current_task()]
        sync(worker.loop, scheduler.set_metadata, keys=keys, value=(worker.address, time.time()))


def _get_metadata_key(run_id: str) -> str:
    return f"fastopt {run_id}"


def _collect_starts(run_id: str, keys: list[str], dask_scheduler: Any) -> dict[str, TaskStart]:
    """On the scheduler, return the starts of the running tasks in `keys`, and delete all other reports."""
    reports, starts = dask_scheduler.task_metadata[_get_metadata_key(run_id)], {}
    active_keys = set(keys)
    for key, (address, worker_time) in list(reports.items()):
        worker = getattr(dask_scheduler.tasks.get(key), "processing_on", None)
        if key in active_keys and worker is not None and worker.address == address:
            starts[key] = TaskStart(address, bool(worker.nanny), worker_time)
        else:
            del reports[key]
    return starts


def _delete_starts(run_id: str, dask_scheduler: Any) -> None:
    del dask_scheduler.task_metadata[_get_metadata_key(run_id)]


async def _remove_worker(address: str, dask_scheduler: Any) -> None:
    # `Client.retire_workers` would wait for a worker whose trial holds the GIL.
    await dask_scheduler.remove_worker(address, expected=True, stimulus_id=f"fastopt-timeout-{time.time()}")


def _kill_worker_process(dask_worker: Any) -> None:
    """On a nanny, which Dask passes as `dask_worker`, kill the worker process."""
    os.kill(dask_worker.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
