"""Compares the elementwise rules and all options with the float64 NumPy reference."""

import math

import numpy as np
import pytest

import fastopt
from fastopt import _kernels
from fastopt._kernels.common.cpu import supported_levels
from reference import Reference, assert_close, compute_state_fingerprint, create_random_arrays, run_steps
from rule_table import (
    ALL_CASES,
    ALL_OPTIONS,
    parametrize_every_case,
    parametrize_every_rule,
    parametrize_float_dtypes,
)

SHAPES = [(7, 11), (5,), (), (0, 3)]
OPTIONS = [
    {"weight_decay": 0.1, "decoupled_weight_decay": False},
    {"weight_decay": 0.1, "decoupled_weight_decay": True},
    {"bounds": (None, 0.5)},
    *({name: value} for name, value in ALL_OPTIONS.items() if name != "weight_decay"),
    ALL_OPTIONS,
]


def test_rule_table_covers_every_rule():
    assert {case.rule for case in ALL_CASES} == set(fastopt.RULES.values())


def assert_matches_reference(case, dtype, rng, steps, grad_scale=1.0, **options):
    params = create_random_arrays(rng, SHAPES, dtype)
    reference, opt = Reference(case, params, **options), case(params, **options)
    for step in range(steps):
        if step == steps // 2:
            reference.settings.lr = opt.lr = opt.lr / 3
        grads = create_random_arrays(rng, SHAPES, dtype)
        opt.step(grads, grad_scale=grad_scale)
        reference.step(grads, grad_scale)
    assert_close(params, reference.params)
    return opt, reference


@parametrize_every_case
@parametrize_float_dtypes
def test_100_steps(case, dtype, simd_level, rng):
    opt, _ = assert_matches_reference(case, dtype, rng, 100)
    assert opt.step_count == 100


@parametrize_every_rule
@parametrize_float_dtypes
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
def test_options_match_reference(case, dtype, options, simd_level, rng):
    opt, reference = assert_matches_reference(case, dtype, rng, 12, grad_scale=0.7, **options)
    if "ema_decay" in options:
        assert_close(opt.ema_params, reference.averages)
    else:
        assert opt.ema_params is None
    if "clip_norm" in options:
        assert opt.grad_norm == pytest.approx(reference.grad_norm, rel=1e-7 if dtype == "float32" else 1e-15)
    else:
        assert opt.grad_norm is None


@parametrize_every_case
@pytest.mark.parametrize("options", [{}, {**ALL_OPTIONS, "state_dtype": "bfloat16"}], ids=["bare", "all"])
def test_result_is_independent_of_simd_level_and_thread_count(case, options, monkeypatch, set_threads):
    def compute_fingerprint(level, threads):
        monkeypatch.setattr(_kernels, "level", level)
        set_threads(threads)
        rng = np.random.default_rng(1)
        params = create_random_arrays(rng, [(70_001,), (13,)], "float32") + create_random_arrays(
            rng, [(99, 301)]
        )
        return compute_state_fingerprint(run_steps(case(params, **options), 3))

    expected = compute_fingerprint("baseline", 1)
    for level, threads in zip(supported_levels()[::-1], (2, 3, 8), strict=False):
        assert compute_fingerprint(level, threads) == expected


@parametrize_every_case
@parametrize_float_dtypes
def test_result_is_independent_of_array_partitioning(case, dtype, rng):
    param = rng.standard_normal(20_000).astype(dtype)
    split_indices = np.sort(rng.integers(0, param.size, 30))
    pieces = [piece.copy() for piece in np.split(param, split_indices)]
    options = {**ALL_OPTIONS, "clip_norm": None}
    joined, split = case(param, **options), case(pieces, **options)
    for grad in create_random_arrays(rng, [param.shape] * 3, dtype):
        joined.step(grad)
        split.step(np.split(grad, split_indices))
    assert param.tobytes() == np.concatenate(pieces).tobytes()


@pytest.mark.parametrize(("name", "end"), [("adam", 1), ("amsgrad", -1), ("adabound", -1), ("amsbound", -1)])
def test_counterexample_of_reddi_et_al(name, end):
    x = np.zeros(1)
    opt = fastopt.RULES[name](x, lambda step: 0.5 / math.sqrt(step + 1), (0, 1 / 17), bounds=(-1, 1))
    for t in range(1, 3001):
        opt.step([4.0 if t % 3 == 1 else -1.0])
    assert x[0] == pytest.approx(end, abs=1e-12 if name == "adam" else 0.05)


def test_nesterov_parameter_is_textbook_lookahead_point(rng):
    curvature, lr, mu = rng.uniform(0.5, 2, 9), 0.05, 0.9
    x, u = rng.standard_normal(9), np.zeros(9)
    lookahead = x.copy()
    opt = fastopt.Nesterov(lookahead, lr, lr_in_momentum=True)
    for step in range(60):
        opt.lr = lr / (1 + step)
        opt.step(curvature * lookahead)
        u = mu * u - opt.lr * curvature * (x + mu * u)
        x += u
    assert_close([lookahead], [x + mu * u])


def test_centered_rmsprop_variance_is_never_negative(simd_level):
    weights, grad = np.zeros(16, np.float32), np.linspace(0.1, 3.1, 16, dtype=np.float32)
    opt = fastopt.RMSprop(weights, alpha=0.9, centered=True)
    for _ in range(500):
        opt.step(grad)
    assert np.isfinite(weights).all()


@parametrize_every_case
@parametrize_float_dtypes
def test_zero_gradient_or_zero_lr_leaves_parameter_unchanged(case, dtype):
    weights = np.ones(40, dtype)
    opt = case(weights, weight_decay=0.0)
    opt.step(np.zeros_like(weights))
    opt.lr = 0
    opt.step(np.zeros_like(weights))
    opt.step(np.ones_like(weights))
    assert (weights == 1).all()


@pytest.mark.parametrize("rule", [fastopt.AdaBound, fastopt.AMSBound])
def test_adabound_bounds_scale_with_schedule_across_resume(rule, tmp_path):
    def create_optimizer(weights):
        step_decay = fastopt.schedules.MultiStep(1e-3, [20])
        return rule(weights, fastopt.schedules.Warmup(step_decay, 10), (0, 0.999), gamma=0.1)

    weights, grad = np.zeros(2), np.array([1e4, 1e-6])  # one element at each bound
    opt = create_optimizer(weights)
    for t in range(1, 51):
        if t == 40:
            opt.save(tmp_path / "run.npz")
            opt = rule(weights, lr=0.5)
            opt.load(tmp_path / "run.npz")
        weights[:] = 0
        opt.step(grad)
        final = 0.1 * (min((t - 1) / 10, 1) if t <= 30 else 0.1)
        bounds = [final * (1 - 1 / (0.1 * t + 1)), final * (1 + 1 / (0.1 * t))]
        np.testing.assert_allclose(-weights / grad, bounds, rtol=1e-12)


@parametrize_every_rule
@pytest.mark.parametrize("t", [2**24, 2**31, 2**53])
def test_large_step_counts_advance(case, t):
    opt = run_steps(case([np.zeros(3, np.float32)]), 1)
    state = opt.state_dict()
    state["step_count"] = state["state"]["params[0]"]["step"] = t - 1
    opt.load_state_dict(state)
    before = opt.params[0].copy()
    run_steps(opt, 3)
    assert opt.step_count == opt.state_dict()["state"]["params[0]"]["step"] == t + 2
    assert np.isfinite(opt.params[0]).all()
    assert (opt.params[0] != before).all()
