# Many steps in one call without the GIL, for a compiled model that refills the same gradient buffers.
#
# The gradients are bound once. The only Python in a step, the schedule and the rule's scalars, depends on the
# step count and not on the gradients, so it runs in advance for all steps. A skipped step does not advance
# the count, and leaves its scalars to the next batch.

import numpy as np

from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy
from numpy cimport ndarray

from ..common.plan cimport ErrorFlags, Scalars, SumOfSquares, Task

# Fills the gradient buffers for one batch. It returns False if the batch is invalid.
ctypedef bint (*ComputeGradients)(void* context, Py_ssize_t batch_index) noexcept nogil


@cython.final
cdef class ScalarTable:
    """The scalars and the resulting scalar state of each parameter, for up to `capacity` future steps."""

    cdef Py_ssize_t step_count
    cdef ndarray scalars  # of `Scalars`; parameters with equal step counts share one
    cdef ndarray pointers  # (capacity, param_count), into `scalars`
    cdef ndarray states  # (capacity + 1, param_count, state_width); row 0 is the current state

    def __init__(self, Engine engine, list grads, Py_ssize_t capacity):
        cdef Py_ssize_t param_count = len(grads), state_size = cnp.PyArray_SIZE(engine.scalar_state)
        cdef ndarray steps = engine.steps.copy()
        self.scalars = np.empty(capacity * param_count * sizeof(Scalars) // 8 + 1, np.int64)
        self.pointers = np.empty((capacity, param_count), np.uintp)
        self.states = np.empty((capacity + 1, state_size))
        memcpy(self.states.data, engine.scalar_state.data, state_size * sizeof(double))
        cdef Scalars* next_scalars = <Scalars*> self.scalars.data
        cdef const Scalars** pointers = <const Scalars**> self.pointers.data
        cdef double* state = <double*> self.states.data
        cdef int64_t first_step = engine.step_count
        for step in range(capacity):
            try:
                next_scalars = engine.prepare_scalars(
                    grads, first_step + step, <int64_t*> steps.data, state, state + state_size, next_scalars
                )
            except Exception:
                if step == 0:
                    raise
                return  # The earlier steps run, and the next call raises again.
            for index in range(param_count):
                pointers[index] = (<Parameter> engine.parameters[index]).task.scalars
                (<int64_t*> steps.data)[index] += 1
            pointers, state, self.step_count = pointers + param_count, state + state_size, step + 1


cdef Py_ssize_t run_step_loop(Engine engine, list grads, ComputeGradients compute_gradients, void* context,
                              uint8_t[::1] is_updated, Py_ssize_t start, Py_ssize_t stop) except -1:
    global last_product_serial
    cdef list keep_alive = []
    cdef SumOfSquares known_squares = SumOfSquares(0, 0, 0)
    cdef bint needs_norm = engine.clip_norm or engine.skips_nonfinite, updated = True, has_error = False
    cdef double norm = 0
    cdef Py_ssize_t batch_index = start, step = 0, param_count = len(grads)
    cdef Py_ssize_t state_size = cnp.PyArray_SIZE(engine.scalar_state)
    cdef Task* task
    if not (engine.supports_step_loop and 0 <= start < stop <= is_updated.shape[0]):
        raise ValueError(f"this optimizer cannot run the batches {start} to {stop} in a step loop")
    cdef ScalarTable table = ScalarTable(engine, grads, stop - start)
    cdef list converted = engine.convert_grads(grads, False)
    for grad, readable_grad in zip(grads, converted):
        if grad is None or not (readable_grad is grad or isinstance(readable_grad, Factors)):
            raise ValueError("a step loop requires gradients that can be read in place")
    engine.bind_grads(grads, converted, False, keep_alive, &known_squares)
    # The factors of a product change on every step, and so must its serial number.
    cdef size_t serial = last_product_serial
    last_product_serial += (stop - start) * param_count
    with nogil:
        while batch_index < stop and step < table.step_count and compute_gradients(context, batch_index):
            for index in range(param_count):
                task, serial = engine.plan.tasks[index], serial + 1
                task.scalars = (<const Scalars**> table.pointers.data)[step * param_count + index]
                task.error_flags, task.product.serial = ErrorFlags(0, 0, 0), serial
            engine.plan.grad_scale = 1
            is_updated[batch_index] = updated = engine.run_passes(needs_norm, True, known_squares, &norm)
            batch_index, step = batch_index + 1, step + updated
            if updated or engine.skips_nonfinite:
                (<int64_t*> engine.counts.data)[STEP_COUNT if updated else SKIPPED_COUNT] += 1
            for index in range(param_count if updated else 0):
                (<int64_t*> engine.steps.data)[index] += 1
                has_error |= has_error_flag(engine.plan.tasks[index])
            if has_error or not (updated or engine.skips_nonfinite):
                has_error = True
                break
        final_state = <double*> table.states.data + step * state_size
        memcpy(engine.scalar_state.data, final_state, state_size * sizeof(double))
    if batch_index > start:
        engine.grad_norm = norm if needs_norm else None
    if has_error:
        raise engine.create_nonfinite_error(grads, updated)
    return batch_index
