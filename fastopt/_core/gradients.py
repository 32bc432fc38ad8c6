"""`RowGrad`, and the validation and conversion of gradients that the engine cannot read in place."""

import numpy as np
from numpy.typing import ArrayLike

from fastopt._core import dtypes
from fastopt._core.dtypes import Array
from fastopt._core.parameters import is_masked
from fastopt._core.tree import MAX_DEPTH
from fastopt._kernels.engine.engine import Factors

type ConvertedGrad = Array | Factors | tuple[Array, Array, bool] | None
"""A gradient that the engine can read. The tuple holds `indices`, `values` and `lazy` of a `RowGrad`."""


class RowGrad:
    """A sparse gradient for some rows of a parameter, such as the looked-up rows of an embedding table.

    Repeated rows are summed. Only the indexed rows and their state change, so the other rows get no weight
    decay or momentum. The cost is proportional to the number of indices.

    Args:
        indices: Integers in `range(len(param))`, in an array of any shape.
        values: The gradient of `param[indices]`, with that shape.
        lazy: If False, the other rows are stepped with a gradient of zero, exactly as in a dense step.

    Examples:
        >>> table = np.zeros((4, 2))
        >>> fastopt.SGD(table, lr=1.0).step(fastopt.RowGrad([3, 0, 3], np.ones((3, 2))))
        >>> table[:, 0]
        array([-1.,  0.,  0., -2.])
    """

    lazy = True  # The default for older pickles, which lack the attribute.

    def __init__(self, indices: ArrayLike, values: ArrayLike, *, lazy: bool = True) -> None:
        self.indices = indices
        self.values = values
        self.lazy = bool(lazy)

    @property
    def _buffer(self) -> ArrayLike:
        """The array that the engine clears for `zero_grad=True`."""
        return self.values

    def __repr__(self) -> str:
        return f"RowGrad({self.indices!r}, {self.values!r}{'' if self.lazy else ', lazy=False'})"


def get_lazy_rows(grad: ConvertedGrad) -> Array | None:
    """Return the row indices of a lazy `RowGrad`, and None for any other gradient."""
    return grad[0] if isinstance(grad, tuple) and grad[2] else None


def convert_dense_grad(grad: object, param: Array, path: str) -> Array:
    """Return a float32 or float64 array with the shape of the parameter's real view."""
    array = to_real_array(grad, f"grads{path}", allow_complex=param.dtype.kind == "c")
    if array.shape != param.shape:
        raise ValueError(f"grads{path} has shape {array.shape}, but params{path} has shape {param.shape}")
    is_readable = array.dtype in (np.float32, np.float64) and param.dtype.kind != "c"
    return array if is_readable else _cast_to_compute_dtype(array, param)


def convert_row_grad(grad: RowGrad, param: Array, path: str) -> tuple[Array, Array]:
    """Return the indices as intp and the values in the compute dtype, both C-contiguous and aligned."""
    if param.ndim == 0:
        raise ValueError(f"grads{path} is a RowGrad, but params{path} is 0-d and has no rows")
    indices = to_real_array(grad.indices, f"grads{path}.indices")
    values = to_real_array(grad.values, f"grads{path}.values", allow_complex=param.dtype.kind == "c")
    if indices.dtype.kind not in "iu" and indices.size:
        raise TypeError(f"grads{path}.indices must be integers, not {indices.dtype}")
    expected = indices.shape + param.shape[1:]
    if values.shape != expected and (values.size or indices.size):
        raise ValueError(f"grads{path}.values has shape {values.shape}, but its indices require {expected}")
    indices, values = indices.astype(np.intp, copy=False), _cast_to_compute_dtype(values, param)
    return _make_contiguous(indices), _make_contiguous(values)


def _make_contiguous(array: Array) -> Array:
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def _cast_to_compute_dtype(array: Array, param: Array) -> Array:
    """Return real numbers in the compute dtype, with a last axis of length 2 if `param` is complex."""
    dtype = param.dtype if param.itemsize > 2 else np.dtype(np.float32)
    if array.dtype == dtype:
        return dtypes.view_as_real(array)
    array = dtypes.decode_array(array) if array.dtype == dtypes.BFLOAT16_BITS else array
    with np.errstate(over="ignore"):  # The step reports the infinity.
        return dtypes.view_as_real(array.astype(dtype, copy=False))


def to_real_array(value: object, name: str, allow_complex: bool = False) -> Array:
    """Return `np.asarray(value)`, or raise a TypeError that mentions `name` if it is not numeric."""
    if is_masked(value):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass its .filled(0)")
    first_item, depth = value, 0
    # NumPy would take exponential time to reject a list that contains itself.
    while isinstance(first_item, list | tuple) and first_item:
        first_item, depth = first_item[0], depth + 1
        if depth > MAX_DEPTH:
            raise TypeError(f"{name} contains itself or is nested more than {MAX_DEPTH} levels deep")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from error
    is_numeric = array.dtype.kind in ("fiuc" if allow_complex else "fiu") or dtypes.is_16_bit(array.dtype)
    if not is_numeric and not np.can_cast(array.dtype, np.float64):
        hint = "; pass its .toarray(), or as a gradient a RowGrad" if hasattr(value, "toarray") else ""
        hint = "; pass its .to_numpy(dtype=float)" if hasattr(value, "to_numpy") else hint
        raise TypeError(
            f"{name} must hold real numbers, but is a {type(value).__name__} of dtype {array.dtype}{hint}"
        )
    return array
