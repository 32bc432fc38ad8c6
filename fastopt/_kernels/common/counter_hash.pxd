# A counter-based random generator: the bits are a hash of a key and a counter, so threads share no state.

from libc.stdint cimport uint32_t, uint64_t


cdef inline uint64_t derive_key(uint64_t key, uint64_t counter) noexcept nogil:
    """Hash a key and a counter into a new key, with the output function of SplitMix64."""
    key += (counter + 1) * 0x9E3779B97F4A7C15ull
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9ull
    key = (key ^ (key >> 27)) * 0x94D049BB133111EBull
    return key ^ (key >> 31)


cdef inline uint32_t hash_counter(uint64_t key, uint32_t counter) noexcept nogil:
    """Return 32 bits for comparison with a threshold. A loop over `counter` vectorises."""
    cdef uint32_t bits = (<uint32_t> key + counter) * <uint32_t> 0x9E3779B9u
    bits = ((bits ^ (bits >> 16)) * <uint32_t> 0x85EBCA6Bu) ^ <uint32_t> (key >> 32)
    return (bits ^ (bits >> 13)) * <uint32_t> 0xC2B2AE35u
