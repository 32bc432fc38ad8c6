"""Matrix multiplication and QR decomposition for Muon and SOAP, on fastopt's own kernels and threads.

NumPy is unsuitable here: it has no general product with a symmetric result, its QR always computes in
float64, and its BLAS threads would keep spinning on the cores that torch needs next.
"""

from functools import partial
from typing import Protocol

import numpy as np

from fastopt import _kernels
from fastopt._core.dtypes import Array
from fastopt.rules._workspace import MIN_POOLED_BYTES, allocate_temporary

PANEL_ROWS = 32  # The number of Householder reflections that are applied as one block.


class Matmul(Protocol):
    """Multiplies `a` (m, k) by `b` (k, n). `_kernels/dense/algebra.pxi` describes the options."""

    def __call__(self, a: Array, b: Array, /, **options: float | Array) -> Array: ...


def make_matmul(matrix: Array, use_openmp: bool) -> Matmul:
    """Return a matmul for products of `matrix` and its Gram matrices, reusing memory if they are large."""
    kernel: Matmul = partial(_kernels.load("dense").product, use_openmp=use_openmp)
    if max(matrix.shape) ** 2 * matrix.itemsize < MIN_POOLED_BYTES:
        return kernel

    def multiply_into_temporary(a: Array, b: Array, /, **options: float | Array) -> Array:
        if "out" not in options:
            options["out"] = allocate_temporary((len(a), b.shape[1]), a.dtype)
        return kernel(a, b, **options)

    return multiply_into_temporary


def orthonormalize_rows(matrix: Array, matmul: Matmul) -> Array:
    """Return `qr(matrix.T).Q.T` for a C-contiguous (n, n) matrix of any rank, and overwrite `matrix`.

    This is the blocked Householder algorithm. A panel's reflections are `I - normals.T @ coefficients`.
    """
    compute_reflections = _kernels.load("dense").compute_reflections
    panels = []
    for start in range(0, len(matrix), PANEL_ROWS):
        normals, coefficients = compute_reflections(matrix[start : start + PANEL_ROWS, start:])
        trailing = matrix[start + PANEL_ROWS :, start:]
        matmul(matmul(trailing, normals.T), coefficients, scale=-1, addend=trailing, out=trailing)
        panels.append((start, normals, coefficients))
    basis = np.eye(len(matrix), dtype=matrix.dtype)
    for start, normals, coefficients in reversed(panels):
        trailing = basis[start:, start:]
        matmul(matmul(trailing, coefficients.T), normals, scale=-1, addend=trailing, out=trailing)
    return basis
