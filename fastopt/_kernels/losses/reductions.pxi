# Sums and maxima that vectorise without reassociation.
#
# A sum keeps a fixed number of partial sums, whatever the vector width, so every SIMD level adds in the same
# order.

from libc.stdint cimport INT32_MIN, INT64_MIN, int32_t, int64_t, uint32_t, uint64_t

from ..common.machine cimport double_bits, double_from_bits, float_bits, float_from_bits
from ..common.real cimport at_least, real


cdef enum:
    LANES = 16
    SUM_BLOCK_SIZE = 512


cdef inline real sum_block(Py_ssize_t n, const real* x) noexcept nogil:
    """Return the sum of at most SUM_BLOCK_SIZE elements, in their own precision."""
    cdef real[LANES] lanes
    cdef real tail = 0
    cdef Py_ssize_t block, lane, i
    for i in range(n - n % LANES, n):
        tail += x[i]
    if n < LANES:
        return tail
    for lane in range(LANES):
        lanes[lane] = x[lane]
    for block in range(1, n // LANES):
        for lane in range(LANES):
            lanes[lane] += x[block * LANES + lane]
    for lane in range(4):
        lanes[lane] = (lanes[lane] + lanes[lane + 8]) + (lanes[lane + 4] + lanes[lane + 12])
    return ((lanes[0] + lanes[2]) + (lanes[1] + lanes[3])) + tail


cdef inline double compute_sum(Py_ssize_t n, const real* x) noexcept nogil:
    """Return the sum of any number of elements. The blocks' sums are added in float64."""
    cdef double total = 0
    cdef Py_ssize_t start = 0
    while start < n:
        total += sum_block(min(<Py_ssize_t> SUM_BLOCK_SIZE, n - start), x + start)
        start += SUM_BLOCK_SIZE
    return total


cdef inline int32_t to_sort_key_32(uint32_t bits) noexcept nogil:
    """Map a float's bits to an integer with the same ordering. The map is its own inverse."""
    return bits ^ (<uint32_t> (<int32_t> bits >> 31) >> 1)


cdef inline int64_t to_sort_key_64(uint64_t bits) noexcept nogil:
    return bits ^ (<uint64_t> (<int64_t> bits >> 63) >> 1)


cdef inline real compute_max(Py_ssize_t n, const real* x) noexcept nogil:
    # Compilers vectorise a maximum of integers, but not one of floats.
    cdef int32_t max_key_32 = INT32_MIN
    cdef int64_t max_key_64 = INT64_MIN
    cdef real maximum = x[0]
    if n < LANES:
        for i in range(1, n):
            maximum = at_least(maximum, x[i])
        return maximum
    if real is float:
        for i in range(n):
            max_key_32 = max(max_key_32, to_sort_key_32(float_bits(x[i])))
        return float_from_bits(to_sort_key_32(max_key_32))
    else:
        for i in range(n):
            max_key_64 = max(max_key_64, to_sort_key_64(double_bits(x[i])))
        return double_from_bits(to_sort_key_64(max_key_64))
