"""Very many steps, arrays and elements."""

import gc
import sys
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

import fastopt
from fastopt import RowGrad, losses, schedules
from subprocesses import run_isolated


def run_million_steps():
    def run_thousand_steps():
        for _ in range(993):
            opt.step(dense)
        for grads in unusual_grad_dicts:
            with suppress(ValueError, IndexError, FloatingPointError):
                opt.step(grads)
        opt.ema_decay = None if opt.ema_decay else 0.9
        opt.load_state_dict(opt.state_dict())
        opt.lr = schedules.Cosine(0.1, 10**6) if opt.step_count % 7 == 0 else 0.1
        losses.softmax_cross_entropy(grad, [0, 1, 0])

    def measure_usage_after(thousand_count):
        for _ in range(thousand_count):
            run_thousand_steps()
        gc.collect()
        memory = tracemalloc.get_traced_memory()[0]
        return np.array([memory, sys.getallocatedblocks(), sys.getrefcount(grad), sys.getrefcount(param)])

    param, grad = np.zeros((3, 2)), np.ones((3, 2))
    opt, dense = fastopt.Adam({"w": param}), {"w": grad}
    unusual_grads = [
        param,
        grad.tolist(),
        grad * np.nan,
        grad.T,
        RowGrad([0, 0, 1], grad),
        RowGrad([0, 1, 9], grad),
        None,
    ]
    unusual_grad_dicts = [{"w": unusual_grad} for unusual_grad in unusual_grads]
    tracemalloc.start()
    before = measure_usage_after(20)
    memory, blocks, *references = measure_usage_after(1000) - before
    assert opt.step_count > 10**6
    assert blocks < 700, blocks  # Free lists grow slightly. A leak on any one path would add 1,000.
    assert memory < 200_000
    assert not any(references)


@pytest.mark.slow
def test_million_steps_leak_no_memory():
    run_isolated(run_million_steps)


def create_and_delete_optimizers():
    def measure_usage_after(optimizer_count):
        for _ in range(optimizer_count):
            fastopt.Adam([np.zeros((50, 2, 2, 2))], ema_decay=0.5).step([np.ones((50, 2, 2, 2))])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    before = measure_usage_after(50)
    assert measure_usage_after(500) - before < 500 * 100


@pytest.mark.slow
def test_creating_and_deleting_optimizers_leaks_no_memory():
    run_isolated(create_and_delete_optimizers)


@pytest.mark.slow
def test_100_000_interleaved_arrays_are_updated():
    """Comparing each pair for overlap would take hours. `checks/timings.py` measures the growth."""
    matrix, grad = np.zeros((2, 100_000)), np.arange(200_000.0).reshape(2, -1)
    opt = fastopt.Momentum(dict(enumerate(matrix.T)), 1.0, clip_norm=np.inf)
    opt.step(dict(enumerate(grad.copy().T)), zero_grad=True)
    assert (matrix == -grad).all()
    assert opt.grad_norm == pytest.approx(np.linalg.norm(grad), rel=1e-14)


@pytest.mark.large
def test_array_with_more_than_2_pow_31_elements_is_updated():
    size = 2**31 + 17
    param, grad, nonzero_indices = (
        np.zeros(size, np.float32),
        np.zeros(size, np.float32),
        [0, 2**31 - 1, 2**31, size - 1],
    )
    grad[nonzero_indices] = 1
    opt = fastopt.Momentum(param, 1.0, momentum=0.5, state_dtype="bfloat16", clip_norm=np.inf)
    opt.step(grad)
    assert opt.grad_norm == 2
    opt.step(RowGrad([size - 1], [1]))
    assert param[nonzero_indices].tolist() == [-1, -1, -1, -2.5]
    opt.step(grad[::-1])
    assert param[[*nonzero_indices, 16, 17]].tolist() == [-2.5, -1.5, -1.5, -4.25, -1, -1]
    assert np.count_nonzero(param) == 6
