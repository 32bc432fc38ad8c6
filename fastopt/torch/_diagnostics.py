"""Read-only entries of `param_groups` that scripts log, named as in the rules' reference packages."""

from collections.abc import Callable

from fastopt._core.state import State
from fastopt._optimizer.interface import RuleDescription
from fastopt.rules import Prodigy, ScheduleFreeAdamW, ScheduleFreeSGD
from fastopt.torch._groups import ParamGroup, to_core_value

type DiagnosticsFunction = Callable[[RuleDescription, ParamGroup, State | None, int], dict[str, float]]
"""`(rule, group, core, step_count)` -> the group's entries. `core` is None before the first step."""


def get_diagnostics_function(rule: RuleDescription) -> DiagnosticsFunction | None:
    """Return the function that computes the rule's entries, or None if it has none."""
    if issubclass(rule.optimizer_class, Prodigy):
        return _compute_prodigy_entries
    if issubclass(rule.optimizer_class, ScheduleFreeSGD | ScheduleFreeAdamW):
        return _compute_schedule_free_entries
    return None


def _compute_prodigy_entries(
    rule: RuleDescription, group: ParamGroup, core: State | None, step_count: int
) -> dict[str, float]:
    scalars = dict(rule.scalar_state)
    if core is not None:
        values = core.engine.scalar_state[core.engine.steps.argmax()].tolist()
        scalars = dict(zip(scalars, values, strict=True))
    d0 = to_core_value(group["d0"])  # the core stores 0 for it
    return {"d": scalars["d"] or d0, "d_max": scalars["d_max"] or d0, "k": step_count}


def _compute_schedule_free_entries(
    rule: RuleDescription, group: ParamGroup, core: State | None, step_count: int
) -> dict[str, float]:
    if core is None:
        return {"scheduled_lr": 0.0, "k": step_count}
    lr, warmup_steps = float(group["lr"]), group["warmup_steps"]
    return {
        "scheduled_lr": lr * step_count / warmup_steps if step_count < warmup_steps else lr,
        "k": step_count,
    }
