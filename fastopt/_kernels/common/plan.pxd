# The data structures that describe one optimizer step. The engine fills them in, and the kernels read them.
#
# They are plain C structs, so that one engine can drive the module of any SIMD level without the GIL. A Plan
# has one Task per parameter. A task's Source splits it into Spans, and a Sweep updates contiguous elements.

from libc.stdint cimport uint16_t, uint32_t


cdef enum:
    MAX_SLOTS = 8  # a kernel's arrays other than the parameter and the gradient
    MAX_SUMS = 2  # reductions that one kernel may compute
    MAX_AXES = 64  # NumPy's limit
    MAX_CHUNKS = 1024
    TILE = 256  # elements that are converted at a time, and that share a scale in INT8
    LANES = 32  # partial sums in a fixed pattern, so that every SIMD level adds in the same order
    LOOKAHEAD = 3072  # the prefetch distance, in bytes of the parameter


cdef enum:  # the roles of an operand
    PARAM
    GRAD
    EMA
    LOW
    HIGH
    LR_SCALE
    FIRST_SLOT
    COMPENSATION = 14  # of a 16-bit parameter; only the roles before it are passed to the sweep
    POSITION  # has no memory: its offsets are the elements' indices in C order
    ROLES


cdef enum Format:
    FLOAT32
    FLOAT64
    BFLOAT16
    FLOAT16
    INT8


cdef struct Operand:
    char* data  # NULL for an array that is not in use
    Py_ssize_t* strides  # in bytes, in the order of Task.shape
    Py_ssize_t row_stride
    uint16_t* scales  # of INT8
    Format format
    unsigned char width  # bytes of an element
    unsigned char packed  # contiguous in the task's order of traversal
    unsigned char direct  # packed and in the compute dtype, so it is used in place
    unsigned char written


cdef struct Options:
    bint clip_value
    bint coupled  # weight decay
    bint decoupled
    bint bounded


cdef enum:  # the scalars of the shared options, which the kernel's own follow
    SIGN
    CLIP_VALUE
    COUPLED_DECAY
    DECAY_FACTOR  # the factor of decoupled weight decay
    LOWER_BOUND
    UPPER_BOUND
    EMA_RATE
    EMA_NOISE
    FIRST_SCALAR
    SCALARS = 32


cdef struct Scalars:
    # Shared by the parameters of a group that have the same step count.
    Options options
    unsigned long long seed
    long long step
    float[SCALARS] f32
    double[SCALARS] f64


cdef struct Row:
    Py_ssize_t index
    char* gradient


cdef struct Product:
    # a (m x k) @ b (k x n). `rs` and `cs` are row and column strides, in elements.
    const void* a
    const void* b
    Py_ssize_t m
    Py_ssize_t k
    Py_ssize_t n
    Py_ssize_t rs_a
    Py_ssize_t cs_a
    Py_ssize_t rs_b
    Py_ssize_t cs_b
    size_t serial  # A unique nonzero value lets a thread reuse its packed copy of b.


cdef struct SumOfSquares:
    # Accumulated in about twice the precision of the terms.
    double f32_sum
    double f64_sum
    double f64_error


cdef struct Task
cdef struct Span
cdef struct Sweep

# A source passes the gradient of the elements [start, stop) to `span.visit`, one span at a time.
ctypedef void (*Source)(Span* span, Py_ssize_t start, Py_ssize_t stop) noexcept nogil
ctypedef void (*Visit)(const Span* span) noexcept nogil
# The last argument only selects the precision.
ctypedef void (*Float32Sweep)(const Sweep* sweep, Py_ssize_t n, float dtype_tag) noexcept nogil
ctypedef void (*Float64Sweep)(const Sweep* sweep, Py_ssize_t n, double dtype_tag) noexcept nogil


cdef struct KernelFunctions:
    Float32Sweep f32
    Float64Sweep f64
    (void*)[2] blocks  # the float32 and float64 block functions of a Numba kernel
    int sums
    bint reads_gradient


cdef struct ErrorFlags:
    long bad_gradient
    long overflow  # of a 16-bit parameter
    long bad_result  # of a user's rule


cdef struct Task:
    # One parameter. `shape` is traversed in C order: once, or once for each of `rows`.
    Py_ssize_t start  # the index of its first element among all elements of the step
    Py_ssize_t size
    Py_ssize_t walk_size
    Py_ssize_t* shape
    Source source
    const KernelFunctions* loop
    const Scalars* scalars
    int axes
    int roles  # The roles from this one up to COMPENSATION are unused.
    unsigned present  # a bit for each role in use, except GRAD
    unsigned direct  # a bit for each of those that is used in place
    bint is_f64  # the compute dtype
    bint rounded  # An operand is written in a low-precision format.
    bint clear_gradient
    bint norm_known
    double overflow_scale  # 2 / the smallest gradient whose square would overflow
    Py_ssize_t scaled_row  # the row length at which INT8 blocks restart, or 0
    ErrorFlags error_flags
    Operand[ROLES] operands
    Row* rows
    char* zeros  # the gradient of the rows that a RowGrad omits
    Product product


cdef struct Span:
    # Elements [start, stop) of one task. Element i's gradient is at gradient.data + i * gradient.width.
    Task* task
    Visit visit
    Operand gradient
    Py_ssize_t row
    Py_ssize_t start
    Py_ssize_t stop
    Py_ssize_t lookahead  # the prefetch distance in elements; 0 if the source prefetches
    double factor
    bint measuring
    bint checking
    SumOfSquares* squares
    double* lanes  # MAX_SUMS times LANES


cdef struct Sweep:
    (void*)[COMPENSATION] arrays  # by role: contiguous and in the compute dtype, or NULL
    const Span* span
    unsigned in_place  # a bit for each role whose array is not a staged copy, and so is prefetched
    bint clearing


cdef struct Plan:
    Task** tasks
    Py_ssize_t task_count
    Py_ssize_t work
    Py_ssize_t chunk_size
    double grad_scale
    bint measured  # The norm pass found every gradient element valid.
    SumOfSquares* squares  # one for each chunk
    double* sums  # MAX_SUMS for each pair of a chunk and a task, at the sum of their indices


cdef inline Py_ssize_t round_up(Py_ssize_t count, Py_ssize_t unit) noexcept nogil:
    return (count + unit - 1) // unit * unit


cdef inline double add_exactly(double total, double term, double* error) noexcept nogil:
    """Return total + term, and add what rounding lost to `error` (Knuth's two-sum)."""
    cdef double result = total + term
    cdef double part = result - total
    error[0] += (total - (result - part)) + (term - part)
    return result


cdef inline double compute_dither(long long step) noexcept nogil:
    """Return a number in (-0.5, 0.5), from a low-discrepancy golden-ratio sequence over the steps."""
    return (<uint32_t> step * <uint32_t> 0x9E3779B9u * 2.0 ** -32 - 0.5) * (1 - 2.0 ** -16)


cdef inline void visit_tile(Span* span, Py_ssize_t start, Py_ssize_t n, void* tile) noexcept nogil:
    """Visit `n` elements whose gradient is in the buffer `tile`, in the compute dtype."""
    span.gradient.width = sizeof(double) if span.task.is_f64 else sizeof(float)
    span.gradient.direct = True
    span.gradient.data = <char*> (<size_t> tile - start * span.gradient.width)
    span.start, span.stop = start, start + n
    span.visit(span)
