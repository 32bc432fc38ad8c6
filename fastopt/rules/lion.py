"""Lion, a sign-based momentum method."""

from typing import Any, Unpack

from fastopt._core.options import Options, Settings
from fastopt._core.rule import Slot
from fastopt._core.validation import Betas, LearningRate
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules._moments import compute_moment_constants


class Lion(Optimizer):
    """Updates every element by `lr` times the sign of its momentum, with half of Adam's state.

    ```text
    p -= lr * sign(b1 * m + (1 - b1) * g)
    m = b2 * m + (1 - b2) * g
    ```

    This is optax's form, with its default of a decoupled `weight_decay=0.001`. Use a third to a tenth of
    Adam's learning rate. Paper: Chen et al. (2023), *Symbolic discovery of optimization algorithms*.
    """

    _kernel = "lion"
    _slots = {"exp_avg": Slot()}
    _compute_constants = staticmethod(compute_moment_constants)
    _option_defaults = {"weight_decay": 1e-3, "decoupled_weight_decay": True}

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 1e-4,
        betas: Betas = (0.9, 0.99),
        **options: Unpack[Options],
    ) -> None:
        self._initialize(params, lr=lr, betas=betas, **options)

    @staticmethod
    def _compute_scalars(settings: Settings, lr: float, step: int) -> dict[str, float]:
        return {"step_size": lr}
