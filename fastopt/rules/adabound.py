"""AdaBound and AMSBound, which clip Adam's per-element step size."""

from math import sqrt
from typing import Any, Unpack

from fastopt._core.options import Options, Settings
from fastopt._core.rule import evaluate_lr
from fastopt._core.validation import Betas, Flag, LearningRate, NonNegative, OptionalPositive, Positive
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules._moments import compute_moment_constants, get_adam_min_eps, make_amsgrad_slots

DEFAULT_LR = 1e-3


class AdaBound(Optimizer):
    """Adam whose per-element step size is clipped to bounds that converge to `final_lr`, ending as SGD.

    With `m`, `v`, `c1` and `c2` as in [`Adam`][fastopt.Adam]:

    ```text
    f = final_lr * lr / base_lr
    low = f * (1 - 1 / (gamma * t + 1))         high = f * (1 + 1 / (gamma * t))
    p -= m * clip(lr * sqrt(c2) / c1 / (sqrt(v) + eps), low, high)
    ```

    Both bounds scale with `lr`. `base_lr` is the learning rate at which `final_lr` applies unscaled, and is
    saved with the state. It defaults to `lr` at construction: `nominal_lr` for a schedule of
    `fastopt.schedules`, the value at step 0 for another function, and 0.001 if that is 0. Pass it if you
    implement warmup by assigning `lr`. Results are those of the authors' `adabound` package. Paper: Luo et
    al. (2019), *Adaptive gradient methods with dynamic bound of learning rate*.
    """

    _kernel = "adabound"
    _slots = make_amsgrad_slots("amsbound")
    _compute_constants = staticmethod(compute_moment_constants)
    _get_min_eps = staticmethod(get_adam_min_eps)

    def __init__(
        self,
        params: Any,
        lr: LearningRate = DEFAULT_LR,
        betas: Betas = (0.9, 0.999),
        final_lr: NonNegative = 0.1,
        gamma: Positive = 1e-3,
        eps: Positive = 1e-8,
        *,
        amsbound: Flag = False,
        base_lr: OptionalPositive = None,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(
            params,
            lr=lr,
            betas=betas,
            final_lr=final_lr,
            gamma=gamma,
            eps=eps,
            amsbound=amsbound,
            base_lr=base_lr,
            **options,
        )

    @staticmethod
    def _resolve_settings(settings: Settings) -> None:
        if settings.base_lr is None:
            settings.base_lr = (
                getattr(settings.lr, "nominal_lr", None) or evaluate_lr(settings.lr, 0) or DEFAULT_LR
            )

    @staticmethod
    def _compute_scalars(settings: Settings, lr: float, step: int) -> dict[str, float]:
        beta1, beta2 = settings.betas
        step_size = lr * sqrt(1.0 - beta2**step) / (1.0 - beta1**step)
        final_lr = settings.final_lr * lr / settings.base_lr
        progress = settings.gamma * step
        return {
            "rms_scale": 1.0,
            "step_size": step_size,
            "min_step_size": final_lr - final_lr / (progress + 1.0),
            "max_step_size": final_lr + final_lr / progress,
        }


class AMSBound(AdaBound):
    """[`AdaBound`][fastopt.AdaBound] over the running maximum of `v`, as in [`AMSGrad`][fastopt.AMSGrad]."""

    def __init__(
        self,
        params: Any,
        lr: LearningRate = DEFAULT_LR,
        betas: Betas = (0.9, 0.999),
        final_lr: NonNegative = 0.1,
        gamma: Positive = 1e-3,
        eps: Positive = 1e-8,
        *,
        amsbound: Flag = True,
        base_lr: OptionalPositive = None,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(
            params,
            lr=lr,
            betas=betas,
            final_lr=final_lr,
            gamma=gamma,
            eps=eps,
            amsbound=amsbound,
            base_lr=base_lr,
            **options,
        )
