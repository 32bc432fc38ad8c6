# For modules with hot loops: forces `inline`, and provides thread-local buffers too large for a stack.

cdef extern from * nogil:
    """
    #undef CYTHON_INLINE
    #ifdef _MSC_VER
      #define CYTHON_INLINE __forceinline
      #define FASTOPT_THREAD_LOCAL __declspec(thread)
    #else
      #define CYTHON_INLINE inline __attribute__((always_inline, unused))
      #define FASTOPT_THREAD_LOCAL __thread
    #endif
    /* A macro, so that each module has a buffer of the size that it requests. */
    #define FASTOPT_SCRATCH(pointer, bytes) do { \\
        static FASTOPT_THREAD_LOCAL char scratch[(bytes) + 64]; \\
        *(pointer) = scratch + (0 - (size_t) scratch) % 64; \\
    } while (0)
    """
    # Each call site has its own buffer, aligned to a cache line. `size` must be a constant.
    void get_thread_scratch "FASTOPT_SCRATCH"(char** pointer, size_t size) noexcept
