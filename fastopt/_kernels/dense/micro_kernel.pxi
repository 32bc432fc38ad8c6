# The micro-kernel: an mr x nr block of C, accumulated in vector registers.
#
# It is written as plain loops with constant bounds, which the compiler vectorises and unrolls, so one source
# serves every SIMD level. MR x NR_VECTORS accumulators, one row of B and one element of A fit the register
# file. setup.py limits gcc's unrolling so that it vectorises first. Calls prefetching.pxi.

from ..common.machine cimport CACHE_LINE, VECTOR, prefetch
from ..common.real cimport multiply_add, real


cdef extern from *:
    enum:
        NR_VECTORS "(FASTOPT_VECTOR == 64 ? 4 : 2)"  # nr, in vector registers
        NR_BYTES "(FASTOPT_VECTOR == 64 ? 256 : 2 * FASTOPT_VECTOR)"
        MAX_NR "(FASTOPT_VECTOR == 64 ? 64 : FASTOPT_VECTOR / 2)"  # nr for float32


cdef enum:
    MR = 6


cdef struct MicroKernelArgs:
    Py_ssize_t k  # terms that this call adds
    Py_ssize_t rs_a
    Py_ssize_t cs_a
    Py_ssize_t rs_b
    Py_ssize_t ps_b  # the stride between micro-panels of B
    Py_ssize_t ldc
    bint resume  # The accumulators start from c + resume_offset, not from zero.
    Py_ssize_t resume_offset
    bint accumulate  # The accumulators are added to c, not stored.


cdef inline void run_micro_kernel(int mr, int vector_count, const real* restrict a, const real* restrict b,
                                  real* restrict c, const MicroKernelArgs* args,
                                  PrefetchSegment segment) noexcept nogil:
    """`mr` and `vector_count` must be constants, or `accumulators` will not be kept in registers."""
    cdef real[MR][MAX_NR] accumulators
    cdef int nr = vector_count * (VECTOR // sizeof(real)), row, column, line
    cdef Py_ssize_t p
    cdef real a_element, zero = 0
    # gcc would turn a plain copy into memcpy and a fill with +0 into memset, which both go through the stack.
    # Adding zero and filling with -0 prevent that, and change no sum.
    if args.resume:
        for row in range(mr):
            for column in range(nr):
                accumulators[row][column] = c[args.resume_offset + row * args.ldc + column] + zero
    else:
        for row in range(mr):
            for column in range(nr):
                accumulators[row][column] = -zero
    for p in range(args.k):
        for line in range(PREFETCHES_PER_ITERATION):
            prefetch(segment.address + p * segment.step_bytes + line * CACHE_LINE)
        for row in range(mr):
            a_element = a[row * args.rs_a + p * args.cs_a]
            for column in range(nr):
                accumulators[row][column] = multiply_add(a_element, b[column], accumulators[row][column])
        b += args.rs_b
    if args.accumulate:
        for row in range(mr):
            for column in range(nr):
                c[row * args.ldc + column] += accumulators[row][column]
    else:
        for row in range(mr):
            for column in range(nr):
                c[row * args.ldc + column] = accumulators[row][column] + zero


cdef inline void loop_over_b_panels(int mr, Py_ssize_t nc, const real* a, const real* b, real* c,
                                    const MicroKernelArgs* shared_args, PrefetchQueue* queue) noexcept nogil:
    cdef MicroKernelArgs args = shared_args[0]  # No store to c can alias a local copy.
    cdef Py_ssize_t lanes = VECTOR // sizeof(real)
    while nc > (NR_VECTORS - 1) * lanes:
        run_micro_kernel(mr, NR_VECTORS, a, b, c, &args, pop_segment(queue, args.k))
        b, c, nc = b + args.ps_b, c + NR_VECTORS * lanes, nc - NR_VECTORS * lanes
    if NR_VECTORS > 3 and nc > 2 * lanes:
        run_micro_kernel(mr, NR_VECTORS - 1, a, b, c, &args, pop_segment(queue, args.k))
    elif NR_VECTORS > 2 and nc > lanes:
        run_micro_kernel(mr, 2, a, b, c, &args, pop_segment(queue, args.k))
    elif nc > 0:
        run_micro_kernel(mr, 1, a, b, c, &args, pop_segment(queue, args.k))


cdef void multiply_a_panel(int mr, Py_ssize_t nc, const real* a, const real* b, real* c,
                           const MicroKernelArgs* args, PrefetchQueue* queue) noexcept nogil:
    """Multiply one micro-panel of A by `nc` columns of B. Each `mr` has its own unrolled code."""
    if mr == 6:
        loop_over_b_panels(6, nc, a, b, c, args, queue)
    elif mr == 5:
        loop_over_b_panels(5, nc, a, b, c, args, queue)
    elif mr == 4:
        loop_over_b_panels(4, nc, a, b, c, args, queue)
    elif mr == 3:
        loop_over_b_panels(3, nc, a, b, c, args, queue)
    elif mr == 2:
        loop_over_b_panels(2, nc, a, b, c, args, queue)
    else:
        loop_over_b_panels(1, nc, a, b, c, args, queue)
