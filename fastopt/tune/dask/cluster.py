"""Keeps each state on two workers of a Dask cluster, while the caller holds only futures.

Dask drops spare replicas of a key, so each replica is a separate task. If all replicas are lost, Dask reruns
the tasks that produced them, which are the state's lineage.
"""

import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np

from ..errors import StateLostError
from ..storage.snapshots import RemoteState, Snapshot, SplitPickle

type DaskFuture = Any  # `distributed.Future`, whose methods have no annotations.
type StateParts = list[Any]
"""A pickle followed by its large buffers as uint8 arrays, which Dask can measure and send without a copy."""

REFRESH_SECONDS = 0.25
_HIGH_PRIORITY = 10  # Copies and reports must not queue behind trials.


def split_into_parts(snapshot: Snapshot | None) -> StateParts | None:
    if isinstance(snapshot, SplitPickle):
        return [snapshot.data, *(np.frombuffer(buffer, np.uint8) for buffer in snapshot.buffers)]
    return None if snapshot is None else [snapshot]


def join_parts(parts: StateParts | None) -> bytes | SplitPickle:
    if parts is None:
        raise StateLostError("a state was lost, and recomputing it failed; tune.replay can recompute it here")
    return SplitPickle(bytes(parts[0]), parts[1:]) if len(parts) > 1 else bytes(parts[0])


def _return_argument[T](value: T) -> T:
    return value


class ReplicatedState(RemoteState):
    def __init__(self, cluster: Cluster, replicas: dict[DaskFuture, str | None]) -> None:
        self._cluster = cluster
        self.replicas = replicas  # By future, the address of the worker that holds it or will hold it.
        cluster.states.add(self)

    def select_replica(self, worker: str | None = None) -> DaskFuture:
        """Prefer a finished replica, and among those one that is on `worker`."""
        return max(
            self.replicas, key=lambda future: (future.status == "finished", self.replicas[future] == worker)
        )

    def fetch(self) -> bytes | SplitPickle:
        return join_parts(self._cluster.wait_for_result(self.select_replica))


class Cluster:
    """A Dask client, with the current workers and the states to keep replicated on them."""

    def __init__(self, client: Any, on_poll: Callable[[], None] = lambda: None) -> None:
        self.client, self._on_poll = client, on_poll
        self.states: WeakSet[ReplicatedState] = WeakSet()
        self.thread_counts: dict[str, int] = client.nthreads()  # By worker address.
        self._next_refresh_time = 0.0

    def submit(
        self,
        label: str,
        function: Callable[..., object],
        *inputs: object,
        worker: str | None = None,
        priority: int = _HIGH_PRIORITY,
    ) -> DaskFuture:
        placement = {} if worker is None else {"workers": [worker], "allow_other_workers": True}
        key = f"fastopt_{label}-{os.urandom(16).hex()}"
        return self.client.submit(function, *inputs, key=key, priority=priority, **placement)

    def share_value(self, value: object) -> DaskFuture:
        """Return a future of `value`. The scheduler keeps the value for workers that join or restart."""
        import dask

        with dask.config.set({"distributed.admin.large-graph-warning-threshold": 2**62}):
            return self.submit("shared", partial(_return_argument, value))

    def select_replica_worker(self, excluded: set[str | None]) -> str | None:
        """Return the worker with the fewest states that is not in `excluded`, if there is one."""
        candidates = sorted(self.thread_counts.keys() - excluded)
        states = self.states if len(candidates) > 1 else ()
        state_counts = Counter(worker for state in states for worker in state.replicas.values())
        return min(candidates, key=state_counts.__getitem__, default=None)

    def wait_for_result(self, get_future: Callable[[], DaskFuture]) -> Any:
        """Return the result of `get_future()`, or None if it failed. The future may change while waiting."""
        while not get_future().done() or get_future().status == "lost":
            self.poll()
            time.sleep(0.01)
        if get_future().status != "finished":
            self.check_connected()
            return None
        return get_future().result()

    def check_connected(self) -> None:
        if self.client.status != "running":
            raise ConnectionError(
                "the Dask client has closed. With directory=, the same call resumes the run."
            )

    def poll(self) -> bool:
        """Refresh the worker list and restore lost replicas if that is due, and return whether it was."""
        self._on_poll()
        if time.monotonic() < self._next_refresh_time:
            return False
        self.check_connected()
        self.thread_counts, states = self.client.nthreads(), list(self.states)
        futures = [future for state in states for future in state.replicas]
        workers_by_key = self.client.who_has(futures) if futures else {}
        for state in states:
            self._restore_replicas(state, workers_by_key)
        self._next_refresh_time = time.monotonic() + REFRESH_SECONDS
        return True

    def _restore_replicas(self, state: ReplicatedState, workers_by_key: dict[str, list[str]]) -> None:
        available = [future for future in state.replicas if workers_by_key.get(future.key)]
        if not available:
            return
        replicas = {}
        for future, worker in state.replicas.items():
            if holders := workers_by_key.get(future.key):
                replicas[future] = worker if worker in holders else holders[0]
            elif future.status != "lost" and not future.done() and worker in self.thread_counts:
                replicas[future] = worker
            else:
                with suppress(KeyError):
                    future.release()  # Otherwise Dask would recompute it.
        workers: set[str | None] = set(replicas.values())
        if len(workers) < 2 and (target := self.select_replica_worker(workers)):
            source = available[0]
            copy = self.submit("copy", _return_argument, source, worker=target)
            replicas = {source: replicas[source], copy: target}
        state.replicas = dict(replicas)
