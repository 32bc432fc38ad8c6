"""Prodigy, which estimates Adam's learning rate."""

from math import inf, isfinite, sqrt
from typing import Annotated, Any, Unpack

from fastopt._core import validation
from fastopt._core.options import Options, Settings
from fastopt._core.phases import ArrayStep, Pass, Phases
from fastopt._core.rule import Slot
from fastopt._core.validation import Betas, Checked, Flag, LearningRate, Positive
from fastopt._optimizer.optimizer import Optimizer
from fastopt.rules._moments import MOMENT_SLOTS, compute_min_eps
from fastopt.rules._restrictions import disallow_row_updates


class Prodigy(Optimizer):
    """Adam that estimates its step size `d` from the distance to the initial parameters. Leave `lr` at 1.

    With sums over all arrays, `p0` the parameter at its first step, and `d` starting at `d0`:

    ```text
    m = b1 * m + (1 - b1) * d * g               v = b2 * v + (1 - b2) * d² * g²
    s = b3 * s + lr * d² / d0 * g               n = b3 * n + lr * d² / d0 * sum(g * (p0 - p))
    next_d = min(max(d, d_coef * n / sum(|s|)), growth_rate * d)
    p -= lr * d * (m / (sqrt(v) + next_d * eps) + weight_decay * p)
    ```

    This is the form of the `prodigyopt` package. `beta3` defaults to `sqrt(b2)`. `safeguard_warmup` leaves
    `lr` out of `s`, so that warmup does not inflate `d`. `use_bias_correction` multiplies `lr` by Adam's
    `sqrt(c2) / c1`. `decouple=False` adds the weight decay to `g`. Each parameter's entry in
    [`opt.state`][fastopt.Optimizer.state] shows `d`. Paper: Mishchenko and Defazio (2024), *Prodigy: an
    expeditiously adaptive parameter-free learner*.
    """

    _slots = {**MOMENT_SLOTS, "s": Slot(exact=True), "p0": Slot(exact=True)}
    _scalar_state = {"d": 0.0, "d_max": 0.0, "d_numerator": 0.0}
    _joint_hyperparameters = ("betas", "beta3", "d0", "d_coef", "growth_rate")
    _immutable_hyperparameters = ("d0",)
    _option_defaults = {"decoupled_weight_decay": True}
    _supports_row_updates = staticmethod(disallow_row_updates)

    def __init__(
        self,
        params: Any,
        lr: LearningRate = 1.0,
        betas: Betas = (0.9, 0.999),
        beta3: Annotated[
            float | None, Checked(validation.make_optional_check(validation.check_decay))
        ] = None,
        eps: Positive = 1e-8,
        *,
        decouple: Flag = True,
        use_bias_correction: Flag = False,
        safeguard_warmup: Flag = False,
        d0: Positive = 1e-6,
        d_coef: Positive = 1.0,
        growth_rate: Annotated[float, Checked(validation.check_limit)] = inf,
        **options: Unpack[Options],
    ) -> None:
        self._initialize(
            params,
            lr=lr,
            betas=betas,
            beta3=beta3,
            eps=eps,
            decouple=decouple,
            use_bias_correction=use_bias_correction,
            safeguard_warmup=safeguard_warmup,
            d0=d0,
            d_coef=d_coef,
            growth_rate=growth_rate,
            **options,
        )

    @staticmethod
    def _get_min_eps(settings: Settings, tiny: float) -> float:
        # An element whose second moment underflows then still gets a smaller update than the others.
        return compute_min_eps(tiny, 1.0 - settings.betas[1]) / 8 / float(settings.d0)

    @staticmethod
    def _compute_constants(settings: Settings) -> dict[str, float]:
        decoupled = settings.weight_decay * (settings.decouple and settings.decoupled_weight_decay)
        return {
            "weight_decay": decoupled,
            "coupled_decay": settings.weight_decay - decoupled,
            "decoupled_decay": 0.0,
        }

    @staticmethod
    def _generate_passes(array: ArrayStep) -> Phases:
        settings = array.settings
        beta1, beta2 = settings.betas
        beta3 = sqrt(beta2) if settings.beta3 is None else settings.beta3
        d, d_max, numerator = array.scalar_state
        d, d_max = d or settings.d0, d_max or settings.d0  # Both are 0 before the first step.
        step_size = d * array.lr
        if settings.use_bias_correction:
            step_size *= sqrt(1.0 - beta2**array.t) / (1.0 - beta1**array.t)
        d_ratio = d / settings.d0
        grad_sum_weight = d_ratio * (d if settings.safeguard_warmup and step_size else step_size)
        scalars = {"beta3": beta3, "grad_sum_weight": grad_sum_weight}

        increment, denominator = yield Pass(
            "prodigy_sums", {**scalars, "numerator_weight": d_ratio * step_size}
        )
        # An overflowing sum is ignored, because a checkpoint with non-finite state cannot be loaded.
        numerator = beta3 * numerator + (increment if isfinite(increment) else 0.0)
        next_d = d
        if denominator and numerator / denominator < inf:
            d_max = max(d_max, settings.d_coef * numerator / denominator)
            next_d = d_max if d == settings.d0 else min(d_max, d * settings.growth_rate)

        scalars |= {
            "beta1": beta1,
            "grad_weight": d * (1.0 - beta1),
            "beta2": beta2,
            "square_weight": d * d * (1.0 - beta2),
            "eps": next_d * settings.eps,
            "step_size": step_size,
        }
        return Pass("prodigy", scalars, writes={"d": next_d, "d_max": d_max, "d_numerator": numerator})
