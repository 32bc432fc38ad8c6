"""The tanh approximation of GELU as one operator."""

from typing import Any

import torch
from torch import Tensor

from fastopt import _kernels
from fastopt.torch._fusion.eligibility import find_kernel_fallback_reason
from fastopt.torch._fusion.modules import FusedModule
from fastopt.torch._tensors import view_as_array


@torch.library.custom_op("fastopt::gelu", mutates_args=(), device_types="cpu")
def _gelu_op(x: Tensor, output_grad: Tensor | None) -> Tensor:
    """Return GELU of `x`, or the gradient of `x` if `output_grad` is given."""
    result = x.new_empty(x.shape)
    grad_array = None if output_grad is None else view_as_array(output_grad.contiguous())
    _kernels.load("layers").apply_gelu(view_as_array(x.contiguous()), view_as_array(result), grad_array)
    return result


def _save_input(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # torch saves no empty tensor here, so a checkpoint that is recomputed unfused fails its metadata check.
    ctx.save_for_backward(torch.empty(0, dtype=torch.int64), inputs[0])


def _run_backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, None]:
    _, x = ctx.saved_tensors
    if torch.is_grad_enabled():
        return torch.ops.aten.gelu_backward(output_grad, x, approximate="tanh"), None
    return _gelu_op(x, output_grad), None


_gelu_op.register_fake(lambda x, _: x.new_empty(x.shape))
_gelu_op.register_autograd(_run_backward, setup_context=_save_input)


class FusedGelu(FusedModule):
    """The mixin for `NewGELUActivation` of transformers."""

    def _try_forward(self, x: Tensor) -> Tensor | str:
        if reason := find_kernel_fallback_reason(x):
            return reason
        if not x.is_contiguous():
            return "the input is not contiguous"
        self._fusion_state.record_path("fastopt::gelu")
        return _gelu_op(x, None)  # type: ignore[no-any-return]
