# Kernels whose result is an average of their iterates: ASGD and the schedule-free rules.
#
# The schedule-free rules have three sequences, of which any two determine the third. The kernel stores only
# the parameter and the average's offset from it, which saves the memory traffic of one array.
# Calls registry.pxi, stages.pxi and sweep.pxi.

from ..common.plan cimport Sweep
from ..common.real cimport real, sqrt


cpdef enum _AsgdScalar:
    ASGD_STEP_SIZE
    ASGD_DECAY
    ASGD_AVERAGE_WEIGHT
    ASGD_DITHER


cdef inline void update_asgd(Py_ssize_t count, real* restrict param, const real* restrict grad,
                             real* restrict average, real* _slot1, real* _slot2, real** _extra_slots,
                             const real* restrict scalars) noexcept nogil:
    cdef real step_size = scalars[<int> ASGD_STEP_SIZE], decay = scalars[<int> ASGD_DECAY]
    cdef real average_weight = scalars[<int> ASGD_AVERAGE_WEIGHT], dither = scalars[<int> ASGD_DITHER]
    for i in range(count):
        param[i] = decay * param[i] - step_size * grad[i]
    if average_weight == 1:
        scale(count, average, param, average_weight)  # An exact copy, which interpolation would not give.
    else:
        update_ema(count, average, param, average_weight, dither)


cdef void sweep_asgd(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> update_asgd[real], sweep, count, dtype_tag)


register_kernel("asgd", sweep_asgd[float], sweep_asgd[double], [_AsgdScalar], slots="ax")


cpdef enum _ScheduleFreeScalar:
    SCHEDULEFREE_STEP_SIZE
    SCHEDULEFREE_OFFSET_WEIGHT
    SCHEDULEFREE_OFFSET_DECAY
    SCHEDULEFREE_OFFSET_STEP_SIZE
    SCHEDULEFREE_WEIGHT_DECAY
    SCHEDULEFREE_BETA2
    SCHEDULEFREE_ONE_MINUS_BETA2
    SCHEDULEFREE_RMS_SCALE
    SCHEDULEFREE_EPS


cdef inline void update_schedule_free(Py_ssize_t count, real* restrict param, const real* restrict grad,
                                      real* restrict offset, real* restrict exp_avg_sq, real* _slot2,
                                      real** _extra_slots, const real* restrict scalars) noexcept nogil:
    cdef real step_size = scalars[<int> SCHEDULEFREE_STEP_SIZE]
    cdef real offset_weight = scalars[<int> SCHEDULEFREE_OFFSET_WEIGHT]
    cdef real offset_decay = scalars[<int> SCHEDULEFREE_OFFSET_DECAY]
    cdef real offset_step_size = scalars[<int> SCHEDULEFREE_OFFSET_STEP_SIZE]
    cdef real weight_decay = scalars[<int> SCHEDULEFREE_WEIGHT_DECAY]
    cdef real beta2 = scalars[<int> SCHEDULEFREE_BETA2]
    cdef real one_minus_beta2 = scalars[<int> SCHEDULEFREE_ONE_MINUS_BETA2]
    cdef real rms_scale = scalars[<int> SCHEDULEFREE_RMS_SCALE], eps = scalars[<int> SCHEDULEFREE_EPS]
    cdef real direction
    for i in range(count):
        direction = grad[i]
        if exp_avg_sq:
            exp_avg_sq[i] = beta2 * exp_avg_sq[i] + one_minus_beta2 * direction * direction
            direction /= sqrt(exp_avg_sq[i]) * rms_scale + eps
        direction += weight_decay * param[i]
        param[i] -= offset_weight * offset[i] + step_size * direction
        offset[i] = offset_decay * offset[i] + offset_step_size * direction


cdef void sweep_schedule_free(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> update_schedule_free[real], sweep, count, dtype_tag)


register_kernel("schedule_free", sweep_schedule_free[float], sweep_schedule_free[double],
                [_ScheduleFreeScalar], slots="average_offset exp_avg_sq")
