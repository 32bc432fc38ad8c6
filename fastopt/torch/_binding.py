"""A core optimizer that is built on the memory of a torch optimizer's parameters and state.

`param_groups` and `state` are the source of truth, because torch lets users edit both. Before each step the
driver checks that the binding still matches them, and builds a new one if it does not.
"""

from contextlib import suppress
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fastopt._core import dtypes
from fastopt._core.containers import Group
from fastopt._core.options import OPTIMIZER_WIDE_OPTIONS, OPTION_DEFAULTS
from fastopt._core.slots import EMA
from fastopt._optimizer import interface
from fastopt._optimizer.interface import InitialState, RuleDescription
from fastopt.rules import SGD
from fastopt.torch._gradients import to_core_gradient
from fastopt.torch._groups import (
    ParamGroups,
    get_fingerprint,
    get_param_name,
    is_mutable,
    read_optimizer_wide_options,
    read_settings,
    to_core_value,
    validate_group,
)
from fastopt.torch._sharding import get_local_gradient, get_local_tensor, is_distributed
from fastopt.torch._state_entries import (
    TorchState,
    ValidatedEntry,
    check_parameter,
    is_trainable,
    validate_entry,
)
from fastopt.torch._state_mirror import StateBuffer, StateMirror, are_identical
from fastopt.torch._tensors import STATE_DTYPES, view_as_array

_get_address, _is_set_to = Tensor.data_ptr, Tensor.is_set_to


class Binding:
    """Steps a torch optimizer's tensors in place through a core optimizer.

    Attributes:
        optimizer: The core optimizer.
        core: Its `State`.
        params: The trainable parameters, in the core's order.
        mirror: Publishes the core's state in torch's `state`.
    """

    def __init__(
        self, rule: RuleDescription, groups: ParamGroups, state: TorchState, is_partial: bool
    ) -> None:
        """With `is_partial`, other ranks hold the rest of the model, so the caller clips and skips steps."""
        self._rule, self._is_partial = rule, is_partial
        self.params: list[Tensor] = []
        self._frozen_params: list[Tensor] = []
        self._aliases: list[Tensor] = []  # these keep the bound memory and layout if `param.data` is replaced
        self._group_params = [list(group["params"]) for group in groups]
        self._has_names = all("param_names" in group for group in groups)

        wide_options = read_optimizer_wide_options(groups)
        core_groups, entries, names = [], [], []
        for group_index, group in enumerate(groups):
            settings = validate_group(rule, group, group["params"])
            arrays: list[dtypes.Array | None] = []
            for param_index, param in enumerate(group["params"]):
                if not is_trainable(param, state):
                    self._frozen_params.append(param)
                    arrays.append(None)
                    continue
                names.append(get_param_name(group, group_index, param_index))
                check_parameter(rule, param, names[-1])
                entries.append(validate_entry(rule, settings, param, state.get(param, {}), names[-1]))
                self.params.append(param)
                self._aliases.append(get_local_tensor(param).detach())
                arrays.append(view_as_array(self._aliases[-1]))
            overrides = {
                name: value for name, value in read_settings(rule, group).items() if name not in wide_options
            }
            core_groups.append(Group(arrays, **overrides))
        self._is_distributed = any(map(is_distributed, self.params))
        self._addresses = list(map(_get_address, self._aliases))

        # The values last given to the core, by group. Fingerprints are kept only for mutable values.
        self._setting_names = [name for name in rule.defaults if name != "lr"]
        self._get_settings = itemgetter(*self._setting_names)
        self._lrs: list[object] = [None] * len(groups)
        self._settings = [self._get_settings(group) for group in groups]
        self._fingerprints = [
            get_fingerprint(values) if is_mutable(values) else None for values in self._settings
        ]

        buffers = list(map(_adopt_tensors, self._aliases, entries))
        initial_states = [
            InitialState(
                entry.step, entry.scalar_state, {name: array for name, (array, _) in adopted.items()}
            )
            for entry, adopted in zip(entries, buffers, strict=True)
        ]
        if is_partial:
            wide_options = {name: OPTION_DEFAULTS[name] for name in wide_options}
        self.optimizer = interface.create_optimizer_from_state(
            rule, core_groups, wide_options, initial_states
        )
        self.core = interface.get_state(self.optimizer)
        self.core.engine.use_openmp = True
        self.core.param_names = names
        self.mirror = StateMirror(rule, self.core, self.params, state, buffers)

    def copy_pending_ema_updates(self, previous: Binding) -> None:
        """Take over the previous binding's lazy EMA updates, which torch's `state` does not record."""
        previous_indices = {param: index for index, param in enumerate(previous.params)}
        for index, param in enumerate(self.params):
            if (previous_index := previous_indices.get(param)) is None:
                continue
            ema, previous_ema = (
                self.mirror.buffers[index].get(EMA),
                previous.mirror.buffers[previous_index].get(EMA),
            )
            if ema and previous_ema and ema.tensor is previous_ema.tensor:
                interface.copy_pending_ema_updates(previous.core, previous_index, self.core, index)

    def get_sparse_params(self) -> set[Tensor]:
        """Return the parameters that have been stepped by rows, whose EMA is updated lazily."""
        return {self.params[index] for index in self.core.lazy_ema.sparse_indices}

    def disable_lazy_ema(self, params: set[Tensor]) -> None:
        """Update the whole EMA of these parameters in every step, also where they have no gradient."""
        for index, param in enumerate(self.params):
            if param in params and EMA in self.core.arrays[index]:
                self.core.lazy_ema.track_view(index, self.core.arrays[index][EMA])

    def matches_params(self, groups: ParamGroups) -> bool:
        """Return whether the groups hold the same tensors in the same memory.

        If they do not, the core's arrays may point to freed memory, and the binding must not be used.
        """
        if len(groups) != len(self._group_params):
            return False
        for group, params in zip(groups, self._group_params, strict=False):
            if not are_identical(group["params"], params):
                return False
        local_params = list(map(get_local_tensor, self.params)) if self._is_distributed else self.params
        return (
            list(map(_get_address, local_params)) == self._addresses
            and all(map(_is_set_to, local_params, self._aliases))
            and not (self._frozen_params and any(param.grad is not None for param in self._frozen_params))
        )

    def set_lr(self, group_index: int, lr: object) -> None:
        """Give the core a group's learning rate, if that has changed."""
        if lr != self._lrs[group_index]:
            if "lr" not in self._rule.immutable_hyperparameters:  # torch's Rprop also ignores a later lr
                self.core.set_hyperparameters([group_index], {"lr": lr})
            self._lrs[group_index] = lr

    def sync_settings(self, groups: ParamGroups) -> None:
        """Give the core every changed hyperparameter and option, except `lr`."""
        for index, group in enumerate(groups):
            values, fingerprints = self._get_settings(group), self._fingerprints[index]
            if fingerprints is None:
                try:
                    if values == self._settings[index]:
                        continue
                except RuntimeError, ValueError:  # a new tensor or array has no truth value
                    pass
            elif get_fingerprint(values) == fingerprints:
                continue
            previous_values = fingerprints or self._settings[index]
            changes = {
                name: to_core_value(value)
                for name, value, previous in zip(self._setting_names, values, previous_values, strict=True)
                if get_fingerprint(value) != previous
            }
            if not changes.keys().isdisjoint(OPTIMIZER_WIDE_OPTIONS):
                for name, value in read_optimizer_wide_options(groups).items():
                    if self._is_partial:
                        self._rule.check_hyperparameter(name, value)
                        changes.pop(name, None)
            self.core.set_hyperparameters([index], changes)
            self._settings[index] = values
            self._fingerprints[index] = get_fingerprint(values) if is_mutable(values) else None
            self.mirror.publish_reallocated()

    def step(self, grad_scale: float, zero_grad: bool) -> None:
        """Update the parameters that have a gradient."""
        grads: list[list[Any]] = []
        stepped_params: list[Tensor] = []
        converted_params: list[Tensor] = []
        for group_index, params in enumerate(self._group_params):
            group_grads: list[Any] = []
            grads.append(group_grads)
            for param in params:
                grad = param.grad
                if grad is None:
                    group_grads.append(None)
                    continue
                stepped_params.append(param)
                if type(grad) is Tensor and not (grad.is_neg() or grad.is_conj()):
                    try:
                        group_grads.append(view_as_array(grad))
                        continue
                    except RuntimeError, ValueError:  # sparse or without storage; testing first is slower
                        pass
                group_grads.append(self._convert_gradient(param, group_index))
                converted_params.append(param)

        mirror = self.mirror
        shared_values = mirror.load_shared_counters() if mirror.shared_counters else None
        try:
            self.core.step(grads, grad_scale, zero_grad)
        except FloatingPointError as error:
            if not self._has_names:
                error.add_note(
                    "To get parameter names here, build the optimizer on model.named_parameters()."
                )
            raise
        finally:
            self.increment_versions(stepped_params)
            if shared_values:
                mirror.store_shared_counters(shared_values)
            if mirror.unpublished:
                mirror.publish_stepped()
            if converted_params:
                mirror.publish_reallocated()  # a sparse gradient can convert int8 state to bfloat16
                if zero_grad:
                    _clear_gradients(converted_params)

    def increment_versions(self, params: list[Tensor]) -> None:
        """Tell autograd that these parameters were modified in place."""
        increment_version([*params, *map(get_local_tensor, params)] if self._is_distributed else params)

    def _convert_gradient(self, param: Tensor, group_index: int) -> Any:
        """Return a gradient that cannot be viewed in place as an array, `RowGrad` or `ProductGrad`."""
        grad, settings = get_local_gradient(param), self.core.settings[group_index]
        if grad._is_zerotensor():  # autograd returns one for a constant derivative, and it has no storage
            grad = torch.zeros(grad.shape, dtype=grad.dtype)
        # With momentum, torch's SGD also moves the rows that a sparse gradient omits.
        moves_all_rows = issubclass(self._rule.optimizer_class, SGD) and settings.momentum
        lazy_rows = not moves_all_rows and self._rule.supports_row_updates(settings, tuple(param.shape))
        # For other rules the core would materialize a product on NumPy's threads, which compete with torch's.
        return to_core_gradient(grad, self._rule.is_elementwise, lazy_rows)


def _adopt_tensors(param: Tensor, entry: ValidatedEntry) -> dict[str, StateBuffer]:
    """Return real views of the entry's tensors. One with other strides than the parameter is copied first."""
    buffers = {}
    for name, tensor in entry.tensors.items():
        if tensor.dtype != torch.int8 and tensor.shape == param.shape and tensor.stride() != param.stride():
            tensor = torch.empty_like(param, dtype=tensor.dtype).copy_(tensor.detach())
        buffers[name] = StateBuffer(dtypes.view_as_real(view_as_array(tensor.detach(), STATE_DTYPES)), tensor)
    return buffers


def _clear_gradients(params: list[Tensor]) -> None:
    """Clear converted gradients. The core clears only a copy, or a sparse one's values and not its rows."""
    for param in params:
        grad = param.grad
        if grad is not None and not grad._is_zerotensor():
            with suppress(RuntimeError):  # a view cannot be detached in place, and has no graph of its own
                grad.detach_()
            grad.zero_()
