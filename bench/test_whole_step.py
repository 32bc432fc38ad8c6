"""Forward, backward and update of NumPy networks, against torch and against NumPy's own products."""

import time
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

import fastopt
import network
from fastopt._runtime.timing import TimedFunction
from peaks import BLAS_SPIN_SECONDS, count_step_bytes, count_step_flops, measure_bandwidth, measure_fma_peak
from settings import ALL_THREADS, COMPILER_WARNINGS, create_torch_thread_variants

pytestmark = COMPILER_WARNINGS

WIDTHS = {
    "1K": (21, 33, 10),
    "50K": (150, 210, 90, 10),
    "500K": (784, 450, 330, 10),
    "5M": (1003, 1490, 1310, 1170, 37),
    "18M": (1777, 2309, 2050, 1931, 2690, 75),
    "50M": (2950, 4099, 4370, 4550, 120),
}
LARGE = ("5M", "18M", "50M")
TARGETS = {1: 2.5, 8: 2.5, 32: 2.5, 64: 2, 128: 1.7}
CASES = [
    *((name, rows) for name in WIDTHS if name not in LARGE for rows in (1, 32, 512, 4096)),
    *((name, rows) for name in LARGE for rows in (*TARGETS, 512)),
    ("5M", 4096),
    ("18M", 4096),
]
COMPILED_AT = (32, 128)  # rows; each case takes torch.compile far longer than its timing
RATE = 1e-5  # so low that the one batch is never learned, which would end in subnormal gradients


def create_numpy_step(widths, batch, loss_and_grad):
    params = network.init_params(widths, np.random.default_rng(0))
    optimizer = fastopt.AdamW(params, lr=RATE)
    return lambda: optimizer.step(loss_and_grad(params, batch)[1])


def create_torch_step(widths, batch, compiled):
    torch.manual_seed(0)
    layers = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU(inplace=True))]
    model, (x, y) = nn.Sequential(*layers[:-1]), map(torch.from_numpy, batch)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)

    def loss():
        return nn.functional.cross_entropy(model(x), y)

    if compiled:
        torch.compiler.reset()  # or it would soon stop compiling this function for further models
        loss = torch.compile(loss, dynamic=False)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


@contextmanager
def wait_for_blas_threads():
    yield
    time.sleep(BLAS_SPIN_SECONDS)


@pytest.mark.parametrize(("name", "rows"), CASES)
def test_whole_step(compare, benchmark, name, rows):
    widths, rng = WIDTHS[name], np.random.default_rng(1)
    batch = rng.standard_normal((rows, widths[0]), np.float32), rng.integers(widths[-1], size=rows)
    operations, moved = count_step_flops(widths, rows), count_step_bytes(widths)
    contenders = {
        "fastopt": TimedFunction(
            create_numpy_step(widths, batch, network.compute_fused_loss_and_grad), wait_for_blas_threads
        ),
        "fastopt, with NumPy's matmuls": TimedFunction(
            create_numpy_step(widths, batch, network.compute_loss_and_grad), wait_for_blas_threads
        ),
        **create_torch_thread_variants("torch eager", create_torch_step(widths, batch, compiled=False)),
    }
    if operations > 1e10 and ALL_THREADS > 1:  # one thread has no chance, and would take most of the time
        del contenders["torch eager, 1 threads"]
    if name in LARGE and rows in COMPILED_AT:
        contenders["torch.compile"] = create_torch_step(widths, batch, compiled=True)
    size = sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))
    seconds = compare(
        "NumPy: forward, backward and update",
        f"MLP of {size:,} parameters, {rows:,} row{'s' * (rows > 1)}",
        contenders,
        target=TARGETS.get(rows) if name in LARGE else None,
        moved=moved,
        rounds=5 if operations < 1e10 else 3,
    )
    # Weights that fit the caches can exceed the memory's bandwidth.
    benchmark.extra_info["shares"] = {
        "Of peak": operations / seconds["fastopt"] / measure_fma_peak(),
        "Of bandwidth": moved / seconds["fastopt"] / measure_bandwidth(),
    }
    benchmark.extra_info["peaks"] = {"operations": measure_fma_peak(), "bytes": measure_bandwidth()}
