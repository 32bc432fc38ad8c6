"""fastopt in the `Trainer` of Lightning. Importing this module requires lightning."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from fastopt.torch._fusion.api import FusedLayers, optimize_model
from fastopt.torch._optimizer import Optimizer

__all__ = ["OptimizeModelCallback"]


def _get_optimizers(trainer: Trainer) -> list[Optimizer]:
    return [optimizer for optimizer in trainer.optimizers if isinstance(optimizer, Optimizer)]


def _set_eval_mode(trainer: Trainer) -> None:
    for optimizer in _get_optimizers(trainer):
        optimizer.eval()


class OptimizeModelCallback(Callback):  # type: ignore[misc]
    """Optimizes the module during `fit`, and validates and saves a schedule-free rule's evaluation weights.

    Args:
        optimize: `optimize_model`, `fuse_linear`, or None to leave the layers as they are.

    Attributes:
        handles: The result of `optimize` for each fastopt optimizer, once training has begun.
    """

    def __init__(
        self,
        optimize: Callable[[torch.nn.Module, torch.optim.Optimizer], FusedLayers] | None = optimize_model,
    ) -> None:
        self.optimize = optimize
        self.handles: list[FusedLayers] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (optimizers := _get_optimizers(trainer)):
            raise TypeError("configure_optimizers must return an optimizer of fastopt.torch")
        if self.optimize is not None:
            self.handles = [self.optimize(pl_module, optimizer) for optimizer in optimizers]

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        for optimizer in _get_optimizers(trainer):
            optimizer.train()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Lightning skips `on_save_checkpoint` for a weights-only checkpoint, which may follow any batch.
        if any(
            isinstance(callback, ModelCheckpoint)
            and callback.save_weights_only
            and not callback.every_n_epochs
            for callback in trainer.checkpoint_callbacks
        ):
            _set_eval_mode(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _set_eval_mode(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _set_eval_mode(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        _set_eval_mode(trainer)
        if not all(optimizer.training for optimizer in _get_optimizers(trainer)):
            # Lightning has collected both entries before this hook, possibly in train mode.
            checkpoint["state_dict"] = trainer.strategy.lightning_module_state_dict()
            checkpoint["optimizer_states"] = list(map(trainer.strategy.optimizer_state, trainer.optimizers))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _set_eval_mode(trainer)
        self._remove_handles()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._remove_handles()

    def _remove_handles(self) -> None:
        for handle in reversed(self.handles):
            handle.remove()
