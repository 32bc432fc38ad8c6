"""Runs that a Dask cluster hosts: submit one by name, disconnect, and attach from any process."""

import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from .api import grid_search, halving, pbt, random_search
from .dask.cluster import Cluster, ReplicatedState
from .dask.host import handle_request
from .result import Result
from .runners.transfer import decode_error, pack, unpack
from .storage.snapshots import NO_DEFINITIONS, Snapshot, deserialize_state
from .validation import check_timeout

_POLL_SECONDS = 0.1


class Job:
    """A handle to a run that a cluster hosts. `submit` and `attach` return one.

    This class is experimental and may change in a later release.

    Attributes:
        name: The run's name on the cluster.
    """

    def __init__(self, client: Any, name: str) -> None:
        if not hasattr(client, "run_on_scheduler"):
            raise TypeError(f"client must be a Dask Client, not {type(client).__name__}")
        if not isinstance(name, str):
            raise TypeError(f"the run's name must be a string, not {name!r}")
        self._client, self.name = client, name
        self._definitions = NO_DEFINITIONS

    def __repr__(self) -> str:
        return f"Job({self.name!r})"

    @property
    def done(self) -> bool:
        """Whether the run has finished, stopped or failed."""
        return bool(self._send_request("is_done"))

    def status(self, *, state: bool = False) -> Result:
        """Return the result so far, with `live` and the trials that are `running`.

        Args:
            state: Whether to fetch the leader's state too.
        """
        return self._fetch_result(state)[0]

    def result(self, timeout: float | None = None, *, state: bool = True) -> Result:
        """Wait for the run to end, and return the submitted method's result.

        Args:
            timeout: Raise `TimeoutError` after this many seconds. The run continues.
            state: Whether to fetch the winner's state.

        Raises:
            Exception: The error that ended the run, with the finished trials as its `result`.
        """
        self._wait_until_done(check_timeout("timeout", timeout))
        result, error = self._fetch_result(state)
        if error is not None:
            error.result = result  # type: ignore[attr-defined]
            raise error
        return result

    def extend(self, *, rounds: int | None = None, trials: int | None = None) -> None:
        """Raise the total `rounds` of PBT, or the total `trials` of a random search or halving.

        Without either, resume a run that was stopped. A live run first finishes its trials in progress.
        """
        changes = {"rounds": rounds, "trials": trials}
        self._send_request("extend", {name: value for name, value in changes.items() if value is not None})

    def stop(self) -> None:
        """Start no more trials. Trials in progress finish, and `result` then returns a winner."""
        self._send_request("stop")

    def delete(self) -> None:
        """Stop the run, wait for it, and free its states and its name. Its `directory` is kept."""
        self.stop()
        self._wait_until_done(math.inf)
        self._send_request("close")

    def _send_request(self, command: str, *arguments: object) -> Any:
        return self._client.run_on_scheduler(handle_request, self.name, command, *arguments)

    def _wait_until_done(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not self.done:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the run {self.name!r} is still running after {timeout:g} s")
            time.sleep(_POLL_SECONDS)

    def _fetch_result(self, with_state: bool) -> tuple[Result, BaseException | None]:
        report, dataset = self._send_request("get_report", os.urandom(8).hex() if with_state else None)
        result, failure = self._deserialize(report)
        if dataset is not None:
            future = self._client.get_dataset(dataset)
            self._client.unpublish_dataset(dataset)
            result.best_state = self._deserialize(ReplicatedState(Cluster(self._client), {future: None}))
        return result, failure and decode_error(failure, self._definitions).error

    def _deserialize(self, snapshot: Snapshot) -> Any:
        try:
            return deserialize_state(snapshot, self._definitions)
        except AttributeError:  # The pickle names a definition that only the submitting script has.
            _, submitted = unpack(self._send_request("get_submitted_call"))
            own_names = vars(sys.modules["__main__"])
            self._definitions = {
                name: value for name, value in submitted.items() if name.partition(".")[0] not in own_names
            }
            return deserialize_state(snapshot, self._definitions)


def submit(client: Any, name: str, method: Callable[..., Result], /, *arguments: Any, **options: Any) -> Job:
    """Start a run on a Dask cluster, where it continues after this process has ended.

    Its decisions and callbacks run in the scheduler's process, and a `directory` is on that machine. This
    function is experimental and may change in a later release.

    Args:
        client: A Dask `Client`.
        name: The name by which `attach` finds the run.
        method: `tune.pbt`, `tune.halving`, `tune.random_search` or `tune.grid_search`.
        *arguments: The positional arguments of `method`.
        **options: The keyword arguments of `method`, except `workers` and `executor`.
    """
    job = Job(client, name)
    if method not in (pbt, halving, random_search, grid_search):
        raise TypeError(f"method must be tune.pbt, halving, random_search or grid_search, not {method!r}")
    if unsupported := options.keys() & {"workers", "executor"}:
        raise TypeError(f"a submitted run uses the cluster's workers, so it takes no {min(unsupported)}")
    payload, job._definitions = pack((method, arguments, options))
    job._send_request("submit", payload)
    return job


def attach(client: Any, name: str) -> Job:
    """Return the run that was submitted to this cluster as `name`. This function is experimental.

    Raises:
        LookupError: There is no such run. The message lists the existing runs.
    """
    job = Job(client, name)
    job._send_request("is_done")
    return job
