"""Optimizer state stored as bfloat16."""

import tracemalloc

import numpy as np
import pytest

import fastopt
from reference import Reference, compute_state_fingerprint, create_random_arrays, run_steps
from rule_table import parametrize_every_case, parametrize_float_dtypes


def get_state_array(opt, name):
    return opt.state_dict()["state"]["params[0]"][name]


@parametrize_every_case
@parametrize_float_dtypes
def test_updates_match_full_precision_state(case, dtype, simd_level, rng):
    params = [np.zeros(1000, dtype)]
    opt, reference = case(params, state_dtype="bfloat16"), Reference(case, params)
    for grad in create_random_arrays(rng, [(1000,)] * 30, dtype):
        opt.step([grad])
        reference.step([grad])
    error = np.linalg.norm(params[0] - reference.params[0]) / np.linalg.norm(reference.params[0])
    assert error < (0.04 if case.rule is fastopt.Lion else 0.01)  # a sign can flip


def test_second_moment_decays_in_steps_below_one_ulp(simd_level, rng):
    opt = fastopt.Adam([np.zeros(2000, np.float32)], state_dtype="bfloat16")
    opt.step([rng.uniform(1, 2, 2000)])
    start, zero = get_state_array(opt, "exp_avg_sq"), [np.zeros(2000, np.float32)]
    for _ in range(2000):
        opt.step(zero)
    ratios = get_state_array(opt, "exp_avg_sq") / start / 0.999**2000
    assert ratios.mean() == pytest.approx(1, abs=0.02)
    assert 0.6 < ratios.min() < ratios.max() < 1.6


def test_sum_accumulates_terms_below_one_ulp():
    opt = fastopt.Adagrad([np.zeros(2000, np.float32)], state_dtype="bfloat16")
    for _ in range(3000):
        opt.step([np.ones(2000, np.float32)])
    assert get_state_array(opt, "sum").mean() == pytest.approx(3000, rel=0.02)


def test_stochastic_rounding_is_unbiased_and_preserves_exact_values(simd_level):
    opt = fastopt.Momentum([np.zeros(30_000, np.float32)], state_dtype="bfloat16")
    opt.step([np.repeat([1 + 0.3 / 128, -1 - 0.3 / 128, 1.5], 10_000)])
    up, down, exact = get_state_array(opt, "momentum_buffer").reshape(3, -1)
    assert set(up) == set(-down) == {1, 1 + 1 / 128}
    assert (up > 1).mean() == pytest.approx(0.3, abs=0.01)
    assert (down < -1).mean() == pytest.approx(0.3, abs=0.01)
    assert (exact == 1.5).all()


def test_seed_determines_rounding():
    def compute_fingerprint(seed):
        return compute_state_fingerprint(
            run_steps(fastopt.Adam([np.zeros(100)], state_dtype="bfloat16", seed=seed), 5)
        )[0]

    assert compute_fingerprint(1) == compute_fingerprint(1) != compute_fingerprint(2)


def test_state_uses_half_the_memory():
    def measure_relative_size(**options):
        tracemalloc.start()
        opt = fastopt.Adam(param, **options)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return size / opt.params.nbytes

    param = np.zeros(4_000_000, np.float32)
    assert measure_relative_size() == pytest.approx(2, abs=0.02)
    assert measure_relative_size(state_dtype="bfloat16") == pytest.approx(1, abs=0.02)


def test_setting_state_dtype_converts_state():
    opt = run_steps(fastopt.Adam([np.zeros(100)]), 3)
    original = get_state_array(opt, "exp_avg")
    opt.state_dtype = "bfloat16"
    rounded = get_state_array(opt, "exp_avg")
    np.testing.assert_allclose(rounded, original, rtol=2**-8)
    opt.state_dtype = None
    assert get_state_array(opt, "exp_avg").dtype == np.float64
    assert (get_state_array(opt, "exp_avg") == rounded).all()


def test_conversion_rejects_state_that_overflows_bfloat16():
    opt = fastopt.Adam(np.ones(2))
    opt.step([1.0, 1e100])
    with pytest.raises(ValueError, match="exp_avg of params is too large for bfloat16"):
        opt.state_dtype = "bfloat16"
    assert opt.state_dtype is None
