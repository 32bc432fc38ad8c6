"""Readers of what earlier releases of `fastopt.torch` stored in state dicts and pickles."""

from collections.abc import Callable, Mapping
from typing import Any, Self

FORMER_INT8_LOADER = "fastopt._adapters.torch.deferred.int8_state"
"""The function that rebuilds int8 state in format 2, which `weights_only=True` must allow by name."""


class ScheduledRate(float):
    """The `lr` of a group with a schedule, in pickled optimizers and ZeRO state dicts up to format 2."""

    schedule: Callable[[int], float]
    step_count: int

    def __new__(cls, lr: float, schedule: Callable[[int], float], step_count: int) -> Self:
        self = super().__new__(cls, lr)
        self.schedule, self.step_count = schedule, step_count
        return self

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (float(self), self.schedule, self.step_count)


def unwrap_values(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy in which each `{value: {}}` of format 2 is `value`.

    `torch.distributed.checkpoint` can reduce such a wrapper to `{}`, and the entry is then omitted.
    """
    return {name: _unwrap_value(value) for name, value in entries.items() if not _is_empty_dict(value)}


def _unwrap_value(value: object) -> object:
    if type(value) is dict and len(value) == 1:
        ((key, content),) = value.items()
        if _is_empty_dict(content):
            return key
    return value


def _is_empty_dict(value: object) -> bool:
    return type(value) is dict and not value


def upgrade_state_entry(entry: Mapping[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of one parameter's state in the current format."""
    upgraded = unwrap_values(entry)
    if "average_offset" in upgraded and "last_momentum" not in upgraded:  # a schedule-free rule
        upgraded["last_momentum"] = group["momentum"] if "momentum" in group else group["betas"][0]
    return upgraded
