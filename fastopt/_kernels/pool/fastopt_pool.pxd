ctypedef void (*Work)(void* context, Py_ssize_t chunk) noexcept nogil

# Calls work(context, chunk) once for each chunk, on up to `thread_count` threads, with subnormals flushed.
# If another job occupies the pool, all chunks run on the calling thread.
cdef void run_parallel(Work work, void* context, Py_ssize_t chunk_count, int thread_count) noexcept nogil
# Like run_parallel, on the threads of the runtime given to `set_openmp_runtime`, if there is one.
cdef void run_on_openmp(Work work, void* context, Py_ssize_t chunk_count, int thread_count) noexcept nogil
cdef int get_max_threads() noexcept nogil
# Makes workers spin longer around the next few jobs. Call it only if no other threads need the cores.
cdef void keep_workers_spinning() noexcept nogil
