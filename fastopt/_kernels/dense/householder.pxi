# The panel factorisation of SOAP's blocked Householder QR.
#
# The caller applies each panel's reflections with matrix multiplications. Only this sequential part needs
# loops of its own. LAPACK would wake the BLAS threads, which then spin against those of the step.

import numpy as np

cimport numpy as cnp
from libc.math cimport copysign, fabs, sqrt
from numpy cimport ndarray

from ..common.real cimport real


cdef enum:
    DOT_LANES = 32  # partial sums, so that every SIMD level adds in the same order


cdef inline void apply_reflection(Py_ssize_t n, real* restrict row,
                                  const real* restrict normal) noexcept nogil:
    """Subtract `dot(row, normal) * normal` from `row`. The squared norm of `normal` is 2."""
    cdef real[DOT_LANES] lanes
    cdef real dot = 0
    cdef Py_ssize_t block, lane, index, lane_count = DOT_LANES
    for lane in range(DOT_LANES):
        lanes[lane] = 0
    for block in range(n // DOT_LANES):
        for lane in range(DOT_LANES):
            lanes[lane] += row[block * DOT_LANES + lane] * normal[block * DOT_LANES + lane]
    for index in range(n - n % DOT_LANES, n):
        dot += row[index] * normal[index]
    while lane_count := lane_count // 2:
        for lane in range(lane_count):
            lanes[lane] += lanes[lane + lane_count]
    dot += lanes[0]
    for index in range(n):
        row[index] -= dot * normal[index]


cdef void factor_panel(Py_ssize_t row_count, Py_ssize_t n, real* rows, real* normals) noexcept nogil:
    """Fill the zeroed `normals` with v, and overwrite `rows` with y. Both have shape (row_count, n)."""
    cdef Py_ssize_t pivot, other, index
    cdef double squared_norm, norm, factor
    for pivot in range(row_count):
        row, normal, squared_norm = rows + pivot * n, normals + pivot * n, 0
        for index in range(pivot, n):
            squared_norm += <double> row[index] * <double> row[index]
        if squared_norm > 1e-280:  # A zero row needs no reflection.
            norm = sqrt(squared_norm)
            factor = 1 / sqrt(norm * (norm + fabs(row[pivot])))
            for index in range(pivot, n):
                normal[index] = <real> (factor * row[index])
            normal[pivot] = <real> (factor * (row[pivot] + copysign(norm, row[pivot])))
        for other in range(row_count):  # Rows before the pivot already belong to y.
            if other != pivot:
                apply_reflection(n, rows + other * n, normal)
        for index in range(n):
            row[index] = normal[index]


def compute_reflections(ndarray panel not None):
    """Return `(v, y)` such that `Q = I - v.T @ y` is orthogonal and `panel @ Q` is lower triangular.

    `panel` is float32 or float64 and has no more rows than columns. `v` and `y` have its shape and dtype.
    Each row of `v` is the normal of one Householder reflection.
    """
    cdef ndarray y = panel.copy(), v = np.zeros_like(y)
    if cnp.PyArray_TYPE(y) == cnp.NPY_DOUBLE:
        factor_panel(y.shape[0], y.shape[1], <double*> y.data, <double*> v.data)
    else:
        factor_panel(y.shape[0], y.shape[1], <float*> y.data, <float*> v.data)
    return v, y
