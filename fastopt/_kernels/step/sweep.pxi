# The sweep: applies every stage and the update rule to contiguous elements, one small block at a time.
#
# Everything is inlined and the block length is a constant. Memory is thus traversed once, the stages overlap
# with the rule's square roots and divisions, and the scalars stay in registers. Calls stages.pxi.

from libc.string cimport memcpy, memset

from ..common.atomics cimport atomic_swap
from ..common.loops cimport get_thread_scratch
from ..common.machine cimport CACHE_LINE, prefetch_bytes
from ..common.plan cimport *
from ..common.real cimport real


cdef enum:
    BLOCK = 64  # elements; clang unrolls a shorter loop before it can vectorise it
    JIT_BLOCK = 1024  # amortises the call and the scalar setup of a function that is not inlined
    NAMED_SLOTS = 3
    PER_ELEMENT_ROLES = 56  # the bits of LOW, HIGH and LR_SCALE
    FIRST_SUMMAND = 5  # MAX_SLOTS - NAMED_SLOTS: the index of the first sum's buffer after the further slots
    MIN_ALIGNED_SIZE = 1024  # elements; in a shorter sweep, alignment does not pay for the extra block


# (n, parameter, gradient, three slots, the further slots and then a buffer for each sum, scalars)
ctypedef void (*Float32BlockFunction)(Py_ssize_t, float*, const float*, float*, float*, float*, float**,
                                      const float*) noexcept nogil
ctypedef void (*Float64BlockFunction)(Py_ssize_t, double*, const double*, double*, double*, double*, double**,
                                      const double*) noexcept nogil
# (n, parameter, gradient, all slots, scalars, gradient to prefetch) -> whether any result was invalid
ctypedef int (*JitBlockFunction)(Py_ssize_t, void*, const void*, void**, const double*, size_t) noexcept nogil


cdef inline real* get_block_pointer(const Sweep* sweep, int role, Py_ssize_t start,
                                    real dtype_tag) noexcept nogil:
    return <real*> sweep.arrays[role] + start if sweep.arrays[role] else NULL


cdef inline void apply_rule(void* rule, const Sweep* sweep, Py_ssize_t start, Py_ssize_t n, real* param,
                            const real* grad, const real* scalars, double* lanes) noexcept nogil:
    cdef (real*)[MAX_SLOTS + MAX_SUMS] slots
    cdef real[MAX_SUMS * BLOCK] terms
    cdef Task* task = sweep.span.task
    cdef int index
    for index in range(NAMED_SLOTS):
        slots[index] = get_block_pointer[real](sweep, FIRST_SLOT + index, start, 0)
    if task.roles > FIRST_SLOT + NAMED_SLOTS:
        for index in range(NAMED_SLOTS, MAX_SLOTS):
            slots[index] = get_block_pointer[real](sweep, FIRST_SLOT + index, start, 0)
    else:
        for index in range(NAMED_SLOTS, MAX_SLOTS):
            slots[index] = NULL
    for index in range(MAX_SUMS):
        slots[MAX_SLOTS + index] = &terms[index * BLOCK]
    if rule == NULL:
        jit_function = <JitBlockFunction> task.loop.blocks[task.is_f64]
        next_grad_address = <size_t> sweep.arrays[GRAD] + (start + n) * sizeof(real)
        if jit_function(n, param, grad, <void**> &slots[0], &task.scalars.f64[FIRST_SCALAR],
                        next_grad_address):
            atomic_swap(&task.error_flags.bad_result, True)
        return
    if real is float:
        (<Float32BlockFunction> rule)(n, param, grad, slots[0], slots[1], slots[2], &slots[NAMED_SLOTS],
                                      scalars)
    else:
        (<Float64BlockFunction> rule)(n, param, grad, slots[0], slots[1], slots[2], &slots[NAMED_SLOTS],
                                      scalars)
    for index in range(task.loop.sums if lanes else 0):
        add_terms(n, &terms[index * BLOCK], lanes + index * LANES)


cdef inline void update_block(void* rule, const Sweep* sweep, Py_ssize_t start, Py_ssize_t n, real* grad,
                              real* old_param, const Options* options, const real* scalars,
                              double* lanes) noexcept nogil:
    cdef real* param = <real*> sweep.arrays[PARAM] + start
    if sweep.arrays[LR_SCALE]:
        memcpy(old_param, param, n * sizeof(real))
    if options.clip_value:
        clip(n, grad, -scalars[CLIP_VALUE], scalars[CLIP_VALUE])
    if options.decoupled:
        scale(n, param, param, scalars[DECAY_FACTOR])
    elif options.coupled:
        add_weight_decay(n, grad, param, scalars[COUPLED_DECAY])
    apply_rule(rule, sweep, start, n, param, grad, scalars + FIRST_SCALAR, lanes)
    if sweep.arrays[LR_SCALE]:
        scale_updates(n, param, old_param, <real*> sweep.arrays[LR_SCALE] + start)
    if options.bounded:
        clip(n, param, scalars[LOWER_BOUND], scalars[UPPER_BOUND])
    if sweep.arrays[LOW] or sweep.arrays[HIGH]:
        clip_elementwise(n, param, get_block_pointer[real](sweep, LOW, start, 0),
                         get_block_pointer[real](sweep, HIGH, start, 0))
    if sweep.arrays[EMA]:
        update_ema(n, <real*> sweep.arrays[EMA] + start, param, scalars[EMA_RATE], scalars[EMA_NOISE])


cdef inline const real* get_scalars(const Task* task, real dtype_tag) noexcept nogil:
    if real is float:
        return task.scalars.f32
    else:
        return task.scalars.f64


cdef void update_general_block(void* rule, const Sweep* sweep, Py_ssize_t start, Py_ssize_t n, real* grad,
                               real* old_param) noexcept nogil:
    """Update a block of any length. Elements with an invalid gradient are skipped."""
    cdef const Span* span = sweep.span
    cdef Task* task = span.task
    cdef real overflow_scale = <real> task.overflow_scale
    cdef Py_ssize_t run_start = 0, end = n
    scale(n, grad, <real*> sweep.arrays[GRAD] + start, <real> span.factor)
    cdef bint has_invalid_grad = span.checking and has_invalid(n, grad, overflow_scale)
    if has_invalid_grad:
        atomic_swap(&task.error_flags.bad_gradient, True)
    while run_start < n:
        if has_invalid_grad:
            end = run_start
            while end < n and not has_invalid(1, &grad[end], overflow_scale):
                end += 1
        update_block(rule, sweep, start + run_start, end - run_start, &grad[run_start], old_param,
                     &task.scalars.options, get_scalars(task, overflow_scale), span.lanes)
        run_start = end + 1
    if sweep.clearing:
        memset(<real*> sweep.arrays[GRAD] + start, 0, n * sizeof(real))


cdef inline void prefetch_role(const Sweep* sweep, int role, Py_ssize_t start, real dtype_tag) noexcept nogil:
    if sweep.in_place >> role & 1:
        prefetch_bytes(<size_t> sweep.arrays[role] + start * sizeof(real), BLOCK * sizeof(real))


cdef inline void sweep_blocks(void* rule, const Sweep* shared_sweep, Py_ssize_t n, real factor,
                              bint has_options) noexcept nogil:
    # No store to an array can alias these local copies, so they stay in registers.
    cdef Sweep sweep = shared_sweep[0]
    cdef const Span* span = sweep.span
    cdef Options options = span.task.scalars.options
    cdef double* lanes = span.lanes if has_options else NULL
    cdef Py_ssize_t lookahead = span.lookahead, start = 0
    cdef bint checking = span.checking
    cdef real overflow_scale = <real> span.task.overflow_scale
    cdef real[SCALARS] scalars
    cdef real[BLOCK] grad, old_param, general_grad
    cdef int role
    memcpy(scalars, get_scalars(span.task, factor), sizeof(scalars))
    if not has_options:
        options.clip_value = options.coupled = options.bounded = sweep.clearing = False
        sweep.arrays[EMA] = NULL
    cdef bint per_element = has_options and span.task.present & PER_ELEMENT_ROLES
    sweep.arrays[LOW] = sweep.arrays[HIGH] = sweep.arrays[LR_SCALE] = NULL
    # State arrays have their parameter's offset in a cache line, so this aligns every store. It is skipped
    # for kernels with sums, whose order must not depend on addresses.
    if n >= MIN_ALIGNED_SIZE and sweep.in_place >> PARAM & 1 and not lanes:
        if start := -<size_t> sweep.arrays[PARAM] % CACHE_LINE // sizeof(real):
            update_general_block(rule, shared_sweep, 0, start, &general_grad[0], &old_param[0])
    while start + BLOCK <= n:
        if lookahead:
            prefetch_role[real](&sweep, PARAM, start + lookahead, 0)
            prefetch_role[real](&sweep, GRAD, start + lookahead, 0)
            if has_options:
                prefetch_role[real](&sweep, EMA, start + lookahead, 0)
            for role in range(FIRST_SLOT, FIRST_SLOT + NAMED_SLOTS):
                prefetch_role[real](&sweep, role, start + lookahead, 0)
        scale(BLOCK, &grad[0], <real*> sweep.arrays[GRAD] + start, factor)
        if per_element or checking and has_invalid(BLOCK, &grad[0], overflow_scale):
            update_general_block(rule, shared_sweep, start, BLOCK, &general_grad[0], &old_param[0])
        else:
            update_block(rule, &sweep, start, BLOCK, &grad[0], &old_param[0], &options, &scalars[0], lanes)
            if sweep.clearing:
                # Given a literal 0, gcc uses a string instruction that is slow to start.
                fill(BLOCK, <real*> sweep.arrays[GRAD] + start, overflow_scale - overflow_scale)
        start += BLOCK
    if start < n:
        update_general_block(rule, shared_sweep, start, n - start, &general_grad[0], &old_param[0])


cdef inline void sweep_with(void* rule, const Sweep* sweep, Py_ssize_t n, real dtype_tag) noexcept nogil:
    """The sweep of a built-in kernel, whose block function `rule` is inlined into it."""
    cdef const Options* options = &sweep.span.task.scalars.options
    cdef real factor = <real> sweep.span.factor
    cdef real[BLOCK] grad, old_param
    if n < BLOCK:
        update_general_block(rule, sweep, 0, n, &grad[0], &old_param[0])
        return
    # The loop is compiled twice, since untaken branches would slow the case without options by 10%.
    if (
        options.clip_value or options.coupled or options.bounded or sweep.clearing or sweep.span.lanes
        or sweep.span.task.present & (PER_ELEMENT_ROLES | 1 << EMA)
    ):
        sweep_blocks(rule, sweep, n, factor, has_options=True)
    else:
        sweep_blocks(rule, sweep, n, factor, has_options=False)


cdef void sweep_jit(const Sweep* sweep, Py_ssize_t n, real dtype_tag) noexcept nogil:
    """The sweep of a kernel whose block function Numba compiled."""
    cdef char* scratch = NULL
    cdef Py_ssize_t start = 0
    get_thread_scratch(&scratch, 2 * JIT_BLOCK * sizeof(real))
    # The first block ends on a cache line.
    cdef Py_ssize_t end = -<size_t> sweep.arrays[PARAM] % CACHE_LINE // sizeof(real) + JIT_BLOCK - 16
    while start < n:
        grad = <real*> scratch
        update_general_block(NULL, sweep, start, min(n, end) - start, grad, grad + JIT_BLOCK)
        start, end = end, end + JIT_BLOCK
