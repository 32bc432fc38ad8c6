"""Rectified Adam."""

from math import sqrt
from typing import Any, Unpack

from fastopt._core.options import Options, Settings
from fastopt._core.validation import Betas, LearningRate, Positive
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules._moments import MOMENT_SLOTS, compute_moment_constants, get_adam_min_eps


class RAdam(Optimizer):
    """Adam with built-in warmup: plain momentum until the variance estimate is usable, then a rectified step.

    With `m`, `v`, `c1` and `c2` as in [`Adam`][fastopt.Adam]:

    ```text
    R = 2 / (1 - b2) - 1                        r = R - 2 * t * b2^t / c2
    r <= 5:  p -= lr * m / c1
    r > 5:   p -= lr * m / c1 * sqrt((r - 4) (r - 2) R / ((R - 4) (R - 2) r)) * sqrt(c2) / (sqrt(v) + eps)
    ```

    This is torch's form; optax adds `eps` to `sqrt(v / c2)`. Paper: Liu et al. (2020), *On the variance of
    the adaptive learning rate and beyond*.
    """

    _kernel = "adam"
    _slots = MOMENT_SLOTS
    _compute_constants = staticmethod(compute_moment_constants)
    _get_min_eps = staticmethod(get_adam_min_eps)

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Positive = 1e-8,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(params, lr=lr, betas=betas, eps=eps, **options)

    @staticmethod
    def _compute_scalars(settings: Settings, lr: float, step: int) -> dict[str, float]:
        beta1, beta2 = settings.betas
        step_size = lr / (1.0 - beta1**step)
        bias_correction2 = 1.0 - beta2**step
        rho_inf = 2.0 / (1.0 - beta2) - 1.0
        rho = rho_inf - 2.0 * step * beta2**step / bias_correction2
        if rho <= 5.0:
            return {"rms_scale": 0.0, "eps": 1.0, "step_size": step_size}  # This makes the denominator 1.
        step_size *= sqrt(
            bias_correction2 * (rho - 4.0) * (rho - 2.0) * rho_inf / ((rho_inf - 4.0) * (rho_inf - 2.0) * rho)
        )
        return {"rms_scale": 1.0, "step_size": step_size}
