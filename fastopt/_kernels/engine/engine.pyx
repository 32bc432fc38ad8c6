"""One optimizer step as one compiled call.

A step has five stages: compute the scalars, convert unusual gradients, bind the gradients to tasks, run the
passes, and advance the counters. The first two can run user code, such as a schedule or `__array__`, so no
pointer is taken until they are done. Nothing is written until all input is validated.

The common case runs no Python per array. Everything else goes through `callbacks`, an instance of
`fastopt._core.callbacks.EngineCallbacks`, because the kernels import no Python module of the package.
"""

cimport cython
cimport numpy as cnp
from libc cimport math
from libc.float cimport FLT_MAX
from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy
from numpy cimport ndarray

from ..common.atomics cimport atomic_increment
from ..common.plan cimport *
from ..pool.autotuner cimport KEEP_GIL_BELOW, ThreadCountAutotuner, begin_run, end_run
from ..pool.fastopt_pool cimport Work, run_on_openmp, run_parallel

import numpy as np

cnp.import_array()

include "commit.pxi"
include "containers.pxi"
include "extents.pxi"
include "chunks.pxi"
include "scalars.pxi"
include "operands.pxi"
include "dense_grads.pxi"
include "product_grads.pxi"
include "row_grads.pxi"
include "zero_grad.pxi"
include "phases.pxi"
include "step_loop.pxi"


cdef enum:  # Indices into Engine.counts.
    STEP_COUNT = 0
    SKIPPED_COUNT = 1


@cython.final
cdef class GroupPlan:
    """The settings of one parameter group, in the form that a step reads."""

    cdef ScalarPacker packer  # None for a multi-pass rule.
    cdef object settings
    cdef object lr
    cdef bint has_schedule
    cdef double lr_scale, current_lr
    cdef Py_ssize_t last_index  # The parameter whose scalars were last computed in this step, or -1.


@cython.final
cdef class Engine:
    """Steps the parameters of one optimizer. engine.pyi describes the attributes that Python uses."""

    cdef public object grad_norm
    cdef public bint use_openmp, shared, has_pending_ema
    cdef readonly ndarray counts, steps, scalar_state
    cdef public Engine successor

    cdef object callbacks, acquire_lock, release_lock, root, compute_scalars, dense_kernels
    cdef list watches, parameters, groups
    cdef Kernel kernel  # None for a multi-pass rule.
    cdef tuple scalar_state_names
    cdef bint skips_nonfinite, is_stepping, has_ema
    cdef double clip_norm  # 0 disables clipping.
    cdef Work measure_chunk, update_chunk
    cdef Source dense_source, row_source, transposed_source, product_source
    cdef Plan plan
    cdef Py_ssize_t cost  # The cost of the plan, in updated elements.
    cdef ThreadCountAutotuner autotuner
    cdef ndarray task_memory, scalar_memory, square_memory, next_scalar_state, grad_extents
    cdef Memory written_memory  # The operands other than gradients; None after they have changed.

    def __init__(self, Py_ssize_t param_count, Py_ssize_t group_count, dict addresses, Kernel kernel,
                 compute_scalars, tuple scalar_state_names):
        self.parameters = [None] * param_count
        self.groups = [GroupPlan() for _ in range(group_count)]
        self.kernel = kernel
        self.compute_scalars = compute_scalars
        self.scalar_state_names = scalar_state_names
        self.measure_chunk = <Work> <size_t> addresses["measure_chunk"]
        self.update_chunk = <Work> <size_t> addresses["update_chunk"]
        self.dense_source = <Source> <size_t> addresses["from_memory"]
        self.row_source = <Source> <size_t> addresses["from_rows"]
        self.transposed_source = <Source> <size_t> addresses["from_transposed"]
        self.counts, self.steps = np.zeros(2, np.int64), np.zeros(param_count, np.int64)
        self.scalar_state, self.next_scalar_state = np.zeros((2, param_count, len(scalar_state_names)))
        self.task_memory = allocate_zeros(param_count, sizeof(Task*))
        self.scalar_memory = allocate_zeros(param_count, sizeof(Scalars))
        self.grad_extents = allocate_zeros(param_count, sizeof(Extent))
        self.square_memory = allocate_zeros(MAX_CHUNKS, sizeof(SumOfSquares))
        self.plan.tasks = <Task**> self.task_memory.data
        self.plan.squares = <SumOfSquares*> self.square_memory.data

    @property
    def step_count(self):
        return (<int64_t*> self.counts.data)[STEP_COUNT]

    def move_counters(self, ndarray counts not None, ndarray steps not None, ndarray scalar_state not None):
        """Use these arrays, with their current values, as the counters."""
        for new, old in ((counts, self.counts), (steps, self.steps), (scalar_state, self.scalar_state)):
            if not (cnp.PyArray_ISCARRAY(new) and cnp.PyArray_SAMESHAPE(new, old) and new.dtype == old.dtype):
                raise ValueError("the counters must keep their shape and dtype")
        self.counts, self.steps, self.scalar_state = counts, steps, scalar_state

    def set_callbacks(self, callbacks, lock):
        """Set the callbacks and the lock. After a fork, this also discards a step of another thread."""
        self.callbacks, self.acquire_lock, self.release_lock = callbacks, lock.acquire, lock.release
        self.is_stepping = False

    def set_containers(self, root, list watches):
        self.root, self.watches = root, watches

    def set_parameter(self, Py_ssize_t index, array, real_view, path, group):
        """Replace a parameter. `set_operands` must follow before the next step."""
        self.parameters[index] = Parameter(array, real_view, path, group)

    def set_operands(self, Py_ssize_t index, dict arrays):
        """Attach a parameter's state arrays and per-element options, by name."""
        cdef Parameter parameter = self.parameters[index]
        if self.kernel is None:
            parameter.idle_binding = create_idle_kernel(arrays, parameter.views[PARAM].shape), arrays
        parameter.attach(self.kernel or parameter.idle_binding[0], arrays, True)
        self.written_memory = None

    def configure_group(self, Py_ssize_t index, settings, dict constants):
        """Apply the validated settings of one group."""
        cdef GroupPlan group = self.groups[index]
        group.settings, group.lr_scale = settings, constants["lr_scale"]
        group.packer = self.kernel and ScalarPacker(self.kernel, constants, self.scalar_state_names)
        self.set_lr(index, settings.lr)
        self.has_ema |= settings.ema_decay is not None
        self.clip_norm, self.skips_nonfinite = settings.clip_norm or 0, settings.nonfinite == "skip"

    cpdef set_lr(self, Py_ssize_t index, lr):
        cdef GroupPlan group = self.groups[index]
        group.lr, group.has_schedule = lr, callable(lr)

    def check_parameters(self, indices, bint writing=False):
        """Raise ValueError if a parameter's layout has changed, or if it is read-only and `writing`."""
        for index in indices:
            (<Parameter> self.parameters[index]).validate(writing)

    def is_layout_unchanged(self, Py_ssize_t index):
        return (<Parameter> self.parameters[index]).is_layout_unchanged()

    def has_replaced_params(self):
        return has_replaced_item(self.watches)

    cpdef int check_not_stepping(self) except -1:
        if self.is_stepping:
            raise RuntimeError("a schedule or signal handler cannot step or rebuild a stepping optimizer")
        return 0

    def step(self, grads, grad_scale, bint zero_grad):
        release_lock = self.release_lock
        self.acquire_lock()
        try:
            if self.successor is None:
                self.step_locked(grads, grad_scale, zero_grad)
            else:
                self.successor.step(grads, grad_scale, zero_grad)
        finally:
            release_lock()

    @property
    def is_multi_pass(self):
        return self.kernel is None

    @property
    def supports_step_loop(self):
        return not (self.kernel is None or self.shared or (self.has_ema and self.has_pending_ema))

    def run_step_loop(self, grads, size_t compute_gradients, size_t context, is_updated, Py_ssize_t start,
                      Py_ssize_t stop):
        release_lock = self.release_lock
        self.acquire_lock()
        try:
            if self.successor is not None:
                raise RuntimeError("the optimizer was rebound during an epoch")
            flat_grads = self.begin_step(grads)
            try:
                return run_step_loop(
                    self, flat_grads, <ComputeGradients> compute_gradients, <void*> context,
                    is_updated.view(np.uint8), start, stop,
                )
            finally:
                self.is_stepping = False
        finally:
            release_lock()

    def run_phase(self, list calls):
        """Run one pass of a multi-pass rule for each of some parameters, and return the sums."""
        if not self.is_stepping or len(calls) > len(self.parameters):
            raise RuntimeError("a phase must be part of a step")
        return run_kernel_calls(self, calls)

    cdef step_locked(self, grads, grad_scale, bint zero_grad):
        if type(grad_scale) is not float:
            grad_scale = self.callbacks.check_number("grad_scale", grad_scale)
        cdef double scale = grad_scale
        if not math.fabs(scale) <= FLT_MAX:
            raise ValueError(f"grad_scale must be finite in float32, not {scale}")
        cdef list flat_grads = self.begin_step(grads)
        try:
            self.step_flat(flat_grads, scale, zero_grad)
        finally:
            self.is_stepping = False

    cdef list begin_step(self, grads):
        """Set `is_stepping`, which the caller must clear, and return a gradient for each parameter."""
        cdef list flat_grads = [None] * len(self.parameters)
        self.check_not_stepping()
        if has_replaced_item(self.watches):
            self.callbacks.sync_replaced_params()
        self.is_stepping = True
        try:
            flatten_grads(self.callbacks, self.root, grads, flat_grads)
        except BaseException:
            self.is_stepping = False
            raise
        return flat_grads

    cdef step_flat(self, list grads, double grad_scale, bint zero_grad):
        """Run the stages of a step. `grads` has the user's gradient, or None, for each parameter."""
        cdef list keep_alive = []
        cdef bint is_updated, needs_norm = self.clip_norm or self.skips_nonfinite
        cdef double norm = 0
        cdef SumOfSquares known_squares = SumOfSquares(0, 0, 0)
        self.prepare_scalars(
            grads, (<int64_t*> self.counts.data)[STEP_COUNT], <int64_t*> self.steps.data,
            <double*> self.scalar_state.data, <double*> self.next_scalar_state.data,
            <Scalars*> self.scalar_memory.data,
        )
        # A huge grad_scale could make elements unusable, which only the measuring pass would detect.
        cdef list converted = self.convert_grads(grads, needs_norm and math.fabs(grad_scale) < 2.0 ** 24)
        if self.kernel is None:
            converted = converted.copy()  # `bind_grads` stores its copies of aliased gradients here.
        cdef bint is_sparse = self.bind_grads(grads, converted, zero_grad, keep_alive, &known_squares)
        cdef bint has_lazy_ema = self.has_ema and (is_sparse or self.has_pending_ema)
        if has_lazy_ema:
            self.callbacks.update_ema_before_step(converted)
        self.plan.grad_scale = grad_scale
        deferred_error = None
        if self.kernel is None:  # A non-finite element would corrupt the sums, so it must be found first.
            with nogil:
                is_updated = self.run_passes(True, False, known_squares, &norm)
            if is_updated:
                deferred_error = run_phased_step(self, grads, converted)
        elif self.cost < KEEP_GIL_BELOW:
            is_updated = self.run_passes(needs_norm, True, known_squares, &norm)
        else:
            with nogil:
                is_updated = self.run_passes(needs_norm, True, known_squares, &norm)
        self.grad_norm = norm if needs_norm else None
        self.advance_counters(grads, is_updated)
        if zero_grad:
            self.clear_grads(grads, is_updated)
        if has_lazy_ema and is_updated:
            self.callbacks.update_ema_after_step(converted)
        if deferred_error is not None:
            raise deferred_error
        if self.has_error_flags(grads) if is_updated else not self.skips_nonfinite:
            raise self.create_nonfinite_error(grads, is_updated)

    cdef create_nonfinite_error(self, list grads, bint is_updated):
        return self.callbacks.create_nonfinite_error(is_updated, {
            index: (<Parameter> self.parameters[index]).task.error_flags
            for index in range(len(grads)) if grads[index] is not None
        })

    cdef Scalars* prepare_scalars(self, list grads, int64_t step_count, const int64_t* steps,
                                  const double* state, double* next_state, Scalars* next_scalars) except NULL:
        """Evaluate the learning rates, and give each stepped parameter its scalars and next scalar state.

        The rule runs once for consecutive parameters of a group with equal step count and scalar state.
        The scalars are stored from `next_scalars` on, and the first unused address is returned.
        """
        cdef Py_ssize_t width = len(self.scalar_state_names), row_bytes = width * sizeof(double)
        cdef Py_ssize_t index, last, column
        cdef Parameter parameter
        cdef GroupPlan group
        for group in self.groups:
            group.last_index = -1
            lr = self.callbacks.evaluate_lr(group.lr, step_count) if group.has_schedule else group.lr
            group.current_lr = <double> lr * group.lr_scale
        if self.kernel is None:
            return next_scalars
        for index in range(len(grads)):
            if grads[index] is None:
                continue
            parameter = <Parameter> self.parameters[index]
            group = <GroupPlan> self.groups[parameter.group]
            last = group.last_index
            if last >= 0 and steps[index] == steps[last] and not (
                width and memcmp(state + index * width, state + last * width, row_bytes)
            ):
                parameter.task.scalars = (<Parameter> self.parameters[last]).task.scalars
                for column in range(width):
                    next_state[index * width + column] = next_state[last * width + column]
                continue
            memcpy(next_state + index * width, state + index * width, row_bytes)
            step = steps[index] + 1
            if width == 0:
                values = self.compute_scalars(group.settings, group.current_lr, step)
            elif width == 1:
                values = self.compute_scalars(group.settings, group.current_lr, step, state[index])
            else:
                state_row = [state[index * width + column] for column in range(width)]
                values = self.compute_scalars(group.settings, group.current_lr, step, *state_row)
            group.packer.pack(next_scalars, values, group.current_lr, step, next_state + index * width)
            parameter.task.scalars, group.last_index = next_scalars, index
            next_scalars += 1
        return next_scalars

    cdef list convert_grads(self, list grads, bint needs_norm):
        """Return each gradient as None, a float array, `Factors`, or a tuple `(indices, values, lazy)`."""
        cdef list converted = grads
        cdef Parameter parameter
        for index in range(len(grads)):
            parameter, grad = <Parameter> self.parameters[index], grads[index]
            if grad is None or (is_readable_in_place(grad, parameter) and not parameter.is_complex):
                continue
            if converted is grads:
                converted = grads.copy()
            parameter.validate(writing=True)
            if isinstance(grad, Factors):
                converted[index] = convert_product(self, <Factors> grad, parameter, index, needs_norm)
            else:
                converted[index] = self.callbacks.convert_grad(grad, index, parameter.supports_row_updates)
        return converted

    cdef bint bind_grads(self, list grads, list converted, bint zero_grad, list keep_alive,
                         SumOfSquares* known_squares) except -1:
        """Build the plan from the converted gradients. Return whether it skips any parameter or row."""
        cdef Parameter parameter
        cdef Task* task
        cdef bint is_sparse = False
        if self.written_memory is None:
            self.written_memory = Memory([
                view for item in self.parameters for view in (<Parameter> item).views if view is not None
            ])
        cdef Memory written = self.written_memory
        cdef bint clear_in_pass = zero_grad and check_zero_grad(self, grads, converted)
        self.plan.task_count = self.plan.work = self.cost = 0
        for index in range(len(grads)):
            grad = converted[index]
            if grad is None:
                is_sparse = True
                continue
            parameter = <Parameter> self.parameters[index]
            task = &parameter.task
            task.error_flags = ErrorFlags(0, 0, 0)
            task.clear_gradient = task.norm_known = False
            parameter.validate(writing=True)
            if parameter.is_row_wise != (type(grad) is tuple):
                parameter.update_layout(type(grad) is tuple)
            task.rows, task.size = NULL, task.walk_size
            if type(grad) is ndarray:
                if not is_readable_in_place(grad, parameter):
                    raise ValueError(f"grads{parameter.path} was resized or reshaped during the step")
                grad = written.copy_if_aliased(<ndarray> grad)
                bind_dense_grad(self, parameter, <ndarray> grad)
                keep_alive.append(grad)
                if self.kernel is None:
                    converted[index] = grad
                task.clear_gradient = clear_in_pass and grad is grads[index] and task.operands[GRAD].packed
            elif type(grad) is tuple:
                indices, values, lazy = <tuple> grad
                bind_rows(parameter, indices, written.copy_if_aliased(values), lazy, keep_alive)
                task.source, is_sparse = self.row_source, is_sparse or lazy
            else:
                self.cost += bind_product(parameter, <Factors?> grad, written, known_squares, keep_alive)
                task.source = self.product_source
            append_task(&self.plan, task)
        self.cost += self.plan.work
        return is_sparse

    cdef bint run_passes(self, bint measure, bint update, SumOfSquares known_squares,
                         double* norm) noexcept nogil:
        """Run the measuring pass, the update pass, or both. Return False if the first rejects the step."""
        cdef Plan* plan = &self.plan
        cdef Py_ssize_t chunk_count = split_into_chunks(plan)
        cdef int thread_count = begin_run(&self.autotuner, self.cost)
        run_chunks = run_on_openmp if self.use_openmp else run_parallel
        plan.measured = measure
        if measure:
            run_chunks(self.measure_chunk, plan, chunk_count, thread_count)
            norm[0] = compute_grad_norm(plan, chunk_count, known_squares)
            for index in range(plan.task_count):
                if plan.tasks[index].error_flags.bad_gradient:
                    return False
            if self.clip_norm:
                if not math.isfinite(norm[0]):
                    return False
                plan.grad_scale *= compute_clip_factor(self.clip_norm, norm[0])
        if update:
            run_chunks(self.update_chunk, plan, chunk_count, thread_count)
        end_run(&self.autotuner, self.cost)
        return True

    cdef void advance_counters(self, list grads, bint is_updated) noexcept:
        """Count the step as taken or skipped, and commit the next scalar state."""
        cdef Py_ssize_t width = 0 if self.kernel is None else len(self.scalar_state_names), index, offset
        cdef double* state = <double*> self.scalar_state.data
        if not is_updated:
            if self.skips_nonfinite:
                self.increment_counter(<int64_t*> self.counts.data + SKIPPED_COUNT)
            return
        self.increment_counter(<int64_t*> self.counts.data + STEP_COUNT)
        for index in range(len(grads)):
            if grads[index] is not None:
                self.increment_counter(<int64_t*> self.steps.data + index)
                for offset in range(index * width, (index + 1) * width):
                    state[offset] = (<double*> self.next_scalar_state.data)[offset]

    cdef inline void increment_counter(self, int64_t* counter) noexcept nogil:
        if self.shared:
            atomic_increment(counter)
        else:
            counter[0] += 1

    cdef int clear_grads(self, list grads, bint is_updated) except -1:
        """Clear what the update pass has not, also after a rejected step so that no NaN accumulates."""
        for index in range(len(grads)):
            if grads[index] is not None and not (
                is_updated and (<Parameter> self.parameters[index]).task.clear_gradient
            ):
                clear_grad(grads[index])
        return 0

    cdef bint has_error_flags(self, list grads) noexcept:
        for index in range(len(grads)):
            if grads[index] is not None and has_error_flag(&(<Parameter> self.parameters[index]).task):
                return True
        return False


cdef inline bint has_error_flag(const Task* task) noexcept nogil:
    return task.error_flags.bad_gradient or task.error_flags.overflow or task.error_flags.bad_result
