# The description of one loss evaluation, shared with compiled code that calls the loss kernels directly.

cdef enum LossKind:
    SQUARED_ERROR
    BINARY_CROSS_ENTROPY
    SOFTMAX_WITH_LABELS
    SOFTMAX_WITH_PROBABILITIES
    LOSS_KIND_COUNT


cdef struct LossJob:
    # All arrays are C-contiguous. `outputs`, `grad` and `targets` other than labels have the same dtype.
    LossKind kind
    bint is_f64
    Py_ssize_t row_count
    Py_ssize_t row_size  # the number of classes, or of elements that share one weight
    const void* outputs  # (row_count, row_size)
    const void* targets  # (row_count, row_size), or float64 labels of shape (row_count,)
    const double* weights  # (row_count,) or NULL
    double scale  # multiplies the loss and the gradient
    double max_loss  # limits the cross-entropy of each row (softmax) or element, but not its gradient
    void* grad  # (row_count, row_size)


# The type of a loss module's EVALUATE_RANGE. It writes the gradient of `count` rows (softmax) or elements
# (other losses) from `start` on the calling thread, and returns their loss: NaN if a target is invalid.
ctypedef double (*EvaluateRange)(const LossJob* job, Py_ssize_t start, Py_ssize_t count) noexcept nogil


cdef inline bint is_softmax(LossKind kind) noexcept nogil:
    return kind >= SOFTMAX_WITH_LABELS
