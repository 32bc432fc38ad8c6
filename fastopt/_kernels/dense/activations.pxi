# The elementwise stages of an MLP's hidden layer: activation functions and dropout.
#
# The forward pass stores each element's derivative, dropout mask included, so the backward pass is one
# multiplication for every activation. A ReLU without dropout needs neither: it is in the matmul's epilogue.
# Dropout masks are a hash of the element's index, so they do not depend on how threads divide the batch.
# Calls common/elementary.pxi.

from libc.math cimport M_SQRT1_2, erfc
from libc.stdint cimport uint32_t, uint64_t

from ..common.counter_hash cimport hash_counter
from ..common.real cimport at_least, fabs, real


cdef enum Activation:
    IDENTITY
    RELU
    TANH
    LOGISTIC
    GELU


ACTIVATIONS = {"identity": IDENTITY, "relu": RELU, "tanh": TANH, "logistic": LOGISTIC, "gelu": GELU}


cdef inline real compute_tanh(real x) noexcept nogil:
    cdef real one = 1, square = x * x, exponential = exp_nonpositive(<real> -2 * fabs(x))
    cdef real magnitude = (one - exponential) / (one + exponential)
    # Near 0 that difference cancels, and the Taylor series is exact to the last bit.
    cdef real series = <real> (-17. / 315) + square * <real> (62. / 2835)
    series = <real> (-1. / 3) + square * (<real> (2. / 15) + square * series)
    series = x + x * square * series
    magnitude = -magnitude if x < <real> 0 else magnitude
    cdef real series_limit = 0.25 if real is float else 0.03
    return series if fabs(x) < series_limit else magnitude


cdef inline real compute_normal_tail(real distance, real exponential) noexcept nogil:
    """Return P(Z > distance) for a standard normal Z, given `exponential` = exp(-distance² / 2)."""
    # A least-squares fit to the scaled complementary error function, with a relative error below 2e-7.
    # That suffices for float32 only.
    cdef real t = <real> 1 / (<real> 1 + <real> 0.3 * distance)
    cdef real polynomial = <real> -0.160268328 + t * <real> 0.036437839
    polynomial = <real> -0.058166899 + t * (<real> 0.211432062 + t * polynomial)
    polynomial = <real> 0.0992562117 + t * (<real> 0.130831552 + t * polynomial)
    polynomial = <real> 0.11962303 + t * (<real> 0.120854534 + t * polynomial)
    if real is float:
        return exponential * t * polynomial
    else:
        return 0.5 * erfc(distance * M_SQRT1_2)


cdef void apply_activation(Activation activation, Py_ssize_t size, real* restrict values,
                           real* restrict derivatives) noexcept nogil:
    """Replace `size` pre-activations by their activations, and store the derivatives."""
    cdef real zero = 0, one = 1, x, exponential, tail, probability
    if activation == IDENTITY:
        for index in range(size):
            derivatives[index] = one
    elif activation == RELU:
        for index in range(size):
            x = values[index]
            values[index], derivatives[index] = at_least(x, zero), one if x > zero else zero
    elif activation == TANH:
        for index in range(size):
            x = compute_tanh(values[index])
            values[index], derivatives[index] = x, one - x * x
    elif activation == LOGISTIC:
        for index in range(size):
            x = values[index]
            exponential = exp_nonpositive(-fabs(x))
            probability = one / (one + exponential)
            tail = exponential * probability
            values[index], derivatives[index] = tail if x < zero else probability, tail * probability
    else:
        for index in range(size):
            x = values[index]
            exponential = exp_nonpositive(<real> -0.5 * x * x)
            tail = compute_normal_tail(fabs(x), exponential)
            probability = tail if x < zero else one - tail
            values[index] = x * probability
            derivatives[index] = probability + x * exponential * <real> 0.3989422804014327  # 1 / sqrt(2 pi)


cdef void apply_dropout(double probability, uint64_t key, Py_ssize_t first_index, Py_ssize_t size,
                        real* restrict values, real* restrict derivatives) noexcept nogil:
    """Zero each element with `probability`, and scale the others so that the expected value is unchanged."""
    cdef uint32_t threshold = <uint32_t> (probability * 2.0 ** 32)
    cdef uint32_t counter = <uint32_t> first_index
    cdef real scale = <real> (1 / (1 - probability)), factor
    for index in range(size):
        factor = scale if hash_counter(key, counter) >= threshold else <real> 0
        values[index] *= factor
        derivatives[index] *= factor
        counter += 1


cdef inline void multiply_by_derivatives(Py_ssize_t size, real* restrict grads,
                                         const real* restrict derivatives) noexcept nogil:
    for index in range(size):
        grads[index] *= derivatives[index]
