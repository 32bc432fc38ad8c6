"""Tests of the rules that depend on whole arrays or do not support every option."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

import fastopt
from fastopt import Group, ProductGrad, RowGrad, _kernels
from fastopt._core import phases
from fastopt._kernels.common.cpu import supported_levels
from plain_numpy import PlainOptimizer
from reference import assert_close, compute_state_fingerprint, create_random_arrays, run_steps
from rule_table import SPECIAL_CASES, parametrize_cases, parametrize_float_dtypes

SHAPES = [(7, 7), (5, 40), (40, 5), (3, 2, 6), (1, 9), (70,), (), (0, 3)]
AVERAGING_RULES = (fastopt.ASGD, fastopt.ScheduleFreeSGD, fastopt.ScheduleFreeAdamW)
MATRIX_RULES = (fastopt.Muon, fastopt.SOAP)
CASE_BY_RULE = {case.rule: case for case in SPECIAL_CASES}
parametrize_every_case, parametrize_every_rule = (
    parametrize_cases(SPECIAL_CASES),
    parametrize_cases(CASE_BY_RULE.values()),
)
parametrize_multipass_rules = parametrize_cases(
    case for case in CASE_BY_RULE.values() if case.rule._kernel is None
)


def copy_arrays(arrays, dtype=None):
    return [np.array(array, dtype, order="C") for array in arrays]


def assert_matches_plain_numpy(case, dtype, rng, steps, **options):
    params = create_random_arrays(rng, SHAPES, dtype)
    plain = PlainOptimizer(case.rule, copy_arrays(params, float), **case.settings | options)
    opt, settings = case(params, **options), plain.settings
    for _ in range(steps):
        grads = [
            np.asarray(g + p) for g, p in zip(create_random_arrays(rng, SHAPES, dtype), params, strict=True)
        ]
        opt.step(grads, grad_scale=0.5)
        grads = [0.5 * g.astype(float) * (-1 if settings.maximize else 1) for g in grads]
        factor = min(1, (settings.clip_norm or np.inf) / (np.sqrt(sum(np.sum(g * g) for g in grads)) + 1e-6))
        limit = settings.clip_value or np.inf
        plain.step([np.asarray(np.clip(g * factor, -limit, limit)) for g in grads])
        for p in plain.params if settings.bounds else ():
            np.clip(p, *settings.bounds, out=p)
    # Both rules divide by differences of nearly equal numbers.
    error_factor = 100 if case.rule in (fastopt.Prodigy, fastopt.SOAP) else 1
    assert_close(params, plain.params, error_factor * (1e-5 if dtype == "float32" else 1e-12))


@parametrize_every_case
@parametrize_float_dtypes
def test_matches_plain_numpy(case, dtype, simd_level, rng):
    assert_matches_plain_numpy(case, dtype, rng, 25)


@parametrize_every_rule
@pytest.mark.parametrize(
    "options",
    [
        {"weight_decay": 0.1, "decoupled_weight_decay": False, "maximize": True},
        {"weight_decay": 0.1, "decoupled_weight_decay": True},
        {"clip_norm": 5.0, "clip_value": 0.3},
        {"bounds": (-1.0, 1.5)},
    ],
    ids=["coupled", "decoupled", "clipped", "bounds"],
)
def test_options_match_plain_numpy(case, options, rng):
    if "bounds" in options and case.rule in AVERAGING_RULES:
        for name, value in [*options.items(), ("lr_scale", np.ones(3))]:
            with pytest.raises(ValueError, match=name):
                case(np.zeros(3), **{name: value})
    else:
        assert_matches_plain_numpy(case, "float64", rng, 8, **options)


@parametrize_multipass_rules
def test_ema_and_lr_scale_apply_to_last_pass_only(case, rng):
    start, scale = rng.standard_normal((6, 6)), rng.uniform(0, 1, 6)
    plain = run_steps(case([start.copy()], ema_decay=0.5), 1)
    scaled = run_steps(case([start.copy()], lr_scale=scale), 1)
    assert_close(plain.ema_params, [(start + plain.params[0]) / 2])
    assert_close(scaled.params, [start + scale * (plain.params[0] - start)])


@parametrize_every_rule
@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_result_is_independent_of_simd_level_and_thread_count(case, state_dtype, monkeypatch, set_threads):
    def compute_fingerprint(level, threads):
        if case.rule not in MATRIX_RULES:  # Matmul results depend on whether the level has FMA.
            monkeypatch.setattr(_kernels, "level", level)
        set_threads(threads)
        rng = np.random.default_rng(1)
        params = create_random_arrays(rng, [(70_001,), (13,), (7, 9001)], "float32") + create_random_arrays(
            rng, [(301, 199)]
        )
        return compute_state_fingerprint(run_steps(case(params, state_dtype=state_dtype), 4))

    expected = compute_fingerprint("baseline", 1)
    for level, threads in zip(supported_levels()[::-1], (3, 2, 8), strict=False):
        assert compute_fingerprint(level, threads) == expected


LAYOUTS = {
    "F": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=0)[::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "channels last": lambda x: np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1),
}


@parametrize_every_rule
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_result_is_independent_of_memory_layout(case, layout, state_dtype, rng):
    shapes = [(5, 300), (300, 5), (4, 30, 3, 3)]
    start = create_random_arrays(rng, shapes)
    expected, matching_layout, mixed = (
        case(params, state_dtype=state_dtype)
        for params in (copy_arrays(start), *([layout(p.copy()) for p in start] for _ in range(2)))
    )
    for _ in range(4):
        grads = create_random_arrays(rng, shapes)
        expected.step(grads)
        mixed.step(grads)
        matching_layout.step(list(map(layout, grads)))
    assert_close(matching_layout.params, mixed.params)
    for actual, expected_param, before in zip(matching_layout.params, expected.params, start, strict=True):
        assert np.linalg.norm(actual - expected_param) < (0.2 if state_dtype else 1e-10) * np.linalg.norm(
            expected_param - before
        )


@parametrize_every_rule
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_gradient_types_match_dense_gradient(case, state_dtype, rng):
    start = rng.standard_normal((7, 40))
    dense, sparse, factored, low_precision = (case(start.copy(), state_dtype=state_dtype) for _ in range(4))
    for _ in range(4):
        rows, values = rng.integers(0, 7, 30), rng.integers(-9, 9, (30, 40)).astype(float)
        x = np.eye(7)[rows]
        dense.step(x.T @ values)
        low_precision.step((x.T @ values).astype(np.float16))
        sparse.step(RowGrad(rows, values, lazy=False))
        factored.step(ProductGrad(x, values))
    assert_close([sparse.params, factored.params, low_precision.params], [dense.params] * 3)


@parametrize_cases(case for case in CASE_BY_RULE.values() if case.rule is not fastopt.Rprop)
def test_lazy_row_gradient_error_names_parameter(case):
    with pytest.raises(TypeError, match=rf"grads\['w'\] is a RowGrad, but {case.rule.__name__}.*lazy=False"):
        case({"w": np.ones((3, 3))}).step({"w": RowGrad([0], np.ones((1, 3)))})


@pytest.mark.parametrize("rule", MATRIX_RULES)
@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_vectors_and_adamw_groups_match_adamw(rule, state_dtype, rng):
    params = create_random_arrays(rng, [(4, 4), (9,), (500, 3)])
    actual = rule(
        [params[:2], Group(params[2], adamw=True)], 0.1, adamw_lr_scale=0.5, state_dtype=state_dtype
    )
    betas = actual.betas if rule is fastopt.SOAP else actual.adamw_betas
    adamw = fastopt.AdamW(
        copy_arrays(params[1:]), 0.05, betas, weight_decay=actual.weight_decay, state_dtype=state_dtype
    )
    for _ in range(5):
        grads = [
            *create_random_arrays(rng, [(4, 4), (9,)]),
            RowGrad(rng.integers(0, 9, 5), rng.normal(size=(5, 3))),
        ]
        actual.step([grads[:2], grads[2]])
        adamw.step(grads[1:])
    assert_close(params[1:], adamw.params)


@pytest.mark.parametrize("rule", [*MATRIX_RULES, fastopt.Adafactor])
def test_complex_parameter_error_names_parameter(rule):
    with pytest.raises(TypeError, match=r"params\[1\] is complex"):
        rule([np.ones(2), np.ones((2, 2), complex)])


@parametrize_every_rule
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_16_bit_parameters_match_float32_run(case, dtype, rng):
    low_precision = [p.astype(dtype) for p in create_random_arrays(rng, SHAPES)]
    actual, expected = case(low_precision), case(copy_arrays(low_precision, np.float32))
    for _ in range(6):
        grads = [g.astype(dtype) for g in create_random_arrays(rng, SHAPES)]
        actual.step(grads)
        expected.step(copy_arrays(grads, np.float32))
    actual.eval()
    expected.eval()
    assert_close([actual._state.get_param_values(index) for index in range(len(SHAPES))], expected.params)


@parametrize_every_case
@parametrize_float_dtypes
@pytest.mark.parametrize("size", [0, 1e-30, 1e-19, 1, 1e18])
@pytest.mark.parametrize("start", [0.0, 1.0])
def test_degenerate_gradients_stay_finite(case, dtype, size, start, rng):
    shapes = [(6, 6), (6, 30), (1, 9), (9, 1), (5,)]
    params = [np.full(shape, start, dtype) for shape in shapes]
    opt = case(params)
    for step in range(5):
        grads = [np.full(shape, size * (step != 2), dtype) for shape in shapes]  # of rank 1 or 0
        grads[0][0] = grads[0][:, 1] = 0
        opt.step(grads)
    assert all(np.isfinite(p).all() for p in params)
    assert all(np.isfinite(value).all() for entry in opt.state for value in entry.values())


@pytest.mark.parametrize("shape", [(40, 40), (40, 300), (300, 40)])
@pytest.mark.parametrize("settings", [{}, {"ns_steps": 20}])
def test_muon_is_accurate_in_float32_on_ill_conditioned_gradient(shape, settings, rng):
    u, _, v = np.linalg.svd(rng.standard_normal(shape), full_matrices=False)
    grad, actual, exact = u * np.logspace(0, -9, 40) @ v, np.zeros(shape, np.float32), np.zeros(shape)
    fastopt.Muon(actual, 1.0, adjust_lr_fn="match_rms_adamw", **settings).step(grad)
    PlainOptimizer(fastopt.Muon, [exact], lr=1.0, adjust_lr_fn="match_rms_adamw", **settings).step([grad])
    assert np.linalg.norm(actual, 2) < 1.21 * 0.2 * max(shape) ** 0.5
    if not settings:  # twenty steps amplify the rounding of the gradient itself
        assert np.linalg.norm(actual - exact) < 0.005 * np.linalg.norm(exact)


@parametrize_multipass_rules
def test_nonfinite_gradient_changes_nothing(case, rng):
    opt = run_steps(case(create_random_arrays(rng, SHAPES)), 2)
    before, grads = compute_state_fingerprint(opt), create_random_arrays(rng, SHAPES)
    grads[5][3] = np.nan
    with pytest.raises(FloatingPointError, match=r"params\[5\].*nothing was updated"):
        opt.step(grads, zero_grad=True)
    assert compute_state_fingerprint(opt) == before
    assert not any(g.any() for g in grads)


@parametrize_every_rule
def test_gradient_may_alias_another_parameter(case, rng, monkeypatch):
    monkeypatch.setattr(phases, "BATCH_ELEMENT_COUNT", 1)
    start = create_random_arrays(rng, [(7, 7)] * 2)
    actual, expected = (run_steps(case(copy_arrays(start)), 1) for _ in range(2))
    actual.step(actual.params[::-1])
    expected.step(copy_arrays(expected.params[::-1]))
    assert compute_state_fingerprint(actual) == compute_state_fingerprint(expected)


def inject_interrupts(monkeypatch, calls):
    """Raise `KeyboardInterrupt` in the upcoming passes whose indices are in `calls`."""
    original_method, count = phases.PhasedStep._create_kernel_call, iter(range(10**6))

    def raise_or_forward(*arguments, **keywords):
        if next(count) in calls:
            raise KeyboardInterrupt
        return original_method(*arguments, **keywords)

    monkeypatch.setattr(phases.PhasedStep, "_create_kernel_call", raise_or_forward)


@parametrize_multipass_rules
@pytest.mark.parametrize("call", range(6))
def test_interrupted_step_is_atomic(case, call, rng, monkeypatch):
    monkeypatch.setattr(phases, "BATCH_ELEMENT_COUNT", 1)
    opt = run_steps(case(create_random_arrays(rng, [(5, 5)] * 3)), 3)
    before, after = (
        compute_state_fingerprint(opt),
        compute_state_fingerprint(run_steps(copy.deepcopy(opt), 1)),
    )
    inject_interrupts(monkeypatch, {call})
    with pytest.raises(KeyboardInterrupt):
        run_steps(opt, 1)
    assert compute_state_fingerprint(opt) in (before, after)
    assert compute_state_fingerprint(run_steps(opt, 4 - opt.step_count)) == after


def test_repeatedly_interrupted_parameters_are_skipped(rng, monkeypatch):
    monkeypatch.setattr(phases, "BATCH_ELEMENT_COUNT", 1)
    start, grads = create_random_arrays(rng, [(5, 5)] * 2), create_random_arrays(rng, [(5, 5)] * 2)
    actual, expected = fastopt.Muon(copy_arrays(start)), fastopt.Muon(copy_arrays(start))
    expected.step([grads[0], None])
    inject_interrupts(monkeypatch, range(2, 99))
    with pytest.raises(KeyboardInterrupt):
        actual.step(grads)
    assert compute_state_fingerprint(actual) == compute_state_fingerprint(expected)


@parametrize_every_case
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("method", ["file", "state dict", "pickle"])
@pytest.mark.slow
def test_resumed_run_is_bit_identical(case, state_dtype, method, rng, tmp_path):
    start = create_random_arrays(rng, SHAPES, "float32")
    opt = run_steps(case(copy_arrays(start), state_dtype=state_dtype), 3)
    resumed = case.rule(copy_arrays(opt.params if method == "state dict" else start))
    if method == "file":
        opt.save(tmp_path / "run.npz")
        resumed.load(tmp_path / "run.npz")
    elif method == "state dict":
        resumed.load_state_dict(opt.state_dict())
    else:
        resumed = pickle.loads(pickle.dumps(opt))
    assert compute_state_fingerprint(run_steps(resumed, 3)) == compute_state_fingerprint(run_steps(opt, 3))


@parametrize_every_rule
def test_rebind_continues_training_and_reset_restarts_it(case, rng):
    opt = run_steps(case(create_random_arrays(rng, [(4, 6)])), 3)
    opt.rebind([np.vstack([opt.params[0], np.ones((2, 6))]), np.ones(3)])
    run_steps(opt, 5)
    assert all(np.isfinite(p).all() and (p != 1).all() for p in opt.params)
    opt.reset()
    fresh = case(copy_arrays(opt.params))
    assert compute_state_fingerprint(run_steps(opt, 3)) == compute_state_fingerprint(run_steps(fresh, 3))


def test_adafactor_state_is_factored():
    state = fastopt.Adafactor(np.zeros((30, 50))).state
    assert {name: np.shape(value) for name, value in state.items()} == {
        "step": (),
        "row_var": (30, 1),
        "col_var": (1, 50),
    }


@pytest.mark.parametrize("shape", [(300, 401), (3, 150, 333), (5000, 2, 3), (2, 40_000)])
def test_adafactor_banded_sums_match_numpy(shape, rng):
    grad, opt = rng.standard_normal(shape), fastopt.Adafactor(np.zeros(shape))
    opt.step(grad)
    means = [(grad**2).mean(axis, keepdims=True) for axis in (-1, -2)]
    assert_close([opt.state["row_var"], opt.state["col_var"]], means)


def test_prodigy_shares_d_between_parameters_with_different_step_counts():
    params = [np.ones(3), np.ones(3)]
    opt = fastopt.Prodigy(params)
    for _ in range(20):
        opt.step([None, params[1].copy()])
    estimated_d = opt.state[1]["d"]
    opt.step([np.ones(3), None])
    assert opt.state[0]["d"] == opt.state[1]["d"] >= estimated_d > 1e-3
    assert params[0][0] < 1 - estimated_d


def test_prodigy_rejects_groups_with_different_d_coef():
    opt = fastopt.Prodigy([np.ones(1), Group(np.ones(1), d_coef=2)])
    with pytest.raises(ValueError, match="d_coef"):
        opt.step([[1], [1]])


def test_rprop_rejects_lr_changes():
    with pytest.raises(ValueError, match="schedule"):
        fastopt.Rprop(np.ones(1), lambda step: 0.1)
    with pytest.raises(ValueError, match="lr"):
        fastopt.Rprop(np.ones(1)).lr = 0.5


def test_asgd_long_average_does_not_stall_in_float32():
    p = np.full(1, 1.005, np.float32)
    opt = fastopt.ASGD(p, lambd=0, t0=0)
    opt.state["step"], opt.state["mu"], opt.state["ax"] = 10**6, 1e-6, 1.0
    for _ in range(10_000):
        opt.step(p * 0)
    assert opt.state["ax"][0] - 1 == pytest.approx(0.005 / 101, rel=0.02)


def test_adafactor_lr_none_selects_default_relative_step():
    actual, expected = (run_steps(fastopt.Adafactor([np.ones((3, 4))], lr), 3) for lr in (None, 0.01))
    assert compute_state_fingerprint(actual) == compute_state_fingerprint(expected)
    with pytest.raises(ValueError, match="lr=None requires relative_step=True"):
        fastopt.Adafactor(np.ones(3), None, relative_step=False)
