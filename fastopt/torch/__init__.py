"""Every optimizer as a `torch.optim.Optimizer`, under the same name: `fastopt.torch.Adam` and so on."""

from collections.abc import Callable
from typing import Any

from fastopt import rules
from fastopt._runtime.extras import require_extra

with require_extra("torch"):
    from torch import Tensor
    from torch.optim.optimizer import ParamsT

from fastopt.torch._fusion.api import FusedLayers, fuse_linear, optimize_model
from fastopt.torch._openmp import register_openmp_runtime
from fastopt.torch._optimizer import Optimizer, adapt

__all__ = [
    "ASGD",
    "LAMB",
    "LARS",
    "SGD",
    "SOAP",
    "AMSBound",
    "AMSGrad",
    "AdaBelief",
    "AdaBound",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "FusedLayers",
    "Lion",
    "Momentum",
    "Muon",
    "NAdam",
    "Nesterov",
    "Optimizer",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Rprop",
    "ScheduleFreeAdamW",
    "ScheduleFreeSGD",
    "adapt",
    "fuse_linear",
    "optimize_model",
]

register_openmp_runtime()
Optimizer.__module__ = adapt.__module__ = __name__  # the name under which they are pickled

type LearningRate = float | Tensor | Callable[[int], float]
type Betas = tuple[float | Tensor, float | Tensor]


class SGD(Optimizer, rule=rules.SGD):
    """[`fastopt.SGD`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            **options,
        )


class Momentum(Optimizer, rule=rules.Momentum):
    """[`fastopt.Momentum`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 1e-3,
        momentum: float = 0.9,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            **options,
        )


class Nesterov(Optimizer, rule=rules.Nesterov):
    """[`fastopt.Nesterov`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 1e-3,
        momentum: float = 0.9,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            **options,
        )


class Adam(Optimizer, rule=rules.Adam):
    """[`fastopt.Adam`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, **options
        )


class AdamW(Optimizer, rule=rules.AdamW):
    """[`fastopt.AdamW`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, **options
        )


class AMSGrad(Optimizer, rule=rules.AMSGrad):
    """[`fastopt.AMSGrad`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, **options
        )


class Adamax(Optimizer, rule=rules.Adamax):
    """[`fastopt.Adamax`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        foreach: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, foreach=foreach, **options
        )


class NAdam(Optimizer, rule=rules.NAdam):
    """[`fastopt.NAdam`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            momentum_decay=momentum_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            **options,
        )


class RAdam(Optimizer, rule=rules.RAdam):
    """[`fastopt.RAdam`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            **options,
        )


class RMSprop(Optimizer, rule=rules.RMSprop):
    """[`fastopt.RMSprop`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            **options,
        )


class Adagrad(Optimizer, rule=rules.Adagrad):
    """[`fastopt.Adagrad`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            foreach=foreach,
            **options,
        )


class Adadelta(Optimizer, rule=rules.Adadelta):
    """[`fastopt.Adadelta`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        foreach: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, foreach=foreach, **options
        )


class AdaBelief(Optimizer, rule=rules.AdaBelief):
    """[`fastopt.AdaBelief`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-16,
        eps_root: float = 1e-16,
        **options: Any,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, eps_root=eps_root, **options)


class AdaBound(Optimizer, rule=rules.AdaBound):
    """[`fastopt.AdaBound`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 1e-3,
        betas: Betas = (0.9, 0.999),
        final_lr: float = 0.1,
        gamma: float = 1e-3,
        eps: float = 1e-8,
        **options: Any,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, final_lr=final_lr, gamma=gamma, eps=eps, **options)


class AMSBound(Optimizer, rule=rules.AMSBound):
    """[`fastopt.AMSBound`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 1e-3,
        betas: Betas = (0.9, 0.999),
        final_lr: float = 0.1,
        gamma: float = 1e-3,
        eps: float = 1e-8,
        **options: Any,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, final_lr=final_lr, gamma=gamma, eps=eps, **options)


class Lion(Optimizer, rule=rules.Lion):
    """[`fastopt.Lion`][] for torch tensors."""

    def __init__(
        self, params: ParamsT, lr: LearningRate = 1e-4, betas: Betas = (0.9, 0.99), **options: Any
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, **options)


class Adafactor(Optimizer, rule=rules.Adafactor):
    """[`fastopt.Adafactor`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate | None = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr=lr, beta2_decay=beta2_decay, eps=eps, d=d, weight_decay=weight_decay, **options
        )


class Rprop(Optimizer, rule=rules.Rprop):
    """[`fastopt.Rprop`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        **options: Any,
    ) -> None:
        super().__init__(params, lr=lr, etas=etas, step_sizes=step_sizes, **options)


class ASGD(Optimizer, rule=rules.ASGD):
    """[`fastopt.ASGD`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0.0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lambd=lambd,
            alpha=alpha,
            t0=t0,
            weight_decay=weight_decay,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            capturable=capturable,
            **options,
        )


class LAMB(Optimizer, rule=rules.LAMB):
    """[`fastopt.LAMB`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        **options: Any,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, **options)


class LARS(Optimizer, rule=rules.LARS):
    """[`fastopt.LARS`][] for torch tensors."""

    def __init__(
        self, params: ParamsT, lr: LearningRate = 1.0, momentum: float = 0.9, **options: Any
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, **options)


class Prodigy(Optimizer, rule=rules.Prodigy):
    """[`fastopt.Prodigy`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 1.0,
        betas: Betas = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        **options: Any,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, beta3=beta3, eps=eps, **options)


class Muon(Optimizer, rule=rules.Muon):
    """[`fastopt.Muon`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            **options,
        )


class SOAP(Optimizer, rule=rules.SOAP):
    """[`fastopt.SOAP`][] for torch tensors."""

    def __init__(
        self, params: ParamsT, lr: LearningRate = 3e-3, betas: Betas = (0.95, 0.95), **options: Any
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, **options)


class ScheduleFreeSGD(Optimizer, rule=rules.ScheduleFreeSGD):
    """[`fastopt.ScheduleFreeSGD`][] for torch tensors."""

    def __init__(
        self, params: ParamsT, lr: LearningRate = 1.0, momentum: float = 0.9, **options: Any
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, **options)


class ScheduleFreeAdamW(Optimizer, rule=rules.ScheduleFreeAdamW):
    """[`fastopt.ScheduleFreeAdamW`][] for torch tensors."""

    def __init__(
        self,
        params: ParamsT,
        lr: LearningRate = 2.5e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        **options: Any,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, **options)
