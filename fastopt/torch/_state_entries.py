"""Validation of one parameter, and of its entry in torch's `state`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt._compat.torch_formats import upgrade_state_entry
from fastopt._core import validation
from fastopt._core.dtypes import COMPENSATION, SCALE_SUFFIX
from fastopt._core.options import Settings
from fastopt._core.slots import EMA
from fastopt._optimizer.interface import RuleDescription
from fastopt.torch._groups import to_core_value
from fastopt.torch._quantized import DequantizedTensor
from fastopt.torch._sharding import get_local_tensor, is_sharded
from fastopt.torch._tensors import PARAMETER_DTYPES, get_compute_dtype

type StateEntry = dict[str, Any]
type TorchState = dict[Any, Any]
"""torch's `state`: an entry for each parameter, and whatever else the user has put there."""

IMPLIED_SCALARS = {"momentum_started": 1.0}
"""Scalar state that torch does not store, with its value for a parameter that has state tensors."""

FLOAT64_SUFFIX = "_float64"
"""Names the exact value of a scalar that a state dict holds in float32 for torch's optimizers."""


class ValidatedEntry(NamedTuple):
    """One parameter's state. `tensors` has this rank's shards, under the names of the core's arrays."""

    step: int
    scalar_state: list[float]
    tensors: dict[str, Tensor]


def is_trainable(param: Tensor, state: Mapping[Tensor, object]) -> bool:
    """Return whether a parameter needs state. A frozen one does not, and may have any dtype."""
    is_used = param.requires_grad or param.grad is not None or bool(state.get(param))
    return is_used and not torch.nn.parameter.is_lazy(param)


def check_parameter(rule: RuleDescription, param: Tensor, name: str) -> None:
    """Raise `TypeError` unless the rule can update this tensor in place."""
    if param.device.type != "cpu":
        raise TypeError(f"{name} is on {param.device}, and fastopt runs on the CPU; use torch.optim for it")
    if param.dtype not in PARAMETER_DTYPES:
        raise TypeError(f"{name} has dtype {param.dtype}; convert it to float32")
    if param.is_complex() and not rule.supports_complex:
        raise TypeError(f"{name} is complex, and {rule.name} supports only real parameters")
    if param.layout != torch.strided:
        raise TypeError(f"{name} has layout {param.layout}; only its gradient can be sparse")
    if param.is_conj() or param.is_neg():
        raise TypeError(f"{name} is a conjugate view; train its .resolve_conj().resolve_neg()")
    if not rule.is_elementwise and is_sharded(param):
        raise TypeError(
            f"{name} is sharded across ranks, but {rule.name} needs the whole tensor; use "
            "DistributedDataParallel, or an elementwise optimizer such as AdamW"
        )


def validate_entry(
    rule: RuleDescription, settings: Settings, param: Tensor, entry: Mapping[str, Any], param_name: str
) -> ValidatedEntry:
    """Validate the state that a state dict or the user gives for one parameter, without copying it."""
    entry, local_param = upgrade_state_entry(entry, vars(settings)), get_local_tensor(param)
    real_shape = _get_real_shape(local_param)
    slot_shapes = {
        name: slot.shape(settings, real_shape) if slot.shape else real_shape
        for name, slot in rule.slots.items()
    }
    tensors: dict[str, Tensor] = {}
    for name, shape in (slot_shapes | {EMA: real_shape, COMPENSATION: real_shape}).items():
        value = entry.get(name)
        if value is None or shape is None:
            continue
        if not isinstance(value, Tensor) or _get_real_shape(get_local_tensor(value)) != tuple(shape):
            expected = tuple(param.shape if shape == real_shape else shape)
            raise ValueError(f"the {name} of {param_name} must be a tensor of shape {expected}")
        tensors |= _read_tensors(entry, name, get_compute_dtype(local_param.dtype).to_real(), param_name)

    if tensors.keys() & slot_shapes.keys():
        entry = IMPLIED_SCALARS | entry
        required_slots = [
            name
            for name, slot in rule.slots.items()
            if slot_shapes[name] is not None and not (slot.when or slot.transient)
        ]
        for name in (*required_slots, *rule.scalar_state):
            if entry.get(name) is None:
                raise ValueError(f"the state of {param_name} lacks {name}, which {rule.name} needs")
    step = to_core_value(entry.get("step", int(bool(tensors))))
    return ValidatedEntry(
        int(validation.check_non_negative(f"the step of {param_name}", step)),
        [_read_scalar(entry, name, initial, param_name) for name, initial in rule.scalar_state.items()],
        tensors,
    )


def _get_real_shape(tensor: Tensor) -> tuple[int, ...]:
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)


def _read_scalar(entry: Mapping[str, Any], name: str, initial: float, param_name: str) -> float:
    value = validation.check_finite(f"the {name} of {param_name}", to_core_value(entry.get(name, initial)))
    exact = entry.get(name + FLOAT64_SUFFIX)
    # The exact value is stale if a torch optimizer or the user has changed the float32 one since.
    if isinstance(exact, float) and torch.tensor(exact, dtype=torch.float32).item() == value:
        return exact
    return value


def _read_tensors(
    entry: Mapping[str, Any], name: str, compute_dtype: torch.dtype, param_name: str
) -> dict[str, Tensor]:
    """Return the state tensor `name` in a format that the core reads, with its scales if it is int8."""
    tensor, scales = get_local_tensor(entry[name]), entry.get(name + SCALE_SUFFIX)
    if isinstance(tensor, DequantizedTensor):
        tensor, scales = (tensor.codes, tensor.scales) if tensor.is_unmodified() else (tensor.detach(), None)
    tensor = tensor.to_dense().cpu().resolve_conj().resolve_neg()
    if name == COMPENSATION:  # torch's optimizers cast it to floats, and do not update it
        return {name: tensor} if tensor.dtype == torch.int16 else {}
    if tensor.dtype != torch.int8:
        return {name: tensor if tensor.dtype in PARAMETER_DTYPES else tensor.to(compute_dtype)}
    if not isinstance(scales, Tensor) or scales.dtype != torch.bfloat16:
        raise ValueError(f"the {name} of {param_name} is int8, and needs its bfloat16 {name + SCALE_SUFFIX}")
    return {name: tensor, name + SCALE_SUFFIX: scales.cpu()}
