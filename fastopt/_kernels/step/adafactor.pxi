# Kernels of Adafactor: a read-only pass for two norms, and the update.
#
# A matrix's second moment is never materialized. Its root is the product of `row_rms` and `column_rms`, which
# arrive broadcast to the parameter's shape. A vector has a full `variance` instead.
# Calls registry.pxi, sweep.pxi and trust_ratios.pxi.

from ..common.plan cimport Sweep
from ..common.real cimport at_least, real, sqrt


cpdef enum _AdafactorScalar:
    ADAFACTOR_BETA2
    ADAFACTOR_ONE_MINUS_BETA2
    ADAFACTOR_INNER_EPS
    ADAFACTOR_MIN_RMS


cdef inline real compute_next_variance(real variance, real grad, const real* scalars) noexcept nogil:
    cdef real beta2 = scalars[<int> ADAFACTOR_BETA2]
    cdef real one_minus_beta2 = scalars[<int> ADAFACTOR_ONE_MINUS_BETA2]
    cdef real inner_eps = scalars[<int> ADAFACTOR_INNER_EPS]
    return beta2 * variance + one_minus_beta2 * (grad * grad + inner_eps)


cdef inline void measure_adafactor_norms(Py_ssize_t count, real* restrict param, const real* restrict grad,
                                         real* restrict variance, real* restrict row_rms,
                                         real* restrict column_rms, real** extra_slots,
                                         const real* restrict scalars) noexcept nogil:
    """Sum the squares of the parameter and of the direction."""
    cdef real min_rms = scalars[<int> ADAFACTOR_MIN_RMS], rms, direction
    cdef real* direction_squares = extra_slots[FIRST_SUMMAND + 1]
    for i in range(count):
        rms = (
            sqrt(compute_next_variance(variance[i], grad[i], scalars)) if variance
            else row_rms[i] * column_rms[i]
        )
        direction = grad[i] / at_least(rms, min_rms)
        direction_squares[i] = direction * direction
    write_squares(count, extra_slots[FIRST_SUMMAND], param)


cdef void sweep_adafactor_norms(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> measure_adafactor_norms[real], sweep, count, dtype_tag)


register_kernel("adafactor_norms", sweep_adafactor_norms[float], sweep_adafactor_norms[double],
                [_AdafactorScalar], slots="", inputs="variance row_rms column_rms", sum_count=2)


cpdef enum _AdafactorUpdateScalar:
    ADAFACTOR_STEP_SIZE = ADAFACTOR_MIN_RMS + 1
    ADAFACTOR_BETA1
    ADAFACTOR_ONE_MINUS_BETA1


cdef inline void update_adafactor(Py_ssize_t count, real* restrict param, const real* restrict grad,
                                  real* restrict variance, real* restrict exp_avg, real* restrict row_rms,
                                  real** extra_slots, const real* restrict scalars) noexcept nogil:
    cdef real min_rms = scalars[<int> ADAFACTOR_MIN_RMS], step_size = scalars[<int> ADAFACTOR_STEP_SIZE]
    cdef real beta1 = scalars[<int> ADAFACTOR_BETA1]
    cdef real one_minus_beta1 = scalars[<int> ADAFACTOR_ONE_MINUS_BETA1]
    cdef const real* column_rms = extra_slots[0]
    cdef real[BLOCK] updates
    if variance:
        for i in range(count):
            variance[i] = compute_next_variance(variance[i], grad[i], scalars)
            updates[i] = step_size * (grad[i] / at_least(sqrt(variance[i]), min_rms))
    else:
        for i in range(count):
            updates[i] = step_size * (grad[i] / at_least(row_rms[i] * column_rms[i], min_rms))
    if exp_avg:
        for i in range(count):
            exp_avg[i] = updates[i] = beta1 * exp_avg[i] + one_minus_beta1 * updates[i]
    for i in range(count):
        param[i] -= updates[i]


cdef void sweep_adafactor(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> update_adafactor[real], sweep, count, dtype_tag)


register_kernel("adafactor", sweep_adafactor[float], sweep_adafactor[double],
                [_AdafactorScalar, _AdafactorUpdateScalar], slots="variance exp_avg",
                inputs="row_rms column_rms")
