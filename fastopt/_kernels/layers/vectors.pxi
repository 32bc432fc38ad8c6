# Loads, stores and reductions of float32 vectors, and the launch of a job.
#
# bfloat16 is converted one block at a time into a buffer in L1 cache, so that each kernel is written once.

cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport uint16_t, uint32_t
from libc.string cimport memcpy
from numpy cimport ndarray

from ..common.loops cimport get_thread_scratch  # This module also forces inlining.
from ..common.machine cimport float_bits, float_from_bits
from ..pool.fastopt_pool cimport Work, get_max_threads, run_on_openmp

cnp.import_array()


cdef enum:
    BLOCK_SIZE = 1024  # elements that are converted at a time
    CHUNK_SIZE = 16 * BLOCK_SIZE  # elements in one task of a thread
    LANE_COUNT = 32  # partial results of a reduction, which the compiler may not reorder by itself


cdef struct Buffer:
    char* data
    bint is_bfloat16


cdef Buffer get_buffer(ndarray array, Py_ssize_t size) except *:
    """Check that `array` is C-contiguous with `size` elements. A 2-byte dtype is read as bfloat16."""
    if not (cnp.PyArray_ISCARRAY_RO(array) and cnp.PyArray_SIZE(array) == size):
        raise ValueError(f"expected an aligned contiguous array of {size} elements")
    return Buffer(array.data, is_bfloat16(array))


cdef bint is_bfloat16(ndarray array) except -1:
    if cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT:
        return False
    if cnp.PyArray_ITEMSIZE(array) != 2 or cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT16:
        raise TypeError(f"expected float32 or bfloat16, not {array.dtype}")
    return True


cdef void run_job(Work work, void* job, Py_ssize_t task_count) noexcept:
    with nogil:
        run_on_openmp(work, job, task_count, max(min(get_max_threads(), task_count), 1))


cdef inline void copy_floats(Buffer source, Py_ssize_t offset, Py_ssize_t count,
                             float* restrict target) noexcept nogil:
    cdef const uint16_t* bits = <const uint16_t*> source.data + offset
    if source.is_bfloat16:
        for index in range(count):
            target[index] = float_from_bits(<uint32_t> bits[index] << 16)
    else:
        memcpy(target, <const float*> source.data + offset, count * sizeof(float))


cdef inline const float* load_floats(Buffer source, Py_ssize_t offset, Py_ssize_t count,
                                     float* scratch) noexcept nogil:
    """Return the values in place if they are float32, and otherwise converted into `scratch`."""
    if not source.is_bfloat16:
        return <const float*> source.data + offset
    copy_floats(source, offset, count, scratch)
    return scratch


cdef inline void store_floats(Buffer target, Py_ssize_t offset, Py_ssize_t count,
                              const float* restrict values) noexcept nogil:
    """bfloat16 is rounded to nearest, with ties to even."""
    cdef uint16_t* halves = <uint16_t*> target.data + offset
    cdef uint32_t bits
    if not target.is_bfloat16:
        memcpy(<float*> target.data + offset, values, count * sizeof(float))
        return
    for index in range(count):
        bits = float_bits(values[index])
        bits = bits + 0x7FFFu + ((bits >> 16) & 1u) if values[index] == values[index] else 0x7FC00000u
        halves[index] = bits >> 16


cdef inline float find_max(const float* restrict values, Py_ssize_t count) noexcept nogil:
    """Return the maximum, ignoring NaN. `count` must be a multiple of LANE_COUNT."""
    cdef float[LANE_COUNT] lanes
    cdef float largest = -INFINITY
    cdef Py_ssize_t group, lane
    for lane in range(LANE_COUNT):
        lanes[lane] = largest
    for group in range(count // LANE_COUNT):
        for lane in range(LANE_COUNT):
            lanes[lane] = at_least(lanes[lane], values[group * LANE_COUNT + lane])
    for lane in range(16):
        lanes[lane] = at_least(lanes[lane], lanes[lane + 16])
    for lane in range(8):
        lanes[lane] = at_least(lanes[lane], lanes[lane + 8])
    for lane in range(8):
        largest = at_least(largest, lanes[lane])
    return largest


cdef inline float compute_sum(const float* restrict values, Py_ssize_t count) noexcept nogil:
    """`count` must be a positive multiple of LANE_COUNT."""
    cdef float[LANE_COUNT] lanes
    cdef Py_ssize_t group, lane
    for lane in range(LANE_COUNT):
        lanes[lane] = -0.0  # gcc would turn a fill with +0 into memset, and keep the lanes in memory.
    for group in range(count // LANE_COUNT):
        for lane in range(LANE_COUNT):
            lanes[lane] += values[group * LANE_COUNT + lane]
    for lane in range(16):
        lanes[lane] += lanes[lane + 16]
    for lane in range(8):
        lanes[lane] += lanes[lane + 8]
    for lane in range(4):
        lanes[lane] += lanes[lane + 4]
    return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3])


cdef inline Py_ssize_t pad_to_lanes(Py_ssize_t count) noexcept nogil:
    return (count + LANE_COUNT - 1) // LANE_COUNT * LANE_COUNT
