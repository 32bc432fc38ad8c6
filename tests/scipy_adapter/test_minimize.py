import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import Bounds, OptimizeResult, OptimizeWarning, basinhopping, minimize, rosen, rosen_der

import fastopt
from fastopt.scipy import SGD, Adam, Method

CENTER = np.array([1.0, -2.0, 3.0])


def quadratic(x, center=CENTER):
    return 0.5 * np.sum((x - center) ** 2)


def quadratic_grad(x, center=CENTER):
    return x - center


def run_sgd(fun=quadratic, x0=(0, 0, 0), *, jac=quadratic_grad, options=(), **arguments):
    return minimize(fun, x0, method=SGD, jac=jac, options={"lr": 0.5, **dict(options)}, **arguments)


@pytest.mark.parametrize("rule", fastopt.RULES.values())
def test_every_rule_matches_manual_steps(rule):
    x0 = np.array([-1.0, 0.5])
    method = pickle.loads(pickle.dumps(getattr(fastopt.scipy, rule.__name__)))
    result = minimize(rosen, x0, jac=rosen_der, method=method, options={"lr": 1e-4, "maxiter": 20})
    assert_array_equal(x0, [-1, 0.5])
    optimizer = rule(x0, lr=1e-4)
    for _ in range(20):
        optimizer.step(rosen_der(x0))
    optimizer.eval()
    assert isinstance(result, OptimizeResult)
    assert_array_equal(result.x, x0)
    assert_array_equal(result.jac, rosen_der(x0))
    assert (result.fun, result.nit, result.njev, result.nfev) == (rosen(x0), 20, 21, 1)
    assert (result.success, result.status) == (False, 1)


@pytest.mark.parametrize(
    ("arguments", "tolerance"),
    [({}, 1e-5), ({"tol": 1e-2}, 1e-2), ({"tol": 1e-2, "options": {"gtol": 1e-9}}, 1e-9)],
)
def test_stops_at_first_point_within_tolerance(arguments, tolerance):
    result = run_sgd(**arguments)
    assert (result.success, result.status) == (True, 0)
    assert tolerance / 2 < np.abs(result.jac).max() <= tolerance


@pytest.mark.parametrize("jac", [True, None, "2-point", quadratic_grad])
def test_gradient_sources(jac):
    calls = []

    def fun(x, center):
        calls.append(x)
        return (quadratic(x, center), quadratic_grad(x, center)) if jac is True else quadratic(x, center)

    result = run_sgd(fun, jac=jac, args=(2 * CENTER,))
    assert_allclose(result.x, 2 * CENTER, atol=2e-5)
    assert result.nfev == len(calls)


@pytest.mark.parametrize("jac", [quadratic_grad, None])
@pytest.mark.parametrize(
    "bounds",
    [
        [(None, 0.5), (-1, None), (None, None)],
        Bounds(0, 2),
        [(2, 2), (-5, 5), (4, 5)],
        np.array([[0, 1]] * 3),
        [(np.array([0.5]), np.array([2]))] * 3,
    ],
)
def test_bounds_are_respected_and_match_lbfgsb(bounds, jac):
    limits = bounds if isinstance(bounds, Bounds) else Bounds(*np.array(bounds, float).reshape(3, 2).T)

    def fun(x):
        assert not np.any((x < limits.lb) | (x > limits.ub))
        return quadratic(x)

    result = run_sgd(fun, [9, 9, 9], jac=jac, bounds=bounds)
    assert result.success
    assert_allclose(result.x, minimize(quadratic, [9, 9, 9], jac=quadratic_grad, bounds=bounds).x, atol=2e-5)


def test_maximize_within_bounds():
    result = run_sgd(
        lambda x: -quadratic(x),
        jac=lambda x: -quadratic_grad(x),
        bounds=Bounds(0, 2),
        options={"maximize": 1},
    )
    assert result.success
    assert_allclose(result.x, [1, 0, 2], atol=2e-5)


def test_ema_averages_projected_iterates():
    iterates = []
    result = run_sgd(bounds=Bounds(0, 2), callback=iterates.append, options={"ema_decay": 0.8})
    ema = np.zeros(3)
    for x in iterates:
        ema += 0.2 * (x - ema)
    assert_allclose(result.x_ema, ema, atol=1e-14)


def test_intermediate_result_callback_can_stop():
    iterates = []

    def callback(intermediate_result):
        iterates.append((intermediate_result.x, intermediate_result.fun))
        if len(iterates) == 2:
            raise StopIteration

    result = run_sgd(callback=callback)
    assert (result.success, result.status, result.nit) == (False, 99, 2)
    assert_array_equal([x for x, _ in iterates], [CENTER / 2, CENTER * 0.75])
    assert iterates[-1][1] == result.fun == quadratic(result.x)
    assert_array_equal(result.jac, quadratic_grad(result.x))


def test_functions_may_modify_their_argument():
    def compute_grad_in_place(x):
        x -= CENTER
        return x

    assert_array_equal(run_sgd(jac=compute_grad_in_place, callback=lambda x: x.fill(0)).x, run_sgd().x)


@pytest.mark.parametrize("bad_value", [np.nan, np.inf, 1e200])
@pytest.mark.parametrize("bounds", [None, Bounds(-9, 9)])
def test_nonfinite_gradient_stops_at_finite_point(bad_value, bounds):
    result = run_sgd(jac=lambda x: quadratic_grad(x) if x[0] < 0.7 else [bad_value, 1, 1], bounds=bounds)
    assert (result.success, result.status, result.x[0]) == (False, 3, 0.75)


def test_nonfinite_gradients_can_be_skipped():
    gradients = iter([[np.nan] * 3])
    result = run_sgd(jac=lambda x: next(gradients, quadratic_grad(x)), options={"nonfinite": "skip"})
    assert result.success


def test_nonfinite_value_is_failure():
    assert run_sgd(lambda x: np.nan).status == 3


def test_scalar_and_float32_problems():
    result = minimize(lambda x: (x - 3) ** 2, np.float32(0), method=Adam, jac=lambda x: 2 * (x[0] - 3), tol=3)
    assert (result.success, result.x.dtype, result.x.shape) == (True, np.float32, (1,))


def test_inside_basinhopping():
    local = {"method": SGD, "jac": quadratic_grad, "options": {"lr": 0.5}}
    assert_allclose(basinhopping(quadratic, [0, 0, 0], niter=2, minimizer_kwargs=local).x, CENTER, atol=2e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"constraints": {"type": "eq", "fun": np.sum}}, "no other constraints"),
        ({"bounds": [(0, 1)] * 2}, "2 bounds for 3"),
        ({"bounds": [(1, 0)] * 3}, "lower bound"),
        ({"bounds": [([0, 0], 1)] * 3}, "each bound must be one number"),
        ({"jac": None, "options": {"finite_diff_abs_step": 0}}, "finite_diff_abs_step"),
        ({"options": {"maxiter": -1}}, "maxiter"),
        ({"jac": lambda x: 1.0}, "shape"),
        ({"fun": quadratic_grad}, "one number"),
        ({"x0": [1j, 0, 0]}, "complex"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_sgd(**arguments)


def test_unknown_options_warn_as_in_scipy():
    with pytest.warns(OptimizeWarning) as expected:
        minimize(quadratic, [0, 0, 0], options={"novel": 1, "more": None})
    with pytest.warns(OptimizeWarning) as actual:
        assert run_sgd(options={"novel": 1, "more": None}).nit == run_sgd().nit
    assert [(str(warning.message), warning.filename) for warning in actual] == [
        (str(expected[0].message), __file__)
    ]


class ScaledSGD(fastopt.SGD):
    def __init__(self, params, speed=1, **keywords):
        super().__init__(params, lr=speed / 4, **keywords)


def test_method_accepts_optimizer_subclass():
    method = pickle.loads(pickle.dumps(Method(ScaledSGD)))
    result = minimize(
        quadratic, [0, 0, 0], jac=quadratic_grad, method=method, options={"speed": 2, "momentum": 0.1}
    )
    assert_array_equal(result.x, run_sgd(options={"momentum": 0.1}).x)
    assert Method("adam") == Adam
    for invalid_rule in ("adem", dict, fastopt.SGD(np.zeros(1))):
        with pytest.raises((TypeError, ValueError), match="must be an optimizer class"):
            Method(invalid_rule)


def test_nfev_counts_each_call_once():
    class Problem:
        calls = 0

        def __call__(self, x):
            self.calls += 1
            return quadratic(x)

        def gradient(self, x):
            return quadratic_grad(x)

    problem = Problem()
    result = run_sgd(problem, jac=problem.gradient, callback=lambda intermediate_result: None)
    assert result.nfev == problem.calls == result.nit


LOW_PRECISION_OBJECTIVES = {
    "float32": lambda x: np.float32(quadratic(x)),
    "float32 as a float": lambda x: float(np.float32(quadratic(x))),
    "float32 with an offset": lambda x: np.float32(quadratic(x) + 1e4),
    "float32 inside": lambda x: quadratic(x.astype(np.float32).astype(float)),
    "float32 beside float64": lambda x: float(np.float32(quadratic(x))) + 1e-7 * (x @ x) + 0.1,
    "float16": lambda x: np.float16(quadratic(x)),
    "rounded": lambda x: round(quadratic(x), 5),
    "float64 with an offset": lambda x: quadratic(x) + 1e10,
}


@pytest.mark.parametrize("name", LOW_PRECISION_OBJECTIVES)
@pytest.mark.parametrize("dtype", ["f", "d"])
@pytest.mark.parametrize("sign", [1, -1])
def test_finite_differences_minimize_low_precision_objective(name, dtype, sign):
    options = {"maximize": sign < 0, "maxiter": 100}
    result = run_sgd(
        lambda x: sign * LOW_PRECISION_OBJECTIVES[name](x), np.full(3, 0.3, dtype), jac=None, options=options
    )
    assert result.success and quadratic(result.x) < (1e-2 if "offset" in name else 2e-5)  # ten ULPs


@pytest.mark.parametrize(
    ("fun", "options"),
    [
        (LOW_PRECISION_OBJECTIVES["float32"], {"finite_diff_abs_step": 1e-12}),
        (lambda x: np.float32(quadratic(x) + 1e12), {}),
        (lambda x: np.cos(x).sum(), {}),
    ],
)
def test_vanishing_differences_away_from_minimum_are_failure(fun, options):
    result = run_sgd(fun, jac=None, options=options)
    assert (result.success, result.status) == (False, 2)


@pytest.mark.parametrize(
    ("fun", "x0"),
    [
        (lambda x: x[0] - 1e-4 * math.log(x[0]), [1e-4]),
        (lambda x: max(0, 1 - x[0]), [0.0]),
        (lambda x: (x[0] - 1) ** 2 + 100, [0.0, 5.0]),
    ],
)
def test_minimum_near_domain_edge_or_on_plateau_is_success(fun, x0):
    assert run_sgd(fun, x0, jac=None, tol=1e-4, options={"lr": 0.25}).success


@pytest.mark.parametrize(
    ("option", "steps"),
    [({"finite_diff_abs_step": [0.5, 0.25, 1]}, [0.5, 0.25, 1]), ({"finite_diff_rel_step": 0.25}, [1, 1, 1])],
)
def test_finite_difference_step_options(option, steps):
    result = run_sgd(x0=[4, 4, 4], jac=None, options={"maxiter": 0, **option})
    assert_allclose(result.jac, quadratic_grad(result.x) + np.divide(steps, 2), rtol=1e-14)


@pytest.mark.parametrize(("jac", "calls"), [(None, 8), (True, 10)])
def test_maxfun(jac, calls):
    result = run_sgd(
        lambda x: (quadratic(x), quadratic_grad(x)) if jac else quadratic(x), jac=jac, options={"maxfun": 10}
    )
    assert (result.status, result.nfev) == (1, calls) and "maxfun" in result.message


@pytest.mark.parametrize("jac", [quadratic_grad, None])
@pytest.mark.parametrize("last", [(-1e300, 0.1), (0.7, 0.7)])
def test_float32_run_respects_unrepresentable_bounds(jac, last):
    low, high = np.transpose(bounds := [(0.7, 1e300), (0.7, 9), last])

    def evaluate_within_bounds(x):
        assert np.all((low <= x) & (x <= high))
        return quadratic(x)

    options = {"ema_decay": 0.5}
    result = run_sgd(
        evaluate_within_bounds,
        np.zeros(3, "f"),
        jac=jac,
        bounds=bounds,
        callback=evaluate_within_bounds,
        options=options,
    )
    evaluate_within_bounds(result.x_ema)
    assert_allclose(result.x, [1, 0.7, last[1]], atol=2e-5)


def test_hessian_warns():
    with pytest.warns(RuntimeWarning, match="Hessian"):
        run_sgd(hess=lambda x: np.eye(3))


def test_maxiter_may_be_infinite():
    assert run_sgd(options={"maxiter": np.inf}).nit == run_sgd().nit
