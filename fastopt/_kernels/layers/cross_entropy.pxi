# Softmax cross-entropy over a large vocabulary.
#
# torch stores the log-probabilities and two gradients, each as large as the logits. Here the forward pass
# keeps one logsumexp for each row, and the backward pass writes the gradient of the logits directly.

from libc.math cimport exp, log
from libc.stdint cimport int64_t
from libc.string cimport memset


cdef struct CrossEntropyJob:
    Buffer logits
    Buffer logits_grad
    const int64_t* labels  # A row with a negative label is ignored.
    double* logsumexp
    float loss_grad
    Py_ssize_t class_count


cdef void run_logsumexp_task(void* context, Py_ssize_t row) noexcept nogil:
    cdef const CrossEntropyJob* job = <const CrossEntropyJob*> context
    cdef float[BLOCK_SIZE] values
    cdef float largest = -3.4028234e38, previous  # It is finite, so that a block of -inf adds 0 and not NaN.
    cdef double total = 0
    cdef Py_ssize_t column = 0, count, padded_count
    job.logsumexp[row] = 0
    if job.labels[row] < 0:
        return
    while column < job.class_count:
        count = min(job.class_count - column, <Py_ssize_t> BLOCK_SIZE)
        padded_count = pad_to_lanes(count)
        copy_floats(job.logits, row * job.class_count + column, count, values)
        for index in range(count, padded_count):
            values[index] = -INFINITY
        previous, largest = largest, at_least(largest, find_max(values, padded_count))
        for index in range(padded_count):
            values[index] = exp_nonpositive(values[index] - largest)
        total = total * exp(<double> previous - largest) + compute_sum(values, padded_count)
        column += count
    job.logsumexp[row] = largest + log(total)


cdef void run_logits_grad_task(void* context, Py_ssize_t row) noexcept nogil:
    cdef const CrossEntropyJob* job = <const CrossEntropyJob*> context
    cdef float[BLOCK_SIZE] scratch, results
    # logsumexp is subtracted in two parts, since float32 would lose digits when the logits are far from 0.
    cdef float high = job.logsumexp[row], low = job.logsumexp[row] - high, loss_grad = job.loss_grad
    cdef Py_ssize_t column = 0, start = row * job.class_count, label = job.labels[row], count
    while column < job.class_count:
        count = min(job.class_count - column, <Py_ssize_t> BLOCK_SIZE)
        if label < 0:
            memset(results, 0, sizeof(results))
        else:
            values = load_floats(job.logits, start + column, count, scratch)
            for index in range(count):
                results[index] = loss_grad * exp_nonpositive((values[index] - high) - low)
            if column <= label < column + count:
                results[label - column] -= loss_grad
        store_floats(job.logits_grad, start + column, count, results)
        column += count


cdef CrossEntropyJob create_cross_entropy_job(ndarray logits, const int64_t[::1] labels,
                                              double[::1] logsumexp) except *:
    if logits.ndim != 2 or not logits.shape[0] == labels.shape[0] == logsumexp.shape[0]:
        raise ValueError("logits must be a matrix with one row for each label and logsumexp")
    cdef Buffer buffer = get_buffer(logits, cnp.PyArray_SIZE(logits))
    return CrossEntropyJob(buffer, Buffer(NULL, False), &labels[0], &logsumexp[0], 0, logits.shape[1])


def compute_logsumexp(ndarray logits not None, labels, logsumexp):
    """Fill `logsumexp`, float64 of shape (n,), from `logits` of shape (n, class_count) and int64 `labels`."""
    cdef CrossEntropyJob job = create_cross_entropy_job(logits, labels, logsumexp)
    run_job(run_logsumexp_task, &job, logits.shape[0])


def compute_logits_grad(ndarray logits not None, labels, logsumexp, float loss_grad,
                        ndarray logits_grad not None):
    """Fill `logits_grad`, given the gradient `loss_grad` of the sum of the rows' losses."""
    cdef CrossEntropyJob job = create_cross_entropy_job(logits, labels, logsumexp)
    job.logits_grad, job.loss_grad = get_buffer(logits_grad, cnp.PyArray_SIZE(logits)), loss_grad
    run_job(run_logits_grad_task, &job, logits.shape[0])
