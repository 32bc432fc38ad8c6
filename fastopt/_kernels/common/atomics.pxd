# Sequentially consistent atomic operations on a C long, and a 64-bit increment.

from libc.stdint cimport int64_t


cdef extern from * nogil:
    """
    #ifdef _MSC_VER
      #include <intrin.h>
      #define fastopt_load(address) _InterlockedOr(address, 0)
      #define fastopt_swap(address, value) _InterlockedExchange(address, value)
      #define fastopt_fetch_add(address, value) _InterlockedExchangeAdd(address, value)
      #define fastopt_increment(address) _InterlockedIncrement64(address)
      #define fastopt_cas(address, old, value) (_InterlockedCompareExchange(address, value, old) == (old))
    #else
      #define fastopt_load(address) __atomic_load_n(address, __ATOMIC_SEQ_CST)
      #define fastopt_swap(address, value) __atomic_exchange_n(address, value, __ATOMIC_SEQ_CST)
      #define fastopt_fetch_add(address, value) __atomic_fetch_add(address, value, __ATOMIC_SEQ_CST)
      #define fastopt_increment(address) fastopt_fetch_add(address, 1)
      #define fastopt_cas(address, old, value) __sync_bool_compare_and_swap(address, old, value)
    #endif
    """
    long atomic_load "fastopt_load"(long* address) noexcept
    long atomic_swap "fastopt_swap"(long* address, long value) noexcept
    long atomic_fetch_add "fastopt_fetch_add"(long* address, long value) noexcept
    void atomic_increment "fastopt_increment"(int64_t* address) noexcept
    bint atomic_compare_and_swap "fastopt_cas"(long* address, long old, long value) noexcept
