"""`fastopt.dense` and the matmul kernels against NumPy."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastopt import SGD, ProductGrad, _kernels, dense
from matrices import LAYOUTS, SHAPES, create_exact_matrix, create_random_shapes
from rule_table import parametrize_float_dtypes


@pytest.fixture
def kernel_module(simd_level, monkeypatch):
    monkeypatch.setattr(dense, "_kernel_module", _kernels.load("dense"))
    return dense._kernel_module


@parametrize_float_dtypes
@pytest.mark.parametrize("order", "CF")
@pytest.mark.slow
def test_matches_numpy_for_any_shape(dtype, order, kernel_module, rng):
    for rows, inputs, outputs in SHAPES + create_random_shapes(rng, 30):
        x, w = (
            create_exact_matrix(rng, (rows, inputs), dtype),
            create_exact_matrix(rng, (inputs, outputs), dtype).copy(order),
        )
        bias, delta = (
            create_exact_matrix(rng, outputs, dtype),
            create_exact_matrix(rng, (rows, outputs), dtype),
        )
        output, input_grad, squares = x @ w + bias, delta @ w.T * (x != 0), np.zeros(outputs, dtype)
        assert_array_equal(dense.forward(x, w, bias, relu=True), np.maximum(output, 0), strict=True)
        assert_array_equal(dense.backward(delta, w, relu_output=x), input_grad, strict=True)
        # Without the BLAS fallback, as the adapters call it.
        assert_array_equal(kernel_module.multiply(x, w, bias, squares=squares), output)
        assert_array_equal(kernel_module.multiply(delta, w.T, gate=x), input_grad)
        assert_array_equal(squares, (w * w).sum(axis=0))


@pytest.mark.parametrize("rows", [1, 5, 30])
@pytest.mark.parametrize("weight_layout", LAYOUTS)
def test_matches_numpy_for_any_layout(rows, weight_layout, kernel_module, rng):
    x, w, bias, delta = (create_exact_matrix(rng, shape) for shape in [(rows, 75), (75, 83), 83, (rows, 83)])
    weights = LAYOUTS[weight_layout](w)
    for apply_layout in LAYOUTS.values():
        assert_array_equal(dense.forward(apply_layout(x), weights, apply_layout(bias)), x @ w + bias)
        input_grad = dense.backward(apply_layout(delta), weights, relu_output=apply_layout(x))
        assert_array_equal(input_grad, delta @ w.T * (x != 0))


def test_broadcast_arrays(rng):
    x, w = (
        np.broadcast_to(create_exact_matrix(rng, (9, 1)), (9, 40)),
        np.broadcast_to(create_exact_matrix(rng, 50), (40, 50)),
    )
    assert_array_equal(dense.forward(x, w), x @ w)
    assert_array_equal(dense.backward(x, w.T), x @ w)


@parametrize_float_dtypes
def test_error_is_within_rounding_bound(dtype, kernel_module, rng):
    x, w = rng.standard_normal((30, 700), dtype), rng.standard_normal((700, 90), dtype)
    exact = x.astype(np.longdouble) @ w.astype(np.longdouble)
    for result in dense.forward(x, w), dense.backward(x, w.T.copy()):
        assert (abs(result - exact) <= 4 * np.finfo(dtype).eps * (abs(x) @ abs(w))).all()


@parametrize_float_dtypes
def test_result_is_independent_of_threads_layout_and_batch_size(dtype, kernel_module, set_threads, rng):
    x, w = rng.standard_normal((300, 310), dtype), rng.standard_normal((310, 530), dtype)
    set_threads(1)
    expected = kernel_module.multiply(x, w)
    for threads in (2, 3, 8):
        set_threads(threads)
        for rows in (1, 17, 32, 300):
            for order in "CF":
                assert_array_equal(kernel_module.multiply(x[:rows], w.copy(order)), expected[:rows])


def compute_matmul_by_every_path(kernel_module, a, b):
    """Return `a @ b` from the forward, input gradient, fused weight gradient and Muon/SOAP kernels."""
    weights = np.zeros((len(a), b.shape[1]), a.dtype)
    SGD(weights, lr=1.0).step(ProductGrad(a.T, b))
    transposed = np.ascontiguousarray(b.T)
    return [
        kernel_module.multiply(a, b),
        kernel_module.multiply(a, transposed.T),
        -weights,
        kernel_module.product(a, b),
    ]


@pytest.fixture
def without_blas(kernel_module, monkeypatch):
    monkeypatch.setattr(kernel_module, "should_use_blas", lambda *_: False)


@pytest.mark.usefixtures("without_blas")
@pytest.mark.parametrize("row_count", [1, 40])
def test_long_float32_sums_have_blocked_summation_error(row_count, kernel_module, rng):
    a, b = rng.random((row_count, 49_152), np.float32) - 0.5, rng.random((49_152, 48), np.float32) - 0.5
    expected = a.astype(np.float64) @ b
    for result in compute_matmul_by_every_path(kernel_module, a, b):
        # BLAS gives about 4e-7, and a sequential sum 4e-6.
        assert np.linalg.norm(result - expected) < 5e-7 * np.linalg.norm(expected)


@pytest.mark.usefixtures("without_blas")
def test_sum_of_million_equal_terms(kernel_module):
    a, b = np.full((2, 10**6), 0.1, np.float32), np.full((10**6, 3), 0.1, np.float32)
    for result in compute_matmul_by_every_path(kernel_module, a, b):
        assert_allclose(result, 10_000, rtol=1e-5)
    kernel_module.multiply(a, b, squares=(squares := np.zeros(3, np.float32)))
    assert_allclose(squares, 10_000, rtol=1e-5)


@parametrize_float_dtypes
@pytest.mark.usefixtures("without_blas")
@pytest.mark.parametrize("term_count", [256, 257, 1000, 4099, 65_536, 65_537, 140_001])
def test_long_sums_do_not_depend_on_tiling(term_count, dtype, kernel_module, rng):
    a, b = rng.random((50, term_count), dtype), rng.random((term_count, 17), dtype)
    expected = kernel_module.multiply(a, b)
    assert_allclose(expected, a.astype(np.float64) @ b, rtol=30 * np.finfo(dtype).eps)
    for row_count in (1, 13, 50):
        for result in compute_matmul_by_every_path(kernel_module, a[:row_count], b):
            assert_array_equal(result, expected[:row_count])


def test_fma_levels_are_bit_identical(kernel_module, simd_level, rng):
    x, w = rng.standard_normal((9, 50), np.float32), rng.standard_normal((50, 70), np.float32)
    fused, separate = np.zeros((2, 9, 70), np.float32)
    for column, row in zip(x.T, w, strict=True):
        fused = (fused + np.outer(column.astype(float), row)).astype(np.float32)
        separate += np.outer(column, row)
    allowed = [fused, separate] if simd_level == "baseline" else [fused]
    assert any(np.array_equal(dense.forward(x, w), expected) for expected in allowed)


@pytest.mark.parametrize("leading", [(), (0,), (3, 4), (2, 0, 5), (40, 30)], ids=str)
def test_leading_axes(leading, rng):
    x, w, delta = (
        create_exact_matrix(rng, (*leading, 6)),
        create_exact_matrix(rng, (6, 7)),
        create_exact_matrix(rng, (*leading, 7)),
    )
    assert_array_equal(dense.forward(x, w, w[0], relu=True), np.maximum(x @ w + w[0], 0), strict=True)
    assert_array_equal(dense.backward(delta, w, relu_output=x), delta @ w.T * (x != 0), strict=True)


def test_layer_with_zero_inputs_or_outputs():
    assert_array_equal(
        dense.forward(np.ones((2, 0)), np.ones((0, 3)), [1, -2, 3], relu=True), [[1, 0, 3]] * 2
    )
    assert dense.backward(np.ones((2, 3)), np.ones((0, 3))).shape == (2, 0)


@pytest.mark.parametrize(
    ("x_dtype", "w_dtype", "expected"),
    [
        ("float32", "float64", "float64"),
        ("float64", "float32", "float64"),
        ("int64", "float32", "float64"),
        ("uint8", "float32", "float32"),
        ("bool", "float32", "float32"),
        ("float16", "float16", "float32"),
        ("float32", ml_dtypes.bfloat16, "float32"),
    ],
)
def test_dtype_promotion(x_dtype, w_dtype, expected, rng):
    x, w = rng.integers(2, size=(4, 9)).astype(x_dtype), create_exact_matrix(rng, (9, 9), w_dtype)
    assert_array_equal(dense.forward(x, w), x.astype(expected) @ w.astype(expected), strict=True)
    assert_array_equal(dense.backward(x, w), x.astype(expected) @ w.T.astype(expected), strict=True)


@pytest.mark.parametrize("rows", [3, 25, 1100])
def test_nonfinite_values_propagate_as_in_numpy(rows, kernel_module, rng):
    x, w = create_exact_matrix(rng, (rows, 37)), create_exact_matrix(rng, (37, 37))
    x[0, 3], x[1, 36], w[5, 36], w[36, 2] = np.nan, np.inf, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        output, input_grad = np.einsum("ij,jk", x, w), np.einsum("ij,kj", x, w)
    assert_array_equal(dense.forward(x, w, relu=True), np.maximum(output, 0))
    assert_array_equal(dense.backward(x, w, relu_output=x), np.where(x == 0, 0, input_grad))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda w: dense.forward(np.ones((2, 4)), w),
            r"x has shape \(2, 4\), but w requires a last axis of 3",
        ),
        (lambda w: dense.forward(1.0, w), r"x has shape \(\)"),
        (lambda w: dense.backward(np.ones((2, 3)), w), r"delta has shape \(2, 3\)"),
        (lambda w: dense.forward(w.T, w[0]), "w must be a matrix"),
        (lambda w: dense.backward(w, w[None]), "w must be a matrix"),
        (lambda w: dense.forward(w.T, w, np.ones(3)), r"bias has shape \(3,\), but must have shape \(4,\)"),
        (lambda w: dense.backward(w, w, relu_output=w), r"relu_output has shape \(3, 4\)"),
        (lambda w: dense.forward(w.T * 1j, w), "x"),
        (lambda w: dense.forward([["a", "b", "c"]], w), "x"),
    ],
)
def test_error_names_invalid_argument(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(np.ones((3, 4)))


@pytest.mark.parametrize("order", "CF")
def test_weights_are_not_copied(order):
    x, w = np.ones((8, 1000), np.float32), np.ones((1000, 1000), np.float32, order)
    tracemalloc.start()
    dense.backward(dense.forward(x, w), w)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * x.nbytes


@parametrize_float_dtypes
@pytest.mark.parametrize(("rows", "uses_blas"), [(32, False), (4096, True)])
def test_large_batch_uses_blas(rows, uses_blas, dtype, kernel_module, monkeypatch, rng):
    monkeypatch.setattr(np, "matmul", matmul := Mock(wraps=np.matmul))
    x, w, bias = (
        create_exact_matrix(rng, (rows, 50), dtype),
        create_exact_matrix(rng, (50, 300), dtype),
        create_exact_matrix(rng, 300, dtype),
    )
    gate, squares = create_exact_matrix(rng, (rows, 300), dtype), np.zeros(300, dtype)
    result = kernel_module.multiply(x, w, bias, True, gate, always=False, squares=squares)
    assert matmul.called == uses_blas
    assert_array_equal(result, np.maximum(x @ w + bias, 0) * (gate != 0), strict=True)
    assert_array_equal(squares, (w * w).sum(axis=0))


@pytest.mark.parametrize("always", [True, False])
def test_multiply_writes_to_out(always, kernel_module, rng):
    x, w, out = (
        create_exact_matrix(rng, (1100, 9)),
        create_exact_matrix(rng, (9, 5)),
        np.full((1100, 5), np.nan, np.float32),
    )
    assert kernel_module.multiply(x, w, always=always, out=out) is out
    assert_array_equal(out, x @ w)
    for invalid_out in (out[1:], out.astype(float), out.copy("F"), np.broadcast_to(out, out.shape)):
        assert kernel_module.multiply(x, w, always=always, out=invalid_out) is None


def test_concurrent_callers(rng):
    layers = [
        (rng.standard_normal((24, 300)), rng.standard_normal((300, 200 + index))) for index in range(4)
    ] * 10
    with ThreadPoolExecutor(4) as pool:
        for result, (x, w) in zip(pool.map(lambda layer: dense.forward(*layer), layers), layers, strict=True):
            assert_allclose(result, x @ w, atol=1e-12)
