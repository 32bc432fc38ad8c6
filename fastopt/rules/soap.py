"""SOAP, which runs Adam in the eigenbasis of Shampoo's preconditioner."""

from collections.abc import Mapping
from functools import partial
from math import sqrt
from typing import Annotated, Any, Unpack

import numpy as np

from fastopt._core import dtypes, validation
from fastopt._core.dtypes import Array, Shape
from fastopt._core.options import Options, Settings
from fastopt._core.phases import ArrayStep, Pass, Phases
from fastopt._core.rule import Slot
from fastopt._core.validation import Betas, Checked, Flag, LearningRate, NonNegative, Positive
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules._linalg import Matmul, make_matmul, orthonormalize_rows
from fastopt.rules._matrices import (
    OutputAxis,
    allocate_matrix,
    compute_decay_factor,
    get_matrix_shape,
    make_adamw_pass,
    make_gradient_copy_pass,
    uses_adamw,
)
from fastopt.rules._moments import MOMENT_SLOTS, compute_moment_constants, get_adam_min_eps
from fastopt.rules._workspace import allocate_temporary

GRAM_NAMES = ("left_gram", "right_gram")
BASIS_NAMES = ("left_basis", "right_basis")  # The rows of each are the basis vectors.
MAX_GRAD_NORM_SQ = 1e30  # A larger gradient is scaled down, so that the Gram matrices do not overflow.
_ZERO_UPDATE_SCALARS = {
    "step_size": 0.0,
    "momentum": 0.0,
    "grad_weight": 0.0,
    "nesterov_grad_weight": 0.0,
    "nesterov": False,
    "shrink": 1.0,
}

PositiveInteger = Annotated[int, Checked(validation.make_integer_check(1))]


def _get_gram_shape(axis: int, settings: Settings, shape: Shape) -> Shape | None:
    if (
        uses_adamw(settings, shape)
        or (length := get_matrix_shape(settings, shape)[axis]) > settings.max_precond_dim
    ):
        return None
    return length, length


class SOAP(Optimizer):
    """Adam in the eigenbasis of Shampoo's preconditioner, for each matrix. Other arrays use AdamW.

    With `m`, `v`, `c1` and `c2` as in [`Adam`][fastopt.Adam], but of the rotated gradient `Uᵀ g V`:

    ```text
    p = (1 - lr * weight_decay) * (p - lr * sqrt(c2) / c1 * U (m / (sqrt(v) + eps)) Vᵀ)
    L = b * L + (1 - b) * g gᵀ                  R = b * R + (1 - b) * gᵀ g
    every precondition_frequency steps:  U = QR(L U).Q,  V = QR(R V).Q
    ```

    `b` is `shampoo_beta`, by default `betas[1]`. A matrix's first step only sets `U` and `V` to
    the eigenvectors of `L` and `R`. A side longer than `max_precond_dim` is not rotated; each other side of
    length `n` costs `2 * n²` elements of state. `correct_bias=False` sets `c1 = c2 = 1` for the matrices.
    `weight_decay` defaults to 0.01. `adamw`, `adamw_lr_scale` and `output_axis` are as for
    [`Muon`][fastopt.Muon]. Paper: Vyas et al. (2025), *SOAP: improving and stabilizing Shampoo using Adam*.
    """

    _slots = {
        **MOMENT_SLOTS,
        **{
            name: Slot(exact=True, shape=partial(_get_gram_shape, axis), resized="restarts")
            for names in (GRAM_NAMES, BASIS_NAMES)
            for axis, name in enumerate(names)
        },
    }
    _immutable_hyperparameters = ("adamw", "output_axis", "max_precond_dim")
    _option_defaults = {"weight_decay": 0.01, "decoupled_weight_decay": True}
    _compute_constants = staticmethod(compute_moment_constants)
    _get_min_eps = staticmethod(get_adam_min_eps)
    _supports_complex = False
    _supports_row_updates = staticmethod(uses_adamw)

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 3e-3,
        betas: Betas = (0.95, 0.95),
        *,
        shampoo_beta: Annotated[
            float | None, Checked(validation.make_optional_check(validation.check_decay))
        ] = None,
        eps: Positive = 1e-8,
        precondition_frequency: PositiveInteger = 10,
        max_precond_dim: PositiveInteger = 10_000,
        correct_bias: Flag = True,
        output_axis: OutputAxis = 0,
        adamw: Flag = False,
        adamw_lr_scale: NonNegative = 1.0,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(
            params,
            lr=lr,
            betas=betas,
            shampoo_beta=shampoo_beta,
            eps=eps,
            precondition_frequency=precondition_frequency,
            max_precond_dim=max_precond_dim,
            correct_bias=correct_bias,
            output_axis=output_axis,
            adamw=adamw,
            adamw_lr_scale=adamw_lr_scale,
            **options,
        )

    @staticmethod
    def _generate_passes(array: ArrayStep) -> Phases:
        settings, shape = array.settings, array.param.shape
        if uses_adamw(settings, shape):
            return make_adamw_pass(array, settings.betas, settings.eps)
        grad = allocate_matrix(array)
        matmul = make_matmul(grad, array.use_openmp)
        norm_sq, _ = yield make_gradient_copy_pass(grad.reshape(shape))
        bounded_grad = grad if norm_sq < MAX_GRAD_NORM_SQ else grad * sqrt(MAX_GRAD_NORM_SQ / norm_sq)
        grams = _compute_next_grams(array, bounded_grad, matmul)

        step = array.t - 1  # The step that initializes the bases does not count.
        if step == 0:
            bases = {
                basis_name: np.linalg.eigh(grams[gram_name]).eigenvectors.T[::-1]
                for gram_name, basis_name in zip(GRAM_NAMES, BASIS_NAMES, strict=True)
                if gram_name in grams
            }
            return Pass("sgd", _ZERO_UPDATE_SCALARS, writes=grams | bases)

        # The paper refreshes the bases at the end of a step. Only the last pass may write state, so the
        # refresh is done at the start of the next step instead.
        needs_refresh = step > 1 and (step - 1) % settings.precondition_frequency == 0
        refreshed = _refresh_bases(array, matmul) if needs_refresh else {}
        state = {**array.state, **refreshed}
        rotated_grad = _rotate_matrix(grad, state, matmul)
        direction = allocate_temporary(grad.shape, grad.dtype, "F" if rotated_grad.flags.fnc else "C")
        inputs = {"rotated_grad": rotated_grad.reshape(shape)}
        yield Pass("soap_direction", {}, {**refreshed, **inputs, "out": direction.reshape(shape)})
        inputs["direction"] = _rotate_matrix(direction, state, matmul, inverse=True).reshape(shape)

        # Weight decay follows the update in SOAP, but precedes the kernel here, so it must scale the update
        # too.
        step_size = array.lr * compute_decay_factor(settings, array.lr)
        if settings.correct_bias:
            beta1, beta2 = settings.betas
            step_size *= sqrt(1.0 - beta2**step) / (1.0 - beta1**step)
        return Pass("soap", {"step_size": step_size}, inputs, grams | refreshed)


def _compute_next_grams(array: ArrayStep, grad: Array, matmul: Matmul) -> dict[str, Array]:
    """Return the moving averages of `grad @ grad.T` and `grad.T @ grad`, for the sides that are rotated."""
    settings = array.settings
    beta = settings.betas[1] if settings.shampoo_beta is None else settings.shampoo_beta
    return {
        name: matmul(rows, rows.T, symmetric=True, scale=1.0 - beta, addend=array.state[name], keep=beta)
        for name, rows in zip(GRAM_NAMES, (grad, grad.T), strict=True)
        if name in array.state
    }


def _rotate_matrix(matrix: Array, state: Mapping[str, Array], matmul: Matmul, inverse: bool = False) -> Array:
    """Transform `matrix` into the bases in `state`, or back if `inverse`."""
    left, right = map(state.get, BASIS_NAMES)
    if left is not None:
        matrix = matmul(left.T if inverse else left, matrix)
    return matrix if right is None else matmul(matrix, right if inverse else right.T)


def _refresh_bases(array: ArrayStep, matmul: Matmul) -> dict[str, Array]:
    """Return the bases after one power iteration, and both moments in those bases."""
    shape, state = array.param.shape, array.state
    matrix_shape = get_matrix_shape(array.settings, shape)
    dtype = dtypes.get_compute_dtype(array.param.dtype)
    exp_avg, exp_avg_sq = (
        dtypes.decode_slot(state, name).astype(dtype, copy=False).reshape(matrix_shape)
        for name in MOMENT_SLOTS
    )
    bases = {}
    for axis, (gram_name, basis_name) in enumerate(zip(GRAM_NAMES, BASIS_NAMES, strict=True)):
        if gram_name in state:
            iterate = matmul(state[basis_name], state[gram_name])
            eigenvalues = np.einsum("ij,ij->i", state[basis_name], iterate)
            order = np.argsort(-eigenvalues, kind="stable")
            bases[basis_name] = orthonormalize_rows(iterate.take(order, 0), matmul)
            exp_avg_sq = exp_avg_sq.take(order, axis)
    exp_avg = _rotate_matrix(_rotate_matrix(exp_avg, state, matmul, inverse=True), bases, matmul)
    return bases | {"exp_avg": exp_avg.reshape(shape), "exp_avg_sq": exp_avg_sq.reshape(shape)}
