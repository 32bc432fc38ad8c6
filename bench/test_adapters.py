"""The adapters against what they replace, inside real training."""

import time
from copy import deepcopy
from functools import cache, partial

import numpy as np
import pytest
import torch
from scipy.optimize import OptimizeResult, minimize
from torch import nn

import fastopt
from fastopt._runtime.timing import TimedFunction
from image_data import load_fashion_mnist
from settings import ALL_THREADS, limit_torch_threads

fashion_mnist = cache(load_fashion_mnist)


def create_mlp(*widths):
    layers = [nn.Linear(784, widths[0])]
    for inputs, outputs in zip(widths, [*widths[1:], 10], strict=True):
        layers += [nn.ReLU(), nn.Linear(inputs, outputs)]
    return nn.Sequential(*layers)


def create_cnn():
    layers = [nn.Unflatten(1, (1, 28, 28))]
    for inputs, outputs in [(1, 16), (16, 32), (32, 64)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 10)).to(memory_format=torch.channels_last)


def create_transformer():
    blocks = [nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True) for _ in range(4)]
    return nn.Sequential(
        nn.Unflatten(1, (4, 196)), nn.Linear(196, 64), *blocks, nn.Flatten(), nn.Linear(256, 10)
    )


MODELS = {
    "small MLP": partial(create_mlp, 16),
    "CNN": create_cnn,
    "transformer": create_transformer,
    "MLP": partial(create_mlp, 256, 128),
    "wide MLP": partial(create_mlp, 768, 512),
    "very wide MLP": partial(create_mlp, 2048, 2048),
}


def create_training_timer(model, optimizer_class, batches):
    """Return a function that trains on, and returns the mean time of `step` alone."""
    model = deepcopy(model)
    optimizer = optimizer_class(model.parameters())
    x, y = map(torch.from_numpy, fashion_mnist()[:2])
    generator = torch.Generator().manual_seed(0)

    def train():
        seconds = 0.0
        for rows in torch.randint(len(x), (batches, 64), generator=generator):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            start = time.perf_counter()
            optimizer.step()
            seconds += time.perf_counter() - start
        return seconds / batches

    train()
    return train


# Both train with the same number of torch's threads, which decides in whose cache a step finds its data.
@pytest.mark.parametrize("threads", sorted({1, ALL_THREADS}))
@pytest.mark.parametrize(
    ("rule", "name"), [*(("Adam", name) for name in MODELS), ("SGD", "CNN"), ("SGD", "MLP")]
)
def test_torch_step(compare, rule, name, threads):
    torch.manual_seed(0)
    model = MODELS[name]()
    sizes = [param.numel() for param in model.parameters()]
    arguments = {"lr": 0.01, "momentum": 0.9} if rule == "SGD" else {}
    classes = {
        "fastopt": partial(getattr(fastopt.torch, rule), **arguments),
        "torch fused": partial(getattr(torch.optim, rule), fused=True, **arguments),
    }
    batches = 40 if sum(sizes) <= 2**20 else 10
    compare(
        "PyTorch: one step inside a training loop",
        f"{rule}, {name}, {sum(sizes):,} parameters in {len(sizes)} tensors, "
        f"{threads} thread{'s' * (threads > 1)}",
        {
            label: TimedFunction(
                create_training_timer(model, each, batches), partial(limit_torch_threads, threads), True
            )
            for label, each in classes.items()
        },
        target=2 if sum(sizes) <= 2**20 else 1,
        moved=sum(sizes) * 4 * (5 if rule == "SGD" else 7),
    )


def minimize_with_numpy_adam(fun, x0, jac, maxiter, gtol, **_):
    """SciPy has no Adam, so this is the method that one would write."""
    x, m, v = x0.copy(), np.zeros_like(x0), np.zeros_like(x0)
    for t in range(1, maxiter + 1):
        g = jac(x.copy())
        if np.abs(g).max() <= gtol:
            break
        m += 0.1 * (g - m)
        v += 0.001 * (g * g - v)
        x -= 1e-3 / (1 - 0.9**t) * m / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    return OptimizeResult(x=x, fun=fun(x))


@pytest.mark.parametrize("size", [10, 100_000])
def test_scipy_minimize(compare, size):
    curvature = np.linspace(1, 10, size)
    run = partial(
        minimize,
        lambda x: 0.5 * (curvature * x * x).sum(),
        np.ones(size),
        jac=lambda x: curvature * x,
        options={"maxiter": 200, "gtol": 0},
    )
    compare(
        "SciPy: 200 iterations of Adam on a quadratic",
        f"{size:,} variables",
        {
            "fastopt": partial(run, method=fastopt.scipy.Adam),
            "NumPy": partial(run, method=minimize_with_numpy_adam),
        },
    )
