# Describes a parameter, its gradient and its state arrays as the operands of a `Task`.
#
# The description is built once and reused, so that a step costs little per array. Since it holds raw
# pointers, each step first checks that the user has not resized or reshaped the parameter. All operands
# are traversed in one axis order, chosen so that the arrays that are written are visited sequentially.

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.math cimport ldexp
from libc.stdint cimport uint16_t
from numpy cimport ndarray

from ..common.plan cimport *

import numpy as np

cdef unsigned char[5] FORMAT_BYTES = [4, 8, 2, 2, 1]  # Indexed by Format.
cdef dict SHARED_ROLES = {
    "ema": EMA, "low": LOW, "high": HIGH, "lr_scale": LR_SCALE, "remainder": COMPENSATION
}


cdef inline Format get_format(ndarray array) noexcept:
    cdef int dtype = cnp.PyArray_TYPE(array)
    if dtype == cnp.NPY_FLOAT or dtype == cnp.NPY_DOUBLE:
        return FLOAT32 if dtype == cnp.NPY_FLOAT else FLOAT64
    return FLOAT16 if dtype == cnp.NPY_FLOAT16 else INT8 if dtype == cnp.NPY_INT8 else BFLOAT16


@cython.final
@cython.no_gc_clear
cdef class Parameter:
    """One parameter and its operands, which are indexed by role (PARAM, GRAD, EMA, ...)."""

    cdef Task task
    cdef str path
    cdef Py_ssize_t group
    cdef ndarray array  # The user's object, which the user can resize or reshape.
    cdef ndarray original  # A private view of `array`, whose shape and strides cannot change.
    cdef ndarray owner  # The array that owns the memory.
    cdef char* owner_data
    cdef Py_ssize_t owner_bytes
    cdef list views  # Private views by role, or None.
    cdef list scales  # The block scales of int8 operands by role, or None.
    cdef Kernel kernel
    cdef tuple idle_binding  # For a multi-pass rule, the kernel and arrays to attach between steps.
    cdef int compute_type  # The NumPy type number of the arithmetic.
    cdef bint is_row_wise, writes_param, supports_row_updates, is_complex
    cdef Py_ssize_t* axis_order  # The axes longer than 1, slowest first; [-1] if there is none.

    def __cinit__(self, ndarray array not None, ndarray real_view not None, str path not None,
                  Py_ssize_t group):
        cdef Py_ssize_t axes = max(real_view.ndim, 1), role
        # One allocation holds the axis order, the shape and the strides of each role.
        self.axis_order = <Py_ssize_t*> PyMem_Malloc((2 + ROLES) * axes * sizeof(Py_ssize_t))
        if self.axis_order == NULL:
            raise MemoryError
        self.task.shape = self.axis_order + axes
        for role in range(ROLES):
            self.task.operands[role].strides = self.axis_order + (2 + role) * axes
        self.array, self.original, self.path, self.group = array, np.asarray(array).view(), path, group
        self.owner = array
        while isinstance(base := (<object> self.owner).base, ndarray):
            self.owner = base
        self.owner_data, self.owner_bytes = self.owner.data, cnp.PyArray_NBYTES(self.owner)
        self.is_complex = real_view.ndim != array.ndim
        self.views = [np.asarray(real_view).view() if self.is_complex else self.original]
        self.views += [None] * COMPENSATION
        self.task.is_f64 = get_format(real_view) == FLOAT64
        self.compute_type = cnp.NPY_DOUBLE if self.task.is_f64 else cnp.NPY_FLOAT

    def __dealloc__(self):
        PyMem_Free(self.axis_order)

    cdef inline bint is_layout_unchanged(self) noexcept:
        cdef ndarray current = self.array, original = self.original
        cdef int axis
        cdef bint is_unchanged = (
            current.data == original.data and current.ndim == original.ndim
            and (self.owner is current or (
                self.owner.data == self.owner_data and cnp.PyArray_NBYTES(self.owner) == self.owner_bytes
            ))
            and cnp.PyArray_TYPE(current) == cnp.PyArray_TYPE(original) and cnp.PyArray_ISNOTSWAPPED(current)
        )
        for axis in range(current.ndim if is_unchanged else 0):
            is_unchanged &= current.shape[axis] == original.shape[axis]
            is_unchanged &= current.shape[axis] < 2 or current.strides[axis] == original.strides[axis]
        return is_unchanged or not (cnp.PyArray_SIZE(current) + cnp.PyArray_SIZE(original))

    cdef inline int validate(self, bint writing) except -1:
        if not self.is_layout_unchanged():
            raise ValueError(
                f"params{self.path} was resized, reshaped or given another dtype after the optimizer was "
                "built; call opt.rebind(params)"
            )
        if writing and not cnp.PyArray_ISWRITEABLE(self.array):
            raise ValueError(f"params{self.path} is read-only; set its flags.writeable, or train a copy")
        return 0

    cdef attach(self, Kernel kernel, dict arrays, bint writes_param):
        """Select the operands of `kernel` from `arrays`, which all have the shape of the parameter."""
        cdef int role
        self.kernel, self.writes_param, self.task.loop = kernel, writes_param, &kernel.functions
        self.views[EMA:] = [None] * (ROLES - 1 - EMA)
        self.scales = [None] * len(self.views)
        for name, role in SHARED_ROLES.items():
            if name in arrays and (writes_param or role == COMPENSATION):
                self.views[role] = arrays[name].view()
        for role, name in enumerate(kernel.slots + kernel.inputs, FIRST_SLOT):
            if name in arrays:
                self.views[role] = arrays[name].view()
                if get_format(<ndarray> self.views[role]) == INT8:
                    self.scales[role] = arrays[name + "_scale"].view()
        for view in self.views:
            if view is not None and not cnp.PyArray_SAMESHAPE(<ndarray?> view, <ndarray> self.views[PARAM]):
                raise ValueError(f"an operand of params{self.path} has shape {(<object> view).shape}")
        self.update_layout(False)

    cdef choose_axis_order(self, ndarray reference):
        """Traverse all axes in the memory order of `reference`, or the axes of one row in C order."""
        cdef Task* task = &self.task
        cdef Py_ssize_t axis, position
        task.axes, task.walk_size = 0, 1
        self.axis_order[0] = -1
        for axis in range(self.is_row_wise, reference.ndim):
            task.walk_size *= reference.shape[axis]
            if reference.shape[axis] != 1:
                position = task.axes
                while position and not self.is_row_wise and (
                    abs(reference.strides[self.axis_order[position - 1]]) < abs(reference.strides[axis])
                ):
                    self.axis_order[position] = self.axis_order[position - 1]
                    position -= 1
                self.axis_order[position] = axis
                task.axes += 1
        task.axes = max(task.axes, 1)
        for position in range(task.axes):
            task.shape[position] = 1 if self.axis_order[0] < 0 else reference.shape[self.axis_order[position]]

    cdef update_layout(self, bint is_row_wise):
        """Describe every operand but the gradient, for a traversal of the whole array or of single rows."""
        cdef Task* task = &self.task
        cdef ndarray param = <ndarray> self.views[PARAM], reference = param, scales = None
        cdef Py_ssize_t[MAX_AXES] index_strides
        cdef Py_ssize_t axis, stride = 1
        cdef Operand* operand
        cdef int role, written_role_end = FIRST_SLOT + len(self.kernel.slots)
        for role in range(FIRST_SLOT, COMPENSATION):
            if self.scales[role] is not None:  # int8 blocks follow the memory order of their array.
                reference, scales = <ndarray> self.views[role], <ndarray> self.scales[role]
        self.is_row_wise = is_row_wise
        self.choose_axis_order(reference)
        task.scaled_row = 0 if scales is None else get_scaled_row_length(reference, scales)
        self.supports_row_updates = scales is None or (
            cnp.PyArray_IS_C_CONTIGUOUS(reference)
            and (cnp.PyArray_SIZE(reference) // reference.shape[0]) % task.scaled_row == 0
        )
        task.rounded, task.roles, task.present, task.direct = False, EMA, 0, 0
        for role in range(POSITION):
            operand = &task.operands[role]
            if role == GRAD:
                continue
            if self.views[role] is None:
                operand.data, operand.written = NULL, False
                continue
            self.set_operand(role, <ndarray> self.views[role])
            scales = <ndarray> self.scales[role]
            operand.scales = NULL if scales is None else <uint16_t*> scales.data
            if role == PARAM or role == COMPENSATION:
                operand.written = self.writes_param
            else:
                operand.written = role == EMA or FIRST_SLOT <= role < written_role_end
            if role < COMPENSATION:
                task.roles = max(task.roles, role + 1)
                task.present |= 1u << role
                task.direct |= <unsigned> operand.direct << role
            # A parameter with a compensation term is rounded to nearest, without noise.
            compensated = role == COMPENSATION or (role == PARAM and self.views[COMPENSATION] is not None)
            task.rounded |= operand.width < 4 and not compensated
        for axis in range(param.ndim - 1, -1, -1):
            index_strides[axis] = stride
            stride *= param.shape[axis]
        self.set_strides(&task.operands[POSITION], index_strides, 1)
        # The squared gradient must fit the state's format. Low-precision state has float32's range.
        task.overflow_scale = ldexp(1, -511 if task.is_f64 and not task.rounded else -63)

    cdef void set_operand(self, int role, ndarray array) noexcept:
        cdef Operand* operand = &self.task.operands[role]
        operand.data, operand.format = array.data, get_format(array)
        operand.width = FORMAT_BYTES[<int> operand.format]
        self.set_strides(operand, <Py_ssize_t*> array.strides, operand.width)
        # Unaligned data needs no copy; see the compiler flags in setup.py.
        operand.direct = operand.packed and operand.format == (FLOAT64 if self.task.is_f64 else FLOAT32)

    cdef void set_strides(self, Operand* operand, const Py_ssize_t* strides, Py_ssize_t width) noexcept:
        cdef Py_ssize_t position, axis, packed_stride = width
        operand.packed = True
        operand.row_stride = strides[0] if self.is_row_wise else 0
        for position in range(self.task.axes - 1, -1, -1):
            axis = self.axis_order[position]
            operand.strides[position] = width if axis < 0 else strides[axis]
            operand.packed &= operand.strides[position] == packed_stride
            packed_stride *= self.task.shape[position]


cdef Py_ssize_t get_scaled_row_length(ndarray codes, ndarray scales) except -1:
    """Return the element count after which int8 blocks restart; see `get_scale_layout`."""
    cdef bint by_columns = not cnp.PyArray_IS_C_CONTIGUOUS(codes)
    cdef Py_ssize_t rows = 1 if scales.ndim == 1 else scales.shape[by_columns]
    cdef Py_ssize_t width = cnp.PyArray_SIZE(codes) // max(rows, 1)
    if not (
        cnp.PyArray_CHKFLAGS(scales, cnp.NPY_ARRAY_F_CONTIGUOUS if by_columns else cnp.NPY_ARRAY_C_CONTIGUOUS)
        and cnp.PyArray_ISONESEGMENT(codes) and width
        and cnp.PyArray_NBYTES(scales) == rows * round_up(width, TILE) // TILE * 2
    ):
        raise ValueError("the scales of int8 state do not match the shape of its codes")
    return width
