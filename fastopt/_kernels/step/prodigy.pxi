# Kernels of Prodigy: a read-only pass for the two sums that estimate `d`, and the update.
#
# The initial parameter is recorded lazily for each element, so weights that are loaded after construction and
# elements that `rebind` adds start from their actual values. Calls adam.pxi, registry.pxi and sweep.pxi.

from ..common.plan cimport Sweep
from ..common.real cimport at_most, fabs, real, sqrt


cdef inline real get_initial_param(real param, real initial_param, real grad_sum) noexcept nogil:
    """Return `initial_param`, or the current value for an element whose state is still zero."""
    cdef real zero = 0
    return initial_param if fabs(initial_param) + fabs(grad_sum) > zero else param


cpdef enum _ProdigySumScalar:
    PRODIGYSUM_BETA3
    PRODIGYSUM_GRAD_SUM_WEIGHT
    PRODIGYSUM_NUMERATOR_WEIGHT


cdef inline void measure_prodigy_sums(Py_ssize_t count, real* restrict param, const real* restrict grad,
                                      real* restrict grad_sum, real* restrict initial_param, real* _slot2,
                                      real** extra_slots, const real* restrict scalars) noexcept nogil:
    cdef real beta3 = scalars[<int> PRODIGYSUM_BETA3]
    cdef real grad_sum_weight = scalars[<int> PRODIGYSUM_GRAD_SUM_WEIGHT]
    cdef real numerator_weight = scalars[<int> PRODIGYSUM_NUMERATOR_WEIGHT]
    cdef real* numerator_terms = extra_slots[FIRST_SUMMAND]
    cdef real* denominator_terms = extra_slots[FIRST_SUMMAND + 1]
    cdef real displacement
    for i in range(count):
        displacement = get_initial_param(param[i], initial_param[i], grad_sum[i]) - param[i]
        numerator_terms[i] = numerator_weight * grad[i] * displacement
        denominator_terms[i] = fabs(beta3 * grad_sum[i] + grad_sum_weight * grad[i])


cdef void sweep_prodigy_sums(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> measure_prodigy_sums[real], sweep, count, dtype_tag)


register_kernel("prodigy_sums", sweep_prodigy_sums[float], sweep_prodigy_sums[double], [_ProdigySumScalar],
                slots="", inputs="s p0", sum_count=2)


cpdef enum _ProdigyScalar:
    PRODIGY_BETA1
    PRODIGY_GRAD_WEIGHT
    PRODIGY_BETA2
    PRODIGY_SQUARE_WEIGHT
    PRODIGY_BETA3
    PRODIGY_GRAD_SUM_WEIGHT
    PRODIGY_EPS
    PRODIGY_WEIGHT_DECAY
    PRODIGY_STEP_SIZE
    PRODIGY_CEILING


cdef inline void run_prodigy_loop(Py_ssize_t count, real* restrict param, const real* restrict grad,
                                  real* restrict exp_avg, real* restrict exp_avg_sq, real* restrict grad_sum,
                                  real* restrict initial_param, const real* restrict scalars) noexcept nogil:
    cdef int any_unset = 0
    cdef real zero = 0
    for i in range(count):
        any_unset |= grad_sum[i] == zero
    # This loop rarely runs after the first step. Skipping it saves a read and a write of `initial_param`.
    for i in range(count if any_unset else 0):
        initial_param[i] = get_initial_param(param[i], initial_param[i], grad_sum[i])
    cdef real beta1 = scalars[<int> PRODIGY_BETA1], grad_weight = scalars[<int> PRODIGY_GRAD_WEIGHT]
    cdef real beta2 = scalars[<int> PRODIGY_BETA2], square_weight = scalars[<int> PRODIGY_SQUARE_WEIGHT]
    cdef real beta3 = scalars[<int> PRODIGY_BETA3], grad_sum_weight = scalars[<int> PRODIGY_GRAD_SUM_WEIGHT]
    cdef real eps = scalars[<int> PRODIGY_EPS], weight_decay = scalars[<int> PRODIGY_WEIGHT_DECAY]
    cdef real step_size = scalars[<int> PRODIGY_STEP_SIZE], ceiling = scalars[<int> PRODIGY_CEILING]
    for i in range(count):
        grad_sum[i] = beta3 * grad_sum[i] + grad_sum_weight * grad[i]
        exp_avg[i] = beta1 * exp_avg[i] + grad_weight * grad[i]
        exp_avg_sq[i] = at_most(beta2 * exp_avg_sq[i] + square_weight * grad[i] * grad[i], ceiling)
        param[i] -= step_size * (exp_avg[i] / (sqrt(exp_avg_sq[i]) + eps) + weight_decay * param[i])


cdef inline void update_prodigy(Py_ssize_t count, real* param, const real* grad, real* exp_avg,
                                real* exp_avg_sq, real* grad_sum, real** extra_slots,
                                const real* restrict scalars) noexcept nogil:
    # The fourth slot must become an argument in order to be `restrict`.
    run_prodigy_loop(count, param, grad, exp_avg, exp_avg_sq, grad_sum, extra_slots[0], scalars)


cdef void sweep_prodigy(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> update_prodigy[real], sweep, count, dtype_tag)


register_kernel("prodigy", sweep_prodigy[float], sweep_prodigy[double], [_ProdigyScalar],
                slots="exp_avg exp_avg_sq s p0")
