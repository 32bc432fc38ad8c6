"""Linear layers on fastopt's choice of matmul, with factored weight gradients for small batches."""

import math
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from fastopt import _kernels
from fastopt._core.dtypes import Array
from fastopt.torch._fusion.eligibility import (
    can_run_kernel_backward,
    can_use_lazy_gradients,
    find_fallback_reason,
    get_autocast_dtype,
    is_dispatch_mode_active,
)
from fastopt.torch._fusion.modules import FusedModule, LayerState
from fastopt.torch._gradients import FactoredGradient, are_factors_smaller
from fastopt.torch._lazy import CompactValue, LazyTensor, is_compact, materialize
from fastopt.torch._matmul import NATIVE_DTYPES, Backend, cast, is_blas_slow, matmul, select_backend
from fastopt.torch._tensors import view_as_array

FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
# A call is fused if it reaches one of these sizes. Below them, Python's overhead exceeds the gain.
MIN_WEIGHT_COUNT = 2**19
MIN_MULTIPLY_COUNT = 2**27
MIN_SLOW_BLAS_MULTIPLY_COUNT = 2**22  # This applies where `is_blas_slow`.
MIN_EMULATED_MULTIPLY_COUNT = 2**16  # This applies to 16-bit dtypes that torch has to emulate.
# The update multiplies factors with fastopt's kernel. Above this row count another backend is faster.
MAX_FACTORED_ROWS = {Backend.KERNEL: math.inf, Backend.BLAS: 64, Backend.ONEDNN: 64}
MAX_NONZERO_FRACTION = 0.9  # Skipping fewer zero rows does not repay the copies.


def copy_as_factor(tensor: Tensor) -> Array:
    """Return a contiguous float32 or float64 copy, since the user may refill `tensor` before the step."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format).numpy()


class _DeferredCast(CompactValue):
    """Stands for autocast's 16-bit copy of a weight matrix, where the kernel reads the original instead."""

    def __init__(self, source: Tensor) -> None:
        self.source, self.version = source, source._version

    def materialize(self) -> Tensor:
        if self.source._version != self.version:
            raise RuntimeError(
                f"a weight of shape {tuple(self.source.shape)} that is needed for gradient computation has "
                "been modified by an inplace operation; call backward() before optimizer.step()"
            )
        return self.source


class _LinearCall(NamedTuple):
    """The arguments of `_LinearFunction` that autograd does not track."""

    matrix: (
        Tensor  # This is the detached weight as shape (in_features, out_features), cast if oneDNN needs it.
    )
    is_transposed: bool  # The weight has shape (out_features, in_features).
    is_addmm: bool  # torch would call `addmm` and not `mm`.
    output_shape: tuple[int, ...]
    backend: Backend


class _LinearFunction(torch.autograd.Function):
    """The autograd node of `rows @ call.matrix + bias`. The caller fills the uninitialized output.

    Non-reentrant checkpointing relies on two things that this has in common with torch's `addmm` and `mm`.
    It saves the same tensors in the same order, so a recomputation may take torch's path instead. It saves
    them before the multiplication, so a recomputation that ends with this layer stops without multiplying.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, call: _LinearCall) -> Tensor:
        matrix, (needs_rows_grad, needs_weight_grad, *_) = call.matrix, ctx.needs_input_grad
        if needs_rows_grad and matrix.dtype is not rows.dtype:
            matrix = LazyTensor(_DeferredCast(matrix), matrix, rows.dtype)
        saved = (rows if needs_weight_grad else None, matrix if needs_rows_grad else None)
        ctx.save_for_backward(*(saved if call.is_addmm else reversed(saved)))
        ctx.weight, ctx.backend = weight, call.backend
        ctx.is_transposed, ctx.is_addmm = call.is_transposed, call.is_addmm
        return rows.new_empty(call.output_shape)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, matrix = ctx.saved_tensors if ctx.is_addmm else reversed(ctx.saved_tensors)
        if matrix is not None:
            matrix = matrix.compact.materialize() if is_compact(matrix) else materialize(matrix)
        weight, is_transposed = ctx.weight, ctx.is_transposed
        output_grad = materialize(output_grad).reshape(-1, output_grad.shape[-1])
        rows_grad = weight_grad = None
        if can_run_kernel_backward(output_grad):
            rows_grad, weight_grad = _compute_gradients(
                output_grad, rows, matrix, weight, is_transposed, ctx.backend, may_factor=True
            )
        else:
            if matrix is not None:
                if torch.is_grad_enabled():  # The saved matrix is not part of the graph.
                    matrix = weight.T if is_transposed else weight
                rows_grad = output_grad @ matrix.T.to(output_grad.dtype)
            if rows is not None:
                weight_grad = output_grad.T @ rows if is_transposed else rows.T @ output_grad
        bias_grad = output_grad.sum(0) if ctx.needs_input_grad[2] else None
        return rows_grad, weight_grad, bias_grad, None


def _compute_gradients(
    output_grad: Tensor,
    rows: Tensor | None,
    matrix: Tensor | None,
    weight: Tensor,
    is_transposed: bool,
    backend: Backend,
    may_factor: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of the input rows and of the weight.

    Args:
        output_grad: Shape (m, n).
        rows: The input, of shape (m, k), or None to omit the weight's gradient.
        matrix: The weight as shape (k, n), or None to omit the input's gradient.
        weight: Gives its gradient's shape and dtype.
        is_transposed: Whether `weight` has shape (n, k).
        backend: The implementation of matmul.
        may_factor: Whether the weight's gradient may be a lazy tensor.
    """
    # Padding, ignored labels and pooling of one position all give rows of zeros, which need no arithmetic.
    output_grad, row_count = output_grad.contiguous(), len(output_grad)
    indices = torch.from_numpy(_kernels.load("layers").find_nonzero_rows(view_as_array(output_grad)))
    if skips_rows := 0 < len(indices) <= MAX_NONZERO_FRACTION * row_count:
        output_grad = output_grad.index_select(0, indices)
        rows = None if rows is None else rows.index_select(0, indices)
    rows_grad = None
    if matrix is not None:
        rows_grad = matmul(
            output_grad, matrix.T, output_grad.new_empty(len(output_grad), len(matrix)), backend
        )
        if skips_rows:
            rows_grad = rows_grad.new_zeros(row_count, len(matrix)).index_copy_(0, indices, rows_grad)
    if rows is None:
        return rows_grad, None
    left, right = (output_grad, rows) if is_transposed else (rows, output_grad)
    if may_factor and _should_factor(len(rows), weight.shape, backend):
        factors = copy_as_factor(left), copy_as_factor(right)
        return rows_grad, LazyTensor(FactoredGradient(weight.shape, [factors], []), weight)
    return rows_grad, matmul(left.T, right, weight.new_empty(weight.shape), backend)


def _should_factor(row_count: int, shape: torch.Size, backend: Backend) -> bool:
    return (
        row_count <= MAX_FACTORED_ROWS[backend]
        and are_factors_smaller(row_count, shape)
        and can_use_lazy_gradients()
    )


# torch.compile cannot trace a lazy tensor or a kernel call, so it gets these operators with dense gradients.
@torch.library.custom_op("fastopt::linear", mutates_args=(), device_types="cpu")
def _linear_op(rows: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
    matrix = weight.T if is_transposed else weight
    backend = select_backend(len(rows), rows.dtype, weight)
    return matmul(rows, matrix, rows.new_empty(len(rows), matrix.shape[1]), backend, bias)


@_linear_op.register_fake
def _create_fake_output(rows: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[0 if is_transposed else 1])


@torch.library.custom_op("fastopt::linear_backward", mutates_args=(), device_types="cpu")
def _linear_backward_op(
    output_grad: Tensor, rows: Tensor | None, weight: Tensor, is_transposed: bool, needs_rows_grad: bool
) -> list[Tensor]:
    matrix = (weight.T if is_transposed else weight) if needs_rows_grad else None
    backend = select_backend(len(output_grad), output_grad.dtype, weight)
    grads = _compute_gradients(output_grad, rows, matrix, weight, is_transposed, backend, may_factor=False)
    return [grad for grad in grads if grad is not None]


@_linear_backward_op.register_fake
def _create_fake_grads(
    output_grad: Tensor, rows: Tensor | None, weight: Tensor, is_transposed: bool, needs_rows_grad: bool
) -> list[Tensor]:
    rows_shape = output_grad.shape[0], weight.shape[1 if is_transposed else 0]
    grads = [output_grad.new_empty(rows_shape)] if needs_rows_grad else []
    return grads if rows is None else [*grads, weight.new_empty(weight.shape)]


def _save_op_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weight, _, ctx.is_transposed = inputs
    ctx.save_for_backward(rows if weight.requires_grad else None, weight)


def _run_op_backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
    (rows, weight), needs_grad = ctx.saved_tensors, ctx.needs_input_grad
    grads = _linear_backward_op(output_grad, rows, weight, ctx.is_transposed, needs_grad[0])
    bias_grad = output_grad.sum(0) if len(needs_grad) > 2 and needs_grad[2] else None
    return grads[0] if needs_grad[0] else None, None if rows is None else grads[-1], bias_grad, None


_linear_op.register_autograd(_run_op_backward, setup_context=_save_op_inputs)


def is_large_enough(x: Tensor, weight: Tensor, output_size: int) -> bool:
    """Return whether fusing a linear layer gains more than its overhead in Python."""
    multiply_count = x.numel() * output_size
    if multiply_count >= MIN_MULTIPLY_COUNT or weight.numel() >= MIN_WEIGHT_COUNT:
        return multiply_count > 0
    if multiply_count < MIN_EMULATED_MULTIPLY_COUNT:
        return False
    dtype = get_autocast_dtype(x)
    if dtype.itemsize == 2:
        return dtype not in NATIVE_DTYPES
    return multiply_count >= MIN_SLOW_BLAS_MULTIPLY_COUNT and is_blas_slow(min(weight.shape))


def _find_linear_fallback_reason(
    x: Tensor, weight: Tensor, bias: Tensor | None, input_axis: int
) -> str | None:
    """Return why torch should compute the layer, or None. torch also reports any invalid operands."""
    if type(weight) is not nn.Parameter or weight.ndim != 2:
        return "the weight is not a plain parameter"
    output_size = weight.shape[1 - input_axis]
    if not is_large_enough(x, weight, output_size):
        return "the layer and the batch are too small to gain"
    if reason := find_fallback_reason(x, weight, bias):
        return reason
    if not torch.compiler.is_compiling() and is_dispatch_mode_active():
        return "a TorchDispatchMode is active"
    dtype, input_size = get_autocast_dtype(x), weight.shape[input_axis]
    if dtype not in FLOAT_DTYPES or get_autocast_dtype(weight) is not dtype or x.shape[-1:] != (input_size,):
        return "the input's dtype or shape is not supported"
    if bias is not None and (get_autocast_dtype(bias) is not dtype or bias.shape != (output_size,)):
        return "the bias's dtype or shape is not supported"
    if x.ndim > 2 and not (x.is_contiguous() or weight.requires_grad):
        return "the weight is frozen and the input is not contiguous"  # torch may save other tensors here.
    return None


def try_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: LayerState, is_transposed: bool = True
) -> Tensor | str:
    """Return `F.linear(x, weight, bias)` and record the path in `state`, or return why torch should run.

    With `is_transposed=False`, `weight` has shape (in_features, out_features).
    """
    input_axis = int(is_transposed)
    if reason := _find_linear_fallback_reason(x, weight, bias, input_axis):
        return reason
    x = cast(x, get_autocast_dtype(x))
    rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    output_shape = (*x.shape[:-1], weight.shape[1 - input_axis])
    if torch.compiler.is_compiling():
        state.record_path("fastopt::linear")
        return _linear_op(rows, weight, bias, is_transposed).view(output_shape)  # type: ignore[no-any-return]
    row_count = rows.shape[0]
    backend = select_backend(row_count, rows.dtype, weight)
    matrix = weight.detach().T if is_transposed else weight.detach()
    if backend is Backend.ONEDNN:
        matrix = matrix.to(rows.dtype)
    if not torch.is_grad_enabled():
        state.record_path(backend.value)
        return matmul(rows, matrix, rows.new_empty(output_shape), backend, bias)

    if not weight.requires_grad:
        state.record_path(f"{backend}, frozen weight")
    else:
        is_factored = _should_factor(row_count, weight.shape, backend)
        state.record_path(f"{backend}, {'factored' if is_factored else 'dense'} gradient")
    # Conv1D always calls `addmm`. `F.linear` does so if it can flatten the input without a copy.
    is_addmm = bias is not None and (
        x.ndim == 2 or not is_transposed or (x.is_contiguous() and bias.is_contiguous())
    )
    call = _LinearCall(matrix, is_transposed, is_addmm, output_shape, backend)
    output: Tensor = _LinearFunction.apply(rows, weight, bias, call)
    matmul(rows.detach(), matrix, output.data, backend, None if bias is None else bias.detach())
    return output


class FusedLinear(FusedModule):
    """The mixin for `nn.Linear`."""

    weight: Tensor
    bias: Tensor | None
    _is_transposed: ClassVar[bool] = True

    def _try_forward(self, x: Tensor) -> Tensor | str:
        return try_linear(x, self.weight, self.bias, self._fusion_state, self._is_transposed)


class FusedConv1D(FusedLinear):
    """The mixin for `Conv1D` of transformers, whose weight has shape (in_features, out_features)."""

    _is_transposed = False
