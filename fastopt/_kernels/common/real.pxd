# Scalar functions that stay in the precision of their argument and that compilers vectorise.

from libc cimport math

from .machine cimport HAS_FMA

ctypedef fused real:
    float
    double


cdef inline real sqrt(real x) noexcept nogil:
    if real is float:
        return math.sqrtf(x)
    else:
        return math.sqrt(x)


cdef inline real fabs(real x) noexcept nogil:
    if real is float:
        return math.fabsf(x)
    else:
        return math.fabs(x)


cdef inline real at_least(real x, real low) noexcept nogil:
    return low if low > x else x


cdef inline real at_most(real x, real high) noexcept nogil:
    return high if high < x else x


cdef inline real clamp(real x, real low, real high) noexcept nogil:
    return at_most(at_least(x, low), high)


cdef inline real multiply_add(real a, real b, real c) noexcept nogil:
    """Return a * b + c, fused if the SIMD level has FMA. Steps must not use it: levels would differ."""
    if not HAS_FMA:
        return a * b + c
    if real is float:
        return math.fmaf(a, b, c)
    else:
        return math.fma(a, b, c)
