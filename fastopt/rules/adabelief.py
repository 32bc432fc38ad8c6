"""AdaBelief, a variant of Adam that normalizes by the gradient's variance."""

from math import sqrt
from typing import Any, Unpack

from fastopt._core.options import Options, Settings
from fastopt._core.rule import Slot
from fastopt._core.validation import Betas, LearningRate, NonNegative, Positive
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules._moments import compute_moment_constants, get_adam_min_eps


class AdaBelief(Optimizer):
    """Adam that normalizes by the gradient's variance around its momentum instead of its second moment.

    With `m`, `c1` and `c2` as in [`Adam`][fastopt.Adam]:

    ```text
    s = b2 * s + (1 - b2) * (g - m)² + eps_root
    p -= lr * (m / c1) / (sqrt(s / c2) + eps)
    ```

    This is optax's form and its defaults; torch has no such rule. Paper: Zhuang et al. (2020), *AdaBelief
    optimizer: adapting stepsizes by the belief in observed gradients*.
    """

    _kernel = "adabelief"
    _slots = {"exp_avg": Slot(), "exp_avg_var": Slot()}
    _compute_constants = staticmethod(compute_moment_constants)

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Positive = 1e-16,
        eps_root: NonNegative = 1e-16,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(params, lr=lr, betas=betas, eps=eps, eps_root=eps_root, **options)

    @staticmethod
    def _compute_scalars(settings: Settings, lr: float, step: int) -> dict[str, float]:
        beta1, beta2 = settings.betas
        return {"rms_scale": 1.0 / sqrt(1.0 - beta2**step), "step_size": lr / (1.0 - beta1**step)}

    @staticmethod
    def _get_min_eps(settings: Settings, tiny: float) -> float:
        return tiny if settings.eps_root >= 64 * tiny else get_adam_min_eps(settings, tiny)
