# Binds a gradient that is a NumPy array.
#
# Any float array of the parameter's shape is read in place, in any layout. A transposed matrix gets a source
# of its own, which copies it in panels, since reading it element by element would miss the cache.

cimport numpy as cnp
from numpy cimport ndarray

from ..common.plan cimport GRAD, PARAM, Operand, Task


cdef enum:
    MIN_TRANSPOSED_ROW = 128  # Elements. Strided reads along a shorter row stay in the cache.


cdef inline bint is_readable_in_place(grad, Parameter parameter) noexcept:
    if type(grad) is not ndarray:
        return False
    cdef ndarray array = <ndarray> grad, param = <ndarray> parameter.views[PARAM]
    cdef int dtype = cnp.PyArray_TYPE(array)
    cdef bint is_float = dtype in (cnp.NPY_FLOAT, cnp.NPY_DOUBLE, cnp.NPY_FLOAT16)
    return (
        (is_float or cnp.PyArray_EquivArrTypes(array, param))
        and cnp.PyArray_ISNOTSWAPPED(array) and cnp.PyArray_SAMESHAPE(array, param)
    )


cdef inline void bind_dense_grad(Engine engine, Parameter parameter, ndarray grad) noexcept:
    parameter.set_operand(GRAD, grad)
    cdef Task* task = &parameter.task
    cdef Operand* operand = &task.operands[GRAD]
    cdef bint is_transposed = (
        task.axes == 2 and task.shape[1] >= MIN_TRANSPOSED_ROW and operand.width > 2
        and 0 < abs(operand.strides[0]) < abs(operand.strides[1])
        and task.scaled_row in (0, task.shape[1])
    )
    task.source = engine.transposed_source if is_transposed else engine.dense_source
