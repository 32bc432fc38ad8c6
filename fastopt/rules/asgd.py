"""Averaged SGD."""

from typing import Any, Unpack

from fastopt._core.options import Options, Settings
from fastopt._core.rule import Slot
from fastopt._core.validation import LearningRate, NonNegative
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules._restrictions import check_averaging_options, disallow_row_updates

GOLDEN_RATIO = (5**0.5 - 1) / 2


class ASGD(Optimizer):
    """SGD with a decaying learning rate, which keeps the mean of its iterates after step `t0`.

    ```text
    p = (1 - lambd * eta) * p - eta * g         (eta starts at lr, and mu at 1)
    ax += mu * (p - ax)
    eta = lr / (1 + lambd * lr * t)^alpha       mu = 1 / max(1, t - t0)
    ```

    This is torch's form. The mean is the `ax` of [`opt.state`][fastopt.Optimizer.state]. Paper: Polyak and
    Juditsky (1992), *Acceleration of stochastic approximation by averaging*.
    """

    _kernel = "asgd"
    _slots = {"ax": Slot(exact=True, resized="at_parameter")}
    _scalar_state = {"eta": 0.0, "mu": 1.0}
    _supports_row_updates = staticmethod(disallow_row_updates)

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 1e-2,
        lambd: NonNegative = 1e-4,
        alpha: NonNegative = 0.75,
        t0: NonNegative = 1e6,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(params, lr=lr, lambd=lambd, alpha=alpha, t0=t0, **options)

    @staticmethod
    def _resolve_settings(settings: Settings) -> None:
        check_averaging_options("ASGD", settings)

    @staticmethod
    def _compute_scalars(settings: Settings, lr: float, step: int, eta: float, mu: float) -> dict[str, float]:
        step_size = lr if step == 1 else eta
        return {
            "step_size": step_size,
            "decay": 1.0 - settings.lambd * step_size,
            "average_weight": mu,
            # Without dither, a small `mu` would round every update of a float32 average to zero.
            "dither": step * GOLDEN_RATIO % 1 - 0.5 if mu < 2**-7 else 0.0,
            "eta": lr * (1.0 + settings.lambd * lr * step) ** -settings.alpha,
            "mu": 1.0 / max(1.0, step - settings.t0),
        }
