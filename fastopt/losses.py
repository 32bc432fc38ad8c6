"""Losses that return their value and their gradient from one compiled call.

The gradient is a new array with the shape of the first argument. It is float32 for float32 or float16
input, and otherwise float64. Shapes must match exactly: nothing is broadcast. Results are bit-identical
across thread counts, SIMD levels and memory layouts.

`reduction="mean"` divides the weighted sum by the sum of the weights. A sample of weight 0 is excluded
whatever its values. If all weights are 0, the loss and the gradient are 0.
"""

from typing import TYPE_CHECKING, Literal

from numpy.typing import ArrayLike

from fastopt import _kernels
from fastopt._core import loss_errors
from fastopt._core.dtypes import Array

if TYPE_CHECKING:
    from fastopt._kernels.losses import losses_baseline as _kernel_module
else:
    _kernel_module = _kernels.load("losses")

__all__ = ["binary_cross_entropy", "mean_squared_error", "softmax_cross_entropy"]


def mean_squared_error(
    predictions: ArrayLike,
    targets: ArrayLike,
    sample_weight: ArrayLike | None = None,
    reduction: Literal["mean", "sum"] = "mean",
) -> tuple[float, Array]:
    """Return the mean of `(predictions - targets)²` over all elements, and its gradient.

    Args:
        predictions: An array of any shape.
        targets: Numbers in the same shape.
        sample_weight: Weights of at least 0 over the leading axes: for example one per row or per element.
        reduction: `"mean"` or `"sum"`.

    Raises:
        ValueError: A shape does not match, a target is NaN, or a weight is negative or not finite.

    Examples:
        >>> fastopt.losses.mean_squared_error([1.0, 4.0], [1.0, 2.0])
        (2.0, array([0., 2.]))
    """
    return _kernel_module.mean_squared_error(predictions, targets, sample_weight, reduction, loss_errors)


def softmax_cross_entropy(
    logits: ArrayLike,
    targets: ArrayLike,
    sample_weight: ArrayLike | None = None,
    reduction: Literal["mean", "sum"] = "mean",
) -> tuple[float, Array]:
    """Return the mean of `-Σ targets · log softmax(logits)` over the samples, and its gradient.

    Args:
        logits: Scores with the classes on the last axis. `-inf` masks a class.
        targets: Either labels in the shape `logits.shape[:-1]`, as integer values of any dtype, or
            probabilities (one-hot or soft) in the shape of `logits`.
        sample_weight: Weights of at least 0 in the shape `logits.shape[:-1]`.
        reduction: `"mean"` or `"sum"`.

    Raises:
        ValueError: A shape does not match, a target is out of range, or a weight is negative or not finite.

    Examples:
        >>> loss, grad = fastopt.losses.softmax_cross_entropy([[0.0, 0.0, -np.inf]], [1])
        >>> round(loss, 4), grad
        (0.6931, array([[ 0.5, -0.5,  0. ]]))
    """
    return _kernel_module.softmax_cross_entropy(logits, targets, sample_weight, reduction, loss_errors)


def binary_cross_entropy(
    logits: ArrayLike,
    targets: ArrayLike,
    sample_weight: ArrayLike | None = None,
    reduction: Literal["mean", "sum"] = "mean",
) -> tuple[float, Array]:
    """Return the mean of `-t log σ(x) - (1 - t) log σ(-x)` over all elements, and its gradient.

    Args:
        logits: The scores x, before the sigmoid σ, in an array of any shape.
        targets: The labels or probabilities t, in [0, 1], in the same shape.
        sample_weight: Weights of at least 0 over the leading axes: for example one per row or per element.
        reduction: `"mean"` or `"sum"`.

    Raises:
        ValueError: A shape does not match, a target is out of range, or a weight is negative or not finite.

    Examples:
        >>> fastopt.losses.binary_cross_entropy([1e4, -1e4], [True, True])
        (5000.0, array([ 0. , -0.5]))
    """
    return _kernel_module.binary_cross_entropy(logits, targets, sample_weight, reduction, loss_errors)
