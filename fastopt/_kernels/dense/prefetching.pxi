# Software prefetching that is interleaved with the micro-kernel's arithmetic.
#
# A burst of prefetches fills the load queue and stalls the micro-kernel. Rows that are needed soon are
# therefore queued, and each micro-kernel call prefetches a segment of one row, a little on each iteration.

from ..common.machine cimport CACHE_LINE


cdef extern from *:
    enum:
        PREFETCHES_PER_ITERATION "(FASTOPT_VECTOR == 64 ? 2 : 1)"  # cache lines


cdef enum:
    MAX_STREAMS = 6


cdef struct PrefetchStream:
    # Rows of one array.
    size_t address
    Py_ssize_t stride_bytes
    Py_ssize_t row_bytes


cdef struct PrefetchQueue:
    PrefetchStream[MAX_STREAMS] streams
    int stream_count
    Py_ssize_t row_count  # of each stream
    int stream_index  # with `row` and `offset`, the next address to prefetch
    Py_ssize_t row
    Py_ssize_t offset
    Py_ssize_t step_bytes  # for each iteration of the micro-kernel


cdef struct PrefetchSegment:
    # Iteration p of the micro-kernel prefetches address + p * step_bytes.
    size_t address
    Py_ssize_t step_bytes


cdef inline void queue_prefetch(PrefetchQueue* queue, size_t address, Py_ssize_t stride_bytes,
                                Py_ssize_t row_bytes) noexcept nogil:
    """Add a stream of `queue.row_count` rows, unless the queue is full."""
    if queue.stream_count < MAX_STREAMS:
        queue.streams[queue.stream_count] = PrefetchStream(address, stride_bytes, row_bytes)
        queue.stream_count += 1


cdef inline void start_prefetching(PrefetchQueue* queue, Py_ssize_t iteration_count) noexcept nogil:
    """Distribute the queued bytes over `iteration_count` iterations of the micro-kernel."""
    cdef Py_ssize_t total_bytes = 0
    queue.row_count = queue.row_count if queue.stream_count else 0
    for index in range(queue.stream_count):
        total_bytes += queue.row_count * queue.streams[index].row_bytes
    queue.stream_index = queue.row = queue.offset = 0
    if total_bytes:  # The factor 5/4 allows for the end of each row, which occupies a whole call.
        queue.step_bytes = min(
            total_bytes * 5 // 4 // iteration_count + 1, CACHE_LINE * PREFETCHES_PER_ITERATION
        )


cdef inline PrefetchSegment pop_segment(PrefetchQueue* queue, Py_ssize_t iteration_count) noexcept nogil:
    """Return the segment for one micro-kernel call. An empty queue yields an address that is cached."""
    if queue.row >= queue.row_count:
        return PrefetchSegment(<size_t> queue, 0)
    cdef const PrefetchStream* stream = &queue.streams[queue.stream_index]
    cdef PrefetchSegment segment = PrefetchSegment(
        stream.address + queue.row * stream.stride_bytes + queue.offset, queue.step_bytes
    )
    queue.offset += queue.step_bytes * iteration_count
    if queue.offset >= stream.row_bytes:  # Shorten the step, so that the segment ends with the row.
        segment.step_bytes += (stream.row_bytes - queue.offset) // iteration_count + 1
        queue.offset, queue.stream_index = 0, queue.stream_index + 1
        if queue.stream_index == queue.stream_count:
            queue.stream_index, queue.row = 0, queue.row + 1
    return segment
