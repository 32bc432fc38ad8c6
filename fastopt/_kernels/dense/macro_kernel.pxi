# The macro-kernel: one mc x nc tile of C, passed to an epilogue mr rows at a time while they are in L1.
#
# Each element is a blocked sum, since the rounding error of a sequential sum grows with k. The k terms are
# split evenly into runs of at most MAX_SUM_LENGTH, each summed from zero. MAX_SUM_LENGTH runs form a group,
# and the groups are added last. That order depends on k alone, so the tiling, the memory layout and the
# thread count change no bit of the result. Calls prefetching.pxi, micro_kernel.pxi and packing.pxi.

from libc.string cimport memset

from ..common.loops cimport get_thread_scratch
from ..common.machine cimport CACHE_LINE
from ..common.plan cimport Product, round_up
from ..common.real cimport multiply_add, real


cdef enum:
    MAX_SUM_LENGTH = 256
    MAX_PACKED_A_KC = 256
    MAX_PACKED_A_PANELS = 8  # Packing several at once uses whole cache lines of a column-major A.
    PACKED_B_BYTES = 524288  # Long rows matter more than whether the block fits L2.
    C_BUFFER_BYTES = 524288
    PADDING_BYTES = 65536  # for the spare rows and the rounded widths of both
    L1_BYTES = 32768
    MAX_SQUARES_NC = 2048


cdef struct Workspace:
    # One for each thread.
    double[MAX_PACKED_A_PANELS * MR * MAX_PACKED_A_KC] packed_a
    char[PACKED_B_BYTES + C_BUFFER_BYTES + PADDING_BYTES] packed_b_and_c
    double[MAX_SQUARES_NC] column_squares
    size_t packed_serial  # Product.serial and Tile.jc of the block of B that was packed last
    Py_ssize_t packed_jc


cdef struct Tile:
    const Product* product
    Py_ssize_t ic  # the first row in C
    Py_ssize_t jc  # the first column in C
    Py_ssize_t mc  # at most get_max_mc, unless kc == k
    Py_ssize_t nc
    Py_ssize_t kc  # from choose_kc
    bint skip_packing_b  # Packing does not pay for very few rows.
    void* column_squares  # (n,) or NULL. The sum of squares of each column of B is added to it.
    void* context  # for the two callbacks
    # Receives the finished rows [first_row, first_row + mr) of the tile in `c`, which it may overwrite.
    void (*epilogue)(const Tile* tile, Py_ssize_t first_row, Py_ssize_t mr, void* c,
                     Py_ssize_t ldc) noexcept nogil
    # Optional. Queues the memory that the epilogue will access for those rows.
    void (*prefetch_epilogue)(const Tile* tile, PrefetchQueue* queue, Py_ssize_t first_row,
                              Py_ssize_t mr) noexcept nogil


cdef inline Py_ssize_t divide_up(Py_ssize_t count, Py_ssize_t divisor) noexcept nogil:
    return (count + divisor - 1) // divisor


cdef inline Py_ssize_t get_even_block_size(Py_ssize_t length, Py_ssize_t max_size,
                                           Py_ssize_t unit) noexcept nogil:
    """Return a multiple of `unit` that splits `length` evenly. `max_size` must be such a multiple too."""
    return round_up(divide_up(length, divide_up(length, max_size)), unit)


cdef inline Py_ssize_t get_run_length(Py_ssize_t k) noexcept nogil:
    return k if k <= MAX_SUM_LENGTH else get_even_block_size(k, MAX_SUM_LENGTH, 1)


cdef inline Py_ssize_t choose_kc(Py_ssize_t k, Py_ssize_t max_kc) noexcept nogil:
    """Return k if it is at most `max_kc`, else a whole number of runs, else an even part of one run."""
    if k <= max_kc:
        return k
    cdef Py_ssize_t run_length = get_run_length(k)
    if max_kc < run_length:
        return get_even_block_size(run_length, max_kc, 1)
    return get_even_block_size(k, max_kc // run_length * run_length, run_length)


cdef inline Py_ssize_t get_ldc(Py_ssize_t nc, Py_ssize_t itemsize) noexcept nogil:
    """Return the row stride of a C buffer. An odd number of cache lines spreads rows over the cache sets."""
    return (round_up(nc * itemsize, CACHE_LINE) | CACHE_LINE) // itemsize


cdef inline Py_ssize_t get_max_mc(Py_ssize_t k, Py_ssize_t kc, Py_ssize_t nc,
                                  Py_ssize_t itemsize) noexcept nogil:
    """Return the number of rows for which a tile's C buffers fit the workspace."""
    cdef Py_ssize_t run_length = get_run_length(k)
    cdef Py_ssize_t buffer_count = 1 + (kc < run_length < k) + (k > run_length * MAX_SUM_LENGTH)
    return C_BUFFER_BYTES // (buffer_count * get_ldc(nc, itemsize) * itemsize)


cdef inline bint fits_l1(Py_ssize_t k, Py_ssize_t stride, Py_ssize_t itemsize) noexcept nogil:
    """Return whether `k` rows of this stride can be read in place: packing would bring them no closer."""
    return 0 <= k * stride * itemsize <= L1_BYTES


cdef inline bint should_pack_a(Py_ssize_t k, Py_ssize_t cs_a, Py_ssize_t itemsize) noexcept nogil:
    if cs_a == 1 or fits_l1(k, cs_a, itemsize):
        return False
    # A micro-panel touches k cache lines. They stay in L1 unless they are many or share a few cache sets.
    return k > 128 or cs_a * itemsize % 512 == 0 or not fits_l1(k // 4, cs_a, itemsize)


cdef inline Workspace* get_workspace() noexcept nogil:
    cdef char* scratch = NULL
    get_thread_scratch(&scratch, sizeof(Workspace))
    return <Workspace*> scratch


cdef inline void add_buffer(Py_ssize_t size, real* restrict target,
                            const real* restrict source) noexcept nogil:
    for index in range(size):
        target[index] += source[index]


cdef void add_column_squares(double* restrict squares, const real* restrict b, Py_ssize_t kc, Py_ssize_t nc,
                             Py_ssize_t rs_b, Py_ssize_t ps_b) noexcept nogil:
    """Add the sum of squares of each column of a kc x nc block of micro-panels to `squares`."""
    cdef real[MAX_NR] accumulators
    cdef Py_ssize_t nr = NR_BYTES // sizeof(real), p, column
    cdef const real* row
    while nc > 0:
        for column in range(nr):
            accumulators[column] = 0
        for p in range(kc):
            row = b + p * rs_b
            for column in range(nr):
                accumulators[column] = multiply_add(row[column], row[column], accumulators[column])
        for column in range(min(nr, nc)):
            squares[column] += accumulators[column]
        b, squares, nc = b + ps_b, squares + nr, nc - nr


cdef inline void prefetch_b_block(const Tile* tile, PrefetchQueue* queue, Py_ssize_t ir, Py_ssize_t mr,
                                  Py_ssize_t pc, Py_ssize_t itemsize) noexcept nogil:
    """Queue part of the block of B from row `pc`, in proportion to the tile's rows [ir, ir + mr)."""
    cdef const Product* product = tile.product
    if product.cs_b != 1:  # The hardware prefetcher follows the long columns.
        return
    cdef Py_ssize_t kc = min(tile.kc, product.k - pc), first_row = kc * ir // tile.mc
    queue.row_count = kc * (ir + mr) // tile.mc - first_row
    queue_prefetch(
        queue, <size_t> product.b + ((pc + first_row) * product.rs_b + tile.jc) * itemsize,
        product.rs_b * itemsize, tile.nc * itemsize,
    )


cdef void multiply_tile_as(const Tile* tile, real _dtype_tag) noexcept nogil:
    cdef const Product* product = tile.product
    cdef Workspace* workspace = get_workspace()
    cdef Py_ssize_t k = product.k, nr = NR_BYTES // sizeof(real), ldc = get_ldc(tile.nc, sizeof(real))
    cdef Py_ssize_t run_length = get_run_length(k), group_length = run_length * MAX_SUM_LENGTH
    cdef Py_ssize_t b_panel_count = divide_up(tile.nc, nr), c_size = tile.mc * ldc
    cdef Py_ssize_t unpacked_nc = tile.nc // nr * nr if tile.skip_packing_b else 0
    cdef Py_ssize_t packed_nc = tile.nc - unpacked_nc
    cdef bint needs_squares = tile.column_squares and tile.ic == 0
    cdef bint packs_a = should_pack_a(k, product.cs_a, sizeof(real))

    # The packed block of B is followed by up to three C buffers: the current group's sum, the sum of a run
    # that spans several blocks, and the sum of the earlier groups. With one block, all micro-panels of A
    # reuse the same mr rows, which stay in L1.
    cdef real* packed_b = <real*> workspace.packed_b_and_c
    cdef real* c_buffer = packed_b + divide_up(packed_nc, nr) * get_packed_ps_b(tile.kc, nr)
    cdef Py_ssize_t run_offset = c_size if tile.kc < run_length < k else 0
    cdef Py_ssize_t groups_offset = run_offset + c_size

    cdef Py_ssize_t pc = 0, run_position = 0, group_position = 0  # the next term's index in k, run and group
    cdef Py_ssize_t kc, ir, mr, p, remaining_rows, store_offset, a_panels_ready = 0
    cdef bint ends_run, is_b_packed
    cdef const real* a = NULL
    cdef PrefetchQueue queue
    cdef MicroKernelArgs args
    args.rs_a, args.cs_a = 1 if packs_a else product.rs_a, MR if packs_a else product.cs_a
    args.ldc = ldc
    if needs_squares:
        memset(workspace.column_squares, 0, tile.nc * sizeof(double))

    while pc < k:
        kc = min(tile.kc, k - pc, group_length - group_position)
        if tile.kc < run_length:
            kc = min(kc, run_length - run_position)
        ends_run = run_position + kc >= run_length or pc + kc == k
        store_offset = 0 if ends_run else run_offset
        args.resume, args.resume_offset = run_position > 0, run_offset - store_offset

        b = <const real*> product.b + pc * product.rs_b + tile.jc * product.cs_b
        is_b_packed = (
            kc == k and product.serial and workspace.packed_serial == product.serial
            and workspace.packed_jc == tile.jc
        )
        if not is_b_packed:
            pack_b(packed_b, b + unpacked_nc, product, kc, packed_nc)
        workspace.packed_serial, workspace.packed_jc = product.serial, tile.jc
        if needs_squares:
            add_column_squares(&workspace.column_squares[0], b, kc, unpacked_nc, product.rs_b,
                               nr)
            add_column_squares(
                &workspace.column_squares[unpacked_nc], packed_b, kc, packed_nc, nr, get_packed_ps_b(kc, nr)
            )

        ir = 0
        while ir < tile.mc:
            # The last two micro-panels split their rows evenly, since a short one is bound by FMA latency.
            remaining_rows = tile.mc - ir
            mr = remaining_rows if remaining_rows <= MR else min((remaining_rows + 1) // 2, <Py_ssize_t> MR)
            if a_panels_ready:
                a, a_panels_ready = a + kc * MR, a_panels_ready - 1
            else:
                a = <const real*> product.a + (tile.ic + ir) * product.rs_a
                a += pc * product.cs_a
                if packs_a:
                    a_panels_ready = max(remaining_rows // MR - (remaining_rows % MR > 0), 1)
                    a_panels_ready = min(a_panels_ready, <Py_ssize_t> MAX_PACKED_A_PANELS)
                    pack_a(<real*> workspace.packed_a, a, product, a_panels_ready, mr, kc)
                    a, a_panels_ready = <real*> workspace.packed_a, a_panels_ready - 1

            queue.stream_count = 0
            if pc + kc < k:
                prefetch_b_block(tile, &queue, ir, mr, pc + kc, sizeof(real))
            elif tile.prefetch_epilogue:
                tile.prefetch_epilogue(tile, &queue, tile.ic + ir, mr)
            start_prefetching(&queue, b_panel_count * kc)

            c, p = c_buffer if tile.kc >= k else c_buffer + ir * ldc, 0
            while p < kc:  # once for each run, or for the part of a run, in this block
                args.k = min(run_length, kc - p)
                args.accumulate = ends_run and group_position + p >= run_length
                if unpacked_nc:
                    args.rs_b, args.ps_b = product.rs_b, nr
                    multiply_a_panel(mr, unpacked_nc, a + p * args.cs_a, b + p * product.rs_b,
                                     c + store_offset, &args, &queue)
                if packed_nc:
                    args.rs_b, args.ps_b = nr, get_packed_ps_b(kc, nr)
                    multiply_a_panel(mr, packed_nc, a + p * args.cs_a, packed_b + p * nr,
                                     c + store_offset + unpacked_nc, &args, &queue)
                p += args.k
            if pc + kc == k:
                if k > group_length:
                    add_buffer(mr * ldc, c, c + groups_offset)
                tile.epilogue(tile, tile.ic + ir, mr, c, ldc)
            ir += mr

        pc, run_position, group_position = pc + kc, 0 if ends_run else run_position + kc, group_position + kc
        if group_position == group_length and pc < k:
            if pc == group_length:
                memset(c_buffer + groups_offset, 0, c_size * sizeof(real))
            add_buffer(c_size, c_buffer + groups_offset, c_buffer)
            group_position = 0

    for column in range(tile.nc if needs_squares else 0):
        (<real*> tile.column_squares)[tile.jc + column] += <real> workspace.column_squares[column]


cdef inline void multiply_tile(const Tile* tile, bint is_f64) noexcept nogil:
    if is_f64:
        multiply_tile_as[double](tile, 0)
    else:
        multiply_tile_as[float](tile, 0)
