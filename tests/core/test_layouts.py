"""Lengths, strides, alignment and aliasing do not affect the results."""

import tracemalloc

import numpy as np
import pytest

import fastopt
from reference import Reference, assert_close, compute_state_fingerprint, create_random_arrays
from rule_table import ALL_OPTIONS, parametrize_every_rule, parametrize_float_dtypes

SENTINEL = 0xA5
BOUNDARIES = [size + offset for size in (256, 512, 1024, 4096, 8192, 16384, 65536) for offset in (-1, 0, 1)]


def add_guard_bytes(values, offset):
    """Return a copy of `values` at byte `offset` of a buffer, and the guard bytes before and after it."""
    memory = np.full(values.nbytes + offset + 64, SENTINEL, np.uint8)
    view = np.ndarray(values.shape, values.dtype, memory, offset)
    view[...] = values
    return view, [memory[:offset], memory[offset + values.nbytes :]]


@parametrize_every_rule
@parametrize_float_dtypes
@pytest.mark.parametrize("offset", [64, 72, 67], ids=["aligned", "offset", "unaligned"])
@pytest.mark.slow
def test_every_length_matches_reference_without_out_of_bounds_writes(case, dtype, offset, simd_level, rng):
    shapes = [(n,) for n in [*range(131), *BOUNDARIES]]
    params, guards = zip(
        *(add_guard_bytes(p, offset) for p in create_random_arrays(rng, shapes, dtype)), strict=True
    )
    grads, grad_guards = zip(
        *(add_guard_bytes(g, offset) for g in create_random_arrays(rng, shapes, dtype)), strict=True
    )
    before = [np.concatenate(params)]
    opt, reference = case(params), Reference(case, before)
    for last in (False, True):
        reference.step([np.concatenate(grads)])
        opt.step(grads, zero_grad=last)
    assert_close([np.concatenate(params)], reference.params, 3e-7 if dtype == "float32" else 1e-15)
    assert not np.concatenate(grads).any()
    assert all((part == SENTINEL).all() for guard in guards + grad_guards for part in guard)


def embed_in_larger_array(values, slices, factor=2):
    base = np.full([factor * n for n in values.shape], 7, values.dtype)
    view = base[slices][tuple(map(slice, values.shape))]
    view[...] = values
    return view


LAYOUTS = {
    "C": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "every other": lambda a: embed_in_larger_array(a, (slice(None, None, 2),) * a.ndim),
    "corner": lambda a: embed_in_larger_array(a, ...),
    "rolled axes": lambda a: np.moveaxis(np.moveaxis(a, 0, -1).copy(), -1, 0),
}


@pytest.mark.parametrize("shape", [(2, 3), (700,), (37, 1, 29), (130, 270), (3, 5, 7, 11)], ids=str)
@pytest.mark.parametrize("grad_layout", LAYOUTS)
@pytest.mark.parametrize("param_layout", LAYOUTS)
@pytest.mark.parametrize("options", [{}, {**ALL_OPTIONS, "state_dtype": "bfloat16"}], ids=["bare", "all"])
@parametrize_float_dtypes
def test_every_layout_matches_contiguous_copy_bitwise(shape, param_layout, grad_layout, options, dtype, rng):
    values, *grads = create_random_arrays(rng, [shape] * 4, dtype)
    param = LAYOUTS[param_layout](values.copy())
    actual, expected = fastopt.Adam(param, **options), fastopt.Adam(values, **options)
    for grad in grads:
        strided_grad = LAYOUTS[grad_layout](grad.copy())
        actual.step(strided_grad, zero_grad=True)
        expected.step(grad)
        assert not strided_grad.any()
    assert compute_state_fingerprint(actual) == compute_state_fingerprint(expected)


@pytest.mark.parametrize(
    "shape", [(2, 128), (63, 255), (64, 256), (65, 257), (130, 1030), (1000, 131)], ids=str
)
@pytest.mark.parametrize("grad_layout", ["C", "Fortran"])
@pytest.mark.parametrize("grad_dtype", [np.float32, np.float64])
@pytest.mark.parametrize("options", [{}, {**ALL_OPTIONS, "state_dtype": "bfloat16"}], ids=["bare", "all"])
@parametrize_float_dtypes
def test_transposed_and_mixed_dtype_gradients_match_contiguous_copies(
    shape, grad_layout, grad_dtype, options, dtype, rng
):
    shapes = [(5000,), shape, (7,)]
    params, grads = create_random_arrays(rng, shapes, dtype), create_random_arrays(rng, shapes, grad_dtype)
    actual, expected = fastopt.Adam([p.copy() for p in params], **options), fastopt.Adam(params, **options)
    for _ in range(2):
        strided_grad = [LAYOUTS[grad_layout](grad.copy()) for grad in grads]
        actual.step(strided_grad, zero_grad=True)
        expected.step([grad.astype(dtype) for grad in grads])
        assert not any(grad.any() for grad in strided_grad)
    assert compute_state_fingerprint(actual) == compute_state_fingerprint(expected)


@parametrize_every_rule
def test_gaps_in_a_strided_parameter_and_gradient_stay_untouched(case):
    base, grad_base = np.ones(601), np.ones(601)
    case(base[::2]).step(grad_base[::2], zero_grad=True)
    assert (base[::2] < 1).all()
    assert (grad_base[::2] == 0).all()
    assert (base[1::2] == 1).all()
    assert (grad_base[1::2] == 1).all()


def make_read_only(array):
    array.flags.writeable = False
    return array


@parametrize_float_dtypes
@pytest.mark.parametrize(
    "convert",
    [
        *(lambda g, t=t: g.astype(t) for t in ("f2", "f4", "f8", ">f4", ">f8", "g", "i1", "i8", "u2", "?")),
        np.ndarray.tolist,
        memoryview,
        make_read_only,
        lambda g: np.broadcast_to(g[0], g.shape),
        lambda g: g.view(np.matrix),
    ],
)
def test_any_real_array_like_is_a_gradient(convert, dtype, rng):
    grad = np.tile(rng.integers(0, 2, 300).astype(float), (3, 1))
    actual, expected = fastopt.Adam(np.ones((3, 300), dtype)), fastopt.Adam(np.ones((3, 300), dtype))
    actual.step(convert(grad.copy()))
    expected.step(grad.astype(dtype))
    assert compute_state_fingerprint(actual) == compute_state_fingerprint(expected)


def test_memory_maps_and_subclasses_are_updated_in_place(tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "w.npy", "w+", "float32", (4, 5))
    matrix = np.zeros((2, 2)).view(np.matrix)
    fastopt.SGD([mapped, matrix], 0.5).step([np.ones((4, 5)), np.ones((2, 2))])
    mapped.flush()
    assert (np.load(tmp_path / "w.npy") == -0.5).all()
    assert (matrix == -0.5).all()


@parametrize_every_rule
@pytest.mark.parametrize(
    "aliases",
    [
        lambda opt: opt.params,
        lambda opt: [p[::-1] for p in opt.params],
        lambda opt: opt.params[::-1],
        lambda opt: [ema[::-1] for ema in opt.ema_params],
    ],
    ids=["itself", "reversed", "other param", "ema"],
)
def test_gradient_aliasing_params_or_state_matches_its_copy(case, aliases, rng):
    params = create_random_arrays(rng, [(3000,)] * 2)
    actual, expected = (case([p.copy() for p in params], ema_decay=0.5) for _ in range(2))
    for _ in range(2):
        actual.step(aliases(actual))
        expected.step([grad.copy() for grad in aliases(expected)])
    assert compute_state_fingerprint(actual) == compute_state_fingerprint(expected)


def test_shared_gradient_buffer_is_cleared_after_both_reads():
    params, grad = [np.zeros(2000), np.zeros(2000)], np.ones(2000)
    fastopt.SGD(params, 1.0).step([grad, grad], zero_grad=True)
    assert (np.concatenate(params) == -1).all()
    assert not grad.any()


@parametrize_every_rule
def test_gradients_are_not_written(case, rng):
    param, grad = create_random_arrays(rng, [(1000,)] * 2)
    before = grad.copy()
    case(param, **ALL_OPTIONS).step(grad, grad_scale=3)
    assert (grad == before).all()


@pytest.mark.parametrize("options", [{}, {**ALL_OPTIONS, "state_dtype": "bfloat16"}], ids=["bare", "all"])
@pytest.mark.parametrize("grad", [lambda p: p * 2, lambda p: p.astype(float), lambda p: p.T.copy().T])
def test_step_allocates_constant_memory(options, grad):
    param = np.ones((1000, 1000), np.float32)
    opt, grad = fastopt.Adam(param, **options), grad(param)
    tracemalloc.start()
    opt.step(grad, zero_grad=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000


def test_parameter_with_64_axes_is_updated():
    param = np.zeros((1,) * 58 + (2,) * 6).T
    fastopt.SGD(param, 1.0).step(np.arange(64.0).reshape(param.shape))
    assert (param.ravel() == -np.arange(64)).all()
