"""Prediction, and the gradients of single batches where a whole epoch cannot run in compiled code.

The dense layers run on `fastopt.nn`'s network. SciPy multiplies a sparse input by the first layer's weights,
and scikit-learn's functions compute the output activation and the loss. BLAS is avoided: after any call, even
a dot product, its threads spin and compete with fastopt's.
"""

from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse
from sklearn.neural_network import _multilayer_perceptron

from fastopt import _kernels
from fastopt._core.dtypes import Array
from fastopt._core.products import ProductGrad
from fastopt.nn._epochs import MIN_FACTORED_SIZE
from fastopt.nn._inputs import to_gatherable, to_network_params
from fastopt.nn._network import create_network, predict_rows
from fastopt.sklearn._overrides import get_loss_name


def get_network_params(model: Any) -> list[Array]:
    """Return the model's arrays in the order `[coef, intercept, coef, intercept, ...]`."""
    return list(chain.from_iterable(zip(model.coefs_, model.intercepts_, strict=True)))


def has_large_layer(coefs: list[Array]) -> bool:
    return any(coef.size >= MIN_FACTORED_SIZE for coef in coefs)


def is_blas_faster(model: Any, x: object) -> bool:
    """Return whether the model has large dense matmuls and the kernels have only 128-bit vectors."""
    batch_size = 200 if model.batch_size == "auto" else min(model.batch_size, 200)
    has_narrow_vectors = _kernels.load("dense").should_use_blas(batch_size, 1, 1)
    return has_narrow_vectors and has_large_layer(model.coefs_[1:] if issparse(x) else model.coefs_)


def _apply_sparse_layer(model: Any, x: Any) -> Array:
    output: Array = x @ model.coefs_[0]
    output += model.intercepts_[0]
    if len(model.coefs_) > 1:
        _multilayer_perceptron.ACTIVATIONS[model.activation](output)
    return output


def predict(model: Any, x: Any) -> Array:
    """Return the output after its activation, of shape (rows, outputs), in the inputs' common dtype."""
    dtype = np.result_type(x.dtype, np.float32, *model.coefs_)
    params = [param.astype(dtype, copy=False) for param in get_network_params(model)]
    if issparse(x):
        x, params = _apply_sparse_layer(model, x), params[2:]
        if params and not np.isfinite(x).all():  # The weights have diverged, and `predict_rows` would raise.
            return np.full((len(x), len(params[-1])), np.nan, dtype)
    output: Array = (
        predict_rows(to_network_params(params), model.activation, to_gatherable(x, "X")) if params else x
    )
    _multilayer_perceptron.ACTIVATIONS[model.out_activation_](output)
    return output


class BatchGradients(NamedTuple):
    """The loss and the gradients of one batch, both without the L2 term, and the weights' sum of squares."""

    loss: float
    grads: list[Any]  # in the order of `get_network_params`
    squared_weight_sum: float


def compute_gradients(
    model: Any, x: Any, y: Array, row_weights: Array | None, rng: np.random.Generator | None
) -> BatchGradients:
    """Run the forward and backward passes over one batch. `squared_weight_sum` is 0 if `model.alpha` is.

    Args:
        model: The estimator.
        x: Shape (rows, features), dense or CSR.
        y: Shape (rows, outputs).
        row_weights: Shape (rows,), with a positive sum, or None.
        rng: Draws the dropout masks. It is None without dropout.
    """
    params = get_network_params(model)
    if not issparse(x):
        return _run_dense_layers(model, params, x, y, row_weights, rng)
    hidden = _apply_sparse_layer(model, x)
    grads: list[Any] = []
    squared_sum = 0.0
    if len(params) == 2:
        loss, delta = _apply_loss(model, hidden, y, row_weights), hidden
    else:
        mask = None
        if rng:
            is_kept = rng.random(hidden.shape, np.float32) >= model.dropout
            mask = is_kept / hidden.dtype.type(1 - model.dropout)
        inputs = hidden if mask is None else hidden * mask
        loss, (delta, *grads), squared_sum = _run_dense_layers(
            model, params[2:], inputs, y, row_weights, rng, True
        )
        if mask is not None:
            delta *= mask
        if model.activation == "relu":  # scikit-learn's masked assignment takes ten times as long.
            delta *= hidden != 0
        else:
            _multilayer_perceptron.DERIVATIVES[model.activation](hidden, delta)
    if model.alpha:
        squared_sum += np.einsum("ij,ij->j", params[0], params[0]).sum()
    return BatchGradients(loss, [x.T @ delta, delta.sum(axis=0), *grads], squared_sum)


def _run_dense_layers(
    model: Any,
    params: list[Array],
    x: Array,
    y: Array,
    row_weights: Array | None,
    rng: np.random.Generator | None,
    with_input_grads: bool = False,
) -> BatchGradients:
    """With `with_input_grads`, the gradient of `x` precedes those of `params`."""
    seed = int(rng.integers(2**63)) if rng else 0
    params = to_network_params(list(map(np.ascontiguousarray, params)))
    network = create_network(params, model.activation, x, len(x), model.dropout, seed)
    network.set_rows(None)
    buffers = network.allocate_grads(MIN_FACTORED_SIZE, with_input_grads)
    if model.alpha:
        network.set_l2_penalty(model.alpha, False)
    network.run_batches(0, 1, True, False, False)
    network.output_grads[-1][...] = network.outputs
    loss = _apply_loss(model, network.output_grads[-1], y, row_weights)
    network.run_batches(0, 1, False, False, True)
    grads = [
        ProductGrad(network.inputs[index // 2], network.output_grads[index // 2])
        if buffer is None
        else buffer
        for index, buffer in enumerate(buffers)
    ]
    grads = [network.input_grads, *grads] if with_input_grads else grads
    return BatchGradients(loss, grads, network.squared_weight_sum)


def _apply_loss(model: Any, output: Array, y: Array, row_weights: Array | None) -> float:
    """Return the mean loss of the last layer's `output`, and overwrite `output` with its gradient."""
    _multilayer_perceptron.ACTIVATIONS[model.out_activation_](output)
    loss: float = _multilayer_perceptron.LOSS_FUNCTIONS[get_loss_name(model)](y, output, row_weights)
    output -= y
    output *= 1 / len(y) if row_weights is None else row_weights[:, None] / row_weights.sum()
    return loss
