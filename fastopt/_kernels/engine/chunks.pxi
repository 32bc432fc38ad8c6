# Splits a step into chunks for the threads, and reduces their partial results.
#
# All tasks are laid end to end and that range is cut evenly, so threads share work across arrays as well as
# within them. The cut does not depend on the thread count, and so neither do the sums.

from libc cimport math

from ..common.plan cimport MAX_CHUNKS, Plan, SumOfSquares, Task, add_exactly, round_up


cdef enum:
    MIN_CHUNK_SIZE = 8192
    TASK_ALIGNMENT = 64  # Chunks start on whole vectors, and a tiny array is charged for its overhead.


cdef inline void append_task(Plan* plan, Task* task) noexcept nogil:
    task.start = plan.work
    plan.work += round_up(task.size, TASK_ALIGNMENT)
    plan.tasks[plan.task_count] = task
    plan.task_count += 1


cdef inline Py_ssize_t split_into_chunks(Plan* plan) noexcept nogil:
    """Set `plan.chunk_size` and return the number of chunks."""
    plan.chunk_size = round_up(plan.work // MAX_CHUNKS + 1, MIN_CHUNK_SIZE)
    return round_up(plan.work, plan.chunk_size) // plan.chunk_size


cdef double compute_grad_norm(const Plan* plan, Py_ssize_t chunk_count,
                              SumOfSquares known_squares) noexcept nogil:
    """Combine the chunks' scaled sums of squares with `known_squares`, which are not scaled yet."""
    cdef double f32_sum = known_squares.f32_sum * plan.grad_scale * plan.grad_scale
    cdef double f64_sum = known_squares.f64_sum * plan.grad_scale * plan.grad_scale, f64_error = 0
    cdef int exponent
    for chunk in range(chunk_count):
        f32_sum += plan.squares[chunk].f32_sum
        f64_sum = add_exactly(f64_sum, plan.squares[chunk].f64_sum, &f64_error)
        f64_error += plan.squares[chunk].f64_error
    # Rounding each sum once to the precision of its terms hides the order in which they were added.
    f32_sum = <float> math.frexp(f32_sum, &exponent)
    if math.isfinite(f64_sum):
        f64_sum += f64_error
    return math.sqrt(math.ldexp(f32_sum, exponent) + f64_sum)


cpdef double compute_clip_factor(double clip_norm, double grad_norm) noexcept nogil:
    """Return the factor that limits `grad_norm` to `clip_norm`, as in torch's `clip_grad_norm_`."""
    return min(clip_norm / (grad_norm + 1e-6), 1.0)
