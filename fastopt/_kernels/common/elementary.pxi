# exp and log1p by range reduction and a polynomial.
#
# Calls to libm would not vectorise, and their results differ between platforms. These functions use only
# operations that IEEE 754 rounds exactly, so every SIMD level gives the same bits.

from libc.math cimport M_LN2, M_LOG2E, M_SQRT2
from libc.stdint cimport uint32_t, uint64_t

from ..common.machine cimport double_bits, double_from_bits, float_bits, float_from_bits
from ..common.real cimport at_least, real


cdef inline real affine(real x, double intercept, double slope) noexcept nogil:
    return <real> intercept + <real> slope * x


cdef inline real exp_nonpositive(real x) noexcept nogil:
    """Return e^x for x <= 0, as 2^k e^r with |r| <= ln(2) / 2. Subnormal results are 0."""
    # Adding `magic` rounds to the integer k, and leaves the biased exponent of 2^k in the lowest bits.
    cdef real magic = 1.5 * 2.0 ** 23 + 127 if real is float else 1.5 * 2.0 ** 52 + 1023
    x = at_least(x, <real> (-88 if real is float else -709))
    cdef real shifted = affine(x, magic, M_LOG2E), k = shifted - magic, power, r, r2, series
    # ln(2) is split in two (Cody-Waite), so that the product of k and the first part is exact.
    if real is float:
        power = float_from_bits(float_bits(shifted) << 23)
        r = (x - k * <real> 0.693145751953125) - k * <real> 1.4286068203094173e-6
        r2 = r * r
        series = affine(r, 1. / 720, 1. / 5040)
    else:
        power = double_from_bits(double_bits(shifted) << 52)
        r = (x - k * 0.6931471803691238) - k * 1.9082149292705877e-10
        r2 = r * r
        series = affine(r, 1. / 479001600, 1. / 6227020800.)
        series = affine(r, 1. / 3628800, 1. / 39916800) + r2 * series
        series = affine(r, 1. / 40320, 1. / 362880) + r2 * series
        series = affine(r, 1. / 720, 1. / 5040) + r2 * series
    series = affine(r, 1. / 24, 1. / 120) + r2 * series
    series = affine(r, 1. / 2, 1. / 6) + r2 * series
    return (<real> 1 + (r + r2 * series)) * power


cdef inline real log1p_nonnegative(real x) noexcept nogil:
    """Return ln(1 + x) for x >= 0, as k ln(2) + ln(1 + f) with 1 + f between sqrt(1/2) and sqrt(2)."""
    cdef real one = 1, scaled = affine(x, M_SQRT2, M_SQRT2), k, inverse_power
    cdef uint32_t f32_exponent
    cdef uint64_t f64_exponent
    if real is float:
        f32_exponent = float_bits(scaled) >> 23
        k = <int> f32_exponent - 127
        inverse_power = float_from_bits((254u - f32_exponent) << 23)
    else:
        f64_exponent = double_bits(scaled) >> 52
        k = <int> f64_exponent - 1023
        inverse_power = double_from_bits((2046u - f64_exponent) << 52)
    # ln(1 + f) = 2 artanh(s) = 2 (s + s^3/3 + s^5/5 + ...), and 2 s = f - s f.
    cdef real f = x * inverse_power + (inverse_power - one)
    cdef real s = f / (<real> 2 + f), s2 = s * s, s4 = s2 * s2, series
    if real is float:
        series = affine(s2, 2. / 7, 2. / 9)
    else:
        series = affine(s2, 2. / 19, 2. / 21)
        series = affine(s2, 2. / 15, 2. / 17) + s4 * series
        series = affine(s2, 2. / 11, 2. / 13) + s4 * series
        series = affine(s2, 2. / 7, 2. / 9) + s4 * series
    series = affine(s2, 2. / 3, 2. / 5) + s4 * series
    return k * <real> M_LN2 + (f - s * (f - s2 * series))
