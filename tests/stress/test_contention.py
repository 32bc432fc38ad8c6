"""More threads than cores, and callers that compete for the pool."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import fastopt
from fastopt import losses
from reference import compute_state_fingerprint
from subprocesses import run_isolated

ROWS, CLASSES = 2000, 150


def train(seed, before_step=lambda step: None):
    """Exercise every parallel path: both passes, a RowGrad, a non-finite gradient and a loss."""
    rng = np.random.default_rng(seed)
    logits = rng.standard_normal((ROWS, CLASSES), np.float32)
    labels, table = rng.integers(CLASSES, size=ROWS), np.zeros((ROWS, CLASSES))
    opt = fastopt.Adam([logits, table], 0.1, nonfinite="skip", state_dtype="bfloat16")
    for step in range(12):
        before_step(step)
        _, grad = losses.softmax_cross_entropy(logits, labels)
        if step == 5:
            grad[::100] = np.nan
        opt.step([np.asfortranarray(grad) if step % 2 else grad, fastopt.RowGrad(np.arange(ROWS) // 2, grad)])
    assert opt.skipped_steps == 1
    return compute_state_fingerprint(opt)


def oversubscribe_two_cores():
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    fastopt.set_num_threads(1)
    expected = [train(seed) for seed in range(2)]
    fastopt.set_num_threads(8)
    assert train(0) == expected[0]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(train, [0, 1] * 4)) == expected * 4


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs sched_setaffinity")
def test_8_callers_and_8_pool_threads_on_2_cores():
    run_isolated(oversubscribe_two_cores)


def test_thread_count_can_change_during_steps(set_threads):
    set_threads(1)
    expected = train(0)
    train_with_changing_threads = partial(train, before_step=lambda step: set_threads(1 + step * 5 % 8))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(train_with_changing_threads, [0] * 3)) == [expected] * 3


def test_short_jobs_lose_no_wakeup_or_chunk(set_threads):
    set_threads(8)
    param, grad = np.zeros(2**18, np.float32), np.ones(2**18, np.float32)
    for _ in range(100):  # A new optimizer uses workers until its autotuner has timed both modes.
        opt = fastopt.SGD(param, 1.0)
        for _ in range(8):
            opt.step(grad)
    assert (param == -800).all()


def test_checkpoint_during_steps_is_consistent(tmp_path):
    opt, loaded = (fastopt.SGD(np.zeros(100_000), 1.0) for _ in range(2))
    with ThreadPoolExecutor(2) as pool:
        steps = pool.map(opt.step, [np.ones(100_000)] * 300)
        for _ in range(20):
            opt.save(tmp_path / "run.npz")
            loaded.load(tmp_path / "run.npz")
            assert (loaded.params == -loaded.step_count).all()
        assert len(list(steps)) == opt.step_count
