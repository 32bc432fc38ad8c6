"""A ReLU MLP with softmax cross-entropy, in plain NumPy and with `fastopt.dense` and `ProductGrad`."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

import fastopt
from fastopt import dense


def init_params(sizes: Sequence[int], rng: np.random.Generator) -> list[np.ndarray]:
    """Return [weights, bias, weights, bias, ...] in float32, with Glorot's uniform weights."""
    params = []
    for fan_in, fan_out in pairwise(sizes):
        limit = np.sqrt(6 / (fan_in + fan_out))
        weights = rng.uniform(-limit, limit, (fan_in, fan_out))
        params += [weights.astype(np.float32), np.zeros(fan_out, np.float32)]
    return params


def run_forward(params: list[np.ndarray], x: np.ndarray) -> list[np.ndarray]:
    """Return each layer's input, then the logits."""
    activations = [x]
    for weights, bias in zip(params[:-2:2], params[1:-2:2], strict=True):
        activations.append(np.maximum(activations[-1] @ weights + bias, 0))
    return [*activations, activations[-1] @ params[-2] + params[-1]]


def compute_loss_and_grad(
    params: list[np.ndarray], batch: tuple[np.ndarray, ...]
) -> tuple[float, list[np.ndarray]]:
    x, y = batch
    *inputs, logits = run_forward(params, x)
    logits -= logits.max(axis=1, keepdims=True)
    log_p = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    rows = np.arange(len(y))
    delta = np.exp(log_p)
    delta[rows, y] -= 1
    delta /= len(y)
    grads: list[np.ndarray] = []
    for layer in reversed(range(len(inputs))):
        grads[:0] = [inputs[layer].T @ delta, delta.sum(axis=0)]
        if layer:
            delta = (delta @ params[2 * layer].T) * (inputs[layer] > 0)
    return -float(log_p[rows, y].mean()), grads


def compute_fused_loss_and_grad(
    params: list[np.ndarray], batch: tuple[np.ndarray, ...]
) -> tuple[float, list]:
    """Return the loss and gradients, with each weight gradient as a `ProductGrad` that `step` evaluates."""
    x, y = batch
    inputs = [x]
    for weights, bias in zip(params[:-2:2], params[1:-2:2], strict=True):
        inputs.append(dense.forward(inputs[-1], weights, bias, relu=True))
    loss, delta = fastopt.losses.softmax_cross_entropy(dense.forward(inputs[-1], *params[-2:]), y)
    grads: list = []
    for layer in reversed(range(len(inputs))):
        grads[:0] = [fastopt.ProductGrad(inputs[layer], delta), delta.sum(axis=0)]
        if layer:
            delta = dense.backward(delta, params[2 * layer], relu_output=inputs[layer])
    return loss, grads


def compute_accuracy(params: list[np.ndarray], x: np.ndarray, y: np.ndarray) -> float:
    return float((run_forward(params, x)[-1].argmax(axis=1) == y).mean())


def iterate_batches(
    x: np.ndarray, y: np.ndarray, size: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield one shuffled epoch."""
    order = rng.permutation(len(x))
    for start in range(0, len(x), size):
        rows = order[start : start + size]
        yield x[rows], y[rows]
