"""Zero-copy conversion between CPU tensors and NumPy arrays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastopt._core import dtypes
from fastopt._core.dtypes import Array
from fastopt._kernels.dlpack.dlpack import TensorViewer

type DtypeTable = dict[torch.dtype, np.dtype[Any]]

PARAMETER_DTYPES: DtypeTable = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
    torch.float16: np.dtype(np.float16),
    torch.bfloat16: dtypes.BFLOAT16_BITS,
    torch.complex64: np.dtype(np.complex64),
    torch.complex128: np.dtype(np.complex128),
}
"""The NumPy dtype of a parameter or gradient."""

STATE_DTYPES: DtypeTable = PARAMETER_DTYPES | {
    torch.bfloat16: dtypes.BFLOAT16,
    torch.int8: dtypes.INT8,
    torch.int16: np.dtype(np.int16),
    torch.int64: np.dtype(np.int64),
}
"""The NumPy dtype of a state tensor or counter."""

_create_view = TensorViewer(Tensor).create_view


def view_as_array(tensor: Tensor, dtype_table: DtypeTable = PARAMETER_DTYPES) -> Array:
    """Return a DLPack view of a strided CPU tensor that has no conjugate or negative bit.

    The view keeps `tensor` alive. To hold it beyond one call, pass `tensor.detach()`, which an assignment to
    `tensor.data` does not affect, and check that the storage has not moved before each use.
    `tensor.numpy()` does not serve here: it has no bfloat16, and makes the storage non-resizable for good.
    """
    return _create_view(tensor, dtype_table[tensor.dtype])


@torch.inference_mode(False)
def view_as_tensor(array: Array) -> Tensor:
    """Return a tensor on the memory of a state array. It is mutable outside of `inference_mode` too."""
    if array.dtype == dtypes.BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which a parameter of `dtype` is updated."""
    return torch.promote_types(dtype, torch.float32)
