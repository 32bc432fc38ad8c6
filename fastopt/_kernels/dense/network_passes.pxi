# The forward and backward passes of an MLP over one batch, without the GIL.
#
# A small network's matmuls are too short to divide among threads, and its activations are larger than its
# weights. The batch is therefore cut into row blocks. One thread takes a block through gathering, all layers,
# the loss and the backward pass, so only weights and partial gradients move between cores. The cut depends on
# the shapes alone, so the thread count changes no bit. A batch that is not cut divides each matmul instead.
# Calls activations.pxi, gather.pxi and layer.pxi.

from libc.math cimport frexp
from libc.stdint cimport uint64_t
from libc.string cimport memset

from ..common.atomics cimport atomic_swap
from ..common.counter_hash cimport derive_key
from ..common.loops cimport get_thread_scratch
from ..common.plan cimport Product
from ..common.real cimport real
from ..losses.loss_job cimport SOFTMAX_WITH_LABELS, EvaluateRange, LossJob, is_softmax
from ..pool.autotuner cimport MIN_COST_PER_THREAD, AutotunersBySize, ThreadCountAutotuner, begin_run, end_run
from ..pool.fastopt_pool cimport keep_workers_spinning, run_parallel


cdef enum:
    MIN_BLOCK_ROWS = 96  # Each block packs the weights and stores a gradient, which this many rows repay.
    MAX_BLOCK_COUNT = 16
    MAX_BLOCKED_WEIGHT_BYTES = 1048576
    REDUCTION_CHUNK = 8192  # elements
    COLUMN_BLOCK = 64


cdef enum Pass:  # bits
    FORWARD = 1  # including the gather
    LOSS = 2
    BACKWARD = 4


cdef struct Layer:
    Py_ssize_t input_count
    Py_ssize_t output_count
    const void* weights  # (input_count, output_count)
    Py_ssize_t weight_row_stride  # in elements, as is weight_column_stride
    Py_ssize_t weight_column_stride
    const void* bias  # (output_count,)
    # The buffers are C-contiguous. A layer's `inputs` and `input_grads` are the previous layer's outputs.
    void* inputs  # (max_batch_size, input_count)
    void* input_grads  # likewise; NULL if not needed
    void* outputs  # (max_batch_size, output_count), as are the next two
    void* output_grads  # with respect to the pre-activations
    void* derivatives  # NULL if the matmul's epilogue applies the activation
    void* column_squares  # (output_count,), of the weights; NULL without an L2 penalty
    # Offsets into NetworkPlan.grads, in elements.
    Py_ssize_t weight_grad_offset  # -1 if the optimizer step computes that gradient from its factors
    Py_ssize_t bias_grad_offset


cdef struct NetworkPlan:
    Layer* layers
    Py_ssize_t layer_count
    Py_ssize_t weight_bytes
    bint is_f64
    Activation activation
    double dropout
    uint64_t dropout_key  # for this batch
    DataMatrix features
    DataMatrix targets
    DataMatrix sample_weights  # `data` is NULL without them.
    EvaluateRange evaluate_loss
    LossJob loss_job  # over the gathered targets and sample weights
    double l2_penalty  # The loss gains l2_penalty / 2 * sum(weights²) / the batch's total weight.
    bint adds_penalty_gradient
    double gradient_scale  # a factor of the mean loss, applied to the gradients too
    double loss_scale  # a further factor that the gradients do not get
    void* grads  # (block_count, grad_size): each block's partial gradients. Row 0 receives their sum.
    Py_ssize_t grad_size
    # The current batch.
    const Py_ssize_t* indices
    Py_ssize_t batch_size
    int passes
    int block_count
    int threads_per_matmul
    double[MAX_BLOCK_COUNT] block_losses
    long has_nonfinite_features


cdef inline void run_layer_job(LayerJob* job, Product product, int thread_count) noexcept nogil:
    set_layer_product(job, product)
    thread_count = max(min(thread_count, estimate_layer_cost(job) // MIN_COST_PER_THREAD), 1)
    cdef Py_ssize_t tile_count = plan_layer_tiles(job, thread_count)
    if thread_count > 1:
        run_parallel(run_layer_tile, job, tile_count, thread_count)
    else:
        for tile_index in range(tile_count):
            run_layer_tile(job, tile_index)


cdef inline void init_layer_job(LayerJob* job, real* output, Py_ssize_t output_count) noexcept nogil:
    memset(job, 0, sizeof(LayerJob))
    job.is_f64, job.output, job.output_count = real is double, output, output_count


cdef inline void run_forward_layer(const NetworkPlan* plan, Py_ssize_t index, Py_ssize_t first_row,
                                   Py_ssize_t row_count, real _dtype_tag) noexcept nogil:
    cdef const Layer* layer = &plan.layers[index]
    cdef Py_ssize_t offset = first_row * layer.output_count, size = row_count * layer.output_count
    cdef real* outputs = <real*> layer.outputs + offset
    cdef LayerJob job
    init_layer_job(&job, outputs, layer.output_count)
    job.bias = layer.bias
    if layer.column_squares and first_row == 0:
        job.column_squares = memset(layer.column_squares, 0, layer.output_count * sizeof(real))
    job.relu = plan.activation == RELU and not layer.derivatives and index + 1 < plan.layer_count
    run_layer_job(&job, Product(
        <real*> layer.inputs + first_row * layer.input_count, layer.weights, row_count, layer.input_count,
        layer.output_count, layer.input_count, 1, layer.weight_row_stride, layer.weight_column_stride, 0,
    ), plan.threads_per_matmul)
    if layer.derivatives:
        derivatives = <real*> layer.derivatives + offset
        apply_activation(plan.activation, size, outputs, derivatives)
        if plan.dropout:
            key = derive_key(plan.dropout_key, index)
            apply_dropout(plan.dropout, key, offset, size, outputs, derivatives)


cdef inline void compute_input_grads(const NetworkPlan* plan, Py_ssize_t index, Py_ssize_t first_row,
                                     Py_ssize_t row_count, real _dtype_tag) noexcept nogil:
    """Compute `input_grads`, which include the derivative of the previous layer's activation."""
    cdef const Layer* layer = &plan.layers[index]
    cdef Py_ssize_t offset = first_row * layer.input_count
    cdef real* input_grads = <real*> layer.input_grads + offset
    cdef const real* derivatives = <real*> plan.layers[index - 1].derivatives if index else NULL
    cdef LayerJob job
    init_layer_job(&job, input_grads, layer.input_count)
    if index and plan.activation == RELU and not derivatives:
        job.relu_output = <real*> layer.inputs + offset
    run_layer_job(&job, Product(
        <real*> layer.output_grads + first_row * layer.output_count, layer.weights, row_count,
        layer.output_count, layer.input_count, layer.output_count, 1, layer.weight_column_stride,
        layer.weight_row_stride, 0,
    ), plan.threads_per_matmul)
    if derivatives:
        multiply_by_derivatives(row_count * layer.input_count, input_grads, derivatives + offset)


cdef inline void add_rows(Py_ssize_t row_count, Py_ssize_t width, const real* restrict matrix,
                          Py_ssize_t row_stride, double* restrict sums) noexcept nogil:
    """Add the column sums of up to MAX_SUM_LENGTH x COLUMN_BLOCK elements to `sums`."""
    cdef real[COLUMN_BLOCK] partial_sums
    for column in range(width):
        partial_sums[column] = matrix[column]
    for row in range(1, row_count):
        for column in range(width):
            partial_sums[column] += matrix[row * row_stride + column]
    for column in range(width):
        sums[column] += partial_sums[column]


cdef void sum_columns(Py_ssize_t row_count, Py_ssize_t column_count, const real* matrix,
                      real* result) noexcept nogil:
    cdef double[COLUMN_BLOCK] sums
    cdef Py_ssize_t first_column, width, run_length
    for block in range(divide_up(column_count, COLUMN_BLOCK)):
        first_column = block * COLUMN_BLOCK
        width = min(column_count - first_column, <Py_ssize_t> COLUMN_BLOCK)
        memset(sums, 0, sizeof(sums))
        for run in range(divide_up(row_count, MAX_SUM_LENGTH)):
            corner = matrix + run * MAX_SUM_LENGTH * column_count + first_column
            run_length = min(row_count - run * MAX_SUM_LENGTH, <Py_ssize_t> MAX_SUM_LENGTH)
            if width == COLUMN_BLOCK:  # The constant width keeps the partial sums in registers.
                add_rows(run_length, COLUMN_BLOCK, corner, column_count, sums)
            else:
                add_rows(run_length, width, corner, column_count, sums)
        for column in range(width):
            result[first_column + column] = <real> sums[column]


cdef inline void compute_parameter_grads(const NetworkPlan* plan, const Layer* layer, Py_ssize_t first_row,
                                         Py_ssize_t row_count, real* grads) noexcept nogil:
    cdef const real* output_grads = <real*> layer.output_grads + first_row * layer.output_count
    cdef LayerJob job
    sum_columns(row_count, layer.output_count, output_grads, grads + layer.bias_grad_offset)
    if layer.weight_grad_offset >= 0:
        init_layer_job(&job, grads + layer.weight_grad_offset, layer.output_count)
        run_layer_job(&job, Product(
            <real*> layer.inputs + first_row * layer.input_count, output_grads, layer.input_count, row_count,
            layer.output_count, 1, layer.input_count, layer.output_count, 1, 0,
        ), plan.threads_per_matmul)


cdef inline double run_loss(const NetworkPlan* plan, Py_ssize_t first_row, Py_ssize_t row_count,
                            real _dtype_tag) noexcept nogil:
    """Gather the targets of some rows, compute the last `output_grads`, and return their part of the loss."""
    cdef const LossJob* job = &plan.loss_job
    cdef const Py_ssize_t* indices = plan.indices + first_row
    cdef Py_ssize_t unit = 1 if is_softmax(job.kind) else job.row_size
    if job.kind == SOFTMAX_WITH_LABELS:
        gather_rows(&plan.targets, indices, row_count, <double*> job.targets + first_row)
    else:
        gather_rows(&plan.targets, indices, row_count, <real*> job.targets + first_row * job.row_size)
    return plan.evaluate_loss(job, first_row * unit, row_count * unit)


cdef inline void gather_features(NetworkPlan* plan, Py_ssize_t first_row, Py_ssize_t row_count,
                                 real _dtype_tag) noexcept nogil:
    cdef Py_ssize_t feature_count = plan.layers[0].input_count
    cdef real* inputs = <real*> plan.layers[0].inputs + first_row * feature_count
    gather_rows(&plan.features, plan.indices + first_row, row_count, inputs)
    if not are_all_finite(row_count * feature_count, inputs):
        atomic_swap(&plan.has_nonfinite_features, True)


cdef void run_row_block_as(NetworkPlan* plan, Py_ssize_t block, real dtype_tag) noexcept nogil:
    cdef Py_ssize_t first_row = plan.batch_size * block // plan.block_count, index
    cdef Py_ssize_t row_count = plan.batch_size * (block + 1) // plan.block_count - first_row
    if plan.passes & FORWARD:
        gather_features(plan, first_row, row_count, dtype_tag)
        for index in range(plan.layer_count):
            run_forward_layer(plan, index, first_row, row_count, dtype_tag)
    if plan.passes & LOSS:
        plan.block_losses[block] = run_loss(plan, first_row, row_count, dtype_tag)
    if plan.passes & BACKWARD:
        grads = <real*> plan.grads + block * plan.grad_size
        for index in range(plan.layer_count - 1, -1, -1):
            compute_parameter_grads(plan, &plan.layers[index], first_row, row_count, grads)
            if plan.layers[index].input_grads:
                compute_input_grads(plan, index, first_row, row_count, dtype_tag)


cdef void run_row_block(void* context, Py_ssize_t block) noexcept nogil:
    if (<NetworkPlan*> context).is_f64:
        run_row_block_as[double](<NetworkPlan*> context, block, 0)
    else:
        run_row_block_as[float](<NetworkPlan*> context, block, 0)


cdef void add_partial_grads(void* context, Py_ssize_t chunk) noexcept nogil:
    cdef const NetworkPlan* plan = <NetworkPlan*> context
    cdef Py_ssize_t start = chunk * REDUCTION_CHUNK, partial_start
    cdef Py_ssize_t size = min(plan.grad_size - start, <Py_ssize_t> REDUCTION_CHUNK)
    for block in range(1, plan.block_count):
        partial_start = block * plan.grad_size + start
        if plan.is_f64:
            add_buffer(size, <double*> plan.grads + start, <double*> plan.grads + partial_start)
        else:
            add_buffer(size, <float*> plan.grads + start, <float*> plan.grads + partial_start)


cdef double sum_squared_weights(const NetworkPlan* plan, real _dtype_tag) noexcept nogil:
    cdef double total = 0
    for index in range(plan.layer_count):
        for column in range(plan.layers[index].output_count):
            total += (<real*> plan.layers[index].column_squares)[column]
    return total


cdef double apply_l2_penalty(const NetworkPlan* plan, double strength, real* grads) noexcept nogil:
    """Return the penalty's part of the loss. The weights must be C-contiguous."""
    cdef const Layer* layer
    for index in range(plan.layer_count):
        layer = &plan.layers[index]
        weights = <const real*> layer.weights
        for offset in range(layer.input_count * layer.output_count if plan.adds_penalty_gradient else 0):
            grads[layer.weight_grad_offset + offset] += <real> strength * weights[offset]
    return strength / 2 * sum_squared_weights(plan, <real> 0)


cdef double prepare_loss_job(NetworkPlan* plan) noexcept nogil:
    """Gather the sample weights, scale the loss to a mean, and return the batch's total weight."""
    cdef LossJob* job = &plan.loss_job
    cdef double total_weight = 0 if job.weights else plan.batch_size
    if job.weights:
        gather_rows(&plan.sample_weights, plan.indices, plan.batch_size, <double*> job.weights)
        for row in range(plan.batch_size):
            total_weight += job.weights[row]
    job.row_count = plan.batch_size
    job.scale = plan.gradient_scale / total_weight if total_weight else 0
    return total_weight


cdef inline ThreadCountAutotuner* get_network_autotuner(Py_ssize_t cost, int passes) noexcept nogil:
    """These are thread-local, since several threads may train without the GIL."""
    cdef char* scratch = NULL
    cdef int exponent
    get_thread_scratch(&scratch, 2 * sizeof(AutotunersBySize))
    frexp(cost, &exponent)
    return &(<AutotunersBySize*> scratch)[passes & BACKWARD != 0][exponent]


cdef int count_row_blocks(const NetworkPlan* plan, Py_ssize_t batch_size) noexcept nogil:
    """Return a power of two, so that the usual thread counts divide it."""
    cdef int block_count = 1
    if plan.weight_bytes <= MAX_BLOCKED_WEIGHT_BYTES:
        while block_count < MAX_BLOCK_COUNT and batch_size >= 2 * block_count * MIN_BLOCK_ROWS:
            block_count *= 2
    return block_count


cdef double run_passes(NetworkPlan* plan, int passes) noexcept nogil:
    """Run the `passes` over the rows `plan.indices`, and return the loss, or 0 without LOSS."""
    cdef Py_ssize_t matmuls_per_layer = 3 if passes & BACKWARD else 1
    cdef Py_ssize_t cost = matmuls_per_layer * (plan.batch_size + 8) * plan.weight_bytes // CACHE_LINE
    cdef ThreadCountAutotuner* autotuner = get_network_autotuner(cost, passes)
    cdef int thread_count = begin_run(autotuner, cost)
    cdef double total_weight = prepare_loss_job(plan) if passes & LOSS else 0, loss = 0
    plan.passes, plan.has_nonfinite_features = passes, False
    plan.block_count = count_row_blocks(plan, plan.batch_size)
    plan.threads_per_matmul = thread_count if plan.block_count == 1 else 1
    if thread_count > 1:
        keep_workers_spinning()
    run_parallel(run_row_block, plan, plan.block_count, min(thread_count, plan.block_count))
    if passes & BACKWARD and plan.block_count > 1:
        thread_count = min(thread_count, divide_up(plan.grad_size, MIN_COST_PER_THREAD))
        run_parallel(add_partial_grads, plan, divide_up(plan.grad_size, REDUCTION_CHUNK), thread_count)
    end_run(autotuner, cost)
    for block in range(plan.block_count if passes & LOSS else 0):
        loss += plan.block_losses[block] * plan.loss_scale
    if plan.l2_penalty and total_weight and passes & BACKWARD:
        if plan.is_f64:
            loss += apply_l2_penalty(plan, plan.l2_penalty / total_weight, <double*> plan.grads)
        else:
            loss += apply_l2_penalty(plan, plan.l2_penalty / total_weight, <float*> plan.grads)
    return loss
