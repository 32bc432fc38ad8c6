# Scaled dot-product attention with dropout, forward and backward.
#
# With dropout, torch's CPU attention stores three tensors of shape (batch, head, query, key). Here one task
# handles one head, a block of queries at a time, so that the scores stay in cache. The backward pass
# recomputes them from the inputs and the seed. A block spans all keys, so the softmax needs no rescaling.

from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset


cdef enum:
    QUERY_BLOCK_SIZE = 8 * MR
    MATMUL_BLOCK_SIZE = 128  # rows and columns of the part of B that stays in cache


cdef struct Heads:
    # Shape (batch, head, position, feature), with contiguous features. Strides are in elements.
    Buffer buffer
    Py_ssize_t batch_stride
    Py_ssize_t head_stride
    Py_ssize_t position_stride


cdef struct AttentionJob:
    Heads query, key, value
    Heads output  # In the backward pass, this holds the output's gradient.
    Heads query_grad, key_grad, value_grad
    Heads bias  # It is added to the scores, and has NULL data if there is none.
    Py_ssize_t head_count
    Py_ssize_t group_size  # query heads that share one key and value head
    Py_ssize_t query_count, key_count, feature_count
    float scale
    bint is_causal
    bint is_backward
    bint is_out_of_memory
    DropoutMask dropout


cdef struct HeadScratch:
    # Row-major float32 matrices. One that is indexed by feature has rows of `feature_stride` elements,
    # and one that is indexed by key has rows of `key_stride`.
    Py_ssize_t feature_stride, key_stride
    float* transposed_keys  # (feature, key)
    float* transposed_values
    float* keys  # (key, feature)
    float* values
    float* key_grads
    float* value_grads
    float* queries  # (query in block, feature)
    float* output_grads
    float* results
    float* scores  # (query in block, key)
    float* score_grads
    float* row_buffer  # (key,)


cdef void multiply_blocks(Py_ssize_t m, Py_ssize_t n, Py_ssize_t k, const float* a, Py_ssize_t rs_a,
                          Py_ssize_t cs_a, const float* b, Py_ssize_t rs_b, float* c, Py_ssize_t ldc,
                          bint accumulate) noexcept nogil:
    """Store or add A @ B to C. Rows of B and C must be padded to a multiple of LANE_COUNT elements."""
    cdef MicroKernelArgs args = MicroKernelArgs(0, rs_a, cs_a, rs_b, MAX_NR, ldc, False, 0, False)
    cdef PrefetchQueue empty_queue
    cdef Py_ssize_t p = 0, column, row, mr
    memset(&empty_queue, 0, sizeof(empty_queue))
    while p < k:
        args.k, args.accumulate = min(k - p, <Py_ssize_t> MATMUL_BLOCK_SIZE), accumulate or p > 0
        column = 0
        while column < n:
            row = 0
            while row < m:
                # The last two micro-panels share their rows evenly, since a short one is latency-bound.
                mr = m - row if m - row <= MR else min((m - row + 1) // 2, <Py_ssize_t> MR)
                multiply_a_panel(
                    mr, min(n - column, <Py_ssize_t> MATMUL_BLOCK_SIZE), a + row * rs_a + p * cs_a,
                    b + p * rs_b + column, c + row * ldc + column, &args, &empty_queue,
                )
                row += mr
            column += MATMUL_BLOCK_SIZE
        p += args.k


cdef inline Py_ssize_t get_offset(const Heads* heads, Py_ssize_t batch, Py_ssize_t head,
                                  Py_ssize_t position) noexcept nogil:
    return batch * heads.batch_stride + head * heads.head_stride + position * heads.position_stride


cdef void load_rows(const Heads* heads, Py_ssize_t offset, Py_ssize_t row_count, Py_ssize_t feature_count,
                    float* rows, Py_ssize_t stride) noexcept nogil:
    for row in range(row_count):
        copy_floats(heads.buffer, offset + row * heads.position_stride, feature_count, rows + row * stride)


cdef void store_rows(const Heads* heads, Py_ssize_t offset, Py_ssize_t row_count, Py_ssize_t feature_count,
                     const float* rows, Py_ssize_t stride) noexcept nogil:
    for row in range(row_count):
        store_floats(heads.buffer, offset + row * heads.position_stride, feature_count, rows + row * stride)


cdef void transpose_keys(const AttentionJob* job, const HeadScratch* scratch, const float* restrict source,
                         float* restrict target) noexcept nogil:
    """Copy (key, feature) to (feature, key), eight keys at a time. The padding keys are zero."""
    cdef Py_ssize_t feature_stride = scratch.feature_stride, key_stride = scratch.key_stride, feature, key
    for _ in range((job.key_count + 7) // 8):
        for feature in range(job.feature_count):
            for key in range(8):
                target[feature * key_stride + key] = source[key * feature_stride + feature]
        source, target = source + 8 * feature_stride, target + 8


cdef void apply_softmax(const AttentionJob* job, Py_ssize_t batch, Py_ssize_t head, Py_ssize_t position,
                        Py_ssize_t key_count, float* restrict scores, float* restrict buffer) noexcept nogil:
    """Turn one query's dot products into probabilities. Like torch, it gives zeros if all keys are masked."""
    cdef Py_ssize_t visible_count = min(position + 1, key_count) if job.is_causal else key_count
    cdef Py_ssize_t padded_count = pad_to_lanes(key_count)
    cdef float scale = job.scale, largest, total
    if job.bias.buffer.data:
        bias_offset = get_offset(&job.bias, batch, head, position)
        bias = load_floats(job.bias.buffer, bias_offset, visible_count, buffer)
        for key in range(visible_count):
            scores[key] = scores[key] * scale + bias[key]
    else:
        for key in range(visible_count):
            scores[key] *= scale
    for key in range(visible_count, padded_count):
        scores[key] = -INFINITY
    largest = at_least(find_max(scores, padded_count), <float> -3.4028235e38)
    for key in range(padded_count):
        scores[key] = exp_nonpositive(scores[key] - largest)
    total = compute_sum(scores, padded_count)
    scale = 1 / total if total != 0 else 0
    for key in range(padded_count):
        scores[key] *= scale


cdef void apply_softmax_backward(Py_ssize_t count, float scale, float* restrict probabilities,
                                 float* restrict grads, float* restrict factors) noexcept nogil:
    """Turn one row of `grads` into the gradient of the dot products, and apply dropout to `probabilities`.

    On entry `grads` is the gradient of the probabilities after dropout. `factors` is the dropout mask, and is
    overwritten.
    """
    cdef float total
    for key in range(count):
        factors[key] *= probabilities[key]
        grads[key] *= factors[key]
    total = compute_sum(grads, count)
    for key in range(count):
        grads[key] = scale * (grads[key] - total * probabilities[key])
        probabilities[key] = factors[key]


cdef void run_query_block(const AttentionJob* job, const HeadScratch* scratch, Py_ssize_t batch,
                          Py_ssize_t head, Py_ssize_t first_query, Py_ssize_t query_count) noexcept nogil:
    cdef Py_ssize_t end_query = first_query + query_count
    cdef Py_ssize_t key_count = min(end_query, job.key_count) if job.is_causal else job.key_count
    cdef Py_ssize_t feature_count = job.feature_count, padded_count = pad_to_lanes(key_count), row, key
    cdef Py_ssize_t feature_stride = scratch.feature_stride, key_stride = scratch.key_stride
    cdef uint64_t first_mask_row = (batch * job.head_count + head) * job.query_count + first_query
    cdef float* factors = scratch.row_buffer
    cdef const Heads* target = &job.query_grad if job.is_backward else &job.output

    load_rows(&job.query, get_offset(&job.query, batch, head, first_query), query_count, feature_count,
              scratch.queries, feature_stride)
    multiply_blocks(query_count, padded_count, feature_count, scratch.queries, feature_stride, 1,
                    scratch.transposed_keys, key_stride, scratch.scores, key_stride, False)
    if job.is_backward:
        load_rows(&job.output, get_offset(&job.output, batch, head, first_query), query_count, feature_count,
                  scratch.output_grads, feature_stride)
        multiply_blocks(query_count, padded_count, feature_count, scratch.output_grads, feature_stride, 1,
                        scratch.transposed_values, key_stride, scratch.score_grads, key_stride, False)

    for row in range(query_count):
        scores = scratch.scores + row * key_stride
        apply_softmax(job, batch, head, first_query + row, key_count, scores, scratch.row_buffer)
        if job.is_backward or job.dropout.threshold:
            fill_dropout_factors(job.dropout, first_mask_row + row, 0, padded_count, factors)
        if job.is_backward:
            score_grads = scratch.score_grads + row * key_stride
            apply_softmax_backward(padded_count, job.scale, scores, score_grads, factors)
        elif job.dropout.threshold:
            for key in range(padded_count):
                scores[key] *= factors[key]

    if job.is_backward:
        multiply_blocks(key_count, feature_count, query_count, scratch.scores, 1, key_stride,
                        scratch.output_grads, feature_stride, scratch.value_grads, feature_stride, True)
        multiply_blocks(key_count, feature_count, query_count, scratch.score_grads, 1, key_stride,
                        scratch.queries, feature_stride, scratch.key_grads, feature_stride, True)
        multiply_blocks(query_count, feature_count, key_count, scratch.score_grads, key_stride, 1,
                        scratch.keys, feature_stride, scratch.results, feature_stride, False)
    else:
        multiply_blocks(query_count, feature_count, key_count, scratch.scores, key_stride, 1,
                        scratch.values, feature_stride, scratch.results, feature_stride, False)
    store_rows(target, get_offset(target, batch, head, first_query), query_count, feature_count,
               scratch.results, feature_stride)


cdef inline float* take_floats(float** cursor, Py_ssize_t count) noexcept nogil:
    cursor[0] += count
    return cursor[0] - count


cdef void* allocate_head_scratch(const AttentionJob* job, HeadScratch* scratch) noexcept nogil:
    """Fill `scratch` with zeroed matrices, and return the pointer to free, or NULL if memory is exhausted."""
    scratch.feature_stride = pad_to_lanes(job.feature_count)
    scratch.key_stride = pad_to_lanes(job.key_count) + 16  # An odd count of cache lines avoids conflicts.
    cdef Py_ssize_t head_size = scratch.key_stride * scratch.feature_stride
    cdef Py_ssize_t backward_head_size = head_size if job.is_backward else 0
    cdef Py_ssize_t block_size = QUERY_BLOCK_SIZE * scratch.feature_stride
    cdef Py_ssize_t scores_size = QUERY_BLOCK_SIZE * scratch.key_stride
    cdef Py_ssize_t size = 3 * (head_size + backward_head_size + block_size) + 2 * scores_size
    cdef void* memory = calloc((size + scratch.key_stride) * sizeof(float) + CACHE_LINE, 1)
    cdef float* cursor = <float*> ((<size_t> memory + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE)
    if memory:
        scratch.keys = take_floats(&cursor, head_size)
        scratch.values = take_floats(&cursor, head_size)
        scratch.transposed_keys = take_floats(&cursor, head_size)
        scratch.transposed_values = take_floats(&cursor, backward_head_size)
        scratch.key_grads = take_floats(&cursor, backward_head_size)
        scratch.value_grads = take_floats(&cursor, backward_head_size)
        scratch.queries = take_floats(&cursor, block_size)
        scratch.output_grads = take_floats(&cursor, block_size)
        scratch.results = take_floats(&cursor, block_size)
        scratch.scores = take_floats(&cursor, scores_size)
        scratch.score_grads = take_floats(&cursor, scores_size)
        scratch.row_buffer = cursor
    return memory


cdef void run_attention_task(void* context, Py_ssize_t task) noexcept nogil:
    cdef AttentionJob* job = <AttentionJob*> context
    cdef Py_ssize_t batch = task // job.head_count, head = task % job.head_count, first_query = 0, query_count
    cdef Py_ssize_t key_head = head // job.group_size, key_count = job.key_count
    cdef Py_ssize_t block_count = (job.query_count + QUERY_BLOCK_SIZE - 1) // QUERY_BLOCK_SIZE, block
    cdef HeadScratch scratch
    cdef void* memory = allocate_head_scratch(job, &scratch)
    if not memory:
        job.is_out_of_memory = True
        return
    load_rows(&job.key, get_offset(&job.key, batch, key_head, 0), key_count, job.feature_count, scratch.keys,
              scratch.feature_stride)
    load_rows(&job.value, get_offset(&job.value, batch, key_head, 0), key_count, job.feature_count,
              scratch.values, scratch.feature_stride)
    transpose_keys(job, &scratch, scratch.keys, scratch.transposed_keys)
    if job.is_backward:
        transpose_keys(job, &scratch, scratch.values, scratch.transposed_values)
    for block in range(block_count):
        query_count = job.query_count * (block + 1) // block_count - first_query
        run_query_block(job, &scratch, batch, head, first_query, query_count)
        first_query += query_count
    if job.is_backward:
        store_rows(&job.key_grad, get_offset(&job.key_grad, batch, head, 0), key_count, job.feature_count,
                   scratch.key_grads, scratch.feature_stride)
        store_rows(&job.value_grad, get_offset(&job.value_grad, batch, head, 0), key_count, job.feature_count,
                   scratch.value_grads, scratch.feature_stride)
    free(memory)


cdef Heads get_heads(ndarray array, tuple shape) except *:
    cdef Py_ssize_t itemsize = cnp.PyArray_ITEMSIZE(array)
    if (<object> array).shape != shape or not cnp.PyArray_ISALIGNED(array):
        raise ValueError(f"expected an aligned array of shape {shape}, not {(<object> array).shape}")
    if array.shape[3] > 1 and array.strides[3] != itemsize:
        raise ValueError("the last axis of each array must be contiguous")
    return Heads(
        Buffer(array.data, is_bfloat16(array)), array.strides[0] // itemsize, array.strides[1] // itemsize,
        array.strides[2] // itemsize,
    )


def compute_attention(query, key, value, bias, output, uint64_t seed, double probability, float scale,
                      bint is_causal, tuple grads=None):
    """Fill `output`, or with `grads` fill those and read the output's gradient from `output`.

    Args:
        query: Shape (batch, head_count, query_count, feature_count), like `output`.
        key: Shape (batch, a divisor of head_count, key_count, feature_count), like `value`.
        bias: None, or shape (batch, head_count, query_count, key_count), possibly by broadcasting.
        seed: With `probability`, it gives the mask of `apply_dropout` for rows of key_count.
        is_causal: Query i attends to keys 0 to i only.
        grads: The gradients of query, key and value, each with head_count heads.
    """
    batch_size, head_count, query_count, feature_count = query.shape
    _, key_head_count, key_count, _ = key.shape
    if not (query.size and key.size) or head_count % key_head_count:
        raise ValueError(f"query of shape {query.shape} does not match key of shape {key.shape}")
    cdef AttentionJob job
    memset(&job, 0, sizeof(job))
    job.query, job.output = get_heads(query, query.shape), get_heads(output, query.shape)
    key_shape = (batch_size, key_head_count, key_count, feature_count)
    job.key, job.value = get_heads(key, key_shape), get_heads(value, key_shape)
    if bias is not None:
        job.bias = get_heads(bias, (batch_size, head_count, query_count, key_count))
    if grads is not None:
        query_grad, key_grad, value_grad = grads
        grad_shape = (batch_size, head_count, key_count, feature_count)
        job.is_backward, job.query_grad = True, get_heads(query_grad, query.shape)
        job.key_grad, job.value_grad = get_heads(key_grad, grad_shape), get_heads(value_grad, grad_shape)
    job.head_count, job.group_size = head_count, head_count // key_head_count
    job.query_count, job.key_count, job.feature_count = query_count, key_count, feature_count
    job.scale, job.is_causal, job.dropout = scale, is_causal, create_dropout_mask(seed, probability)
    run_job(run_attention_task, &job, batch_size * head_count)
    if job.is_out_of_memory:
        raise MemoryError(f"cannot allocate the scratch memory for attention over {key_count} keys")
