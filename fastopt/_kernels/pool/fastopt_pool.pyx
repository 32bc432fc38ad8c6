"""A pool of worker threads that sleep between jobs.

OpenMP does not suit a training loop: its workers spin against those of BLAS, its barrier waits for threads
that have no core, and libgomp hangs after `fork`. Here the caller starts on the chunks at once, workers join
as they wake, and the caller waits only for those that joined. threadpoolctl identifies this library by its
file name.
"""

from cpython.pythread cimport (
    NOWAIT_LOCK, WAIT_LOCK, PyThread_acquire_lock, PyThread_release_lock, PyThread_type_lock,
)
from cpython.time cimport perf_counter_ns
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset

from ..common.atomics cimport atomic_compare_and_swap, atomic_fetch_add, atomic_load, atomic_swap
from ..common.loops cimport get_thread_scratch
from ..common.machine cimport STEP_MODE, get_float_mode, set_float_mode


cdef extern from "pythread.h":
    # Neither needs the GIL, although Cython's own declarations require it.
    PyThread_type_lock PyThread_allocate_lock() noexcept nogil
    unsigned long PyThread_start_new_thread(void (*)(void*) noexcept nogil, void*) noexcept nogil
    const unsigned long PYTHREAD_INVALID_THREAD_ID


cdef extern from * nogil:
    """
    #ifdef __linux__
      #include <sched.h>
      static cpu_set_t fastopt_worker_cpus;
      #define fastopt_add_worker_cpu(cpu) CPU_SET(cpu, &fastopt_worker_cpus)
      static void fastopt_apply_worker_cpus(void) {
          if (CPU_COUNT(&fastopt_worker_cpus)) sched_setaffinity(0, sizeof(cpu_set_t), &fastopt_worker_cpus);
      }
    #else
      #define fastopt_add_worker_cpu(cpu) ((void) (cpu))
      #define fastopt_apply_worker_cpus()
    #endif
    """
    void add_worker_cpu "fastopt_add_worker_cpu"(size_t cpu) noexcept
    void apply_worker_cpus "fastopt_apply_worker_cpus"() noexcept


cdef enum:
    SLOT_COUNT = 256
    JOB_OPEN = 1 << 16  # a flag in `active_worker_count`: workers may still join the job
    SPIN_NS = 20_000  # covers the gap between a step's two passes, without taking a core from BLAS
    LONG_SPIN_NS = 300_000  # covers the Python code between a network's matrix multiplications
    LONG_SPIN_JOBS = 3  # one multiplication and the two passes of a step


cdef struct WorkerSlot:
    # A thread starts on the same range of chunks in every step, which keeps that data in its cache.
    long next_chunk
    long end_chunk
    long is_sleeping
    PyThread_type_lock wake_lock  # a binary semaphore: the thread sleeps in acquire, and release wakes it
    char[128] padding  # prevents false sharing between slots


cdef struct Pool:
    long is_busy
    long active_worker_count
    long job_number
    long long_spin_jobs_left
    int worker_count  # threads started so far
    int thread_count  # of the current job, including the caller
    Work work
    void* context
    WorkerSlot[SLOT_COUNT] slots  # The caller has slot 0.


ctypedef void (*ParallelRegion)(void*) noexcept nogil
ctypedef void (*GompParallel)(ParallelRegion, void* data, unsigned num_threads, unsigned flags) noexcept nogil
ctypedef int (*OmpGetThreadNum)() noexcept nogil


cdef struct OpenMPRuntime:
    GompParallel parallel
    OmpGetThreadNum get_thread_num
    bint is_disabled


cdef Pool pool
cdef OpenMPRuntime openmp
cdef long thread_limit = 1
MAX_THREADS = SLOT_COUNT


def set_thread_limit(long thread_count):
    atomic_swap(&thread_limit, thread_count)


def set_local_thread_limit(long thread_count):
    """Lower the limit for the jobs that the calling thread starts. 0 removes that limit."""
    get_local_thread_limit()[0] = thread_count


def get_thread_limit():
    return get_max_threads()


def set_worker_cpus(cpus):
    """Set the affinity of workers that start later. Call it once. Without CPUs they inherit the caller's."""
    cdef size_t cpu
    for cpu in cpus:
        add_worker_cpu(cpu)


def set_openmp_runtime(size_t parallel_address, size_t get_thread_num_address):
    """Register the addresses of `GOMP_parallel` and `omp_get_thread_num` in another library's runtime.

    Its threads spin between that library's calls, so using them is faster than competing with them.
    """
    openmp.parallel = <GompParallel> parallel_address
    openmp.get_thread_num = <OmpGetThreadNum> get_thread_num_address


def reset_workers():
    """Reset the pool in a forked child, which inherits no threads."""
    memset(&pool, 0, sizeof(pool))
    openmp.is_disabled = True  # libgomp would wait forever for the parent's threads.


cdef long* get_local_thread_limit() noexcept nogil:
    cdef char* storage = NULL
    get_thread_scratch(&storage, sizeof(long))
    return <long*> storage


cdef int get_max_threads() noexcept nogil:
    cdef long limit = atomic_load(&thread_limit), local_limit = get_local_thread_limit()[0]
    return min(limit, local_limit) if local_limit else limit


cdef void keep_workers_spinning() noexcept nogil:
    atomic_swap(&pool.long_spin_jobs_left, LONG_SPIN_JOBS + 1)


cdef void run_parallel(Work work, void* context, Py_ssize_t chunk_count, int thread_count) noexcept nogil:
    cdef Py_ssize_t chunk
    cdef uint64_t saved_mode = get_float_mode()
    set_float_mode(STEP_MODE)
    if thread_count > 1 and not atomic_swap(&pool.is_busy, True):
        run_on_workers(work, context, chunk_count, thread_count)
        atomic_swap(&pool.is_busy, False)
    else:
        for chunk in range(chunk_count):
            work(context, chunk)
    set_float_mode(saved_mode)


cdef void run_on_openmp(Work work, void* context, Py_ssize_t chunk_count, int thread_count) noexcept nogil:
    if thread_count < 2 or openmp.parallel == NULL or openmp.is_disabled or atomic_swap(&pool.is_busy, True):
        run_parallel(work, context, chunk_count, thread_count)
        return
    partition_chunks(work, context, chunk_count, thread_count)
    # The default team size is kept, since another size would start or stop threads.
    openmp.parallel(run_parallel_region, NULL, 0, 0)
    atomic_swap(&pool.is_busy, False)


cdef void run_parallel_region(void* _data) noexcept nogil:
    cdef int slot_index = openmp.get_thread_num()
    cdef uint64_t saved_mode = get_float_mode()
    if slot_index < pool.thread_count:
        set_float_mode(STEP_MODE)
        run_chunks(slot_index)
        set_float_mode(saved_mode)


cdef void partition_chunks(Work work, void* context, Py_ssize_t chunk_count, int thread_count) noexcept nogil:
    pool.work, pool.context, pool.thread_count = work, context, thread_count
    for index in range(thread_count):
        pool.slots[index].next_chunk = chunk_count * index // thread_count
        pool.slots[index].end_chunk = chunk_count * (index + 1) // thread_count


cdef void run_on_workers(Work work, void* context, Py_ssize_t chunk_count, int thread_count) noexcept nogil:
    cdef int index
    cdef long active_count
    while pool.worker_count + 1 < thread_count and start_worker():
        pass
    partition_chunks(work, context, chunk_count, min(thread_count, pool.worker_count + 1))
    if atomic_load(&pool.long_spin_jobs_left):
        atomic_fetch_add(&pool.long_spin_jobs_left, -1)
    atomic_swap(&pool.active_worker_count, JOB_OPEN)
    atomic_fetch_add(&pool.job_number, 1)
    for index in range(1, pool.thread_count):
        wake_thread(&pool.slots[index])
    run_chunks(0)
    # Every chunk is claimed. Close the job, and wait for the workers that joined it.
    active_count = atomic_fetch_add(&pool.active_worker_count, -JOB_OPEN) - JOB_OPEN
    while active_count:
        active_count = wait_for_change(&pool.active_worker_count, active_count, &pool.slots[0])


cdef void run_chunks(int slot_index) noexcept nogil:
    """Run the chunks of this thread's slot, then steal the unclaimed chunks of the other slots."""
    cdef int offset
    cdef long chunk
    cdef WorkerSlot* slot
    for offset in range(pool.thread_count):
        slot = &pool.slots[(slot_index + offset) % pool.thread_count]
        while (chunk := atomic_fetch_add(&slot.next_chunk, 1)) < slot.end_chunk:
            pool.work(pool.context, chunk)


cdef bint start_worker() noexcept nogil:
    """Start one more worker, and return whether that succeeded."""
    cdef Py_ssize_t slot_index = pool.worker_count + 1
    if not (init_wake_lock(&pool.slots[0]) and init_wake_lock(&pool.slots[slot_index])):
        return False
    if PyThread_start_new_thread(run_worker, <void*> slot_index) == PYTHREAD_INVALID_THREAD_ID:
        return False
    pool.worker_count += 1
    return True


cdef void run_worker(void* argument) noexcept nogil:
    cdef int slot_index = <Py_ssize_t> argument
    cdef long job_number = 0
    apply_worker_cpus()
    set_float_mode(STEP_MODE)
    while True:
        job_number = wait_for_change(&pool.job_number, job_number, &pool.slots[slot_index])
        if try_join_job():
            if slot_index < pool.thread_count:
                run_chunks(slot_index)
            if atomic_fetch_add(&pool.active_worker_count, -1) == 1:  # the last worker of a closed job
                wake_thread(&pool.slots[0])


cdef bint try_join_job() noexcept nogil:
    """Increment `active_worker_count` and return True, unless the job is closed."""
    cdef long count
    while (count := atomic_load(&pool.active_worker_count)) & JOB_OPEN:
        if atomic_compare_and_swap(&pool.active_worker_count, count, count + 1):
            return True
    return False


cdef bint init_wake_lock(WorkerSlot* slot) noexcept nogil:
    if slot.wake_lock == NULL:
        slot.wake_lock = PyThread_allocate_lock()
        return slot.wake_lock != NULL and PyThread_acquire_lock(slot.wake_lock, NOWAIT_LOCK)
    return True


cdef long wait_for_change(long* address, long old_value, WorkerSlot* slot) noexcept nogil:
    """Spin and then sleep until the value at `address` differs from `old_value`. Return the new value."""
    cdef int64_t spin_ns = LONG_SPIN_NS if atomic_load(&pool.long_spin_jobs_left) else SPIN_NS
    cdef int64_t spin_deadline_ns = perf_counter_ns() + spin_ns
    while atomic_load(address) == old_value and perf_counter_ns() < spin_deadline_ns:
        pass
    while atomic_load(address) == old_value:
        atomic_swap(&slot.is_sleeping, True)
        # Another thread that clears `is_sleeping` releases the lock, and that release must be consumed.
        if atomic_load(address) == old_value or not atomic_swap(&slot.is_sleeping, False):
            PyThread_acquire_lock(slot.wake_lock, WAIT_LOCK)
    return atomic_load(address)


cdef void wake_thread(WorkerSlot* slot) noexcept nogil:
    if atomic_swap(&slot.is_sleeping, False):
        PyThread_release_lock(slot.wake_lock)
