"""`ProductGrad`: a layer's weight gradient, given as its two factors."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastopt import _kernels
from fastopt._core import dtypes
from fastopt._core.dtypes import Array
from fastopt._core.gradients import convert_dense_grad, to_real_array
from fastopt._kernels.engine.engine import Factors

MIN_MATERIALIZED_SIZE = 2**14  # Elements. Smaller factors of a sum are not worth a matmul of their own.
MIN_TERM_SIZE = 64  # Elements. A smaller term is charged this much for its Python objects.

_sum = sum  # Stored pickles of sums refer to this name.

type Term = tuple[Any, Any]
"""The factors `(x, delta)` of one product."""


class ProductGrad(Factors):
    """The gradient `x.T @ delta` of the weights in `x @ w`, which a step computes without storing it.

    Leading axes are batch axes. The factors are read when the step runs, and are never written. `.T` is the
    transposed gradient, for weights of shape `(n_out, n_in)`, and `np.asarray` materializes the product.

    Add products to accumulate micro-batches or the time steps of a recurrent layer. A sum, including
    `0 + product`, behaves like a dense accumulator: it copies the factors, so their buffers can be reused; it
    is materialized once they outgrow the dense gradient; and `zero_grad=True` clears it.

    Args:
        x: The layer's input, of shape `(..., n_in)`.
        delta: The gradient of its output, of shape `(..., n_out)`.

    Examples:
        >>> w = np.zeros((2, 3))
        >>> x, delta = np.array([[1.0, 2.0]]), np.ones((1, 3))
        >>> fastopt.SGD(w, lr=1.0).step(fastopt.ProductGrad(x, delta))
        >>> w[:, 0]
        array([-1., -2.])
    """

    __slots__ = ()

    @property
    def terms(self) -> list[Term]:
        """Pairs `(x, delta)` whose products add up to the gradient."""
        return [(self.x, self.delta)]

    @property
    def T(self) -> ProductGrad:
        """The transposed gradient."""
        return ProductGrad(self.delta, self.x)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, ProductGrad):
            return ProductSum(_add_sums(self._get_sum(copy=True), other._get_sum(copy=True)))
        if type(other) is int and other == 0:
            return ProductSum(_add_sums(self._get_sum(copy=True), _Sum(())))
        return np.asarray(self) + other

    __radd__ = __add__

    def __iadd__(self, other: Any) -> Any:
        # A single product may be stepped again with refilled factors, so `zero_grad` has only flagged it.
        return other + 0 if self.is_cleared else self + other

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        gradient = _materialize_sum(self._get_sum(copy=False))
        return gradient if dtype is None else gradient.astype(dtype, copy=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProductGrad, (self.x, self.delta)

    def __repr__(self) -> str:
        return " + ".join(f"ProductGrad({x!r}, {delta!r})" for x, delta in self.terms)

    def _get_sum(self, copy: bool) -> _Sum:
        """Return the current value. With `copy`, it shares no memory with the user's arrays."""
        if not copy:
            return _Sum(((self.x, self.delta),))
        x, delta = _read_factor(self.x, "ProductGrad.x"), _read_factor(self.delta, "ProductGrad.delta")
        return _Sum(((x.copy(), delta.copy()),), max(x.size + delta.size, MIN_TERM_SIZE))


class _Sum(NamedTuple):
    """The value `dense + sum(x.T @ delta for x, delta in terms)`.

    Its arrays are never modified, so sums can share them. The first term always exists and gives the shape,
    even if its batch is empty.
    """

    terms: tuple[Term, ...]
    factor_size: int = 0
    dense: Array | None = None

    def transpose(self) -> _Sum:
        terms = tuple((delta, x) for x, delta in self.terms)
        return _Sum(terms, self.factor_size, None if self.dense is None else self.dense.T)

    def replace_with_dense(self, dense: Array | None) -> _Sum:
        """Return a sum of the same shape that equals `dense`, or zero."""
        x, delta = self.terms[0]
        delta_shape = (0,) if delta.ndim < x.ndim else (0, *delta.shape[-1:])
        return _Sum(((np.empty((0, *x.shape[-1:]), x.dtype), np.empty(delta_shape, delta.dtype)),), 0, dense)


class ProductSum(ProductGrad):
    """A sum of products. Its `.T` is a view: adding to one or clearing one changes both."""

    __slots__ = ("_base", "_value")

    def __init__(self, value: _Sum, base: ProductSum | None = None) -> None:
        """`base` makes this the transposed view of that sum, and `value` is then unused."""
        super().__init__(None, None)
        self._value, self._base = value, base

    @property
    def terms(self) -> list[Term]:
        terms, _, dense = self._get_sum(copy=False)
        if dense is None:
            return list(terms)
        if dense.ndim == 1:
            return [*terms, (dense[None], np.ones(1, dense.dtype))]
        identity = np.eye(min(dense.shape), dtype=dense.dtype)
        return [*terms, (identity, dense) if len(dense) == len(identity) else (dense.T, identity)]

    @property
    def T(self) -> ProductGrad:
        return self._base or ProductSum(_Sum(()), base=self)

    def __iadd__(self, other: Any) -> Self | Any:
        total = self + other
        if not isinstance(total, ProductSum):
            return total
        self._set_sum(total._value)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        terms, _, dense = self._get_sum(copy=False)
        return restore_product_sum, (terms, dense)

    def _get_sum(self, copy: bool) -> _Sum:
        return self._value if self._base is None else self._base._value.transpose()

    def _set_sum(self, value: _Sum) -> None:
        if self._base is None:
            self._value = value
        else:
            self._base._value = value.transpose()

    def _clear(self) -> None:
        """The engine calls this for `zero_grad=True`."""
        self._set_sum(self._get_sum(copy=False).replace_with_dense(None))


def restore_product_sum(terms: tuple[Term, ...], dense: Array | None) -> ProductSum:
    """Stored pickles refer to this function."""
    return ProductSum(_Sum(terms, sum(max(x.size + delta.size, MIN_TERM_SIZE) for x, delta in terms), dense))


def _add_sums(first: _Sum, second: _Sum) -> _Sum:
    """Return the sum, materialized if its factors have more elements than the dense gradient."""
    dense = second.dense if first.dense is None else first.dense
    total = _Sum(first.terms + second.terms, first.factor_size + second.factor_size, dense)
    x, delta = total.terms[0]
    dense_size = math.prod(x.shape[-1:]) * (1 if delta.ndim < x.ndim else math.prod(delta.shape[-1:]))
    has_two_dense_parts = first.dense is not None and second.dense is not None
    if not has_two_dense_parts and total.factor_size <= max(dense_size, MIN_MATERIALIZED_SIZE):
        return total
    dense = _materialize_sum(total)
    with np.errstate(all="ignore"):  # The step reports non-finite values.
        return total.replace_with_dense(dense + second.dense if has_two_dense_parts else dense)


def _materialize_sum(value: _Sum, name: str = "the gradient") -> Array:
    """Return a new array with the value, in float32 or the wider dtype of the factors."""
    x, delta, shape = _stack_terms(value.terms, name)
    dtype = np.result_type(x, delta, np.float32)
    product = materialize_product(x.astype(dtype, copy=False), delta.astype(dtype, copy=False)).reshape(shape)
    with np.errstate(all="ignore"):  # The step reports non-finite values.
        return product if value.dense is None else product + value.dense


def _stack_terms(terms: tuple[Term, ...], name: str) -> tuple[Array, Array, tuple[int, ...]]:
    """Return `x` of shape (batch, n_in), `delta` of shape (batch, n_out), and the gradient's shape.

    The gradient of a vector has a `delta` without the last axis, which is returned with `n_out` = 1.
    """
    xs: list[Array] = []
    deltas: list[Array] = []
    shapes: list[tuple[int, ...]] = []
    for term in terms:
        x, delta = _read_factor(term[0], f"{name}.x"), _read_factor(term[1], f"{name}.delta")
        description = f"{name} has x of shape {x.shape} and delta of shape {delta.shape}"
        batch_shape, output_shape = x.shape[:-1], delta.shape[x.ndim - 1 :]
        if x.ndim == 0 or len(output_shape) > 1 or delta.shape[: x.ndim - 1] != batch_shape:
            raise ValueError(f"{description}, which must agree in all but their last axes")
        shapes.append((x.shape[-1], *output_shape))
        if shapes[-1] != shapes[0]:
            raise ValueError(f"{description}, unlike the first product of its sum")
        xs.append(x.reshape(math.prod(batch_shape), x.shape[-1]))
        deltas.append(delta.reshape(math.prod(batch_shape), math.prod(output_shape)))
    if len(xs) == 1:
        return xs[0], deltas[0], shapes[0]
    return np.concatenate(xs), np.concatenate(deltas), shapes[0]


def _read_factor(value: ArrayLike, name: str) -> Array:
    array = to_real_array(value, name, allow_complex=True)
    return dtypes.decode_array(array) if dtypes.is_16_bit(array.dtype) else array


def convert_product_grad(grad: ProductGrad, param: Array, path: str) -> Factors | Array:
    """Return 2-d factors in the compute dtype for a real matrix, and otherwise the dense gradient."""
    value = grad._get_sum(copy=False)
    if value.dense is not None:
        return convert_dense_grad(_materialize_sum(value, f"grads{path}"), param, path)
    x, delta, shape = _stack_terms(value.terms, f"grads{path}")
    if shape != param.shape:
        raise ValueError(f"grads{path} has shape {shape}, but params{path} has shape {param.shape}")
    if "c" not in (x.dtype.kind, delta.dtype.kind, param.dtype.kind):
        dtype = dtypes.get_compute_dtype(param.dtype)
        with np.errstate(over="ignore"):  # The step reports the infinity.
            x, delta = np.require(x, dtype, ["A", "E"]), np.require(delta, dtype, ["A", "E"])
        if param.ndim == 2:
            return Factors(x, delta)
    return convert_dense_grad(materialize_product(x, delta).reshape(shape), param, path)


def materialize_product(x: Array, delta: Array, use_openmp: bool = False) -> Array:
    """Return `x.T @ delta` for 2-d factors, if possible without waking the threads of BLAS."""
    kernels = _kernels.load("dense")
    product: Array | None = None
    if not kernels.should_use_blas(*x.shape, delta.shape[1]):
        product = kernels.multiply(x.T, delta, use_openmp=use_openmp)
    if product is None:
        with np.errstate(all="ignore"):
            product = x.T @ delta
    return product


def compute_squared_norm(x: Array, delta: Array, use_openmp: bool) -> float:
    """Return the squared Frobenius norm of `x.T @ delta` as `sum((x @ x.T) * (delta @ delta.T))`.

    Return -1 where that is slower than the product itself, or inaccurate.
    """
    batch_size, input_count, output_count = len(x), x.shape[1], delta.shape[1]
    if 2 * batch_size * (input_count + output_count) + 2**18 // batch_size > input_count * output_count:
        return -1.0
    multiply = _kernels.load("dense").multiply
    x_gram = multiply(x, x.T, use_openmp=use_openmp)
    delta_gram = multiply(delta, delta.T, use_openmp=use_openmp)
    # Within these limits, squares flushed to zero do not matter and no gradient element can overflow.
    if not max(x_gram.trace(), 0) < 1e16 or not max(delta_gram.trace(), 0) < 1e16:
        return -1.0
    products = x_gram.astype(np.float64) * delta_gram
    total = float(products.sum())
    # The rounding error is proportional to the trace, so a sum that has cancelled has too few digits.
    return total if max(products.trace() / 8, 1e-12) < total < 1e20 else -1.0
