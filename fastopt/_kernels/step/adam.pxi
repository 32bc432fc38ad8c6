# Kernels of the Adam family.
#
# Python folds the bias corrections into `step_size` and `rms_scale` in float64, so an element costs one
# square root and one division. The Adam kernel therefore also serves AdamW, AMSGrad and RAdam.
# Calls registry.pxi and sweep.pxi.

from ..common.plan cimport Sweep
from ..common.real cimport at_least, at_most, clamp, fabs, real, sqrt


# The leading scalars of every kernel that keeps both moments.
cpdef enum _MomentScalar:
    MOMENT_BETA1
    MOMENT_ONE_MINUS_BETA1
    MOMENT_BETA2
    MOMENT_ONE_MINUS_BETA2
    MOMENT_EPS


cpdef enum _AdamScalar:
    ADAM_STEP_SIZE = MOMENT_EPS + 1
    ADAM_RMS_SCALE


cdef inline real update_moments(Py_ssize_t i, real grad, real* exp_avg, real* exp_avg_sq,
                                real* max_exp_avg_sq, const real* scalars) noexcept nogil:
    """Update the moments of element `i`, and return the denominator of its step."""
    cdef real beta1 = scalars[<int> MOMENT_BETA1], one_minus_beta1 = scalars[<int> MOMENT_ONE_MINUS_BETA1]
    cdef real beta2 = scalars[<int> MOMENT_BETA2], one_minus_beta2 = scalars[<int> MOMENT_ONE_MINUS_BETA2]
    cdef real eps = scalars[<int> MOMENT_EPS]
    cdef real rms_scale = scalars[<int> ADAM_RMS_SCALE], second_moment
    exp_avg[i] = beta1 * exp_avg[i] + one_minus_beta1 * grad
    exp_avg_sq[i] = second_moment = beta2 * exp_avg_sq[i] + one_minus_beta2 * grad * grad
    if max_exp_avg_sq:
        max_exp_avg_sq[i] = second_moment = at_least(second_moment, max_exp_avg_sq[i])
    return sqrt(second_moment) * rms_scale + eps


cdef inline void update_adam(Py_ssize_t count, real* restrict param, const real* restrict grad,
                             real* restrict exp_avg, real* restrict exp_avg_sq, real* restrict max_exp_avg_sq,
                             real** _extra_slots, const real* restrict scalars) noexcept nogil:
    cdef real step_size = scalars[<int> ADAM_STEP_SIZE], denominator
    for i in range(count):
        denominator = update_moments(i, grad[i], exp_avg, exp_avg_sq, max_exp_avg_sq, scalars)
        param[i] -= step_size * (exp_avg[i] / denominator)


cdef void sweep_adam(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> update_adam[real], sweep, count, dtype_tag)


register_kernel("adam", sweep_adam[float], sweep_adam[double], [_MomentScalar, _AdamScalar],
                slots="exp_avg exp_avg_sq max_exp_avg_sq")


cpdef enum _AdaboundScalar:
    ADABOUND_MIN_STEP_SIZE = ADAM_RMS_SCALE + 1
    ADABOUND_MAX_STEP_SIZE


cdef inline void update_adabound(Py_ssize_t count, real* restrict param, const real* restrict grad,
                                 real* restrict exp_avg, real* restrict exp_avg_sq,
                                 real* restrict max_exp_avg_sq, real** _extra_slots,
                                 const real* restrict scalars) noexcept nogil:
    cdef real step_size = scalars[<int> ADAM_STEP_SIZE], denominator
    cdef real min_step_size = scalars[<int> ADABOUND_MIN_STEP_SIZE]
    cdef real max_step_size = scalars[<int> ADABOUND_MAX_STEP_SIZE]
    for i in range(count):
        denominator = update_moments(i, grad[i], exp_avg, exp_avg_sq, max_exp_avg_sq, scalars)
        param[i] -= clamp(step_size / denominator, min_step_size, max_step_size) * exp_avg[i]


cdef void sweep_adabound(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> update_adabound[real], sweep, count, dtype_tag)


register_kernel("adabound", sweep_adabound[float], sweep_adabound[double],
                [_MomentScalar, _AdamScalar, _AdaboundScalar], slots="exp_avg exp_avg_sq max_exp_avg_sq")


cpdef enum _NadamScalar:
    NADAM_GRAD_STEP_SIZE = ADAM_RMS_SCALE + 1


cdef inline void update_nadam(Py_ssize_t count, real* restrict param, const real* restrict grad,
                              real* restrict exp_avg, real* restrict exp_avg_sq, real* _slot2,
                              real** _extra_slots, const real* restrict scalars) noexcept nogil:
    cdef real step_size = scalars[<int> ADAM_STEP_SIZE], grad_step_size = scalars[<int> NADAM_GRAD_STEP_SIZE]
    cdef real denominator
    for i in range(count):
        denominator = update_moments(i, grad[i], exp_avg, exp_avg_sq, <real*> NULL, scalars)
        param[i] -= (grad_step_size * grad[i] + step_size * exp_avg[i]) / denominator


cdef void sweep_nadam(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> update_nadam[real], sweep, count, dtype_tag)


register_kernel("nadam", sweep_nadam[float], sweep_nadam[double], [_MomentScalar, _AdamScalar, _NadamScalar],
                slots="exp_avg exp_avg_sq")


cpdef enum _AdabeliefScalar:
    ADABELIEF_EPS_ROOT = ADAM_RMS_SCALE + 1
    ADABELIEF_CEILING


cdef inline void update_adabelief(Py_ssize_t count, real* restrict param, const real* restrict grad,
                                  real* restrict exp_avg, real* restrict variance, real* _slot2,
                                  real** _extra_slots, const real* restrict scalars) noexcept nogil:
    cdef real beta1 = scalars[<int> MOMENT_BETA1], one_minus_beta1 = scalars[<int> MOMENT_ONE_MINUS_BETA1]
    cdef real beta2 = scalars[<int> MOMENT_BETA2], one_minus_beta2 = scalars[<int> MOMENT_ONE_MINUS_BETA2]
    cdef real eps = scalars[<int> MOMENT_EPS]
    cdef real step_size = scalars[<int> ADAM_STEP_SIZE], rms_scale = scalars[<int> ADAM_RMS_SCALE]
    cdef real eps_root = scalars[<int> ADABELIEF_EPS_ROOT], ceiling = scalars[<int> ADABELIEF_CEILING]
    cdef real residual
    for i in range(count):
        exp_avg[i] = beta1 * exp_avg[i] + one_minus_beta1 * grad[i]
        residual = grad[i] - exp_avg[i]
        variance[i] = at_most(beta2 * variance[i] + one_minus_beta2 * residual * residual + eps_root, ceiling)
        param[i] -= step_size * (exp_avg[i] / (sqrt(variance[i]) * rms_scale + eps))


cdef void sweep_adabelief(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> update_adabelief[real], sweep, count, dtype_tag)


register_kernel("adabelief", sweep_adabelief[float], sweep_adabelief[double],
                [_MomentScalar, _AdamScalar, _AdabeliefScalar], slots="exp_avg exp_avg_var")


cpdef enum _AdamaxScalar:
    ADAMAX_STEP_SIZE
    ADAMAX_BETA1
    ADAMAX_ONE_MINUS_BETA1
    ADAMAX_BETA2
    ADAMAX_EPS


cdef inline void update_adamax(Py_ssize_t count, real* restrict param, const real* restrict grad,
                               real* restrict exp_avg, real* restrict exp_inf, real* _slot2,
                               real** _extra_slots, const real* restrict scalars) noexcept nogil:
    cdef real step_size = scalars[<int> ADAMAX_STEP_SIZE], beta1 = scalars[<int> ADAMAX_BETA1]
    cdef real one_minus_beta1 = scalars[<int> ADAMAX_ONE_MINUS_BETA1], beta2 = scalars[<int> ADAMAX_BETA2]
    cdef real eps = scalars[<int> ADAMAX_EPS]
    for i in range(count):
        exp_avg[i] = beta1 * exp_avg[i] + one_minus_beta1 * grad[i]
        exp_inf[i] = at_least(beta2 * exp_inf[i], fabs(grad[i]) + eps)
        param[i] -= step_size * (exp_avg[i] / exp_inf[i])


cdef void sweep_adamax(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> update_adamax[real], sweep, count, dtype_tag)


register_kernel("adamax", sweep_adamax[float], sweep_adamax[double], [_AdamaxScalar], slots="exp_avg exp_inf")
