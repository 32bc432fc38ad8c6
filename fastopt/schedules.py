"""Learning-rate schedules: picklable callables of the step count, for any optimizer's `lr`.

Step 0 is the first step. All lengths count optimizer steps, not epochs. Values are those of the named
`torch.optim.lr_scheduler` class when it is stepped after every optimizer step.

Examples:
    >>> lr = fastopt.schedules.Warmup(fastopt.schedules.Cosine(0.1, total_steps=100), steps=10)
    >>> [round(lr(step), 3) for step in (0, 5, 10, 60, 110)]
    [0.0, 0.05, 0.1, 0.05, 0.0]
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Literal

from fastopt._core import validation
from fastopt._core.rule import evaluate_lr
from fastopt._core.validation import LearningRate


def _make_step_count_check(minimum: int) -> validation.Check:
    """Return a validator that also accepts integral floats, such as `1e4` or `0.1 * total_steps`."""

    def check_step_count(name: str, value: object) -> int:
        if isinstance(value, float) and math.isfinite(value) and math.isclose(value, round(value)):
            value = round(value)
        return validation.check_integer(name, value, minimum)

    return check_step_count


_check_positive_count, _check_count = _make_step_count_check(1), _make_step_count_check(0)


def _check_counts(name: str, values: Iterable[object]) -> tuple[int, ...]:
    if not hasattr(values, "__iter__"):
        raise TypeError(f"{name} must be a list of step counts, not {values!r}")
    return tuple(_check_count(f"each of {name}", value) for value in values)


def _check_lrs(name: str, values: Iterable[object]) -> tuple[LearningRate, ...]:
    return tuple(validation.check_lr(f"each of {name}", value) for value in values)


_VALIDATORS_BY_FIELD: dict[str, validation.Check] = {
    **dict.fromkeys(
        ["lr", "end_lr", "min_lr", "max_lr", "rate", "power", "gamma", "threshold"],
        validation.check_non_negative,
    ),
    **dict.fromkeys(
        ["step_size", "total_steps", "period", "period_factor", "steps_up"], _check_positive_count
    ),
    **dict.fromkeys(["steps", "patience", "cooldown", "bad_updates", "cooldown_left"], _check_count),
    **dict.fromkeys(["div_factor", "final_div_factor"], validation.check_positive),
    **dict.fromkeys(["milestones", "boundaries"], _check_counts),
    **dict.fromkeys(["pct_start", "start_factor"], validation.check_fraction),
    "factor": validation.check_decay,
    "steps_down": validation.make_optional_check(_check_positive_count),
    "best": validation.make_optional_check(validation.check_number),
    "schedule": validation.check_lr,
    "schedules": _check_lrs,
    "policy": validation.make_choice_check("triangular", "triangular2", "exp_range"),
    "anneal": validation.make_choice_check("cos", "linear"),
    "mode": validation.make_choice_check("min", "max"),
    "threshold_mode": validation.make_choice_check("rel", "abs"),
}


@dataclass(frozen=True)
class Schedule:
    """The base class of the schedules that a checkpoint can serialize."""

    def __post_init__(self) -> None:
        for name in _VALIDATORS_BY_FIELD.keys() & {schedule_field.name for schedule_field in fields(self)}:
            vars(self)[name] = _VALIDATORS_BY_FIELD[name](name, getattr(self, name))

    def __call__(self, step: int) -> float:
        raise NotImplementedError

    @property
    def nominal_lr(self) -> float:
        """The value that the schedule warms up to or decays from, and AdaBound's default `base_lr`."""
        return self(0)


def _get_nominal_lr(lr: LearningRate) -> float:
    return lr.nominal_lr if isinstance(lr, Schedule) else evaluate_lr(lr, 0)


def _interpolate_linear(start: float, end: float, progress: float) -> float:
    return start * (1 - progress) + end * progress


def _interpolate_cosine(start: float, end: float, progress: float) -> float:
    return _interpolate_linear(start, end, (1 - math.cos(math.pi * progress)) / 2)


@dataclass(frozen=True)
class Step(Schedule):
    """Multiply by `gamma` every `step_size` steps (`StepLR`)."""

    lr: float
    step_size: int
    gamma: float = 0.1

    def __call__(self, step: int) -> float:
        return self.lr * self.gamma ** (step // self.step_size)


@dataclass(frozen=True)
class MultiStep(Schedule):
    """Multiply by `gamma` at each of the `milestones` (`MultiStepLR`)."""

    lr: float
    milestones: Sequence[int]
    gamma: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["milestones"] = tuple(sorted(self.milestones))

    def __call__(self, step: int) -> float:
        return self.lr * self.gamma ** bisect_right(self.milestones, step)


@dataclass(frozen=True)
class Exponential(Schedule):
    """`lr * gamma ** step` (`ExponentialLR`)."""

    lr: float
    gamma: float

    def __call__(self, step: int) -> float:
        return self.lr * self.gamma**step


@dataclass(frozen=True)
class Polynomial(Schedule):
    """Decay from `lr` to `end_lr` as `(1 - step / total_steps) ** power`, then hold (`PolynomialLR`)."""

    lr: float
    total_steps: int
    power: float = 1.0
    end_lr: float = 0.0

    def __call__(self, step: int) -> float:
        return _interpolate_linear(self.end_lr, self.lr, (1 - min(step / self.total_steps, 1)) ** self.power)

    @property
    def nominal_lr(self) -> float:
        return max(self.lr, self.end_lr)


@dataclass(frozen=True)
class Linear(Polynomial):
    """Interpolate linearly from `lr` to `end_lr`, then hold (`LinearLR`)."""

    power: float = field(default=1.0, init=False, repr=False)


@dataclass(frozen=True)
class InverseTime(Schedule):
    """`lr / (1 + rate * step) ** power`. With `rate=1, power=0.5` this is `lr / sqrt(t)`."""

    lr: float
    rate: float = 1.0
    power: float = 1.0

    def __call__(self, step: int) -> float:
        return self.lr / math.pow(1 + self.rate * step, self.power)


@dataclass(frozen=True)
class Cosine(Schedule):
    """Anneal from `lr` to `min_lr` along half a cosine period (`CosineAnnealingLR`).

    After `total_steps` it stays at `min_lr`, whereas torch's rises again.
    """

    lr: float
    total_steps: int
    min_lr: float = 0.0

    def __call__(self, step: int) -> float:
        return _interpolate_cosine(self.lr, self.min_lr, min(step / self.total_steps, 1))


@dataclass(frozen=True)
class WarmRestarts(Schedule):
    """Repeat `Cosine`, scaling each period by `period_factor` (`CosineAnnealingWarmRestarts`)."""

    lr: float
    period: int
    period_factor: int = 1
    min_lr: float = 0.0

    def __call__(self, step: int) -> float:
        period = self.period
        while self.period_factor > 1 and step >= period:
            step, period = step - period, period * self.period_factor
        return _interpolate_cosine(self.lr, self.min_lr, step % period / period)


@dataclass(frozen=True)
class Cyclic(Schedule):
    """Cycle linearly between `min_lr` and `max_lr` (`CyclicLR` with `cycle_momentum=False`).

    `steps_down` defaults to `steps_up`. The policy `"triangular2"` halves the amplitude with each cycle, and
    `"exp_range"` scales it by `gamma ** step`.
    """

    min_lr: float
    max_lr: float
    steps_up: int
    steps_down: int | None = None
    policy: Literal["triangular", "triangular2", "exp_range"] = "triangular"
    gamma: float = 1.0

    def __call__(self, step: int) -> float:
        steps_up, steps_down = self.steps_up, self.steps_down or self.steps_up
        cycle, position = divmod(step, steps_up + steps_down)
        amplitude = (
            position / steps_up if position <= steps_up else (steps_up + steps_down - position) / steps_down
        )
        if self.policy == "triangular2":
            amplitude *= 0.5**cycle
        elif self.policy == "exp_range":
            amplitude *= self.gamma**step
        return _interpolate_linear(self.min_lr, self.max_lr, amplitude)

    @property
    def nominal_lr(self) -> float:
        return self.max_lr


@dataclass(frozen=True)
class OneCycle(Schedule):
    """Rise to `max_lr` over the fraction `pct_start` of the run, then anneal (`OneCycleLR`).

    It starts at `max_lr / div_factor` and ends `final_div_factor` times lower. After `total_steps` it holds
    that value, whereas torch's raises an error. It does not cycle the momentum.
    """

    max_lr: float
    total_steps: int
    pct_start: float = 0.3
    div_factor: float = 25.0
    final_div_factor: float = 1e4
    anneal: Literal["cos", "linear"] = "cos"

    def __call__(self, step: int) -> float:
        initial_lr = self.max_lr / self.div_factor
        final_lr = initial_lr / self.final_div_factor
        peak_step, last_step = self.pct_start * self.total_steps - 1, self.total_steps - 1
        interpolate = _interpolate_cosine if self.anneal == "cos" else _interpolate_linear
        if step < peak_step:
            return interpolate(initial_lr, self.max_lr, step / peak_step)
        if step > last_step:
            return final_lr
        return (
            interpolate(self.max_lr, final_lr, (step - peak_step) / (last_step - peak_step))
            if last_step > peak_step
            else self.max_lr
        )

    @property
    def nominal_lr(self) -> float:
        return self.max_lr


@dataclass(frozen=True)
class Warmup(Schedule):
    """Increase linearly for `steps` steps, then start `schedule`, which may be a number.

    The warmup starts at `start_factor` times the schedule's first value (`LinearLR` in a `SequentialLR`).
    """

    schedule: LearningRate
    steps: int
    start_factor: float = 0.0

    def __call__(self, step: int) -> float:
        if step >= self.steps:
            return evaluate_lr(self.schedule, step - self.steps)
        return evaluate_lr(self.schedule, 0) * _interpolate_linear(self.start_factor, 1, step / self.steps)

    @property
    def nominal_lr(self) -> float:
        return _get_nominal_lr(self.schedule)


@dataclass(frozen=True)
class Join(Schedule):
    """Switch to the next of `schedules` at each of the `boundaries` (`SequentialLR`).

    Each schedule counts from its own start, and may be a number.
    """

    schedules: Sequence[LearningRate]
    boundaries: Sequence[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.boundaries) != len(self.schedules) - 1:
            raise ValueError(
                f"boundaries must have length len(schedules) - 1 = {len(self.schedules) - 1}, "
                f"not {len(self.boundaries)}"
            )
        if list(self.boundaries) != sorted(self.boundaries):
            raise ValueError(f"boundaries must be in ascending order, not {self.boundaries}")

    def __call__(self, step: int) -> float:
        index = bisect_right(self.boundaries, step)
        return evaluate_lr(self.schedules[index], step - (self.boundaries[index - 1] if index else 0))

    @property
    def nominal_lr(self) -> float:
        return max(map(_get_nominal_lr, self.schedules))


@dataclass(frozen=True, eq=False)
class ReduceOnPlateau(Schedule):
    """Multiply by `factor` when a metric has not improved for over `patience` updates (`ReduceLROnPlateau`).

    Call `update` with the metric, usually once an epoch. An improvement must exceed `threshold`, as a
    fraction of the best value's magnitude (`"rel"`) or as a difference (`"abs"`). After a reduction,
    `cooldown` updates are ignored. Unlike torch's, it also applies reductions smaller than 1e-8, and handles
    a negative metric.

    Loading a checkpoint restores this object in place, so a reference to it stays valid.
    """

    lr: float
    mode: Literal["min", "max"] = "min"
    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4
    threshold_mode: Literal["rel", "abs"] = "rel"
    cooldown: int = 0
    min_lr: float = 0.0
    best: float | None = field(default=None, init=False)
    bad_updates: int = field(default=0, init=False, repr=False)
    cooldown_left: int = field(default=0, init=False, repr=False)

    # Instances are mutable and may receive different metrics, so they compare by identity.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __call__(self, step: int) -> float:
        return self.lr

    def update(self, metric: float) -> None:
        """Record the metric. A non-finite value counts as no improvement."""
        metric = validation.check_number("metric", metric)
        progress = vars(self)  # The dataclass is frozen so that only this method changes it.
        if self._is_improvement(metric):
            progress.update(best=metric, bad_updates=0)
        else:
            progress["bad_updates"] += 1
        if self.cooldown_left:
            progress.update(cooldown_left=self.cooldown_left - 1, bad_updates=0)
        if self.bad_updates > self.patience:
            lr = min(self.lr, max(self.lr * self.factor, self.min_lr))
            progress.update(lr=lr, cooldown_left=self.cooldown, bad_updates=0)

    def _is_improvement(self, metric: float) -> bool:
        if self.best is None or not math.isfinite(metric):
            return math.isfinite(metric)
        margin = self.threshold * (abs(self.best) if self.threshold_mode == "rel" else 1)
        return metric < self.best - margin if self.mode == "min" else metric > self.best + margin
