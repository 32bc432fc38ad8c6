"""The monitored metric of a run, which drives early stopping and `ReduceOnPlateau` schedules."""

import math
from collections.abc import Iterable, Iterator, Mapping

from fastopt._core.validation import (
    check_non_negative,
    make_choice_check,
    make_integer_check,
    make_optional_check,
)
from fastopt._optimizer.groups import ParamGroup
from fastopt._optimizer.optimizer import Optimizer
from fastopt.schedules import ReduceOnPlateau, Schedule
from fastopt.training.history import History


class Monitor:
    """Follows the metric `name` from epoch to epoch. The other arguments are those of `fit`."""

    def __init__(
        self,
        history: History,
        optimizer: Optimizer,
        name: str,
        mode: str | None,
        patience: int | None,
        min_delta: float,
    ) -> None:
        self.name = name
        self._history = history
        self._mode = make_choice_check("min", "max", None)("mode", mode) or _infer_mode(name, optimizer)
        self._patience = make_optional_check(make_integer_check(1))("patience", patience)
        self._min_delta = check_non_negative("min_delta", min_delta)
        find_plateau_schedules(optimizer.groups, name, self._mode)  # reject a wrong mode before training
        self._cost_at_last_improvement = math.inf

    def to_cost(self, value: float) -> float:
        """Return a number that is lower for a better `value`, and infinite if `value` is not finite."""
        if not math.isfinite(value):
            return math.inf
        return value if self._mode == "min" else -value

    def replay_history(self) -> dict[int, float]:
        """Process the model's earlier epochs, and return the cost of each that has a finite value."""
        epochs = list(enumerate(self._history.get(self.name, ())))[self._history._first_epoch :]
        for _, value in epochs:
            self._register_improvement(value)
        return {epoch: self.to_cost(value) for epoch, value in epochs if math.isfinite(value)}

    def update(self, metrics: Mapping[str, float], groups: Iterable[ParamGroup]) -> bool:
        """Process an epoch's `metrics`, and return whether to stop early."""
        if self.name not in metrics:
            raise ValueError(f"cannot monitor {self.name!r}: set monitor to one of {list(metrics)}")
        value, history = metrics[self.name], self._history
        for schedule in find_plateau_schedules(groups, self.name, self._mode):
            schedule.update(value)
        epoch_count = 0 if self._register_improvement(value) else history._epochs_without_improvement + 1
        should_stop = self._patience is not None and epoch_count >= self._patience
        history._epochs_without_improvement = epoch_count if self._patience and not should_stop else 0
        return should_stop

    def check_any_finite(self, groups: Iterable[ParamGroup], restore_best: bool) -> None:
        """Raise if the run's result depends on the metric, but no epoch has given a finite value of it."""
        if self._cost_at_last_improvement < math.inf:
            return
        if self._patience or restore_best or find_plateau_schedules(groups, self.name, self._mode):
            data_name = "validation" if self.name.startswith("val_") else "training"
            raise FloatingPointError(
                f"the monitored value {self.name!r} was NaN or infinite in every epoch, so no epoch can be "
                f"compared with another; check the {data_name} data for NaN and infinity, "
                "or lower the learning rate"
            )

    def _register_improvement(self, value: float) -> bool:
        """Return whether `value` improves by more than `min_delta`, and if so make it the reference."""
        cost = self.to_cost(value)
        if is_improvement := cost < self._cost_at_last_improvement - self._min_delta:
            self._cost_at_last_improvement = cost
        return is_improvement


def _infer_mode(name: str, optimizer: Optimizer) -> str:
    if name not in ("loss", "val_loss"):
        raise ValueError(f"monitor={name!r} needs mode='min' or mode='max'")
    return "max" if all(group.maximize for group in optimizer.groups) else "min"


def find_plateau_schedules(groups: Iterable[ParamGroup], metric_name: str, mode: str) -> set[ReduceOnPlateau]:
    """Return every `ReduceOnPlateau` in the groups' learning rates. Raise if one has another `mode`."""
    schedules = {
        schedule
        for group in groups
        if type(lr := group.lr) is not float
        for schedule in _iterate_plateau_schedules(lr)
    }
    for schedule in schedules:
        if schedule.mode != mode:
            raise ValueError(
                f"the ReduceOnPlateau has mode={schedule.mode!r}, but it receives {metric_name!r}, "
                f"whose mode is {mode!r}"
            )
    return schedules


def _iterate_plateau_schedules(lr: object) -> Iterator[ReduceOnPlateau]:
    if isinstance(lr, ReduceOnPlateau):
        yield lr
    elif isinstance(lr, Schedule | tuple):
        for child in lr if isinstance(lr, tuple) else vars(lr).values():
            yield from _iterate_plateau_schedules(child)
