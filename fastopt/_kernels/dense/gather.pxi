# Gathering a batch: copying rows of a data set into a contiguous matrix of the network's dtype.
#
# The copy also converts and checks the features, so the data set needs no pass of its own and no second copy.

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t
from numpy cimport ndarray

from ..common.machine cimport CACHE_LINE, prefetch_bytes
from ..common.real cimport real


ctypedef fused feature:
    float
    double
    uint8_t
    int32_t
    int64_t


cdef enum:
    PREFETCHED_ROWS = 8
    MAX_PREFETCHED_ROW_BYTES = 512  # The hardware prefetcher takes over in a longer row.


cdef struct DataMatrix:
    const char* data
    Py_ssize_t column_count
    Py_ssize_t row_stride  # in bytes, as is column_stride
    Py_ssize_t column_stride
    char kind  # dtype.kind
    int itemsize


cdef DataMatrix describe_data(ndarray array) except *:
    """Describe an aligned 1-D or 2-D array whose dtype is bool or one of `feature`."""
    cdef cnp.dtype dtype = array.descr
    cdef int itemsize = cnp.PyArray_ITEMSIZE(array)
    cdef bint is_supported = dtype.kind in b"ub" and itemsize == 1
    is_supported |= dtype.kind in b"fi" and itemsize in (4, 8)
    if not (is_supported and array.ndim in (1, 2) and cnp.PyArray_ISBEHAVED_RO(array)):
        raise TypeError(f"cannot gather rows of a {array.ndim}-D array of dtype {dtype}")
    if array.ndim == 1:
        return DataMatrix(array.data, 1, array.strides[0], itemsize, dtype.kind, itemsize)
    return DataMatrix(array.data, array.shape[1], array.strides[0], array.strides[1], dtype.kind, itemsize)


cdef inline void gather_rows_as(const DataMatrix* source, const feature* data, const Py_ssize_t* indices,
                                Py_ssize_t row_count, real* restrict target) noexcept nogil:
    cdef Py_ssize_t width = source.column_count, stride = source.column_stride, row, column
    cdef Py_ssize_t prefetched_bytes = min(width * stride, <Py_ssize_t> MAX_PREFETCHED_ROW_BYTES)
    cdef const char* source_row
    for row in range(row_count):
        source_row = <const char*> data + indices[row] * source.row_stride
        if stride == sizeof(feature):
            if row + PREFETCHED_ROWS < row_count:
                later_row = <size_t> data + indices[row + PREFETCHED_ROWS] * source.row_stride
                prefetch_bytes(later_row, later_row % CACHE_LINE + prefetched_bytes)
            for column in range(width):
                target[column] = <real> (<const feature*> source_row)[column]
        else:
            for column in range(width):
                target[column] = <real> (<const feature*> (source_row + column * stride))[0]
        target += width


cdef void gather_rows(const DataMatrix* source, const Py_ssize_t* indices, Py_ssize_t row_count,
                      real* target) noexcept nogil:
    """Copy the rows `indices` of `source` to `target`, of shape (row_count, source.column_count)."""
    if source.itemsize == 1:
        gather_rows_as(source, <const uint8_t*> source.data, indices, row_count, target)
    elif source.kind == b"f" and source.itemsize == 4:
        gather_rows_as(source, <const float*> source.data, indices, row_count, target)
    elif source.kind == b"f":
        gather_rows_as(source, <const double*> source.data, indices, row_count, target)
    elif source.itemsize == 4:
        gather_rows_as(source, <const int32_t*> source.data, indices, row_count, target)
    else:
        gather_rows_as(source, <const int64_t*> source.data, indices, row_count, target)


cdef inline bint are_all_finite(Py_ssize_t size, const real* values) noexcept nogil:
    cdef int nonfinite = 0
    for index in range(size):
        nonfinite |= values[index] - values[index] != <real> 0
    return not nonfinite
