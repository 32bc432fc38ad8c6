"""`nn.MultiheadAttention`, whose projections are not submodules that could be fused by themselves."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

from fastopt.torch._fusion.attention import find_attention_fallback_reason, try_attention
from fastopt.torch._fusion.eligibility import find_fallback_reason, get_autocast_dtype
from fastopt.torch._fusion.linear import is_large_enough, try_linear
from fastopt.torch._fusion.modules import STATE_ATTRIBUTE, FusedModule, LayerState


def _apply_projection(x: Tensor, weight: Tensor, bias: Tensor | None, state: LayerState) -> Tensor:
    if isinstance(output := try_linear(x, weight, bias, state), Tensor):
        return output
    state.record_fallback(output)
    return functional.linear(x, weight, bias)


class _LinearInterceptor(TorchFunctionMode):
    """Redirects the calls of `F.linear` in `F.multi_head_attention_forward`, and changes nothing else."""

    def __init__(self, state: LayerState) -> None:
        super().__init__()
        self.state = state

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.multi_head_attention_forward:
            with self:
                return redispatch_function(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if func is functional.linear and len(args) == 3:
            return _apply_projection(args[0], args[1], args[2], self.state)
        return func(*args, **(kwargs or {}))


class FusedProjections(FusedModule):
    """The mixin of `fuse_linear` for `nn.MultiheadAttention`."""

    embed_dim: int
    out_proj: torch.nn.Linear

    def forward(self, query: Any, *args: Any, **kwargs: Any) -> Any:
        if (state := self.__dict__.get(STATE_ATTRIBUTE)) is not None:
            if reason := find_fallback_reason(query):
                state.record_fallback(reason)
            elif torch.compiler.is_compiling():
                state.record_fallback("the compiler handles the projections")
            elif not (self.training or torch.is_grad_enabled()):
                state.record_fallback("torch has a fused path for inference")
            elif not is_large_enough(query, self.out_proj.weight, self.embed_dim):
                state.record_fallback("the layer and the batch are too small to gain")
            else:
                with _LinearInterceptor(state):
                    return self._original_class.forward(self, query, *args, **kwargs)
        return self._original_class.forward(self, query, *args, **kwargs)


def _convert_to_bias(mask: Tensor) -> Tensor:
    """Convert a mask of `nn.MultiheadAttention`, in which True excludes a key, to an additive one."""
    return torch.where(mask, -math.inf, 0.0) if mask.dtype is torch.bool else mask


class FusedMultiheadAttention(FusedProjections):
    """The mixin of `optimize_model`. It also fuses attention and dropout, and avoids torch's transposes."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> Any:
        state = self.__dict__.get(STATE_ATTRIBUTE)
        if (
            state is not None
            and not need_weights
            and _can_fuse_attention(self, query, key, value, key_padding_mask, attn_mask, is_causal)
        ):
            return _compute_attention_output(
                self, query, key, value, key_padding_mask, attn_mask, is_causal
            ), None
        return super().forward(
            query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
        )


def _can_fuse_attention(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    is_causal: bool,
) -> bool:
    """Return whether the arguments are valid and supported. torch's implementation reports invalid ones."""
    if not layer.training or find_fallback_reason(query, key, value, key_padding_mask, attn_mask):
        return False
    if layer.in_proj_weight is None or layer.bias_k is not None or layer.add_zero_attn:
        return False
    if not (query.ndim == key.ndim == 3 and key.shape == value.shape) or (is_causal and attn_mask is None):
        return False
    batch_axis = 0 if layer.batch_first else 1
    batch_size, query_count, key_count = (
        query.shape[batch_axis],
        query.shape[1 - batch_axis],
        key.shape[1 - batch_axis],
    )
    scores_shape = (batch_size * layer.num_heads, query_count, key_count)
    masks = [mask for mask in (key_padding_mask, attn_mask) if mask is not None]
    return (
        key.shape[batch_axis] == batch_size
        and not any(mask.requires_grad for mask in masks)
        and all(mask.dtype is torch.bool or mask.is_floating_point() for mask in masks)
        and (key_padding_mask is None or key_padding_mask.shape == (batch_size, key_count))
        and (attn_mask is None or attn_mask.shape in (scores_shape, scores_shape[1:]))
        and not find_attention_fallback_reason(
            get_autocast_dtype(query), math.prod(scores_shape), layer.dropout, False
        )
    )


def _compute_attention_output(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    is_causal: bool,
) -> Tensor:
    """Return the first result of `layer.forward`, for arguments that `_can_fuse_attention` accepts."""
    state, weight, bias = layer._fusion_state, layer.in_proj_weight, layer.in_proj_bias
    if query is key and key is value:
        projections = list(_apply_projection(query, weight, bias, state).chunk(3, -1))
    else:
        biases = [None] * 3 if bias is None else bias.chunk(3)
        projections = list(map(functional.linear, (query, key, value), weight.chunk(3), biases))
    axes = (0, 2, 1, 3) if layer.batch_first else (1, 2, 0, 3)
    query, key, value = (
        torch.unflatten(tensor, -1, (layer.num_heads, -1)).permute(axes) for tensor in projections
    )

    is_causal = is_causal and key_padding_mask is None  # As in torch, the hint then replaces attn_mask.
    mask = None
    if attn_mask is not None and not is_causal:
        mask = _convert_to_bias(
            torch.unflatten(attn_mask, 0, query.shape[:2]) if attn_mask.ndim == 3 else attn_mask
        )
    if key_padding_mask is not None:
        padding_bias = _convert_to_bias(key_padding_mask)[:, None, None]
        mask = padding_bias if mask is None else mask + padding_bias

    heads = try_attention(query, key, value, mask, layer.dropout, None, is_causal)
    if isinstance(heads, str):
        raise RuntimeError(f"cannot compute the attention of {type(layer).__name__}: {heads}")
    output = _apply_projection(
        heads.transpose(1, 2).flatten(2), layer.out_proj.weight, layer.out_proj.bias, state
    )
    state.record_path("fastopt::attention")
    return output if layer.batch_first else output.transpose(0, 1).contiguous()
