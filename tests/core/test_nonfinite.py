"""Non-finite gradients and subnormal numbers."""

import numpy as np
import pytest

import fastopt
from reference import Reference, assert_close, compute_state_fingerprint, create_random_arrays, run_steps
from rule_table import parametrize_every_case, parametrize_every_rule

SHAPES = [(700,), (9000,)]
every_nonfinite_value = pytest.mark.parametrize(
    ("dtype", "bad"), [("float32", np.nan), ("float32", 1e21), ("float64", -np.inf), ("float64", 1e160)]
)
every_position = pytest.mark.parametrize(("array", "element"), [(0, 0), (0, -1), (1, -1)])


def create_nonfinite_grads(rng, dtype, bad, array, element):
    grads = create_random_arrays(rng, SHAPES, dtype)
    grads[array][element] = bad
    return grads


@parametrize_every_rule
@every_nonfinite_value
@every_position
def test_raise_mode_skips_nonfinite_element_and_updates_others(case, dtype, bad, array, element, rng):
    params = create_random_arrays(rng, SHAPES, dtype)
    opt, reference = case(params, ema_decay=0.5), Reference(case, params, ema_decay=0.5)
    first, last = create_random_arrays(rng, SHAPES, dtype), create_random_arrays(rng, SHAPES, dtype)
    nonfinite_grads = create_nonfinite_grads(rng, dtype, bad, array, element)
    opt.step(first)
    before = params[array][element]
    with pytest.raises(FloatingPointError, match=rf"gradient of params\[{array}\] has"):
        opt.step(nonfinite_grads)
    assert params[array][element] == before
    opt.step(last)
    for grads in (first, nonfinite_grads, last):
        reference.step(grads)
    assert_close(params + opt.ema_params, reference.params + reference.averages)


@every_nonfinite_value
@every_position
@pytest.mark.parametrize("options", [{"nonfinite": "skip"}, {"nonfinite": "skip", "clip_norm": 1.0}])
def test_skip_mode_changes_nothing_and_counts_step(dtype, bad, array, element, options, simd_level, rng):
    opt = run_steps(fastopt.AdamW(create_random_arrays(rng, SHAPES, dtype), ema_decay=0.5, **options), 2)
    expected = compute_state_fingerprint(opt)
    expected[1]["skipped_steps"] = 1
    grads = create_nonfinite_grads(rng, dtype, bad, array, element)
    opt.step(grads, zero_grad=True)
    assert compute_state_fingerprint(opt) == expected
    assert (opt.step_count, opt.skipped_steps) == (2, 1)
    assert not any(grad.any() for grad in grads)


@every_nonfinite_value
@every_position
def test_nonfinite_gradient_with_clip_norm_changes_nothing(dtype, bad, array, element, simd_level, rng):
    opt = run_steps(fastopt.Adam(create_random_arrays(rng, SHAPES, dtype), clip_norm=1.0), 2)
    before = compute_state_fingerprint(opt)
    with pytest.raises(FloatingPointError, match=rf"params\[{array}\].*nothing was updated"):
        opt.step(create_nonfinite_grads(rng, dtype, bad, array, element))
    assert compute_state_fingerprint(opt) == before


@pytest.mark.parametrize("length", [1, 15, 16, 17, 255, 256, 257, 1025])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nonfinite_element_is_detected_at_every_index(length, dtype, simd_level):
    p = np.zeros(length, dtype)
    opt, skipping_opt = fastopt.SGD(p, 1.0), fastopt.SGD(p, 1.0, nonfinite="skip")
    for grad in np.where(np.eye(length), np.nan, 1).astype(dtype):
        skipping_opt.step(grad)
        with pytest.raises(FloatingPointError):
            opt.step(grad)
    assert (p == 1 - length).all()


def test_nonfinite_check_runs_after_grad_scale_and_before_clip_value():
    p = np.zeros(2, np.float32)
    opt = fastopt.SGD(p, 1.0, clip_value=2.0)
    opt.step(np.float32([1e21, -1e21]), grad_scale=1e-21)
    np.testing.assert_allclose(p, [-1, 1], rtol=1e-6)
    with pytest.raises(FloatingPointError):
        opt.step(np.float32([np.inf, 0]))
    with pytest.raises(FloatingPointError):
        opt.step(np.float32([1e10, 0]), grad_scale=1e10)
    with pytest.raises(FloatingPointError):
        opt.step(np.array([1e100, 0]))
    np.testing.assert_allclose(p, [-1, 1], rtol=1e-6)


@pytest.mark.parametrize("size", [1e18, 1e-25])
def test_float32_norm_neither_overflows_nor_underflows(size):
    opt = fastopt.SGD(np.zeros(10_000, np.float32), clip_norm=1.0)
    opt.step(np.full(10_000, size, np.float32))
    assert opt.grad_norm == pytest.approx(100 * size, rel=1e-6, abs=0)


def flushes_subnormals():
    return np.float32(1e-38) * np.float32(0.01) == 0


@parametrize_every_case
def test_state_never_turns_subnormal(case, simd_level):
    p = np.ones(37, np.float32)
    opt, zero = case(p, weight_decay=0.0), np.zeros_like(p)
    opt.step(np.ones_like(p))
    for _ in range(2000):
        opt.step(zero)
    for value in opt.state_dict()["state"]["params"].values():
        if isinstance(value, np.ndarray):
            assert ((value == 0) | (np.abs(value) >= np.finfo(np.float32).tiny)).all()
    assert not flushes_subnormals()


def test_threads_flush_subnormals_and_caller_mode_is_restored_after_error(set_threads):
    set_threads(2)
    p = np.zeros(5_000_000, np.float32)
    grad = np.full_like(p, 1e-37)
    grad[-1] = np.nan
    with pytest.raises(FloatingPointError):
        fastopt.SGD(p, 1e-3).step(grad)
    assert not p.any()
    assert not flushes_subnormals()
