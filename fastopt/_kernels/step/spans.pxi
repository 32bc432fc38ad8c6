# The update and the squared norm of one span of a task.
#
# Contiguous operands in the compute dtype are used in place. The others are staged: converted a tile at a
# time into thread-local buffers that stay in L1. Calls codecs.pxi, stages.pxi and staging.pxi.

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memset

from ..common.atomics cimport atomic_swap
from ..common.loops cimport get_thread_scratch
from ..common.plan cimport *
from ..common.real cimport real


cdef enum:
    STAGING_SIZE = 512  # two blocks of INT8
    PADDED_STAGING_SIZE = 552  # avoids 4K aliasing between the buffers


cdef struct StagingBuffers:
    double[COMPENSATION][PADDED_STAGING_SIZE] values  # by role
    double[STAGING_SIZE] stored  # the raw bytes of a strided operand
    short[STAGING_SIZE] compensation
    uint32_t[STAGING_SIZE] noise


cdef inline StagingBuffers* get_staging_buffers() noexcept nogil:
    cdef char* scratch = NULL
    get_thread_scratch(&scratch, sizeof(StagingBuffers))
    return <StagingBuffers*> scratch


cdef inline char* get_address(const Span* span, const Operand* operand, Py_ssize_t start) noexcept nogil:
    return operand.data + span.row * operand.row_stride + start * operand.width


cdef inline char* gather_stored(void* buffer, const Span* span, const Operand* operand, Py_ssize_t start,
                                Py_ssize_t n) noexcept nogil:
    """Return the stored elements as contiguous memory: in place if possible, else in `buffer`."""
    if not operand.packed:
        copy_tile(<char*> buffer, span.task, operand, span.row, start, n, False)
        return <char*> buffer
    return get_address(span, operand, start)


cdef inline real* load_tile(real* tile, StagingBuffers* buffers, const Span* span, const Operand* operand,
                            Py_ssize_t start, Py_ssize_t n, const void* companion) noexcept nogil:
    if operand.direct:
        return <real*> get_address(span, operand, start)
    if not operand.packed and operand.width == sizeof(real):
        return <real*> gather_stored(tile, span, operand, start, n)
    stored = gather_stored(buffers.stored, span, operand, start, n)
    decode(operand.format, n, tile, stored, companion, span.lookahead)
    return tile


cdef inline void store_tile(real* tile, StagingBuffers* buffers, const Span* span, const Operand* operand,
                            Py_ssize_t start, Py_ssize_t n, void* companion, uint32_t dither) noexcept nogil:
    cdef char* stored = get_address(span, operand, start) if operand.packed else <char*> buffers.stored
    if not operand.packed and operand.width == sizeof(real):
        stored = <char*> tile
    elif encode(operand.format, n, tile, stored, companion, buffers.noise, dither, span.lookahead):
        atomic_swap(&span.task.error_flags.overflow, True)
    if not operand.packed:
        copy_tile(stored, span.task, operand, span.row, start, n, True)


cdef inline uint32_t hash_dither(const Scalars* scalars, int role) noexcept nogil:
    """Hash the seed, the step and the role with the output function of SplitMix64."""
    cdef uint64_t slot = role - FIRST_SLOT if role >= FIRST_SLOT else MAX_SLOTS
    cdef uint64_t bits = (scalars.seed + 1) * 0x9E3779B97F4A7C15ull + <uint64_t> scalars.step * 3
    bits += slot % 3 + (slot // 3 << 60)
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull
    return (bits ^ (bits >> 31)) >> 32


cdef inline void run_sweep(const Sweep* sweep, Py_ssize_t n, real dtype_tag) noexcept nogil:
    if real is float:
        sweep.span.task.loop.f32(sweep, n, 0)
    else:
        sweep.span.task.loop.f64(sweep, n, 0)


cdef void update_by_tiles(Sweep* sweep, unsigned staged_roles, real dtype_tag) noexcept nogil:
    """`staged_roles` has a bit for each operand that cannot be used in place."""
    cdef const Span* span = sweep.span
    cdef const Task* task = span.task
    cdef const Operand* compensation = &task.operands[COMPENSATION]
    cdef const Operand* operand
    cdef StagingBuffers* buffers = get_staging_buffers()
    cdef (void*)[COMPENSATION] companions
    cdef uint32_t[COMPENSATION] dithers
    cdef Py_ssize_t start = span.start, n, block = 0, left_in_row = span.stop - start
    cdef bint is_c_order = task.operands[POSITION].packed  # Then tiles' noise differs by a constant.
    cdef uint32_t noise_offset
    cdef int role
    for role in range(task.roles if task.rounded else 0):
        dithers[role] = hash_dither(task.scalars, role)
    if task.rounded and is_c_order:
        fill_noise(buffers.noise, task, span.row, start, min(<Py_ssize_t> STAGING_SIZE, span.stop - start))
    if task.scaled_row:
        n = span.row * task.walk_size + start
        block = n // task.scaled_row * (round_up(task.scaled_row, TILE) // TILE) + n % task.scaled_row // TILE
        left_in_row = task.scaled_row - n % task.scaled_row
    while start < span.stop:
        n = min(<Py_ssize_t> STAGING_SIZE, span.stop - start, left_in_row)
        for role in range(task.roles):
            if sweep.arrays[role] == NULL:
                continue
            operand = &span.gradient if role == GRAD else &task.operands[role]
            companions[role] = operand.scales + block if operand.scales else NULL
            if role == PARAM and compensation.data:
                companions[role] = gather_stored(buffers.compensation, span, compensation, start, n)
            tile = <real*> buffers.values[role]
            sweep.arrays[role] = load_tile(tile, buffers, span, operand, start, n, companions[role])
        if not task.loop.reads_gradient:
            sweep.arrays[GRAD] = sweep.arrays[PARAM]
        run_sweep(sweep, n, dtype_tag)
        if not task.loop.reads_gradient:
            sweep.arrays[GRAD] = NULL
        if task.rounded and not is_c_order:
            fill_noise(buffers.noise, task, span.row, start, n)
        noise_offset = <uint32_t> (start - span.start) * GOLDEN_RATIO_32 if is_c_order else 0
        for role in range(task.roles):
            if staged_roles >> role & 1 and task.operands[role].written:
                store_tile(<real*> sweep.arrays[role], buffers, span, &task.operands[role], start, n,
                           companions[role], dithers[role] + noise_offset if task.rounded else 0)
        if compensation.written and not compensation.packed:
            copy_tile(<char*> buffers.compensation, task, compensation, span.row, start, n, True)
        if task.clear_gradient and not sweep.clearing:
            memset(get_address(span, &span.gradient, start), 0, n * span.gradient.width)
        block += round_up(n, TILE) // TILE
        start, left_in_row = start + n, left_in_row - n or task.scaled_row


cdef inline void update_span(const Span* span, real dtype_tag) noexcept nogil:
    """Update the span in one sweep, or tile by tile if an operand must be staged."""
    cdef const Task* task = span.task
    cdef unsigned staged_roles = task.present & ~task.direct
    cdef int role
    cdef Sweep sweep
    sweep.span, sweep.in_place = span, task.direct
    sweep.clearing = task.clear_gradient and span.gradient.direct
    for role in range(COMPENSATION):
        sweep.arrays[role] = NULL
        if task.present >> role & 1:
            sweep.arrays[role] = get_address(span, &task.operands[role], span.start)
    if task.loop.reads_gradient:
        sweep.arrays[GRAD] = get_address(span, &span.gradient, span.start)
        if not span.gradient.direct:
            staged_roles |= 1u << GRAD
        elif span.gradient.data == task.operands[GRAD].data:  # and not a buffer of the source
            sweep.in_place |= 1u << GRAD
    if staged_roles:
        update_by_tiles(&sweep, staged_roles, dtype_tag)
        return
    if not task.loop.reads_gradient:
        sweep.arrays[GRAD] = sweep.arrays[PARAM]
    run_sweep(&sweep, span.stop - span.start, dtype_tag)


cdef inline void measure_span(const Span* span, real factor) noexcept nogil:
    cdef StagingBuffers* buffers = NULL if span.gradient.direct else get_staging_buffers()
    cdef real[TILE] buffer
    cdef double[LANES] totals, errors
    cdef double total = 0, overflow_scale = span.task.overflow_scale
    cdef SumOfSquares* squares = span.squares
    cdef Py_ssize_t start = span.start, n, lane
    for lane in range(LANES):
        totals[lane] = errors[lane] = 0
    while start < span.stop:
        n = span.stop - start if span.gradient.direct else min(TILE, span.stop - start)
        add_squares(n, load_tile(&buffer[0], buffers, span, &span.gradient, start, n, NULL), factor, totals,
                    errors)
        start += n
    for lane in range(LANES):
        total += totals[lane]
        if real is double:
            squares.f64_sum = add_exactly(squares.f64_sum, totals[lane], &squares.f64_error)
            squares.f64_error += errors[lane]
    if real is float:
        squares.f32_sum += total
    # One invalid element would make the sum at least this large, so a smaller sum needs no check.
    start = span.stop if total * overflow_scale * overflow_scale < 1 else span.start
    while start < span.stop:
        n = min(TILE, span.stop - start)
        scale(n, &buffer[0], load_tile(&buffer[0], buffers, span, &span.gradient, start, n, NULL), factor)
        if has_invalid(n, &buffer[0], <real> overflow_scale):
            atomic_swap(&span.task.error_flags.bad_gradient, True)
        start += n


cdef void update_span_f32(const Span* span) noexcept nogil:
    update_span[float](span, 0)


cdef void update_span_f64(const Span* span) noexcept nogil:
    update_span[double](span, 0)


cdef void measure_span_f32(const Span* span) noexcept nogil:
    measure_span[float](span, <float> span.factor)


cdef void measure_span_f64(const Span* span) noexcept nogil:
    measure_span[double](span, span.factor)
