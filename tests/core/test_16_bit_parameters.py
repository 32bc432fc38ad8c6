"""bfloat16 and float16 parameters, with compensated and stochastic rounding."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import fastopt
from fastopt import ProductGrad, RowGrad
from reference import compute_state_fingerprint
from rule_table import ALL_OPTIONS, parametrize_every_rule

both_formats = pytest.mark.parametrize("dtype", [bfloat16, np.float16], ids=["bfloat16", "float16"])
both_roundings = pytest.mark.parametrize("param_rounding", ["compensated", "stochastic"])


def get_finite_values(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        size = abs(values.astype(np.float32))
        return values[(size < 1e19) & ((size > 1e-37) | (size == 0))]


@parametrize_every_rule
@both_formats
@pytest.mark.parametrize("options", [{}, ALL_OPTIONS], ids=["bare", "all"])
def test_16_bit_params_match_float32_training(case, dtype, options, simd_level, rng):
    params = [rng.uniform(-1, 1, shape).astype(dtype) for shape in [(20, 600), (9, 4), (14,), ()]]
    params = [params[0], np.asfortranarray(params[1]), params[2][::2], np.array(params[3])]
    float32_params = [param.astype(np.float32) for param in params]
    opts = case(params, **options), case(float32_params, **options)
    for step in range(6):
        x, delta, *grads = (
            np.array(rng.standard_normal(shape), dtype)
            for shape in [(3, 20), (3, 600), *map(np.shape, params)]
        )
        if step % 2:
            grads[:2] = ProductGrad(x, delta), RowGrad([1, 5, 1], grads[1][:3])
        for opt in opts:
            opt.step(grads)
    for param, float32_param in zip(params, float32_params, strict=True):
        assert (param == float32_param.astype(dtype)).all()
    if options:
        np.testing.assert_allclose(opts[0].ema_params[0], opts[1].ema_params[0], 1e-6, 1e-9)


@both_formats
@both_roundings
def test_every_finite_value_round_trips(dtype, param_rounding, simd_level):
    values = get_finite_values(dtype)
    float32_param, half_param = np.zeros(len(values), np.float32), np.zeros_like(values)
    opt = fastopt.SGD([float32_param, half_param], 1.0, maximize=True, param_rounding=param_rounding)
    opt.step([values, values])
    opt.step([None, np.zeros_like(values)])
    assert (float32_param == values.astype(np.float32)).all()
    assert (half_param == values).all()


@both_formats
def test_ties_round_to_even(dtype):
    values = np.sort(get_finite_values(dtype).astype(np.float32))
    ties = (values[1:] + values[:-1])[abs(values[1:]) > 1e-30] / 2
    opt = fastopt.SGD(np.zeros(len(ties), dtype), 1.0)
    for grad in (-ties, 0 * ties):
        opt.step(grad)
        assert (opt.params == ties.astype(dtype)).all()


@both_formats
@both_roundings
def test_small_updates_accumulate(dtype, param_rounding):
    opt = fastopt.SGD(np.ones(2000, dtype), 1e-4, param_rounding=param_rounding)
    for _ in range(1000):
        opt.step(np.ones(2000, dtype))
    assert opt.params.astype(float).mean() == pytest.approx(0.9, abs=2e-3)
    assert ("remainder" in opt._state.arrays[0]) == (param_rounding == "compensated")


@both_formats
def test_overwritten_element_ignores_stale_compensation(dtype, rng):
    values = get_finite_values(dtype)
    values = np.concatenate([values, np.zeros(999, dtype), -np.zeros(999, dtype)])
    opt = fastopt.SGD(np.zeros_like(values), 1.0)
    grad = rng.standard_normal(len(values))
    grad[::2] = 1 + 3 * 2.0 ** (-8 if dtype is bfloat16 else -11)  # a tie, which has the largest remainder
    opt.step(grad)
    opt.params[:] = values
    opt.step(np.zeros(len(values)))
    assert (opt.params == values).all()


@both_roundings
def test_overflow_of_float16_is_reported(param_rounding):
    opt = fastopt.SGD({"w": np.array([6e4, -6e4, 1], np.float16)}, 1.0, param_rounding=param_rounding)
    with pytest.raises(FloatingPointError, match=r"params\['w'\] overflowed float16"):
        opt.step({"w": [-1e4, 1e4, 1.0]})
    assert opt.params["w"].tolist() == [65504, -65504, 0]


@both_formats
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nonfinite_gradient_element_is_skipped_and_cleared(dtype, bad):
    opt, grad = fastopt.SGD(np.ones(2, dtype), 1.0), np.array([bad, 1], dtype)
    with pytest.raises(FloatingPointError, match="NaN, infinite"):
        opt.step(grad, zero_grad=True)
    assert opt.params.tolist() == [1, 0]
    assert grad.tolist() == [0, 0]


@both_formats
def test_stochastic_rounding_depends_on_the_seed_and_not_on_layout_or_threads(dtype, set_threads, rng):
    grad = rng.standard_normal((300, 301))

    def run_step(order="C", threads=1, seed=0):
        set_threads(threads)
        opt = fastopt.Adam(np.ones(grad.shape, dtype, order), param_rounding="stochastic", seed=seed)
        opt.step(grad)
        return compute_state_fingerprint(opt)[0]

    assert run_step() == run_step("F") == run_step(threads=3) != run_step(seed=1)


@both_formats
@both_roundings
@pytest.mark.parametrize("rule", [fastopt.SGD, fastopt.LAMB])
@pytest.mark.parametrize("is_per_element", [False, True])
def test_parameters_and_ema_stay_within_unrepresentable_bounds(
    dtype, param_rounding, rule, is_per_element, rng
):
    param, float32_param = np.full(400, 0.5, dtype), np.full(400, 0.5, np.float32)
    grad = np.tile([1.0, -1.0], 200)
    opt = rule(
        [param, float32_param], 100.0, bounds=(0.3, 0.999), ema_decay=0.0, param_rounding=param_rounding
    )
    candidates = np.sort(get_finite_values(dtype).astype(float))
    for low, high in [(0.3, 0.999), (1e-8, 0.9999), (-0.7, -0.1)]:
        if is_per_element:
            low, high = low + rng.uniform(0, 0.01, 400), high - rng.uniform(0, 0.01, 400)
        opt.bounds = low, high
        opt.step([grad, grad])
        lowest = candidates[np.searchsorted(candidates, low)]
        highest = candidates[np.searchsorted(candidates, high, "right") - 1]
        expected = np.where(grad > 0, lowest, highest)
        np.testing.assert_array_equal(param.astype(float), expected)
        np.testing.assert_allclose(opt.ema_params[0], expected, 0, 1e-7)
        np.testing.assert_array_equal(float32_param, np.where(grad > 0, low, high).astype(np.float32))


@both_formats
def test_bounds_without_a_representable_number_are_rejected(dtype):
    with pytest.raises(ValueError, match=f"contains no {np.dtype(dtype).name} number"):
        fastopt.SGD(np.zeros(1, dtype), bounds=(0.1, 0.1))
    with pytest.raises(ValueError, match="contains no"):
        fastopt.SGD(np.zeros(1, dtype)).bounds = 0.1, 0.1


@both_formats
def test_stored_bounds_without_a_representable_number_round_to_nearest(dtype):
    opt = fastopt.SGD(np.zeros(1, dtype), bounds=(0.0, 1.0))
    state_dict = opt.state_dict()
    state_dict["groups"][0]["bounds"] = 0.1, 0.1  # Earlier releases accepted these.
    opt.load_state_dict(state_dict)
    opt.step([1.0])
    assert opt.params[0] == np.array(0.1, dtype)
