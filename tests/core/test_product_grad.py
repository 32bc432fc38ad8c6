"""A `ProductGrad` gives the same step as its dense gradient."""

import copy
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastopt
from fastopt import ProductGrad, RowGrad, _kernels
from matrices import LAYOUTS, SHAPES, create_exact_matrix, create_random_shapes
from reference import compute_state_fingerprint
from rule_table import (
    ALL_CASES,
    ALL_OPTIONS,
    parametrize_cases,
    parametrize_every_rule,
    parametrize_float_dtypes,
)


@pytest.fixture
def without_blas(simd_level, monkeypatch):
    """Run at each SIMD level, with the fallback to BLAS disabled."""
    monkeypatch.setattr(_kernels.load("dense"), "should_use_blas", lambda *_: False)


def create_factors(rng, rows, inputs, outputs, dtype="float32"):
    return create_exact_matrix(rng, (rows, inputs), dtype), create_exact_matrix(rng, (rows, outputs), dtype)


def assert_matches_dense(create_optimizer, initial, rng, rows=5, steps=2, **arguments):
    product_opt, dense_opt = create_optimizer(initial.copy("K")), create_optimizer(initial.copy("K"))
    for _ in range(steps):
        x, delta = create_factors(
            rng, rows, *initial.shape, "float64" if initial.dtype == "float64" else "float32"
        )
        product_opt.step(ProductGrad(x, delta), **arguments)
        dense_opt.step(x.T @ delta, **arguments)
        assert product_opt.grad_norm == dense_opt.grad_norm
    assert compute_state_fingerprint(product_opt) == compute_state_fingerprint(dense_opt)
    assert not np.array_equal(product_opt.params, initial)


def get_applied_gradient(grad, shape, dtype="float32", order="C"):
    """Return the dense gradient that a step applies."""
    w = np.zeros(shape, dtype, order)
    fastopt.SGD(w, lr=1.0, maximize=True).step(grad)
    return w


@parametrize_cases(ALL_CASES)
@parametrize_float_dtypes
def test_product_matches_dense_for_every_rule(case, dtype, rng):
    assert_matches_dense(case, rng.standard_normal((13, 70), dtype), rng)


@parametrize_every_rule
@pytest.mark.parametrize("order", "CF")
def test_product_matches_dense_with_all_options(case, order, without_blas, rng):
    initial = rng.standard_normal((55, 270), np.float32).copy(order)
    assert_matches_dense(lambda w: case(w, **ALL_OPTIONS), initial, rng, grad_scale=0.5, zero_grad=True)


@pytest.mark.peers
def test_product_matches_dense_for_custom_rule(rng):
    pytest.importorskip("numba")

    @fastopt.define_rule(slots=("v",), lr=0.01)
    def Damped(p, g, v, t, lr):
        v = 0.9 * v + abs(g)
        return p - lr * g / (v + 1), v

    assert_matches_dense(Damped, rng.standard_normal((20, 1100), np.float32), rng)


@pytest.mark.parametrize("order", "CF")
def test_product_matches_dense_with_per_element_options(order, without_blas, rng):
    initial = rng.standard_normal((50, 300), np.float32).copy(order)
    options = {"bounds": (initial - 0.05, initial[0] + 9), "lr_scale": rng.uniform(size=(50, 1))}
    assert_matches_dense(lambda w: fastopt.Adam(w, lr=0.1, **options), initial, rng)


LOW_PRECISION_CASES = {
    "bfloat16 state": ("float32", {"state_dtype": "bfloat16"}),
    "int8 state": ("float32", {"state_dtype": "int8"}),
    "int8 state of float64": ("float64", {"state_dtype": "int8"}),
    "bfloat16": (ml_dtypes.bfloat16, {}),
    "float16": ("float16", {"ema_decay": 0.5}),
    "stochastic": (ml_dtypes.bfloat16, {"param_rounding": "stochastic", "state_dtype": "int8"}),
}


@pytest.mark.parametrize("name", LOW_PRECISION_CASES)
@pytest.mark.parametrize("order", "CF")
def test_product_matches_dense_in_low_precision(name, order, without_blas, rng):
    dtype, options = LOW_PRECISION_CASES[name]
    for rows, *shape in [(5, 300, 3), (5, 1, 700), (5, 700, 1), (5, 60, 100), (200, 9, 1400), (300, 20, 777)]:
        initial = rng.standard_normal(shape).astype(dtype, order)
        assert_matches_dense(lambda w: fastopt.Adam(w, lr=0.05, seed=1, **options), initial, rng, rows)


@parametrize_float_dtypes
@pytest.mark.parametrize("order", "CF")
def test_product_is_exact_for_any_shape(dtype, order, without_blas, rng):
    for rows, *shape in [*SHAPES, *create_random_shapes(rng, 30), (0, 4, 20), (3, 0, 20), (3, 20, 0)]:
        x, delta = create_factors(rng, rows, *shape, dtype)
        assert_array_equal(get_applied_gradient(ProductGrad(x, delta), shape, dtype, order), x.T @ delta)


def test_product_is_exact_for_large_batch(simd_level, rng):
    x, delta = create_factors(rng, 4096, 30, 40)
    assert_array_equal(get_applied_gradient(ProductGrad(x, delta), (30, 40)), x.T @ delta)


@pytest.mark.parametrize("x_layout", LAYOUTS)
def test_product_is_exact_for_any_factor_layout(x_layout, without_blas, rng):
    x, delta = create_factors(rng, 9, 61, 83)
    for apply_layout in LAYOUTS.values():
        assert_array_equal(
            get_applied_gradient(ProductGrad(LAYOUTS[x_layout](x), apply_layout(delta)), (61, 83)),
            x.T @ delta,
        )


@pytest.mark.parametrize("layout", sorted(set(LAYOUTS) - {"swapped"}))
def test_product_is_exact_for_any_weight_layout(layout, without_blas, rng):
    initial, (x, delta) = create_exact_matrix(rng, (61, 283)), create_factors(rng, 9, 61, 283)
    w = LAYOUTS[layout](initial.copy())
    fastopt.Momentum(w, lr=1.0).step(ProductGrad(x, delta))
    assert_array_equal(w, initial - x.T @ delta)


def test_products_mix_with_other_gradient_kinds(without_blas, set_threads, rng):
    set_threads(3)
    shapes = [(90, 200), (7,), (90, 200), (30, 4), (200, 90), (5, 5)]
    product_opt, dense_opt = (
        fastopt.Adam([np.ones(shape, np.float32) for shape in shapes]) for _ in range(2)
    )
    x, delta = create_factors(rng, 20, 90, 200)
    for _ in range(3):
        delta[...] = create_exact_matrix(rng, delta.shape)  # The memory is reused with new values.
        grad, other = ProductGrad(x, delta), ProductGrad(x, -delta)
        grads = [grad, x[0, :7], other, RowGrad([3], x[:1, :4]), grad.T, None]
        product_opt.step(grads)
        dense_opt.step([np.asarray(item) if isinstance(item, ProductGrad) else item for item in grads])
    assert compute_state_fingerprint(product_opt) == compute_state_fingerprint(dense_opt)


def test_sum_with_batch_axes_matches_dense(rng):
    terms = [
        (create_exact_matrix(rng, (*axes, 20)), create_exact_matrix(rng, (*axes, 30)))
        for axes in [(), (4,), (2, 3), (0, 2)]
    ]
    expected = sum(x.reshape(-1, 20).T @ delta.reshape(-1, 30) for x, delta in terms)
    total = sum(ProductGrad(*term) for term in terms)
    for grad in total, copy.deepcopy(total), pickle.loads(pickle.dumps(total)), total.T.T:
        assert_array_equal(get_applied_gradient(grad, (20, 30)), expected)
    assert_array_equal(get_applied_gradient(total.T, (30, 20)), expected.T)
    assert_array_equal(np.asarray(total), expected, strict=True)
    assert_array_equal(total + expected, 2 * expected)
    assert_array_equal(expected + total, 2 * expected)


def test_long_sum_matches_dense(rng):
    x, delta = create_factors(rng, 5000, 3, 4)
    total = sum(map(ProductGrad, x, delta))
    assert_array_equal(get_applied_gradient(total, (3, 4)), x.T @ delta)


@pytest.mark.parametrize("dtype", ["float64", "float16", ml_dtypes.bfloat16, "int64", "bool"])
def test_factors_of_other_dtypes_are_converted(dtype, rng):
    x, delta = rng.integers(2, size=(2, 6, 20))
    grad = ProductGrad(x.astype(dtype), delta.astype(dtype))
    assert_array_equal(get_applied_gradient(grad, (20, 20)), x.T @ delta)
    assert_array_equal(np.asarray(grad), x.T @ delta)
    assert_array_equal(get_applied_gradient(ProductGrad(x.tolist(), delta.tolist()), (20, 20)), x.T @ delta)


def test_product_updates_vector_and_complex_matrix(rng):
    x, delta = create_factors(rng, 6, 20, 30)
    assert_array_equal(get_applied_gradient(ProductGrad(x, delta[:, 0]), 20), x.T @ delta[:, 0])
    assert_array_equal(
        get_applied_gradient(ProductGrad(x, delta * 1j), (20, 30), "complex64"), x.T @ delta * 1j
    )


@parametrize_float_dtypes
def test_product_error_is_within_rounding_bound(dtype, without_blas, rng):
    x, delta = rng.standard_normal((2, 300, 70), dtype)
    error = get_applied_gradient(ProductGrad(x, delta), (70, 70), dtype) - x.T.astype(np.longdouble) @ delta
    assert (abs(error) <= 4 * np.finfo(dtype).eps * (abs(x.T) @ abs(delta))).all()


@pytest.mark.parametrize("rows", [6, 70, 300])
@pytest.mark.parametrize(
    "options", [{}, {"clip_norm": 1.0, "state_dtype": "int8", "seed": 0}], ids=["bare", "more"]
)
def test_product_is_bitwise_independent_of_thread_count(rows, options, without_blas, set_threads, rng):
    x, delta = rng.standard_normal((rows, 410), np.float32), rng.standard_normal((rows, 730), np.float32)
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        opt = fastopt.Adam(np.ones((410, 730), np.float32), **options)
        opt.step(ProductGrad(x, delta))
        results.append((compute_state_fingerprint(opt), opt.grad_norm))
    assert results[0] == results[1] == results[2]


@parametrize_float_dtypes
@pytest.mark.parametrize("residual", [1, 1e-2, 1e-4, 0], ids="residual={}".format)
@pytest.mark.parametrize("scale", [1, 1e-14, 1e12])
def test_grad_norm_is_accurate_under_cancellation(dtype, residual, scale, simd_level, rng):
    x, delta = rng.standard_normal((2, 4, 500), dtype)
    x, delta = np.concatenate([x, x]) * scale, np.concatenate([delta, (residual - 1) * delta])
    w = np.zeros((500, 500), dtype)
    opt = fastopt.SGD(w, lr=1.0, clip_norm=1e-3)
    opt.step(ProductGrad(x, delta))
    norm = np.linalg.norm(get_applied_gradient(ProductGrad(x, delta), w.shape, dtype).astype(float))
    assert opt.grad_norm == pytest.approx(norm, rel=30 * float(np.finfo(dtype).eps), abs=0)
    assert np.linalg.norm(w.astype(float)) == pytest.approx(norm * min(1, 1e-3 / (norm + 1e-6)), rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"nonfinite": "skip"}, {"clip_norm": 1.0}], ids=str)
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("factor_index", [0, 1], ids=["x", "delta"])
@pytest.mark.parametrize("shape", [(20, 13), (400, 401)], ids=str)
def test_nonfinite_factor_matches_nonfinite_dense_gradient(
    options, value, factor_index, shape, simd_level, rng
):
    x, delta = pair = create_factors(rng, 4, *shape)
    pair[factor_index][2, -1] = value
    with np.errstate(all="ignore"):
        grads = [ProductGrad(x, delta), np.einsum("ri,ro->io", x, delta)]
    outcomes = []
    for grad in grads:
        opt, message = fastopt.Adam(np.ones(shape, np.float32), **options), None
        try:
            opt.step(grad)
        except FloatingPointError as error:
            message = str(error)
        outcomes.append((compute_state_fingerprint(opt), opt.skipped_steps, message))
    assert outcomes[0] == outcomes[1]
    assert opt.skipped_steps or message


@pytest.mark.parametrize("order", "CF")
def test_factors_aliasing_params_or_state_match_their_copies(order, without_blas, rng):
    initial = [create_exact_matrix(rng, (200, 200)).copy(order) for _ in range(2)]
    product_opt, dense_opt = (fastopt.Momentum(copy.deepcopy(initial), lr=0.5) for _ in range(2))
    for opt, convert in (product_opt, np.asarray), (dense_opt, np.copy):
        a, b = opt.params
        opt.step([ProductGrad(convert(a), convert(b)), ProductGrad(convert(a.T), convert(a))])
        velocity = opt.state[0]["momentum_buffer"]
        opt.step(
            [
                ProductGrad(convert(velocity[:9]), convert(velocity[-9:])),
                ProductGrad(convert(a[:9]), convert(b[:9])),
            ]
        )
    assert compute_state_fingerprint(product_opt) == compute_state_fingerprint(dense_opt)


def test_factors_are_never_written(rng):
    x, delta = create_factors(rng, 4, 20, 30)
    before = x.copy(), delta.copy()
    fastopt.Adam(np.ones((20, 30), np.float32), **ALL_OPTIONS).step(ProductGrad(x, delta), zero_grad=True)
    np.testing.assert_equal((x, delta), before)


@pytest.mark.parametrize(
    ("grad", "message"),
    [
        (ProductGrad(np.ones((2, 4)), np.ones((2, 3))), r"grads\['w'\] has shape \(4, 3\), but params"),
        (ProductGrad(np.ones((2, 3)), np.ones((5, 4))), "must agree in all but their last axes"),
        (ProductGrad(np.ones((2, 1, 3)), np.ones((1, 2, 4))), "must agree in all but their last axes"),
        (ProductGrad(1.0, 2.0), "must agree"),
        (ProductGrad(np.ones(3), np.ones(4)) + ProductGrad(np.ones(4), np.ones(3)), "unlike the first"),
        (ProductGrad(None, np.ones(4)), r"grads\['w'\].x"),
        (ProductGrad(np.ones(3), ["a"] * 4), r"grads\['w'\].delta"),
        (ProductGrad(np.ones(3) * 1j, np.ones(4)), r"grads\['w'\]"),
    ],
)
def test_invalid_product_raises_and_changes_nothing(grad, message):
    opt = fastopt.Adam({"b": np.zeros(4), "w": np.zeros((3, 4))})
    before = compute_state_fingerprint(opt)
    with pytest.raises((TypeError, ValueError), match=message):
        opt.step({"b": np.ones(4), "w": grad})
    assert compute_state_fingerprint(opt) == before


@pytest.mark.parametrize("options", [{}, ALL_OPTIONS, {"state_dtype": "int8"}], ids=["bare", "all", "int8"])
@pytest.mark.parametrize("shape", [(1000, 1000), (100_000, 10)], ids=str)
def test_product_is_not_materialized(options, shape, rng):
    opt, grad = (
        fastopt.Adam(np.ones(shape, np.float32), **options),
        ProductGrad(*create_factors(rng, 8, *shape)),
    )
    opt.step(grad)
    tracemalloc.start()
    opt.step(grad)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


def test_network_training_matches_numpy_matmul(rng):
    x, y = rng.standard_normal((24, 30)), rng.standard_normal((24, 5))
    initial = [rng.standard_normal(shape) / 5 for shape in [(30, 40), (40, 5)]]
    product_opt, dense_opt = (fastopt.AdamW(copy.deepcopy(initial), lr=0.01, clip_norm=5.0) for _ in range(2))
    for _ in range(20):
        first, second = product_opt.params
        hidden = fastopt.dense.forward(x, first, relu=True)
        delta = fastopt.dense.forward(hidden, second) - y
        hidden_delta = fastopt.dense.backward(delta, second, relu_output=hidden)
        product_opt.step([ProductGrad(x, hidden_delta), ProductGrad(hidden, delta)])
        first, second = dense_opt.params
        hidden = np.maximum(x @ first, 0)
        delta = hidden @ second - y
        dense_opt.step([x.T @ (delta @ second.T * (hidden > 0)), hidden.T @ delta])
    for actual, expected in zip(product_opt.params, dense_opt.params, strict=True):
        assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("order", [1, -1], ids=["bias first", "weights first"])
@pytest.mark.parametrize("kind", ["delta", "x", "row values", "sum"])
def test_zero_grad_clears_a_factor_only_after_the_product_has_read_it(kind, order):
    weights, other, x, delta = np.zeros((3, 3)), np.zeros(3), np.ones(3), np.ones(3)
    other_grad = {"x": x, "row values": RowGrad([0, 1, 2], delta)}.get(kind, delta)
    product = ProductGrad(x, delta) + 0 if kind == "sum" else ProductGrad(x, delta)
    fastopt.SGD([other, weights][::order], lr=1.0).step([other_grad, product][::order], zero_grad=True)
    assert (weights == -1).all()
    assert (other == -1).all()
    assert not (x if kind == "x" else delta).any()


@pytest.mark.parametrize("batch_size", [1, 700], ids=["factored", "materialized"])
@pytest.mark.parametrize("output_shape", [(30,), ()], ids=["matrix", "vector"])
def test_sum_matches_a_dense_accumulator_with_reused_buffers(batch_size, output_shape, rng):
    x, delta = np.empty((batch_size, 20)), np.empty((batch_size, *output_shape))
    actual, expected = (fastopt.SGD(np.zeros((20, *output_shape)), 1.0) for _ in range(2))
    total, dense_total = 0, np.zeros((20, *output_shape))
    for term_count in (3, 0, 1, 4):
        for _ in range(term_count):
            x[...], delta[...] = create_exact_matrix(rng, x.shape), create_exact_matrix(rng, delta.shape)
            total += ProductGrad(x, delta)
            dense_total += x.T @ delta
        for equivalent in (
            pickle.loads(pickle.dumps(total)),
            sum(ProductGrad(*term) for term in total.terms),
        ):
            assert_array_equal(np.asarray(equivalent + total), 2 * dense_total)
        actual.step(total, zero_grad=True)
        expected.step(dense_total, zero_grad=True)
        assert_array_equal(actual.params, expected.params)
        assert_array_equal(np.asarray(total), dense_total)


def test_transposed_sum_is_a_view_and_addition_leaves_its_operands_unchanged():
    product, weights = ProductGrad(np.ones(2), np.ones(3)), np.zeros((3, 2))
    total = product + product
    alias, larger = total, total + product
    total += product + product
    fastopt.SGD(weights, 1.0).step(alias.T, zero_grad=True)
    assert (weights == -4).all()
    assert [np.asarray(grad).max() for grad in (total, larger, product)] == [0, 3, 1]


def test_single_product_can_be_reused_or_accumulated_after_zero_grad():
    opt, total = fastopt.SGD(np.zeros((2, 3)), 1.0), ProductGrad(np.ones(2), np.ones(3))
    opt.step(total, zero_grad=True)
    opt.step(total, zero_grad=True)
    total += ProductGrad(np.ones(2), np.full(3, 5.0))
    opt.step(total, zero_grad=True)
    assert (opt.params == -7).all()


def test_skipped_step_clears_a_nonfinite_sum():
    total = 0 + ProductGrad(np.full((9000, 2), np.inf), np.zeros((9000, 3)))
    opt = fastopt.SGD(np.zeros((2, 3)), 1.0, nonfinite="skip")
    opt.step(total, zero_grad=True)
    assert (opt.skipped_steps, np.asarray(total).any()) == (1, False)


def test_long_sum_needs_a_few_dense_gradients_of_memory():
    x, weights = np.ones((16, 256), np.float32), np.zeros((256, 256), np.float32)
    opt = fastopt.SGD(weights, 1.0)
    opt.step(ProductGrad(x, 0 * x))
    tracemalloc.start()
    opt.step(sum(ProductGrad(x.copy(), x.copy()) for _ in range(500)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * weights.nbytes
    assert (weights == -16 * 500).all()
