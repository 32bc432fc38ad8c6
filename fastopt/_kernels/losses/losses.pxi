# The entry points of the losses. Each SIMD level compiles this file once.
#
# Validation is compiled too, since Python would take longer than the loss of a small batch. The argument
# `errors` is the module fastopt._core.loss_errors, which converts unusual input and builds the exceptions.

cimport numpy as cnp
from libc.math cimport INFINITY, isnan
from numpy cimport ndarray

from .loss_job cimport *

cnp.import_array()

include "../common/elementary.pxi"
include "reductions.pxi"
include "elementwise.pxi"
include "softmax.pxi"
include "chunks.pxi"
include "transpose.pxi"


def mean_squared_error(predictions, targets, sample_weight, reduction, errors):
    return evaluate_elementwise(
        SQUARED_ERROR, "predictions", predictions, targets, sample_weight, reduction, errors
    )


def binary_cross_entropy(logits, targets, sample_weight, reduction, errors):
    return evaluate_elementwise(
        BINARY_CROSS_ENTROPY, "logits", logits, targets, sample_weight, reduction, errors
    )


def softmax_cross_entropy(logits, targets, sample_weight, reduction, errors):
    cdef ndarray outputs = to_output_array(logits, "logits", errors), weights = None
    cdef ndarray target_array = to_array(targets, "targets", errors)
    cdef int row_ndim = outputs.ndim - 1
    if row_ndim < 0 or outputs.shape[row_ndim] == 0:
        raise errors.make_class_axis_error(outputs)
    if target_array.ndim < row_ndim or not is_shape_prefix(target_array, outputs):
        raise errors.make_class_target_shape_error(outputs, target_array)
    if sample_weight is not None:
        weights = to_array(sample_weight, "sample_weight", errors)
        if weights.ndim != row_ndim or not is_shape_prefix(weights, outputs):
            raise errors.make_weight_shape_error(weights, outputs, [row_ndim])
    kind = SOFTMAX_WITH_LABELS if target_array.ndim == row_ndim else SOFTMAX_WITH_PROBABILITIES
    return evaluate_loss(kind, outputs, target_array, weights, row_ndim, reduction, errors)


cdef tuple evaluate_elementwise(LossKind kind, str name, values, targets, sample_weight, reduction, errors):
    cdef ndarray outputs = to_output_array(values, name, errors), weights = None
    cdef ndarray target_array = to_array(targets, "targets", errors)
    if not cnp.PyArray_SAMESHAPE(outputs, target_array):
        raise errors.make_target_shape_error(name, outputs, target_array)
    if sample_weight is not None:
        weights = to_array(sample_weight, "sample_weight", errors)
        if not is_shape_prefix(weights, outputs):
            raise errors.make_weight_shape_error(weights, outputs, range(1, outputs.ndim + 1))
    cdef int row_ndim = 0 if weights is None else weights.ndim
    return evaluate_loss(kind, outputs, target_array, weights, row_ndim, reduction, errors)


cdef inline bint is_shape_prefix(ndarray array, ndarray other) noexcept:
    """Return whether `array.shape == other.shape[:array.ndim]`."""
    return array.ndim <= other.ndim and cnp.PyArray_CompareLists(array.shape, other.shape, array.ndim)


cdef inline ndarray to_array(value, str name, errors):
    if type(value) is ndarray and cnp.PyArray_TYPE(<ndarray> value) <= cnp.NPY_DOUBLE:
        return <ndarray> value
    return errors.to_real_array(value, name)


cdef inline ndarray to_contiguous(ndarray array, int dtype):
    if cnp.PyArray_TYPE(array) == dtype and cnp.PyArray_ISCARRAY_RO(array):
        return array
    if cnp.PyArray_TYPE(array) == dtype and array.ndim == 2 and cnp.PyArray_ISFARRAY_RO(array):
        return copy_to_c_order(array)
    return cnp.PyArray_FROM_OTF(array, dtype, cnp.NPY_ARRAY_CARRAY_RO | cnp.NPY_ARRAY_FORCECAST)


cdef inline ndarray to_output_array(value, str name, errors):
    """Return a C-contiguous array: float32 for float32 or float16 input, and otherwise float64."""
    cdef ndarray array = to_array(value, name, errors)
    cdef bint is_f32 = cnp.PyArray_TYPE(array) in (cnp.NPY_FLOAT, cnp.NPY_FLOAT16)
    return to_contiguous(array, cnp.NPY_FLOAT if is_f32 else cnp.NPY_DOUBLE)


cdef tuple evaluate_loss(LossKind kind, ndarray outputs, ndarray targets, ndarray weights, int row_ndim,
                         reduction, errors):
    """Return `(loss, grad)`. The first `row_ndim` axes of `outputs` index the rows of the LossJob."""
    cdef int dtype = cnp.PyArray_TYPE(outputs)
    cdef int target_dtype = cnp.NPY_DOUBLE if kind == SOFTMAX_WITH_LABELS else dtype
    cdef ndarray cast_targets = to_contiguous(targets, target_dtype)
    cdef ndarray grad = cnp.PyArray_EMPTY(outputs.ndim, outputs.shape, dtype, False)
    cdef LossJob job = LossJob(
        kind=kind, is_f64=dtype == cnp.NPY_DOUBLE,
        row_count=cnp.PyArray_MultiplyList(outputs.shape, row_ndim),
        row_size=cnp.PyArray_MultiplyList(outputs.shape + row_ndim, outputs.ndim - row_ndim),
        outputs=outputs.data, targets=cast_targets.data, weights=NULL, scale=1, grad=grad.data,
        max_loss=INFINITY,
    )
    cdef double total_weight = job.row_count
    if weights is not None:
        weights = to_contiguous(weights, cnp.NPY_DOUBLE)
        job.weights, total_weight = <const double*> weights.data, sum_weights(weights, errors)
    if reduction == "mean":
        total_weight *= 1 if is_softmax(kind) else job.row_size
        job.scale = 1 / total_weight if total_weight else 0
    elif reduction != "sum":
        raise errors.make_reduction_error(reduction)
    cdef double loss = run_loss_job(&job) if cnp.PyArray_SIZE(outputs) else 0
    if isnan(loss):  # An invalid target raises. A NaN that comes from the outputs is returned.
        if kind == SOFTMAX_WITH_LABELS:
            errors.check_labels(targets, weights, job.row_size)
        elif kind == SQUARED_ERROR:
            errors.check_not_nan(targets, weights)
        else:
            errors.check_probabilities(targets, weights)
    return loss, grad


cdef double sum_weights(ndarray weights, errors) except -1:
    """Return the sum of contiguous float64 weights, or raise if one is negative or the sum is not finite."""
    cdef const double* values = <const double*> weights.data
    cdef Py_ssize_t n = cnp.PyArray_SIZE(weights), negative_count = 0
    for i in range(n):
        negative_count += values[i] < 0
    cdef double total = compute_sum(n, values)
    if negative_count or not total < INFINITY:
        raise errors.make_weight_value_error(weights)
    return total
