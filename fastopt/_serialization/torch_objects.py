"""Pickles the torch objects that `dump_with_views` cannot leave to torch. It never imports torch first."""

import sys
from contextlib import suppress
from operator import methodcaller
from typing import Any

import numpy as np

from fastopt._core.dtypes import Array


def view_tensor_as_array(value: Any) -> Array | None:
    """Return the memory of a plain CPU tensor, or None. A `Parameter` pickles such a tensor as its data."""
    torch = sys.modules.get("torch")
    if torch is not None and type(value) is torch.Tensor and value.is_cpu and not vars(value):
        with suppress(BufferError, RuntimeError):  # NumPy lacks its dtype or layout.
            tensor = value.detach().view(torch.int16) if value.dtype == torch.bfloat16 else value.detach()
            return np.from_dlpack(tensor)  # `numpy()` would make the storage non-resizable.
    return None


def reduce_tensor(tensor: Any, array: Array) -> tuple[Any, ...]:
    """Reduce `tensor` to a view of `array`, the result of `view_tensor_as_array`."""
    import torch

    constructor: tuple[Any, ...] = torch.from_numpy, (array,)
    if tensor.dtype == torch.bfloat16:
        constructor = methodcaller("view", tensor.dtype), (torch.from_numpy(array),)
    return *constructor, tensor.requires_grad, None, None, torch.Tensor.requires_grad_


def is_parametrized_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return bool(
        torch and isinstance(value, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(value)
    )


def reduce_parametrized_module(module: Any) -> tuple[Any, ...]:
    """Reduce a module with a parametrization such as `weight_norm`, which torch does not pickle."""
    from torch.nn.utils import parametrize

    module_class: Any = parametrize.type_before_parametrizations(module)
    arguments = module_class, list(module.parametrizations)
    return create_parametrized_module, arguments, module_class.__getstate__(module)


def create_parametrized_module(module_class: type[Any], tensor_names: list[str]) -> Any:
    """Return an empty module whose class has a property for each name. Stored pickles name this function."""
    import torch

    module = object.__new__(module_class)
    torch.nn.Module.__init__(module)
    # torch generates the class on registration. The pickled state then replaces these placeholders.
    for name in tensor_names:
        module.register_buffer(name, torch.zeros(()))
        torch.nn.utils.parametrize.register_parametrization(module, name, torch.nn.Identity(), unsafe=True)
    return module
