"""Scaled dot-product attention with dropout, as one operator that saves only its inputs."""

import math
from typing import Any

import torch
from torch import Tensor

from fastopt import _kernels
from fastopt.torch._fusion.dropout import apply_dropout, draw_seed
from fastopt.torch._fusion.eligibility import KERNEL_DTYPES, find_fallback_reason, get_autocast_dtype
from fastopt.torch._matmul import NATIVE_DTYPES
from fastopt.torch._tensors import view_as_array

# Below these numbers of attention scores, Python's overhead exceeds the gain.
MIN_SCORE_COUNT = 2**14
MIN_CAUSAL_SCORE_COUNT = 2**18  # This applies without dropout.


def _allocate_heads(like: Tensor, head_count: int) -> Tensor:
    """Return shape (batch, head, position, feature), laid out so that merging the heads needs no copy."""
    batch_size, _, position_count, feature_count = like.shape
    return like.new_empty(batch_size, position_count, head_count, feature_count).transpose(1, 2)


def _allocate_grads(query: Tensor, key: Tensor) -> list[Tensor]:
    return [_allocate_heads(like, query.shape[1]) for like in (query, key, key)]


def _call_kernel(tensors: tuple[Tensor | None, ...], seed: Tensor, *options: Any) -> None:
    arrays = [
        None if tensor is None else view_as_array(tensor if tensor.stride(-1) == 1 else tensor.contiguous())
        for tensor in tensors
    ]
    _kernels.load("layers").compute_attention(*arrays, int(seed), *options)


@torch.library.custom_op("fastopt::attention", mutates_args=(), device_types="cpu")
def _attention_op(
    seed: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    probability: float,
    scale: float,
    is_causal: bool,
) -> Tensor:
    output = _allocate_heads(query, query.shape[1])
    _call_kernel((query, key, value, bias, output), seed, probability, scale, is_causal)
    return output


@torch.library.custom_op("fastopt::attention_backward", mutates_args=(), device_types="cpu")
def _attention_backward_op(
    output_grad: Tensor,
    seed: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    probability: float,
    scale: float,
    is_causal: bool,
) -> list[Tensor]:
    """Return the gradients of query, key and value, each with one head for each query head."""
    grads = _allocate_grads(query, key)
    options = probability, scale, is_causal, tuple(map(view_as_array, grads))
    _call_kernel((query, key, value, bias, output_grad), seed, *options)
    return grads


def compute_differentiable_attention(
    seed: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    probability: float,
    scale: float,
    is_causal: bool,
) -> Tensor:
    """Compute `fastopt::attention` from operators that autograd can differentiate twice."""
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = (query @ key.mT).float() * scale
    if bias is not None:
        scores = scores + bias
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    is_fully_masked = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(is_fully_masked, 0).softmax(-1).masked_fill(is_fully_masked, 0)
    return apply_dropout(weights, seed, probability, key.shape[2]).to(value.dtype) @ value  # type: ignore[no-any-return]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # The seed comes first, so that a checkpoint that is recomputed unfused fails its metadata check.
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _run_backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
    seed, query, key, value, bias = ctx.saved_tensors
    if torch.is_grad_enabled():
        # Each operand gets its own node in the graph, since two of them may be the same tensor.
        operands = [tensor.clone().requires_grad_() for tensor in (query, key, value)]
        output = compute_differentiable_attention(
            seed, operands[0], operands[1], operands[2], bias, *ctx.options
        )
        grads = list(torch.autograd.grad(output, operands, output_grad, create_graph=True))
    else:
        grads = _attention_backward_op(output_grad, seed, query, key, value, bias, *ctx.options)
        if key.shape[1] != query.shape[1]:
            grads[1:] = [grad.unflatten(1, (key.shape[1], -1)).sum(2) for grad in grads[1:]]
    return None, *grads, None, None, None, None


_attention_op.register_fake(lambda _, query, *__: _allocate_heads(query, query.shape[1]))
_attention_backward_op.register_fake(lambda _, __, query, key, *___: _allocate_grads(query, key))
_attention_op.register_autograd(_run_backward, setup_context=_save_inputs)


def find_attention_fallback_reason(
    dtype: torch.dtype, score_count: int, probability: float, is_causal: bool
) -> str | None:
    """Return why torch's attention is the better choice for these sizes and options, or None."""
    if dtype not in KERNEL_DTYPES or not 0 <= probability < 1:
        return "the dtype or the dropout probability is not supported"
    if score_count < MIN_SCORE_COUNT or not score_count:
        return "the input is too small to gain"
    if probability > 0 or (dtype is torch.bfloat16 and dtype not in NATIVE_DTYPES):
        return None
    # The kernel skips more of the scores that a causal mask excludes than torch's does.
    if (
        is_causal
        and score_count >= MIN_CAUSAL_SCORE_COUNT
        and dtype is torch.float32
        and _kernels.level != "baseline"
    ):
        return None
    return "torch has a fused kernel for attention without dropout"


def try_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    probability: float,
    scale: float | None,
    is_causal: bool,
) -> Tensor | str:
    """Return `F.scaled_dot_product_attention` with `enable_gqa=True`, or why torch should compute it.

    Args:
        query: Shape (batch, head, query position, feature).
        key: Shape (batch, key head, key position, feature).
        value: The shape of `key`.
        mask: Either True where a query may attend to a key, or a float that is added to the score.
        probability: The dropout probability.
        scale: The factor of the dot products, by default feature ** -0.5.
        is_causal: Whether query i attends to keys 0 to i only.
    """
    if reason := find_fallback_reason(query, key, value, mask):
        return reason
    dtype = get_autocast_dtype(query)
    if not (
        query.ndim == key.ndim == 4
        and key.shape == value.shape
        and (key.shape[0], key.shape[3]) == (query.shape[0], query.shape[3])
        and dtype is get_autocast_dtype(key) is get_autocast_dtype(value)
    ):
        return "the shapes or dtypes of query, key and value differ"
    scores_shape = (*query.shape[:3], key.shape[2])
    if reason := find_attention_fallback_reason(dtype, math.prod(scores_shape), probability, is_causal):
        return reason
    if mask is not None:
        if mask.requires_grad or not (mask.dtype is torch.bool or mask.is_floating_point()):
            return "the mask needs a gradient or has an integer dtype"
        bias = torch.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else mask
        mask = bias.float().expand(scores_shape)
    seed = draw_seed() if probability else torch.zeros((), dtype=torch.int64)
    scale = query.shape[3] ** -0.5 if scale is None else scale
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    return _attention_op(seed, query, key, value, mask, probability, scale, is_causal)  # type: ignore[no-any-return]
