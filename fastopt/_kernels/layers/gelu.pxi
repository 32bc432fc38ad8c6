# The tanh approximation of GELU and its derivative, each in one pass over memory.
#
# transformers spells this function as eight operators. With u = sqrt(2 / pi) (x + 0.044715 x^3), it equals
# x sigmoid(2 u), which needs one exponential.

from libc.math cimport fabsf

from ..common.real cimport clamp


cdef struct GeluJob:
    Buffer source
    Buffer output_grad  # NULL data selects the forward pass.
    Buffer target
    Py_ssize_t size


cdef inline float evaluate_gelu(float x, bint is_derivative) noexcept nogil:
    cdef float linear = 1.5957691216057308, cubic = 0.07135481627260025, one = 1, three = 3, limit = 100
    cdef float bounded = clamp(x, -limit, limit), square = bounded * bounded
    cdef float decay = exp_nonpositive(-fabsf(bounded * (linear + cubic * square)))
    cdef float upper = one / (one + decay), lower = decay * upper  # sigmoid(|2 u|) and sigmoid(-|2 u|)
    cdef float sigmoid = upper if x > 0 else lower
    if is_derivative:
        return sigmoid + bounded * (upper * lower) * (linear + three * cubic * square)
    return x * sigmoid


cdef void run_gelu_task(void* context, Py_ssize_t task) noexcept nogil:
    cdef const GeluJob* job = <const GeluJob*> context
    cdef float[BLOCK_SIZE] scratch, grad_scratch, results
    cdef Py_ssize_t offset = task * CHUNK_SIZE, end = min(offset + CHUNK_SIZE, job.size), count
    while offset < end:
        count = min(end - offset, <Py_ssize_t> BLOCK_SIZE)
        values = load_floats(job.source, offset, count, scratch)
        if job.output_grad.data:
            grads = load_floats(job.output_grad, offset, count, grad_scratch)
            for index in range(count):
                results[index] = grads[index] * evaluate_gelu(values[index], True)
        else:
            for index in range(count):
                results[index] = evaluate_gelu(values[index], False)
        store_floats(job.target, offset, count, results)
        offset += count


def apply_gelu(ndarray source not None, ndarray target not None, ndarray output_grad=None):
    """Write GELU of `source` to `target`, or the gradient of `source` if `output_grad` is given."""
    cdef Py_ssize_t size = cnp.PyArray_SIZE(source)
    cdef GeluJob job = GeluJob(get_buffer(source, size), Buffer(NULL, False), get_buffer(target, size), size)
    if output_grad is not None:
        job.output_grad = get_buffer(output_grad, size)
    run_job(run_gelu_task, &job, (size + CHUNK_SIZE - 1) // CHUNK_SIZE)
