"""Adam and its variants AdamW and AMSGrad."""

from math import sqrt
from typing import Any, Unpack

from fastopt._core.options import Options, Settings
from fastopt._core.validation import Betas, Flag, LearningRate, Positive
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules._moments import compute_moment_constants, get_adam_min_eps, make_amsgrad_slots


class Adam(Optimizer):
    """Momentum divided by the root of a moving average of squared gradients, both corrected for bias.

    ```text
    m = b1 * m + (1 - b1) * g                   c1 = 1 - b1^t
    v = b2 * v + (1 - b2) * g²                  c2 = 1 - b2^t
    p -= lr * (m / c1) / (sqrt(v / c2) + eps)
    ```

    This is the form of torch and optax. `eps_hat=True` gives that of Keras, scikit-learn and torch's
    `SparseAdam`: `p -= lr * sqrt(c2) / c1 * m / (sqrt(v) + eps)`. `bias_correction=False` sets
    `c1 = c2 = 1`. For `amsgrad` see [`AMSGrad`][fastopt.AMSGrad]. Paper: Kingma and Ba (2015), *Adam: a
    method for stochastic optimization*.
    """

    _kernel = "adam"
    _slots = make_amsgrad_slots("amsgrad")
    _compute_constants = staticmethod(compute_moment_constants)
    _get_min_eps = staticmethod(get_adam_min_eps)

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Positive = 1e-8,
        *,
        amsgrad: Flag = False,
        eps_hat: Flag = False,
        bias_correction: Flag = True,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            amsgrad=amsgrad,
            eps_hat=eps_hat,
            bias_correction=bias_correction,
            **options,
        )

    @staticmethod
    def _compute_scalars(settings: Settings, lr: float, step: int) -> dict[str, float]:
        beta1, beta2 = settings.betas
        bias_correction1 = 1.0 - beta1**step if settings.bias_correction else 1.0
        bias_correction2_sqrt = sqrt(1.0 - beta2**step) if settings.bias_correction else 1.0
        if settings.eps_hat:
            return {"rms_scale": 1.0, "step_size": lr * bias_correction2_sqrt / bias_correction1}
        return {"rms_scale": 1.0 / bias_correction2_sqrt, "step_size": lr / bias_correction1}


class AdamW(Adam):
    """[`Adam`][fastopt.Adam] with `weight_decay=0.01` and `decoupled_weight_decay=True`.

    Each step first does `p *= 1 - lr * weight_decay`, as in torch, optax and Keras, whose default decays are
    0.01, 0.0001 and 0.004. Paper: Loshchilov and Hutter (2019), *Decoupled weight decay regularization*.
    """

    _option_defaults = {"weight_decay": 0.01, "decoupled_weight_decay": True}


class AMSGrad(Adam):
    """[`Adam`][fastopt.Adam] with `h = max(h, v)` in place of `v`, so the denominator never shrinks.

    This is torch's `Adam(amsgrad=True)`. The paper's form is `bias_correction=False`. optax takes the
    maximum after correcting `v`, so its results differ. Paper: Reddi, Kale and Kumar (2018), *On the
    convergence of Adam and beyond*.
    """

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: Positive = 1e-8,
        *,
        amsgrad: Flag = True,
        eps_hat: Flag = False,
        bias_correction: Flag = True,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            amsgrad=amsgrad,
            eps_hat=eps_hat,
            bias_correction=bias_correction,
            **options,
        )
