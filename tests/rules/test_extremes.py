"""Tests with values near the limits of float32, and hyperparameters at the limits of their ranges."""

import threading

import numpy as np
import pytest

import fastopt
from fastopt import Group, ProductGrad, RowGrad
from reference import Reference, assert_close, compute_state_fingerprint
from rule_table import CASES, parametrize_cases, parametrize_every_rule
from subprocesses import run_script


@pytest.mark.parametrize(("decay", "steps"), [(0.99999, 600_000), (0.9999, 60_000), (0.999, 9000)])
def test_slow_ema_converges_in_float32(decay, steps):
    param = np.array([1, -300, 1e-3, 2], np.float32)
    opt, initial_param = fastopt.SGD(param, ema_decay=decay), param.copy()
    zeros = np.zeros(4, np.float32)
    opt.step(zeros)
    param[:3] *= 1.005
    for _ in range(steps):
        opt.step(zeros)
    np.testing.assert_allclose(opt.ema_params, param + (initial_param - param) * decay**steps, 1e-6)
    assert opt.ema_params[3] == 2


def test_ema_of_row_advances_while_other_rows_are_updated():
    opt = fastopt.SGD([np.zeros((3, 1)), np.zeros(1)], 1.0, ema_decay=0.5)
    opt.step([RowGrad([0], [[-1.0]]), [-1.0]])
    opt.step([RowGrad([1], [[0.0]]), None])
    opt.step([RowGrad([2], [[0.0]]), None])
    assert [opt.state_dict()["state"]["params[0]"]["ema"][0, 0], opt.ema_params[1][0]] == pytest.approx(
        [0.875] * 2
    )


def test_slow_ema_converges_with_row_gradients():
    table = np.ones((2, 1), np.float32)
    opt = fastopt.SGD(table, ema_decay=0.99999)
    opt.step(np.zeros_like(table))
    table[:] = 1.002
    for step in range(10_000):
        opt.step(RowGrad([step % 2], [[0.0]]))
    np.testing.assert_allclose(opt.ema_params, 1.002 - 0.002 * 0.99999**10_000, 1e-6)


def test_ema_matches_reference_for_mixed_gradients_and_decay_changes(rng):
    table = rng.standard_normal((7, 3))
    opt, expected = fastopt.Momentum(table, 0.1, ema_decay=0.5), table.copy()
    for _ in range(200):
        if rng.random() < 0.1:
            opt.ema_decay = rng.choice([0.0, 0.5, 0.9, 1.0])
        rows = RowGrad(rng.integers(0, 7, 2), rng.standard_normal((2, 3)), lazy=rng.random() < 0.9)
        opt.step([rows, None, rng.standard_normal((7, 3))][rng.choice(3, p=[0.7, 0.2, 0.1])])
        expected += (1 - opt.ema_decay) * (table - expected)
        if rng.random() < 0.1:
            assert_close([opt.ema_params], [expected])


@parametrize_every_rule
def test_non_lazy_row_gradient_matches_dense_gradient(case, rng):
    sparse, dense = (case(np.ones((50, 70)), weight_decay=0.1, clip_norm=1.0) for _ in range(2))
    for _ in range(3):
        indices, values, grad = rng.integers(0, 50, 9), rng.integers(-9, 9, (9, 70)), np.zeros((50, 70))
        np.add.at(grad, indices, values)
        sparse.step(RowGrad(indices, values, lazy=False))
        dense.step(grad)
    assert compute_state_fingerprint(sparse) == compute_state_fingerprint(dense)


@parametrize_cases(case for case in CASES if hasattr(case.rule, "eps"))
@pytest.mark.parametrize("eps", [1e-16, 1e-18, 1e-20, 1e-34, 1e-37])
def test_tiny_eps_is_accurate_or_rejected(case, eps):
    grad = np.logspace(-22, -14, 50, dtype=np.float32)
    try:
        opt = case([np.zeros(50, np.float32)], eps=eps)
    except ValueError as error:
        assert eps < 1e-16 and "use at least" in str(error)
        return
    reference = Reference(case, opt.params, eps=eps)
    opt.step([grad])
    reference.step([grad])
    assert (abs(opt.params[0]) <= 1.15 * abs(reference.params[0]) + 1e-30).all()


@parametrize_every_rule
@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_largest_gradients_keep_state_finite(case, state_dtype, dtype):
    opt = case(
        np.zeros(300, dtype),
        state_dtype=state_dtype,
        **({"betas": (0.5, 0.01)} if hasattr(case.rule, "betas") else {}),
    )
    largest = 1.8e19 if dtype == "float32" or state_dtype else 1.3e154
    for step in range(9):
        opt.step(np.full(300, largest * (-1) ** (step // 4)))
    assert all(np.isfinite(value).all() for value in [opt.params, *opt.state.values()])


@pytest.mark.parametrize("rule", [fastopt.AMSGrad, fastopt.AMSBound])
@pytest.mark.parametrize(("state_dtype", "tolerance"), [("bfloat16", 0.01), ("int8", 0.12)])
def test_quantized_maximum_does_not_accumulate_rounding_errors(rule, state_dtype, tolerance, rng):
    optimizers = [rule(np.zeros(200, np.float32), state_dtype=dtype) for dtype in (None, state_dtype)]
    for grad in rng.standard_normal((20_000, 200), np.float32):
        for opt in optimizers:
            opt.step(grad)
    exact_maximum, quantized_maximum = (opt.state["max_exp_avg_sq"] for opt in optimizers)
    assert (quantized_maximum / exact_maximum).mean() == pytest.approx(1, abs=tolerance)


def test_group_indexing_creates_only_requested_group(monkeypatch):
    opt, created_groups = fastopt.SGD([Group(np.zeros(1)) for _ in range(300)]), []
    original = fastopt.ParamGroup.__init__
    monkeypatch.setattr(fastopt.ParamGroup, "__init__", lambda *args: created_groups.append(original(*args)))
    for index in range(300):
        opt.groups[index].lr = index
    assert len(created_groups) == 300
    assert [group.lr for group in opt.groups[-2:]] == [298, 299]


def run_kernels_on_small_stack():
    def run_kernels():
        ones = np.ones((300, 300))
        for param in (ones.copy(), ones.copy()[::2], ones.astype(np.float16)):
            opt = fastopt.AMSGrad(param, state_dtype="int8", clip_norm=1.0, ema_decay=0.5)
            opt.step(np.ones(param.shape[::-1]).T)
            opt.step(ProductGrad(ones[:3, : len(param)], ones[:3]))
        fastopt.losses.softmax_cross_entropy(ones.T, ones)
        print(fastopt.dense.backward(ones, ones)[0, 0])

    fastopt.losses, fastopt.dense  # noqa: B018
    threading.stack_size(64 * 1024)
    threading.Thread(target=run_kernels).start()


def test_kernels_fit_64_kib_stack():
    import inspect

    script = "import threading, numpy as np, fastopt\nfrom fastopt import ProductGrad\n"
    script += inspect.getsource(run_kernels_on_small_stack) + "run_kernels_on_small_stack()"
    assert run_script(script).split() == ["300.0"]


def test_betas_accept_numpy_array():
    assert fastopt.Adam(np.zeros(1), betas=np.array([0.5, 0.75])).betas == (0.5, 0.75)


@pytest.mark.peers
def test_betas_accept_tensor_and_omegaconf_list():
    import torch
    from omegaconf import OmegaConf

    for betas in (OmegaConf.create([0.5, 0.75]), torch.tensor([0.5, 0.75])):
        assert fastopt.Adam(np.zeros(1), betas=betas).betas == (0.5, 0.75)


def test_negative_lr_within_rounding_error_becomes_zero():
    for opt in (fastopt.SGD(np.ones(1), -2.8e-17), fastopt.SGD(np.ones(1), lambda step: -2.8e-17)):
        opt.step([1.0])
        assert (opt.params, opt.current_lr) == (1, 0)
    with pytest.raises(ValueError, match="at least 0"):
        opt.lr = -1e-9


@pytest.mark.peers
def test_nesterov_momentum_warmup_from_zero_matches_torch():
    import torch

    tensor = torch.zeros(1, dtype=torch.float64)
    opt, reference = fastopt.Nesterov(np.zeros(1), 0.1), torch.optim.SGD([tensor], 0.1, 0.9, nesterov=True)
    for momentum in (0.0, 0.3, 0.9, 0.0, 0.9):
        opt.momentum = reference.param_groups[0]["momentum"] = momentum
        tensor.grad = tensor + 1
        opt.step(opt.params + 1)
        reference.step()
    assert opt.params[0] == pytest.approx(tensor.item(), 1e-14)


def test_nesterov_requires_initial_momentum():
    with pytest.raises(ValueError, match="requires a momentum"):
        fastopt.SGD(np.zeros(1), nesterov=True)


def test_prodigy_state_remains_loadable_after_divergence():
    opt = fastopt.Prodigy(np.zeros(2, np.float32))
    for _ in range(60):
        opt.step([1.0, 1.0])
    assert np.isfinite(opt.state["d_numerator"])
    opt.load_state_dict(opt.state_dict())
