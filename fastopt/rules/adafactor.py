"""Adafactor, which factorizes the second moment of a matrix."""

from collections.abc import Callable, Generator, Sequence
from math import sqrt
from typing import Annotated, Any, Unpack

import numpy as np

from fastopt import _kernels
from fastopt._core import dtypes, validation
from fastopt._core.dtypes import Array
from fastopt._core.options import Options, Settings
from fastopt._core.phases import ArrayStep, Pass, Phases
from fastopt._core.rule import Slot
from fastopt._core.validation import Checked, Flag, LearningRate, Positive
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules._matrices import make_gradient_copy_pass
from fastopt.rules._restrictions import disallow_row_updates

DEFAULT_LR = 1e-2


def _check_optional_lr(name: str, value: object) -> LearningRate:
    """Map None to the limit of the relative step size, as `transformers` does."""
    return validation.check_lr(name, DEFAULT_LR if value is None else value)


OptionalLearningRate = Annotated[float | Callable[[int], float] | None, Checked(_check_optional_lr)]
Epsilons = Annotated[
    tuple[float | None, float],
    Checked(validation.make_pair_check(validation.make_optional_check(validation.check_non_negative))),
]


class Adafactor(Optimizer):
    """RMSprop that keeps only the row and column means of a matrix's squared gradients.

    Over the last two axes, with `w = t^beta2_decay`. A vector keeps `v = (1 - w) * v + w * g²`.

    ```text
    R = (1 - w) * R + w * mean(g², axis=-1)     C = (1 - w) * C + w * mean(g², axis=-2)
    v = R * C / max(mean(R), eps[0])            u = g / max(sqrt(v), eps[0])
    rate = min(lr, 1 / sqrt(t)) * max(rms(p), eps[1])
    p = (1 - lr * weight_decay) * p - rate * u / max(1, rms(u) / d)
    ```

    This is torch's form, where `eps[0]` defaults to the machine epsilon of the compute dtype.
    `paper_form=True` is that of the paper and of `transformers`: it adds `eps[0]`, by default 1e-30, to `g²`
    instead, and uses `rate` for the weight decay. Their `decay_rate` and `clip_threshold` are `beta2_decay`
    and `d` here, and their `lr=None` is 0.01.

    In either form, `relative_step=False` drops the limit of `1 / sqrt(t)`, `warmup_init=True` multiplies
    `lr` by `t / 10000`, `scale_parameter=False` drops the factor with `rms(p)`, and `beta1` keeps a moving
    average of the updates. Paper: Shazeer and Stern (2018), *Adafactor: adaptive learning rates with
    sublinear memory cost*.
    """

    _slots = {
        "row_var": Slot(exact=True, shape=lambda settings, shape: (*shape[:-1], 1) if shape[1:] else None),
        "col_var": Slot(
            exact=True, shape=lambda settings, shape: (*shape[:-2], 1, shape[-1]) if shape[1:] else None
        ),
        "variance": Slot(shape=lambda settings, shape: None if shape[1:] else shape),
        "exp_avg": Slot(when="beta1"),
    }
    _option_defaults = {"decoupled_weight_decay": True}
    _supports_complex = False
    _supports_row_updates = staticmethod(disallow_row_updates)

    def __init__(
        self,
        params: Any,
        lr: OptionalLearningRate = DEFAULT_LR,
        beta2_decay: Annotated[float, Checked(validation.check_finite)] = -0.8,
        eps: Epsilons = (None, 1e-3),
        d: Positive = 1.0,
        *,
        paper_form: Flag = False,
        beta1: Annotated[
            float | None, Checked(validation.make_optional_check(validation.check_decay))
        ] = None,
        scale_parameter: Flag = True,
        relative_step: Flag = True,
        warmup_init: Flag = False,
        **options: Unpack[Options],
    ) -> None:
        if lr is None and not relative_step:
            raise ValueError("lr=None requires relative_step=True")
        self._initialize(
            params,
            lr=lr,
            beta2_decay=beta2_decay,
            eps=eps,
            d=d,
            paper_form=paper_form,
            beta1=beta1,
            scale_parameter=scale_parameter,
            relative_step=relative_step,
            warmup_init=warmup_init,
            **options,
        )

    @staticmethod
    def _resolve_settings(settings: Settings) -> None:
        if settings.beta2_decay > 0:
            raise ValueError(f"beta2_decay must be at most 0, not {settings.beta2_decay}")
        if settings.eps[1] is None:
            raise TypeError("eps[1] must be a number, not None")
        if settings.warmup_init and not settings.relative_step:
            raise ValueError("warmup_init=True requires relative_step=True")

    @staticmethod
    def _compute_constants(settings: Settings) -> dict[str, float]:
        beta1 = settings.beta1 or 0.0
        return {"beta1": beta1, "one_minus_beta1": 1.0 - beta1}

    @staticmethod
    def _generate_passes(array: ArrayStep) -> Phases:
        settings, param = array.settings, array.param
        finfo = np.finfo(dtypes.get_compute_dtype(param.dtype))
        tiny, eps = float(finfo.tiny), settings.eps[0]
        if eps is None:
            eps = 1e-30 if settings.paper_form else float(finfo.eps)
        inner_eps, min_rms = (eps, 0.0) if settings.paper_form else (0.0, eps)
        one_minus_beta2 = array.t**settings.beta2_decay
        beta2 = 1.0 - one_minus_beta2
        scalars = {
            "beta2": beta2,
            "one_minus_beta2": one_minus_beta2,
            "inner_eps": inner_eps,
            # The square of a gradient below sqrt(tiny) underflows, so its RMS would be underestimated.
            "min_rms": max(min_rms, sqrt(tiny)),
        }

        factors, writes = {}, {}
        if param.ndim > 1:
            row_means, column_means = yield from _compute_mean_squares(array)
            row_var = beta2 * array.state["row_var"] + one_minus_beta2 * (row_means + inner_eps)
            col_var = beta2 * array.state["col_var"] + one_minus_beta2 * (column_means + inner_eps)
            writes = {"row_var": row_var, "col_var": col_var}
            normalized_row_var = row_var / np.maximum(row_var.mean(axis=-2, keepdims=True), min_rms or tiny)
            for name, variance in ("row_rms", normalized_row_var), ("column_rms", col_var):
                factors[name] = np.broadcast_to(np.sqrt(variance).astype(finfo.dtype), param.shape)
            if inner_eps:  # It keeps both factors positive, and their product may be far below sqrt(tiny).
                scalars["min_rms"] = tiny

        param_norm_sq, direction_norm_sq = yield Pass("adafactor_norms", scalars, factors)
        step_size = array.lr
        if settings.relative_step:
            step_size = min(step_size * (array.t / 1e4 if settings.warmup_init else 1), array.t**-0.5)
        if settings.scale_parameter:
            step_size *= max(sqrt(param_norm_sq / param.size), settings.eps[1])
        if settings.paper_form and settings.decoupled_weight_decay:
            scalars["shrink"] = 1.0 - step_size * settings.weight_decay
        scalars["step_size"] = step_size / max(1.0, sqrt(direction_norm_sq / param.size) / settings.d)
        return Pass("adafactor", scalars, factors, writes)


def _compute_mean_squares(array: ArrayStep) -> Generator[Pass, Sequence[float], tuple[Array, Array]]:
    """Return the float64 means of the squared gradient, with shapes (..., height, 1) and (..., 1, width)."""
    settings, gradient, grad_scale = array.settings, array.gradient, array.grad_scale
    dtype = dtypes.get_compute_dtype(array.param.dtype)
    has_coupled_decay = settings.weight_decay and not settings.decoupled_weight_decay
    is_plain_array = isinstance(gradient, np.ndarray) and gradient.dtype == dtype
    if settings.clip_value is not None or has_coupled_decay or not is_plain_array:
        gradient, grad_scale = np.empty_like(array.param, dtype), 1.0
        yield make_gradient_copy_pass(gradient)
    is_transposed = gradient.ndim == 2 and gradient.flags.fnc
    matrices = np.require(gradient.T if is_transposed else gradient, requirements=["C", "A"])
    sums = _kernels.load("step").sum_squares(
        matrices.reshape(-1, *matrices.shape[-2:]), grad_scale, array.use_openmp
    )
    row_sums, column_sums = sums[::-1] if is_transposed else sums
    *batch_shape, height, width = gradient.shape
    return row_sums.reshape(*batch_shape, height, 1) / width, column_sums.reshape(
        *batch_shape, 1, width
    ) / height
