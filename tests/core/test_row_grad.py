"""Sparse steps with `RowGrad`."""

import tracemalloc

import numpy as np
import pytest

import fastopt
from fastopt import RowGrad
from reference import Reference, assert_close, compute_state_fingerprint
from rule_table import ALL_OPTIONS, parametrize_every_case, parametrize_float_dtypes


@parametrize_every_case
@parametrize_float_dtypes
@pytest.mark.parametrize("options", [{}, ALL_OPTIONS], ids=["bare", "all"])
def test_row_and_dense_steps_match_reference(case, dtype, options, simd_level, rng):
    params = [rng.standard_normal(shape).astype(dtype) for shape in [(30, 3, 7), (9,)]]
    opt, reference = case(params, **options), Reference(case, params, **options)
    for step in range(8):
        indices = [rng.integers(0, len(p), 12) for p in params]
        grads = [RowGrad(i, rng.standard_normal(p[i].shape)) for p, i in zip(params, indices, strict=True)]
        if step == 4:
            grads[0] = rng.standard_normal(params[0].shape)
        opt.step(grads)
        reference.step(grads)
    assert_close(params, reference.params)
    if options:
        assert_close(opt.ema_params, reference.averages)


@pytest.mark.parametrize("width", [1, 5, 64, 300, 9000])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("options", [{}, {**ALL_OPTIONS, "state_dtype": "bfloat16"}], ids=["bare", "all"])
def test_all_rows_in_any_order_equal_a_dense_step(width, order, options, set_threads, rng):
    set_threads(3)
    table = rng.standard_normal((100_000 // width, width)).astype(np.float32)
    row_opt, dense = fastopt.Adam(table.copy(order), **options), fastopt.Adam(table, **options)
    for _ in range(2):
        grad, shuffled = rng.standard_normal(table.shape).astype(np.float32), rng.permutation(len(table))
        row_opt.step(RowGrad(shuffled, grad[shuffled].copy(order)))
        dense.step(grad)
    assert compute_state_fingerprint(row_opt) == compute_state_fingerprint(dense)


@pytest.mark.parametrize("repeats", [[5] * 9, [1, 2, 3, 1, 2, 3], [1, 2, 3, 4, 4], [0, 0, 1, 2, 3, 2, 0]])
@pytest.mark.parametrize("index_dtype", ["i8", "i4", "u1", ">i2"])
def test_repeats_are_summed_without_writing_the_values(repeats, index_dtype, rng):
    table, expected = np.zeros((6, 4)), np.zeros((6, 4))
    values = rng.standard_normal((len(repeats), 4))
    values.flags.writeable = False
    fastopt.SGD(table, 1.0).step(RowGrad(np.array(repeats, index_dtype), values))
    np.subtract.at(expected, repeats, values)
    assert (table == expected).all()


def test_scalar_index_empty_indices_and_aliased_values_are_accepted():
    table = np.arange(6.0).reshape(3, 2)
    opt = fastopt.SGD(table, 1.0)
    opt.step(RowGrad([], []))
    opt.step(RowGrad([2, 1, 0], table))
    opt.step(RowGrad(1, [10, 10]))
    assert table.tolist() == [[-4, -4], [-10, -10], [4, 4]]


def test_zero_grad_clears_values_and_nonfinite_element_is_skipped():
    table, values = np.zeros((3, 2)), np.array([[1, np.nan], [1, 1], [1, 1]])
    with pytest.raises(FloatingPointError):
        fastopt.SGD(table, 1.0).step(RowGrad([2, 2, 0], values), zero_grad=True)
    assert table.tolist() == [[-1, -1], [0, 0], [-2, 0]]
    assert not values.any()


def test_memory_is_proportional_to_indexed_rows():
    opt = fastopt.Adam(np.zeros((5_000_000, 2), np.float32), clip_norm=1.0)
    tracemalloc.start()
    opt.step(RowGrad([7, 4_999_999, 7], np.ones((3, 2))))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000
    assert np.flatnonzero(opt.params[:, 0]).tolist() == [7, 4_999_999]
