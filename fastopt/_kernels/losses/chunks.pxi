# Splits a loss evaluation into chunks for the thread pool, and each chunk into tiles.
#
# The split depends on the shape alone, and the chunks' losses are added in order, so the thread count changes
# no bit of the result. Calls elementwise.pxi, softmax.pxi and reductions.pxi.

from ..common.real cimport real
from ..pool.autotuner cimport AutotunersBySize, run_autotuned
from .loss_job cimport LOSS_KIND_COUNT, SQUARED_ERROR, LossJob, is_softmax


cdef enum:
    MAX_CHUNKS = 256
    MIN_CHUNK_SIZE = 8192  # elements
    MIN_PARALLEL_SQUARED_ERROR_BYTES = 224 * 1024  # A smaller input takes about as long as waking a thread.


cdef struct ChunkedJob:
    # Lengths are in rows for a softmax, and otherwise in elements.
    const LossJob* job
    Py_ssize_t length
    Py_ssize_t chunk_length
    double[MAX_CHUNKS] losses


cdef AutotunersBySize[LOSS_KIND_COUNT] loss_autotuners


cdef inline Py_ssize_t get_tile_length(const LossJob* job) noexcept nogil:
    if is_softmax(job.kind):
        return max(1, min(SOFTMAX_TILE_SIZE // job.row_size, <Py_ssize_t> MAX_TILE_ROWS))
    return TILE_SIZE


cdef inline double evaluate_tile(const LossJob* job, real* grad, Py_ssize_t start,
                                 Py_ssize_t count) noexcept nogil:
    if is_softmax(job.kind):
        return evaluate_softmax_tile(job, grad, start, count)
    return evaluate_elementwise_tile(job, grad, start, count)


cdef double evaluate_range(const LossJob* job, Py_ssize_t start, Py_ssize_t count) noexcept nogil:
    """Implement EvaluateRange of loss_job.pxd."""
    cdef Py_ssize_t end = start + count, tile_length = get_tile_length(job)
    cdef double loss = 0
    while start < end:
        count = min(tile_length, end - start)
        if job.is_f64:
            loss += evaluate_tile(job, <double*> job.grad, start, count)
        else:
            loss += evaluate_tile(job, <float*> job.grad, start, count)
        start += count
    return loss


cdef void evaluate_chunk(void* context, Py_ssize_t index) noexcept nogil:
    cdef ChunkedJob* chunks = <ChunkedJob*> context
    cdef Py_ssize_t start = index * chunks.chunk_length
    chunks.losses[index] = evaluate_range(chunks.job, start, min(chunks.chunk_length, chunks.length - start))


cdef double run_loss_job(const LossJob* job) noexcept:
    """Write the whole gradient and return the loss. The job must have at least one element."""
    cdef Py_ssize_t size = job.row_count * job.row_size, tile_length = get_tile_length(job)
    cdef ChunkedJob chunks
    chunks.job, chunks.length = job, job.row_count if is_softmax(job.kind) else size
    cdef Py_ssize_t tile_count = chunks.length // tile_length
    cdef Py_ssize_t min_tiles_per_chunk = MIN_CHUNK_SIZE // (tile_length * (size // chunks.length))
    chunks.chunk_length = max(min_tiles_per_chunk, tile_count // MAX_CHUNKS + 1) * tile_length
    cdef Py_ssize_t chunk_count = (chunks.length - 1) // chunks.chunk_length + 1
    cdef bint try_two_threads = chunk_count > 2
    if job.kind == SQUARED_ERROR:
        try_two_threads = size * (8 if job.is_f64 else 4) >= MIN_PARALLEL_SQUARED_ERROR_BYTES
    run_autotuned(
        evaluate_chunk, &chunks, chunk_count, size, loss_autotuners[<int> job.kind], try_two_threads, False
    )
    return compute_sum(chunk_count, &chunks.losses[0])


EVALUATE_RANGE = <size_t> evaluate_range
