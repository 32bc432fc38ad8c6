"""`define_rule`, which builds an optimizer class from a formula for one element."""

import inspect
import os
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, ClassVar, Self, cast

from fastopt import _kernels
from fastopt._compat.defined_rules import VALIDATORS_ATTRIBUTE, get_former_defaults
from fastopt._core import validation
from fastopt._core.dtypes import COMPENSATION, SCALE_SUFFIX
from fastopt._core.options import OPTION_CHECKS, Settings
from fastopt._core.rule import PER_ELEMENT_OPTIONS, Slot
from fastopt._core.signatures import get_signature
from fastopt._core.slots import EMA
from fastopt._kernels.engine.engine import Kernel
from fastopt._optimizer.optimizer import Optimizer
from fastopt._serialization.snapshot import RESERVED_KEYS

MAX_SLOTS = 8
MAX_HYPERPARAMETERS = 16
SCALAR_PREFIX = "."  # It separates the user's names from the scalars of the shared options.

_compiled_formulas: dict[bytes, list[Any]] = {}
"""The float32 and float64 block functions of each `DefinedRule._identity`."""


class DefinedRule(Optimizer):
    """The base of the classes that `define_rule` creates.

    They hold no machine code, so cloudpickle can serialize them. Stored pickles contain these attribute
    names.
    """

    _formula: ClassVar[FunctionType]
    _identity: ClassVar[bytes]
    """A random key that unpickled copies of the class share, so that a process compiles the formula once."""
    _inputs: ClassVar[tuple[str, ...]]
    """The names of the formula's scalar arguments: `t` and the hyperparameters."""

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        # Unpickling sets a class's attributes after creating it, so this is the first hook that sees them.
        if defaults := get_former_defaults(cls):
            _add_hyperparameters(cls, defaults)
            delattr(cls, VALIDATORS_ATTRIBUTE)
        return super().__new__(cls)

    @classmethod
    def _get_kernel(cls) -> Kernel:
        if cls._identity not in _compiled_formulas:
            from fastopt.rules._jit import compile_formula

            _compiled_formulas[cls._identity] = compile_formula(
                cls._formula, len(cls._slots), len(cls._inputs)
            )
        f32_block, f64_block = _compiled_formulas[cls._identity]
        names = {"slots": list(cls._slots), "scalars": [SCALAR_PREFIX + name for name in cls._inputs]}
        description = _kernels.load("step").KERNELS["foreign"] | names
        return Kernel(**description, blocks=(f32_block.address, f64_block.address))

    @staticmethod
    def _compute_constants(settings: Settings) -> dict[str, float]:
        return {
            SCALAR_PREFIX + name: value
            for name, value in vars(settings).items()
            if isinstance(value, int | float)
        }

    @staticmethod
    def _compute_scalars(settings: Settings, lr: float, step: int) -> dict[str, float]:
        return {".t": step, ".lr": lr}


def define_rule(
    *, slots: Sequence[str] = (), **hyperparameters: float
) -> Callable[[Callable[..., Any]], type[Any]]:
    """Create an optimizer class from a formula for one element. It requires Numba, from the `jit` extra.

    This function is experimental: it depends on Numba's compiler internals, and may change in a later
    release.

    The formula takes the parameter, the gradient, the slots in order, the step `t` from 1, and then the
    hyperparameters by name. It returns the new parameter and then the new slots. It can use arithmetic, `if`,
    `abs`, `min`, `max`, the scalar functions of `math` and NumPy, and other Numba functions. As in NumPy,
    hyperparameters and literals are float64 until they are combined with a float32 element. A division of an
    element by them becomes a multiplication, which can differ in the last bit.

    If a result is NaN or infinite, or the formula raises an exception, that element is left unchanged and the
    step raises `FloatingPointError`.

    Args:
        slots: The names of up to 8 state arrays, which start at 0.
        **hyperparameters: The default of each, a number or a bool. `lr` must be one of them.

    Raises:
        TypeError: The formula does not match the declaration, or cannot be compiled.

    Examples:
        >>> @fastopt.define_rule(slots=("v",), lr=0.01, decay=0.9, eps=1e-8)
        ... def SignRMS(p, g, v, t, lr, decay, eps):
        ...     v = decay * v + (1 - decay) * abs(g)
        ...     return p - lr * g / (v + eps), v
        >>> w = np.zeros(2)
        >>> SignRMS(w, lr=0.1, clip_norm=1.0).step([3.0, -4.0])
        >>> w.round(3)
        array([-1.,  1.])
    """
    slot_names = (slots,) if isinstance(slots, str) else tuple(slots)
    _check_declaration(slot_names, hyperparameters)
    defaults = {"lr": hyperparameters["lr"], **hyperparameters}
    for name, default in defaults.items():
        _select_validator(name, default)(name, default)

    def create_class(formula: Callable[..., Any]) -> type[Any]:
        formula = getattr(formula, "py_func", formula)  # Unwrap a function that Numba has already compiled.
        scalar_names = _get_scalar_names(formula, slot_names, list(defaults))
        namespace = {
            "__module__": formula.__module__,
            "__qualname__": formula.__qualname__,
            "__doc__": formula.__doc__,
            "_formula": staticmethod(formula),
            "_identity": os.urandom(16),
            "_inputs": scalar_names,
            "_slots": dict.fromkeys(slot_names, Slot()),
        }
        rule = cast(type[DefinedRule], type(formula.__name__, (DefinedRule,), namespace))
        _add_hyperparameters(rule, defaults)
        rule._get_kernel()  # Compile now, so that an invalid formula fails at its definition.
        return rule

    return create_class


def _select_validator(name: str, default: float) -> validation.Check:
    if name == "lr":
        return validation.check_lr
    if isinstance(default, bool):
        return validation.check_bool
    return validation.check_non_negative if name == "eps" else validation.check_finite


def _check_declaration(slots: tuple[str, ...], hyperparameters: dict[str, float]) -> None:
    if "lr" not in hyperparameters:
        raise TypeError("define_rule needs the default learning rate, as in lr=0.01")
    if len(slots) > MAX_SLOTS or len(hyperparameters) > MAX_HYPERPARAMETERS:
        raise ValueError(
            f"a rule can have at most {MAX_SLOTS} slots and {MAX_HYPERPARAMETERS} hyperparameters"
        )
    if not all(isinstance(name, str) and name.isidentifier() and slots.count(name) == 1 for name in slots):
        raise ValueError(f"slots must be distinct identifiers, not {slots!r}")
    scale_names = [name + SCALE_SUFFIX for name in (*slots, EMA, COMPENSATION)]
    reserved_names = {*RESERVED_KEYS, EMA, COMPENSATION, *scale_names, *PER_ELEMENT_OPTIONS}
    for name in slots:
        if name in reserved_names or name + SCALE_SUFFIX in PER_ELEMENT_OPTIONS:
            raise ValueError(f"the name {name!r} is reserved in the optimizer's state; rename that slot")
    for name in hyperparameters:
        if name in OPTION_CHECKS:
            raise ValueError(f"{name} is an option of every optimizer; remove or rename that hyperparameter")
        if name in ("t", "self", "options") or name.startswith("_") or hasattr(Optimizer, name):
            raise ValueError(f"the name {name!r} is reserved; rename that hyperparameter")


def _get_scalar_names(formula: object, slots: tuple[str, ...], hyperparameters: list[str]) -> tuple[str, ...]:
    """Validate the formula's signature, and return `t` and the hyperparameters in its order."""
    if not inspect.isfunction(formula):
        raise TypeError(f"define_rule decorates a plain function, not {formula!r}")
    signature = get_signature(formula)
    names = list(signature.parameters)
    # The slots and `t` may have other names, but a declared name at another position is a mistake.
    expected_indices = {name: index for index, name in enumerate([*slots, "t"], start=2)}
    is_ordered = all(
        expected_indices.get(name, index) == index for index, name in enumerate(names[2:], start=2)
    )
    is_positional = all(
        parameter.kind <= parameter.POSITIONAL_OR_KEYWORD and parameter.default is parameter.empty
        for parameter in signature.parameters.values()
    )
    hyperparameter_names = names[len(slots) + 3 :]
    if not (is_positional and is_ordered and sorted(hyperparameter_names) == sorted(hyperparameters)):
        raise TypeError(
            f"{formula.__name__} takes {signature}, but its declaration requires "
            f"({', '.join(['p', 'g', *slots, 't', *hyperparameters])})"
        )
    return ("t", *hyperparameter_names)


def _add_hyperparameters(rule: type[DefinedRule], defaults: dict[str, float]) -> None:
    """Give `rule` a validated attribute and a constructor argument for each hyperparameter."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [
            *(inspect.Parameter(name, kind) for name in ("self", "params")),
            *(inspect.Parameter(name, kind, default=default) for name, default in defaults.items()),
            inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD),
        ]
    )

    def __init__(self: Optimizer, *args: object, **kwargs: object) -> None:
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        hyperparameters = {name: bound.arguments[name] for name in defaults}
        self._initialize(bound.arguments["params"], **hyperparameters, **bound.arguments["options"])

    vars(__init__)["__signature__"] = signature
    rule.__init__ = __init__  # type: ignore[assignment, method-assign]
    validators = {name: _select_validator(name, default) for name, default in defaults.items()}
    rule._declare_hyperparameters(validators, defaults)
