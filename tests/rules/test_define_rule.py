"""Tests of the optimizers that `define_rule` compiles with Numba."""

import inspect
import math
import pickle
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import fastopt
from fastopt import ProductGrad, RowGrad, define_rule
from reference import assert_close, compute_state_fingerprint, create_random_arrays, run_steps
from rule_table import ALL_OPTIONS, parametrize_float_dtypes

pytestmark = pytest.mark.peers
numba = pytest.importorskip("numba")


@define_rule(slots=("exp_avg", "exp_avg_sq"), lr=1e-3, b1=0.9, b2=0.999, eps=1e-8)
def CustomAdam(p, g, m, v, t, lr, b1, b2, eps):
    """A reimplementation of Adam."""
    m = b1 * m + (1 - b1) * g
    v = b2 * v + (1 - b2) * g**2
    return p - lr * (m / (1 - b1**t)) / (math.sqrt(v / (1 - b2**t)) + eps), m, v


@define_rule(lr=1.0, sign=False)
def SqrtStep(p, g, t, sign, lr):
    return p + lr * math.sqrt(g) * (-1 if sign else 1)


@parametrize_float_dtypes
@pytest.mark.parametrize("options", [{}, ALL_OPTIONS], ids=["bare", "all"])
def test_matches_builtin_rule_for_every_gradient_type(dtype, options, simd_level, set_threads, rng):
    set_threads(2)
    initial_params = create_random_arrays(rng, [(300, 270), (5,), (40, 30)], dtype)
    custom, builtin = (
        [initial_params[0].copy(), initial_params[1].copy(), initial_params[2].copy("F")] for _ in range(2)
    )
    optimizers = CustomAdam(custom, 0.01, **options), fastopt.Adam(builtin, 0.01, **options)
    for _ in range(4):
        x, delta, small, rows = create_random_arrays(rng, [(9, 300), (9, 270), (5,), (3, 30)], dtype)
        for opt in optimizers:
            opt.step([ProductGrad(x, delta), small, RowGrad([3, 0, 3], rows)])
            opt.step([np.asfortranarray(x.T @ delta), None, initial_params[2]])
    assert_close(custom, builtin)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_quantized_state_matches_builtin_rule(state_dtype):
    custom, builtin = (
        run_steps(rule([np.zeros(2000, np.float32)], state_dtype=state_dtype), 9).params[0]
        for rule in (CustomAdam, fastopt.Adam)
    )
    assert np.linalg.norm(custom - builtin) < 0.01 * np.linalg.norm(builtin)


def test_float32_promotion_matches_numpy(rng):
    def formula(p, g, v, t, lr, decay):
        v = decay * v + (1 - decay) * g * g * 3
        return p - lr / (1 - decay**t) * g / (0.1 + v), v

    p, g = create_random_arrays(rng, [(500,)] * 2, "float32")
    expected, _ = formula(p, g, np.zeros_like(p), 1, 0.1, 0.999)
    define_rule(slots="v", lr=0.1, decay=0.999)(formula)(p).step(g)
    assert (p == expected).all()


def test_eight_slots_keep_their_order():
    @define_rule(slots=list("abcdefhi"), lr=1.0)
    def ShiftRegister(p, g, a, b, c, d, e, f, h, i, t, lr):
        return i, g, a, b, c, d, e, f, h

    opt = ShiftRegister(np.zeros(3))
    for step in range(1, 11):
        opt.step(np.full(3, step))
    assert [opt.params[0], opt.state["a"][0], opt.state["i"][0]] == [2, 10, 3]


def test_class_has_signature_and_validated_attributes():
    assert str(inspect.signature(SqrtStep)) == "(params, lr=1.0, sign=False, **options)"
    assert (CustomAdam.__name__, CustomAdam.__doc__) == ("CustomAdam", "A reimplementation of Adam.")
    opt = SqrtStep(np.zeros(1), lambda step: 2.0)
    opt.step([4.0])
    opt.sign = True
    opt.step([9.0])
    assert opt.params == -2
    with pytest.raises(TypeError, match="sign must be True or False"):
        opt.sign = 0.5
    with pytest.raises(TypeError, match="SqrtStep has no hyperparameter 'eps'"):
        SqrtStep(np.zeros(1), eps=1.0)


@parametrize_float_dtypes
def test_nonfinite_result_raises_and_leaves_element_unchanged(dtype):
    opt, grad = SqrtStep({"w": np.ones(3000, dtype)}), np.full(3000, 4.0)
    grad[[0, 1500, 2999]] = -1
    with pytest.raises(FloatingPointError, match=r"rule gave NaN or infinity for elements of params\['w'\]"):
        opt.step({"w": grad})
    assert (opt.params["w"] == np.where(grad < 0, 1, 3)).all()


def test_checkpoints_and_pickles_resume(tmp_path):
    opt, loaded = run_steps(CustomAdam([np.zeros(70)], b1=0.5), 3), CustomAdam([np.zeros(70)])
    opt.save(tmp_path / "run")
    loaded.load(tmp_path / "run")
    copies = [loaded, pickle.loads(pickle.dumps(opt))]
    assert [compute_state_fingerprint(run_steps(restored, 2)) for restored in copies] == [
        compute_state_fingerprint(run_steps(opt, 2))
    ] * 2


@pytest.mark.skipif(sys.version_info[:2] != (3, 14), reason="the sample holds Python 3.14 bytecode")
def test_rule_pickled_by_value_in_earlier_release_resumes():
    # The formula is `total = decay * total + g; p -= lr * total`. The sample took one step with decay=0.25.
    sample = Path(__file__).with_name("bc01ceb_defined_rule.pickle").read_bytes()
    for _ in range(2):  # The second load reuses the class.
        opt = pickle.loads(sample)
        opt.lr = 2.0
        opt.step(np.ones(3))
        np.testing.assert_array_equal(opt.params, -1 - 2 * 1.25)
        assert type(opt)(np.zeros(1)).decay == 0.5


def test_local_rule_runs_in_worker_process():
    @define_rule(slots="total", lr=1.0)
    def LocalRule(p, g, total, t, lr):
        return p - lr * (total + g), total + g

    def objective(config, opt=LocalRule(np.zeros(1))):  # noqa: B008
        opt = cloudpickle.loads(cloudpickle.dumps(opt))
        opt.lr = config["lr"]
        opt.step([1.0])
        opt.step([1.0])
        return opt.params[0]

    assert fastopt.tune.grid_search(objective, {"lr": [1.0, 2.0]}, mode="min", workers=2).best_score == -6


def test_scipy_and_sklearn_adapters_accept_rule(rng):
    from scipy.optimize import minimize

    method, options = fastopt.scipy.Method(CustomAdam), {"lr": 0.1}
    assert minimize(lambda x: (x - 3) @ (x - 3), [0.0], method=method, options=options).x == pytest.approx(
        3, 1e-3
    )
    x = rng.standard_normal((60, 2))
    model = fastopt.sklearn.MLPClassifier(solver=CustomAdam, learning_rate_init=0.05, random_state=0)
    assert model.fit(x, x[:, 0] > 0).score(x, x[:, 0] > 0) > 0.95


def require_positive_gradient(p, g, t, lr):
    if g <= 0:
        raise ValueError("g must be positive")
    return p - lr


@numba.njit
def divide(numerator, denominator):
    return numerator / denominator


LR_TUPLE, LR_ARRAY = (0.0, 1.0), np.array([0.0, 1.0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "formula",
    [
        require_positive_gradient,
        lambda p, g, t, lr: p - min(divide(1.0, np.float64(g)), 1.0),
        lambda p, g, t, lr: p - LR_TUPLE[2 - int(g)],
        lambda p, g, t, lr: p - LR_ARRAY[2 - int(g)],
    ],
    ids=["raise", "zero_division", "tuple_index", "array_index"],
)
def test_exception_in_formula_is_reported_and_leaves_element_unchanged(formula):
    divide(1.0, 2.0)  # A direct call compiles it with Python's error model, which raises.
    rule = define_rule(lr=1.0)(formula)
    for dtype in ("float32", "float64"):
        param, grad = np.zeros(3000, dtype), np.ones(3000)
        grad[[2, 1500]] = 0
        with pytest.raises(FloatingPointError, match="rule"):
            rule(param).step(grad)
        np.testing.assert_array_equal(param, -grad)


def yield_results(p, g, v, t, lr):
    yield p, v


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda p, g, v, lr: (p, v), r"takes \(p, g, v, lr\).* requires \(p, g, v, t, lr\)"),
        (lambda p, g, v, t, rate: (p, v), r"requires \(p, g, v, t, lr\)"),
        (lambda p, g, t, v, lr: (p, v), r"requires \(p, g, v, t, lr\)"),
        (lambda p, g, v, t, lr: p, "must return 2 real numbers"),
        (lambda p, g, v, t, lr: (p, v, v), "must return 2 real numbers"),
        (lambda p, g, v, t, lr: (p, v) if g else None, "must return 2 real numbers"),
        (lambda p, g, v, t, lr: (p * decay, v), "decay"),  # noqa: F821
        (lambda p, g, v, t, lr: (p - g[0], v), "cannot be compiled"),
        (yield_results, "must return 2 real numbers"),
        (len, "plain function"),
    ],
)
def test_invalid_formula_raises(formula, message):
    with pytest.raises(TypeError, match=message):
        define_rule(slots=("v",), lr=0.1)(formula)


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ({}, "needs the default learning rate"),
        ({"lr": -1.0}, "lr must be at least 0"),
        ({"lr": 1.0, "betas": (0.9, 0.99)}, "betas must be a number"),
        ({"lr": 1.0, "weight_decay": 0.1}, "option of every optimizer"),
        ({"lr": 1.0, "step": 0.1}, "'step' is reserved"),
        ({"lr": 1.0, "slots": ("v", "v")}, "distinct identifiers"),
        *[
            ({"lr": 1.0, "slots": ("v", name)}, "rename that slot")
            for name in ("ema", "ema_scale", "remainder", "v_scale", "position", "step", "low", "lr")
        ],
        ({"lr": 1.0, "slots": tuple("abcdefghi")}, "8 slots"),
    ],
)
def test_invalid_declaration_raises(declaration, message):
    with pytest.raises((TypeError, ValueError), match=message):
        define_rule(**declaration)
