# Softmax cross-entropy and its gradient over one tile of rows.
#
# Each stage runs over all rows of the tile before the next starts, so rows with few classes still fill whole
# vectors. Calls elementary.pxi, reductions.pxi and elementwise.pxi.

from libc.math cimport NAN
from libc.string cimport memset

from ..common.real cimport real
from .loss_job cimport SOFTMAX_WITH_LABELS, LossJob


cdef enum:
    MAX_TILE_ROWS = 64
    SOFTMAX_TILE_SIZE = 2048  # elements, unless one row has more


cdef struct SoftmaxTile:
    # A row's loss is weight * (margin + target_sum * log1p(exp_sum_minus_one)).
    Py_ssize_t row_count
    Py_ssize_t class_count
    double[MAX_TILE_ROWS] weight
    double[MAX_TILE_ROWS] max_logit
    double[MAX_TILE_ROWS] margin  # sum(targets * (max_logit - logits))
    double[MAX_TILE_ROWS] target_sum
    double[MAX_TILE_ROWS] exp_sum_minus_one  # sum(exp(logits - max_logit)) - 1


cdef inline void exponentiate_logits(SoftmaxTile* tile, const real* logits,
                                     real* restrict grad) noexcept nogil:
    """Set `tile.max_logit`, and write exp(logits - max_logit) to `grad`."""
    cdef real[TILE_SIZE + LANES] maxima
    cdef Py_ssize_t size = tile.row_count * tile.class_count, start = 0, n
    for row in range(tile.row_count):
        tile.max_logit[row] = compute_max(tile.class_count, logits + row * tile.class_count)
    while start < size:
        n = min(<Py_ssize_t> TILE_SIZE, size - start)
        broadcast_rows(&maxima[0], tile.max_logit, 1, tile.class_count, start, n)
        for i in range(n):
            grad[start + i] = exp_nonpositive(logits[start + i] - maxima[i])
        start += n


cdef inline void scale_rows(const SoftmaxTile* tile, real* restrict grad,
                            const double* row_factors) noexcept nogil:
    cdef real[TILE_SIZE + LANES] factors
    cdef Py_ssize_t size = tile.row_count * tile.class_count, start = 0, n
    while start < size:
        n = min(<Py_ssize_t> TILE_SIZE, size - start)
        broadcast_rows(&factors[0], row_factors, 1, tile.class_count, start, n)
        for i in range(n):
            grad[start + i] *= factors[i]
        start += n


cdef inline void compare_with_labels(SoftmaxTile* tile, const real* logits, const double* labels,
                                     real* grad) noexcept nogil:
    """Turn the exponentials in `grad` into the gradient, and fill in the terms of the loss."""
    # The other classes are summed separately, which avoids cancellation for a confident, correct prediction.
    cdef Py_ssize_t[MAX_TILE_ROWS] label_index
    cdef double[MAX_TILE_ROWS] label_exp, other_exp_sum, factors
    cdef Py_ssize_t class_count = tile.class_count, row
    cdef bint is_valid
    for row in range(tile.row_count):
        is_valid = 0 <= labels[row] < class_count and labels[row] == <Py_ssize_t> labels[row]
        label_index[row] = row * class_count + (<Py_ssize_t> labels[row] if is_valid else 0)
        tile.margin[row] = tile.max_logit[row] - logits[label_index[row]] if is_valid else NAN
        label_exp[row], grad[label_index[row]] = grad[label_index[row]], 0
    for row in range(tile.row_count):
        other_exp_sum[row] = compute_sum(class_count, grad + row * class_count)
    for row in range(tile.row_count):
        factors[row] = tile.weight[row] / (label_exp[row] + other_exp_sum[row])
        tile.target_sum[row], tile.exp_sum_minus_one[row] = 1, (label_exp[row] - 1) + other_exp_sum[row]
    scale_rows(tile, grad, factors)
    for row in range(tile.row_count):
        grad[label_index[row]] = <real> (-other_exp_sum[row] * factors[row])


cdef inline void compare_with_probabilities(SoftmaxTile* tile, const real* logits, const real* targets,
                                            real* restrict grad) noexcept nogil:
    """Turn the exponentials in `grad` into the gradient, and fill in the terms of the loss."""
    cdef real[TILE_SIZE] margins
    cdef Py_ssize_t class_count = tile.class_count, row, start, end, n, i
    cdef real max_logit, factor, weight, target
    for row in range(tile.row_count):
        start, end = row * class_count, (row + 1) * class_count
        exp_sum = compute_sum(class_count, grad + start)
        tile.target_sum[row] = compute_sum(class_count, targets + start)
        tile.margin[row], tile.exp_sum_minus_one[row] = 0, exp_sum - 1
        max_logit, weight = <real> tile.max_logit[row], <real> tile.weight[row]
        factor = <real> (tile.target_sum[row] / exp_sum)
        while start < end:
            n = min(<Py_ssize_t> TILE_SIZE, end - start)
            for i in range(n):
                target = targets[start + i]
                margins[i] = nan_unless_probability(
                    target, apply_weight(target, max_logit - logits[start + i])
                )
                grad[start + i] = (grad[start + i] * factor - target) * weight
            tile.margin[row] += sum_block(n, &margins[0])
            start += n


cdef double evaluate_softmax_tile(const LossJob* job, real* full_grad, Py_ssize_t first_row,
                                  Py_ssize_t row_count) noexcept nogil:
    """Write the gradient of the `row_count` rows from `first_row`, and return their loss."""
    cdef Py_ssize_t start = first_row * job.row_size, row
    cdef const real* logits = <const real*> job.outputs + start
    cdef real* grad = full_grad + start
    cdef double[MAX_TILE_ROWS] losses
    cdef SoftmaxTile tile
    tile.row_count, tile.class_count = row_count, job.row_size
    for row in range(row_count):
        tile.weight[row] = job.weights[first_row + row] * job.scale if job.weights else job.scale
    exponentiate_logits(&tile, logits, grad)
    if job.kind == SOFTMAX_WITH_LABELS:
        compare_with_labels(&tile, logits, <const double*> job.targets + first_row, grad)
    else:
        compare_with_probabilities(&tile, logits, <const real*> job.targets + start, grad)
    for row in range(row_count):
        loss = tile.margin[row] + tile.target_sum[row] * log1p_nonnegative(tile.exp_sum_minus_one[row])
        losses[row] = apply_weight(tile.weight[row], job.max_loss if loss > job.max_loss else loss)
    for row in range(row_count):
        if tile.weight[row] == 0:
            memset(grad + row * job.row_size, 0, job.row_size * sizeof(real))
    return sum_block(row_count, &losses[0])
