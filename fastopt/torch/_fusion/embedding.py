"""Embeddings whose gradient is kept as the rows that the batch has used."""

from typing import Any

import torch
from torch import Tensor, nn

from fastopt.torch._fusion.eligibility import (
    can_run_kernel_backward,
    can_use_lazy_gradients,
    find_fallback_reason,
    is_dispatch_mode_active,
)
from fastopt.torch._fusion.linear import FLOAT_DTYPES, copy_as_factor
from fastopt.torch._fusion.modules import FusedModule
from fastopt.torch._gradients import FactoredGradient
from fastopt.torch._lazy import LazyTensor

MIN_WEIGHT_COUNT = 2**19  # Below this size, a dense gradient costs less than Python's overhead.


class _EmbeddingFunction(torch.autograd.Function):
    """`weight[indices]`. Like torch's operator it saves only `indices`, which checkpointing relies on."""

    @staticmethod
    def forward(ctx: Any, indices: Tensor, weight: Tensor, padding_index: int) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.padding_index, ctx.weight = padding_index, weight
        return torch.embedding(weight, indices).detach()  # A view could not be modified in place.

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        (indices,), weight, padding_index = ctx.saved_tensors, ctx.weight, ctx.padding_index
        if not can_run_kernel_backward(output_grad):
            backward = torch.ops.aten.embedding_dense_backward
            return None, backward(output_grad, indices, len(weight), padding_index, False), None
        indices = indices.to(torch.int64, copy=True).numpy().ravel()
        values = copy_as_factor(output_grad).reshape(len(indices), -1)
        values[indices == padding_index] = 0
        return None, LazyTensor(FactoredGradient(weight.shape, [], [(indices, values)]), weight), None


def _find_embedding_fallback_reason(layer: Any, indices: Tensor) -> str | None:
    weight = layer.weight
    if type(weight) is not nn.Parameter or weight.ndim != 2 or weight.dtype not in FLOAT_DTYPES:
        return "the weight is not a plain parameter"
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return "the weight needs no gradient"
    if reason := find_fallback_reason(indices, weight):
        return reason
    if torch.compiler.is_compiling():
        return "a compiled graph needs a dense gradient"
    if is_dispatch_mode_active():
        return "a TorchDispatchMode is active"
    if not can_use_lazy_gradients():
        return "distributed training needs a dense gradient"
    if layer.sparse or layer.scale_grad_by_freq or layer.max_norm is not None:
        return "sparse, scale_grad_by_freq or max_norm is set"
    if weight.numel() < MIN_WEIGHT_COUNT or not 0 < indices.numel() < len(weight):
        return "the dense gradient is small enough"
    return None


class FusedEmbedding(FusedModule):
    """The mixin for `nn.Embedding`."""

    weight: Tensor
    padding_idx: int | None

    def _try_forward(self, x: Tensor) -> Tensor | str:
        if reason := _find_embedding_fallback_reason(self, x):
            return reason
        self._fusion_state.record_path("row gradient")
        padding_index = -1 if self.padding_idx is None else self.padding_idx % len(self.weight)
        return _EmbeddingFunction.apply(x, self.weight, padding_index)  # type: ignore[no-any-return]
