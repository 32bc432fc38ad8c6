# Binds a ProductGrad, the gradient `x.T @ delta` given as its two factors.
#
# The update multiplies a few rows at a time and consumes them at once, so the gradient is never written to
# memory. Where that is impossible or slower than BLAS, the product is materialized instead.

cimport numpy as cnp
from numpy cimport ndarray

from ..common.plan cimport GRAD, Product, SumOfSquares, Task


cdef enum:
    BATCH_ROWS_PER_UPDATE = 16  # Multiplying a batch of this size costs about as much as the update.


cdef size_t last_product_serial = 0


cdef class Factors:
    """The compiled base of ProductGrad. `x` and `delta` are None in a sum of products."""

    cdef public object x, delta
    cdef readonly bint is_cleared  # A step with zero_grad=True has used this single product.
    cdef double squared_norm  # Negative if unknown.

    def __init__(self, x, delta):
        self.x, self.delta, self.squared_norm = x, delta, -1


cdef inline bint is_readable_factor(factor, int dtype, Py_ssize_t column_count) noexcept:
    if type(factor) is not ndarray:
        return False
    cdef ndarray array = <ndarray> factor
    return (
        array.ndim == 2 and array.shape[1] == column_count and cnp.PyArray_TYPE(array) == dtype
        and cnp.PyArray_ISBEHAVED_RO(array)
    )


cdef inline bint are_readable_factors(Factors factors, Parameter parameter) noexcept:
    """Return whether the factors have shapes (batch, n_in) and (batch, n_out) and the compute dtype."""
    cdef ndarray param = parameter.original
    return (
        param.ndim == 2 and not parameter.is_complex
        and is_readable_factor(factors.x, parameter.compute_type, param.shape[0])
        and is_readable_factor(factors.delta, parameter.compute_type, param.shape[1])
        and (<ndarray> factors.x).shape[0] == (<ndarray> factors.delta).shape[0]
    )


cdef convert_product(Engine engine, Factors grad, Parameter parameter, Py_ssize_t index, bint needs_norm):
    """Return `Factors` that `bind_product` accepts, or the materialized gradient."""
    callbacks = engine.callbacks
    if engine.dense_kernels is None:
        engine.dense_kernels = callbacks.load_dense_kernels()
        engine.product_source = <Source> <size_t> engine.dense_kernels.FROM_PRODUCT
    converted = grad if are_readable_factors(grad, parameter) else callbacks.convert_grad(grad, index, True)
    if not isinstance(converted, Factors):
        return converted
    cdef Factors factors = Factors(converted.x, converted.delta)
    if parameter.is_row_wise:
        parameter.update_layout(False)
    cdef const Task* task = &parameter.task
    cdef ndarray param = parameter.original
    cdef Py_ssize_t batch_size = (<ndarray> factors.x).shape[0]
    # A tile must hold whole blocks of int8 state.
    cdef bint can_tile = task.scaled_row in (0, task.shape[task.axes - 1])
    if (
        engine.kernel is None or not can_tile or batch_size == 0
        or engine.dense_kernels.should_use_blas(batch_size, param.shape[0], param.shape[1])
    ):
        return callbacks.materialize_product(factors.x, factors.delta)
    if needs_norm:
        factors.squared_norm = callbacks.compute_squared_norm(factors.x, factors.delta)
    return factors


cdef Py_ssize_t bind_product(Parameter parameter, Factors factors, Memory written_memory,
                             SumOfSquares* known_squares, list keep_alive) except -1:
    """Point the task at the factors. Return the cost of their product, in updated elements."""
    global last_product_serial
    cdef Task* task = &parameter.task
    if not are_readable_factors(factors, parameter):
        raise ValueError(f"grads{parameter.path} was resized or reshaped during the step")
    # A column-major parameter is traversed as its transpose, whose gradient is `delta.T @ x`.
    cdef bint is_column_major = parameter.axis_order[task.axes - 1] == 0
    cdef ndarray left = written_memory.copy_if_aliased(factors.delta if is_column_major else factors.x)
    cdef ndarray right = written_memory.copy_if_aliased(factors.x if is_column_major else factors.delta)
    cdef Py_ssize_t item_bytes = cnp.PyArray_ITEMSIZE(left)
    keep_alive += (left, right)
    last_product_serial += 1
    task.product = Product(
        a=left.data, b=right.data, m=left.shape[1], k=left.shape[0], n=right.shape[1],
        rs_a=left.strides[1] // item_bytes, cs_a=left.strides[0] // item_bytes,
        rs_b=right.strides[0] // item_bytes, cs_b=right.strides[1] // item_bytes,
        serial=last_product_serial,
    )
    task.operands[GRAD].data = NULL
    task.norm_known = factors.squared_norm >= 0
    if task.norm_known and task.is_f64:
        known_squares.f64_sum += factors.squared_norm
    elif task.norm_known:
        known_squares.f32_sum += factors.squared_norm
    return task.size * left.shape[0] // BATCH_ROWS_PER_UPDATE
