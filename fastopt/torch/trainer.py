"""fastopt in the `Trainer` of transformers. Importing this module requires transformers."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from fastopt.torch import Adam, AdamW, AMSGrad, NAdam, Optimizer, RAdam, ScheduleFreeAdamW
from fastopt.torch._fusion.api import FusedLayers, optimize_model, unwrap_optimizer

__all__ = ["OptimizeModelCallback", "get_optimizer_cls_and_kwargs"]

_ADAM_CLASSES = (Adam, AdamW, AMSGrad, NAdam, RAdam, ScheduleFreeAdamW)


def get_optimizer_cls_and_kwargs(
    args: TrainingArguments, optimizer_cls: type[Optimizer] = AdamW, **options: Any
) -> tuple[type[Optimizer], dict[str, Any]]:
    """Return the value for `Trainer(optimizer_cls_and_kwargs=...)`.

    Trainer then builds the optimizer with its own parameter groups and `args.weight_decay`.

    Args:
        args: Supplies `learning_rate`, and for the variants of Adam also `adam_beta1`, `adam_beta2` and
            `adam_epsilon`.
        optimizer_cls: A class of `fastopt.torch`.
        **options: Further arguments of `optimizer_cls`, which take precedence over `args`.
    """
    kwargs: dict[str, Any] = {"lr": args.learning_rate}
    if issubclass(optimizer_cls, _ADAM_CLASSES):
        kwargs |= {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    return optimizer_cls, kwargs | options


class OptimizeModelCallback(TrainerCallback):  # type: ignore[misc]
    """Optimizes the model during training, and makes Trainer save a schedule-free rule's evaluation weights.

    List it after any callback that sets `control.should_save`.

    Args:
        optimize: `optimize_model`, `fuse_linear`, or None to leave the layers as they are.

    Attributes:
        handle: The result of `optimize`, once training has begun.
    """

    def __init__(
        self,
        optimize: Callable[[torch.nn.Module, torch.optim.Optimizer], FusedLayers] | None = optimize_model,
    ) -> None:
        self.optimize = optimize
        self.handle: FusedLayers | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.handle is not None:  # An exception has ended the previous run.
            self.handle.remove()
        if self.optimize is not None:
            self.handle = self.optimize(kwargs["model"], kwargs["optimizer"])

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # Trainer itself calls `optimizer.eval()` only before an evaluation, and `train()` before each step.
        if control.should_save:
            unwrap_optimizer(kwargs["optimizer"]).eval()

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # This precedes both the epoch's checkpoint and `load_best_model_at_end`.
        unwrap_optimizer(kwargs["optimizer"]).eval()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.handle is not None:
            self.handle.remove()
