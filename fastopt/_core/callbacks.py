"""The Python functions that the compiled engine calls for unusual gradients and containers."""

from collections.abc import Mapping, Sequence
from types import ModuleType

from fastopt import _kernels
from fastopt._core import grad_matching, gradients, products, validation
from fastopt._core.buffers import Buffers
from fastopt._core.dtypes import Array
from fastopt._core.ema import LazyEma
from fastopt._core.gradients import ConvertedGrad
from fastopt._core.phases import PhasedStep
from fastopt._core.rule import evaluate_lr
from fastopt._core.tree import Branch
from fastopt._core.untrained_fields import UntrainedField, check_untrained_field, find_untrained_fields

MAX_LISTED_PARAMS = 5

_MESSAGES_BY_FLAG = {
    "bad_gradient": "the gradient of {} has elements that are NaN, infinite or too large to square; {}",
    "bad_result": "the rule gave NaN or infinity for elements of {}, or raised an exception for them; {}",
    "overflow": "elements of {} overflowed float16 and were clamped to its largest value; use bfloat16",
}


class EngineCallbacks:
    """`_kernels/engine` calls these methods by name."""

    check_number = staticmethod(validation.check_number)
    evaluate_lr = staticmethod(evaluate_lr)

    def __init__(self, buffers: Buffers, lazy_ema: LazyEma) -> None:
        self._buffers, self._lazy_ema = buffers, lazy_ema
        self._untrained_fields: dict[str, UntrainedField] = {}
        self._searched_root: int | Branch | None = None

    def get_child_grads(self, grads: object, branch: Branch) -> list[object]:
        children = grad_matching.get_child_grads(grads, branch)
        if branch.ignores_non_arrays:
            if self._searched_root is not (root := self._buffers.tree.root):
                self._untrained_fields, self._searched_root = find_untrained_fields(root), root
            if field := self._untrained_fields.get(branch.path):
                check_untrained_field(field, grads, branch.path)
        return children

    def sync_replaced_params(self) -> None:
        self._buffers.sync_replaced_params()

    def convert_grad(self, grad: object, index: int, supports_row_updates: bool) -> ConvertedGrad:
        """Validate one gradient. `supports_row_updates` is False if rows share blocks of int8 state."""
        buffers = self._buffers
        param, path = buffers.tree.arrays[index], buffers.tree.paths[index]
        if isinstance(grad, products.ProductGrad):
            return products.convert_product_grad(grad, param, path)
        if not isinstance(grad, gradients.RowGrad):
            return gradients.convert_dense_grad(grad, param, path)
        indices, values = gradients.convert_row_grad(grad, param, path)
        if grad.lazy and not buffers.rule._supports_row_updates(
            buffers.get_param_settings(index), param.shape
        ):
            raise TypeError(
                f"grads{path} is a RowGrad, but {buffers.rule.__name__} must step that whole array; "
                "pass RowGrad(indices, values, lazy=False), or a dense gradient"
            )
        if not supports_row_updates:
            buffers.widen_state(index)
        return indices, values, grad.lazy

    def load_dense_kernels(self) -> ModuleType:
        return _kernels.load("dense")

    def materialize_product(self, x: Array, delta: Array) -> Array:
        return products.materialize_product(x, delta, self._buffers.engine.use_openmp)

    def compute_squared_norm(self, x: Array, delta: Array) -> float:
        return products.compute_squared_norm(x, delta, self._buffers.engine.use_openmp)

    def update_ema_before_step(self, grads: Sequence[ConvertedGrad]) -> None:
        self._lazy_ema.update_before_step(self._buffers, grads)

    def update_ema_after_step(self, grads: Sequence[ConvertedGrad]) -> None:
        self._lazy_ema.update_after_step(self._buffers, grads)

    def create_phased_step(
        self, grads: Sequence[ConvertedGrad], learning_rates: Sequence[float], grad_scale: float
    ) -> PhasedStep:
        return PhasedStep(self._buffers, grads, learning_rates, grad_scale)

    def create_nonfinite_error(
        self, is_updated: bool, flags_by_param: Mapping[int, Mapping[str, int]]
    ) -> FloatingPointError:
        """Describe the first kind of error that any parameter has flagged."""
        outcome = (
            "those elements stayed as they were and the rest were updated"
            if is_updated
            else "nothing was updated"
        )
        for flag, message in _MESSAGES_BY_FLAG.items():
            if indices := [index for index, flags in flags_by_param.items() if flags[flag]]:
                names = ", ".join(map(self._get_param_name, indices[:MAX_LISTED_PARAMS]))
                if len(indices) > MAX_LISTED_PARAMS:
                    names += f" and {len(indices) - MAX_LISTED_PARAMS} more"
                return FloatingPointError(message.format(names, outcome))
        return FloatingPointError("the norm of the gradients overflows; nothing was updated")

    def _get_param_name(self, index: int) -> str:
        names = self._buffers.param_names
        return f"params{self._buffers.tree.paths[index]}" if names is None else names[index]
