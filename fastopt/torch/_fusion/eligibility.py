"""The conditions under which fastopt's kernels may replace torch's operators."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

KERNEL_DTYPES = (torch.float32, torch.bfloat16)  # These are the dtypes of `_kernels/layers`.
_PLAIN_TYPES = (Tensor, nn.Parameter)


def is_plain_tensor(value: object) -> bool:
    """Return whether `value` is a strided CPU tensor, and not a subclass that may override operators."""
    if type(value) not in _PLAIN_TYPES:
        return False
    assert isinstance(value, Tensor)
    if not value.is_cpu or value.layout is not torch.strided or value.is_nested:
        return False
    # Zero tensors and the gradients of `is_grads_batched=True` have no memory.
    return torch.compiler.is_compiling() or (
        torch._C._has_storage(value) and not (value.is_neg() or value._is_zerotensor())
    )


def find_fallback_reason(*tensors: object) -> str | None:
    """Return why torch must run an operator on `tensors` itself, or None if a custom operator may."""
    if not all(tensor is None or is_plain_tensor(tensor) for tensor in tensors):
        return "an operand is not a plain CPU tensor"
    if torch.compiler.is_exporting():
        return "torch.export is active"
    # torch has no public test for the next two.
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch.func or forward-mode AD is active"
    if torch.overrides.has_torch_function(tensors):
        return "a TorchFunctionMode is active"
    return None


def find_kernel_fallback_reason(tensor: Tensor) -> str | None:
    """Like `find_fallback_reason`, for an operator that supports only `KERNEL_DTYPES`."""
    return find_fallback_reason(tensor) or (
        None if tensor.dtype in KERNEL_DTYPES else "the dtype is not supported"
    )


def is_dispatch_mode_active() -> bool:
    """Return whether a `TorchDispatchMode` observes operators. It would miss a direct call of a kernel."""
    return torch._C._len_torch_dispatch_stack() > 0


def can_run_kernel_backward(output_grad: Tensor) -> bool:
    """Return whether a backward pass may call kernels directly, which autograd cannot differentiate."""
    return not (torch.is_grad_enabled() or find_fallback_reason(output_grad) or is_dispatch_mode_active())


def can_use_lazy_gradients() -> bool:
    """Return False in a process group, since DDP inspects the storage of each gradient without dispatch."""
    return not (torch.distributed.is_available() and torch.distributed.is_initialized())


def get_autocast_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype that `tensor` has as an operand of a matrix multiplication."""
    if torch.is_autocast_enabled("cpu") and tensor.is_floating_point() and tensor.dtype is not torch.float64:
        return torch.get_autocast_dtype("cpu")
    return tensor.dtype
