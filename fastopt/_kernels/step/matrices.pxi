# The elementwise passes before and after the matrix multiplications of Muon and SOAP.
#
# Only a step's last pass may write state, so that an interrupted step changes nothing. Earlier passes compute
# the new moments in registers, and the last pass computes them again. Calls adam.pxi, registry.pxi and
# sweep.pxi.

from ..common.plan cimport Sweep
from ..common.real cimport at_most, real, sqrt


cpdef enum _BlendScalar:
    BLEND_GRAD_WEIGHT
    BLEND_MOMENTUM_WEIGHT


cdef inline void blend_gradient(Py_ssize_t count, real* _param, const real* restrict grad, real* restrict out,
                                real* restrict velocity, real* _slot2, real** extra_slots,
                                const real* restrict scalars) noexcept nogil:
    """Write the gradient to `out`, blended with the momentum buffer if there is one, and sum its squares."""
    cdef real grad_weight = scalars[<int> BLEND_GRAD_WEIGHT]
    cdef real momentum_weight = scalars[<int> BLEND_MOMENTUM_WEIGHT]
    cdef real* squares = extra_slots[FIRST_SUMMAND]
    cdef real value
    for i in range(count):
        out[i] = value = grad_weight * grad[i] + momentum_weight * velocity[i] if velocity else grad[i]
        squares[i] = value * value


cdef void sweep_blend(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> blend_gradient[real], sweep, count, dtype_tag)


register_kernel("blend", sweep_blend[float], sweep_blend[double], [_BlendScalar], slots="out",
                inputs="momentum_buffer", sum_count=1)


cpdef enum _MuonScalar:
    MUON_STEP_SIZE
    MUON_MOMENTUM
    MUON_ONE_MINUS_MOMENTUM


cdef inline void update_muon(Py_ssize_t count, real* restrict param, const real* restrict grad,
                             real* restrict velocity, real* restrict direction, real* _slot2,
                             real** _extra_slots, const real* restrict scalars) noexcept nogil:
    cdef real step_size = scalars[<int> MUON_STEP_SIZE], momentum = scalars[<int> MUON_MOMENTUM]
    cdef real one_minus_momentum = scalars[<int> MUON_ONE_MINUS_MOMENTUM]
    for i in range(count):
        velocity[i] = momentum * velocity[i] + one_minus_momentum * grad[i]
        param[i] -= step_size * direction[i]


cdef void sweep_muon(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> update_muon[real], sweep, count, dtype_tag)


register_kernel("muon", sweep_muon[float], sweep_muon[double], [_MuonScalar], slots="momentum_buffer",
                inputs="direction")


cpdef enum _SoapScalar:
    SOAP_CEILING = MOMENT_EPS + 1


cdef inline void update_rotated_moments(real rotated_grad, real* exp_avg, real* exp_avg_sq,
                                        const real* scalars) noexcept nogil:
    cdef real beta1 = scalars[<int> MOMENT_BETA1], one_minus_beta1 = scalars[<int> MOMENT_ONE_MINUS_BETA1]
    cdef real beta2 = scalars[<int> MOMENT_BETA2], one_minus_beta2 = scalars[<int> MOMENT_ONE_MINUS_BETA2]
    cdef real ceiling = scalars[<int> SOAP_CEILING]
    exp_avg[0] = beta1 * exp_avg[0] + one_minus_beta1 * rotated_grad
    # A rotation can concentrate the whole norm in one element, whose square may then overflow.
    exp_avg_sq[0] = at_most(beta2 * exp_avg_sq[0] + one_minus_beta2 * rotated_grad * rotated_grad, ceiling)


cdef inline void run_soap_direction_loop(Py_ssize_t count, real* restrict out, const real* restrict exp_avg,
                                         const real* restrict exp_avg_sq, const real* restrict rotated_grad,
                                         const real* restrict scalars) noexcept nogil:
    cdef real eps = scalars[<int> MOMENT_EPS], first_moment, second_moment
    for i in range(count):
        first_moment, second_moment = exp_avg[i], exp_avg_sq[i]
        update_rotated_moments(rotated_grad[i], &first_moment, &second_moment, scalars)
        out[i] = first_moment / (sqrt(second_moment) + eps)


cdef inline void compute_soap_direction(Py_ssize_t count, real* _param, const real* _grad, real* out,
                                        real* exp_avg, real* exp_avg_sq, real** extra_slots,
                                        const real* restrict scalars) noexcept nogil:
    # The fourth slot must become an argument in order to be `restrict`.
    run_soap_direction_loop(count, out, exp_avg, exp_avg_sq, extra_slots[0], scalars)


cdef void sweep_soap_direction(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> compute_soap_direction[real], sweep, count, dtype_tag)


register_kernel("soap_direction", sweep_soap_direction[float], sweep_soap_direction[double],
                [_MomentScalar, _SoapScalar], slots="out", inputs="exp_avg exp_avg_sq rotated_grad")


cpdef enum _SoapUpdateScalar:
    SOAP_STEP_SIZE = SOAP_CEILING + 1


cdef inline void run_soap_loop(Py_ssize_t count, real* restrict param, real* restrict exp_avg,
                               real* restrict exp_avg_sq, const real* restrict rotated_grad,
                               const real* restrict direction, const real* restrict scalars) noexcept nogil:
    cdef real step_size = scalars[<int> SOAP_STEP_SIZE]
    for i in range(count):
        update_rotated_moments(rotated_grad[i], &exp_avg[i], &exp_avg_sq[i], scalars)
        param[i] -= step_size * direction[i]


cdef inline void update_soap(Py_ssize_t count, real* param, const real* _grad, real* exp_avg,
                             real* exp_avg_sq, real* rotated_grad, real** extra_slots,
                             const real* restrict scalars) noexcept nogil:
    run_soap_loop(count, param, exp_avg, exp_avg_sq, rotated_grad, extra_slots[0], scalars)


cdef void sweep_soap(const Sweep* sweep, Py_ssize_t count, real dtype_tag) noexcept nogil:
    sweep_with(<void*> update_soap[real], sweep, count, dtype_tag)


register_kernel("soap", sweep_soap[float], sweep_soap[double],
                [_MomentScalar, _SoapScalar, _SoapUpdateScalar], slots="exp_avg exp_avg_sq",
                inputs="rotated_grad direction")
