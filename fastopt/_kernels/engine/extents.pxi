# Finds arrays that may share memory.
#
# Each array is reduced to its extent, the address range from its first byte to its last. Sorting and merging
# the extents takes O(n log n) time, where testing every pair of arrays would be quadratic.

cimport cython
cimport numpy as cnp
from libc.stdlib cimport qsort
from numpy cimport ndarray

import numpy as np


cdef ndarray allocate_zeros(Py_ssize_t item_count, Py_ssize_t item_bytes):
    """Return zeroed memory for C structs, as a uint8 array that reference counting frees."""
    cdef cnp.npy_intp byte_count = item_count * item_bytes
    return <ndarray> cnp.PyArray_ZEROS(1, &byte_count, cnp.NPY_UINT8, False)


cdef struct Extent:  # A half-open range.
    size_t begin
    size_t end


cdef inline Extent get_extent(ndarray array) noexcept:
    cdef Extent extent = Extent(<size_t> array.data, <size_t> array.data + cnp.PyArray_ITEMSIZE(array))
    cdef Py_ssize_t last_offset
    for axis in range(array.ndim):
        if array.shape[axis] == 0:
            return Extent(0, 0)
        last_offset = (array.shape[axis] - 1) * array.strides[axis]
        if last_offset < 0:
            extent.begin += last_offset
        else:
            extent.end += last_offset
    return extent


cdef int compare_extents(const void* first, const void* second) noexcept nogil:
    cdef size_t first_begin = (<const Extent*> first).begin, second_begin = (<const Extent*> second).begin
    return (first_begin > second_begin) - (first_begin < second_begin)


cdef Py_ssize_t merge_extents(Extent* extents, Py_ssize_t count) noexcept:
    """Sort the extents in place, merge those that overlap, and return the new count."""
    cdef Py_ssize_t merged_count = 0
    qsort(extents, count, sizeof(Extent), compare_extents)
    for index in range(count):
        if merged_count and extents[index].begin < extents[merged_count - 1].end:
            extents[merged_count - 1].end = max(extents[merged_count - 1].end, extents[index].end)
        else:
            extents[merged_count] = extents[index]
            merged_count += 1
    return merged_count


cdef inline Extent find_overlapping(const Extent* merged, Py_ssize_t count, ndarray array) noexcept:
    """Return the range of indices of the merged extents that overlap the extent of `array`."""
    cdef Extent extent = get_extent(array)
    cdef Py_ssize_t low = 0, high = count, middle
    while low < high:
        middle = (low + high) // 2
        if merged[middle].end <= extent.begin:
            low = middle + 1
        else:
            high = middle
    while high < count and merged[high].begin < extent.end:
        high += 1
    return Extent(low, high)


@cython.final
cdef class Memory:
    """An index of the memory of some arrays.

    `clusters` has one list for each merged extent, with the indices of the arrays inside it.
    """

    cdef readonly list arrays, clusters
    cdef ndarray extents

    def __init__(self, arrays):
        self.arrays = list(arrays)
        self.extents = allocate_zeros(len(self.arrays), sizeof(Extent))
        for index in range(len(self.arrays)):
            (<Extent*> self.extents.data)[index] = get_extent(<ndarray?> self.arrays[index])
        cluster_count = merge_extents(<Extent*> self.extents.data, len(self.arrays))
        self.clusters = [[] for _ in range(cluster_count)]
        for index, array in enumerate(self.arrays):
            if cnp.PyArray_SIZE(array):
                self.clusters[self.find_clusters(array).begin].append(index)

    cdef inline Extent find_clusters(self, ndarray array) noexcept:
        return find_overlapping(<Extent*> self.extents.data, len(self.clusters), array)

    cdef inline bint may_share_memory(self, ndarray array) noexcept:
        """Compare extents only, so interleaved views count as overlapping."""
        cdef Extent found = self.find_clusters(array)
        return found.begin < found.end

    cdef bint shares_memory(self, ndarray array) except -1:
        cdef Extent found = self.find_clusters(array)
        for cluster in self.clusters[found.begin:found.end]:
            for index in cluster:
                if np.shares_memory(array, self.arrays[index]):
                    return True
        return False

    cdef inline ndarray copy_if_aliased(self, ndarray array):
        return array.copy() if self.may_share_memory(array) else array
