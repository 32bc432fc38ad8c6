"""The mutable state of an optimizer: hyperparameter changes, snapshots and restoration.

Each change is first validated and prepared as a list of calls, and then applied by `commit_calls`. It is
therefore atomic, even if a signal handler raises an exception.
"""

import os
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastopt._core import dtypes, validation
from fastopt._core.bounds import check_bounds_representable
from fastopt._core.buffers import Buffers
from fastopt._core.callbacks import EngineCallbacks
from fastopt._core.dtypes import COMPENSATION, Array
from fastopt._core.ema import LazyEma
from fastopt._core.options import Settings, check_group_overrides
from fastopt._core.rule import Rule
from fastopt._core.slots import EMA, Arrays, ArraysByParam, Call
from fastopt._core.tree import Tree
from fastopt._kernels.engine.engine import commit_calls, copy_if_changed


class StateContents(NamedTuple):
    """Everything that changes in an optimizer.

    Attributes:
        settings: The hyperparameters of each group.
        arrays: The state arrays of each parameter.
        counts: The numbers of steps taken and skipped, int64 of shape (2,).
        steps: Each parameter's step count, int64 of shape (param_count,).
        scalar_state: float64 of shape (param_count, len(rule._scalar_state)).
        values: The values of the parameters, or None to leave them unchanged.
    """

    settings: list[Settings]
    arrays: list[Arrays]
    counts: Array
    steps: Array
    scalar_state: Array
    values: list[Array] | None = None


class State(Buffers):
    """The interface through which the rest of the package reads and changes an optimizer.

    Attributes:
        lock: Must be held around any use other than `step` and `change`, which take it themselves.
        defaults: The hyperparameters of a group that overrides none.
        group_members: The parameter indices of each group.
        has_float32: Whether each group has a parameter that is updated in float32.
        lazy_ema: The deferred EMA updates.
    """

    def __init__(self, rule: type[Rule], tree: Tree) -> None:
        super().__init__(rule, tree)
        self.lock = threading.RLock()
        self.defaults = dict(rule._defaults)
        self.group_members: list[list[int]] = [[] for _ in tree.overrides]
        for index, group in enumerate(tree.group_indices):
            self.group_members[group].append(index)
        self.has_float32 = [
            any(dtypes.get_compute_dtype(tree.arrays[index].dtype) == np.float32 for index in members)
            for members in self.group_members
        ]
        self.lazy_ema = LazyEma(len(tree.arrays))
        self._connect_engine(self)
        _live_states.add(self)

    def initialize(self, hyperparameters: Mapping[str, Any]) -> None:
        """Validate each group's settings and allocate the state. Arrays already in `arrays` are kept."""
        self.defaults |= hyperparameters
        settings_by_group = {
            group: self.rule._validate_settings(
                {}, self.defaults | check_group_overrides(overrides), self.has_float32[group]
            )
            for group, overrides in enumerate(self.tree.overrides)
        }
        for group, settings in settings_by_group.items():
            self._check_bounds(group, settings)
        new_emas = [index for index, arrays in enumerate(self.arrays) if EMA not in arrays]
        commit_calls(self._prepare_groups(settings_by_group, self.arrays))
        self.lazy_ema.mark_unstarted(self, new_emas)

    def step(self, grads: Any, grad_scale: float = 1.0, zero_grad: bool = False) -> None:
        self.engine.step(grads, grad_scale, zero_grad)

    def set_hyperparameters(self, groups: Sequence[int], changes: Mapping[str, Any]) -> None:
        """Validate and set hyperparameters of some groups."""
        with self.lock:
            # The learning rate has a fast path, since it is often set on every step and affects no array.
            if len(changes) == 1 and "lr" in changes and "lr" not in self.rule._immutable_hyperparameters:
                lr = validation.check_lr("lr", changes["lr"])
                for group in groups:
                    self.settings[group].lr = lr
                    self.engine.set_lr(group, lr)
            else:
                self._change_settings(groups, changes)
            if len(groups) == len(self.settings):
                self.defaults.update(changes)

    def _change_settings(self, groups: Sequence[int], changes: Mapping[str, Any]) -> None:
        calls: list[Call] = []
        reallocated: dict[int, Settings] = {}
        sources: dict[int, Arrays] = {}
        for group in groups:
            old = self.settings[group]
            new = self.rule._validate_settings(vars(old), changes, self.has_float32[group])
            for name in self.rule._immutable_hyperparameters:
                if getattr(old, name) != getattr(new, name):
                    raise ValueError(
                        f"{name} shapes the optimizer's state; set it when you build the optimizer"
                    )
            if "bounds" in changes:
                self._check_bounds(group, new)
            if self._has_same_operands(group, new):
                calls += self._prepare_settings(group, new)
            else:
                reallocated[group] = new
        if reallocated:
            self.flush_pending_updates()
            indices = [index for group in reallocated for index in self.group_members[group]]
            sources = {index: dict(self.arrays[index]) for index in indices}
            for index in indices:
                # A disabled EMA is out of date, so it restarts from the parameter.
                if self.get_param_settings(index).ema_decay is None:
                    sources[index].pop(EMA, None)
            calls += self._prepare_groups(reallocated, sources, keep_widened="state_dtype" not in changes)
        commit_calls(calls)
        self.lazy_ema.mark_unstarted(self, [index for index, arrays in sources.items() if EMA not in arrays])

    def _check_bounds(self, group: int, settings: Settings) -> None:
        for dtype in {self.tree.arrays[index].dtype for index in self.group_members[group]}:
            check_bounds_representable(settings, dtype)

    def _has_same_operands(self, group: int, settings: Settings) -> bool:
        old = self.settings[group]
        return self.slots.get_layout_key(settings) == self.slots.get_layout_key(old) and (
            settings.bounds is old.bounds  # Even scalar bounds are operands of a 16-bit parameter.
            or all(self.tree.arrays[index].itemsize > 2 for index in self.group_members[group])
        )

    def flush_pending_updates(self, indices: Sequence[int] | None = None) -> None:
        """Pick up replaced parameters and update the EMAs, or those at `indices`. Call it before any read."""
        self.sync_replaced_params()
        if self.engine.has_pending_ema:
            indices = range(len(self.arrays)) if indices is None else indices
            self.engine.check_parameters(indices)
            self.lazy_ema.flush(self, indices)

    def get_contents(self) -> StateContents:
        """Return the live arrays, counters and parameters."""
        self.flush_pending_updates()
        engine = self.engine
        return StateContents(
            self.settings, self.arrays, engine.counts, engine.steps, engine.scalar_state, self.tree.arrays
        )

    def copy(self, into: StateContents | None = None) -> StateContents:
        """Return a copy of `get_contents()`, reusing the matching arrays of the earlier copy `into`."""
        live = self.get_contents()
        self.engine.check_parameters(range(len(self.arrays)))
        if into is None or len(into.arrays) != len(live.arrays):
            into = live._replace(arrays=[{} for _ in live.arrays], values=None)
        calls: list[Call] = []

        def prepare_copy(source: Array, target: Array | None) -> Array:
            if target is None or (target.shape, target.dtype) != (source.shape, source.dtype):
                target = np.zeros(source.shape, source.dtype, "F" if source.flags.fnc else "C")
            calls.append((copy_if_changed, target, source))
            return target

        value_targets: Iterable[Array | None] = into.values or [None] * len(live.arrays)
        contents = StateContents(
            [Settings(**vars(settings)) for settings in live.settings],
            [
                {name: prepare_copy(array, targets.get(name)) for name, array in arrays.items()}
                for arrays, targets in zip(live.arrays, into.arrays, strict=True)
            ],
            live.counts.copy(),
            live.steps.copy(),
            live.scalar_state.copy(),
            list(map(prepare_copy, self.tree.arrays, value_targets)),
        )
        commit_calls(calls)
        return contents

    def restore(self, contents: StateContents, extra_calls: Iterable[Call] = ()) -> None:
        """Copy in validated `contents`, and run `extra_calls` in the same commit.

        A missing array gets its initial value, and an array in another format is converted.
        """
        self.sync_replaced_params()
        engine = self.engine
        engine.check_parameters(range(len(self.arrays)), writing=contents.values is not None)
        settings = {group: Settings(**vars(settings)) for group, settings in enumerate(contents.settings)}
        calls = self._prepare_groups(settings, contents.arrays, param_values=contents.values)
        copies = [
            (engine.counts, contents.counts),
            (engine.steps, contents.steps),
            (engine.scalar_state, contents.scalar_state),
        ]
        if contents.values is not None:
            copies += zip(self.tree.arrays, contents.values, strict=True)
        calls += [
            (copy_if_changed, target, np.broadcast_to(source, target.shape).astype(target.dtype, copy=False))
            for target, source in copies
        ]
        calls += [*self.lazy_ema.prepare_reset(), (self.lazy_ema.unstarted_checksums.clear,)]
        missing_emas = [index for index, arrays in enumerate(contents.arrays) if EMA not in arrays]
        commit_calls([*calls, (setattr, engine, "grad_norm", None), *extra_calls])
        self.lazy_ema.mark_unstarted(self, missing_emas)
        if not engine.step_count:  # A stored EMA that differs from its parameter was set by the user.
            self.lazy_ema.mark_unstarted(self, filter(self._is_ema_equal_to_param, range(len(self.arrays))))

    def _is_ema_equal_to_param(self, index: int) -> bool:
        ema = self.operands[index].get(EMA)
        return ema is not None and np.array_equal(ema, self.get_param_values(index), equal_nan=True)

    def reset(self) -> None:
        """Reinitialize the state and counters. Compensation terms stay, as part of the parameters' values."""
        compensations = [
            {COMPENSATION: arrays[COMPENSATION]} if COMPENSATION in arrays else {} for arrays in self.arrays
        ]
        zero, scalar_state = np.zeros((), np.int64), np.array(list(self.rule._scalar_state.values()))
        self.restore(StateContents(self.settings, compensations, zero, zero, scalar_state))

    def replace_with(self, other: State) -> None:
        """Take over everything but the lock and the defaults from `other`, which must not be used again."""
        other.engine.use_openmp = self.engine.use_openmp
        self._connect_engine(other)
        attributes = {name: value for name, value in vars(other).items() if name not in ("lock", "defaults")}
        commit_calls([(setattr, self.engine, "successor", other.engine), (vars(self).update, attributes)])

    def _connect_engine(self, owner: State) -> None:
        """Make the engine of `owner` call back into this state."""
        # The weak proxy avoids a reference cycle, so that reference counting frees the state's memory.
        owner.engine.set_callbacks(EngineCallbacks(weakref.proxy(self), owner.lazy_ema), self.lock)

    def _prepare_groups(
        self,
        settings_by_group: Mapping[int, Settings],
        sources: ArraysByParam,
        keep_widened: bool = True,
        param_values: Sequence[Array] | None = None,
    ) -> list[Call]:
        """Return the calls that give groups these settings, and state arrays with the values of `sources`."""
        self.engine.check_not_stepping()
        settings_by_param = {
            index: settings
            for group, settings in settings_by_group.items()
            for index in self.group_members[group]
        }
        self.engine.check_parameters(settings_by_param)
        widened_indices = {
            index for index in settings_by_param if keep_widened and self.slots.has_bfloat16(sources[index])
        }
        calls = self._prepare_arrays(settings_by_param, sources, widened_indices, param_values)
        for group, settings in settings_by_group.items():
            calls += self._prepare_settings(group, settings)
        return calls

    def _prepare_settings(self, group: int, settings: Settings) -> list[Call]:
        return [
            (self.engine.configure_group, group, settings, self.rule._compute_all_constants(settings)),
            (self.settings.__setitem__, group, settings),
        ]


_live_states: weakref.WeakSet[State] = weakref.WeakSet()


def _reset_locks_after_fork() -> None:
    # A thread of the parent may have held a lock, and the child has no such thread to release it.
    for state in _live_states:
        state.lock = threading.RLock()
        state._connect_engine(state)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks_after_fork)
