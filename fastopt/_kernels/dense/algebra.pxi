# The general matrix multiplication of Muon and SOAP: out = alpha * a @ b + beta * addend + diagonal * I.
#
# Their Gram matrices and Newton-Schulz polynomials are symmetric. Computing only the tiles on and below the
# diagonal, and mirroring them in the epilogue, halves the work. Calls macro_kernel.pxi and matrices.pxi.

cimport numpy as cnp
from numpy cimport ndarray

from ..common.plan cimport Product, round_up
from ..common.real cimport real
from ..pool.autotuner cimport AutotunersBySize, run_autotuned


cdef enum:
    MAX_GEMM_ROW_BYTES = 512  # nc
    MAX_GEMM_MC = 384


cdef struct GemmJob:
    Product product
    bint is_f64
    bint symmetric
    double alpha
    double beta
    double diagonal
    void* out  # (m, n), with contiguous rows
    const void* addend  # likewise, or NULL
    Py_ssize_t ld_out
    Py_ssize_t ld_addend
    # Set by plan_gemm_tiles.
    Py_ssize_t mc
    Py_ssize_t nc
    Py_ssize_t kc
    Py_ssize_t tile_row_count


cdef inline void store_gemm_rows(const Tile* tile, Py_ssize_t first_row, Py_ssize_t mr, real* restrict c,
                                 Py_ssize_t ldc) noexcept nogil:
    cdef const GemmJob* job = <const GemmJob*> tile.context
    cdef real alpha = <real> job.alpha, beta = <real> job.beta, value
    cdef Py_ssize_t jc = tile.jc, nc = tile.nc, ld_out = job.ld_out, row, column
    cdef real* out = <real*> job.out
    for row in range(first_row, first_row + mr):
        # The result is formed in `c` first, because `out` may alias `addend`.
        values, target = c + (row - first_row) * ldc, out + row * ld_out + jc
        addend = <const real*> job.addend + row * job.ld_addend + jc if job.addend else NULL
        for column in range(nc):
            value = alpha * values[column]
            values[column] = value + beta * addend[column] if addend else value
        if jc <= row < jc + nc:
            values[row - jc] += <real> job.diagonal
        for column in range(nc):
            target[column] = values[column]
    for column in range(nc if job.symmetric else 0):  # Mirror the rows below the diagonal block.
        for row in range(max(first_row, jc + nc), first_row + mr):
            out[(jc + column) * ld_out + row] = c[(row - first_row) * ldc + column]


cdef void run_gemm_epilogue(const Tile* tile, Py_ssize_t first_row, Py_ssize_t mr, void* c,
                            Py_ssize_t ldc) noexcept nogil:
    if (<const GemmJob*> tile.context).is_f64:
        store_gemm_rows(tile, first_row, mr, <double*> c, ldc)
    else:
        store_gemm_rows(tile, first_row, mr, <float*> c, ldc)


cdef void run_gemm_tile(void* context, Py_ssize_t tile_index) noexcept nogil:
    """Compute one tile. Tiles are in column-major order, and start at the diagonal if `symmetric`."""
    cdef GemmJob* job = <GemmJob*> context
    cdef Py_ssize_t m = job.product.m, n = job.product.n
    cdef Py_ssize_t jc = tile_index // job.tile_row_count * job.nc
    cdef Py_ssize_t ic = tile_index % job.tile_row_count * job.mc + (jc if job.symmetric else 0)
    cdef Tile tile = Tile(
        product=&job.product, ic=ic, jc=jc, mc=min(job.mc, m - ic), nc=min(job.nc, n - jc), kc=job.kc,
        skip_packing_b=False, column_squares=NULL, context=job, epilogue=run_gemm_epilogue,
        prefetch_epilogue=NULL,
    )
    if ic < m:
        multiply_tile(&tile, job.is_f64)


cdef Py_ssize_t plan_gemm_tiles(GemmJob* job) noexcept nogil:
    """Choose the block sizes, and return the number of tiles."""
    cdef Py_ssize_t m = job.product.m, n = job.product.n, k = job.product.k
    cdef Py_ssize_t itemsize = 8 if job.is_f64 else 4, nr = NR_BYTES // itemsize
    cdef Py_ssize_t max_nc = MAX_GEMM_ROW_BYTES // itemsize
    # Narrow tiles waste less work above the diagonal. nc decides which elements are mirrored, so it must not
    # depend on the thread count.
    if job.symmetric:
        max_nc = min(max(m // 6 // nr, 128 // NR_BYTES, 1) * nr, max_nc)
    job.nc, job.kc = get_even_block_size(n, max_nc, nr), choose_kc(k, MAX_PACKED_A_KC)
    cdef Py_ssize_t max_mc = min(get_max_mc(k, job.kc, job.nc, itemsize), <Py_ssize_t> MAX_GEMM_MC) // MR * MR
    if not job.symmetric and n // job.nc % 2:  # An even number of tiles balances two threads.
        max_mc = min(max_mc, max(round_up(m, 2 * MR) // 2, 4 * MR))
    job.mc = get_even_block_size(m, max_mc, MR)
    job.tile_row_count = divide_up(m, job.mc)
    return job.tile_row_count * divide_up(n, job.nc)


cdef AutotunersBySize gemm_autotuners


cdef check_gemm_operand(ndarray array, str name, int dtype, Py_ssize_t m, Py_ssize_t n):
    if not (is_matrix(array, dtype) and array.shape[0] == m and array.shape[1] == n):
        raise ValueError(f"{name} must be an aligned array of shape ({m}, {n}) with the dtype of a and b")


def product(ndarray a not None, ndarray b not None, *, bint use_openmp=False, bint symmetric=False,
            double scale=1, ndarray addend=None, double keep=1, double diagonal=0, ndarray out=None):
    """Return `scale * a @ b + keep * addend + diagonal * I`.

    Args:
        a: Shape (m, k) with k > 0, float32 or float64.
        b: Shape (k, n), of the same dtype.
        use_openmp: Run on the threads of `set_openmp_runtime`.
        symmetric: The result is known to be symmetric, so most of its upper triangle is copied.
        addend: Shape (m, n).
        out: Shape (m, n), with contiguous rows. It receives the result, and may be `addend`.
    """
    cdef int dtype = cnp.PyArray_TYPE(a)
    if not (dtype in (cnp.NPY_FLOAT, cnp.NPY_DOUBLE) and is_matrix(a, dtype) and is_matrix(b, dtype)):
        raise ValueError("a and b must be aligned 2-D arrays, both float32 or both float64")
    cdef Py_ssize_t m = a.shape[0], k = a.shape[1], n = b.shape[1], itemsize = cnp.PyArray_ITEMSIZE(a)
    if not k == b.shape[0] > 0 or (symmetric and m != n):
        raise ValueError(f"cannot multiply shapes ({m}, {k}) and ({b.shape[0]}, {n}), symmetric={symmetric}")
    cdef cnp.npy_intp[2] shape = [m, n]
    out = cnp.PyArray_EMPTY(2, shape, dtype, False) if out is None else out
    check_gemm_operand(out, "out", dtype, m, n)
    cdef GemmJob job
    job.product, job.is_f64, job.symmetric = describe_product(a, b, False), itemsize == 8, symmetric
    job.alpha, job.beta, job.diagonal = scale, keep, diagonal
    job.out, job.ld_out, job.addend = out.data, out.strides[0] // itemsize, NULL
    if addend is not None:
        addend = addend if addend.strides[addend.ndim - 1] == itemsize else addend.copy()
        check_gemm_operand(addend, "addend", dtype, m, n)
        job.addend, job.ld_addend = addend.data, addend.strides[0] // itemsize
    if m and n:
        cost = m * n * k // (32 if symmetric else 16)
        run_autotuned(run_gemm_tile, &job, plan_gemm_tiles(&job), cost, gemm_autotuners, False, use_openmp)
    return out
