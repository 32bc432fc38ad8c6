# Implements `step(..., zero_grad=True)`.
#
# The update pass clears a gradient while it is still in the cache. That is only correct if nothing else in
# the step reads the same memory; otherwise all gradients are cleared after the pass.

cimport numpy as cnp
from numpy cimport ndarray


cdef inline get_grad_buffer(grad):
    return grad if type(grad) is ndarray else getattr(grad, "_buffer", grad)


cdef bint check_zero_grad(Engine engine, list grads, list converted_grads) except -1:
    """Raise if a gradient cannot be cleared. Return whether the update pass may clear them."""
    cdef Extent* extents = <Extent*> engine.grad_extents.data
    cdef Py_ssize_t count = 0
    for index in range(len(grads)):
        if grads[index] is None or isinstance(grads[index], Factors):
            continue
        buffer, path = get_grad_buffer(grads[index]), (<Parameter> engine.parameters[index]).path
        if not (isinstance(buffer, ndarray) and cnp.PyArray_ISWRITEABLE(buffer)):
            raise ValueError(f"zero_grad=True cannot clear grads{path}: it is not a writable NumPy array")
        if engine.written_memory.may_share_memory(buffer) and engine.written_memory.shares_memory(buffer):
            raise ValueError(f"zero_grad=True would erase a parameter: grads{path} shares its memory")
        extents[count] = get_extent(buffer)
        count += 1
    if engine.kernel is None or merge_extents(extents, count) < count:
        return False
    for grad in converted_grads:
        if isinstance(grad, Factors):
            for factor in ((<Factors> grad).x, (<Factors> grad).delta):
                overlapping = find_overlapping(extents, count, <ndarray> factor)
                if overlapping.begin < overlapping.end:
                    return False
    return True


cdef inline int clear_grad(grad) except -1:
    """Zero a buffer or a sum of products. The factors of a single product belong to the user."""
    if not isinstance(grad, Factors):
        get_grad_buffer(grad).fill(0)
    elif (<Factors> grad).x is None:
        grad._clear()
    else:
        (<Factors> grad).is_cleared = True
    return 0
