"""What `fit` and schedules add to a bare loop, and whole runs of a small model against NumPy and torch."""

import io
from contextlib import redirect_stderr
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch.optim import lr_scheduler

import fastopt
from fastopt import schedules
from settings import create_torch_thread_variants
from test_losses import compute_numpy_softmax_loss

ROWS, FEATURES, CLASSES = 8192, 64, 10
rng = np.random.default_rng(0)
X = rng.normal(size=(ROWS, FEATURES)).astype(np.float32)
Y = (X @ rng.normal(size=(FEATURES, CLASSES))).argmax(axis=1)


def iterate_shuffled_batches(size):
    order = rng.permutation(ROWS)
    return (order[start : start + size] for start in range(0, ROWS, size))


@pytest.mark.parametrize(
    ("case", "size"),
    [
        ("arrays, batches of 32", 32),
        ("arrays, online", 1),
        ("arrays, full batch", None),
        ("arrays with a bar, batches of 32", 32),
        ("DataFrame, batches of 32", 32),
        ("memory map, batches of 32", 32),
        ("CSR matrix, batches of 32", 32),
    ],
)
def test_overhead(compare, benchmark, tmp_path, case, size):
    """The model does nothing, and the limit is a loop that only gathers the rows and steps."""
    np.save(tmp_path / "x.npy", X)
    x = {
        "DataFrame": pd.DataFrame(X),
        "memory map": np.load(tmp_path / "x.npy", mmap_mode="r"),
        "CSR matrix": sparse.csr_array(X * (X > 1)),
    }.get(case.partition(",")[0], X)
    take = x.__getitem__ if sparse.issparse(x) else lambda rows: X.take(rows, axis=0)
    opt, grad = fastopt.SGD(np.zeros(4)), np.zeros(4)
    epochs = {None: 2000, 1: 1, 32: 8}[size]

    def model(w, batch):
        return 0.0, grad

    def with_fit():
        with redirect_stderr(io.StringIO()):
            fastopt.fit(model, opt, (x, Y), epochs=epochs, batch_size=size, progress="a bar" in case)

    def bare():
        for _ in range(epochs):
            for batch in (
                ((take(rows), Y[rows]) for rows in iterate_shuffled_batches(size)) if size else [(x, Y)]
            ):
                opt.step(model(None, batch)[1])

    batches = epochs * ROWS // (size or ROWS)
    seconds = compare("fit overhead", case, {"fastopt": with_fit, "limit": bare}, batches=batches)
    benchmark.extra_info["added_seconds_per_batch"] = (seconds["fastopt"] - seconds["limit"]) / batches


LONG = 10**9  # steps, so that no schedule ends during its benchmark
SCHEDULES = {
    "Step": (schedules.Step(0.1, LONG), partial(lr_scheduler.StepLR, step_size=LONG)),
    "Cosine": (schedules.Cosine(0.1, LONG), partial(lr_scheduler.CosineAnnealingLR, T_max=LONG)),
    "OneCycle": (
        schedules.OneCycle(0.1, LONG),
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=LONG, cycle_momentum=False),
    ),
    "Warmup, then Cosine": (
        schedules.Warmup(schedules.Cosine(0.1, LONG), 10, start_factor=1 / 3),
        lambda opt: lr_scheduler.SequentialLR(
            opt, [lr_scheduler.LinearLR(opt, total_iters=10), lr_scheduler.CosineAnnealingLR(opt, LONG)], [10]
        ),
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule(compare, name):
    """The limit is the same step at a constant rate."""
    schedule, build_scheduler = SCHEDULES[name]
    grad = np.ones(1024, np.float32)
    param = torch.zeros(1024, requires_grad=True)
    param.grad = torch.from_numpy(grad)
    theirs = torch.optim.Adam([param], lr=0.1, fused=True)
    scheduler = build_scheduler(theirs)
    contenders = {
        label: partial(fastopt.Adam(np.zeros_like(grad), lr).step, grad)
        for label, lr in [("fastopt", schedule), ("limit", 0.1)]
    }
    contenders |= create_torch_thread_variants("torch fused", lambda: (theirs.step(), scheduler.step()))
    compare("A step of Adam on 1 Ki elements under a schedule", name, contenders)


@pytest.mark.parametrize("size", [32, 512])
def test_softmax_regression(compare, size):
    """One epoch of Adam from zero weights."""

    def loss_and_grad(w, batch):
        loss, slope = fastopt.losses.softmax_cross_entropy(batch[0] @ w, batch[1])
        return loss, batch[0].T @ slope

    def with_fit():
        w = np.zeros((FEATURES, CLASSES), np.float32)
        fastopt.fit(loss_and_grad, fastopt.Adam(w), (X, Y), epochs=1, batch_size=size, progress=False)
        return w

    def with_numpy():
        w, mean, square = np.zeros((3, FEATURES, CLASSES), np.float32)
        for t, rows in enumerate(iterate_shuffled_batches(size), 1):
            x = X.take(rows, axis=0)
            grad = x.T @ compute_numpy_softmax_loss(x @ w, Y[rows])[1]
            mean += 0.1 * (grad - mean)
            square += 0.001 * (grad * grad - square)
            w -= 1e-3 / (1 - 0.9**t) * mean / (np.sqrt(square / (1 - 0.999**t)) + 1e-8)
        return w

    def with_torch():
        w = torch.zeros(FEATURES, CLASSES, requires_grad=True)
        opt, x, y = torch.optim.Adam([w], fused=True), torch.from_numpy(X), torch.from_numpy(Y)
        for rows in torch.randperm(ROWS).split(size):
            opt.zero_grad()
            torch.nn.functional.cross_entropy(x.index_select(0, rows) @ w, y[rows]).backward()
            opt.step()
        return w.detach().numpy()

    for run in with_fit, with_numpy, with_torch:
        assert np.mean((X @ run()).argmax(axis=1) == Y) > 0.6
    contenders = {
        "fastopt": with_fit,
        "NumPy": with_numpy,
        **create_torch_thread_variants("torch", with_torch),
    }
    compare(
        "fit",
        f"an epoch of softmax regression, {ROWS:,} x {FEATURES}, batches of {size}",
        contenders,
        target=2,
    )
