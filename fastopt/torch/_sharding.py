"""Support for optimizers that hold part of a model: `DTensor` shards, or one rank's parameters under ZeRO."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeIs

import torch
from torch import Tensor, distributed

from fastopt.torch._tensors import get_compute_dtype

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

type ProcessGroups = tuple[distributed.ProcessGroup, ...]

# torch's rounding error grows with the length of a sum, and it copies a 16-bit tensor to widen it.
_NORM_CHUNK_SIZE = 2**18


def is_distributed(tensor: object) -> TypeIs[DTensor]:
    """Return whether this is a `DTensor`, without importing that class, which takes a second."""
    return hasattr(tensor, "device_mesh")


def get_local_tensor(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a `DTensor`, or any other tensor as it is."""
    return tensor._local_tensor if is_distributed(tensor) else tensor


def distribute_like(param: Tensor, local_tensor: Tensor) -> Tensor:
    """Invert `get_local_tensor` for a tensor that has the shape of the parameter's shard."""
    if not is_distributed(param) or local_tensor.shape != get_local_tensor(param).shape:
        return local_tensor
    from torch.distributed.tensor import DTensor

    result = DTensor.from_local(
        local_tensor.detach(), param.device_mesh, param.placements, shape=param.shape, stride=param.stride()
    )
    result._local_tensor = local_tensor  # from_local takes a view, and a binding compares by identity
    return result


def get_local_gradient(param: Tensor) -> Tensor:
    """Return this rank's shard of `param.grad`, after reducing a partial sum from tensor parallelism."""
    grad = param.grad
    assert grad is not None
    if is_distributed(param) and is_distributed(grad) and grad.placements != param.placements:
        grad = param.grad = grad.redistribute(placements=param.placements)
    return get_local_tensor(grad)


def get_shard_process_groups(param: Tensor) -> ProcessGroups:
    """Return the process groups across which a parameter is sharded."""
    if not is_distributed(param):
        return ()
    mesh = param.device_mesh
    return tuple(
        mesh.get_group(axis)
        for axis, placement in enumerate(param.placements)
        if not placement.is_replicate() and mesh.size(axis) > 1
    )


def is_sharded(param: Tensor) -> bool:
    """Return whether other ranks hold some of the parameter's elements."""
    return bool(get_shard_process_groups(param)) or _is_fsdp1_parameter(param)


def _is_fsdp1_parameter(param: Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False)


def compute_global_norm(params: Sequence[Tensor], zero_process_groups: ProcessGroups) -> float:
    """Return the L2 norm of the gradients of all ranks. This is a collective call."""
    squared_norms = {zero_process_groups: 0.0}
    for param in params:
        if _is_fsdp1_parameter(param):
            raise TypeError(
                'FullyShardedDataParallel hides the process group that clip_norm and nonfinite="skip" '
                "need; use fully_shard, or the model's own clip_grad_norm_"
            )
        process_groups = zero_process_groups + get_shard_process_groups(param)
        squared_norms.setdefault(process_groups, 0.0)
        if param.grad is not None:
            grad = get_local_gradient(param).detach()
            grad = grad.coalesce().values() if grad.is_sparse else grad
            for chunk in grad.reshape(-1).split(_NORM_CHUNK_SIZE):  # type: ignore[no-untyped-call]
                norm = float(torch.linalg.vector_norm(chunk, dtype=get_compute_dtype(grad.dtype)))
                squared_norms[process_groups] += norm * norm
    total = 0.0
    for process_groups, squared_norm in squared_norms.items():
        reduced = torch.tensor(squared_norm, dtype=torch.float64)
        for process_group in process_groups:
            distributed.all_reduce(reduced, group=process_group)
        total += float(reduced)
    return math.sqrt(total)
