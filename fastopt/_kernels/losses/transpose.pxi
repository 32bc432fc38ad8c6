# A cache-blocked copy of a matrix from Fortran to C order. NumPy's copy can miss the cache on every element.

cimport numpy as cnp
from numpy cimport ndarray

from ..common.real cimport real
from ..pool.autotuner cimport AutotunersBySize, run_autotuned


cdef enum:
    TRANSPOSE_BLOCK = 48  # A square float64 block of this side fits a small thread stack.


cdef struct TransposeJob:
    bint is_f64
    Py_ssize_t row_count
    Py_ssize_t column_count
    const void* source
    void* target


cdef inline void transpose_block(const real* source, real* restrict target, const TransposeJob* job,
                                 Py_ssize_t height, Py_ssize_t width) noexcept nogil:
    # The buffer keeps the accesses to both matrices contiguous, so their strides cause no cache conflicts.
    cdef real[TRANSPOSE_BLOCK][TRANSPOSE_BLOCK + 1] buffer
    for column in range(width):
        for row in range(height):
            buffer[row][column] = source[column * job.row_count + row]
    for row in range(height):
        for column in range(width):
            target[row * job.column_count + column] = buffer[row][column]


cdef void transpose_block_row(void* context, Py_ssize_t index) noexcept nogil:
    cdef const TransposeJob* job = <const TransposeJob*> context
    cdef Py_ssize_t row = index * TRANSPOSE_BLOCK, column = 0
    cdef Py_ssize_t height = min(<Py_ssize_t> TRANSPOSE_BLOCK, job.row_count - row)
    while column < job.column_count:
        source_offset, target_offset = column * job.row_count + row, row * job.column_count + column
        width = min(<Py_ssize_t> TRANSPOSE_BLOCK, job.column_count - column)
        if job.is_f64:
            transpose_block(<const double*> job.source + source_offset, <double*> job.target + target_offset,
                            job, height, width)
        else:
            transpose_block(<const float*> job.source + source_offset, <float*> job.target + target_offset,
                            job, height, width)
        column += TRANSPOSE_BLOCK


cdef AutotunersBySize transpose_autotuners


cdef ndarray copy_to_c_order(ndarray source):
    """Copy a Fortran-contiguous float32 or float64 matrix."""
    cdef ndarray target = cnp.PyArray_EMPTY(2, source.shape, cnp.PyArray_TYPE(source), False)
    cdef TransposeJob job = TransposeJob(
        is_f64=cnp.PyArray_TYPE(source) == cnp.NPY_DOUBLE, row_count=source.shape[0],
        column_count=source.shape[1], source=source.data, target=target.data,
    )
    cdef Py_ssize_t chunk_count = (job.row_count + TRANSPOSE_BLOCK - 1) // TRANSPOSE_BLOCK
    cdef Py_ssize_t size = cnp.PyArray_SIZE(source)
    run_autotuned(transpose_block_row, &job, chunk_count, size, transpose_autotuners, False, False)
    return target
