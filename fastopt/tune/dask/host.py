"""Hosts a run in a thread of Dask's scheduler process, where it outlives every worker and client.

Clients send requests through `Client.run_on_scheduler`. The host's thread answers them whenever it polls the
cluster, so the run's data needs no lock.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from ..execution import TestFunction, call_test
from ..result import Result
from ..runners.base import Runner
from ..runners.outcome import create_failure
from ..runners.transfer import encode_error, pack, unpack
from ..schedulers.race import Race
from ..space.configs import copy_config
from ..storage.memory import TrialStorage
from ..storage.snapshots import NO_DEFINITIONS, deserialize_state, make_portable, serialize_state
from .cluster import Cluster, DaskFuture, ReplicatedState, StateParts, join_parts, split_into_parts
from .execution import DaskExecution

_hosts: dict[tuple[str, str], RunHost] = {}  # By the scheduler's id and the run's name.


class HostedExecution(DaskExecution):
    """One call of a submitted method, whose `executor` is its `RunHost`. States stay on the workers."""

    _fetches_best_state = False

    @property
    def _host(self) -> RunHost:
        assert isinstance(self._options.executor, RunHost)
        return self._options.executor

    def _open_storage(self, seed: int | None) -> TrialStorage:
        if (previous := self._host.execution) is None:
            return super()._open_storage(seed)
        self._options.allow_changed_code = True  # An extension runs the code that was submitted.
        storage = previous.experiment.storage
        return super()._open_storage(seed) if storage.is_persistent else storage

    def _connect_cluster(self) -> Cluster:
        self.definitions = self._function.definitions = self._host.definitions
        self._host.mark_started(self)
        return self._host.cluster

    def _run_race(self, runner: Runner, race: Race) -> None:
        if self._host.next_call is None:
            super()._run_race(runner, race)

    def _run_test(self, test: TestFunction, result: Result) -> tuple[Any, str | None]:
        host, cluster = self._host, self._host.cluster
        if host.next_call is not None:
            return None, None
        # The trial function is included because the state may name its classes.
        config = copy_config(result.best_config, result.space)
        payload, _ = pack((test, config, self._function), host.definitions)
        inputs = cluster.share_value(payload), result.threads, host.get_leader_state()
        future = cluster.submit("test", _run_test_on_worker, *inputs)
        return cluster.wait_for_result(lambda: future) or (None, "the workers that ran the test died")


def _run_test_on_worker(
    payload: bytes, threads: int | None, parts: StateParts | None
) -> tuple[Any, str | None]:
    (test, config, _), definitions = unpack(payload)
    return call_test(
        test, lambda: parts and deserialize_state(join_parts(parts), definitions), config, threads
    )


class _Call(NamedTuple):
    """A call of the submitted method."""

    changes: dict[str, int]  # The keyword arguments from `Job.extend`.
    started: Future[None]  # Has an exception if the method rejected its arguments.


class RunHost:
    """Calls the submitted method, calls it again for each extension, and answers the clients' requests."""

    def __init__(self, scheduler: Any, name: str, payload: bytes) -> None:
        self._scheduler, self._name, self._payload = scheduler, name, payload
        self._dataset_prefix = f"fastopt {name!r} "
        self.definitions = NO_DEFINITIONS
        self.execution: HostedExecution | None = None
        self.first_call = self._current_call = _Call({}, Future())
        self.next_call: _Call | None = self.first_call
        self._accepted_changes: dict[str, int] = {}
        self._return_value: Result | BaseException | None = None  # None while the method runs.
        self._requests: SimpleQueue[tuple[Callable[[], object], Future[Any]]] = SimpleQueue()
        self._is_closed = self._was_live_at_extend = False
        threading.Thread(target=self._run_main_loop, name=f"fastopt {name}", daemon=True).start()

    def enqueue_request(self, command: str, *arguments: object) -> Future[Any]:
        """Have the host's thread call the method named `command`."""
        response: Future[Any] = Future()
        self._requests.put((partial(getattr(self, command), *arguments), response))
        return response

    def mark_started(self, execution: HostedExecution) -> None:
        """Record that the method has accepted its arguments."""
        self.execution, self._return_value = execution, None
        self._accepted_changes |= self._current_call.changes
        self._current_call.started.set_result(None)

    def get_leader_state(self) -> DaskFuture | None:
        assert self.execution is not None
        experiment = self.execution.experiment
        leader = next(iter(experiment.get_leaders()), None)
        if leader is None or leader.trial not in experiment.storage.snapshots:
            return None
        if isinstance(snapshot := experiment.storage.get_snapshot(leader.trial), ReplicatedState):
            return snapshot.select_replica()
        return self.cluster.share_value(split_into_parts(make_portable(snapshot)))

    def _run_main_loop(self) -> None:
        import distributed

        scheduler = self._scheduler
        connect: Any = distributed.Client
        try:
            with connect(scheduler.address, security=scheduler.security, set_as_default=False) as client:
                self.cluster = Cluster(client, self._answer_requests)
                while not self._is_closed:
                    if self.next_call is not None:
                        self._call_method(self.next_call)
                    else:  # The states of a finished run must stay replicated.
                        self.cluster.poll()
                        time.sleep(0.02)
                for name in client.list_datasets():
                    if str(name).startswith(self._dataset_prefix):
                        client.unpublish_dataset(name)
        except BaseException as error:
            if not self._current_call.started.done():
                self._current_call.started.set_exception(error)
        finally:
            if _hosts.get((scheduler.id, self._name)) is self:
                del _hosts[scheduler.id, self._name]
            while not self._requests.empty():
                self._requests.get()[1].set_exception(LookupError(f"the run {self._name!r} no longer exists"))

    def _call_method(self, call: _Call) -> None:
        self._current_call, self.next_call = call, None
        try:
            (method, arguments, options), self.definitions = unpack(self._payload)
            options |= self._accepted_changes | call.changes
            self._return_value = method(*arguments, **options, executor=self)
        except BaseException as error:
            if call.started.done():
                self._return_value = error
            else:  # The arguments were rejected, so the previous call's result remains.
                call.started.set_exception(error)
                self._is_closed = self.execution is None
                if self._was_live_at_extend and call.changes:
                    self.next_call = _Call({}, Future())

    def _answer_requests(self) -> None:
        while not self._requests.empty():
            command, response = self._requests.get()
            try:
                response.set_result(command())
            except Exception as error:
                response.set_exception(error)

    # The remaining methods are the commands that `Job` sends.

    def is_done(self) -> bool:
        return self._return_value is not None and self.next_call is None

    def get_report(self, state_token: str | None) -> tuple[bytes, str | None]:
        """Return the pickled result and failure. With a token, also publish the leader's state by name."""
        assert self.execution is not None
        returned, failure, dataset = self._return_value, None, None
        result = returned if isinstance(returned, Result) else self.execution.get_result(with_state=False)
        result.live = not self.is_done()
        if isinstance(returned, BaseException):
            with suppress(AttributeError):
                del returned.result  # type: ignore[attr-defined]
            failure = encode_error(create_failure(returned), self.execution.definitions)
        if state_token is not None and (state := self.get_leader_state()) is not None:
            self.cluster.client.publish_dataset(state, name=(dataset := self._dataset_prefix + state_token))
        return serialize_state((result, failure), self.execution.definitions), dataset

    def get_submitted_call(self) -> bytes:
        return self._payload

    def stop(self) -> None:
        assert self.execution is not None
        if self._return_value is None:
            self.execution.stopped_by = self.execution.stopped_by or "stop"

    def extend(self, changes: dict[str, int]) -> Future[None]:
        """Stop the current call and queue another. The future completes when that has accepted `changes`."""
        if self.next_call is not None:
            raise RuntimeError("the run is already being extended")
        assert self.execution is not None
        self._was_live_at_extend = self._return_value is None and not self.execution.stopped_by
        self.stop()
        self.next_call = _Call(changes, Future())
        return self.next_call.started

    def close(self) -> None:
        if not self.is_done():
            raise RuntimeError(f"the run {self._name!r} is still running: stop it first")
        self._is_closed = True
        del _hosts[self._scheduler.id, self._name]


async def handle_request(name: str, command: str, *arguments: Any, dask_scheduler: Any) -> Any:
    """Pass a client's command to the host of the run `name`, without blocking the scheduler's event loop."""
    from asyncio import wrap_future

    key = dask_scheduler.id, name
    if command == "submit":
        if key in _hosts:
            raise ValueError(f"the cluster has a run named {name!r}: attach to it, or delete it first")
        host = _hosts[key] = RunHost(dask_scheduler, name, *arguments)
        try:
            return await wrap_future(host.first_call.started)
        except BaseException:
            _hosts.pop(key, None)
            raise
    if key not in _hosts:
        names = sorted(run_name for scheduler_id, run_name in _hosts if scheduler_id == dask_scheduler.id)
        raise LookupError(f"the cluster has no run named {name!r}; it has {names}")
    response = await wrap_future(_hosts[key].enqueue_request(command, *arguments))
    return await wrap_future(response) if isinstance(response, Future) else response
