"""Conversion between the entries of torch's `param_groups` and the core's settings."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastopt._core.options import OPTIMIZER_WIDE_OPTIONS, Settings
from fastopt._optimizer.interface import RuleDescription
from fastopt.torch._sharding import get_local_tensor
from fastopt.torch._tensors import get_compute_dtype

type ParamGroup = dict[str, Any]
type ParamGroups = list[ParamGroup]

IMPLEMENTATION_OPTIONS = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}
"""The arguments that select among torch's implementations, with their defaults. They have no effect here."""

_STATE_DTYPE_NAMES = {torch.bfloat16: "bfloat16", torch.int8: "int8", torch.float32: None}


def to_core_value(value: Any) -> Any:
    """Return a setting with numbers or arrays for its tensors, and a name for a `torch.dtype`."""
    if isinstance(value, Tensor):
        if value.numel() == 1:
            return value.item()
        return get_local_tensor(value).to("cpu", get_compute_dtype(value.dtype)).numpy(force=True)
    if type(value) in (tuple, list):
        return tuple(map(to_core_value, value))
    return _STATE_DTYPE_NAMES.get(value, value) if type(value) is torch.dtype else value


def to_storable_value(value: Any) -> Any:
    """Return a copy of a setting that `torch.load(weights_only=True)` can read."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    return tuple(map(to_storable_value, value)) if type(value) in (tuple, list) else to_core_value(value)


def is_mutable(value: object) -> bool:
    """Return whether a setting can be edited in place."""
    if type(value) is tuple:
        return any(map(is_mutable, value))
    return isinstance(value, Tensor | list | np.ndarray)


def get_fingerprint(value: Any) -> Any:
    """Return a value that differs after a setting was replaced or edited, in constant time."""
    if isinstance(value, Tensor):
        return value.tolist() if value.numel() <= 2 else (id(value), value.data_ptr(), value._version)
    if isinstance(value, np.ndarray):
        return value.tolist() if value.size <= 2 else id(value)
    return tuple(map(get_fingerprint, value)) if type(value) in (tuple, list) else value


def read_settings(rule: RuleDescription, group: Mapping[str, Any]) -> dict[str, Any]:
    """Return the group's hyperparameters and options, not yet validated."""
    return {name: to_core_value(group[name]) for name in rule.defaults}


def validate_group(
    rule: RuleDescription, group: ParamGroup, params: list[Tensor], *, is_stored: bool = False
) -> Settings:
    """Return the group's settings, and write their normalized values back to it.

    Derived values, such as AdaBound's `base_lr`, are thus fixed before a scheduler changes `lr`.
    """
    has_float32 = any(
        param.requires_grad and param.dtype not in (torch.float64, torch.complex128) for param in params
    )
    settings = rule.validate_settings(
        read_settings(rule, group), has_float32=has_float32, is_stored=is_stored
    )
    for name, value in vars(settings).items():
        if not (_contains_tensor(group[name]) or callable(value)):
            group[name] = to_storable_value(value)
    return settings


def _contains_tensor(value: Any) -> bool:
    return any(map(_contains_tensor, value)) if type(value) in (tuple, list) else isinstance(value, Tensor)


def read_optimizer_wide_options(groups: ParamGroups) -> dict[str, Any]:
    """Return the options that cannot differ between groups, or raise `ValueError` if they do."""
    for name in OPTIMIZER_WIDE_OPTIONS:
        if any(group[name] != groups[0][name] for group in groups):
            raise ValueError(f"{name} applies to the whole optimizer, so all param_groups must agree on it")
    return {name: to_core_value(groups[0][name]) for name in OPTIMIZER_WIDE_OPTIONS}


def get_param_name(group: ParamGroup, group_index: int, param_index: int) -> str:
    """Return the name from `named_parameters` if the optimizer was given names, or else the position."""
    names = group.get("param_names", ())
    if len(names) == len(group["params"]):
        return str(names[param_index])
    return f"params[{group_index}][{param_index}]"
