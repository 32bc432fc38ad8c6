# Kernels that divide the gradient by a root of its squares: Adagrad, RMSprop and Adadelta.
#
# Libraries add eps either inside or outside the square root. Adagrad and RMSprop add both `inner_eps` and
# `outer_eps`, one of which is zero, so that neither needs a branch. Calls registry.pxi and sweep.pxi.

from ..common.plan cimport Sweep
from ..common.real cimport at_least, at_most, real, sqrt


cpdef enum _AdagradScalar:
    ADAGRAD_STEP_SIZE
    ADAGRAD_INNER_EPS
    ADAGRAD_OUTER_EPS
    ADAGRAD_CEILING


cdef inline void update_adagrad(Py_ssize_t count, real* restrict param, const real* restrict grad,
                                real* restrict square_sum, real* _slot1, real* _slot2, real** _extra_slots,
                                const real* restrict scalars) noexcept nogil:
    cdef real step_size = scalars[<int> ADAGRAD_STEP_SIZE], inner_eps = scalars[<int> ADAGRAD_INNER_EPS]
    cdef real outer_eps = scalars[<int> ADAGRAD_OUTER_EPS], ceiling = scalars[<int> ADAGRAD_CEILING]
    for i in range(count):
        square_sum[i] = at_most(square_sum[i] + grad[i] * grad[i], ceiling)
        param[i] -= step_size * (grad[i] / (sqrt(square_sum[i] + inner_eps) + outer_eps))


cdef void sweep_adagrad(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> update_adagrad[real], sweep, count, dtype_tag)


register_kernel("adagrad", sweep_adagrad[float], sweep_adagrad[double], [_AdagradScalar], slots="sum")


cpdef enum _RmspropScalar:
    RMSPROP_STEP_SIZE
    RMSPROP_INNER_EPS
    RMSPROP_OUTER_EPS
    RMSPROP_ALPHA
    RMSPROP_ONE_MINUS_ALPHA
    RMSPROP_MOMENTUM
    RMSPROP_STATE_PRECISION


cdef inline void run_rmsprop_loop(Py_ssize_t count, real* restrict param, const real* restrict grad,
                                  real* restrict square_avg, real* restrict grad_avg, real* restrict velocity,
                                  const real* scalars) noexcept nogil:
    cdef real step_size = scalars[<int> RMSPROP_STEP_SIZE], inner_eps = scalars[<int> RMSPROP_INNER_EPS]
    cdef real outer_eps = scalars[<int> RMSPROP_OUTER_EPS], alpha = scalars[<int> RMSPROP_ALPHA]
    cdef real one_minus_alpha = scalars[<int> RMSPROP_ONE_MINUS_ALPHA]
    cdef real momentum = scalars[<int> RMSPROP_MOMENTUM]
    cdef real state_precision = scalars[<int> RMSPROP_STATE_PRECISION]
    cdef real variance, direction
    for i in range(count):
        square_avg[i] = variance = alpha * square_avg[i] + one_minus_alpha * grad[i] * grad[i]
        if grad_avg:
            grad_avg[i] += one_minus_alpha * (grad[i] - grad_avg[i])
            variance = at_least(variance - grad_avg[i] * grad_avg[i], state_precision * variance)
        direction = grad[i] / (sqrt(variance + inner_eps) + outer_eps)
        if velocity:
            velocity[i] = direction = momentum * velocity[i] + direction
        param[i] -= step_size * direction


cdef inline void update_rmsprop(Py_ssize_t count, real* param, const real* grad, real* square_avg,
                                real* grad_avg, real* velocity, real** _extra_slots,
                                const real* restrict scalars) noexcept nogil:
    # clang does not hoist two branches out of one loop, which would then stay scalar on SSE2 and NEON.
    if grad_avg and velocity:
        run_rmsprop_loop(count, param, grad, square_avg, grad_avg, velocity, scalars)
    elif grad_avg:
        run_rmsprop_loop(count, param, grad, square_avg, grad_avg, <real*> NULL, scalars)
    elif velocity:
        run_rmsprop_loop(count, param, grad, square_avg, <real*> NULL, velocity, scalars)
    else:
        run_rmsprop_loop(count, param, grad, square_avg, <real*> NULL, <real*> NULL, scalars)


cdef void sweep_rmsprop(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> update_rmsprop[real], sweep, count, dtype_tag)


register_kernel("rmsprop", sweep_rmsprop[float], sweep_rmsprop[double], [_RmspropScalar],
                slots="square_avg grad_avg momentum_buffer")


cpdef enum _AdadeltaScalar:
    ADADELTA_STEP_SIZE
    ADADELTA_RHO
    ADADELTA_ONE_MINUS_RHO
    ADADELTA_EPS


cdef inline void update_adadelta(Py_ssize_t count, real* restrict param, const real* restrict grad,
                                 real* restrict square_avg, real* restrict acc_delta, real* _slot2,
                                 real** _extra_slots, const real* restrict scalars) noexcept nogil:
    cdef real step_size = scalars[<int> ADADELTA_STEP_SIZE], rho = scalars[<int> ADADELTA_RHO]
    cdef real one_minus_rho = scalars[<int> ADADELTA_ONE_MINUS_RHO], eps = scalars[<int> ADADELTA_EPS]
    cdef real delta
    for i in range(count):
        square_avg[i] = rho * square_avg[i] + one_minus_rho * grad[i] * grad[i]
        delta = sqrt(acc_delta[i] + eps) / sqrt(square_avg[i] + eps) * grad[i]
        acc_delta[i] = rho * acc_delta[i] + one_minus_rho * delta * delta
        param[i] -= step_size * delta


cdef void sweep_adadelta(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> update_adadelta[real], sweep, count, dtype_tag)


register_kernel("adadelta", sweep_adadelta[float], sweep_adadelta[double], [_AdadeltaScalar],
                slots="square_avg acc_delta")
