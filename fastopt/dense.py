"""A dense layer's output and input gradient. Its weight gradient is a [`ProductGrad`][fastopt.ProductGrad].

For a small batch, BLAS spends most of its time packing the weights. These functions read them in place, on
fastopt's threads, and use NumPy's BLAS for large batches. Results equal those of `@` up to rounding.
"""

from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import ArrayLike

from fastopt import _kernels
from fastopt._core import dtypes
from fastopt._core.dtypes import Array
from fastopt._core.gradients import to_real_array

if TYPE_CHECKING:
    from fastopt._kernels.dense import dense_baseline as _kernel_module
else:
    _kernel_module = _kernels.load("dense")

__all__ = ["backward", "forward"]


def forward(x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, *, relu: bool = False) -> Array:
    """Return `x @ w + bias`.

    Args:
        x: The layer's input, of shape `(..., n_in)`.
        w: Its weights, of shape `(n_in, n_out)`, in C or Fortran order.
        bias: Of shape `(n_out,)`.
        relu: Replace the negative results by 0, in the same pass.

    Examples:
        >>> fastopt.dense.forward([[1.0, 2.0]], np.eye(2), bias=[-3.0, 1.0], relu=True)
        array([[0., 3.]])
    """
    result = _kernel_module.multiply(x, w, bias, relu, None, False, False)
    if result is None:
        return _convert_and_multiply("x", x, _to_weight_matrix(w), bias, relu, None)
    return result


def backward(delta: ArrayLike, w: ArrayLike, *, relu_output: ArrayLike | None = None) -> Array:
    """Return `delta @ w.T`, the gradient of the layer's input. Call it before the step changes `w`.

    Args:
        delta: The gradient of the layer's output, of shape `(..., n_out)`.
        w: Its weights, of shape `(n_in, n_out)`.
        relu_output: The layer's input, if it is the output of a ReLU. The result is 0 where it is 0.

    Examples:
        >>> fastopt.dense.backward([[1.0, 2.0]], np.eye(2), relu_output=[[0.0, 3.0]])
        array([[0., 2.]])
    """
    transposed = w.T if type(w) is np.ndarray else None
    result = _kernel_module.multiply(delta, transposed, None, False, relu_output, False, False)
    if result is None:
        return _convert_and_multiply("delta", delta, _to_weight_matrix(w).T, None, False, relu_output)
    return result


def _to_float_array(value: ArrayLike, name: str) -> Array:
    array = to_real_array(value, name)
    return dtypes.decode_array(array) if dtypes.is_16_bit(array.dtype) else array


def _to_weight_matrix(w: ArrayLike) -> Array:
    weights = _to_float_array(w, "w")
    if weights.ndim != 2:
        raise ValueError(f"w must be a matrix, but has shape {weights.shape}")
    return weights


def _convert_and_multiply(
    name: str,
    value: ArrayLike,
    weights: Array,
    bias: ArrayLike | None,
    relu: bool,
    relu_output: ArrayLike | None,
) -> Array:
    """Validate and convert the arguments that the kernel rejects: all but 2-D arrays of one float dtype."""
    batch = _to_float_array(value, name)
    if batch.ndim == 0 or batch.shape[-1] != len(weights):
        raise ValueError(f"{name} has shape {batch.shape}, but w requires a last axis of {len(weights)}")
    shape, batch_size = (*batch.shape[:-1], weights.shape[1]), int(np.prod(batch.shape[:-1]))
    bias = _to_optional_array(bias, "bias", shape[-1:])
    relu_output = _to_optional_array(relu_output, "relu_output", shape)
    dtype = (
        np.float32
        if np.result_type(batch, weights, np.float32, *([] if bias is None else [bias])) == np.float32
        else np.float64
    )
    batch = np.require(batch.reshape(batch_size, len(weights)), dtype, ["A", "E"])
    weights = np.require(weights, dtype, ["A", "E"])
    bias = None if bias is None else np.require(bias, dtype, ["A", "C", "E"])
    if relu_output is not None:  # Compare first, since a cast could round a small value to 0.
        relu_output = np.ascontiguousarray(relu_output != 0, dtype).reshape(batch_size, shape[-1])
    result = _kernel_module.multiply(batch, weights, bias, relu, relu_output, False, False)
    return cast(Array, result).reshape(shape)


def _to_optional_array(value: ArrayLike | None, name: str, shape: tuple[int, ...]) -> Array | None:
    array = None if value is None else _to_float_array(value, name)
    if array is not None and array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but must have shape {shape}")
    return array
