"""Fused attention and loss for models of transformers, through that library's extension points."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from fastopt.torch._fusion.attention import try_attention
from fastopt.torch._fusion.cross_entropy import compute_cross_entropy_sum
from fastopt.torch._fusion.eligibility import find_fallback_reason, find_kernel_fallback_reason
from fastopt.torch._fusion.modules import STATE_ATTRIBUTE, LayerState, remove_state

# These architectures test for the name "sdpa" to decide whether they must keep the causal mask.
SDPA_ONLY_MODEL_TYPES = ("gemma4",)


class _ImplementationName(str):
    """The key in transformers' registries. A copy or pickle of a config holds "sdpa" in its place."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return str, ("sdpa",)


IMPLEMENTATION = _ImplementationName("fastopt")


def _compute_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The attention function, with the arguments and the result of `sdpa_attention_forward`."""
    if (state := getattr(module, STATE_ATTRIBUTE, None)) is not None:
        if any(kwargs.get(name) is not None for name in ("position_bias", "softcap")):
            output: Tensor | str = "position_bias or softcap is set"
        else:
            is_causal = module.is_causal if is_causal is None else is_causal  # type: ignore[assignment]
            needs_causal_mask = bool(is_causal and attention_mask is None and query.shape[2] > 1)
            output = try_attention(query, key, value, attention_mask, dropout, scaling, needs_causal_mask)
        if isinstance(output, Tensor):
            state.record_path("fastopt::attention")
            return output.transpose(1, 2), None
        state.record_fallback(output)
    return sdpa_attention_forward(  # type: ignore[no-any-return]
        module,
        query,
        key,
        value,
        attention_mask,
        dropout=dropout,
        scaling=scaling,
        is_causal=is_causal,
        **kwargs,
    )


class _CausalLMLoss:
    """The `loss_function` of a causal language model, with the arguments of `ForCausalLMLoss`."""

    def __init__(self, state: LayerState) -> None:
        self.state = state

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if shift_labels is None:
            shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        reason = find_kernel_fallback_reason(logits) or find_fallback_reason(shift_labels)
        if shift_labels.dtype is not torch.int64 or shift_labels.numel() * vocab_size != logits.numel():
            reason = "the labels do not match the logits"
        elif not logits.numel():
            reason = "the batch is empty"
        shift_labels = shift_labels.contiguous()
        if reason:
            self.state.record_fallback(reason)
            return ForCausalLMLoss(  # type: ignore[no-any-return]
                logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs
            )
        self.state.record_path("fastopt::cross_entropy")
        total = compute_cross_entropy_sum(logits.reshape(-1, vocab_size), shift_labels.view(-1), ignore_index)
        return total / (
            (shift_labels != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (ForCausalLMLoss,)  # A copy of the model is not fused, and loads without fastopt.


def _remove_loss(model: PreTrainedModel, loss: _CausalLMLoss) -> None:
    if model.loss_function is loss:
        del model._loss_function


def _select_attention(model: PreTrainedModel, implementation: str) -> None:
    # `model.set_attn_implementation` would also change nested models that have a config of their own.
    model.config._attn_implementation = {"": implementation}


def _restore_sdpa(model: PreTrainedModel, states: list[tuple[nn.Module, LayerState]]) -> None:
    was_active = [remove_state(layer, state) for layer, state in states]
    if any(was_active) and model.config._attn_implementation == IMPLEMENTATION:
        _select_attention(model, "sdpa")


def _has_default_causal_loss(model: PreTrainedModel) -> bool:
    """Also accept the losses that an earlier call, or a copy of a fused model, has left."""
    loss = vars(model).get("_loss_function")
    if loss is not None:
        return isinstance(loss, _CausalLMLoss) or (
            isinstance(loss, partial) and loss.func is ForCausalLMLoss and not (loss.args or loss.keywords)
        )
    # transformers uses this loss for a class whose name gives no loss_type, such as GPT2LMHeadModel.
    return model.can_generate() and LOSS_MAPPING.get(model.loss_type, ForCausalLMLoss) is ForCausalLMLoss


def _can_replace_sdpa(model: PreTrainedModel) -> bool:
    return (
        model.config._attn_implementation in ("sdpa", IMPLEMENTATION)
        and model.is_backend_compatible()
        and not model.config.model_type.startswith(SDPA_ONLY_MODEL_TYPES)
    )


def install_hooks(root: nn.Module, add_state: Callable[[str], LayerState], undo_stack: ExitStack) -> None:
    """Fuse the attention and the loss of each model of transformers inside `root`.

    Args:
        root: The module that was passed to `optimize_model`.
        add_state: Creates the state that the report lists under the given name.
        undo_stack: Receives the callbacks that restore the models.
    """
    # These entries affect only the models that select them by name.
    AttentionInterface.register(str(IMPLEMENTATION), _compute_attention)
    AttentionMaskInterface.register(str(IMPLEMENTATION), AttentionMaskInterface()["sdpa"])
    modules = dict(root.named_modules())
    visited_config_ids = set()
    for name, model in modules.items():
        if not isinstance(model, PreTrainedModel):
            continue
        if _has_default_causal_loss(model):
            model.loss_function = loss = _CausalLMLoss(add_state(f"{name}.loss_function".lstrip(".")))
            undo_stack.callback(_remove_loss, model, loss)
        if id(model.config) in visited_config_ids:
            continue
        visited_config_ids.add(id(model.config))
        states = [
            (layer, add_state(layer_name))
            for layer_name, layer in modules.items()
            if vars(layer).get("config") is model.config and "is_causal" in vars(layer)
        ]
        if _can_replace_sdpa(model):
            if states:
                _select_attention(model, IMPLEMENTATION)
                undo_stack.callback(_restore_sdpa, model, states)
            for layer, state in states:
                vars(layer)[STATE_ATTRIBUTE] = state
        else:
            for _, state in states:
                state.record_fallback("the model does not use sdpa through AttentionInterface")
