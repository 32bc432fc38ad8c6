"""Sends the user's functions and their data to each worker once, and sends errors back.

Classes and functions of the user's script cannot be imported on a worker, so they travel by value with the
trial function. Each run keeps them in its own table of definitions, and its states refer to them by name.
"""

import io
import pickle
import threading
from contextlib import suppress
from types import CodeType
from typing import Any

from fastopt._runtime.extras import require_extra

from ..storage.code_objects import reduce_code
from ..storage.snapshots import (
    NO_DEFINITIONS,
    Definitions,
    deserialize_state,
    is_script_definition,
    serialize_state,
)
from ..storage.state_files import StateFile
from .outcome import Outcome, capture_outcome, create_timeout_failure
from .trial_functions import Task, TrialFunction

_MAX_CACHED_RUNS = 4  # The workers of a cluster outlive runs, and may serve several at once.

_cached_functions: dict[str, TrialFunction] = {}  # By run id, least recently used first.
_lock = threading.Lock()


def pack(value: object, known_definitions: Definitions = NO_DEFINITIONS) -> tuple[bytes, Definitions]:
    """Return a pickle of `value`, and the definitions from the script or `known_definitions` in it."""
    with require_extra("tune"):
        import cloudpickle  # type: ignore[import-untyped, unused-ignore]

    known_names = {id(definition): name for name, definition in known_definitions.items()}
    definitions = {}

    class PayloadPickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, CodeType):
                return reduce_code(item)
            reduced = super().reducer_override(item)
            if id(item) in known_names or is_script_definition(item):
                definitions[known_names.get(id(item), item.__qualname__)] = item
                if isinstance(item, type):
                    # Given a tracking id, cloudpickle would overwrite another run's copy of the class.
                    create_class, (*arguments, _tracking_id, extra), *rest = reduced
                    return create_class, (*arguments, None, extra), *rest
            return reduced

    pickler = PayloadPickler(file := io.BytesIO())
    try:
        pickler.dump(value)
    except Exception as error:
        message = f"to run on a worker, your functions and everything they use must be picklable: {error}"
        raise TypeError(message) from error
    pickler.dump(dict(definitions))
    return file.getvalue(), definitions


def unpack(payload: bytes) -> tuple[Any, Definitions]:
    """Return the value and the definitions that `pack` pickled."""
    unpickler = pickle.Unpickler(io.BytesIO(payload))
    return unpickler.load(), unpickler.load()


def load_trial_function(run_id: str, payload: bytes | None) -> TrialFunction | None:
    """On a worker, return the run's function from the cache or `payload`, or None if neither has it."""
    with _lock:
        function = _cached_functions.pop(run_id, None)
        if function is None:
            if payload is None:
                return None
            function, definitions = unpack(payload)
            function.definitions = definitions
        _cached_functions[run_id] = function
        if len(_cached_functions) > _MAX_CACHED_RUNS:
            del _cached_functions[next(iter(_cached_functions))]
    return function


def run_on_worker(function: TrialFunction, task: Task) -> Outcome:
    """Run a task, and return an outcome that can be sent to another process."""
    outcome = capture_outcome(function, task, function.context.threads, BaseException)
    if outcome.seconds > function.context.trial_timeout:  # The trial ended before the runner could kill it.
        if isinstance(outcome.snapshot, StateFile):
            outcome.snapshot.path.unlink()
        outcome = create_timeout_failure(function.context.trial_timeout, outcome.started)
    return encode_error(outcome, function.definitions)


def encode_error(outcome: Outcome, definitions: Definitions = NO_DEFINITIONS) -> Outcome:
    """Pickle the error into `snapshot`, because an error that fails to unpickle would break an executor."""
    if outcome.error is not None:
        with suppress(Exception):
            outcome.snapshot = serialize_state(outcome.error, definitions)
        outcome.error = None
    return outcome


def decode_error(outcome: Outcome, definitions: Definitions = NO_DEFINITIONS) -> Outcome:
    """Undo `encode_error`, and add the worker's traceback to the error as a note."""
    if outcome.traceback is not None:
        outcome.error = RuntimeError("a trial failed with an error that cannot be pickled")
        with suppress(Exception):
            outcome.error = deserialize_state(outcome.snapshot or b"", definitions)
        outcome.error.add_note(f"In the worker:\n{outcome.traceback}")
        outcome.snapshot = None
    return outcome
