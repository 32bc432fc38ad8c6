# Checks of NumPy arrays through the C API. Python attribute access would cost more than a small product.

cimport numpy as cnp
from numpy cimport ndarray

from ..common.plan cimport Product

cnp.import_array()


cdef inline bint is_matrix(array, int dtype) noexcept:
    """Return whether `array` is a plain, aligned 2-D array of `dtype` in native byte order."""
    return (
        type(array) is ndarray and (<ndarray> array).ndim == 2 and cnp.PyArray_TYPE(<ndarray> array) == dtype
        and cnp.PyArray_ISBEHAVED_RO(<ndarray> array)
    )


cdef inline const void* get_contiguous_data(value, int dtype, int ndim, const cnp.npy_intp* shape) noexcept:
    """Return the data of a plain C-contiguous array of this dtype and shape, and NULL for anything else."""
    if type(value) is not ndarray:
        return NULL
    cdef ndarray array = <ndarray> value
    is_valid = (
        array.ndim == ndim and cnp.PyArray_CompareLists(array.shape, <cnp.npy_intp*> shape, ndim)
        and cnp.PyArray_TYPE(array) == dtype and cnp.PyArray_ISCARRAY_RO(array)
    )
    return array.data if is_valid else NULL


cdef inline void* get_writable_data(value, int dtype, int ndim, const cnp.npy_intp* shape) noexcept:
    cdef void* data = <void*> get_contiguous_data(value, dtype, ndim, shape)
    return data if data and cnp.PyArray_ISWRITEABLE(<ndarray> value) else NULL


cdef inline Product describe_product(ndarray a, ndarray b, bint transpose) noexcept:
    """Describe `a @ b`, or with `transpose` `a.T @ b.T`."""
    cdef Py_ssize_t itemsize = cnp.PyArray_ITEMSIZE(a)
    cdef int row_axis = transpose, column_axis = not transpose
    return Product(
        a.data, b.data, a.shape[row_axis], a.shape[column_axis], b.shape[column_axis],
        a.strides[row_axis] // itemsize, a.strides[column_axis] // itemsize,
        b.strides[row_axis] // itemsize, b.strides[column_axis] // itemsize, 0,
    )
