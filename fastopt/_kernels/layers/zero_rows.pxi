# Finds the rows of a gradient that are not zero. The scan of a row stops at its first nonzero block, so
# a dense matrix costs one cache miss or two for each row.

from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t

ctypedef fused element_bits:
    uint16_t
    uint32_t
    uint64_t


cdef inline bint has_nonzero(const element_bits* row, Py_ssize_t length) noexcept nogil:
    cdef element_bits all_bits = 0
    cdef Py_ssize_t start = 0, end = min(length, 8)
    while start < length:
        for index in range(start, end):
            all_bits |= row[index]
        if <element_bits> (all_bits << 1):  # The shift discards the sign of -0.
            return True
        start, end = end, min(length, end + 256)
    return False


def find_nonzero_rows(ndarray matrix not None):
    """Return the int64 indices of the nonzero rows of a contiguous matrix of 2-, 4- or 8-byte floats."""
    cdef Py_ssize_t itemsize = cnp.PyArray_ITEMSIZE(matrix), count = 0, row
    if not (matrix.ndim == 2 and cnp.PyArray_ISCARRAY_RO(matrix) and itemsize in (2, 4, 8)):
        raise ValueError("expected an aligned contiguous matrix of floats")
    cdef ndarray indices = cnp.PyArray_EMPTY(1, matrix.shape, cnp.NPY_INT64, False)
    cdef Py_ssize_t length = matrix.shape[1]
    for row in range(matrix.shape[0]):
        (<int64_t*> indices.data)[count] = row
        if itemsize == 2:
            count += has_nonzero(<const uint16_t*> matrix.data + row * length, length)
        elif itemsize == 4:
            count += has_nonzero(<const uint32_t*> matrix.data + row * length, length)
        else:
            count += has_nonzero(<const uint64_t*> matrix.data + row * length, length)
    return indices[:count]
