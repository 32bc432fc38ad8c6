"""Restrictions on gradients and options that several rules share."""

from fastopt._core.dtypes import Shape
from fastopt._core.options import Settings


def disallow_row_updates(settings: Settings, shape: Shape) -> bool:
    """Implement `_supports_row_updates` for a rule that must update every element on every step."""
    return False


def check_averaging_options(rule_name: str, settings: Settings) -> None:
    """Reject the options that modify a parameter after the kernel has averaged it."""
    if settings.bounds is not None or not isinstance(settings.lr_scale, float):
        option = "an array as lr_scale" if settings.bounds is None else "bounds"
        raise ValueError(
            f"{rule_name} does not support {option}, because its average would not reflect them; "
            "use Adam or SGD with ema_decay"
        )
