"""`fuse_linear`, `optimize_model` and the handle that they return."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

import torch
from torch import nn
from torch.nn.utils import parametrize

from fastopt.torch._fusion.dropout import FusedDropout
from fastopt.torch._fusion.eligibility import is_plain_tensor
from fastopt.torch._fusion.embedding import FusedEmbedding
from fastopt.torch._fusion.gelu import FusedGelu
from fastopt.torch._fusion.linear import FusedConv1D, FusedLinear
from fastopt.torch._fusion.modules import (
    FALLBACK_PREFIX,
    FusedModule,
    LayerState,
    get_original_class,
    install_mixin,
    remove_mixin,
)
from fastopt.torch._fusion.multihead_attention import FusedMultiheadAttention, FusedProjections
from fastopt.torch._optimizer import Optimizer

# Maps the `forward` of a module class to its replacement. A subclass that overrides `forward` has no entry.
type MixinTable = dict[Callable[..., object], type[FusedModule]]


class FusedLayers:
    """The handle from `fuse_linear` or `optimize_model`. As a context manager, it calls `remove` on exit."""

    __module__ = "fastopt.torch"

    def __init__(self) -> None:
        self._states: dict[str, LayerState] = {}
        self._skip_reasons: dict[str, str] = {}
        self._undo_stack = ExitStack()

    def _add_state(self, name: str) -> LayerState:
        self._states[name] = LayerState()
        return self._states[name]

    @property
    def names(self) -> list[str]:
        """The layers that ran fused in their latest call, as named by `model.named_modules()`.

        Before the first forward pass, these are all layers that may run fused.
        """
        paths = {name: state.path for name, state in self._states.items() if state.path is not None}
        if not paths:
            return list(self._states)
        return [name for name, path in paths.items() if not path.startswith(FALLBACK_PREFIX)]

    def get_report(self) -> dict[str, str]:
        """Return, by layer name, the implementation that ran in the latest training step.

        A value that starts with `"torch: "` gives the reason why torch's own implementation ran.
        """
        report = {name: state.path or "not called" for name, state in self._states.items()}
        return report | {name: FALLBACK_PREFIX + reason for name, reason in self._skip_reasons.items()}

    def remove(self) -> None:
        """Restore torch's implementation of every layer. Existing gradients stay valid."""
        self._undo_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.remove()


def fuse_linear(model: nn.Module, optimizer: torch.optim.Optimizer) -> FusedLayers:
    """Speed up the linear layers and embeddings of `model`, with torch's results up to rounding.

    This function is experimental. It covers `nn.Linear`, `nn.Embedding`, the projections of
    `nn.MultiheadAttention` and `Conv1D` of transformers, if their weights are frozen or belong to
    `optimizer`. With a small batch, `optimizer` computes the weight gradients inside its update, so that they
    are never stored. Code that reads `weight.grad` still gets the right value.

    Raises:
        TypeError: `optimizer` is not from `fastopt.torch`.

    Examples:
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.ReLU())
        >>> opt = fastopt.torch.AdamW(model.parameters())
        >>> handle = fastopt.torch.fuse_linear(model, opt)
        >>> model(torch.randn(32, 1024)).sum().backward()
        >>> opt.step()
        >>> handle.names
        ['0']
        >>> handle.remove()
    """
    return _fuse_modules(model, optimizer, _get_linear_mixins())


def optimize_model(model: nn.Module, optimizer: torch.optim.Optimizer) -> FusedLayers:
    """Speed up the forward and backward passes of `model`, in float32, in bfloat16 or under autocast.

    This function is experimental. It does what `fuse_linear` does, and also fuses `nn.Dropout`, attention
    with its dropout, and in transformers the tanh approximation of GELU and the loss of a causal language
    model. Dropout masks differ from torch's but have the same distribution, and follow `torch.manual_seed`.

    Raises:
        TypeError: `optimizer` is not from `fastopt.torch`.

    Examples:
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Dropout(0.1))
        >>> opt = fastopt.torch.AdamW(model.parameters())
        >>> handle = fastopt.torch.optimize_model(model, opt)
        >>> model(torch.randn(32, 1024)).sum().backward()
        >>> opt.step()
        >>> handle.get_report()
        {'0': 'fastopt matmul, factored gradient', '1': 'fastopt::dropout'}
        >>> handle.remove()
    """
    mixins = _get_linear_mixins()
    mixins[nn.Dropout.forward] = FusedDropout
    mixins[nn.MultiheadAttention.forward] = FusedMultiheadAttention
    if "transformers.modeling_utils" not in sys.modules:
        return _fuse_modules(model, optimizer, mixins)
    # transformers is optional and slow to import.
    from transformers.activations import NewGELUActivation

    from fastopt.torch._fusion import transformers_hooks

    mixins[NewGELUActivation.forward] = FusedGelu
    handle = _fuse_modules(model, optimizer, mixins)
    transformers_hooks.install_hooks(model, handle._add_state, handle._undo_stack)
    return handle


def unwrap_optimizer(optimizer: torch.optim.Optimizer) -> Optimizer:
    """Return the fastopt optimizer inside wrappers such as Accelerate's."""
    while not isinstance(optimizer, Optimizer):
        inner = getattr(optimizer, "optimizer", None)
        if not isinstance(inner, torch.optim.Optimizer):
            class_name = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
            raise TypeError(f"optimizer must be an optimizer of fastopt.torch, not a {class_name}")
        optimizer = inner
    return optimizer


def _get_linear_mixins() -> MixinTable:
    mixins: MixinTable = {
        nn.Linear.forward: FusedLinear,
        nn.Embedding.forward: FusedEmbedding,
        nn.MultiheadAttention.forward: FusedProjections,
    }
    if pytorch_utils := sys.modules.get("transformers.pytorch_utils"):
        mixins[pytorch_utils.Conv1D.forward] = FusedConv1D
    return mixins


def _find_skip_reason(layer: nn.Module, optimized_params: set[torch.Tensor]) -> str | None:
    # In a fused model's pickle from an earlier release, `forward` is a `partial` of the class's method.
    if getattr(vars(layer).get("forward"), "func", None) is get_original_class(layer).forward:
        del layer.forward
    if "forward" in vars(layer):
        return "the layer has its own forward"
    if parametrize.is_parametrized(layer):
        return "the layer is parametrized"
    weights = [param for name, param in layer.named_parameters() if name.endswith("weight")]
    if any(weight.requires_grad and weight not in optimized_params for weight in weights):
        return "the weight is not in the optimizer"
    return None


def _fuse_modules(model: nn.Module, optimizer: torch.optim.Optimizer, mixins: MixinTable) -> FusedLayers:
    optimized_params = {
        param for group in unwrap_optimizer(optimizer).param_groups for param in group["params"]
    }
    handle = FusedLayers()
    for name, layer in model.named_modules():
        mixin = mixins.get(get_original_class(layer).forward)
        if mixin is None:
            if isinstance(layer, nn.Linear | nn.Embedding | nn.MultiheadAttention):
                handle._skip_reasons[name] = "the layer has its own forward"
        elif reason := _find_skip_reason(layer, optimized_params):
            handle._skip_reasons[name] = reason
        else:
            state = handle._add_state(name)
            install_mixin(layer, mixin, state)
            handle._undo_stack.callback(remove_mixin, layer, state)
    for param in model.parameters():
        # A memory-mapped safetensors file may leave parameters misaligned, which the kernels cannot read.
        if is_plain_tensor(param) and param.data_ptr() % param.itemsize:
            param.data = param.data.clone()
    return handle
