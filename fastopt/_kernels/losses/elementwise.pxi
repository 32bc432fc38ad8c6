# Squared error and binary cross-entropy, with their gradients, over one tile of elements.
#
# A tile's temporaries stay in L1, so a loss can use several simple loops that each vectorise. No loop
# branches on the data: an invalid target makes the loss NaN, and the caller then finds the cause.
# Calls elementary.pxi and reductions.pxi.

from libc.math cimport NAN

from ..common.real cimport clamp, fabs, real
from .loss_job cimport SQUARED_ERROR, LossJob


cdef enum:
    TILE_SIZE = 512  # elements


cdef inline real nan_unless_probability(real target, real value) noexcept nogil:
    return value if clamp(target, <real> 0, <real> 1) == target else <real> NAN


cdef inline real apply_weight(real weight, real value) noexcept nogil:
    """Return weight * value, or 0 if `weight` is 0, even if `value` is not finite."""
    return <real> 0 if weight == <real> 0 else weight * value


cdef inline void broadcast_rows(real* restrict out, const double* row_values, double factor,
                                Py_ssize_t row_size, Py_ssize_t start, Py_ssize_t n) noexcept nogil:
    """Set out[i] to factor * row_values[(start + i) // row_size]. `out` needs LANES elements of padding."""
    cdef Py_ssize_t row = start // row_size, offset = 0, row_end, lane
    cdef real value
    if row_size == 1:
        for row in range(n):
            out[row] = <real> (row_values[start + row] * factor)
        return
    while offset < n:
        row_end, value = min((row + 1) * row_size - start, n), <real> (row_values[row] * factor)
        while offset < row_end:
            for lane in range(LANES):
                out[offset + lane] = value
            offset += LANES
        offset, row = row_end, row + 1


cdef inline real compute_squared_error(real output, real target, real* grad, real scale) noexcept nogil:
    grad[0] = (output - target) * (scale + scale)
    return (output - target) * (output - target)


cdef inline real sum_squared_errors(Py_ssize_t n, const real* outputs, const real* targets,
                                    real* restrict grad, real scale) noexcept nogil:
    # The sum is fused in, since a second loop would cost as much as the arithmetic.
    cdef real[LANES] lanes
    cdef Py_ssize_t block, lane, i
    cdef real tail = 0
    for lane in range(LANES):
        lanes[lane] = 0
    for block in range(n // LANES):
        for lane in range(LANES):
            i = block * LANES + lane
            lanes[lane] += compute_squared_error(outputs[i], targets[i], &grad[i], scale)
    for i in range(n - n % LANES, n):
        tail += compute_squared_error(outputs[i], targets[i], &grad[i], scale)
    return sum_block(LANES, &lanes[0]) + tail


cdef inline void compute_binary_losses(Py_ssize_t n, const real* logits, const real* targets,
                                       real* restrict losses, real* restrict grad, real scale,
                                       real max_loss) noexcept nogil:
    # `odds` and `target` belong to the class that the logit makes less likely, so that nothing overflows or
    # cancels.
    cdef real zero = 0, one = 1, odds, target, loss
    for i in range(n):
        losses[i] = exp_nonpositive(-fabs(logits[i]))
    for i in range(n):
        odds, target = losses[i], (one - targets[i] if logits[i] > zero else targets[i])
        loss = apply_weight(target, fabs(logits[i])) + log1p_nonnegative(odds)
        losses[i] = nan_unless_probability(targets[i], max_loss if loss > max_loss else loss)
        grad[i] = (target - odds / (one + odds)) * (scale if logits[i] > zero else -scale)


cdef double evaluate_elementwise_tile(const LossJob* job, real* full_grad, Py_ssize_t start,
                                      Py_ssize_t n) noexcept nogil:
    """Write the gradient of the `n` elements from `start`, and return their loss."""
    cdef real[TILE_SIZE + LANES] losses, weights
    cdef const real* outputs = <const real*> job.outputs + start
    cdef const real* targets = <const real*> job.targets + start
    cdef real* grad = full_grad + start
    cdef real scale = 1 if job.weights else job.scale
    if job.kind == SQUARED_ERROR:
        if not job.weights:
            return sum_squared_errors(n, outputs, targets, grad, scale) * job.scale
        for i in range(n):
            losses[i] = compute_squared_error(outputs[i], targets[i], &grad[i], scale)
    else:
        compute_binary_losses(n, outputs, targets, &losses[0], grad, scale, <real> job.max_loss)
    if job.weights:
        broadcast_rows(&weights[0], job.weights, job.scale, job.row_size, start, n)
        for i in range(n):
            losses[i], grad[i] = apply_weight(weights[i], losses[i]), apply_weight(weights[i], grad[i])
    return sum_block(n, &losses[0]) * (1 if job.weights else job.scale)
