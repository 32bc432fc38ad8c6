"""The options that all optimizers share, with their defaults and validators."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from fastopt._core import validation
from fastopt._core.dtypes import Array


class Settings(SimpleNamespace):
    """The validated hyperparameters and options of one parameter group.

    The fields below exist for every update rule; `Options` describes them. A rule's own hyperparameters, such
    as `betas`, are further attributes. `vars(settings)` returns all of them.
    """

    lr: float | Callable[[int], float]
    nonfinite: Literal["raise", "skip"]
    clip_norm: float | None
    clip_value: float | None
    maximize: bool
    weight_decay: float
    decoupled_weight_decay: bool
    lr_scale: float | Array
    bounds: tuple[float | Array | None, float | Array | None] | None
    ema_decay: float | None
    state_dtype: Literal["bfloat16", "int8"] | None
    param_rounding: Literal["compensated", "stochastic"]
    seed: int


class Options(TypedDict, total=False):
    """Keyword arguments of every optimizer, in the order in which they are applied.

    Attributes:
        nonfinite: How to handle a gradient element that is NaN, infinite or too large to square.
            `"raise"` (the default) leaves those elements as they were, updates the others, and raises
            `FloatingPointError`. `"skip"` changes nothing and counts the step in `skipped_steps`.
            With `clip_norm`, nothing is updated in either mode.
        clip_norm: Scale all gradients so that their joint L2 norm is at most this.
        clip_value: Limit each gradient element to this magnitude.
        maximize: Ascend instead of descending.
        weight_decay: Add `weight_decay * p` to the gradient.
        decoupled_weight_decay: Multiply `p` by `1 - lr * weight_decay` instead.
        lr_scale: A factor for the learning rate: a number, or an array that scales each element's update.
        bounds: `(low, high)`, into which parameters are projected after the update. Each is a number, an
            array or None. Arrays here and in `lr_scale` are copied, and broadcast to each parameter.
            For a 16-bit parameter, the bounds are rounded inward to representable numbers.
        ema_decay: Keep `ema_params`, an exponential moving average (EMA) of the parameters.
        state_dtype: `"bfloat16"` or `"int8"` stores the rule's state in 16 or 8 bits, with stochastic
            rounding.
        param_rounding: How a 16-bit parameter keeps small updates. `"compensated"` (the default) keeps a
            16-bit compensation term, and matches the float32 run. `"stochastic"` needs no memory.
        seed: The seed of stochastic rounding.
    """

    nonfinite: Literal["raise", "skip"]
    clip_norm: float | None
    clip_value: float | None
    maximize: bool
    weight_decay: float
    decoupled_weight_decay: bool
    lr_scale: ArrayLike
    bounds: tuple[ArrayLike | None, ArrayLike | None] | None
    ema_decay: float | None
    state_dtype: Literal["bfloat16", "int8"] | None
    param_rounding: Literal["compensated", "stochastic"]
    seed: int


_DEFAULTS_AND_CHECKS: dict[str, tuple[object, validation.Check]] = {
    "nonfinite": ("raise", validation.make_choice_check("raise", "skip")),
    "clip_norm": (None, validation.make_optional_check(validation.check_limit)),
    "clip_value": (None, validation.make_optional_check(validation.check_limit)),
    "maximize": (False, validation.check_bool),
    "weight_decay": (0.0, validation.check_non_negative),
    "decoupled_weight_decay": (False, validation.check_bool),
    "lr_scale": (1.0, validation.check_lr_scale),
    "bounds": (None, validation.make_optional_check(validation.check_bounds)),
    "ema_decay": (None, validation.make_optional_check(validation.check_fraction)),
    "state_dtype": (None, validation.make_choice_check(None, "bfloat16", "int8")),
    "param_rounding": ("compensated", validation.make_choice_check("compensated", "stochastic")),
    "seed": (0, validation.check_seed),
}
OPTION_DEFAULTS = {name: default for name, (default, _) in _DEFAULTS_AND_CHECKS.items()}
OPTION_CHECKS = {name: check for name, (_, check) in _DEFAULTS_AND_CHECKS.items()}

OPTIMIZER_WIDE_OPTIONS = ("nonfinite", "clip_norm")
"""Options that cannot differ between groups."""


def check_group_overrides(overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the hyperparameters of a `Group`, or raise if one applies to the whole optimizer."""
    for name in OPTIMIZER_WIDE_OPTIONS:
        if name in overrides:
            raise TypeError(f"{name} applies to the whole optimizer, so a Group cannot set it")
    return overrides


def are_values_equal(first: Any, second: Any) -> bool:
    """Return whether two values of a hyperparameter are equal, arrays included."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(are_values_equal, first, second))
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return np.array_equal(first, second)
    return bool(first is second or first == second)
