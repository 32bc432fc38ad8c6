# The gradient source of a ProductGrad: the optimizer update is the epilogue of the matrix multiplication.
#
# The gradient is never written to memory, and the parameter and its state are prefetched while the
# micro-kernel runs, so the update's memory traffic overlaps with arithmetic. Calls macro_kernel.pxi.

from libc.string cimport memmove

from ..common.plan cimport *


cdef enum:
    MAX_GRADIENT_ROW_BYTES = 32768  # nc for a product of one kc block
    BLOCKED_GRADIENT_ROW_BYTES = 2048  # nc for several blocks, between which the tile's C must stay in cache
    MIN_GRADIENT_MC = 48
    MIN_GRADIENT_TILES = 4  # so that threads can share the work
    MAX_MEMORY_BOUND_K = 32  # Up to this k the micro-kernel has too few iterations for all the prefetches.


cdef void prefetch_operands(const Tile* tile, PrefetchQueue* queue, Py_ssize_t first_row,
                            Py_ssize_t mr) noexcept nogil:
    """Queue these rows of the parameter and its state."""
    cdef const Span* span = <const Span*> tile.context
    cdef const Operand* operand
    cdef Py_ssize_t n = tile.product.n
    cdef int role
    if span.measuring:
        return
    queue.row_count = mr
    for role in range(POSITION):
        operand = &span.task.operands[role]
        if role != GRAD and operand.data and operand.packed:
            queue_prefetch(queue, <size_t> operand.data + (first_row * n + tile.jc) * operand.width,
                           n * operand.width, tile.nc * operand.width)


cdef void visit_gradient_rows(const Tile* tile, Py_ssize_t first_row, Py_ssize_t mr, void* c,
                              Py_ssize_t ldc) noexcept nogil:
    cdef Span* span = <Span*> tile.context
    cdef Py_ssize_t itemsize = 8 if span.task.is_f64 else 4, n = tile.product.n, row
    if tile.nc == n and n <= TILE:  # Short rows are made contiguous, so that one call updates them all.
        for row in range(1, mr):
            memmove(<char*> c + row * n * itemsize, <char*> c + row * ldc * itemsize, n * itemsize)
        visit_tile(span, first_row * n, mr * n, c)
        return
    for row in range(mr):
        visit_tile(span, (first_row + row) * n + tile.jc, tile.nc, <char*> c + row * ldc * itemsize)


cdef void visit_product(Span* span, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Visit the tiles whose first element is in [start, stop), with elements numbered tile by tile.

    Tiles are in column-major order, so that a thread's next tile reuses its packed block of B.
    """
    cdef const Product* product = &span.task.product
    cdef Py_ssize_t itemsize = 8 if span.task.is_f64 else 4
    cdef Py_ssize_t m = product.m, n = product.n, k = product.k
    cdef Py_ssize_t kc = choose_kc(k, MAX_PACKED_A_KC), mc = MIN_GRADIENT_MC, column_start
    cdef Py_ssize_t nc_unit = TILE if span.task.scaled_row else 64  # A tile must not split an int8 block.
    cdef Py_ssize_t max_nc = min(PACKED_B_BYTES // kc, <Py_ssize_t> MAX_GRADIENT_ROW_BYTES) // itemsize
    if kc < k:
        max_nc = BLOCKED_GRADIENT_ROW_BYTES // itemsize
    cdef Py_ssize_t nc = get_even_block_size(n, max(max_nc // nc_unit, 1) * nc_unit, nc_unit)
    if kc < k:  # Every tile packs B again, so taller tiles pack less.
        mc = max(mc, round_up(m * divide_up(n, nc) // MIN_GRADIENT_TILES, MR))
        mc = min(mc, get_max_mc(k, kc, nc, itemsize) // MR * MR)
    mc = get_even_block_size(m, mc, MR)
    span.lookahead = LOOKAHEAD // itemsize if k <= MAX_MEMORY_BOUND_K and nc >= n else 0
    cdef Tile tile = Tile(
        product=product, ic=0, jc=start // (m * nc) * nc, mc=0, nc=0, kc=kc, skip_packing_b=False,
        column_squares=NULL, context=span, epilogue=visit_gradient_rows, prefetch_epilogue=prefetch_operands,
    )
    while tile.jc < n and (column_start := tile.jc * m) < stop:
        tile.nc = min(nc, n - tile.jc)
        tile.ic = round_up(max(start - column_start, 0), mc * tile.nc) // tile.nc
        while tile.ic < m and column_start + tile.ic * tile.nc < stop:
            tile.mc = min(mc, m - tile.ic)
            multiply_tile(&tile, span.task.is_f64)
            tile.ic += mc
        tile.jc += nc


FROM_PRODUCT = <size_t> visit_product
