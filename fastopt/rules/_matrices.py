"""Helpers of the rules that work on whole matrices: reshaping, gradient copies and the AdamW fallback."""

from math import prod, sqrt
from typing import Annotated

from fastopt._core import dtypes, validation
from fastopt._core.dtypes import Array, Shape
from fastopt._core.options import Settings
from fastopt._core.phases import ArrayStep, Pass
from fastopt._core.validation import Checked
from fastopt.rules._moments import compute_beta_scalars
from fastopt.rules._workspace import allocate_temporary

OutputAxis = Annotated[int, Checked(validation.make_integer_check(-1, 0))]


def uses_adamw(settings: Settings, shape: Shape) -> bool:
    return bool(settings.adamw) or len(shape) < 2


def get_matrix_shape(settings: Settings, shape: Shape) -> tuple[int, int]:
    """Return `shape` with all axes but `output_axis` flattened into one."""
    return (prod(shape[:-1]), shape[-1]) if settings.output_axis else (shape[0], prod(shape[1:]))


def allocate_matrix(array: ArrayStep) -> Array:
    """Return an uninitialized matrix in the compute dtype, Fortran-ordered if a 2-D parameter is."""
    param = array.param
    return allocate_temporary(
        get_matrix_shape(array.settings, param.shape),
        dtypes.get_compute_dtype(param.dtype),
        "F" if param.ndim == 2 and param.flags.fnc else "C",
    )


def make_gradient_copy_pass(out: Array) -> Pass:
    """Return a pass that writes the gradient to `out` after scaling, clipping and coupled weight decay."""
    return Pass("blend", {"grad_weight": 1.0, "momentum_weight": 0.0}, {"out": out})


def make_adamw_pass(array: ArrayStep, betas: tuple[float, float], eps: float) -> Pass:
    beta1, beta2 = betas
    lr = array.lr * array.settings.adamw_lr_scale
    scalars = {
        **compute_beta_scalars(beta1, beta2),
        "eps": eps,
        "rms_scale": 1.0 / sqrt(1.0 - beta2**array.t),
        "step_size": lr / (1.0 - beta1**array.t),
        "shrink": compute_decay_factor(array.settings, lr),
    }
    return Pass("adam", scalars)


def compute_decay_factor(settings: Settings, lr: float) -> float:
    """Return the factor by which decoupled weight decay multiplies the parameter."""
    return 1.0 - lr * settings.weight_decay * settings.decoupled_weight_decay
