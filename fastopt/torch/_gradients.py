"""Factored weight gradients, and the conversion of any torch gradient to a form that the core accepts."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastopt._core.dtypes import Array
from fastopt._core.gradients import RowGrad
from fastopt._core.products import ProductGrad, compute_squared_norm
from fastopt.torch._lazy import CompactValue, LazyTensor, is_compact, materialize
from fastopt.torch._matmul import matmul, select_backend
from fastopt.torch._tensors import view_as_array

aten = torch.ops.aten
type ArrayPair = tuple[Array, Array]

# Each embedding row that joins a product, as with tied weights, lengthens the inner dimension by one.
# Above this count, materializing the gradient is faster.
MAX_ONE_HOT_ROWS = 128


def are_factors_smaller(row_count: int, shape: torch.Size) -> bool:
    """Return whether two factors with `row_count` rows take less memory than their product of `shape`."""
    return row_count * (shape[0] + shape[1]) < shape[0] * shape[1]


class FactoredGradient(CompactValue):
    """The gradient of an (m, n) matrix as a sum of terms. It owns its arrays and never writes to them.

    The values are float32, or float64 for a float64 parameter.

    Attributes:
        products: Each `(left, right)`, of shapes (k, m) and (k, n), adds `left.T @ right`.
        rows: Each `(indices, values)`, of shapes (k,) and (k, n), adds `values` to the rows at `indices`.
    """

    def __init__(self, shape: torch.Size, products: list[ArrayPair], rows: list[ArrayPair]) -> None:
        self.shape, self.products, self.rows = shape, products, rows

    def materialize(self) -> Tensor:
        if self.products:
            total = self._multiply_factors()
        else:
            total = torch.from_numpy(self.rows[0][1]).new_zeros(self.shape)
        self._add_rows_to(total)
        self.products, self.rows = [], []
        return total

    def to_core_gradient(self) -> ProductGrad | RowGrad:
        """Return the equivalent gradient of the NumPy API, on the same memory."""
        if self.products:
            return ProductGrad(*self._merge_into_product())
        self.rows = [_concatenate_pairs(self.rows)]
        return RowGrad(*self.rows[0], lazy=False)

    def try_dispatch(self, operator: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """Apply the operators of gradient accumulation and of `clip_grad_norm_`."""
        tensor, operand = args[0], args[1] if len(args) > 1 else None
        if operator in (aten.add.Tensor, aten.add_.Tensor) and kwargs.get("alpha", 1) == 1:
            if isinstance(operand, Tensor) and (tensor.shape, tensor.dtype) == (operand.shape, operand.dtype):
                return _try_add(tensor, operand, in_place=operator is aten.add_.Tensor)
            return None
        if _get_factored(tensor) is not self:
            return None
        if operator is aten.linalg_vector_norm.default and args[1:] in ((), (2,)) and not kwargs:
            norm = self._compute_norm()
            return None if norm is None else torch.tensor(norm, dtype=tensor.dtype)
        is_scalar = isinstance(operand, int | float) or (type(operand) is Tensor and not operand.ndim)
        if operator in (aten.mul_.Tensor, aten.div_.Tensor) and is_scalar and not kwargs:
            self._scale_terms(np.multiply if operator is aten.mul_.Tensor else np.divide, float(args[1]))
            return tensor  # type: ignore[no-any-return]
        return None

    def add_to(self, total: Tensor) -> Tensor:
        """Add this gradient to the dense tensor `total` in place, and return it."""
        if self.products:
            total.add_(self._multiply_factors())
        self._add_rows_to(total)
        return total

    def _multiply_factors(self) -> Tensor:
        left, right = map(torch.from_numpy, _concatenate_pairs(self.products))
        product = left.new_empty(self.shape)
        return matmul(left.T, right, product, select_backend(len(left), left.dtype, product))

    def _add_rows_to(self, total: Tensor) -> None:
        for indices, values in self.rows:
            total.index_add_(0, torch.from_numpy(indices), torch.from_numpy(values))

    def _scale_terms(self, ufunc: np.ufunc, scalar: float) -> None:
        if scalar != 1:
            with np.errstate(all="ignore"):
                self.products = [(left, ufunc(right, scalar)) for left, right in self.products]
                self.rows = [(indices, ufunc(values, scalar)) for indices, values in self.rows]

    def _merge_into_product(self) -> ArrayPair:
        """Merge all terms into one product, in which a one-hot factor selects the rows."""
        if self.rows:
            indices, values = self._coalesce_rows()
            one_hot = np.zeros((len(indices), self.shape[0]), values.dtype)
            one_hot[np.arange(len(indices)), indices] = 1
            self.products, self.rows = [*self.products, (one_hot, values)], []
        self.products = [_concatenate_pairs(self.products)]
        return self.products[0]

    def _coalesce_rows(self) -> ArrayPair:
        """Merge the row terms into one with unique indices."""
        indices, values = _concatenate_pairs(self.rows)
        unique_indices, inverse = np.unique(indices, return_inverse=True)
        sums = np.zeros((len(unique_indices), self.shape[1]), values.dtype)
        torch.from_numpy(sums).index_add_(0, torch.from_numpy(inverse), torch.from_numpy(values))
        self.rows = [(unique_indices, sums)]
        return self.rows[0]

    def _compute_norm(self) -> float | None:
        """Return the L2 norm, or None if the dense gradient gives it faster or more accurately."""
        if not self.products:
            return float(torch.from_numpy(self._coalesce_rows()[1]).double().norm())
        squared_norm = compute_squared_norm(*self._merge_into_product(), use_openmp=True)
        return math.sqrt(squared_norm) if squared_norm >= 0 else None


def _concatenate_pairs(pairs: list[ArrayPair]) -> ArrayPair:
    if len(pairs) == 1:
        return pairs[0]
    return np.concatenate([first for first, _ in pairs]), np.concatenate([second for _, second in pairs])


def _get_factored(tensor: Any) -> FactoredGradient | None:
    return tensor.compact if is_compact(tensor) and isinstance(tensor.compact, FactoredGradient) else None


def _is_worth_keeping(shape: torch.Size, products: list[ArrayPair], rows: list[ArrayPair]) -> bool:
    """Return whether a gradient with these terms should stay factored."""
    product_row_count, row_count = (sum(len(first) for first, _ in terms) for terms in (products, rows))
    if not products:
        return row_count < shape[0]
    return row_count <= MAX_ONE_HOT_ROWS and are_factors_smaller(product_row_count + row_count, shape)


def _try_add(tensor: Tensor, addend: Tensor, in_place: bool) -> Tensor | None:
    """Return `tensor + addend` without materializing `addend`, or None if that is not possible."""
    first, second = _get_factored(tensor), _get_factored(addend)
    if second is None:
        return None
    if first is not None:
        products, rows = first.products + second.products, first.rows + second.rows
        if _is_worth_keeping(tensor.shape, products, rows):
            if not in_place:
                return LazyTensor(FactoredGradient(tensor.shape, products, rows), tensor)
            first.products, first.rows = products, rows
            return tensor
        if not in_place:
            return materialize(LazyTensor(FactoredGradient(tensor.shape, products, rows), tensor))
    if first is second or tensor.itemsize == 2:
        return None
    total = materialize(tensor)
    if type(total) is not Tensor or total.layout != torch.strided:
        return None
    return second.add_to(total if in_place else total.clone())


def to_core_gradient(grad: Tensor, accepts_factors: bool, lazy_rows: bool) -> Array | ProductGrad | RowGrad:
    """Convert the local gradient of one parameter for a step of the core.

    Args:
        grad: A dense, sparse or lazy tensor.
        accepts_factors: Whether the result may be a `ProductGrad`.
        lazy_rows: The `lazy` argument of the `RowGrad` for a sparse tensor.
    """
    factored = _get_factored(grad)
    if factored is not None and (accepts_factors or not factored.products):
        return factored.to_core_gradient()
    if grad.is_sparse and grad.sparse_dim() == 1:
        values = view_as_array(grad._values().resolve_conj().resolve_neg())
        return RowGrad(grad._indices()[0].numpy(), values, lazy=lazy_rows)
    return view_as_array(materialize(grad).to_dense().resolve_conj().resolve_neg())
