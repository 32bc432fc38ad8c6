# Kernels without a second moment: SGD, and the sign-based Lion and Rprop.
#
# One SGD kernel serves both momentum conventions and LARS, which differ only in their scalars. Signs are
# computed with selects, because branches would prevent vectorization. Calls registry.pxi and sweep.pxi.

from ..common.plan cimport Sweep
from ..common.real cimport clamp, real


cpdef enum _SgdScalar:
    SGD_STEP_SIZE
    SGD_MOMENTUM
    SGD_GRAD_WEIGHT
    SGD_NESTEROV_GRAD_WEIGHT
    SGD_NESTEROV


cdef inline void update_sgd(Py_ssize_t count, real* restrict param, const real* restrict grad,
                            real* restrict velocity, real* _slot1, real* _slot2, real** _extra_slots,
                            const real* restrict scalars) noexcept nogil:
    cdef real step_size = scalars[<int> SGD_STEP_SIZE], momentum = scalars[<int> SGD_MOMENTUM]
    cdef real grad_weight = scalars[<int> SGD_GRAD_WEIGHT]
    cdef real nesterov_grad_weight = scalars[<int> SGD_NESTEROV_GRAD_WEIGHT]
    cdef bint nesterov = scalars[<int> SGD_NESTEROV] != 0
    cdef real direction
    for i in range(count):
        direction = grad[i]
        if velocity:
            velocity[i] = momentum * velocity[i] + grad_weight * grad[i]
            direction = nesterov_grad_weight * grad[i] + momentum * velocity[i] if nesterov else velocity[i]
        param[i] -= step_size * direction


cdef void sweep_sgd(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> update_sgd[real], sweep, count, dtype_tag)


register_kernel("sgd", sweep_sgd[float], sweep_sgd[double], [_SgdScalar], slots="momentum_buffer")


cpdef enum _LionScalar:
    LION_STEP_SIZE
    LION_BETA1
    LION_ONE_MINUS_BETA1
    LION_BETA2
    LION_ONE_MINUS_BETA2


cdef inline void update_lion(Py_ssize_t count, real* restrict param, const real* restrict grad,
                             real* restrict exp_avg, real* _slot1, real* _slot2, real** _extra_slots,
                             const real* restrict scalars) noexcept nogil:
    cdef real step_size = scalars[<int> LION_STEP_SIZE], beta1 = scalars[<int> LION_BETA1]
    cdef real one_minus_beta1 = scalars[<int> LION_ONE_MINUS_BETA1], beta2 = scalars[<int> LION_BETA2]
    cdef real one_minus_beta2 = scalars[<int> LION_ONE_MINUS_BETA2]
    cdef real zero = 0, direction
    for i in range(count):
        direction = beta1 * exp_avg[i] + one_minus_beta1 * grad[i]
        param[i] -= (step_size if direction > zero else zero) - (step_size if direction < zero else zero)
        exp_avg[i] = beta2 * exp_avg[i] + one_minus_beta2 * grad[i]


cdef void sweep_lion(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> update_lion[real], sweep, count, dtype_tag)


register_kernel("lion", sweep_lion[float], sweep_lion[double], [_LionScalar], slots="exp_avg")


cpdef enum _RpropScalar:
    RPROP_LR_SCALE
    RPROP_ETA_MINUS
    RPROP_ETA_PLUS
    RPROP_MIN_STEP_SIZE
    RPROP_MAX_STEP_SIZE


cdef inline void update_rprop(Py_ssize_t count, real* restrict param, const real* restrict grad,
                              real* restrict previous_grad, real* restrict step_sizes, real* _slot2,
                              real** _extra_slots, const real* restrict scalars) noexcept nogil:
    cdef real lr_scale = scalars[<int> RPROP_LR_SCALE], eta_minus = scalars[<int> RPROP_ETA_MINUS]
    cdef real eta_plus = scalars[<int> RPROP_ETA_PLUS], min_step_size = scalars[<int> RPROP_MIN_STEP_SIZE]
    cdef real max_step_size = scalars[<int> RPROP_MAX_STEP_SIZE]
    cdef real zero = 0, one = 1, grad_value, sign, sign_product, step_size
    for i in range(count):
        grad_value = grad[i]
        sign = (one if grad_value > zero else zero) - (one if grad_value < zero else zero)
        sign_product = sign * previous_grad[i]
        step_size = step_sizes[i] * (
            eta_plus if sign_product > zero else eta_minus if sign_product < zero else one
        )
        step_sizes[i] = step_size = clamp(step_size, min_step_size, max_step_size)
        previous_grad[i] = zero if sign_product < zero else grad_value
        param[i] -= lr_scale * (zero if sign_product < zero else sign * step_size)


cdef void sweep_rprop(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> update_rprop[real], sweep, count, dtype_tag)


register_kernel("rprop", sweep_rprop[float], sweep_rprop[double], [_RpropScalar], slots="prev step_size")
