# Gradient sources for a dense array, a RowGrad and a transposed matrix. dense/gradient.pxi has ProductGrad's.
#
# A source chooses the order of traversal and passes spans to `span.visit`, so every rule and the norm pass
# work with every kind of gradient. Calls codecs.pxi.

from ..common.loops cimport get_thread_scratch
from ..common.machine cimport CACHE_LINE, prefetch_bytes
from ..common.plan cimport *
from ..common.real cimport real


cdef enum:
    PREFETCH_ROW_DISTANCE = 4
    PANEL_ROWS = 64
    COLUMN_GROUP = 8  # columns read together; more could collide in one cache set
    PANEL_STRIDE = 272  # TILE plus padding, which maps the panel's rows to different cache sets


cdef inline Py_ssize_t align_chunk_boundary(const Span* span, Py_ssize_t offset,
                                            Py_ssize_t size) noexcept nogil:
    """Round a chunk boundary up, so that it splits neither an int8 block nor a cache line."""
    cdef const Task* task = span.task
    cdef const Operand* param = &task.operands[PARAM]
    cdef Py_ssize_t column
    if offset == 0 or offset >= size or span.measuring:  # Sums must not depend on addresses.
        return min(offset, size)
    if task.scaled_row:
        column = offset % task.scaled_row
        return offset - column + min(round_up(column, TILE), task.scaled_row)
    if span.lanes or task.rows:
        return offset
    return min(offset + <Py_ssize_t> (-<size_t> param.data % CACHE_LINE // param.width), size)


cdef inline Py_ssize_t get_lookahead(const Task* task) noexcept nogil:
    return LOOKAHEAD // (sizeof(double) if task.is_f64 else sizeof(float))


cdef void from_memory(Span* span, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t size = span.task.size
    span.start, span.stop = align_chunk_boundary(span, start, size), align_chunk_boundary(span, stop, size)
    span.lookahead = get_lookahead(span.task)
    span.visit(span)


cdef inline void prefetch_row(const Task* task, const Operand* operand, Py_ssize_t row) noexcept nogil:
    cdef size_t address = <size_t> operand.data + row * operand.row_stride
    if operand.written and operand.packed:
        prefetch_bytes(address, address % CACHE_LINE + min(task.walk_size, <Py_ssize_t> TILE) * operand.width)


cdef void from_rows(Span* span, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef const Task* task = span.task
    cdef Py_ssize_t width = task.walk_size, end_row = (stop + width - 1) // width, row_position
    cdef int role
    span.lookahead = get_lookahead(task) if task.zeros else 0
    for row_position in range(start // width, end_row):
        if span.measuring and task.rows[row_position].gradient == task.zeros:
            continue
        if not (span.measuring or task.zeros) and row_position + PREFETCH_ROW_DISTANCE < end_row:
            for role in range(task.roles):
                prefetch_row(task, &task.operands[role],
                             task.rows[row_position + PREFETCH_ROW_DISTANCE].index)
        span.row, span.gradient.data = task.rows[row_position].index, task.rows[row_position].gradient
        span.start = align_chunk_boundary(span, max(start - row_position * width, 0), width)
        span.stop = align_chunk_boundary(span, stop - row_position * width, width)
        span.visit(span)


cdef inline void read_columns(real* panel, Py_ssize_t height, Py_ssize_t width, const char* source,
                              const Py_ssize_t* strides, stored_real item) noexcept nogil:
    for row in range(height):
        for column in range(width):
            decode_float(1, panel + row * PANEL_STRIDE + column,
                         source + row * strides[0] + column * strides[1], item)


cdef inline void read_panel(real* panel, Py_ssize_t height, Py_ssize_t width, const char* source,
                            const Py_ssize_t* strides, stored_real item) noexcept nogil:
    cdef Py_ssize_t grouped_width = width - width % COLUMN_GROUP, column
    for group in range(width // COLUMN_GROUP):
        column = group * COLUMN_GROUP
        read_columns(panel + column, height, COLUMN_GROUP, source + column * strides[1], strides, item)
    read_columns(panel + grouped_width, height, width - grouped_width, source + grouped_width * strides[1],
                 strides, item)


cdef inline void visit_panels(Span* span, Py_ssize_t start, Py_ssize_t stop, real* panel) noexcept nogil:
    cdef const Operand* gradient = &span.task.operands[GRAD]
    cdef Py_ssize_t rows = span.task.shape[0], columns = span.task.shape[1]
    cdef Py_ssize_t first_row = start // (PANEL_ROWS * columns) * PANEL_ROWS, first_column, height, width
    span.lookahead = 0
    while first_row * columns < stop:
        height, first_column = min(<Py_ssize_t> PANEL_ROWS, rows - first_row), 0
        while first_column < columns:
            width = min(<Py_ssize_t> TILE, columns - first_column)
            if start <= first_row * columns + first_column * height < stop:
                source = gradient.data + first_row * gradient.strides[0] + first_column * gradient.strides[1]
                if gradient.format == FLOAT32:
                    read_panel[real, float](panel, height, width, source, gradient.strides, 0)
                else:
                    read_panel[real, double](panel, height, width, source, gradient.strides, 0)
                for row in range(height):
                    visit_tile(span, (first_row + row) * columns + first_column, width,
                               &panel[row * PANEL_STRIDE])
            first_column += width
        first_row += height


cdef void from_transposed(Span* span, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Copy a column-major gradient in panels, since reading it by rows costs a cache line per element.

    Visits the panels whose first element is in [start, stop), with elements numbered panel by panel.
    """
    cdef char* panel = NULL
    get_thread_scratch(&panel, PANEL_ROWS * PANEL_STRIDE * sizeof(double))
    if span.task.is_f64:
        visit_panels(span, start, stop, <double*> panel)
    else:
        visit_panels(span, start, stop, <float*> panel)
