# `Network`: the buffers of an MLP's passes, and their Python interface.
#
# fastopt.nn validates and converts the user's input. The checks here only guarantee memory safety.
# Calls network_passes.pxi.

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t
from numpy cimport ndarray

from ..common.machine cimport CACHE_LINE
from ..common.plan cimport round_up
from ..losses.loss_job cimport *

LOSS_KINDS = {
    "mean_squared_error": SQUARED_ERROR,
    "binary_cross_entropy": BINARY_CROSS_ENTROPY,
    "softmax_cross_entropy": SOFTMAX_WITH_PROBABILITIES,
}


@cython.final
cdef class Network:
    """An MLP over fixed arrays. dense_baseline.pyi describes the methods."""

    cdef NetworkPlan plan
    cdef readonly list inputs, output_grads
    cdef readonly ndarray outputs, input_grads, losses
    cdef public uint64_t dropout_step
    cdef list keep_alive
    cdef ndarray arena
    cdef Py_ssize_t arena_offset
    cdef int dtype
    cdef uint64_t seed
    cdef Py_ssize_t max_batch_size, row_count, data_row_count
    cdef const Py_ssize_t* row_indices

    def __cinit__(self, list params, int activation, Py_ssize_t max_batch_size, double dropout=0,
                  uint64_t seed=0):
        cdef NetworkPlan* plan = &self.plan
        cdef Layer* layer
        cdef ndarray weights = params[0]
        cdef bint needs_derivatives = dropout or activation > RELU
        self.dtype, self.max_batch_size, self.seed = cnp.PyArray_TYPE(weights), max_batch_size, seed
        if self.dtype not in (cnp.NPY_FLOAT, cnp.NPY_DOUBLE) or len(params) % 2 or max_batch_size < 1:
            raise ValueError("a network needs pairs of float32 or float64 arrays, and max_batch_size >= 1")
        plan.layers = <Layer*> PyMem_Calloc(len(params) // 2, sizeof(Layer))
        if plan.layers == NULL:
            raise MemoryError
        plan.layer_count, plan.is_f64 = len(params) // 2, self.dtype == cnp.NPY_DOUBLE
        plan.activation, plan.dropout = <Activation> activation, dropout
        self.keep_alive, self.inputs, self.output_grads = params.copy(), [], []
        cdef Py_ssize_t unit_count = weights.shape[0]
        for index in range(plan.layer_count):
            layer, weights = &plan.layers[index], params[2 * index]
            if not is_matrix(weights, self.dtype) or not cnp.PyArray_SIZE(weights):
                raise ValueError(f"params[{2 * index}] is not an aligned matrix of the network's dtype")
            layer.weights = weights.data
            layer.input_count, layer.output_count = weights.shape[0], weights.shape[1]
            layer.weight_row_stride = weights.strides[0] // cnp.PyArray_ITEMSIZE(weights)
            layer.weight_column_stride = weights.strides[1] // cnp.PyArray_ITEMSIZE(weights)
            layer.bias = get_contiguous_data(params[2 * index + 1], self.dtype, 1, &weights.shape[1])
            if not layer.bias or (index and layer.input_count != plan.layers[index - 1].output_count):
                raise ValueError(f"layer {index} has a bias or an input count that does not fit")
            plan.weight_bytes += cnp.PyArray_NBYTES(weights)
            unit_count += layer.output_count * (2 + needs_derivatives)
        # malloc would return many smaller buffers to the system, and each epoch would fault them in again.
        self.reserve(max_batch_size * unit_count * (8 if plan.is_f64 else 4) + 2 * len(params) * CACHE_LINE)
        for index in range(plan.layer_count):
            layer = &plan.layers[index]
            self.inputs.append(self.outputs if index else self.allocate(max_batch_size, layer.input_count))
            self.outputs = self.allocate(max_batch_size, layer.output_count)
            layer.inputs, layer.outputs = (<ndarray> self.inputs[index]).data, self.outputs.data
            if needs_derivatives and index + 1 < plan.layer_count:
                layer.derivatives = self.allocate(max_batch_size, layer.output_count).data
            self.output_grads.append(self.allocate(max_batch_size, layer.output_count))
            layer.output_grads = (<ndarray> self.output_grads[index]).data
            layer.input_grads = plan.layers[index - 1].output_grads if index else NULL

    def __dealloc__(self):
        PyMem_Free(self.plan.layers)

    cdef reserve(self, cnp.npy_intp size):
        """Start a new arena with room for `size` bytes."""
        size += CACHE_LINE
        self.arena = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, False)
        self.arena_offset = -<size_t> self.arena.data % CACHE_LINE

    cdef ndarray allocate(self, Py_ssize_t row_count, Py_ssize_t column_count, int dtype=cnp.NPY_NOTYPE):
        """Return an uninitialized matrix that starts on a cache line and lives as long as the network."""
        cdef cnp.npy_intp[2] shape = [row_count, column_count]
        dtype = self.dtype if dtype == cnp.NPY_NOTYPE else dtype
        cdef Py_ssize_t itemsize = 4 if dtype == cnp.NPY_FLOAT else 8
        cdef Py_ssize_t size = round_up(row_count * column_count * itemsize, CACHE_LINE)
        if self.arena_offset + size > self.arena.shape[0]:
            self.reserve(size)
        cdef char* data = self.arena.data + self.arena_offset
        cdef ndarray matrix = cnp.PyArray_SimpleNewFromData(2, shape, dtype, data)
        cnp.set_array_base(matrix, self.arena)
        self.arena_offset += size
        self.keep_alive.append(matrix)
        return matrix

    def set_features(self, ndarray features not None):
        cdef DataMatrix description = describe_data(features)
        if description.column_count != self.plan.layers[0].input_count or self.plan.features.data:
            raise ValueError("features can be set once, with one column for each input")
        self.plan.features, self.data_row_count = description, features.shape[0]
        self.keep_alive.append(features)

    def set_loss(self, LossKind kind, size_t evaluate_range, ndarray targets not None, ndarray sample_weights,
                 double gradient_scale=1, double loss_scale=1, double max_loss=INFINITY):
        cdef NetworkPlan* plan = &self.plan
        cdef const Layer* last_layer = &plan.layers[plan.layer_count - 1]
        cdef bint has_labels = is_softmax(kind) and targets.ndim == 1
        cdef Py_ssize_t width = last_layer.output_count, target_width = 1 if has_labels else width
        cdef int target_dtype = cnp.NPY_DOUBLE if has_labels else self.dtype
        plan.evaluate_loss = NULL
        plan.targets = describe_data(targets)
        if plan.targets.column_count != target_width or targets.shape[0] != self.data_row_count:
            raise ValueError("targets must match the features' rows and the network's outputs")
        plan.loss_job = LossJob(
            kind=SOFTMAX_WITH_LABELS if has_labels else kind, is_f64=plan.is_f64, row_count=0, row_size=width,
            outputs=last_layer.outputs, weights=NULL, scale=0, grad=last_layer.output_grads,
            targets=self.allocate(self.max_batch_size, target_width, target_dtype).data, max_loss=max_loss,
        )
        if sample_weights is not None:
            plan.sample_weights = describe_data(sample_weights)
            if sample_weights.ndim != 1 or sample_weights.shape[0] != self.data_row_count:
                raise ValueError("sample_weights must have one element for each row")
            plan.loss_job.weights = <double*> self.allocate(self.max_batch_size, 1, cnp.NPY_DOUBLE).data
        plan.gradient_scale, plan.loss_scale = gradient_scale / (1 if is_softmax(kind) else width), loss_scale
        plan.evaluate_loss = <EvaluateRange> evaluate_range
        self.keep_alive += (targets, sample_weights)

    def set_l2_penalty(self, double penalty, bint adds_gradient):
        cdef Layer* layer
        for index in range(self.plan.layer_count):
            layer = &self.plan.layers[index]
            if not cnp.PyArray_IS_C_CONTIGUOUS(<ndarray> self.keep_alive[2 * index]):
                raise ValueError(f"an L2 penalty requires C-contiguous weights, unlike params[{2 * index}]")
            if not self.plan.grads or (adds_gradient and layer.weight_grad_offset < 0):
                raise ValueError("the gradient of an L2 penalty requires allocated weight gradients")
            layer.column_squares = self.allocate(1, layer.output_count).data
        self.plan.l2_penalty, self.plan.adds_penalty_gradient = penalty, adds_gradient

    @property
    def squared_weight_sum(self):
        if not self.plan.l2_penalty:
            return 0.0
        if self.plan.is_f64:
            return sum_squared_weights[double](&self.plan, 0)
        return sum_squared_weights[float](&self.plan, 0)

    def set_rows(self, ndarray indices):
        if indices is None:
            indices = cnp.PyArray_Arange(0, self.data_row_count, 1, cnp.NPY_INTP)
        else:
            indices = np.array(indices, np.intp, ndmin=1, ndmax=1)  # No other thread can change a copy.
        cdef const Py_ssize_t* rows = <const Py_ssize_t*> indices.data
        cdef bint is_invalid = False
        for position in range(indices.shape[0]):
            is_invalid |= <size_t> rows[position] >= <size_t> self.data_row_count
        if is_invalid:
            raise IndexError(f"indices must be in range({self.data_row_count})")
        cdef cnp.npy_intp batch_count = divide_up(indices.shape[0], self.max_batch_size)
        self.losses = cnp.PyArray_ZEROS(1, &batch_count, cnp.NPY_DOUBLE, False)
        self.keep_alive.append(indices)
        self.row_indices, self.row_count = rows, indices.shape[0]

    def allocate_grads(self, Py_ssize_t min_factored_size=0, bint with_input_grads=False):
        cdef NetworkPlan* plan = &self.plan
        cdef Layer* layer
        cdef int block_count = count_row_blocks(plan, self.max_batch_size)
        cdef Py_ssize_t size, line_size = CACHE_LINE // (8 if plan.is_f64 else 4)
        cdef list grads = []
        plan.grads, plan.grad_size, plan.l2_penalty = NULL, 0, 0
        for index in range(plan.layer_count):
            layer = &plan.layers[index]
            size = layer.input_count * layer.output_count
            # A product of factors would not be summed in the order of several row blocks.
            if block_count == 1 and 0 < min_factored_size <= size:
                layer.weight_grad_offset = -1
            else:
                layer.weight_grad_offset = plan.grad_size
                plan.grad_size += round_up(size, line_size)
            layer.bias_grad_offset = plan.grad_size
            plan.grad_size += round_up(layer.output_count, line_size)
        cdef ndarray buffer = self.allocate(block_count, plan.grad_size), flat_grads = buffer[0]
        for index in range(plan.layer_count):
            layer, weight_grads = &plan.layers[index], None
            if layer.weight_grad_offset >= 0:
                size = layer.input_count * layer.output_count
                weight_grads = flat_grads[layer.weight_grad_offset:layer.weight_grad_offset + size]
                weight_grads = weight_grads.reshape(layer.input_count, layer.output_count)
            offset = layer.bias_grad_offset
            grads += (weight_grads, flat_grads[offset:offset + layer.output_count])
        plan.grads = buffer.data
        if with_input_grads:
            self.input_grads = self.allocate(self.max_batch_size, self.plan.layers[0].input_count)
            self.plan.layers[0].input_grads = self.input_grads.data
        return grads

    def run_batches(self, Py_ssize_t start, Py_ssize_t stop, bint forward, bint loss, bint backward):
        cdef int passes = FORWARD * forward | LOSS * loss | BACKWARD * backward
        self.check_batches(start, stop, passes)
        with nogil:
            while start < stop and run_batch(self, start, passes):
                start += 1
        return start

    def get_gradient_callback(self, Py_ssize_t start, Py_ssize_t stop):
        self.check_batches(start, stop, FORWARD | LOSS | BACKWARD)
        return <size_t> compute_batch_gradients, <size_t> <void*> self

    cdef int check_batches(self, Py_ssize_t start, Py_ssize_t stop, int passes) except -1:
        if self.losses is None or not 0 <= start <= stop <= self.losses.shape[0]:
            raise IndexError(f"the batches {start} to {stop} are not among the rows of set_rows")
        if (passes & LOSS and not self.plan.evaluate_loss) or (passes & BACKWARD and not self.plan.grads):
            raise RuntimeError("the loss requires set_loss, and the backward pass requires allocate_grads")
        return 0


cdef bint run_batch(Network network, Py_ssize_t batch_index, int passes) noexcept nogil:
    """Run `passes` over one batch, store its loss, and return whether its features were finite."""
    cdef NetworkPlan* plan = &network.plan
    cdef Py_ssize_t offset = batch_index * network.max_batch_size
    plan.indices = network.row_indices + offset
    plan.batch_size = min(network.row_count - offset, network.max_batch_size)
    plan.dropout_key = derive_key(derive_key(0, network.seed), network.dropout_step + batch_index)
    (<double*> network.losses.data)[batch_index] = run_passes(plan, passes)
    return not plan.has_nonfinite_features


cdef bint compute_batch_gradients(void* network, Py_ssize_t batch_index) noexcept nogil:
    return run_batch(<Network> network, batch_index, FORWARD | LOSS | BACKWARD)
