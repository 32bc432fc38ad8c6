"""Views a tensor as a NumPy array through DLPack's C exchange API.

`np.from_dlpack` has no bfloat16, and calls the producer's Python method, which takes longer than the update
of a small tensor. The C API only reads the pointer, shape and strides.
The structs below follow the ABI of DLPack 1, so nothing is compiled against the producer.
"""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cnp.import_array()

cdef enum:
    DLPACK_MAJOR_VERSION = 1
    DEVICE_CPU = 1
    MAX_NDIM = 64  # NumPy's limit


cdef struct DLTensor:
    char* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t dtype_code
    uint8_t dtype_bits
    uint16_t dtype_lanes
    int64_t* shape
    int64_t* strides  # in elements
    uint64_t byte_offset


cdef struct ExchangeApi:
    uint32_t major_version
    uint32_t minor_version
    void* previous_api
    void* allocate_managed_tensor
    void* export_managed_tensor
    void* import_managed_tensor
    int (*describe_tensor)(object tensor, DLTensor* description) except -1


cdef extern from "numpy/arrayobject.h":
    # It steals a reference to `dtype`.
    object PyArray_NewFromDescr(
        type subtype, void* dtype, int ndim, cnp.npy_intp* shape, cnp.npy_intp* strides, void* data,
        int flags, void* prototype,
    )
    void Py_INCREF(object)


@cython.final
cdef class TensorViewer:
    """Creates views of the instances of one tensor class."""

    cdef object tensor_class
    cdef ExchangeApi* api

    def __cinit__(self, tensor_class):
        self.tensor_class = tensor_class
        capsule = tensor_class.__dlpack_c_exchange_api__
        self.api = <ExchangeApi*> PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
        if self.api.major_version != DLPACK_MAJOR_VERSION or self.api.describe_tensor == NULL:
            raise ImportError(f"{tensor_class} lacks the C exchange API of DLPack {DLPACK_MAJOR_VERSION}")

    def create_view(self, tensor, cnp.dtype dtype not None):
        """Return a writable array of `dtype` on the memory of a CPU tensor. Its `base` is the tensor."""
        cdef DLTensor description
        cdef cnp.npy_intp[MAX_NDIM] shape, strides
        cdef bint is_empty = False
        if not isinstance(tensor, self.tensor_class):
            raise TypeError(f"expected {self.tensor_class}, not {type(tensor)}")
        self.api.describe_tensor(tensor, &description)
        if description.device_type != DEVICE_CPU or description.ndim > MAX_NDIM:
            raise TypeError(f"expected a CPU tensor with at most {MAX_NDIM} dimensions")
        if description.dtype_bits * description.dtype_lanes != 8 * dtype.itemsize:
            raise TypeError(f"a tensor of {tensor.dtype} cannot be viewed as {dtype}")
        for axis in range(description.ndim):
            shape[axis], strides[axis] = description.shape[axis], description.strides[axis] * dtype.itemsize
            is_empty |= shape[axis] == 0
        if is_empty:
            return cnp.PyArray_EMPTY(description.ndim, shape, cnp.NPY_BOOL, False).astype(dtype)
        if description.data == NULL:
            raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has no memory; was its storage freed?")
        Py_INCREF(dtype)
        array = PyArray_NewFromDescr(
            cnp.ndarray, <void*> dtype, description.ndim, shape, strides,
            description.data + description.byte_offset, cnp.NPY_ARRAY_WRITEABLE, NULL,
        )
        cnp.set_array_base(array, tensor)
        return array
