# Kernels of LARS and LAMB, which scale an array's update by the ratio of two norms.
#
# A read-only pass computes the norms and a second pass applies the update. LAMB computes its direction in
# both passes, so it needs no temporary array, and an interrupt between them leaves the state unchanged.
# The second pass of LARS is the SGD kernel.
# Calls adam.pxi, registry.pxi and sweep.pxi.

from ..common.plan cimport Sweep
from ..common.real cimport real, sqrt


cdef inline void write_squares(Py_ssize_t count, real* restrict squares,
                               const real* restrict values) noexcept nogil:
    for i in range(count):
        squares[i] = values[i] * values[i]


cdef inline void write_norm_summands(Py_ssize_t count, real* param, const real* grad, real* _slot0,
                                     real* _slot1, real* _slot2, real** extra_slots,
                                     const real* _scalars) noexcept nogil:
    """Write the squares, for the sweep to sum, of the parameter and of the gradient."""
    write_squares(count, extra_slots[FIRST_SUMMAND], param)
    write_squares(count, extra_slots[FIRST_SUMMAND + 1], grad)


cdef void sweep_norms(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> write_norm_summands[real], sweep, count, dtype_tag)


register_kernel("norms", sweep_norms[float], sweep_norms[double], [], slots="", inputs="", sum_count=2)


cpdef enum _LambScalar:
    LAMB_EXP_AVG_SCALE = MOMENT_EPS + 1
    LAMB_EXP_AVG_SQ_SCALE
    LAMB_EPS_ROOT
    LAMB_WEIGHT_DECAY


cdef inline real compute_lamb_direction(real param, real grad, real* exp_avg, real* exp_avg_sq,
                                        const real* scalars) noexcept nogil:
    """Update the moments of one element, and return its direction before the trust ratio."""
    cdef real beta1 = scalars[<int> MOMENT_BETA1], one_minus_beta1 = scalars[<int> MOMENT_ONE_MINUS_BETA1]
    cdef real beta2 = scalars[<int> MOMENT_BETA2], one_minus_beta2 = scalars[<int> MOMENT_ONE_MINUS_BETA2]
    cdef real eps = scalars[<int> MOMENT_EPS]
    cdef real exp_avg_scale = scalars[<int> LAMB_EXP_AVG_SCALE]
    cdef real exp_avg_sq_scale = scalars[<int> LAMB_EXP_AVG_SQ_SCALE], eps_root = scalars[<int> LAMB_EPS_ROOT]
    cdef real weight_decay = scalars[<int> LAMB_WEIGHT_DECAY]
    exp_avg[0] = beta1 * exp_avg[0] + one_minus_beta1 * grad
    exp_avg_sq[0] = beta2 * exp_avg_sq[0] + one_minus_beta2 * grad * grad
    cdef real denominator = sqrt(exp_avg_sq_scale * exp_avg_sq[0] + eps_root) + eps
    return exp_avg_scale * exp_avg[0] / denominator + weight_decay * param


cdef inline void write_lamb_norm_summands(Py_ssize_t count, real* restrict param, const real* restrict grad,
                                          real* restrict exp_avg, real* restrict exp_avg_sq, real* _slot2,
                                          real** extra_slots, const real* restrict scalars) noexcept nogil:
    """Write the squares, for the sweep to sum, of the parameter and of the direction."""
    cdef real* direction_squares = extra_slots[FIRST_SUMMAND + 1]
    cdef real first_moment, second_moment, direction
    for i in range(count):
        first_moment, second_moment = exp_avg[i], exp_avg_sq[i]
        direction = compute_lamb_direction(param[i], grad[i], &first_moment, &second_moment, scalars)
        direction_squares[i] = direction * direction
    write_squares(count, extra_slots[FIRST_SUMMAND], param)


cdef void sweep_lamb_norms(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> write_lamb_norm_summands[real], sweep, count, dtype_tag)


register_kernel("lamb_norms", sweep_lamb_norms[float], sweep_lamb_norms[double], [_MomentScalar, _LambScalar],
                slots="", inputs="exp_avg exp_avg_sq", sum_count=2)


cpdef enum _LambUpdateScalar:
    LAMB_STEP_SIZE = LAMB_WEIGHT_DECAY + 1


cdef inline void update_lamb(Py_ssize_t count, real* restrict param, const real* restrict grad,
                             real* restrict exp_avg, real* restrict exp_avg_sq, real* _slot2,
                             real** _extra_slots, const real* restrict scalars) noexcept nogil:
    cdef real step_size = scalars[<int> LAMB_STEP_SIZE], direction
    for i in range(count):
        direction = compute_lamb_direction(param[i], grad[i], &exp_avg[i], &exp_avg_sq[i], scalars)
        param[i] -= step_size * direction


cdef void sweep_lamb(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> update_lamb[real], sweep, count, dtype_tag)


register_kernel("lamb", sweep_lamb[float], sweep_lamb[double],
                [_MomentScalar, _LambScalar, _LambUpdateScalar], slots="exp_avg exp_avg_sq")
