"""The outcome of a trial as plain data, whether the trial succeeded or raised."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field

from ..errors import NonFiniteScoreError
from ..scores import Metrics
from ..storage.snapshots import Snapshot
from ..threads import ThreadLimit

_MAX_TRACEBACK_LENGTH = 20_000


@dataclass(slots=True)
class Outcome:
    """A success has a `score`, and a failure has an `error` and a `traceback`."""

    score: float | None = None
    snapshot: Snapshot | None = None
    metrics: Metrics = field(default_factory=dict)
    error: BaseException | None = None
    traceback: str | None = None
    started: float | None = None
    seconds: float = 0.0


def create_failure(error: BaseException, started: float | None = None) -> Outcome:
    text = "".join(traceback.format_exception(error))
    if len(text) > _MAX_TRACEBACK_LENGTH:
        text = f"{text[: _MAX_TRACEBACK_LENGTH // 2]}\n[...]\n{text[-_MAX_TRACEBACK_LENGTH // 2 :]}"
    if not isinstance(error, Exception):  # Raising `SystemExit` again would end the program silently.
        error = RuntimeError(f"the trial raised {error!r}")
    metrics = error.metrics if isinstance(error, NonFiniteScoreError) else {}
    seconds = time.time() - started if started else 0.0
    return Outcome(metrics=metrics, error=error, traceback=text, started=started, seconds=seconds)


def create_timeout_failure(timeout: float, started: float | None) -> Outcome:
    return create_failure(TimeoutError(f"the trial exceeded its trial_timeout of {timeout:g} s"), started)


def capture_outcome[T](
    function: Callable[[T], Outcome], task: T, threads: int | None, caught: type[BaseException] = Exception
) -> Outcome:
    """Time `function(task)`, and convert an exception of the type `caught` to a failure."""
    with ThreadLimit(threads):
        started, start_counter = time.time(), time.perf_counter()
        try:
            outcome = function(task)
        except KeyboardInterrupt:
            raise
        except caught as error:
            outcome = create_failure(error)
            _clear_local_variables(error)
        outcome.started, outcome.seconds = started, time.perf_counter() - start_counter
    try:
        return outcome
    finally:
        del outcome, task  # The traceback of a failure refers to this frame, and would keep these alive.


def _clear_local_variables(error: BaseException) -> None:
    """Free the failed trial's model, to which the tracebacks of `error` and its causes refer."""
    pending: list[BaseException | None] = [error]
    visited = set()
    while pending:
        if (current := pending.pop()) is not None and id(current) not in visited:
            visited.add(id(current))
            traceback.clear_frames(current.__traceback__)
            if isinstance(current, AttributeError):
                current.obj = None
            pending += [current.__cause__, current.__context__]
            pending += current.exceptions if isinstance(current, BaseExceptionGroup) else ()
