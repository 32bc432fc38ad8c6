"""Muon, which orthogonalizes the momentum by Newton-Schulz iteration."""

from collections.abc import Sequence
from functools import partial
from math import sqrt
from typing import Annotated, Any, Literal, Unpack

from fastopt._core import validation
from fastopt._core.dtypes import Array
from fastopt._core.options import Options, Settings
from fastopt._core.phases import ArrayStep, Pass, Phases
from fastopt._core.rule import Slot
from fastopt._core.validation import Betas, Checked, Decay, Flag, LearningRate, NonNegative, Positive
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules._linalg import Matmul, make_matmul
from fastopt.rules._matrices import OutputAxis, allocate_matrix, make_adamw_pass, uses_adamw
from fastopt.rules._moments import compute_min_eps

# A Gram matrix cannot resolve singular values below the square root of machine epsilon. Consecutive
# iterations on one Gram matrix may amplify those by at most this factor.
MAX_AMPLIFICATION = 500


def _check_coefficients(name: str, value: Any) -> tuple[float, ...]:
    if not (isinstance(value, Sequence) or hasattr(value, "__array__")) or len(value) != 3:
        raise TypeError(f"{name} must be three numbers, not {value!r}")
    return tuple(validation.check_finite(f"{name}[{index}]", item) for index, item in enumerate(value))


Coefficients = Annotated[tuple[float, float, float], Checked(_check_coefficients)]
LrAdjustment = Annotated[
    Literal["original", "match_rms_adamw", "spectral_unclamped"] | None,
    Checked(validation.make_choice_check(None, "original", "match_rms_adamw", "spectral_unclamped")),
]
_ADAMW_SLOT = Slot(shape=lambda settings, shape: shape if uses_adamw(settings, shape) else None)


class Muon(Optimizer):
    """Orthogonalizes the momentum of each matrix, and applies AdamW to all other arrays.

    ```text
    m = momentum * m + (1 - momentum) * g
    X = momentum * m + (1 - momentum) * g       (without nesterov: X = m)
    X /= max(|X|, eps)
    ns_steps times:  X = (a + b * X Xᵀ + c * (X Xᵀ)²) X
    p = (1 - lr * weight_decay) * p - lr * k * X
    ```

    `k` depends on `adjust_lr_fn`. It is `sqrt(max(1, outputs / inputs))` by default, `sqrt(outputs / inputs)`
    for `"spectral_unclamped"`, and `0.2 * sqrt(max(outputs, inputs))` for `"match_rms_adamw"`, which lets you
    reuse AdamW's learning rate. This is torch's form, computed in the parameter's precision, whereas torch
    iterates in bfloat16. `weight_decay` defaults to 0.1.

    Pass the whole model. An array with fewer than two axes, or in a group with `adamw=True`, is updated by
    [`AdamW`][fastopt.AdamW] at `lr * adamw_lr_scale`, which suits embeddings and the output layer. Any other
    array is flattened to a matrix along all axes but `output_axis`, which is 0 in torch, and -1 for `x @ w`,
    JAX and Keras. Source: Jordan et al. (2024), *Muon: an optimizer for hidden layers in neural networks*.

    Examples:
        >>> hidden, bias, table = np.zeros((8, 8)), np.zeros(8), np.zeros((100, 8))
        >>> opt = fastopt.Muon([hidden, bias, fastopt.Group(table, adamw=True)], lr=0.02)
        >>> opt.step([np.eye(8), np.ones(8), fastopt.RowGrad([3], np.ones((1, 8)))])
    """

    _slots = {
        "momentum_buffer": Slot(shape=lambda settings, shape: None if uses_adamw(settings, shape) else shape),
        "exp_avg": _ADAMW_SLOT,
        "exp_avg_sq": _ADAMW_SLOT,
    }
    _immutable_hyperparameters = ("adamw", "output_axis")
    _option_defaults = {"weight_decay": 0.1, "decoupled_weight_decay": True}
    _supports_complex = False
    _supports_row_updates = staticmethod(uses_adamw)

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 1e-3,
        *,
        momentum: Decay = 0.95,
        nesterov: Flag = True,
        ns_coefficients: Coefficients = (3.4445, -4.775, 2.0315),
        eps: Positive = 1e-7,
        ns_steps: Annotated[int, Checked(validation.make_integer_check(0, 99))] = 5,
        adjust_lr_fn: LrAdjustment = None,
        output_axis: OutputAxis = 0,
        adamw: Flag = False,
        adamw_lr_scale: NonNegative = 1.0,
        adamw_betas: Betas = (0.9, 0.999),
        adamw_eps: Positive = 1e-8,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(
            params,
            lr=lr,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            output_axis=output_axis,
            adamw=adamw,
            adamw_lr_scale=adamw_lr_scale,
            adamw_betas=adamw_betas,
            adamw_eps=adamw_eps,
            **options,
        )

    @staticmethod
    def _resolve_settings(settings: Settings) -> None:
        if settings.adamw_eps < (min_eps := compute_min_eps(2.0**-126, 1.0 - settings.adamw_betas[1])):
            raise ValueError(
                f"adamw_eps={settings.adamw_eps} counts as 0 in float32; use at least {min_eps * 1.06:.1e}"
            )

    @staticmethod
    def _get_min_eps(settings: Settings, tiny: float) -> float:
        return compute_min_eps(tiny, 2.0**-24)  # eps must dominate the norm of 2**24 underflowing squares.

    @staticmethod
    def _generate_passes(array: ArrayStep) -> Phases:
        settings, shape = array.settings, array.param.shape
        if uses_adamw(settings, shape):
            return make_adamw_pass(array, settings.adamw_betas, settings.adamw_eps)
        # The buffer is updated only by the last pass, so this expands the new buffer in terms of the old one.
        momentum_weight = settings.momentum**2 if settings.nesterov else settings.momentum
        blend_scalars = {"grad_weight": 1.0 - momentum_weight, "momentum_weight": momentum_weight}
        matrix = allocate_matrix(array)
        norm_sq, _ = yield Pass("blend", blend_scalars, {"out": matrix.reshape(shape)})
        matrix *= 1.0 / max(sqrt(norm_sq), settings.eps)

        matmul = make_matmul(matrix, array.use_openmp)
        if matrix.flags.fnc:
            matrix = _orthogonalize_matrix(matrix.T, settings, matmul).T
        else:
            matrix = _orthogonalize_matrix(matrix, settings, matmul)
        output_count, input_count = matrix.shape[::-1] if settings.output_axis else matrix.shape
        step_size = array.lr * _compute_lr_adjustment(settings.adjust_lr_fn, output_count, input_count)
        scalars = {"step_size": step_size, "one_minus_momentum": 1.0 - settings.momentum}
        return Pass("muon", scalars, {"direction": matrix.reshape(shape)})


def _compute_lr_adjustment(adjust_lr_fn: str | None, output_count: int, input_count: int) -> float:
    match adjust_lr_fn:
        case "match_rms_adamw":
            return 0.2 * sqrt(max(output_count, input_count))
        case "spectral_unclamped":
            return sqrt(output_count / input_count)
        case _:
            return sqrt(max(1, output_count / input_count))


def _orthogonalize_matrix(matrix: Array, settings: Settings, matmul: Matmul) -> Array:
    """Apply `ns_steps` Newton-Schulz iterations to a C-contiguous matrix.

    Each iteration multiplies it by a polynomial of its smaller Gram matrix. If the matrix is far from square,
    it is cheaper to iterate on the Gram matrix alone and to apply the product of several polynomials at once.
    """
    a, b, c = settings.ns_coefficients
    symmetric_matmul = partial(matmul, symmetric=True)
    is_tall = len(matrix) > matrix.shape[1]
    is_nearly_square = max(matrix.shape) < 1.25 * min(matrix.shape)
    remaining_steps = settings.ns_steps
    while remaining_steps:
        gram = symmetric_matmul(matrix.T, matrix) if is_tall else symmetric_matmul(matrix, matrix.T)
        transform, amplification = None, 1.0
        while True:
            polynomial = symmetric_matmul(gram, gram, scale=c, addend=gram, keep=b, diagonal=a)
            transform = polynomial if transform is None else symmetric_matmul(polynomial, transform)
            remaining_steps -= 1
            amplification *= abs(a)
            if not remaining_steps or is_nearly_square or amplification * abs(a) > MAX_AMPLIFICATION:
                break
            gram = symmetric_matmul(polynomial, symmetric_matmul(gram, polynomial))
        matrix = matmul(matrix, transform) if is_tall else matmul(transform, matrix)
    return matrix
