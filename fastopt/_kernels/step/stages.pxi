# The stages that all update rules share: scaling, clipping, weight decay, bounds, the EMA and the norm.
#
# Each is a simple loop over one block, which sweep.pxi inlines with a constant length so that it vectorises.

from libc.stdint cimport uint32_t, uint64_t

from ..common.machine cimport double_bits, float_bits, float_from_bits
from ..common.plan cimport LANES, add_exactly
from ..common.real cimport at_least, at_most, clamp, real


cdef inline void scale(Py_ssize_t n, real* out, const real* x, real factor) noexcept nogil:
    for i in range(n):
        out[i] = x[i] * factor


cdef inline void clip(Py_ssize_t n, real* x, real low, real high) noexcept nogil:
    for i in range(n):
        x[i] = clamp(x[i], low, high)


cdef inline void add_weight_decay(Py_ssize_t n, real* restrict grad, const real* restrict param,
                                  real decay) noexcept nogil:
    for i in range(n):
        grad[i] += decay * param[i]


cdef inline void clip_elementwise(Py_ssize_t n, real* restrict x, const real* low,
                                  const real* high) noexcept nogil:
    for i in range(n if low else 0):
        x[i] = at_least(x[i], low[i])
    for i in range(n if high else 0):
        x[i] = at_most(x[i], high[i])


cdef inline void scale_updates(Py_ssize_t n, real* restrict param, const real* restrict old_param,
                               const real* restrict factors) noexcept nogil:
    for i in range(n):
        param[i] = old_param[i] + factors[i] * (param[i] - old_param[i])


cdef inline void update_ema(Py_ssize_t n, real* restrict ema, const real* restrict param, real rate,
                            real noise) noexcept nogil:
    """Update the EMA. `noise`, in ulps, dithers the rounding so that updates below one ulp add up."""
    cdef real update, noisy_update, zero = 0, relative_noise = noise * <real> 2.0 ** -23
    if real is float:
        if noise != 0:
            for i in range(n):
                update = rate * (param[i] - ema[i])
                noisy_update = update + relative_noise * float_from_bits(float_bits(ema[i]) & 0x7F800000u)
                # Noise must not reverse the update: the smaller ulp below a power of two would trap the EMA.
                # The factor keeps the product from underflowing.
                ema[i] += zero if update * <real> 2.0 ** 127 * noisy_update <= zero else noisy_update
            return
    for i in range(n):
        ema[i] += rate * (param[i] - ema[i])


cdef inline void add_terms(Py_ssize_t n, const real* restrict terms, double* restrict lanes) noexcept nogil:
    cdef Py_ssize_t tail_start = n - n % LANES, block, lane
    for block in range(n // LANES):
        for lane in range(LANES):
            lanes[lane] += terms[block * LANES + lane]
    for lane in range(n - tail_start):
        lanes[lane] += terms[tail_start + lane]


cdef inline void fill(Py_ssize_t n, real* grad, real value) noexcept nogil:
    for i in range(n):
        grad[i] = value


cdef inline bint has_invalid(Py_ssize_t n, const real* grad, real overflow_scale) noexcept nogil:
    """Return whether any element is NaN, or so large that its square would overflow."""
    # The highest exponent bit is set for NaN and for every magnitude of at least 2.
    cdef uint32_t f32_bits = 0
    cdef uint64_t f64_bits = 0
    for i in range(n):
        if real is float:
            f32_bits |= float_bits(grad[i] * overflow_scale)
        else:
            f64_bits |= double_bits(grad[i] * overflow_scale)
    return (f32_bits >> 30 | f64_bits >> 62) & 1


cdef inline void add_square(real grad, double* total, double* error) noexcept nogil:
    if real is float:
        total[0] += <double> grad * <double> grad
    else:
        total[0] = add_exactly(total[0], grad * grad, error)


cdef inline void add_squares(Py_ssize_t n, const real* restrict grad, real factor, double* restrict totals,
                             double* restrict errors) noexcept nogil:
    cdef Py_ssize_t tail_start = n - n % LANES, block, lane
    for block in range(n // LANES):
        for lane in range(LANES):
            add_square(grad[block * LANES + lane] * factor, &totals[lane], &errors[lane])
    for lane in range(n - tail_start):
        add_square(grad[tail_start + lane] * factor, &totals[lane], &errors[lane])
