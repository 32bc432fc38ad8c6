# The entry points of a step's two passes: measuring the gradient norm, and updating the parameters.
#
# The engine concatenates all parameters into one range of elements and splits it into chunks, so threads
# divide work both within and across arrays. The split and the order of summation do not depend on the thread
# count. Each SIMD level compiles this file and its includes once.

from ..common.plan cimport GRAD, LANES, MAX_SUMS, SIGN, Plan, Span, SumOfSquares, Task

include "stages.pxi"
include "sweep.pxi"
include "registry.pxi"
include "sgd.pxi"
include "rms.pxi"
include "adam.pxi"
include "averaging.pxi"
include "trust_ratios.pxi"
include "prodigy.pxi"
include "adafactor.pxi"
include "square_sums.pxi"
include "matrices.pxi"
include "codecs.pxi"
include "staging.pxi"
include "spans.pxi"
include "sources.pxi"
include "whole_arrays.pxi"


cdef inline Py_ssize_t find_first_task(const Plan* plan, Py_ssize_t offset) noexcept nogil:
    """Return the index of the last task that starts at or before element `offset`."""
    cdef Py_ssize_t low = 0, high = plan.task_count, middle
    while high - low > 1:
        middle = (low + high) // 2
        if plan.tasks[middle].start <= offset:
            low = middle
        else:
            high = middle
    return low


cdef void process_chunk(const Plan* plan, Py_ssize_t chunk, SumOfSquares* squares) noexcept nogil:
    """Add the chunk's squared gradients to `squares`, or update its elements if `squares` is NULL."""
    cdef Py_ssize_t chunk_start = chunk * plan.chunk_size, chunk_stop = chunk_start + plan.chunk_size
    cdef Py_ssize_t task_index = find_first_task(plan, chunk_start), start, stop, sum_count
    cdef double[MAX_SUMS * LANES] lanes
    cdef Task* task
    cdef Span span
    span.squares, span.measuring, span.checking = squares, squares != NULL, not plan.measured
    while task_index < plan.task_count and plan.tasks[task_index].start < chunk_stop:
        span.task = task = plan.tasks[task_index]
        start, stop = max(chunk_start - task.start, 0), min(chunk_stop - task.start, task.size)
        if start < stop and not (span.measuring and task.norm_known):
            span.gradient, span.row, span.factor = task.operands[GRAD], 0, plan.grad_scale
            if span.measuring:
                span.visit, sum_count = measure_span_f64 if task.is_f64 else measure_span_f32, 0
            else:
                span.visit, sum_count = update_span_f64 if task.is_f64 else update_span_f32, task.loop.sums
                span.factor *= task.scalars.f64[SIGN]  # The sign commutes with both kinds of clipping.
            span.lanes = &lanes[0] if sum_count else NULL
            for lane in range(sum_count * LANES):
                lanes[lane] = 0
            if span.measuring or task.loop.reads_gradient:
                task.source(&span, start, stop)
            else:
                from_memory(&span, start, stop)
            for lane in range(sum_count * LANES):
                plan.sums[(chunk + task_index) * MAX_SUMS + lane // LANES] += lanes[lane]
        task_index += 1


cdef void update_chunk(void* plan, Py_ssize_t chunk) noexcept nogil:
    process_chunk(<Plan*> plan, chunk, NULL)


cdef void measure_chunk(void* plan, Py_ssize_t chunk) noexcept nogil:
    cdef SumOfSquares squares = SumOfSquares(0, 0, 0)
    process_chunk(<Plan*> plan, chunk, &squares)
    (<Plan*> plan).squares[chunk] = squares


# The engine selects the SIMD level at run time, so it receives these functions as addresses.
ADDRESSES = {
    "measure_chunk": <size_t> measure_chunk,
    "update_chunk": <size_t> update_chunk,
    "from_memory": <size_t> from_memory,
    "from_rows": <size_t> from_rows,
    "from_transposed": <size_t> from_transposed,
}
