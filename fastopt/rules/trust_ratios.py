"""LAMB and LARS, which scale each array's update by a trust ratio."""

from math import sqrt
from typing import Any, Unpack

from fastopt._core.options import Options, Settings
from fastopt._core.phases import ArrayStep, Pass, Phases
from fastopt._core.rule import Slot
from fastopt._core.validation import Betas, Flag, Fraction, LearningRate, NonNegative, Positive
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules._moments import (
    MOMENT_SLOTS,
    compute_moment_constants,
    compute_weight_decay_constants,
    get_adam_min_eps,
)
from fastopt.rules._restrictions import disallow_row_updates


class LAMB(Optimizer):
    """Adam whose update of each array has `lr` times that array's norm, for very large batches.

    With `m`, `v`, `c1` and `c2` as in [`Adam`][fastopt.Adam]:

    ```text
    u = (m / c1) / (sqrt(v / c2 + eps_root) + eps) + weight_decay * p
    p -= lr * |p| / |u| * u                     (the ratio is 1 if either norm is 0)
    ```

    This is optax's form. `trust_ratio=False` leaves the ratio out, as is usual for a group of biases. Paper:
    You et al. (2020), *Large batch optimization for deep learning: training BERT in 76 minutes*.
    """

    _slots = MOMENT_SLOTS
    _option_defaults = {"decoupled_weight_decay": True}
    _get_min_eps = staticmethod(get_adam_min_eps)
    _supports_row_updates = staticmethod(disallow_row_updates)

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Positive = 1e-6,
        *,
        eps_root: NonNegative = 0.0,
        trust_ratio: Flag = True,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(
            params, lr=lr, betas=betas, eps=eps, eps_root=eps_root, trust_ratio=trust_ratio, **options
        )

    @staticmethod
    def _compute_constants(settings: Settings) -> dict[str, float]:
        return compute_moment_constants(settings) | compute_weight_decay_constants(settings)

    @staticmethod
    def _generate_passes(array: ArrayStep) -> Phases:
        beta1, beta2 = array.settings.betas
        scalars = {
            "exp_avg_scale": 1.0 / (1.0 - beta1**array.t),
            "exp_avg_sq_scale": 1.0 / (1.0 - beta2**array.t),
        }
        step_size = array.lr
        if array.settings.trust_ratio:
            param_norm_sq, direction_norm_sq = yield Pass("lamb_norms", scalars)
            if param_norm_sq and direction_norm_sq:
                step_size *= sqrt(param_norm_sq / direction_norm_sq)
        return Pass("lamb", {**scalars, "step_size": step_size})


class LARS(Optimizer):
    """SGD with momentum whose gradient is scaled to each array's norm, for very large batches.

    ```text
    r = trust_coefficient * |p| / (|g| + eps)   (1 if either norm is 0)
    u = momentum * u - lr * r * g
    p += u                                      (nesterov: p += momentum * u - lr * r * g)
    ```

    This is optax's form, in which `g` includes the weight decay. `trust_ratio=False` sets `r = 1`, as is
    usual for a group of biases. While `momentum` is 0, `u` is not stored. Paper: You, Gitman and Ginsburg
    (2017), *Large batch training of convolutional networks*.
    """

    _slots = {"momentum_buffer": Slot(when="momentum")}
    _supports_row_updates = staticmethod(disallow_row_updates)

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 1.0,
        momentum: Fraction = 0.9,
        *,
        trust_coefficient: Positive = 1e-3,
        eps: NonNegative = 0.0,
        nesterov: Flag = False,
        trust_ratio: Flag = True,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(
            params,
            lr=lr,
            momentum=momentum,
            trust_coefficient=trust_coefficient,
            eps=eps,
            nesterov=nesterov,
            trust_ratio=trust_ratio,
            **options,
        )

    @staticmethod
    def _get_min_eps(settings: Settings, tiny: float) -> float:
        return 0.0

    @staticmethod
    def _generate_passes(array: ArrayStep) -> Phases:
        settings, step_size = array.settings, array.lr
        if settings.trust_ratio:
            param_norm_sq, grad_norm_sq = yield Pass("norms")
            if param_norm_sq and grad_norm_sq:
                step_size *= (
                    settings.trust_coefficient * sqrt(param_norm_sq) / (sqrt(grad_norm_sq) + settings.eps)
                )
        scalars = {
            # The buffer includes the step size, so the kernel adds it to the parameter unscaled.
            "step_size": -1.0 if settings.momentum else step_size,
            "grad_weight": -step_size,
            "nesterov_grad_weight": -step_size,
        }
        return Pass("sgd", scalars)
