"""Whole epochs of an MLP over a data set in memory, for `fit` and the scikit-learn estimators."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fastopt import _kernels
from fastopt._core.dtypes import Array
from fastopt._core.products import ProductGrad
from fastopt._optimizer.interface import get_state
from fastopt._optimizer.optimizer import Optimizer
from fastopt.nn._inputs import LabelledData, make_feature_error
from fastopt.nn._network import Objective, attach_objective, count_batches_per_block, create_network

if TYPE_CHECKING:
    from fastopt._kernels.dense.dense_baseline import Network

MIN_FACTORED_SIZE = 2**16
"""From this many weights, a layer's gradient is computed inside the update and never stored."""


@dataclass(frozen=True)
class Epochs:
    """A network bound to a data set.

    Attributes:
        params: `[weights, bias, ...]`, for which `to_network_params` makes no copy.
        name: The features' name in error messages.
    """

    params: list[Array]
    activation: str
    objective: Objective
    data: LabelledData
    dropout: float = 0.0
    seed: int = 0
    name: str = "x"

    def train(
        self,
        optimizer: Optimizer,
        indices: Array,
        batch_size: int,
        on_batches: Callable[[int], object] | None = None,
        *,
        arrange_grads: Callable[[list[Any]], Any] = list,
        adds_penalty_gradient: bool = True,
    ) -> tuple[Array, Array]:
        """Take one step for each `batch_size` of the rows `indices`.

        Args:
            optimizer: Holds `params`.
            indices: Rows of the data, in the order of the epoch.
            batch_size: The last batch may be shorter.
            on_batches: Receives the number of batches after each block of them.
            arrange_grads: Turns gradients in the order of `params` into the structure of `optimizer.params`.
            adds_penalty_gradient: False if the optimizer's `weight_decay` stands for `objective.l2_penalty`.

        Returns:
            Each batch's loss, and its row count or 0 if its step was skipped.
        """
        network = self._create_network(indices, batch_size, self.dropout)
        network.dropout_step = optimizer.step_count + optimizer.skipped_steps
        adds_penalty_gradient = adds_penalty_gradient and self.objective.l2_penalty > 0
        can_factor = not adds_penalty_gradient and _supports_factored_grads(optimizer, batch_size)
        buffers = network.allocate_grads(MIN_FACTORED_SIZE if can_factor else 0)
        if self.objective.l2_penalty:
            network.set_l2_penalty(self.objective.l2_penalty, adds_penalty_gradient)
        row_counts = _count_batch_rows(len(indices), batch_size)
        is_updated = np.zeros(len(row_counts), bool)
        block_size, full_batch_count = (
            count_batches_per_block(self.params, batch_size),
            len(indices) // batch_size,
        )
        start = 0
        while start < len(row_counts):
            # A short last batch is a block of its own, since its factors have another shape.
            stop = max(min(start + block_size, full_batch_count), start + 1)
            grads = arrange_grads(_complete_grads(network, buffers, row_counts[start]))
            end = _run_steps(optimizer, network, grads, is_updated, start, stop)
            if end == start:
                raise self._make_feature_error(indices, start, batch_size)
            if on_batches:
                on_batches(end - start)
            start = end
        return network.losses, row_counts * is_updated

    def evaluate(self, indices: Array, batch_size: int) -> Array:
        """Return the loss of each batch of `indices`, without dropout or penalty."""
        network = self._create_network(indices, batch_size, 0.0)
        batch_count, block_size = len(network.losses), count_batches_per_block(self.params, batch_size)
        for start in range(0, batch_count, block_size):
            stop = min(start + block_size, batch_count)
            if (end := network.run_batches(start, stop, True, True, False)) < stop:
                raise self._make_feature_error(indices, end, batch_size)
        return network.losses

    def compute_mean_loss(
        self, losses: Array, indices: Array, batch_size: int, is_counted: Array | bool = True
    ) -> float:
        """Return the mean of the counted batches' losses, each weighted by its total sample weight."""
        if self.data.sample_weights is None:
            weights = _count_batch_rows(len(indices), batch_size)
        else:
            starts = np.arange(0, len(indices), batch_size)
            weights = np.add.reduceat(self.data.sample_weights[indices], starts, dtype=np.float64)
        is_counted = is_counted & (weights > 0)
        losses, weights = losses[is_counted], weights[is_counted]
        with np.errstate(all="ignore"):  # `cumsum` adds in the order of a Python loop, unlike `sum`.
            return float(np.cumsum(losses * weights)[-1] / weights.sum()) if len(losses) else math.nan

    def _create_network(self, indices: Array, batch_size: int, dropout: float) -> Network:
        batch_size = min(batch_size, len(indices))
        network = create_network(
            self.params, self.activation, self.data.features, batch_size, dropout, self.seed
        )
        attach_objective(network, self.objective, self.data)
        network.set_rows(indices)
        return network

    def _make_feature_error(self, indices: Array, batch_index: int, batch_size: int) -> ValueError:
        rows = indices[batch_index * batch_size :][:batch_size]
        return make_feature_error(self.data.features, rows, self.params[0].dtype, self.name)


def _count_batch_rows(row_count: int, batch_size: int) -> Array:
    return np.minimum(np.arange(row_count, 0, -batch_size), batch_size)


def _has_original_step(optimizer: Optimizer) -> bool:
    return getattr(optimizer.step, "__func__", None) is Optimizer.step


def _supports_factored_grads(optimizer: Optimizer, batch_size: int) -> bool:
    """Return whether a `ProductGrad` is neither materialized nor measured, so that no bit depends on it."""
    state = get_state(optimizer)
    return (
        _has_original_step(optimizer)
        and not state.engine.is_multi_pass
        and not _kernels.load("dense").should_use_blas(batch_size, 1, 1)
        and not any(
            settings.clip_norm or settings.nonfinite == "skip" or settings.state_dtype == "int8"
            for settings in state.settings
        )
    )


def _complete_grads(network: Network, buffers: list[Array | None], row_count: int) -> list[Any]:
    """Return `buffers` with a `ProductGrad` of the network's activations in place of each None."""
    return [
        ProductGrad(network.inputs[index // 2][:row_count], network.output_grads[index // 2][:row_count])
        if buffer is None
        else buffer
        for index, buffer in enumerate(buffers)
    ]


def _run_steps(
    optimizer: Optimizer, network: Network, grads: Any, is_updated: Array, start: int, stop: int
) -> int:
    """Train on some of the batches from `start` to `stop`, and return the index of the first one left.

    That is `start` only if this batch has a feature that is not finite.
    """
    engine = get_state(optimizer).engine
    if _has_original_step(optimizer) and engine.supports_step_loop:
        return engine.run_step_loop(
            grads, *network.get_gradient_callback(start, stop), is_updated, start, stop
        )
    end = network.run_batches(start, start + 1, True, True, True)
    if end > start:
        skipped_steps = optimizer.skipped_steps
        optimizer.step(grads)
        is_updated[start] = optimizer.skipped_steps == skipped_steps
    return end
