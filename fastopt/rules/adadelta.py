"""Adadelta, which adapts the step size from past updates."""

from typing import Any, Unpack

from fastopt._core.options import Options, Settings
from fastopt._core.rule import Slot
from fastopt._core.validation import Fraction, LearningRate, Positive
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules._moments import compute_min_eps


class Adadelta(Optimizer):
    """Scales the gradient by the RMS of recent updates divided by the RMS of recent gradients.

    ```text
    v = rho * v + (1 - rho) * g²
    d = g * sqrt(a + eps) / sqrt(v + eps)
    a = rho * a + (1 - rho) * d²
    p -= lr * d
    ```

    torch, optax and Keras share this form, but Keras defaults to `lr=0.001` and `rho=0.95`. Paper: Zeiler
    (2012), *ADADELTA: an adaptive learning rate method*.
    """

    _kernel = "adadelta"
    _slots = {"square_avg": Slot(), "acc_delta": Slot()}

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 1.0,
        rho: Fraction = 0.9,
        eps: Positive = 1e-6,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(params, lr=lr, rho=rho, eps=eps, **options)

    @staticmethod
    def _compute_scalars(settings: Settings, lr: float, step: int) -> dict[str, float]:
        return {"step_size": lr}

    @staticmethod
    def _compute_constants(settings: Settings) -> dict[str, float]:
        return {"one_minus_rho": 1.0 - settings.rho}

    @staticmethod
    def _get_min_eps(settings: Settings, tiny: float) -> float:
        return compute_min_eps(tiny, 1.0 - settings.rho or 1.0, eps_in_sqrt=True)
