"""Tests of the matmul, QR decomposition and temporary memory of Muon and SOAP."""

import platform

import numpy as np
import pytest

from fastopt import _kernels
from fastopt.rules import _workspace
from fastopt.rules._linalg import orthonormalize_rows
from reference import assert_close
from rule_table import parametrize_float_dtypes
from subprocesses import run_script


@parametrize_float_dtypes
@pytest.mark.parametrize("symmetric", [False, True])
def test_matmul_matches_numpy_for_any_shape_and_order(dtype, symmetric, simd_level, set_threads, rng):
    product = _kernels.load("dense").product
    for rows, inner_size, columns in [(1, 1, 1), (830, 9, 5), *rng.integers(1, 300, (12, 3))]:
        a, b = (
            rng.standard_normal(shape).astype(dtype, rng.choice(["C", "F"]))
            for shape in [(rows, inner_size), (inner_size, columns)]
        )
        b = a.T if symmetric else b
        addend = (a @ b)[::-1, ::-1]
        expected = 2 * a.astype(float) @ b + 3 * addend + 5 * np.eye(*addend.shape)
        results = []
        for threads in 1, 3:
            set_threads(threads)
            results.append(product(a, b, symmetric=symmetric, scale=2, addend=addend, keep=3, diagonal=5))
        assert_close(results[:1], [expected])
        assert (results[0] == results[1]).all()


@parametrize_float_dtypes
@pytest.mark.parametrize("n", [1, 7, 32, 33, 150])
def test_orthonormalize_rows_matches_lapack(dtype, n, simd_level, rng):
    rows = (rng.standard_normal((n, n)) + 3 * n**0.5 * np.eye(n)).astype(dtype)
    expected = np.linalg.qr(rows.T.astype(float))[0].T
    basis = orthonormalize_rows(rows, _kernels.load("dense").product)
    assert_close([basis], [expected * np.sign((basis * expected).sum(axis=1, keepdims=True))])


@parametrize_float_dtypes
@pytest.mark.parametrize("size", [0, 1e-44, 1e-25, 1, 1e30])
@pytest.mark.parametrize("rank", [1, 40])
def test_rank_deficient_matrix_yields_complete_basis(dtype, size, rank, rng):
    rows = (size * rng.standard_normal((70, rank)) @ rng.standard_normal((rank, 70))).astype(dtype)
    rows[:, 3] = 0
    basis = orthonormalize_rows(rows, _kernels.load("dense").product)
    assert_close([basis @ basis.T], [np.eye(70)])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the page fault count depends on the allocator")
def test_repeated_steps_cause_few_page_faults():
    run_script("""
import resource, numpy as np, fastopt
grads = [np.eye(128, 512, dtype="f") for _ in range(8)]
opt, faults = fastopt.SOAP([g.copy() for g in grads], max_precond_dim=128), []
for _ in range(9):
    opt.step(grads)
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
assert min(np.diff(faults[4:])) < 100, faults
""")


def test_temporary_memory_is_reused_only_after_last_view_is_released():
    matrix = _workspace.allocate_temporary((301, 201), np.float32, "F")
    address, view = matrix.ctypes.data, matrix.T[1:]
    del matrix
    other = _workspace.allocate_temporary((301, 201), np.float32)
    assert not np.shares_memory(view, other)
    del view
    assert _workspace.allocate_temporary((201, 301), np.float32).ctypes.data == address


def test_idle_temporary_memory_is_bounded():
    for extra_rows in range(20):
        _workspace.allocate_temporary((1024 + extra_rows, 1024), np.float64)
    idle_bytes = sum(buffer.size for buffers in _workspace._idle_buffers.values() for buffer in buffers)
    assert 0 < idle_bytes <= _workspace.MAX_IDLE_BYTES
