# A dense layer's output and input gradient: a batch times a weight matrix, with the bias, the ReLU and the
# ReLU's derivative in the epilogue.
#
# For a small batch, reading the weights dominates. They are therefore packed one cache-sized block at a time,
# or not at all. Calls macro_kernel.pxi and matrices.pxi.

import numpy as np

cimport numpy as cnp
from libc.string cimport memcpy
from numpy cimport ndarray

from ..common.machine cimport CACHE_LINE, VECTOR
from ..common.plan cimport Product, round_up
from ..common.real cimport at_least, real
from ..pool.autotuner cimport MIN_COST_PER_THREAD, AutotunersBySize, run_autotuned
from ..pool.fastopt_pool cimport get_max_threads, keep_workers_spinning


cdef enum:
    L2_BLOCK_BYTES = 196608  # of B
    MIN_LAYER_KC = 128  # A small kc allows long rows of B, which stream well from memory.
    MAX_LAYER_KC = 1024  # A large kc passes over C less often.
    UNPACKED_KC = 32
    UNPACKED_ROW_BYTES = 8192  # nc when B is not packed
    MAX_TRANSPOSED_BATCH = 256
    EPILOGUE_BUFFER_SIZE = 256  # elements


cdef struct LayerJob:
    Product product
    bint is_f64
    bint is_transposed  # `product` is weights.T @ x.T, so that x is packed instead of the weights.
    bint relu
    Py_ssize_t output_count
    void* output  # (batch_size, output_count), C-contiguous
    const void* bias  # (output_count,) or NULL
    const void* relu_output  # like `output`, which is set to 0 wherever this is 0; or NULL
    void* column_squares  # (output_count,) or NULL
    # Set by plan_layer_tiles.
    bint skip_packing_b
    Py_ssize_t mc
    Py_ssize_t kc
    Py_ssize_t tile_column_count


cdef inline void store_segment(Py_ssize_t count, real* restrict output, const real* restrict c,
                               Py_ssize_t c_stride, const real* restrict bias, bint relu,
                               const real* restrict relu_output) noexcept nogil:
    cdef real zero = 0, value
    for index in range(count):
        value = c[index * c_stride] + bias[index] if bias else c[index * c_stride]
        value = at_least(value, zero) if relu else value
        if relu_output:
            value = zero if relu_output[index] == 0 else value
        output[index] = value


cdef inline void store_block(const LayerJob* job, Py_ssize_t first_row, Py_ssize_t first_column,
                             Py_ssize_t row_count, Py_ssize_t column_count, const real* c, Py_ssize_t rs_c,
                             Py_ssize_t cs_c) noexcept nogil:
    """Write a block of the output from `c`, with the bias, the ReLU and the mask applied."""
    cdef Py_ssize_t ld = job.output_count, offset = first_row * ld + first_column
    cdef real* output = <real*> job.output + offset
    cdef const real* bias = <const real*> job.bias + first_column if job.bias else NULL
    cdef const real* relu_output = <const real*> job.relu_output + offset if job.relu_output else NULL
    cdef const real* none = NULL
    cdef bint relu = job.relu
    # Each common case has its own loop, since the branches would cost more than a short row.
    if relu_output:
        for row in range(row_count):
            if bias or relu:
                store_segment(column_count, output, c, cs_c, bias, relu, relu_output + row * ld)
            else:
                store_segment(column_count, output, c, cs_c, none, False, relu_output + row * ld)
            output, c = output + ld, c + rs_c
    elif bias and relu:
        for row in range(row_count):
            store_segment(column_count, output + row * ld, c + row * rs_c, cs_c, bias, True, none)
    else:
        for row in range(row_count):
            store_segment(column_count, output + row * ld, c + row * rs_c, cs_c, bias, relu, none)


cdef inline void store_output_rows(const Tile* tile, Py_ssize_t first_row, Py_ssize_t mr, const real* c,
                                   Py_ssize_t ldc) noexcept nogil:
    cdef const LayerJob* job = <const LayerJob*> tile.context
    if not job.is_transposed:
        store_block(job, first_row, tile.jc, mr, tile.nc, c, ldc, 1)
    elif mr == MR:  # The constant length unrolls the loops.
        store_block(job, tile.jc, first_row, tile.nc, MR, c, 1, ldc)
    else:
        store_block(job, tile.jc, first_row, tile.nc, mr, c, 1, ldc)


cdef void run_layer_epilogue(const Tile* tile, Py_ssize_t first_row, Py_ssize_t mr, void* c,
                             Py_ssize_t ldc) noexcept nogil:
    if (<const LayerJob*> tile.context).is_f64:
        store_output_rows(tile, first_row, mr, <const double*> c, ldc)
    else:
        store_output_rows(tile, first_row, mr, <const float*> c, ldc)


cdef void run_epilogue_in_place(const LayerJob* job, Py_ssize_t batch_size,
                                const real* output) noexcept nogil:
    cdef real[EPILOGUE_BUFFER_SIZE] buffer  # The input of store_block must not alias its output.
    cdef Py_ssize_t row, column, count
    for row in range(batch_size):
        column = 0
        while column < job.output_count:
            count = min(job.output_count - column, <Py_ssize_t> EPILOGUE_BUFFER_SIZE)
            memcpy(buffer, output + row * job.output_count + column, count * sizeof(real))
            store_block(job, row, column, 1, count, &buffer[0], 0, 1)
            column += count


cdef multiply_with_blas(const LayerJob* job, x, weights, ndarray output):
    with np.errstate(all="ignore"):
        np.matmul(x, weights, out=output)
    cdef Py_ssize_t batch_size = output.shape[0]
    if job.bias or job.relu or job.relu_output:
        with nogil:
            if job.is_f64:
                run_epilogue_in_place(job, batch_size, <const double*> job.output)
            else:
                run_epilogue_in_place(job, batch_size, <const float*> job.output)


cdef void run_layer_tile(void* context, Py_ssize_t tile_index) noexcept nogil:
    """Compute one tile. Tiles are in column-major order, and divide B's micro-panels evenly."""
    cdef LayerJob* job = <LayerJob*> context
    cdef Py_ssize_t m = job.product.m, n = job.product.n, nr = NR_BYTES // (8 if job.is_f64 else 4)
    cdef Py_ssize_t tile_row_count = divide_up(m, job.mc), b_panel_count = divide_up(n, nr)
    cdef Py_ssize_t tile_column = tile_index // tile_row_count, ic = tile_index % tile_row_count * job.mc
    cdef Py_ssize_t jc = b_panel_count * tile_column // job.tile_column_count * nr
    cdef Py_ssize_t next_jc = min(b_panel_count * (tile_column + 1) // job.tile_column_count * nr, n)
    cdef Tile tile = Tile(
        product=&job.product, ic=ic, jc=jc, mc=min(job.mc, m - ic), nc=next_jc - jc, kc=job.kc,
        skip_packing_b=job.skip_packing_b, column_squares=job.column_squares, context=job,
        epilogue=run_layer_epilogue, prefetch_epilogue=NULL,
    )
    multiply_tile(&tile, job.is_f64)


cdef Py_ssize_t plan_layer_tiles(LayerJob* job, Py_ssize_t thread_count) noexcept nogil:
    """Choose the block sizes, and return the number of tiles: a multiple of `thread_count` if possible."""
    cdef const Product* product = &job.product
    cdef Py_ssize_t m = product.m, n = product.n, k = product.k
    cdef Py_ssize_t itemsize = 8 if job.is_f64 else 4, nr = NR_BYTES // itemsize, max_row_bytes
    cdef Py_ssize_t max_kc = MAX_LAYER_KC if product.cs_a == 1 else MAX_PACKED_A_KC
    cdef bint has_few_rows = m <= (5 if VECTOR == 64 else 3) * MR
    cdef bint is_b_cached = fits_l1(k, product.rs_b, itemsize) and k <= max_kc
    cdef bint is_b_row_major = product.cs_b == 1 and not job.is_transposed
    job.skip_packing_b = is_b_row_major and (has_few_rows or is_b_cached)
    if job.skip_packing_b:
        job.kc, max_row_bytes = k if is_b_cached else choose_kc(k, UNPACKED_KC), UNPACKED_ROW_BYTES
    elif job.is_transposed:  # A holds the weights, whose rows should be read in long segments.
        max_row_bytes = 1024
        job.kc = choose_kc(k, PACKED_B_BYTES // 2 // min(round_up(n * itemsize, NR_BYTES), max_row_bytes))
    else:
        job.kc = choose_kc(k, min(max(2 * m, <Py_ssize_t> MIN_LAYER_KC), max_kc))
        max_row_bytes = min(max(L2_BLOCK_BYTES // job.kc, 256), 4096)

    cdef Py_ssize_t tile_column_count = divide_up(n * itemsize, max_row_bytes // NR_BYTES * NR_BYTES)
    if m < n and not job.is_transposed:
        tile_column_count = round_up(tile_column_count, thread_count)
    job.tile_column_count = tile_column_count = min(tile_column_count, divide_up(n, nr))

    cdef Py_ssize_t nc = round_up(divide_up(n, tile_column_count), nr)
    cdef Py_ssize_t max_mc = m if job.kc == k else get_max_mc(k, job.kc, nc, itemsize)
    cdef Py_ssize_t tile_row_count = divide_up(m, max_mc)
    while tile_column_count * tile_row_count % thread_count and m > tile_row_count * 2 * MR:
        tile_row_count += 1
    job.mc = min(round_up(divide_up(m, tile_row_count), MR), max_mc)
    return tile_column_count * divide_up(m, job.mc)


cdef inline void set_layer_product(LayerJob* job, Product product) noexcept nogil:
    """Make `job` compute `product`, whose `a` is the batch and whose `b` is the weights."""
    # Packing column-major weights is a transposition, so pack the batch instead if it is smaller.
    job.is_transposed = (
        product.rs_b == 1 != product.cs_b and not job.column_squares
        and product.m < min(product.k, product.n, <Py_ssize_t> MAX_TRANSPOSED_BATCH)
    )
    job.product = product
    if job.is_transposed:
        job.product = Product(
            product.b, product.a, product.n, product.k, product.m, product.cs_b,
            product.rs_b, product.cs_a, product.rs_a, 0,
        )


cdef inline Py_ssize_t estimate_layer_cost(const LayerJob* job) noexcept nogil:
    """The unit is one element of an optimizer step, which takes about as long as one cache line here."""
    cdef Py_ssize_t row_bytes = round_up(job.product.n * (8 if job.is_f64 else 4), VECTOR)
    return (job.product.m + 8) * (job.product.k + 16) * row_bytes // CACHE_LINE


cdef AutotunersBySize layer_autotuners


cpdef bint should_use_blas(Py_ssize_t batch_size, Py_ssize_t input_count, Py_ssize_t output_count) noexcept:
    """Return whether BLAS should compute the three products of a layer of this size.

    BLAS threads keep spinning after a call and compete with fastopt's, so all layers of a model should make
    the same choice. It therefore depends on `batch_size`, which they share. The widths only prevent
    materializing a weight gradient that is larger than its two factors.
    """
    if VECTOR == 16:  # BLAS may use wider vectors or a matrix unit.
        return batch_size > 32
    return batch_size >= 1024 and batch_size * (input_count + output_count) >= input_count * output_count


def multiply(x, weights, bias=None, bint relu=False, gate=None, bint use_openmp=False, bint always=True,
             squares=None, out=None):
    """Return `x @ weights + bias`, or None unless all are plain arrays of one float dtype and valid shapes.

    Args:
        x: Shape (batch_size, input_count), float32 or float64.
        weights: Shape (input_count, output_count).
        bias: Shape (output_count,), contiguous.
        relu: Replace negative results by 0.
        gate: Shape (batch_size, output_count), C-contiguous. The result is 0 wherever this is 0.
        use_openmp: Run on the threads of `set_openmp_runtime`.
        always: Use these kernels even where `should_use_blas` is true.
        squares: Shape (output_count,), contiguous. `(weights**2).sum(axis=0)` is added to it.
        out: Shape (batch_size, output_count), C-contiguous. It receives the result, and must not overlap
            another argument.
    """
    cdef int dtype = cnp.PyArray_TYPE(<ndarray> weights) if type(weights) is ndarray else cnp.NPY_NOTYPE
    if not (dtype in (cnp.NPY_FLOAT, cnp.NPY_DOUBLE) and is_matrix(weights, dtype) and is_matrix(x, dtype)):
        return None
    cdef ndarray a = <ndarray> x, b = <ndarray> weights
    cdef Py_ssize_t batch_size = a.shape[0], input_count = b.shape[0], output_count = b.shape[1]
    cdef Py_ssize_t itemsize = cnp.PyArray_ITEMSIZE(b)
    cdef cnp.npy_intp[2] shape = [batch_size, output_count]
    cdef LayerJob job
    job.is_f64, job.relu, job.output_count = itemsize == 8, relu, output_count
    job.bias = get_contiguous_data(bias, dtype, 1, &shape[1])
    job.relu_output = get_contiguous_data(gate, dtype, 2, shape)
    job.column_squares = get_writable_data(squares, dtype, 1, &shape[1])
    if (
        a.shape[1] != input_count
        or (bias is not None and not job.bias)
        or (gate is not None and not job.relu_output)
        or (squares is not None and not job.column_squares)
        or (out is not None and not get_writable_data(out, dtype, 2, shape))
    ):
        return None
    cdef ndarray output = cnp.PyArray_EMPTY(2, shape, dtype, False) if out is None else out
    job.output = output.data

    cdef bint is_empty = not (batch_size and input_count and output_count)
    if is_empty or (not always and should_use_blas(batch_size, input_count, output_count)):
        if job.column_squares:
            np.add(squares, np.einsum("ij,ij->j", b, b), out=squares)
        multiply_with_blas(&job, a, b, output)
        return output

    set_layer_product(&job, describe_product(a, b, False))
    cdef Py_ssize_t cost = estimate_layer_cost(&job)
    cdef Py_ssize_t thread_count = max(min(get_max_threads(), cost // MIN_COST_PER_THREAD), 1)
    if thread_count > 1 and not use_openmp:
        keep_workers_spinning()
    cdef Py_ssize_t tile_count = plan_layer_tiles(&job, thread_count)
    run_autotuned(run_layer_tile, &job, tile_count, cost, layer_autotuners, False, use_openmp)
    return output
