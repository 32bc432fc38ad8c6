"""The interface through which `fit` runs a model's epochs in compiled code."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

from fastopt._core.dtypes import Array
from fastopt._optimizer.optimizer import Optimizer

type ArrangeGrads = Callable[[list[Any]], Any]
"""Turns gradients in the order of the model's `params` into the structure of the optimizer's."""


class RowError(ValueError):
    """Invalid input in one row of a batch. `fit` reports it under the row's index in the data set."""

    def __init__(self, template: str, name: str, row: int) -> None:
        super().__init__(template, name, row)

    def __str__(self) -> str:
        template, name, row = self.args
        return str(template.format(name=name, row=row))


class CompiledEpochs(Protocol):
    """A model bound to a data set. `indices` are rows of that data set, in the epoch's order."""

    def train(
        self,
        optimizer: Optimizer,
        indices: Array,
        batch_size: int,
        on_batches: Callable[[int], object] | None,
        *,
        arrange_grads: ArrangeGrads,
    ) -> tuple[Array, Array]:
        """Take one step for each batch. Return each one's loss, and its row count or 0 if it was skipped."""

    def evaluate(self, indices: Array, batch_size: int) -> Array:
        """Return the loss of each batch."""

    def compute_mean_loss(
        self, losses: Array, indices: Array, batch_size: int, is_counted: Array | bool = ...
    ) -> float:
        """Return the mean of the counted batches' losses, each weighted by its total sample weight."""


class CompiledModel(ABC):
    """A `loss_and_grad` function whose compiled epochs give the same bits as calling it for each batch."""

    params: list[Array]

    @abstractmethod
    def __call__(self, params: Any, batch: Any) -> tuple[float, list[Array]]:
        """Return the mean loss of a training batch, and a gradient for each of `params`."""

    @abstractmethod
    def evaluate(self, params: Any, batch: Any) -> float:
        """Return the mean loss of a validation batch."""

    @abstractmethod
    def _get_batch_weight(self, batch: Any) -> float:
        """Return the batch's total sample weight."""

    @abstractmethod
    def _set_step(self, step: int) -> None:
        """Make the next training call draw the random numbers of this step, counted from 0."""

    @abstractmethod
    def _bind_data(self, data: Any, name: str) -> CompiledEpochs | None:
        """Validate the arrays `data`. Return None if compiled code cannot read them or `params` in place."""
