"""State declarations and kernel scalars of the rules that keep moving averages of the gradient."""

from math import sqrt

from fastopt._core.options import Settings
from fastopt._core.rule import Slot

MOMENT_SLOTS = {"exp_avg": Slot(), "exp_avg_sq": Slot()}


def make_amsgrad_slots(flag_name: str) -> dict[str, Slot]:
    """Return both moments, and the running maximum that the hyperparameter `flag_name` enables."""
    # The maximum would retain the largest rounding error of a quantized second moment, so that is not
    # quantized.
    return {**MOMENT_SLOTS, "exp_avg_sq": Slot(exact=flag_name), "max_exp_avg_sq": Slot(when=flag_name)}


def compute_beta_scalars(beta1: float, beta2: float) -> dict[str, float]:
    return {"beta1": beta1, "one_minus_beta1": 1.0 - beta1, "beta2": beta2, "one_minus_beta2": 1.0 - beta2}


def compute_moment_constants(settings: Settings) -> dict[str, float]:
    return compute_beta_scalars(*settings.betas)


def compute_eps_constants(settings: Settings) -> dict[str, float]:
    """Place `eps` inside or outside the square root, according to `eps_in_sqrt`."""
    inner_eps, outer_eps = (settings.eps, 0.0) if settings.eps_in_sqrt else (0.0, settings.eps)
    return {"inner_eps": inner_eps, "outer_eps": outer_eps}


def compute_weight_decay_constants(settings: Settings) -> dict[str, float]:
    """Move decoupled weight decay from the shared stage into the rule's kernel."""
    return {"weight_decay": settings.weight_decay * settings.decoupled_weight_decay, "decoupled_decay": 0.0}


def compute_min_eps(tiny: float, square_weight: float, eps_in_sqrt: bool = False) -> float:
    """Return the smallest `eps` that dominates any gradient for which `square_weight * g²` underflows.

    `tiny` is the smallest normal number. Such a gradient adds nothing to the second moment, so only `eps`
    bounds its step.
    """
    return 8 * (tiny / square_weight if eps_in_sqrt else sqrt(tiny / square_weight))


def get_adam_min_eps(settings: Settings, tiny: float) -> float:
    return compute_min_eps(tiny, 1.0 - settings.betas[1])
