"""NAdam, which is Adam with Nesterov momentum."""

from math import sqrt
from typing import Any, Unpack

from fastopt._core.options import Options, Settings
from fastopt._core.validation import Betas, LearningRate, NonNegative, Positive
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules._moments import MOMENT_SLOTS, compute_moment_constants, get_adam_min_eps


class NAdam(Optimizer):
    """Adam with Nesterov momentum and a warmup of the momentum coefficient.

    With `m`, `v` and `c2` as in [`Adam`][fastopt.Adam]:

    ```text
    mu(t) = b1 * (1 - 0.96^(t * momentum_decay) / 2)        P(t) = mu(1) * ... * mu(t)
    p -= lr * ((1 - mu(t)) * g / (1 - P(t)) + mu(t + 1) * m / (1 - P(t + 1))) / (sqrt(v / c2) + eps)
    ```

    This is torch's form. optax's `nadam` has a constant momentum, so its results differ. Paper: Dozat
    (2016), *Incorporating Nesterov momentum into Adam*.
    """

    _kernel = "nadam"
    _slots = MOMENT_SLOTS
    _compute_constants = staticmethod(compute_moment_constants)
    _get_min_eps = staticmethod(get_adam_min_eps)
    _scalar_state = {"mu_product": 1.0}

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: Positive = 1e-8,
        *,
        momentum_decay: NonNegative = 4e-3,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(params, lr=lr, betas=betas, eps=eps, momentum_decay=momentum_decay, **options)

    @staticmethod
    def _compute_scalars(settings: Settings, lr: float, step: int, mu_product: float) -> dict[str, float]:
        beta1, beta2 = settings.betas
        mu = beta1 * (1.0 - 0.5 * 0.96 ** (step * settings.momentum_decay))
        next_mu = beta1 * (1.0 - 0.5 * 0.96 ** ((step + 1) * settings.momentum_decay))
        mu_product *= mu
        return {
            "rms_scale": 1.0 / sqrt(1.0 - beta2**step),
            "grad_step_size": lr * (1.0 - mu) / (1.0 - mu_product),
            "step_size": lr * next_mu / (1.0 - mu_product * next_mu),
            "mu_product": mu_product,
        }
