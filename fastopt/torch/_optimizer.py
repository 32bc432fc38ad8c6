"""The base class of the torch optimizers, and `adapt`, which creates the class for a custom rule."""

import copyreg
import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch
from torch._C._autograd import _profiler_enabled
from torch.compiler import is_compiling
from torch.optim import optimizer as torch_base
from torch.optim.optimizer import ParamsT

from fastopt._core.options import OPTIMIZER_WIDE_OPTIONS, OPTION_DEFAULTS
from fastopt._optimizer.interface import RuleDescription, get_state
from fastopt._optimizer.optimizer import Optimizer as CoreOptimizer
from fastopt.torch._driver import Driver
from fastopt.torch._groups import (
    IMPLEMENTATION_OPTIONS,
    get_param_name,
    read_optimizer_wide_options,
    to_core_value,
    validate_group,
)
from fastopt.torch._state_dict import AssignedState, PendingLoad, export_state_dict
from fastopt.torch._state_entries import check_parameter, is_trainable

_PICKLED_DRIVER_ATTRIBUTES = ("defaults", "step_count", "skipped_steps", "rule_attributes")


def _forward_to_driver(name: str) -> Any:
    """Return a property that reads and writes an attribute of the optimizer's `Driver`."""
    return property(
        lambda self: getattr(self._driver, name), lambda self, value: setattr(self._driver, name, value)
    )


class Optimizer(torch.optim.Optimizer):
    """The base of `fastopt.torch.Adam` and the rest, which update CPU tensors in place.

    A class takes the arguments of its counterpart in `torch.optim`, in the same order, and as keywords the
    update rule's other hyperparameters and the [options][fastopt.Options]. All of them are entries of
    `param_groups`. `foreach`, `fused` and `capturable` have no effect.

    Attributes:
        skipped_steps: The number of steps that `nonfinite="skip"` has skipped.
        grad_norm: The last step's global L2 norm, if `clip_norm` or `nonfinite="skip"` is set.

    Examples:
        >>> import torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> opt = fastopt.torch.SGD([weight], lr=0.5, clip_value=1.0)
        >>> (3 * weight).sum().backward()
        >>> opt.step()
        >>> weight.tolist()
        [0.5, 0.5]
    """

    _rule: ClassVar[RuleDescription]
    _pending_load: PendingLoad | None = None
    _assigned_state: AssignedState | None = None
    defaults: dict[str, Any] = _forward_to_driver("defaults")
    param_groups: list[dict[str, Any]] = _forward_to_driver("groups")
    skipped_steps: int = _forward_to_driver("skipped_steps")
    grad_norm: float | None = _forward_to_driver("grad_norm")

    def __init_subclass__(cls, rule: type[CoreOptimizer] | None = None, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if rule is not None:
            cls._rule = RuleDescription(rule)
            _add_keywords_to_signature(
                vars(cls)["__init__"], {**IMPLEMENTATION_OPTIONS, **cls._rule.defaults}
            )

    def __init__(self, params: ParamsT, *args: Any, **options: Any) -> None:
        # The core's constructor validates the arguments and supplies defaults. Per-element options would not
        # fit its placeholder parameter, so they are validated with each group.
        deferred_names = (*IMPLEMENTATION_OPTIONS, "bounds", "lr_scale")
        keywords = {
            name: to_core_value(value) for name, value in options.items() if name not in deferred_names
        }
        create_core: Callable[..., CoreOptimizer] = self._rule.optimizer_class
        core = create_core(np.zeros((2, 2)), *map(to_core_value, args), **keywords)
        defaults = IMPLEMENTATION_OPTIONS | get_state(core).defaults
        defaults |= {name: value for name, value in options.items() if name in defaults}
        _check_not_torch_zero(params, options)
        self._driver = Driver(self._rule)
        super().__init__(params, defaults)
        self._driver.is_state_exposed = False

    @property
    def state(self) -> Any:
        """Each parameter's state, as in torch. Steps use these tensors, which you may edit or replace."""
        driver = self._driver
        with driver.lock:
            driver.is_state_exposed = True
            if driver.binding and driver.has_pending_updates() and driver.is_binding_current():
                driver.binding.core.flush_pending_updates()
            return driver.state

    @state.setter
    def state(self, state: Any) -> None:
        with self._driver.lock:
            if self._assigned_state is not None:
                self._assigned_state.write_back(self._rule)
            self._assigned_state = AssignedState(state)
            self._driver.state, self._driver.is_state_exposed = state, True

    @property
    def step_count(self) -> int:
        """The number of steps taken, without the skipped ones. Schedules are evaluated at this count."""
        return self._driver.step_count

    @step_count.setter
    def step_count(self, step_count: int) -> None:
        self._driver.set_step_count(step_count)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group as torch does, after validating its tensors and hyperparameters."""
        super().add_param_group(param_group)
        try:
            self._validate_last_group()
        except TypeError, ValueError:
            self.param_groups.pop()
            raise

    def _validate_last_group(self) -> None:
        self._driver.complete_groups()
        group, group_index = self.param_groups[-1], len(self.param_groups) - 1
        if group.get("differentiable"):
            raise ValueError("differentiable=True is not supported, as autograd does not record the step")
        for param_index, param in enumerate(group["params"]):
            if is_trainable(param, {}):
                check_parameter(self._rule, param, get_param_name(group, group_index, param_index))
        validate_group(self._rule, group, group["params"])
        read_optimizer_wide_options(self.param_groups)
        self._driver.schedules.sync_schedule(group_index, group, self.step_count)

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """Update the parameters that have a gradient, and return the closure's result.

        Args:
            closure: Recomputes the loss and the gradients.
            **options: `grad_scale` and `zero_grad`, as for [`Optimizer.step`][fastopt.Optimizer.step].

        Raises:
            FloatingPointError: A gradient is not finite; see `nonfinite`.
        """
        # torch's wrappers for the compiler, hooks and profiler take longer than a small model's whole step.
        is_observed = (
            is_compiling()
            or self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or torch_base._global_optimizer_pre_hooks
            or torch_base._global_optimizer_post_hooks
            or _profiler_enabled()
        )
        if closure is None and not is_observed:
            self._driver.step(**options)
            return None
        args = () if closure is None else (closure,)
        if is_observed and type(self).step is Optimizer.step:  # torch wraps an overriding method itself
            return self._step_with_hooks(*args, **options)
        return self._step_with_closure(*args, **options)

    vars(step)["hooked"] = True  # keeps torch from wrapping the method

    def _step_with_closure(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_eagerly(**options)
        return loss

    _step_with_hooks = torch.optim.Optimizer.profile_hook_step(_step_with_closure)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step_eagerly(self, **options: Any) -> None:
        self._driver.step(**options)

    @property
    def ema_params(self) -> list[torch.Tensor]:
        """The exponential moving averages of `ema_decay`, in the order of `param_groups`.

        The tensors are live, except that a parameter with sparse gradients gets a copy. The list has the
        parameter itself where there is no EMA, or no step has been taken.
        """
        with self._driver.lock:
            return self._driver.get_ema_params()

    def train(self) -> None:
        """Put the training weights into the parameters. Only schedule-free optimizers have two sets."""
        if not self.training:
            self._driver.switch_mode(self._rule.optimizer_class.train)

    def eval(self) -> None:
        """Put the evaluation weights into the parameters. Only schedule-free optimizers have two sets."""
        if self._rule.has_eval_mode:
            self._driver.switch_mode(self._rule.optimizer_class.eval)

    @property
    def training(self) -> bool:
        """False between `eval` and `train` of a schedule-free optimizer, when it cannot step. Else True."""
        if not self._rule.has_eval_mode:
            return True
        with self._driver.lock:
            binding = self._driver.get_binding()
            return binding is None or binding.optimizer.training

    def share_memory(self) -> None:
        """Create all state and move it to shared memory. For Hogwild, call it with `model.share_memory()`."""
        with self._driver.lock:
            if binding := self._driver.get_binding():
                binding.mirror.publish_entries(range(len(binding.params)))
                for entry in map(self.state.get, binding.params):
                    for tensor in filter(torch.is_tensor, entry.values()):
                        tensor.share_memory_()  # type: ignore[no-untyped-call]

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state and the groups, in a form that torch's optimizer can load too."""
        driver = self._driver

        def export(_: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
            with torch.inference_mode(False):
                export_state_dict(driver, state_dict)

        with driver.lock, self.register_state_dict_post_hook(export, prepend=True):
            driver.complete_groups()
            driver.read_schedules()
            driver.flush_pending_updates()
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in the state of this class or of its counterpart in `torch.optim`.

        Hyperparameters and options that the state dict lacks keep their values.

        Raises:
            ValueError: The state dict does not fit this optimizer. Nothing has changed.
        """

        def validate(_: torch.optim.Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
            try:
                self._pending_load = PendingLoad(self._driver, state_dict)
            except KeyError as error:
                raise ValueError(f"cannot load this state dict: it lacks the entry {error}") from error
            except (TypeError, ValueError) as error:
                raise ValueError(f"cannot load this state dict: {error}") from error
            return self._pending_load.remainder

        with self._driver.lock, torch.inference_mode(False), self.register_load_state_dict_pre_hook(validate):
            try:
                super().load_state_dict(state_dict)
            finally:
                self._pending_load = None

    def __getstate__(self) -> dict[str, Any]:
        with self._driver.lock:
            self._driver.flush_pending_updates()
            attributes = {name: getattr(self._driver, name) for name in _PICKLED_DRIVER_ATTRIBUTES}
            return super().__getstate__() | attributes

    def __setstate__(self, state: dict[str, Any]) -> None:
        if self._pending_load is not None:  # torch's load_state_dict ends with this call
            self._pending_load.commit(state["state"], state["param_groups"])
            self._assigned_state = None
            self._driver.complete_groups()
            return
        if not hasattr(self, "_driver"):
            self._driver = Driver(self._rule)
        driver, attributes = self._driver, dict(state)
        driver.state = attributes.pop("state", driver.state)
        driver.groups = attributes.pop("param_groups", driver.groups)
        driver.binding, driver.is_state_exposed = None, True
        vars(driver).update(
            {name: attributes.pop(name) for name in _PICKLED_DRIVER_ATTRIBUTES if name in state}
        )
        super().__setstate__(attributes)
        driver.complete_groups()
        driver.read_schedules()
        for group in driver.groups:
            validate_group(self._rule, group, group["params"], is_stored=True)


def _check_not_torch_zero(params: ParamsT, options: Mapping[str, Any]) -> None:
    """Raise if torch's `ZeroRedundancyOptimizer` asks for an option that needs its process group.

    That class passes each argument both as a keyword and in every group, but does not pass the process group.
    Each rank would silently clip or skip on its own gradients alone.
    """
    if not (isinstance(params, list) and params and torch.distributed.is_available()):
        return
    for name in OPTIMIZER_WIDE_OPTIONS:
        if (
            options.get(name, OPTION_DEFAULTS[name]) != OPTION_DEFAULTS[name]
            and all(isinstance(group, dict) and group.get(name) is options[name] for group in params)
            and torch.distributed.is_initialized()
            and torch.distributed.get_world_size() > 1
        ):
            raise TypeError(
                f"{name} is both an argument and an entry of every group, as under torch's "
                "ZeroRedundancyOptimizer, where it would cover only one rank's gradients; use "
                f"fastopt.torch.distributed.ZeroRedundancyOptimizer, or without ZeRO pass {name} only once"
            )


def _add_keywords_to_signature(init: Any, defaults: Mapping[str, object]) -> None:
    """List the names behind `**options` in the signature, since some frameworks pass only named arguments."""
    parameters = {
        name: parameter
        for name, parameter in inspect.signature(init).parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD
    }
    for name, default in defaults.items():
        parameters.setdefault(name, inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
    init.__signature__ = inspect.Signature(list(parameters.values()))


class _AdaptedMeta(type):
    """The metaclass of the classes that `adapt` creates, which makes them pickle as that call."""


def _reduce_adapted_class(cls: Any) -> Any:
    return (adapt, (cls._rule.optimizer_class,)) if "_rule" in vars(cls) else cls.__qualname__


copyreg.pickle(_AdaptedMeta, _reduce_adapted_class)


@cache
def adapt(rule: type[CoreOptimizer]) -> type[Optimizer]:
    """Return the torch class of a rule: one of fastopt's, a subclass, or one from `define_rule`.

    It takes the rule's arguments and every option. The class and its optimizers pickle if the rule does.

    Examples:
        >>> import torch
        >>> class Cautious(fastopt.Adam):
        ...     def __init__(self, params, lr=1e-4, **options):
        ...         super().__init__(params, lr, clip_value=0.1, **options)
        >>> opt = fastopt.torch.adapt(Cautious)([torch.ones(2, requires_grad=True)])
        >>> opt.param_groups[0]["clip_value"]
        0.1
    """
    if not (isinstance(rule, type) and issubclass(rule, CoreOptimizer)) or rule is CoreOptimizer:
        raise TypeError(f"adapt takes a subclass of fastopt.Optimizer, such as fastopt.Adam, not {rule!r}")
    for subclass in Optimizer.__subclasses__():
        if "_rule" in vars(subclass) and subclass._rule.optimizer_class is rule:
            return subclass
    if not rule.step.__module__.startswith("fastopt."):
        raise TypeError(f"{rule.__name__} overrides step; override that of a torch class instead")

    def __init__(self: Optimizer, params: ParamsT, *args: Any, **options: Any) -> None:
        Optimizer.__init__(self, params, *args, **options)

    vars(__init__)["__wrapped__"] = rule.__init__  # inspect.signature follows it
    members = {"__init__": __init__, "__doc__": rule.__doc__, "__module__": rule.__module__}
    return _AdaptedMeta(rule.__name__, (Optimizer,), members, rule=rule)  # type: ignore[return-value]
