"""One pass over the batches, for training or for validation."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from fastopt._optimizer.optimizer import Optimizer
from fastopt.training.batches import BatchSource, WeightedBatches, apply_batch_weight
from fastopt.training.metrics import Metrics, WeightedMeans, parse_loss_and_grad, parse_metrics
from fastopt.training.progress import TrainingProgress

type BatchFunction = Callable[[Any, Any], object]
"""A user's function of `(params, batch)`."""


class EpochRunner:
    """Runs the epochs of `fit`, with one call of the user's function for each batch."""

    def __init__(
        self,
        loss_and_grad: BatchFunction,
        evaluate: BatchFunction | None,
        batch_weight: Callable[[Any], float] | None,
        display: TrainingProgress | None,
    ) -> None:
        self._loss_and_grad, self._batch_weight, self._display = loss_and_grad, batch_weight, display
        self._evaluate = evaluate or partial(_evaluate_loss_and_grad, loss_and_grad)

    def train(
        self,
        optimizer: Optimizer,
        params: object,
        source: BatchSource,
        shuffle_seed: tuple[int, ...] | None,
        before_step: Callable[[Metrics], None] | None,
    ) -> Metrics:
        """Take one step for each batch, and return the mean metrics of the steps that were not skipped."""
        batches = apply_batch_weight(source.iterate_epoch(shuffle_seed), self._batch_weight)
        batches = self._display.track_batches(batches) if self._display else batches
        return _train_on_batches(self._loss_and_grad, optimizer, params, batches, before_step)

    def validate(self, params: object, source: BatchSource) -> Metrics:
        """Return the mean of each metric, with the prefix `val_` on its name."""
        means = WeightedMeans()
        for batch, weight in apply_batch_weight(source.iterate_epoch(), self._batch_weight):
            means.add(parse_metrics(self._evaluate(params, batch), "evaluate"), weight)
        return {f"val_{name}": mean for name, mean in means.compute_means().items()}


def _train_on_batches(
    loss_and_grad: BatchFunction,
    optimizer: Optimizer,
    params: object,
    batches: WeightedBatches,
    before_step: Callable[[Metrics], None] | None,
) -> Metrics:
    step, skipped_steps, metric_means = optimizer.step, optimizer.skipped_steps, None
    loss_sum = weight_sum = 0.0  # the loss bypasses WeightedMeans, since a small batch takes microseconds
    for batch, weight in batches:
        loss, grads, metrics = parse_loss_and_grad(loss_and_grad(params, batch))
        if before_step:
            before_step({"loss": loss, **metrics})
        step(grads)
        if optimizer.skipped_steps != skipped_steps:
            skipped_steps, weight = optimizer.skipped_steps, 0
        if weight:
            loss_sum += loss * weight
            weight_sum += weight
        if metrics:
            metric_means = metric_means or WeightedMeans()
            metric_means.add(metrics, weight)
    means = {"loss": loss_sum / weight_sum if weight_sum else math.nan}
    return means | metric_means.compute_means() if metric_means else means


def _evaluate_loss_and_grad(loss_and_grad: BatchFunction, params: object, batch: object) -> Metrics:
    """Call `loss_and_grad` and discard the gradients. This is the default for `evaluate`."""
    loss, _, metrics = parse_loss_and_grad(loss_and_grad(params, batch))
    return {"loss": loss, **metrics}
