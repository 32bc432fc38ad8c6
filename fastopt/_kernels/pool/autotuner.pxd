# Chooses between serial and parallel execution of a recurring job, by timing both.
#
# Worker threads help when the other cores are idle, and hurt when BLAS threads spin on those cores. Only a
# measurement can tell these apart. Results do not depend on the choice. A job's `cost` is its size in units
# of one element of an optimizer step.

from cpython.time cimport perf_counter_ns
from libc.math cimport frexp
from libc.stdint cimport int64_t

from .fastopt_pool cimport Work, get_max_threads, run_on_openmp, run_parallel


cdef enum:
    MIN_COST_PER_THREAD = 1 << 15  # Waking a thread for less never pays.
    MIN_ALWAYS_PARALLEL_COST = 1 << 22  # From here on the wake-up time is negligible.
    KEEP_GIL_BELOW = 8192  # Reacquiring the GIL can take longer than a job of this cost.
    PROBE_RUNS = 4
    MIN_PROBE_INTERVAL = 8
    MAX_PROBE_INTERVAL = 512
    MAX_AVERAGED_RUNS = 32


cdef struct ThreadCountAutotuner:
    # Use the current mode for `probe_interval` runs, then time the alternative for PROBE_RUNS.
    # A zeroed struct is a valid initial state.
    bint is_serial
    int probe_interval
    int run_count  # since the last probe
    double current_ns_per_unit  # moving averages of the time for each unit of cost
    double probe_ns_per_unit
    int64_t start_ns  # 0 if this run is not timed


ctypedef ThreadCountAutotuner[64] AutotunersBySize  # indexed by the binary exponent of the cost


cdef inline int begin_run(ThreadCountAutotuner* autotuner, Py_ssize_t cost) noexcept nogil:
    """Start the timer, and return the thread count for this run."""
    cdef int thread_count = min(get_max_threads(), cost // MIN_COST_PER_THREAD)
    autotuner.start_ns = 0
    if thread_count < 2 or cost >= MIN_ALWAYS_PARALLEL_COST:
        return max(thread_count, 1)
    autotuner.probe_interval = max(autotuner.probe_interval, MIN_PROBE_INTERVAL)
    autotuner.start_ns = perf_counter_ns()
    cdef bint is_probing = autotuner.run_count >= autotuner.probe_interval
    return 1 if autotuner.is_serial != is_probing else thread_count


cdef inline void end_run(ThreadCountAutotuner* autotuner, Py_ssize_t cost) noexcept nogil:
    """Record the time of this run. After a probe, switch modes or lengthen the interval."""
    if not autotuner.start_ns:
        return
    cdef double ns_per_unit = (perf_counter_ns() - autotuner.start_ns) / <double> cost
    cdef int probe_index = autotuner.run_count - autotuner.probe_interval
    # The first run in either mode is ignored, since it moves the data between the cores' caches.
    if probe_index > 0:
        autotuner.probe_ns_per_unit += (ns_per_unit - autotuner.probe_ns_per_unit) / probe_index
    elif probe_index < 0 and autotuner.run_count:
        averaged_runs = min(autotuner.run_count, <int> MAX_AVERAGED_RUNS)
        autotuner.current_ns_per_unit += (ns_per_unit - autotuner.current_ns_per_unit) / averaged_runs
    autotuner.run_count += 1
    if probe_index + 1 == PROBE_RUNS:
        autotuner.run_count = 0
        if autotuner.probe_ns_per_unit < autotuner.current_ns_per_unit:
            autotuner.is_serial, autotuner.probe_interval = not autotuner.is_serial, MIN_PROBE_INTERVAL
        else:
            autotuner.probe_interval = min(4 * autotuner.probe_interval, MAX_PROBE_INTERVAL)


cdef inline void run_autotuned(Work work, void* context, Py_ssize_t chunk_count, Py_ssize_t cost,
                               ThreadCountAutotuner* autotuners, bint try_two_threads,
                               bint use_openmp) noexcept:
    """Run the chunks in the mode that has been faster for jobs of about this cost. Requires the GIL.

    With `try_two_threads`, two threads are tried even if `cost` is below 2 * MIN_COST_PER_THREAD.
    """
    cdef int exponent
    if cost < KEEP_GIL_BELOW:
        run_parallel(work, context, chunk_count, 1)
        return
    frexp(cost, &exponent)
    cdef ThreadCountAutotuner* autotuner = &autotuners[exponent]
    cdef int thread_count = begin_run(autotuner, max(cost, 2 * MIN_COST_PER_THREAD * try_two_threads))
    with nogil:
        if use_openmp:
            run_on_openmp(work, context, chunk_count, thread_count)
        else:
            run_parallel(work, context, chunk_count, thread_count)
    end_run(autotuner, cost)
