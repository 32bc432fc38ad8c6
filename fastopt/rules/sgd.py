"""SGD with heavy-ball or Nesterov momentum."""

from typing import Any, Unpack

from fastopt._core.options import Options, Settings
from fastopt._core.rule import Slot
from fastopt._core.validation import Flag, Fraction, LearningRate
from fastopt._optimizer.optimizer import Optimizer


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum.

    ```text
    b = momentum * b + (1 - dampening) * g      (b = g on the first step)
    p -= lr * b                                 (nesterov: p -= lr * (g + momentum * b))
    ```

    This is torch's form. With `lr_in_momentum=True` it is the form of textbooks, Keras and scikit-learn,
    which differs once `lr` changes:

    ```text
    u = momentum * u - lr * g
    p += u                                      (nesterov: p += momentum * u - lr * g)
    ```

    `lr_in_momentum` cannot change after construction. While `momentum` is 0, the buffer is not updated.
    Papers: Polyak (1964), *Some methods of speeding up the convergence of iteration methods*; Sutskever et
    al. (2013), *On the importance of initialization and momentum in deep learning*.
    """

    _kernel = "sgd"
    _slots = {"momentum_buffer": Slot(when="momentum")}
    _immutable_hyperparameters = ("lr_in_momentum",)
    _scalar_state = {"momentum_started": 0.0}

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 1e-3,
        momentum: Fraction = 0.0,
        dampening: Fraction = 0.0,
        *,
        nesterov: Flag = False,
        lr_in_momentum: Flag = False,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            nesterov=nesterov,
            lr_in_momentum=lr_in_momentum,
            **options,
        )
        # Only the initial value is checked, since a momentum schedule may pass through 0.
        if nesterov and not momentum:
            raise ValueError("nesterov=True requires a momentum above 0")

    @staticmethod
    def _resolve_settings(settings: Settings) -> None:
        if settings.nesterov and settings.dampening:
            raise ValueError("nesterov=True requires dampening=0")

    @staticmethod
    def _compute_constants(settings: Settings) -> dict[str, float]:
        return {"grad_weight": 1.0 - settings.dampening, "nesterov_grad_weight": 1.0}

    @staticmethod
    def _compute_scalars(
        settings: Settings, lr: float, step: int, momentum_started: float
    ) -> dict[str, float]:
        if not settings.momentum or (momentum_started and not settings.lr_in_momentum):
            return {"step_size": lr}
        step_size, grad_factor = (-1.0, -lr) if settings.lr_in_momentum else (lr, 1.0)
        return {
            "step_size": step_size,
            # As in torch, the first gradient enters the buffer without dampening.
            "grad_weight": grad_factor * (1.0 - settings.dampening * momentum_started),
            "nesterov_grad_weight": grad_factor,
            "momentum_started": 1.0,
        }


class Momentum(SGD):
    """[`SGD`][fastopt.SGD] with `momentum=0.9`: Polyak's heavy ball."""

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 1e-3,
        momentum: Fraction = 0.9,
        dampening: Fraction = 0.0,
        *,
        nesterov: Flag = False,
        lr_in_momentum: Flag = False,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            nesterov=nesterov,
            lr_in_momentum=lr_in_momentum,
            **options,
        )


class Nesterov(SGD):
    """[`SGD`][fastopt.SGD] with `momentum=0.9` and `nesterov=True`.

    As in torch, the parameters hold the look-ahead point `x + momentum * u` of the textbook's iterate `x`,
    so the gradient is taken at the parameters as they are.
    """

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 1e-3,
        momentum: Fraction = 0.9,
        dampening: Fraction = 0.0,
        *,
        nesterov: Flag = True,
        lr_in_momentum: Flag = False,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            nesterov=nesterov,
            lr_in_momentum=lr_in_momentum,
            **options,
        )
