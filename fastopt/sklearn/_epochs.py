"""One epoch of an estimator: in compiled code if possible, and otherwise batch by batch."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import numpy as np
from scipy.sparse import issparse

from fastopt._core.dtypes import Array
from fastopt.nn._epochs import Epochs
from fastopt.nn._inputs import LabelledData, to_gatherable, to_network_params
from fastopt.nn._network import Objective
from fastopt.sklearn._overrides import is_backprop_unmodified, is_loss_unmodified
from fastopt.sklearn._passes import compute_gradients, get_network_params, has_large_layer, is_blas_faster
from fastopt.sklearn._solver import Solver

_ORIGINAL_UPDATE_PARAMS = Solver.update_params

CUSTOM_DROPOUT_MESSAGE = (
    "dropout={} requires fastopt's own forward and backward passes, but a method, activation or optimizer of "
    "scikit-learn's MLP is overridden or patched. Set dropout=0, or remove the override."
)


class EpochRunner:
    """An estimator bound to its training data.

    Args:
        model: The estimator, whose attributes are read again in each epoch, since a hook may change them.
        x: Shape (rows, features), dense or CSR.
        y: Shape (rows, outputs).
        sample_weight: Shape (rows,), or None.
        batch_size: At most the number of rows.
        check_interrupt: Called between batches or blocks of them.
    """

    def __init__(
        self,
        model: Any,
        x: Any,
        y: Array,
        sample_weight: Array | None,
        batch_size: int,
        check_interrupt: Callable[[], None],
    ) -> None:
        self.model, self.x, self.y, self.sample_weight = model, x, y, sample_weight
        self.batch_size, self.check_interrupt = batch_size, check_interrupt

    def run_epoch(self, indices: Array) -> float:
        """Train on the rows `indices` in that order, and return their mean loss with the L2 term."""
        model, solver = self.model, self.model._optimizer
        is_unmodified = (
            isinstance(solver, Solver)
            and getattr(solver.update_params, "__func__", None) is _ORIGINAL_UPDATE_PARAMS
            and is_backprop_unmodified(model)
        )
        if model.dropout and not is_unmodified:
            raise ValueError(CUSTOM_DROPOUT_MESSAGE.format(model.dropout))
        seed = model._random_state.randint(2**31 - 1) if model.dropout else 0
        if not is_unmodified or (is_blas_faster(model, self.x) and not model.dropout):
            losses = self._run_batches(indices, self._run_sklearn_backprop)
        elif epochs := self._create_epochs(seed):
            losses = self._run_compiled_epoch(epochs, indices)
        else:
            rng = np.random.default_rng([seed, solver.optimizer.step_count]) if model.dropout else None
            losses = self._run_batches(indices, partial(self._run_backprop, rng=rng))
        return float((losses * self._count_batch_rows(indices)).sum() / len(indices))

    def _count_batch_rows(self, indices: Array) -> Array:
        return np.minimum(np.arange(len(indices), 0, -self.batch_size), self.batch_size)

    @cached_property
    def _compiled_loss(self) -> tuple[Objective, LabelledData] | None:
        """The model's loss in the compiled network's terms, if it has that loss and can read the data."""
        model, y, output_count = self.model, self.y, self.y.shape[1]
        if issparse(self.x):
            return None
        max_loss = -math.log(np.finfo(model.coefs_[0].dtype).eps)  # scikit-learn clips the probabilities.
        # scikit-learn sums the gradients of the outputs, whereas fastopt's elementwise losses average them.
        match model.loss, model.out_activation_:
            case "squared_error", "identity":
                objective = Objective("mean_squared_error", output_count / 2, 1 / output_count)
            case "log_loss", "logistic" if y.dtype == bool:
                objective = Objective("binary_cross_entropy", output_count, max_loss=max_loss)
            case "log_loss", "softmax" if y.dtype == bool and model._label_binarizer.y_type_ == "multiclass":
                objective, y = Objective("softmax_cross_entropy", max_loss=max_loss), y.argmax(axis=1)
            case _:
                return None
        x, y = to_gatherable(self.x, "X"), to_gatherable(y, "y")
        weights = None if self.sample_weight is None else to_gatherable(self.sample_weight, "sample_weight")
        return objective, LabelledData(x, y, weights)

    def _create_epochs(self, seed: int) -> Epochs | None:
        model, params = self.model, get_network_params(self.model)
        is_read_in_place = all(
            copy is param and param.flags.c_contiguous
            for copy, param in zip(to_network_params(params), params, strict=True)
        )
        if not (is_read_in_place and is_loss_unmodified(model) and self._compiled_loss):
            return None
        objective, data = self._compiled_loss
        objective = objective._replace(l2_penalty=model.alpha)
        return Epochs(params, model.activation, objective, data, model.dropout, seed, "X")

    def _run_compiled_epoch(self, epochs: Epochs, indices: Array) -> Array:
        """Return the loss of each batch."""
        solver: Solver = self.model._optimizer
        train = partial(
            epochs.train,
            solver.optimizer,
            batch_size=self.batch_size,
            on_batches=lambda _count: self.check_interrupt(),
            arrange_grads=lambda grads: [grads[::2], grads[1::2]],
        )
        with solver.run_steps(epochs.params):
            if not (solver.can_fuse_l2 and self.model.alpha and has_large_layer(self.model.coefs_)):
                solver.set_fused_l2(0.0)
                return train(indices)[0]
            # With the penalty as weight decay, large layers' gradients are never stored. The decay is divided
            # by a batch's total weight, so only consecutive batches of equal weight can share a call.
            losses, start = [], 0
            for total_weight, batches in groupby(self._sum_batch_weights(indices).tolist()):
                stop = start + len(list(batches)) * self.batch_size
                solver.set_fused_l2(self.model.alpha / total_weight if total_weight else 0.0)
                losses.append(train(indices[start:stop], adds_penalty_gradient=False)[0])
                start = stop
            return np.concatenate(losses)
        return np.array(np.nan)  # The solver has suppressed a non-finite gradient.

    def _sum_batch_weights(self, indices: Array) -> Array:
        if self.sample_weight is None:
            return self._count_batch_rows(indices)
        starts = np.arange(0, len(indices), self.batch_size)
        return np.add.reduceat(self.sample_weight[indices], starts, dtype=np.float64)

    def _run_batches(self, indices: Array, backprop: Callable[..., tuple[float, list[Any]]]) -> Array:
        """Return the loss of each batch."""
        model, losses = self.model, []
        for start in range(0, len(indices), self.batch_size):
            self.check_interrupt()
            stop = start + self.batch_size
            rows = indices[start:stop] if model.shuffle else slice(start, stop)
            row_weights = None if self.sample_weight is None else self.sample_weight[rows]
            loss, grads = backprop(self.x[rows], self.y[rows], row_weights)
            model._optimizer.update_params(model.coefs_ + model.intercepts_, grads)
            losses.append(loss)
        return np.array(losses)

    def _run_sklearn_backprop(self, x: Any, y: Array, row_weights: Array | None) -> tuple[float, list[Any]]:
        """User code expects the L2 term in the gradients, so that zeroing one freezes its layer."""
        if isinstance(self.model._optimizer, Solver):
            self.model._optimizer.set_fused_l2(0.0)
        activations, *buffers = self._sklearn_buffers
        activations[0] = x
        loss, coef_grads, intercept_grads = self.model._backprop(x, y, row_weights, activations, *buffers)
        return loss, coef_grads + intercept_grads

    @cached_property
    def _sklearn_buffers(self) -> list[list[Any]]:
        """The activations, deltas, weight gradients and intercept gradients that `_backprop` takes."""
        coefs, intercepts = self.model.coefs_, self.model.intercepts_
        grads = [list(map(np.empty_like, arrays)) for arrays in (coefs, intercepts)]
        return [[None] * (len(coefs) + 1), [None] * len(coefs), *grads]

    def _run_backprop(
        self, x: Any, y: Array, row_weights: Array | None, rng: np.random.Generator | None
    ) -> tuple[float, list[Any]]:
        model, total_weight = self.model, len(y) if row_weights is None else float(row_weights.sum())
        if not total_weight:  # The compiled network too has no loss and no gradient then.
            model._optimizer.set_fused_l2(0.0)
            return 0.0, list(map(np.zeros_like, model.coefs_ + model.intercepts_))
        loss, grads, squared_weight_sum = compute_gradients(model, x, y, row_weights, rng)
        coef_grads, l2_coefficient = grads[::2], model.alpha / total_weight
        model._optimizer.apply_l2_penalty(l2_coefficient, model.coefs_, coef_grads)
        return loss + l2_coefficient / 2 * squared_weight_sum, coef_grads + grads[1::2]
