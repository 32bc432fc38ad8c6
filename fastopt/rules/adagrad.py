"""Adagrad, which accumulates squared gradients."""

from typing import Any, Unpack

from fastopt._core.options import Options, Settings
from fastopt._core.rule import Slot
from fastopt._core.validation import Flag, LearningRate, NonNegative, Positive
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules._moments import compute_eps_constants, compute_min_eps


class Adagrad(Optimizer):
    """Divides the gradient by the root of the sum of its past squares, which favors rare features.

    ```text
    s += g²                                     (s starts at initial_accumulator_value)
    p -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)
    ```

    This is torch's form. `eps_in_sqrt=True` divides by `sqrt(s + eps)`, as optax and Keras do; they also
    start `s` at 0.1. `initial_accumulator_value` cannot change after construction. Paper: Duchi, Hazan and
    Singer (2011), *Adaptive subgradient methods for online learning and stochastic optimization*.
    """

    _kernel = "adagrad"
    _slots = {"sum": Slot(initial="initial_accumulator_value")}
    _compute_constants = staticmethod(compute_eps_constants)
    _immutable_hyperparameters = ("initial_accumulator_value",)

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 1e-2,
        lr_decay: NonNegative = 0.0,
        *,
        initial_accumulator_value: NonNegative = 0.0,
        eps: Positive = 1e-10,
        eps_in_sqrt: Flag = False,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(
            params,
            lr=lr,
            lr_decay=lr_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            eps_in_sqrt=eps_in_sqrt,
            **options,
        )

    @staticmethod
    def _compute_scalars(settings: Settings, lr: float, step: int) -> dict[str, float]:
        return {"step_size": lr / (1 + (step - 1) * settings.lr_decay)}

    @staticmethod
    def _get_min_eps(settings: Settings, tiny: float) -> float:
        return (
            tiny
            if settings.initial_accumulator_value >= 64 * tiny
            else compute_min_eps(tiny, 1.0, settings.eps_in_sqrt)
        )
