# Uninterruptible changes to many arrays.
#
# Python runs signal handlers only between bytecode instructions. A list of compiled calls that is executed
# from compiled code therefore cannot be cut short by KeyboardInterrupt.

cimport numpy as cnp
from libc.string cimport memcmp, memcpy
from numpy cimport ndarray


cdef enum:
    PAGE_BYTES = 4096


def commit_calls(list calls):
    """Execute each `(function, *arguments)`. Every function must be compiled and unable to fail."""
    for call in calls:
        call[0](*call[1:])


def copy_if_changed(ndarray target, ndarray source):
    """Copy `source` into `target`, skipping equal pages so that untouched zero pages stay unallocated."""
    cdef Py_ssize_t offset = 0, byte_count = cnp.PyArray_NBYTES(target), length
    if not (
        cnp.PyArray_EquivArrTypes(target, source) and cnp.PyArray_SAMESHAPE(target, source)
        and cnp.PyArray_ISWRITEABLE(target)
        and cnp.PyArray_FLAGS(target) & cnp.PyArray_FLAGS(source)
        & (cnp.NPY_ARRAY_C_CONTIGUOUS | cnp.NPY_ARRAY_F_CONTIGUOUS)
        and abs(target.data - source.data) >= byte_count
    ):
        cnp.PyArray_CopyInto(target, source)
        return
    while offset < byte_count:
        length = min(byte_count - offset, <Py_ssize_t> PAGE_BYTES)
        if memcmp(target.data + offset, source.data + offset, length):
            memcpy(target.data + offset, source.data + offset, length)
        offset += length
