"""Resilient backpropagation."""

from typing import Annotated, Any, Unpack

from fastopt._core import validation
from fastopt._core.options import Options, Settings
from fastopt._core.rule import Slot
from fastopt._core.validation import Checked, LearningRate
from fastopt._optimizer.optimizer import Optimizer

NonNegativePair = Annotated[
    tuple[float, float], Checked(validation.make_pair_check(validation.check_non_negative))
]


class Rprop(Optimizer):
    """Adapts a step size for each element from the signs of successive full-batch gradients.

    ```text
    g * prev > 0:  size *= etas[1]
    g * prev < 0:  size *= etas[0];  g = 0
    size = clip(size, *step_sizes)              (size starts at lr)
    p -= size * sign(g);  prev = g
    ```

    This is torch's form. `lr` is only the first step size, so it cannot change or be a schedule; `lr_scale`
    can. Paper: Riedmiller and Braun (1993), *A direct adaptive method for faster backpropagation learning*.
    """

    _kernel = "rprop"
    _slots = {"prev": Slot(), "step_size": Slot(initial="lr", exact=True)}
    _immutable_hyperparameters = ("lr",)

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 1e-2,
        etas: NonNegativePair = (0.5, 1.2),
        step_sizes: NonNegativePair = (1e-6, 50),
        **options: Unpack[Options],
    ) -> None:
        self._initialize(params, lr=lr, etas=etas, step_sizes=step_sizes, **options)

    @staticmethod
    def _resolve_settings(settings: Settings) -> None:
        if callable(settings.lr):
            raise ValueError("Rprop adapts its own step sizes, so lr cannot be a schedule")
        if not 0 < settings.etas[0] < 1 < settings.etas[1]:
            raise ValueError(f"etas must have 0 < etas[0] < 1 < etas[1], not {settings.etas}")
        if settings.step_sizes[0] > settings.step_sizes[1]:
            raise ValueError(f"step_sizes must be (minimum, maximum), not {settings.step_sizes}")

    @staticmethod
    def _compute_constants(settings: Settings) -> dict[str, float]:
        names = ("eta_minus", "eta_plus", "min_step_size", "max_step_size")
        return dict(zip(names, settings.etas + settings.step_sizes, strict=True))

    @staticmethod
    def _compute_scalars(settings: Settings, lr: float, step: int) -> dict[str, float]:
        return {}
