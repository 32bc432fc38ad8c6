"""ZeRO for `fastopt.torch`, in a module of its own because `torch.distributed.optim` is slow to import."""

from typing import Any

from torch.distributed import optim
from torch.optim.optimizer import ParamsT

from fastopt._core.options import OPTIMIZER_WIDE_OPTIONS
from fastopt.torch._groups import ParamGroups
from fastopt.torch._optimizer import Optimizer

__all__ = ["ZeroRedundancyOptimizer"]


class ZeroRedundancyOptimizer(optim.ZeroRedundancyOptimizer):
    """torch's `ZeroRedundancyOptimizer`, which also passes its process group to the local optimizer.

    `clip_norm`, `grad_norm` and `nonfinite="skip"` then cover the gradients of all ranks. The arguments are
    those of torch's class, and `optimizer_class` is a class of `fastopt.torch`.

    Raises:
        TypeError: The optimizer needs all parameters on one rank, as `Prodigy` does.
    """

    def __init__(self, params: ParamsT, optimizer_class: type[Optimizer], *args: Any, **kwargs: Any) -> None:
        if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, Optimizer)):
            raise TypeError(f"optimizer_class must be a class of fastopt.torch, not {optimizer_class!r}")

        def create_local_optimizer(groups: ParamGroups, **defaults: Any) -> Optimizer:
            # An option that is both an argument and in every group is how Optimizer detects torch's class.
            repeated = defaults.keys() & OPTIMIZER_WIDE_OPTIONS
            groups = [
                {
                    name: value
                    for name, value in group.items()
                    if name not in repeated or value != defaults[name]
                }
                for group in groups
            ]
            optimizer = optimizer_class(groups, **defaults)
            if self.world_size > 1:
                optimizer._driver.set_zero_process_group(self.process_group)
            return optimizer

        super().__init__(params, create_local_optimizer, *args, **kwargs)  # type: ignore[arg-type]
