"""Matrix multiplication of CPU tensors, on the backend that suits the processor, dtype and batch size."""

from enum import StrEnum

import torch
from torch import Tensor

from fastopt import _kernels
from fastopt.torch._tensors import view_as_array

# A 16-bit operand is converted to float32 in blocks of about this many elements, to bound the memory.
CONVERSION_BLOCK_SIZE = 2**22
# Up to this many rows, reading float32 weights in place costs less than casting them for oneDNN.
MAX_UNCAST_ROWS = 64


class Backend(StrEnum):
    """An implementation of matrix multiplication."""

    KERNEL = "fastopt matmul"
    BLAS = "BLAS matmul"
    ONEDNN = "oneDNN matmul"


_CAPABILITIES = torch.cpu.get_capabilities()
_IS_AMD = bool(_CAPABILITIES.get("sse4a"))  # Only AMD implements this extension.
# The 16-bit dtypes that this processor multiplies in hardware. torch emulates the others slowly.
NATIVE_DTYPES = frozenset(
    dtype
    for dtype, features in {
        torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
        torch.float16: ("amx_fp16",),
    }.items()
    if torch.backends.mkldnn.is_available() and any(map(_CAPABILITIES.get, features))  # type: ignore[no-untyped-call]
)


def select_backend(row_count: int, dtype: torch.dtype, weight: Tensor) -> Backend:
    """Return the backend for a layer with `weight`, and an input of `row_count` rows of `dtype`.

    The choice is a fixed rule and not a measurement, so that a resumed run rounds as the original did.
    """
    if dtype in NATIVE_DTYPES and (weight.dtype is dtype or row_count > MAX_UNCAST_ROWS):
        return Backend.ONEDNN
    # With few rows the kernel wins everywhere, because it does not pack the weights.
    if _kernels.level == "baseline":  # BLAS may have wider vectors or a matrix unit.
        return Backend.KERNEL if row_count <= 32 else Backend.BLAS
    return Backend.KERNEL if row_count <= 384 or is_blas_slow(min(weight.shape)) else Backend.BLAS


def is_blas_slow(min_width: int) -> bool:
    """Return whether the kernel is about twice as fast as MKL for a layer whose smaller side is `min_width`.

    On AMD processors, MKL does not use AVX-512 and is slow for narrow matrices such as LoRA's.
    """
    return _IS_AMD and (_kernels.level == "avx512" or min_width <= 16)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor.to(dtype)`, without the microseconds that the method takes to change nothing."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def matmul(left: Tensor, right: Tensor, out: Tensor, backend: Backend, bias: Tensor | None = None) -> Tensor:
    """Write `left @ right + bias` to `out` and return it. Autograd and autocast do not apply.

    Args:
        left: Shape (m, k). For `Backend.ONEDNN`, its dtype is that of the multiplication.
        right: Shape (k, n).
        out: Contiguous, with m * n elements. Either it is float64 like all operands, or all are float32
            or 16-bit in any combination.
        backend: The implementation.
        bias: Shape (n,).
    """
    dtype = left.dtype if backend is Backend.ONEDNN else torch.promote_types(out.dtype, torch.float32)
    (row_count, inner_size), column_count = left.shape, right.shape[1]
    result = out.view(row_count, column_count)
    if right.dtype is not dtype and backend is not Backend.ONEDNN:
        block_width = max(CONVERSION_BLOCK_SIZE // inner_size, 16)
    else:
        block_width = column_count
    left, bias = cast(left, dtype), None if bias is None else cast(bias, dtype)
    if out.dtype is dtype and block_width >= column_count:
        _multiply_same_dtype(left, cast(right, dtype), bias, result, backend)
        return out
    for start in range(0, column_count, block_width):
        columns = slice(start, start + block_width)
        block = right[:, columns].to(dtype)
        product = left.new_empty(row_count, block.shape[1])
        _multiply_same_dtype(left, block, None if bias is None else bias[columns], product, backend)
        result[:, columns] = product
    return out


def _multiply_same_dtype(
    left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor, backend: Backend
) -> None:
    """Write `left @ right + bias` to the matrix `out`. All four have one dtype."""
    if backend is Backend.KERNEL:
        operands = [None if tensor is None else view_as_array(tensor) for tensor in (left, right, bias)]
        # The kernel returns None for a strided bias or a misaligned operand.
        if _kernels.load("dense").multiply(*operands, use_openmp=True, out=view_as_array(out)) is not None:
            return
    if bias is None:
        torch.mm(left, right, out=out)
    else:
        torch.addmm(bias, left, right, out=out)
