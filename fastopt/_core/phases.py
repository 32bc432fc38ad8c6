"""Multi-pass steps, for update rules that need reductions over an array or operate on whole matrices.

Such a rule's `_generate_passes(array: ArrayStep)` is a generator. It yields each `Pass` and receives the sums
of that pass, can run NumPy code in between, and returns the final pass:

    squared_norm, _ = yield Pass("norms")
    return Pass("sgd", {"rate": array.lr / sqrt(squared_norm)})

Only the final pass may modify the parameter or its state. Everything before it can therefore be discarded or
repeated, which keeps an interrupted step atomic.

All passes see the gradient after scaling, clipping and coupled weight decay. Only the final pass applies
decoupled weight decay, `lr_scale`, bounds and the EMA. The sums do not depend on the thread count.
"""

import math
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple

from fastopt import _kernels
from fastopt._core import dtypes
from fastopt._core.buffers import Buffers
from fastopt._core.dtypes import Array
from fastopt._core.gradients import ConvertedGrad
from fastopt._core.options import Settings
from fastopt._core.rule import get_kernel
from fastopt._core.slots import Call
from fastopt._kernels.engine.engine import Kernel, copy_if_changed

BATCH_ELEMENT_COUNT = 2**20  # Elements that run their passes together, so that they stay in the cache.

_READ_ONLY_SCALARS = {"lowest": -math.inf, "highest": math.inf, "shrink": 1.0}  # No bounds, no decay.


class Pass(NamedTuple):
    """One run of a kernel over a parameter.

    Attributes:
        kernel: The name under which the kernel is registered in `_kernels/step`.
        scalars: Scalars by name, in addition to the rule's constants.
        arrays: Operands by name, in addition to the state. Each has the parameter's shape and may be a
            broadcast view.
        writes: New values of state arrays and scalar state, which are stored just before the final pass.
    """

    kernel: str
    scalars: Mapping[str, Any] = {}
    arrays: Mapping[str, Array] = {}
    writes: Mapping[str, Any] = {}


type Phases = Generator[Pass, Sequence[float], Pass]


class ArrayStep(NamedTuple):
    """The read-only inputs of one parameter's step.

    Attributes:
        settings: The hyperparameters of the parameter's group.
        lr: The learning rate of this step, multiplied by a scalar `lr_scale`.
        t: The parameter's step number, counted from 1.
        param: The parameter's real view.
        gradient: An array in any float dtype, before `grad_scale`, or `(indices, values, lazy)`.
        grad_scale: The gradient's factor, including norm clipping and the sign of `maximize`.
        state: The state arrays as stored.
        scalar_state: The values of the rule's `_scalar_state`, in order.
        use_openmp: Whether to run on torch's OpenMP threads.
    """

    settings: Settings
    lr: float
    t: int
    param: Array
    gradient: Any
    grad_scale: float
    state: Mapping[str, Array]
    scalar_state: Sequence[float]
    use_openmp: bool


type KernelCall = tuple[int, Kernel, dict[str, Any], dict[str, Array], ConvertedGrad, float, bool]
"""`(index, kernel, scalars, arrays, grad, lr, is_final)`: a `Pass` as `Engine.run_phase` takes it."""


class PhasedStep:
    """One multi-pass step. The engine commits the result of `prepare_batch` for each of `batches`.

    A rule with joint hyperparameters has a single batch, whose parameters share sums and scalar state.
    """

    def __init__(
        self,
        buffers: Buffers,
        grads: Sequence[ConvertedGrad],
        learning_rates: Sequence[float],
        grad_scale: float,
    ) -> None:
        rule = buffers.rule
        self._buffers, self._grads = buffers, grads
        self._learning_rates, self._grad_scale = learning_rates, grad_scale
        self._constants = [rule._compute_all_constants(settings) for settings in buffers.settings]
        self._is_joint = bool(rule._joint_hyperparameters)
        for name in rule._joint_hyperparameters:
            if len({getattr(settings, name) for settings in buffers.settings}) > 1:
                raise ValueError(f"{name} applies to all of {rule.__name__}, so its groups must agree")
        self.batches: list[list[int]] = []
        element_count = 0
        for index, param in enumerate(buffers.tree.real_views):
            if grads[index] is not None and param.size:
                if not self.batches or (element_count >= BATCH_ELEMENT_COUNT and not self._is_joint):
                    self.batches.append([])
                    element_count = 0
                self.batches[-1].append(index)
                element_count += param.size

    def prepare_batch(self, batch: list[int]) -> list[Call]:
        """Run all passes but the final ones, and return the calls that complete the step of `batch`."""
        engine = self._buffers.engine
        generators = {
            index: self._buffers.rule._generate_passes(array_step)
            for index, array_step in zip(batch, self._create_array_steps(batch), strict=True)
        }
        sums: Sequence[Sequence[float] | None] = [None] * len(generators)
        final_calls, writes = [], []
        while True:
            kernel_calls = []
            for (index, generator), param_sums in zip(list(generators.items()), sums, strict=True):
                try:
                    kernel_calls.append(
                        self._create_kernel_call(index, generator.send(param_sums), final=False)
                    )
                except StopIteration as stop:
                    final_calls.append(self._create_kernel_call(index, stop.value, final=True))
                    writes += self._prepare_writes(index, stop.value.writes, is_first=index == batch[0])
                    del generators[index]
            if not kernel_calls:
                return [*writes, (engine.run_phase, final_calls)]
            totals = engine.run_phase(kernel_calls)
            sums = [totals.sum(axis=0).tolist()] * len(totals) if self._is_joint else totals.tolist()

    def _create_array_steps(self, batch: list[int]) -> Generator[ArrayStep]:
        buffers, engine = self._buffers, self._buffers.engine
        # Joint scalar state is read from the parameter with the most steps, since a new one lacks it.
        oldest_index = engine.steps.argmax() if self._is_joint else None
        for index in batch:
            group = buffers.tree.group_indices[index]
            yield ArrayStep(
                buffers.settings[group],
                self._learning_rates[group],
                engine.steps.item(index) + 1,
                buffers.tree.real_views[index],
                self._grads[index],
                self._grad_scale * self._constants[group]["sign"],
                buffers.operands[index],
                engine.scalar_state[index if oldest_index is None else oldest_index].tolist(),
                engine.use_openmp,
            )

    def _create_kernel_call(self, index: int, kernel_pass: Pass, final: bool) -> KernelCall:
        group = self._buffers.tree.group_indices[index]
        scalars = {**self._constants[group], **kernel_pass.scalars, **({} if final else _READ_ONLY_SCALARS)}
        arrays = {**self._buffers.operands[index], **kernel_pass.arrays}
        kernel = get_kernel(kernel_pass.kernel, _kernels.level)
        return index, kernel, scalars, arrays, self._grads[index], self._learning_rates[group], final

    def _prepare_writes(self, index: int, writes: Mapping[str, Any], is_first: bool) -> list[Call]:
        """The first parameter of a joint rule writes the scalar state of all, including skipped ones."""
        buffers, arrays = self._buffers, self._buffers.arrays[index]
        calls: list[Call] = []
        for name, value in writes.items():
            if name in buffers.rule._scalar_state:
                rows = slice(None) if self._is_joint and is_first else index
                column = list(buffers.rule._scalar_state).index(name)
                calls.append((buffers.engine.scalar_state.__setitem__, (rows, column), value))
            else:
                encoded = dtypes.encode_slot(value, name, arrays)
                calls += [(copy_if_changed, arrays[key], array) for key, array in encoded.items()]
        return calls
