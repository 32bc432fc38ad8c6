"""The declarations of an update rule, and the validation and constants that are derived from them."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple

from fastopt import _kernels
from fastopt._core import validation
from fastopt._core.dtypes import BFLOAT16_MAX, Array, Shape
from fastopt._core.options import OPTION_CHECKS, OPTION_DEFAULTS, Settings
from fastopt._core.signatures import get_signature
from fastopt._kernels.engine.engine import Kernel

PER_ELEMENT_OPTIONS = ("low", "high", "lr_scale")  # The engine's names for these operands.


class Slot(NamedTuple):
    """The declaration of one state array per parameter.

    Attributes:
        when: The hyperparameter that enables the slot.
        initial: The hyperparameter that holds its initial value, if that is not 0.
        exact: Whether the slot ignores `state_dtype`, or the hyperparameter that decides this.
        shape: Maps `(settings, param_shape)` to the slot's shape, or to None if the slot is not needed. It
            may read immutable hyperparameters only. A slot of another shape than its parameter is exact.
        transient: Whether the rule itself adds and removes the array, which no step uses.
        resized: What `rebind` does when the parameter is resized. By default, new elements get the initial
            value. `"at_parameter"` gives them the parameter's values, and `"restarts"` resets all its state.
    """

    when: str | None = None
    initial: str | None = None
    exact: bool | str = False
    shape: Callable[[Settings, Shape], Shape | None] | None = None
    transient: bool = False
    resized: Literal["at_parameter", "restarts"] | None = None


class Rule:
    """The declarations of an update rule, independent of memory layout, threads and the shared options.

    Its hyperparameters are the arguments of its `__init__` that are annotated with a validator, such as
    `eps: validation.Positive = 1e-8`.
    """

    _kernel: ClassVar[str | None] = None
    """The name of its kernel in `_kernels/step`. A rule without one defines `_generate_passes`."""

    _slots: ClassVar[Mapping[str, Slot]] = {}
    """Its state arrays, under the names that its kernels use."""

    _scalar_state: ClassVar[Mapping[str, float]] = {}
    """The float64 scalars in each parameter's state, with their initial values."""

    _compute_scalars: ClassVar[Callable[..., dict[str, Any]]]
    """Maps `(settings, lr, t, *scalar_state)` to the kernel scalars of step `t`, counted from 1.

    The result includes the next scalar state. All other scalars come from `_compute_constants`.
    """

    _generate_passes: ClassVar[Callable[..., Any]]
    """Generates the passes of one parameter's step; see `phases.py`."""

    _joint_hyperparameters: ClassVar[tuple[str, ...]] = ()
    """Hyperparameters that must be equal in all groups. With any, all parameters share sums and scalars."""

    _supports_complex: ClassVar[bool] = True

    _immutable_hyperparameters: ClassVar[tuple[str, ...]] = ()
    """Hyperparameters that define the meaning or shape of the state, and so cannot change."""

    _option_defaults: ClassVar[Mapping[str, Any]] = {}
    """Shared options whose default differs for this rule."""

    # Both mappings list the hyperparameters first and then the shared options.
    _validators: ClassVar[Mapping[str, validation.Check]] = OPTION_CHECKS
    _defaults: ClassVar[Mapping[str, Any]] = OPTION_DEFAULTS

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        arguments = get_signature(cls.__init__).parameters if "__init__" in vars(cls) else {}
        validators = {
            name: validator
            for name, argument in arguments.items()
            if (validator := _get_validator(argument.annotation))
        }
        defaults = {
            name: argument.default
            for name, argument in arguments.items()
            if validators and argument.default is not argument.empty
        }
        cls._declare_hyperparameters(validators, defaults)

    @classmethod
    def _declare_hyperparameters(
        cls, validators: Mapping[str, validation.Check], defaults: Mapping[str, Any]
    ) -> None:
        inherited = {name: check for name, check in cls._validators.items() if name not in OPTION_CHECKS}
        cls._validators = {**inherited, **validators, **OPTION_CHECKS}
        merged = {**cls._defaults, **cls._option_defaults, **defaults}
        cls._defaults = {name: merged.get(name) for name in cls._validators}

    @classmethod
    def _get_kernel(cls) -> Kernel | None:
        return None if cls._kernel is None else get_kernel(cls._kernel, _kernels.level)

    @staticmethod
    def _compute_constants(settings: Settings) -> dict[str, Any]:
        """Return the kernel scalars that depend only on the settings, other than the settings themselves."""
        return {}

    @staticmethod
    def _resolve_settings(settings: Settings) -> None:
        """Reject inconsistent hyperparameters, and set those that are derived from others."""

    @staticmethod
    def _supports_row_updates(settings: Settings, shape: Shape) -> bool:
        """Return whether a parameter of this shape accepts a lazy `RowGrad`."""
        return True

    @staticmethod
    def _get_min_eps(settings: Settings, tiny: float) -> float:
        """Return the smallest `eps` for which flushing values below `tiny` to zero is harmless."""
        return tiny

    @classmethod
    def _check_name(cls, name: str, error: type[Exception]) -> None:
        if name not in cls._validators:
            raise error(f"{cls.__name__} has no hyperparameter {name!r}; it has {', '.join(cls._validators)}")

    @classmethod
    def _validate_settings(
        cls, settings: Mapping[str, Any], changes: Mapping[str, Any], has_float32: bool, stored: bool = False
    ) -> Settings:
        """Validate `changes`, and return them merged into the already validated `settings`.

        `stored` settings may come from a release that accepted a smaller `eps`, which is then increased.
        """
        validated = Settings(**settings)
        for name, value in changes.items():
            cls._check_name(name, TypeError)
            setattr(validated, name, cls._validators[name](name, value))
        cls._resolve_settings(validated)
        precision, tiny = (
            ("float32", 2.0**-126) if has_float32 or validated.state_dtype else ("float64", 2.0**-1022)
        )
        for name, minimum in [("eps", cls._get_min_eps(validated, tiny)), ("clip_value", tiny)]:
            value = getattr(validated, name, None)
            if isinstance(value, float) and value < minimum:
                if not (stored and value >= tiny):
                    raise ValueError(
                        f"{name}={value} counts as 0 in {precision}; use at least {minimum * 1.06:.1e}"
                    )
                setattr(validated, name, minimum)
        return validated

    @classmethod
    def _compute_all_constants(cls, settings: Settings) -> dict[str, Any]:
        """Return the constants of the rule and of the shared options. Array options are operands instead."""
        low, high = (bound if isinstance(bound, float) else None for bound in settings.bounds or (None, None))
        return {
            **vars(settings),
            "sign": -1.0 if settings.maximize else 1.0,
            "clip_value": settings.clip_value or math.inf,
            "coupled_decay": 0.0 if settings.decoupled_weight_decay else settings.weight_decay,
            "decoupled_decay": settings.weight_decay if settings.decoupled_weight_decay else 0.0,
            "lowest": -math.inf if low is None else low,
            "highest": math.inf if high is None else high,
            "lr_scale": settings.lr_scale if isinstance(settings.lr_scale, float) else 1.0,
            "average_rate": 1.0 - (settings.ema_decay or 0.0),
            "ceiling": BFLOAT16_MAX if settings.state_dtype else 1.7e308,  # Limits a running sum.
            **cls._compute_constants(settings),
        }


def get_per_element_options(settings: Settings) -> dict[str, Array]:
    """Return those of the bounds and `lr_scale` that are arrays."""
    options = zip(PER_ELEMENT_OPTIONS, (*(settings.bounds or (None, None)), settings.lr_scale), strict=True)
    return {name: value for name, value in options if not isinstance(value, float | None)}


def _get_validator(annotation: Any) -> validation.Check | None:
    """Return the validator of an annotation such as `validation.Positive`, or None."""
    metadata = getattr(getattr(annotation, "__value__", annotation), "__metadata__", [None])[0]
    return metadata.check if isinstance(metadata, validation.Checked) else None


@cache
def get_kernel(name: str, level: str) -> Kernel:
    return Kernel(**_kernels.load("step", level).KERNELS[name])


def evaluate_lr(lr: float | Callable[[int], float], step: int) -> float:
    """Return the value of `lr`, which is a number or a schedule, after `step` steps."""
    if not callable(lr):
        return float(lr)
    rate = lr(step)
    if type(rate) is float and 0 <= rate <= validation.FLOAT32_MAX:
        return rate
    return validation.check_constant_lr(f"the schedule's learning rate for step {step}", rate)
