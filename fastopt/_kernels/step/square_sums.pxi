# Row and column sums of a matrix's squares, for Adafactor, in one pass over memory.
#
# The rows are split into bands that depend on the shape alone. Each band has its own column sums, so the
# result is the same for any thread count.

cimport numpy as cnp
from numpy cimport ndarray

from ..common.machine cimport prefetch_bytes
from ..common.plan cimport LOOKAHEAD, MAX_CHUNKS
from ..common.real cimport real
from ..pool.autotuner cimport AutotunersBySize, run_autotuned

import numpy as np

cnp.import_array()


cdef enum:
    MAX_BANDS = 32  # per matrix
    MIN_BAND_ROWS = 32
    MIN_BAND_ELEMENTS = 16384
    ROW_LANES = 32  # gcc unrolls a loop of 16 iterations before it can vectorize it.


cdef struct SquareSumJob:
    const void* matrices
    bint is_f64
    double factor
    Py_ssize_t height
    Py_ssize_t width
    Py_ssize_t bands_per_matrix
    Py_ssize_t band_count
    Py_ssize_t bands_per_chunk
    double* row_sums  # (matrix_count, height)
    double* column_sums  # (band_count, width)


cdef inline double add_row_squares(Py_ssize_t width, const real* restrict row, real factor,
                                   double* restrict column_sums) noexcept nogil:
    """Add the squares of `factor * row` to `column_sums`, and return their sum."""
    cdef double[ROW_LANES] lanes
    cdef double value, total = 0
    cdef Py_ssize_t tail_start = width - width % ROW_LANES, block, lane, column
    if tail_start:
        for lane in range(ROW_LANES):
            lanes[lane] = 0
        for block in range(width // ROW_LANES):
            prefetch_bytes(<size_t> (row + block * ROW_LANES) + 2 * LOOKAHEAD, ROW_LANES * sizeof(real))
            for lane in range(ROW_LANES):
                value = row[block * ROW_LANES + lane] * factor
                lanes[lane] += value * value
                column_sums[block * ROW_LANES + lane] += value * value
        for lane in range(ROW_LANES):
            total += lanes[lane]
    for column in range(tail_start, width):
        value = row[column] * factor
        total += value * value
        column_sums[column] += value * value
    return total


cdef void sum_bands(void* context, Py_ssize_t chunk) noexcept nogil:
    cdef const SquareSumJob* job = <SquareSumJob*> context
    cdef Py_ssize_t width = job.width, band, matrix, band_in_matrix, row, start_row, stop_row
    for band in range(chunk * job.bands_per_chunk, min((chunk + 1) * job.bands_per_chunk, job.band_count)):
        matrix, band_in_matrix = band // job.bands_per_matrix, band % job.bands_per_matrix
        start_row = matrix * job.height + job.height * band_in_matrix // job.bands_per_matrix
        stop_row = matrix * job.height + job.height * (band_in_matrix + 1) // job.bands_per_matrix
        column_sums = job.column_sums + band * width
        for row in range(start_row, stop_row):
            if job.is_f64:
                job.row_sums[row] = add_row_squares[double](
                    width, <double*> job.matrices + row * width, job.factor, column_sums
                )
            else:
                job.row_sums[row] = add_row_squares[float](
                    width, <float*> job.matrices + row * width, job.factor, column_sums
                )


cdef AutotunersBySize square_sum_autotuners


def sum_squares(ndarray matrices not None, double factor, bint use_openmp):
    """Return the float64 row sums (count, height) and column sums (count, width) of `(factor * matrices)**2`.

    `matrices` has shape (count, height, width) and is nonempty, aligned, C-contiguous, and float32 or
    float64.
    """
    cdef Py_ssize_t count = matrices.shape[0], height = matrices.shape[1], width = matrices.shape[2]
    cdef Py_ssize_t max_bands = MAX_BANDS, size = height * width
    cdef Py_ssize_t bands_per_matrix = max(
        min(height // MIN_BAND_ROWS, size // MIN_BAND_ELEMENTS, max_bands), 1
    )
    cdef Py_ssize_t band_count = count * bands_per_matrix
    cdef ndarray row_sums = np.empty((count, height))
    cdef ndarray column_sums = np.zeros((count, bands_per_matrix, width))
    cdef SquareSumJob job = SquareSumJob(
        matrices=matrices.data,
        is_f64=cnp.PyArray_ITEMSIZE(matrices) == 8,
        factor=factor,
        height=height,
        width=width,
        bands_per_matrix=bands_per_matrix,
        band_count=band_count,
        bands_per_chunk=max(MIN_BAND_ELEMENTS * bands_per_matrix // size, band_count // MAX_CHUNKS + 1),
        row_sums=<double*> row_sums.data,
        column_sums=<double*> column_sums.data,
    )
    chunk_count = (band_count - 1) // job.bands_per_chunk + 1
    run_autotuned(sum_bands, &job, chunk_count, count * size, square_sum_autotuners, False, use_openmp)
    return row_sums, column_sums.sum(axis=1)
