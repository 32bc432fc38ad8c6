# Gathers a tile of a strided array into contiguous memory, and scatters it back.
#
# The sweep then needs only one, contiguous, version of each loop. The copies move raw bytes, so they serve
# every dtype and alignment.

from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from ..common.plan cimport MAX_AXES, POSITION, Operand, Task

# Multiples of 2**32 / golden ratio have low discrepancy, so neighbours round in different directions.
cdef const uint32_t GOLDEN_RATIO_32 = 0x9E3779B9u


cdef struct RunIterator:
    # Splits a task's elements into runs of constant stride. `offset` and `length` describe one run.
    Py_ssize_t offset
    Py_ssize_t stride
    Py_ssize_t length
    Py_ssize_t visited_count
    Py_ssize_t total_count
    Py_ssize_t[MAX_AXES] index


cdef inline void start_runs(RunIterator* run, const Task* task, const Operand* operand, Py_ssize_t row,
                            Py_ssize_t start, Py_ssize_t n) noexcept nogil:
    cdef int axis, last_axis = task.axes - 1
    run.offset, run.stride = row * operand.row_stride, operand.strides[last_axis]
    run.visited_count, run.total_count, run.length = 0, n, n
    if operand.packed:
        run.offset += start * run.stride
        return
    for axis in range(last_axis, -1, -1):
        run.index[axis] = start % task.shape[axis]
        start //= task.shape[axis]
        run.offset += run.index[axis] * operand.strides[axis]
    run.length = min(n, task.shape[last_axis] - run.index[last_axis])


cdef inline bint advance_run(RunIterator* run, const Task* task, const Operand* operand) noexcept nogil:
    cdef int last_axis = task.axes - 1, axis = last_axis
    run.visited_count += run.length
    if run.visited_count == run.total_count:
        return False
    while axis == last_axis or run.index[axis] + 1 == task.shape[axis]:
        run.offset -= run.index[axis] * operand.strides[axis]
        run.index[axis] = 0
        axis -= 1
    run.index[axis] += 1
    run.offset += operand.strides[axis]
    run.length = min(run.total_count - run.visited_count, task.shape[last_axis])
    return True


cdef inline void copy_items(Py_ssize_t n, char* restrict target, Py_ssize_t target_stride,
                            const char* restrict source, Py_ssize_t source_stride,
                            Py_ssize_t itemsize) noexcept nogil:
    if target_stride == itemsize and source_stride == itemsize:
        memcpy(target, source, n * itemsize)
    elif target_stride == itemsize and source_stride == 0:  # Only constant strides vectorise.
        for i in range(n):
            memcpy(target + i * itemsize, source, itemsize)
    else:
        for quad in range(n // 4):  # Unrolling amortises the loop overhead.
            for quad_index in range(4):
                i = 4 * quad + quad_index
                memcpy(target + i * target_stride, source + i * source_stride, itemsize)
        for i in range(n - n % 4, n):
            memcpy(target + i * target_stride, source + i * source_stride, itemsize)


cdef void copy_run(Py_ssize_t n, char* target, Py_ssize_t target_stride, const char* source,
                   Py_ssize_t source_stride, Py_ssize_t itemsize) noexcept nogil:
    if itemsize == 4:
        copy_items(n, target, target_stride, source, source_stride, 4)
    elif itemsize == 8:
        copy_items(n, target, target_stride, source, source_stride, 8)
    elif itemsize == 2:
        copy_items(n, target, target_stride, source, source_stride, 2)
    else:
        copy_items(n, target, target_stride, source, source_stride, 1)


cdef void copy_tile(char* tile, const Task* task, const Operand* operand, Py_ssize_t row, Py_ssize_t start,
                    Py_ssize_t n, bint scatter) noexcept nogil:
    cdef Py_ssize_t itemsize = operand.width
    cdef RunIterator run
    start_runs(&run, task, operand, row, start, n)
    while True:
        if scatter:
            copy_run(run.length, operand.data + run.offset, run.stride, tile + run.visited_count * itemsize,
                     itemsize, itemsize)
        else:
            copy_run(run.length, tile + run.visited_count * itemsize, itemsize, operand.data + run.offset,
                     run.stride, itemsize)
        if not advance_run(&run, task, operand):
            break


cdef void fill_noise(uint32_t* noise, const Task* task, Py_ssize_t row, Py_ssize_t start,
                     Py_ssize_t n) noexcept nogil:
    """Fill `noise` from each element's C-order index, so that layout and tiling do not affect it."""
    cdef RunIterator run
    cdef uint32_t value, step
    start_runs(&run, task, &task.operands[POSITION], row, start, n)
    while True:
        value, step = <uint32_t> run.offset * GOLDEN_RATIO_32, <uint32_t> run.stride * GOLDEN_RATIO_32
        for i in range(run.visited_count, run.visited_count + run.length):
            noise[i] = value
            value += step
        if not advance_run(&run, task, &task.operands[POSITION]):
            break
