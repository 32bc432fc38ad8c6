"""Turns an array that the unpickler has just created back into a view.

NumPy pickles a view as an independent array, and the model usually holds that array by the time its optimizer
is restored. Replacing the object would detach the model, so its data pointer is changed instead, which NumPy
offers no Python call for. Never pass an array that is in use: its views would keep the former memory.
"""

cdef extern from *:
    """
    #define NPY_TARGET_VERSION NPY_1_22_API_VERSION  /* for mem_handler */
    """

cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from numpy cimport ndarray

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyArrayObject_fields:
        char* data
        cnp.npy_intp* strides
        PyObject* base
        int flags
        PyObject* mem_handler


cdef class RelocatedBase:
    """The `base` of a relocated array. It keeps both the new and the former memory alive."""

    cdef readonly ndarray base
    cdef ndarray target, former


def relocate_array(ndarray array not None, ndarray target not None, ndarray base not None):
    """Make `array` refer to the memory of `target`, a view of `base` with the same shape and item size.

    Return an array that owns the former memory, or None if `array` already is at the address of `target`.
    Such a view still gets `base` among its bases, so that a later pickle finds the link.
    """
    if not cnp.PyArray_SAMESHAPE(array, target) or array.itemsize != target.itemsize:
        raise ValueError("target must have the shape and item size of array")
    cdef bint is_at_target = array.data == target.data
    current_base = cnp.get_array_base(array)
    if is_at_target and (array is base or current_base is base or current_base is None):
        return None
    cdef RelocatedBase holder = RelocatedBase()
    holder.base, holder.target, holder.former = base, target, target.view()
    # `former` starts as a view of `target`, and exchanges its memory with `array`.
    cdef PyArrayObject_fields* moved = <PyArrayObject_fields*> array
    cdef PyArrayObject_fields* former = <PyArrayObject_fields*> holder.former
    for axis in range(array.ndim):
        moved.strides[axis], former.strides[axis] = former.strides[axis], moved.strides[axis]
    moved.data, former.data = former.data, moved.data
    moved.flags, former.flags = former.flags & (moved.flags | ~cnp.NPY_ARRAY_WRITEABLE), moved.flags
    moved.mem_handler, former.mem_handler = former.mem_handler, moved.mem_handler
    replaced_base = <object> former.base
    Py_DECREF(replaced_base)
    Py_INCREF(holder)
    former.base, moved.base = moved.base, <PyObject*> holder
    return None if is_at_target else holder.former
