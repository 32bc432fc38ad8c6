"""The mutable state of a torch optimizer, and its step."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastopt._core import validation
from fastopt._core.rule import evaluate_lr
from fastopt._core.slots import EMA
from fastopt._kernels.engine.engine import compute_clip_factor
from fastopt._optimizer.interface import RuleDescription, get_rule_attributes
from fastopt._optimizer.optimizer import Optimizer
from fastopt.schedules import Schedule
from fastopt.torch._binding import Binding
from fastopt.torch._diagnostics import get_diagnostics_function
from fastopt.torch._groups import ParamGroups, read_optimizer_wide_options, to_core_value
from fastopt.torch._schedules import POSITION, SCHEDULE, ScheduleFunction, ScheduleTracker
from fastopt.torch._sharding import ProcessGroups, compute_global_norm, is_sharded
from fastopt.torch._state_entries import TorchState, is_trainable


class Driver:
    """Owns everything that changes in a torch optimizer. Hold `lock` while using it.

    The wrappers of Lightning and Fabric inherit from the optimizer's class, and forward only the attributes
    that they lack. With all values in this one object, a wrapper and its optimizer cannot disagree.

    Attributes:
        is_state_exposed: Whether the user has accessed `state`. Until then it needs no check for edits, which
            takes a quarter of a small step.
        binding: The core optimizer of the last step. It may be out of date; see `get_binding`.
        rule_attributes: What the rule keeps outside of its state, for the next binding and for pickles.
    """

    def __init__(self, rule: RuleDescription) -> None:
        self.rule = rule
        self.lock = threading.RLock()
        self.defaults: dict[str, Any] = {}
        self.groups: ParamGroups = []
        self.state: TorchState = defaultdict(dict)
        self.is_state_exposed = True
        self.step_count = self.skipped_steps = 0
        self.grad_norm: float | None = None
        self.binding: Binding | None = None
        self.schedules = ScheduleTracker()
        self._compute_diagnostics = get_diagnostics_function(rule)
        self.rule_attributes: dict[str, object] = {}
        self._exposed_ema_params: set[Tensor] = set()  # the user may hold their live EMA
        self._zero_process_groups: ProcessGroups = ()
        self._is_partial = False  # other ranks hold the rest of the model

    def set_zero_process_group(self, process_group: torch.distributed.ProcessGroup) -> None:
        """Declare that the other ranks of this process group optimize the model's other parameters."""
        if self.rule.has_joint_state:
            raise TypeError(f"{self.rule.name} sums over all parameters, so ZeRO cannot split them by rank")
        self._zero_process_groups, self.binding = (process_group,), None

    def complete_groups(self) -> None:
        """Add missing entries to the groups, which a wrapper may have replaced with torch's own."""
        for group in self.groups:
            for name, default in self.rule.defaults.items():
                group.setdefault(name, self.defaults.get(name, default))
            if self._compute_diagnostics:
                for name, value in self._compute_diagnostics(self.rule, group, None, self.step_count).items():
                    group.setdefault(name, value)

    def list_params(self) -> list[Tensor]:
        return [param for group in self.groups for param in group["params"]]

    def read_schedules(self) -> list[ScheduleFunction | None]:
        """Return the schedule of each group, or None where `lr` is a number."""
        return [
            self.schedules.sync_schedule(index, group, self.step_count)
            for index, group in enumerate(self.groups)
        ]

    def set_step_count(self, step_count: int) -> None:
        """Set the step count, and move the schedules to it."""
        for index, (group, schedule) in enumerate(zip(self.groups, self.read_schedules(), strict=True)):
            if schedule is not None:
                self.schedules.write_schedule(
                    index, group, schedule, step_count, evaluate_lr(schedule, step_count)
                )
        self.step_count = step_count

    def is_binding_current(self) -> bool:
        binding = self.binding
        return (
            binding is not None
            and binding.matches_params(self.groups)
            and (not self.is_state_exposed or binding.mirror.matches_state(self.state))
        )

    def get_binding(self) -> Binding | None:
        """Return a binding of the current groups and state, or None if every parameter is frozen."""
        if not self.is_binding_current():
            self._rebind()
        if self.binding is not None:
            try:
                self.binding.sync_settings(self.groups)
            except KeyError:
                self.complete_groups()
                self.binding.sync_settings(self.groups)
        return self.binding

    def _rebind(self) -> None:
        self.complete_groups()
        params, previous = self.list_params(), self.binding
        self._is_partial = bool(self._zero_process_groups) or any(map(is_sharded, params))
        # The state may have been replaced, as by ZeRO's load_state_dict, so the step count is derived again.
        step_counts = [
            group[POSITION][0]
            for group, schedule in zip(self.groups, self.read_schedules(), strict=True)
            if schedule is not None
        ]
        if any(is_trainable(param, self.state) for param in params):
            with torch.inference_mode(False):
                binding = Binding(self.rule, self.groups, self.state, self._is_partial)
            vars(binding.optimizer).update(self.rule_attributes)
            if previous is not None:
                binding.copy_pending_ema_updates(previous)
            self._exposed_ema_params.intersection_update(params)
            binding.disable_lazy_ema(self._exposed_ema_params)
            self.binding = binding
            step_counts = step_counts or [self.step_count, int(binding.core.engine.steps.max())]
        else:
            self.binding = None
        self.step_count = max(step_counts, default=self.step_count)

    def has_pending_updates(self) -> bool:
        """Return whether an EMA is behind because steps have omitted its parameter or some of its rows."""
        return self.binding is not None and self.binding.core.engine.has_pending_ema

    def flush_pending_updates(self) -> None:
        if self.has_pending_updates() and (binding := self.get_binding()):
            binding.core.flush_pending_updates()

    def get_ema_params(self) -> list[Tensor]:
        """Return each parameter's EMA: a live tensor that stays current, or a copy for a sparse parameter."""
        self.flush_pending_updates()
        self.is_state_exposed = True
        sparse_params = self.binding.get_sparse_params() if self.binding else set()
        emas, newly_exposed = [], set()
        for group in self.groups:
            for param in group["params"]:
                ema = None if group.get("ema_decay") is None else self.state.get(param, {}).get(EMA)
                if ema is None:
                    ema = param
                elif param in sparse_params:
                    ema = ema.clone()
                elif param not in self._exposed_ema_params:
                    newly_exposed.add(param)
                emas.append(ema)
        self._exposed_ema_params |= newly_exposed
        if self.binding and newly_exposed:
            self.binding.disable_lazy_ema(newly_exposed)
        return emas

    def switch_mode(self, switch: Callable[[Optimizer], None]) -> None:
        """Call the core optimizer's `train` or `eval`."""
        with self.lock:
            if binding := self.get_binding():
                switch(binding.optimizer)
                self.rule_attributes = get_rule_attributes(binding.optimizer)
                binding.increment_versions(binding.params)
                binding.mirror.publish_reallocated()

    def step(self, grad_scale: float = 1.0, zero_grad: bool = False) -> None:
        with self.lock:
            binding = self.get_binding()
            if binding is not None and binding.mirror.shared_counters:
                self.step_count = max(self.step_count, binding.mirror.get_shared_step_count())
            scheduled_groups = []
            for index, group in enumerate(self.groups):
                lr = group["lr"]
                if type(lr) is not float or SCHEDULE in group:
                    schedule = self.schedules.sync_schedule(index, group, self.step_count)
                    if schedule is None:
                        lr = self.rule.check_hyperparameter("lr", to_core_value(lr))
                    else:
                        lr = evaluate_lr(schedule, self.step_count)
                        self.schedules.write_schedule(index, group, schedule, self.step_count, lr)
                        scheduled_groups.append((index, group, schedule))
                if binding is not None:
                    binding.set_lr(index, lr)
            try:
                self._update_params(binding, grad_scale, zero_grad)
            finally:
                if self._compute_diagnostics and binding is not None:
                    for group in self.groups:
                        group.update(
                            self._compute_diagnostics(self.rule, group, binding.core, self.step_count)
                        )
                for index, group, schedule in scheduled_groups:
                    # A user's function may be undefined after the last step, so it is not evaluated ahead.
                    lr = (
                        evaluate_lr(schedule, self.step_count)
                        if isinstance(schedule, Schedule)
                        else group["lr"]
                    )
                    self.schedules.write_schedule(index, group, schedule, self.step_count, lr)

    def _update_params(self, binding: Binding | None, grad_scale: float, zero_grad: bool) -> None:
        if self._is_partial:
            clipped_scale = self._clip_across_ranks(grad_scale, zero_grad)
            if clipped_scale is None:
                return
            grad_scale = clipped_scale
        if binding is None:
            self.step_count += 1
            return
        engine = binding.core.engine
        counts = engine.counts
        counts[0], counts[1] = self.step_count, self.skipped_steps
        try:
            binding.step(grad_scale, zero_grad)
        finally:
            self.step_count, self.skipped_steps = counts.tolist()
            if not self._is_partial:
                self.grad_norm = engine.grad_norm

    def _clip_across_ranks(self, grad_scale: float, zero_grad: bool) -> float | None:
        """Apply `clip_norm` and `nonfinite` over all ranks. Return the new `grad_scale`, or None to skip."""
        options = read_optimizer_wide_options(self.groups)
        clip_norm, skips_nonfinite = options["clip_norm"], options["nonfinite"] == "skip"
        self.grad_norm = None
        if clip_norm is None and not skips_nonfinite:
            return grad_scale
        grad_scale = validation.check_finite("grad_scale", grad_scale)
        params = self.list_params()
        self.grad_norm = compute_global_norm(params, self._zero_process_groups) * abs(grad_scale)
        if math.isfinite(self.grad_norm):
            return grad_scale * compute_clip_factor(clip_norm or math.inf, self.grad_norm)
        for param in params if zero_grad else ():
            if param.grad is not None and not param.grad._is_zerotensor():
                param.grad.detach().zero_()
        if not skips_nonfinite:
            raise FloatingPointError(
                "a gradient on some rank is NaN, infinite or too large to square; nothing was updated"
            )
        self.skipped_steps += 1
        return None
