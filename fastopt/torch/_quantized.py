"""The state of an int8 optimizer in a state dict: ordinary values in memory, and int8 in a file.

torch's optimizers, and code that reads a tensor's storage directly, need real floating-point values. So the
values are decoded at once, and the tensor only remembers the encoded form in order to pickle as that.
"""

from typing import Any, Self, SupportsIndex

import torch
from torch import Tensor

from fastopt._compat.torch_formats import FORMER_INT8_LOADER
from fastopt._core import dtypes
from fastopt.torch._tensors import STATE_DTYPES, view_as_array


class DequantizedTensor(Tensor):
    """A tensor with ordinary storage that pickles in its encoded form, unless it has been modified.

    Attributes:
        codes: int8, in the parameter's shape, with a last axis of 2 for a complex parameter. It is bfloat16
            for a parameter whose sparse gradients do not fit the blocks of int8 state.
        scales: The bfloat16 scale of each block of int8 codes, or None for bfloat16 codes.
    """

    codes: Tensor
    scales: Tensor | None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def is_unmodified(self) -> bool:
        """Return whether the codes still give these values. A version counter would miss edits of `.data`."""
        decoded = _decode_values(self.codes, self.scales, self.is_complex())
        return self.is_cpu and torch.equal(self, decoded.to(self.dtype))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if not self.is_unmodified():
            return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]
        is_float64 = self.dtype.to_real() == torch.float64
        return dequantize_state, (self.codes, self.scales, self.is_complex(), is_float64)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        copy = self.detach().clone().as_subclass(type(self))
        copy.codes, copy.scales = self.codes.clone(), None if self.scales is None else self.scales.clone()
        return copy


def dequantize_state(
    codes: Tensor, scales: Tensor | None, is_complex: bool, is_float64: bool = False
) -> DequantizedTensor:
    """Return the values of one encoded state tensor. Stored files refer to this function by name."""
    scale_dtype = None if scales is None else scales.dtype
    if (codes.dtype, scale_dtype) not in ((torch.int8, torch.bfloat16), (torch.bfloat16, None)):
        raise ValueError(f"quantized state cannot have codes of {codes.dtype} and scales of {scale_dtype}")
    codes, scales = codes.cpu(), None if scales is None else scales.cpu()
    values = _decode_values(codes, scales, is_complex)
    if is_float64:
        values = values.to(torch.promote_types(values.dtype, torch.float64))
    tensor = values.as_subclass(DequantizedTensor)
    tensor.codes, tensor.scales = codes, scales
    return tensor


def _decode_values(codes: Tensor, scales: Tensor | None, is_complex: bool) -> Tensor:
    """Return the values as float32 or complex64."""
    if scales is None:
        values = codes.float()
    else:
        arrays = view_as_array(codes, STATE_DTYPES), view_as_array(scales, STATE_DTYPES)
        values = torch.from_numpy(dtypes.decode_array(*arrays))
    return torch.complex(*values.unbind(-1)) if is_complex else values


torch.serialization.add_safe_globals([dequantize_state, (dequantize_state, FORMER_INT8_LOADER)])
