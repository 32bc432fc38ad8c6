"""fastopt schedules in torch's `param_groups`.

A group with a schedule holds three plain entries. `lr` is the learning rate of the next step, for loggers.
`lr_schedule` is the schedule. `lr_schedule_position` is the step count and the `lr` last written for it. The
position is in the group because ZeRO saves nothing of its local optimizer but the groups and `state`.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

from fastopt._compat.torch_formats import ScheduledRate
from fastopt._core.rule import evaluate_lr
from fastopt._serialization import schedule_records
from fastopt.torch._groups import ParamGroup

type ScheduleFunction = Callable[[int], float]
type ScheduleRecord = dict[str, Any]

SCHEDULE, POSITION = "lr_schedule", "lr_schedule_position"
STEP_COUNT_KEY, SAMPLES_KEY = "step_count", "rates"  # keys of a stored record


class ScheduleTracker:
    """Writes the schedules' learning rates into an optimizer's groups, and detects assignments to `lr`."""

    def __init__(self) -> None:
        self._written: dict[int, tuple[ScheduleFunction, tuple[int, float]]] = {}  # by group index

    def write_schedule(
        self, index: int, group: ParamGroup, schedule: ScheduleFunction, step_count: int, lr: float
    ) -> None:
        """Put a schedule into a group, with its learning rate `lr` at `step_count`."""
        position = step_count, lr
        group["lr"], group[SCHEDULE], group[POSITION] = lr, schedule, position
        self._written[index] = schedule, position

    def sync_schedule(self, index: int, group: ParamGroup, step_count: int) -> ScheduleFunction | None:
        """Return the schedule that the group follows, after applying any assignment to its `lr`."""
        lr = group["lr"]
        last_schedule, last_position = self._written.get(index, (None, None))
        if callable(lr):
            self.write_schedule(index, group, lr, step_count, evaluate_lr(lr, step_count))
        elif type(lr) is ScheduledRate:
            self.write_schedule(index, group, lr.schedule, lr.step_count, float(lr))
        elif type(lr) is dict:  # swap_in_optimizer_params_and_state copies a state dict's entries verbatim
            (restored,), _ = schedule_records.deserialize_schedules([lr], [last_schedule], in_place=False)
            self.write_schedule(
                index, group, restored, lr[STEP_COUNT_KEY], get_stored_lr(restored, lr, lr[STEP_COUNT_KEY])
            )
        elif group.get(SCHEDULE) is None:
            return None
        elif (position := group.get(POSITION)) is None:
            self.write_schedule(
                index, group, group[SCHEDULE], step_count, evaluate_lr(group[SCHEDULE], step_count)
            )
        elif group.get("initial_lr") is position[1]:  # A torch scheduler copies `lr` to `initial_lr`.
            raise TypeError(
                "lr follows a fastopt schedule, so a torch scheduler, such as the one that Trainer creates, "
                "cannot set it too; build the optimizer with lr=1.0 and use LambdaLR(optimizer, schedule)"
            )
        # Comparing by identity also detects the assignment of an equal number. Unpickled floats have lost
        # their identity, so a position that this object did not write is compared by value.
        elif lr is not position[1] and (position is last_position or lr != position[1]):
            # torch.distributed.checkpoint initializes the state by one step at lr=0, and then restores lr.
            if lr != 0:
                group[SCHEDULE] = group[POSITION] = None
            return None
        elif position is not last_position:
            self.write_schedule(index, group, group[SCHEDULE], position[0], lr)
        schedule: ScheduleFunction = group[SCHEDULE]
        return schedule


def serialize_schedules(
    schedules: Sequence[ScheduleFunction | None], step_count: int
) -> list[ScheduleRecord | None]:
    """Return each schedule as plain data, in which a user's function is a name and samples of its values."""
    records: list[ScheduleRecord | None] = []
    for schedule, record in zip(schedules, schedule_records.serialize_schedules(schedules), strict=True):
        if schedule is not None:
            record = json.loads(json.dumps(record, default=schedule_records.get_function_name))
            record |= {
                STEP_COUNT_KEY: step_count,
                SAMPLES_KEY: schedule_records.sample_schedule(schedule, step_count),
            }
        records.append(record)
    return records


def deserialize_schedules(
    stored_lrs: Sequence[Any], current_schedules: Sequence[ScheduleFunction | None]
) -> tuple[list[Any], Callable[[], None]]:
    """Return a number or schedule for each stored `lr`, and a call that updates `ReduceOnPlateau`s."""
    samples = [lr.get(SAMPLES_KEY) if isinstance(lr, dict) else None for lr in stored_lrs]
    try:
        schedule_records.check_samples(stored_lrs, current_schedules, samples)
        return schedule_records.deserialize_schedules(stored_lrs, current_schedules)
    except ValueError as error:
        # The core's messages recommend an argument that torch's load_state_dict does not have.
        message = str(error).replace('keep="lr"', "an edit of lr in the state dict's groups")
        raise ValueError(message) from None


def get_stored_lr(schedule: ScheduleFunction, record: object, step_count: int) -> float:
    """Return the learning rate at `step_count`, from a sample if any, as `schedule` may be undefined."""
    samples = record.get(SAMPLES_KEY) if type(record) is dict else None
    return float(samples[-1][1]) if samples else evaluate_lr(schedule, step_count)
