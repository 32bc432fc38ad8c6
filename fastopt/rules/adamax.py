"""Adamax, the infinity-norm variant of Adam."""

from typing import Any, Unpack

from fastopt._core.options import Options, Settings
from fastopt._core.rule import Slot
from fastopt._core.validation import Betas, LearningRate, Positive
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules._moments import compute_moment_constants


class Adamax(Optimizer):
    """Adam with a decaying maximum of the gradient's magnitude as the denominator.

    ```text
    m = b1 * m + (1 - b1) * g
    u = max(b2 * u, |g| + eps)
    p -= lr / (1 - b1^t) * m / u
    ```

    This is the form of torch and optax; Keras adds `eps` after taking the maximum. Paper: section 7 of
    Kingma and Ba (2015), *Adam: a method for stochastic optimization*.
    """

    _kernel = "adamax"
    _slots = {"exp_avg": Slot(), "exp_inf": Slot()}
    _compute_constants = staticmethod(compute_moment_constants)

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: Positive = 1e-8,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(params, lr=lr, betas=betas, eps=eps, **options)

    @staticmethod
    def _compute_scalars(settings: Settings, lr: float, step: int) -> dict[str, float]:
        return {"step_size": lr / (1.0 - settings.betas[0] ** step)}
