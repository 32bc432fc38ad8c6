# Binds a RowGrad as a list of distinct rows.
#
# Repeated indices are found with an open-addressing hash table, so the time is proportional to the number
# of indices and not to the size of the table. Only repeated rows are copied, in order to sum them.

cimport numpy as cnp
from libc.stdint cimport uint64_t
from libc.string cimport memcpy
from numpy cimport ndarray

from ..common.plan cimport FLOAT32, FLOAT64, GRAD, Operand, Row, Task
from ..common.real cimport real

import numpy as np


cdef void add_row(real* total, const real* row, Py_ssize_t row_length) noexcept:
    for i in range(row_length):
        total[i] += row[i]


cdef inline bint is_c_array(ndarray array, int dtype) noexcept:
    return cnp.PyArray_ISCARRAY_RO(array) and cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), dtype)


cdef int bind_rows(Parameter parameter, ndarray indices, ndarray values, bint lazy,
                   list keep_alive) except -1:
    """Point the task at the gradient of each distinct row. Unless `lazy`, the other rows get zeros.

    `indices` holds n values of dtype intp, and `values` holds n rows of the compute dtype, in C order.
    """
    cdef Task* task = &parameter.task
    cdef Py_ssize_t index_count = cnp.PyArray_SIZE(indices), row_count = parameter.array.shape[0]
    cdef Py_ssize_t row_length = task.walk_size, item_bytes = cnp.PyArray_ITEMSIZE(values)
    cdef Py_ssize_t row_bytes = row_length * item_bytes, distinct_count = 0, position, index, bucket
    if not (is_c_array(indices, cnp.NPY_INTP) and is_c_array(values, parameter.compute_type)
            and cnp.PyArray_SIZE(values) == index_count * row_length):
        raise ValueError(f"grads{parameter.path} was resized or reshaped during the step")
    cdef int hash_bits = 1
    while (<Py_ssize_t> 1 << hash_bits) < 4 * index_count:
        hash_bits += 1

    cdef ndarray row_memory = allocate_zeros(index_count + 1, sizeof(Row))
    cdef ndarray bucket_memory = allocate_zeros(<Py_ssize_t> 1 << hash_bits, sizeof(Row*))
    cdef ndarray sums = None, zero_row
    cdef Row* rows = <Row*> row_memory.data
    cdef Row** buckets = <Row**> bucket_memory.data
    cdef char* next_sum = NULL
    cdef char* gradient
    for position in range(index_count):
        index, gradient = (<Py_ssize_t*> indices.data)[position], values.data + position * row_bytes
        if not 0 <= index < row_count:
            raise IndexError(
                f"grads{parameter.path} names row {index}, outside the parameter's range(0, {row_count})"
            )
        bucket = (<uint64_t> index * 0x9E3779B97F4A7C15ull) >> (64 - hash_bits)  # Fibonacci hashing.
        while buckets[bucket] and buckets[bucket].index != index:
            bucket = (bucket + 1) & ((<Py_ssize_t> 1 << hash_bits) - 1)
        row = buckets[bucket]
        if row == NULL:
            rows[distinct_count] = Row(index, gradient)
            buckets[bucket] = &rows[distinct_count]
            distinct_count += 1
            continue
        if sums is None:
            sums = np.empty(min(index_count - position, index_count // 2) * row_bytes, np.uint8)
            next_sum = sums.data
        if not <size_t> sums.data <= <size_t> row.gradient < <size_t> next_sum:  # The first repetition.
            row.gradient = <char*> memcpy(next_sum, row.gradient, row_bytes)
            next_sum += row_bytes
        if item_bytes == sizeof(float):
            add_row(<float*> row.gradient, <float*> gradient, row_length)
        else:
            add_row(<double*> row.gradient, <double*> gradient, row_length)

    keep_alive += (values, row_memory, sums)
    task.rows, task.size, task.zeros = rows, distinct_count * row_length, NULL
    if not lazy:
        row_memory = allocate_zeros(row_count + 1, sizeof(Row))
        zero_row = allocate_zeros(row_length + 1, item_bytes)
        keep_alive += (row_memory, zero_row)
        task.rows, task.size, task.zeros = <Row*> row_memory.data, row_count * row_length, zero_row.data
        for index in range(row_count):
            task.rows[index] = Row(index, task.zeros)
        for position in range(distinct_count):
            task.rows[rows[position].index] = rows[position]
    cdef Operand* operand = &task.operands[GRAD]
    operand.data, operand.row_stride = NULL, 0
    operand.format, operand.width = FLOAT64 if task.is_f64 else FLOAT32, item_bytes
    operand.packed = operand.direct = True
    return 0
