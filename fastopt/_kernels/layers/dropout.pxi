# Dropout with a counter-based generator.
#
# Whether an element is kept is a hash of the seed, its row and its column. The backward pass therefore
# recomputes the mask instead of storing it, and the attention kernel can generate any row by itself.

from libc.stdint cimport uint32_t, uint64_t

from ..common.counter_hash cimport derive_key, hash_counter


cdef struct DropoutMask:
    uint64_t seed
    uint32_t threshold  # An element is dropped if its hash is below this.
    float scale  # 1 / (1 - probability)


cdef DropoutMask create_dropout_mask(uint64_t seed, double probability) except *:
    if not 0 <= probability < 1:
        raise ValueError(f"the dropout probability must be in [0, 1), not {probability}")
    return DropoutMask(seed, <uint32_t> (probability * 4294967296.0), 1 / (1 - probability))


cdef inline void fill_dropout_factors(DropoutMask mask, uint64_t row, Py_ssize_t first_column, int count,
                                      float* restrict factors) noexcept nogil:
    """Write 0 for each dropped element and `mask.scale` for each kept one."""
    cdef uint64_t key = derive_key(mask.seed, row)
    cdef uint32_t counter = first_column
    cdef float zero = 0
    cdef int column
    for column in range(count):
        factors[column] = mask.scale if hash_counter(key, counter) >= mask.threshold else zero
        counter += 1


cdef struct DropoutJob:
    Buffer source
    Buffer target
    Py_ssize_t size
    Py_ssize_t row_length
    DropoutMask mask


cdef void run_dropout_task(void* context, Py_ssize_t task) noexcept nogil:
    cdef const DropoutJob* job = <const DropoutJob*> context
    cdef float[BLOCK_SIZE] scratch, results
    cdef Py_ssize_t offset = task * CHUNK_SIZE, end = min(offset + CHUNK_SIZE, job.size), column, count
    while offset < end:
        column = offset % job.row_length
        count = min(end - offset, job.row_length - column, <Py_ssize_t> BLOCK_SIZE)
        values = load_floats(job.source, offset, count, scratch)
        fill_dropout_factors(job.mask, offset // job.row_length, column, count, results)
        for index in range(count):
            results[index] *= values[index]
        store_floats(job.target, offset, count, results)
        offset += count


def apply_dropout(ndarray source not None, ndarray target not None, uint64_t seed, double probability,
                  Py_ssize_t row_length):
    """Write the dropout of `source` to `target`. Both are contiguous, and read as rows of `row_length`."""
    cdef Py_ssize_t size = cnp.PyArray_SIZE(source)
    if row_length < 1:
        raise ValueError(f"row_length must be positive, not {row_length}")
    cdef DropoutJob job = DropoutJob(
        get_buffer(source, size), get_buffer(target, size), size, row_length,
        create_dropout_mask(seed, probability),
    )
    run_job(run_dropout_task, &job, (size + CHUNK_SIZE - 1) // CHUNK_SIZE)
