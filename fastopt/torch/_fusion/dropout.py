"""Dropout that stores a seed instead of a mask."""

from typing import Any

import torch
from torch import Tensor

from fastopt import _kernels
from fastopt.torch._fusion.eligibility import find_kernel_fallback_reason
from fastopt.torch._fusion.modules import FusedModule
from fastopt.torch._tensors import view_as_array

MIN_ELEMENT_COUNT = 2**15  # Below this size, Python's overhead exceeds the gain.
ROW_LENGTH = 2**14  # The kernel derives one key for this many consecutive elements.


def draw_seed() -> Tensor:
    """Return an int64 scalar from torch's generator, which checkpointing and resuming both restore."""
    return torch.randint(2**62, ())


@torch.library.custom_op("fastopt::dropout", mutates_args=(), device_types="cpu")
def apply_dropout(x: Tensor, seed: Tensor, probability: float, row_length: int) -> Tensor:
    """Apply the mask that `seed` gives to `x`, which is read as rows of `row_length` elements."""
    output = x.new_empty(x.shape)
    kernel = _kernels.load("layers").apply_dropout
    kernel(view_as_array(x.contiguous()), view_as_array(output), int(seed), probability, row_length)
    return output


def _save_seed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, seed, ctx.probability, ctx.row_length = inputs
    ctx.save_for_backward(seed)


def _run_backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
    return apply_dropout(output_grad, ctx.saved_tensors[0], ctx.probability, ctx.row_length), None, None, None


apply_dropout.register_fake(lambda x, *_: x.new_empty(x.shape))
apply_dropout.register_autograd(_run_backward, setup_context=_save_seed)


class FusedDropout(FusedModule):
    """The mixin for `nn.Dropout`."""

    p: float
    inplace: bool

    def _try_forward(self, x: Tensor) -> Tensor | str:
        if not (self.training and 0 < self.p < 1):
            return "dropout is inactive"
        if x.numel() < MIN_ELEMENT_COUNT:
            return "the input is too small to gain"
        if reason := find_kernel_fallback_reason(x):
            return reason
        if self.inplace or not x.is_contiguous():
            return "inplace=True, or the input is not contiguous"
        self._fusion_state.record_path("fastopt::dropout")
        return apply_dropout(x, draw_seed(), self.p, ROW_LENGTH)  # type: ignore[no-any-return]
