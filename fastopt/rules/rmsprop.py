"""RMSprop, with optional momentum and centering."""

from typing import Any, Unpack

from fastopt._core.options import Options, Settings
from fastopt._core.rule import Slot
from fastopt._core.validation import Decay, Flag, Fraction, LearningRate, Positive
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules._moments import compute_eps_constants, compute_min_eps


class RMSprop(Optimizer):
    """Divides the gradient by the root of a moving average of squared gradients.

    ```text
    v = alpha * v + (1 - alpha) * g²
    d = g / (sqrt(v) + eps)
    p -= lr * d                                 (momentum: b = momentum * b + d;  p -= lr * b)
    ```

    `centered=True` keeps the same average `a` of `g` and uses `v - a²` for `v`. This is torch's form, except
    that `v - a²` is kept from going negative (and, with quantized state, from falling below the rounding
    error of `v`). `eps_in_sqrt=True` divides by `sqrt(v + eps)`, as optax and Keras do; their `alpha` is
    0.9. Sources: Tieleman and Hinton (2012), lecture 6.5 of *Neural networks for machine learning*;
    Graves (2013), *Generating sequences with recurrent neural networks*.
    """

    _kernel = "rmsprop"
    _slots = {
        "square_avg": Slot(),
        "grad_avg": Slot(when="centered"),
        "momentum_buffer": Slot(when="momentum"),
    }

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 1e-2,
        alpha: Decay = 0.99,
        eps: Positive = 1e-8,
        *,
        momentum: Fraction = 0.0,
        centered: Flag = False,
        eps_in_sqrt: Flag = False,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            momentum=momentum,
            centered=centered,
            eps_in_sqrt=eps_in_sqrt,
            **options,
        )

    @staticmethod
    def _compute_scalars(settings: Settings, lr: float, step: int) -> dict[str, float]:
        return {"step_size": lr}

    @staticmethod
    def _compute_constants(settings: Settings) -> dict[str, float]:
        # If quantization rounded the centered variance to 0, the update would be lr * g / eps.
        state_precision = {None: 0.0, "bfloat16": 2.0**-7, "int8": 2.0**-3}[settings.state_dtype]
        return {
            **compute_eps_constants(settings),
            "one_minus_alpha": 1.0 - settings.alpha,
            "state_precision": state_precision,
        }

    @staticmethod
    def _get_min_eps(settings: Settings, tiny: float) -> float:
        return compute_min_eps(tiny, 1.0 - settings.alpha, settings.eps_in_sqrt)
