# Runs the step of a multi-pass rule; _core/phases.py describes such rules.
#
# Python code runs between the passes, so KeyboardInterrupt can arrive when some parameters are already
# updated. The loop over batches is compiled so that it can defer the exception and complete the step.

from numpy cimport ndarray

from ..common.plan cimport MAX_SUMS, Plan, Scalars
from ..pool.autotuner cimport AutotunersBySize, run_autotuned

import numpy as np


cdef AutotunersBySize phase_autotuners


cdef Kernel create_idle_kernel(dict arrays, tuple shape):
    """Return a kernel without code whose slots are all the state arrays that a pass could write."""
    slots = [
        name for name, array in arrays.items()
        if array.shape == shape and name not in SHARED_ROLES and not name.endswith("_scale")
    ]
    return Kernel((0, 0), slots, (), (), 0, False)


cdef run_phased_step(Engine engine, list grads, list converted_grads):
    """Update the parameters batch by batch, and return the deferred exception or None.

    An exception in the first batch propagates, since nothing has been written. A later one is deferred and
    its batch is retried. After a second one, the remaining gradients are set to None and count as skipped.
    """
    cdef Parameter parameter
    learning_rates = [(<GroupPlan> group).current_lr for group in engine.groups]
    step = engine.callbacks.create_phased_step(converted_grads, learning_rates, engine.plan.grad_scale)
    cdef list batches = step.batches
    cdef Py_ssize_t completed_count = 0
    deferred_error = None
    while completed_count < len(batches):
        try:
            commit_calls(step.prepare_batch(batches[completed_count]))
        except BaseException as error:
            if completed_count == 0:
                raise
            if deferred_error is not None:
                for batch in batches[completed_count:]:
                    for index in batch:
                        grads[index] = converted_grads[index] = None
                return error
            deferred_error = error
            continue
        finally:
            for index in batches[completed_count]:  # Release the temporary arrays of the passes.
                parameter = engine.parameters[index]
                parameter.attach(parameter.idle_binding[0], parameter.idle_binding[1], True)
        completed_count += 1
    return deferred_error


cdef ndarray run_kernel_calls(Engine engine, list calls):
    """Run each `phases.KernelCall`, and return their sums as float64 of shape (len(calls), MAX_SUMS)."""
    cdef Scalars* scalars = <Scalars*> engine.scalar_memory.data
    cdef Plan* plan = &engine.plan
    cdef Parameter parameter
    cdef Py_ssize_t position, index, chunk, column
    plan.task_count = plan.work = 0
    for position, (index, kernel, values, arrays, grad, lr, writes_param) in enumerate(calls):
        parameter = engine.parameters[index]
        parameter.attach(kernel, arrays, writes_param)
        if type(grad) is tuple:
            parameter.update_layout(True)
        else:  # The new operands may have changed the axis order.
            bind_dense_grad(engine, parameter, grad)
        overrides = {"shrink": values["shrink"]} if "shrink" in values else {}
        ScalarPacker(kernel, values).pack(&scalars[position], overrides, lr, engine.steps[index] + 1, NULL)
        parameter.task.scalars = &scalars[position]
        append_task(plan, &parameter.task)

    cdef Py_ssize_t chunk_count = split_into_chunks(plan)
    cdef ndarray partial_sums = np.zeros((chunk_count + plan.task_count, MAX_SUMS))
    cdef ndarray sums = np.zeros((plan.task_count, MAX_SUMS))
    cdef double* totals = <double*> sums.data
    plan.sums = <double*> partial_sums.data
    run_autotuned(
        engine.update_chunk, plan, chunk_count, plan.work, phase_autotuners, False, engine.use_openmp
    )
    for position in range(plan.task_count):
        task = plan.tasks[position]
        last_chunk = (task.start + task.size - 1) // plan.chunk_size
        for chunk in range(task.start // plan.chunk_size, last_chunk + 1):
            for column in range(task.loop.sums if task.size else 0):
                totals[position * MAX_SUMS + column] += plan.sums[(chunk + position) * MAX_SUMS + column]
    return sums
