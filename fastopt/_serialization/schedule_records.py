"""Converts learning rates and schedules to plain data and back, for state dicts and checkpoints.

A number is its own record. A built-in schedule becomes a dict of its fields, and any other callable becomes
`{"function": callable}`, of which a checkpoint stores only the name and two samples.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import partial
from typing import Any, cast

from fastopt import schedules
from fastopt._core import validation
from fastopt._core.rule import evaluate_lr
from fastopt._kernels.engine.engine import commit_calls
from fastopt.schedules import ReduceOnPlateau, Schedule

_SCHEDULE_CLASSES = {
    name: value
    for name, value in vars(schedules).items()
    if isinstance(value, type) and issubclass(value, Schedule) and value is not Schedule
}


def _is_builtin_schedule(value: object) -> bool:
    """A user's subclass is not built in, and is treated as a function."""
    return _SCHEDULE_CLASSES.get(type(value).__name__) is type(value)


def get_function_name(function: object) -> str:
    """Return the name that a checkpoint stores instead of a schedule function."""
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def serialize_schedules(learning_rates: Sequence[Any]) -> list[Any]:
    """Return a record for each learning rate. Records with the same `id` represent one schedule object."""
    record_ids: dict[int, int] = {}

    def serialize(value: Any) -> Any:
        if _is_builtin_schedule(value):
            field_records = {field.name: serialize(getattr(value, field.name)) for field in fields(value)}
            record_id = record_ids.setdefault(id(value), len(record_ids))
            return {"type": type(value).__name__, "id": record_id, **field_records}
        if callable(value):
            return {"function": value}
        return [serialize(item) for item in value] if isinstance(value, tuple) else value

    return [serialize(lr) for lr in learning_rates]


def deserialize_schedules(
    records: Sequence[Any], current_lrs: Sequence[Any], in_place: bool = True
) -> tuple[list[Any], Callable[[], None]]:
    """Return the learning rates, and a compiled call that completes the in-place restoration.

    Args:
        records: The result of `serialize_schedules`.
        current_lrs: The optimizer's learning rates. They supply the functions that a checkpoint only names.
        in_place: Reuse each `ReduceOnPlateau` in `current_lrs`, since the user calls `update` on that object.
            It is modified only by the returned call.
    """
    schedules_by_id: dict[int, Schedule] = {}
    restored_plateaus: dict[ReduceOnPlateau, Schedule] = {}

    def deserialize(record: Any, current: Any) -> Any:
        if isinstance(record, list):
            current_items = dict(enumerate(current)) if isinstance(current, tuple) else {}
            return [deserialize(item, current_items.get(index)) for index, item in enumerate(record)]
        if not isinstance(record, dict):
            return record
        if "function" in record:
            return _resolve_function(record["function"], current)
        if record["id"] not in schedules_by_id:
            if record["type"] not in _SCHEDULE_CLASSES:
                raise ValueError(f"its schedule {record['type']!r} is unknown to this version of fastopt")
            schedule = object.__new__(_SCHEDULE_CLASSES[record["type"]])
            for field in fields(schedule):
                vars(schedule)[field.name] = deserialize(
                    record[field.name], getattr(current, field.name, None)
                )
            schedule.__post_init__()
            if (
                in_place
                and type(schedule) is type(current) is ReduceOnPlateau
                and current not in restored_plateaus
            ):
                restored_plateaus[current] = schedule
                schedule = current
            schedules_by_id[record["id"]] = schedule
        return schedules_by_id[record["id"]]

    learning_rates = [deserialize(record, lr) for record, lr in zip(records, current_lrs, strict=True)]
    calls = [(vars(plateau).update, vars(restored)) for plateau, restored in restored_plateaus.items()]
    return learning_rates, partial(commit_calls, calls)


def _resolve_function(stored: object, current: object) -> object:
    if callable(stored):
        return stored
    if not callable(current) or _is_builtin_schedule(current):
        raise ValueError(
            f"its learning rate came from the function {stored!r}, which a checkpoint cannot store; "
            'give the optimizer that schedule as its lr, or pass keep="lr" to keep the current one'
        )
    return current


def _contains_function(value: Any) -> bool:
    if _is_builtin_schedule(value):
        return any(_contains_function(getattr(value, field.name)) for field in fields(value))
    return any(map(_contains_function, value)) if isinstance(value, tuple) else callable(value)


def sample_schedule(lr: object, step_count: int) -> list[list[float]] | None:
    """Return `[step, learning rate]` for the last and the next step, or None if `lr` contains no function."""
    if not _contains_function(lr):
        return None
    samples = []
    for step in range(max(step_count - 1, 0), step_count + 1):
        # The function may be undefined after the last step of training.
        with suppress(LookupError, ArithmeticError, ValueError, TypeError):
            samples.append([step, evaluate_lr(cast(Callable[[int], float], lr), step)])
    return samples


def check_samples(records: Sequence[Any], current_lrs: Sequence[Any], samples: Sequence[Any]) -> None:
    """Raise ValueError unless the functions in `current_lrs` reproduce the results of `sample_schedule`."""
    if not any(samples):
        return
    learning_rates, _ = deserialize_schedules(records, current_lrs, in_place=False)
    for lr, lr_samples in zip(learning_rates, samples, strict=True):
        for step, expected in lr_samples or ():
            actual = evaluate_lr(lr, validation.make_integer_check(0)("step", step))
            if not math.isclose(actual, expected, rel_tol=1e-6):
                raise ValueError(
                    f"its learning rate came from a function that gave {expected:.7g} at step {step}, and "
                    f'this optimizer\'s gives {actual:.7g}; pass the same function, or use keep="lr"'
                )
