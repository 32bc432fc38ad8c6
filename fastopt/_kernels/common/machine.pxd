# C intrinsics that Cython lacks: the floating-point mode, the vector width, prefetching and bit casts.

from libc.stdint cimport uint32_t, uint64_t


cdef extern from * nogil:
    """
    #include <stdint.h>
    #include <string.h>

    #if defined(__x86_64__) || defined(_M_X64)
      #include <xmmintrin.h>
      /* Flush to zero, denormals are zero, round to nearest, every exception masked. */
      #define FASTOPT_STEP_MODE 0x9FC0
      #define fastopt_get_mode() _mm_getcsr()
      #define fastopt_set_mode(mode) _mm_setcsr((unsigned int) (mode))
    #elif defined(__aarch64__)
      #define FASTOPT_STEP_MODE (1 << 24) /* FPCR.FZ covers operands and results. */
      static inline uint64_t fastopt_get_mode(void) {
          uint64_t mode;
          __asm__ __volatile__("mrs %0, fpcr" : "=r"(mode));
          return mode;
      }
      static inline void fastopt_set_mode(uint64_t mode) {
          __asm__ __volatile__("msr fpcr, %0" : : "r"(mode) : "memory");
      }
    #else
      #error "fastopt supports x86-64, and AArch64 with gcc or clang"
    #endif

    #ifdef _MSC_VER
      #define fastopt_prefetch(address) _mm_prefetch((const char*) (address), _MM_HINT_T0)
    #else
      /* Prefetch for writing, which also takes ownership of a line that another core has cached. */
      #define fastopt_prefetch(address) __builtin_prefetch((const void*) (address), 1)
    #endif

    #if defined(__AVX512F__)
      #define FASTOPT_VECTOR 64
    #elif defined(__AVX2__)
      #define FASTOPT_VECTOR 32
    #else
      #define FASTOPT_VECTOR 16
    #endif
    #if FASTOPT_VECTOR > 16 || defined(__aarch64__)
      #define FASTOPT_HAS_FMA 1
    #else
      #define FASTOPT_HAS_FMA 0
    #endif

    #define FASTOPT_BIT_CAST(name, From, To) \\
        static inline To name(From value) { To cast; memcpy(&cast, &value, sizeof cast); return cast; }
    FASTOPT_BIT_CAST(fastopt_float_bits, float, uint32_t)
    FASTOPT_BIT_CAST(fastopt_double_bits, double, uint64_t)
    FASTOPT_BIT_CAST(fastopt_float_from_bits, uint32_t, float)
    FASTOPT_BIT_CAST(fastopt_double_from_bits, uint64_t, double)
    """
    enum:
        VECTOR "FASTOPT_VECTOR"  # bytes of a register
        HAS_FMA "FASTOPT_HAS_FMA"
        CACHE_LINE "64"
    const uint64_t STEP_MODE "FASTOPT_STEP_MODE"
    uint64_t get_float_mode "fastopt_get_mode"() noexcept
    void set_float_mode "fastopt_set_mode"(uint64_t mode) noexcept
    # Takes an integer, since the address may lie past the end of an array.
    void prefetch "fastopt_prefetch"(size_t address) noexcept
    uint32_t float_bits "fastopt_float_bits"(float value) noexcept
    uint64_t double_bits "fastopt_double_bits"(double value) noexcept
    float float_from_bits "fastopt_float_from_bits"(uint32_t bits) noexcept
    double double_from_bits "fastopt_double_from_bits"(uint64_t bits) noexcept


cdef inline void prefetch_bytes(size_t address, size_t size) noexcept nogil:
    for line in range((size + CACHE_LINE - 1) // CACHE_LINE):
        prefetch(address + line * CACHE_LINE)
