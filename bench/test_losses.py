"""Each loss with its gradient, against plain NumPy and torch's forward and backward passes."""

from functools import partial

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_limits
from torch.nn import functional

from fastopt import losses
from fastopt._runtime.timing import TimedFunction
from settings import create_torch_thread_variants

SHAPES = [(64, 10), (4096, 10), (256, 100), (1000, 37), (64, 1000), (512, 1000), (4096, 1000)]


# The NumPy versions work in place wherever they can, and check nothing.
def compute_numpy_mse(x, t):
    error = x - t
    loss = np.vdot(error, error) / x.size
    error *= 2 / x.size
    return loss, error


def compute_numpy_softmax_loss(x, labels):
    rows = np.arange(len(x))
    grad = x - x.max(axis=1, keepdims=True)
    chosen = grad[rows, labels]
    np.exp(grad, out=grad)
    totals = grad.sum(axis=1)
    grad *= (1 / len(x) / totals)[:, None]
    grad[rows, labels] -= 1 / len(x)
    return (np.log(totals) - chosen).sum() / len(x), grad


def compute_numpy_binary_loss(x, t):
    work = np.abs(x)
    linear = (work.sum() + x.sum()) / 2 - np.vdot(x, t)
    np.exp(np.negative(work, out=work), out=work)
    loss = (linear + np.log1p(work, out=work).sum()) / x.size
    np.tanh(np.multiply(x, 0.5, out=work), out=work)
    work *= 0.5
    work += 0.5
    work -= t
    work /= x.size
    return loss, work


CASES = {
    "mean_squared_error": (compute_numpy_mse, functional.mse_loss),
    "softmax_cross_entropy": (compute_numpy_softmax_loss, functional.cross_entropy),
    "binary_cross_entropy": (compute_numpy_binary_loss, functional.binary_cross_entropy_with_logits),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_loss(compare, name, shape, dtype):
    rng = np.random.default_rng(0)
    x = rng.normal(0, 3, shape).astype(dtype)
    if name == "softmax_cross_entropy":
        t = rng.integers(shape[1], size=shape[0])
    else:
        t = rng.integers(2, size=shape).astype(dtype)
    ours, (in_numpy, set_up_torch) = getattr(losses, name), CASES[name]
    torch_x, torch_t = torch.from_numpy(x).requires_grad_(), torch.from_numpy(t)

    def with_torch():
        torch_x.grad = None
        loss = set_up_torch(torch_x, torch_t)
        loss.backward()
        return loss.item(), torch_x.grad

    with threadpool_limits(1, "blas"):
        results = in_numpy(x, t), with_torch()
    for loss, grad in results:
        assert loss == pytest.approx(ours(x, t)[0], rel=1e-3)
        np.testing.assert_allclose(grad, ours(x, t)[1], atol=1e-6)
    contenders = {
        "fastopt": lambda: ours(x, t),
        # With more threads, BLAS is slower at these dot products and then spins on the cores.
        "NumPy": TimedFunction(lambda: in_numpy(x, t), partial(threadpool_limits, 1, "blas")),
        **create_torch_thread_variants("torch", with_torch),
    }
    compare("losses", f"{name}, {shape[0]:,} x {shape[1]:,}, {dtype}", contenders, target=2)
