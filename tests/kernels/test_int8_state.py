"""Optimizer state quantized to int8."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from ml_dtypes import bfloat16

import fastopt
from fastopt import ProductGrad, RowGrad, _kernels
from reference import Reference, compute_state_fingerprint, create_random_arrays, run_steps
from rule_table import parametrize_every_case, parametrize_every_rule, parametrize_float_dtypes


@parametrize_every_case
@parametrize_float_dtypes
def test_updates_match_full_precision_state(case, dtype, simd_level, rng):
    params = [np.zeros(1000, dtype)]
    opt, reference = case(params, state_dtype="int8"), Reference(case, params)
    for grad in create_random_arrays(rng, [(1000,)] * 30, dtype):
        opt.step([grad])
        reference.step([grad])
    assert np.linalg.norm(params[0] - reference.params[0]) < 0.15 * np.linalg.norm(reference.params[0])


@parametrize_every_rule
def test_block_trains_gradients_spanning_four_orders_of_magnitude(case, rng):
    magnitudes = np.resize([1, 1e-2, 1e-4], 768)
    full, quantized = (case(np.zeros(768, np.float32), state_dtype=value) for value in (None, "int8"))
    for _ in range(300):
        grad = magnitudes * (1 + rng.standard_normal(768))
        full.step(grad)
        quantized.step(grad)
    ratios = (quantized.params / full.params).reshape(-1, 3)
    assert ratios.mean(axis=0) == pytest.approx(1, abs=0.07)
    assert 0.5 < ratios.min() <= ratios.max() < 2


@pytest.mark.parametrize(
    "rule", [fastopt.Adam, fastopt.NAdam, fastopt.Adamax, fastopt.AdaBelief, fastopt.AMSGrad]
)
def test_step_is_bounded_for_any_gradient_range(rule, rng):
    opt, magnitudes = (
        rule(np.zeros(512, np.float32), 1.0, eps=1e-15, state_dtype="int8"),
        np.resize(np.logspace(0, -12, 256), 512),
    )
    for _ in range(300):
        before = opt.params.copy()
        opt.step(magnitudes * rng.standard_normal(512) * (rng.random(512) < 0.3))
        assert abs(opt.params - before).max() < 6


def run_with_spike(rule, state_dtype, spikes, spike_step, rng):
    """Return how far the elements without a spike move from 100 to 300 steps after it."""
    param = np.zeros(1024, np.float32)
    opt, factors = rule(param, state_dtype=state_dtype), np.ones((4, 256), np.float32)
    factors[:, : len(spikes)] = spikes
    for step, grad in enumerate(1 + rng.standard_normal((spike_step + 301, 1024), np.float32)):
        opt.step(grad * factors.ravel() if step == spike_step else grad)
        if step == spike_step + 100:
            start = param.copy()
    return (param - start)[factors.ravel() == 1]


@pytest.mark.parametrize("rule", [fastopt.Adam, fastopt.AdaBelief, fastopt.Adagrad, fastopt.RMSprop])
@pytest.mark.parametrize(
    "spikes", [[1e6], [1e7], [-1e8], np.geomspace(1e3, 1e8, 128)], ids=["1e6", "1e7", "-1e8", "graded"]
)
@pytest.mark.parametrize("spike_step", [0, 50])
def test_gradient_spike_does_not_stall_its_block(rule, spikes, spike_step):
    actual, expected = (
        run_with_spike(rule, state_dtype, spikes, spike_step, np.random.default_rng(0))
        for state_dtype in ("int8", None)
    )
    assert actual.mean() == pytest.approx(expected.mean(), rel=0.15)


@pytest.mark.parametrize(("binades", "tolerance"), [(31, 1 / 16), (47, 1 / 8), (79, 1 / 4)])
def test_unsigned_block_widens_its_range(binades, tolerance, simd_level, rng):
    values = np.exp2(rng.uniform(0, 1, 256) - np.resize([1, binades - 2], 256)).astype(np.float32)
    opt = fastopt.Adam(np.zeros(256, np.float32), state_dtype="int8")
    opt.state["exp_avg_sq"] = values
    stored = opt.state["exp_avg_sq"].copy()
    np.testing.assert_allclose(stored[::2], values[::2], rtol=1 / 16)
    np.testing.assert_allclose(stored[1::2], values[1::2], rtol=1.5 * tolerance)
    opt.state["exp_avg_sq"] = stored
    np.testing.assert_array_equal(opt.state["exp_avg_sq"], stored)


@given(
    arrays(np.float32, array_shapes(max_side=20), elements=st.floats(-(2.0**60), 2.0**60, width=32)),
    st.sampled_from("CF"),
)
def test_quantization_error_is_bounded(values, order):
    opt = fastopt.Momentum(np.zeros(values.shape, np.float32, order), state_dtype="int8")
    opt.state["momentum_buffer"] = values
    stored = opt.state["momentum_buffer"]
    assert (abs(stored - values) <= abs(values) / 16 + abs(values).max() * 2.0**-17 + 1e-36).all()
    assert (stored[values == 0] == 0).all()


def test_rounding_is_unbiased_and_slow_decay_accumulates(rng):
    opt = fastopt.Adam(np.zeros(5000, np.float32), state_dtype="int8")
    opt.step(grad := rng.uniform(1, 2, 5000))
    assert (opt.state["exp_avg"] / grad).mean() == pytest.approx(0.1, rel=0.003)
    for _ in range(1000):
        opt.step(np.zeros(5000, np.float32))
    assert (opt.state["exp_avg_sq"] / grad**2).mean() == pytest.approx(0.001 * 0.999**1000, rel=0.03)


@pytest.mark.parametrize("shape", [(70, 1300), (900, 100), (300, 3, 100), (20_000, 5), (100_001,)])
def test_result_is_independent_of_threads_strides_and_gradient_type(shape, set_threads, rng):
    grad = rng.integers(-9, 9, shape).astype(np.float32)

    def compute_fingerprint(grad, threads=3, strided=False):
        set_threads(threads)
        param = np.zeros((*shape, 2), np.float32)[..., 0] if strided else np.zeros(shape, np.float32)
        opt = fastopt.Adam(param, state_dtype="int8")
        opt.step(grad)
        opt.step(grad)
        return compute_state_fingerprint(opt)

    expected = compute_fingerprint(grad, threads=1)
    assert (
        compute_fingerprint(grad)
        == compute_fingerprint(np.asfortranarray(grad))
        == compute_fingerprint(grad, strided=True)
        == expected
    )
    if len(shape) == 2:
        identity = np.eye(len(grad), dtype=np.float32) if len(grad) < 1000 else None
        assert identity is None or compute_fingerprint(ProductGrad(identity, grad)) == expected
    if grad[0].size >= 8:
        order = rng.permutation(len(grad))
        assert compute_fingerprint(RowGrad(order, grad[order])) == expected


@pytest.mark.parametrize(
    ("shape", "order"), [((600, 16), "C"), ((600, 16), "F"), ((600, 2), "C"), ((600,), "C")]
)
def test_row_grad_preserves_state_of_other_rows(shape, order, rng):
    opt = fastopt.Adam(np.zeros(shape, order=order), state_dtype="int8")
    opt.step(rng.standard_normal(shape))
    before = opt.state["exp_avg"]
    opt.step(RowGrad([7], np.full((1, *shape[1:]), 1e6)))
    after = opt.state["exp_avg"]
    np.testing.assert_allclose(np.delete(after, 7, 0), np.delete(before, 7, 0), 2**-8)
    np.testing.assert_allclose(after[7], 1e5, 0.125)


@pytest.mark.parametrize(("param_rounding", "size"), [("compensated", 4), ("stochastic", 2)])
def test_bytes_per_element(param_rounding, size):
    param = np.zeros((2000, 2000), bfloat16)
    tracemalloc.start()
    opt = fastopt.Adam(param, state_dtype="int8", param_rounding=param_rounding)
    opt.step(param[::-1, ::-1].T * 0)
    allocated = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert allocated / param.size == pytest.approx(size, abs=0.04)


@pytest.mark.parametrize("order", "CF")
def test_setting_state_dtype_converts_state(order):
    opt = run_steps(fastopt.Adam([np.zeros((9, 300), order=order)]), 3)
    full = opt.state[0]["exp_avg"].copy()
    for state_dtype in ("int8", "bfloat16", "int8", None):
        opt.state_dtype = state_dtype
        np.testing.assert_allclose(opt.state[0]["exp_avg"], full, 1 / 15, 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.float16])
@pytest.mark.parametrize("param_rounding", ["compensated", "stochastic"])
def test_simd_levels_are_bit_identical(dtype, param_rounding, monkeypatch, rng):
    shapes = [(5, 1303), (40, 300), (9, 63), (4099,)]
    start, grads = ([rng.standard_normal(shape).astype(dtype) for shape in shapes] for _ in range(2))

    def compute_fingerprint(level):
        monkeypatch.setattr(_kernels, "level", level)
        params = [value.copy() for value in start]
        opt = fastopt.Adam(params, state_dtype="int8", param_rounding=param_rounding, ema_decay=0.999)
        for _ in range(3):
            opt.step(grads)
        return compute_state_fingerprint(opt)

    first, *others = map(compute_fingerprint, _kernels.supported_levels())
    assert all(value == first for value in others)
