"""The arrays of an optimizer, and their registration with its compiled engine."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fastopt import _kernels
from fastopt._core import dtypes
from fastopt._core.bounds import round_bounds_inward
from fastopt._core.dtypes import COMPENSATION, Array
from fastopt._core.options import Settings
from fastopt._core.rule import Rule, get_per_element_options
from fastopt._core.slots import Arrays, ArraysByParam, Call, Slots
from fastopt._core.tree import Tree
from fastopt._kernels.engine.engine import Engine, commit_calls


class Buffers:
    """The part of `State` that a running step needs: the parameters, their state arrays and the engine.

    Attributes:
        rule: The optimizer's class.
        tree: The parameters, with their paths and groups.
        settings: The hyperparameters of each group. Modify them through `State.change`.
        arrays: Each parameter's state arrays as stored; `dtypes.decode_slot` returns their values.
        operands: For each parameter, the arrays that a step uses: enabled slots and per-element options.
        slots: Allocates the state arrays.
        engine: Runs the steps and owns the counters.
        param_names: The names of the parameters in a FloatingPointError, if not `params` and their paths.
    """

    def __init__(self, rule: type[Rule], tree: Tree) -> None:
        for array, path in zip(tree.arrays, tree.paths, strict=True):
            if array.dtype.kind == "c" and not rule._supports_complex:
                raise TypeError(f"params{path} is complex, and {rule.__name__} works on real matrices")
        self.rule, self.tree = rule, tree
        self.settings = [Settings() for _ in tree.overrides]
        self.arrays: list[Arrays] = [{} for _ in tree.arrays]
        self.operands: list[Arrays] = [{} for _ in tree.arrays]
        self.slots = Slots(rule)
        self.param_names: Sequence[str] | None = None
        self.engine = Engine(
            len(tree.arrays),
            len(tree.overrides),
            _kernels.load("step").ADDRESSES,
            rule._get_kernel(),
            getattr(rule, "_compute_scalars", None),
            tuple(rule._scalar_state),
        )
        self.engine.scalar_state[:] = list(rule._scalar_state.values())
        self.engine.set_containers(tree.root, tree.get_watches())
        commit_calls([self._prepare_parameter(tree, index) for index in range(len(tree.arrays))])

    def get_param_settings(self, index: int) -> Settings:
        """Return the settings of the group that a parameter belongs to."""
        return self.settings[self.tree.group_indices[index]]

    def get_param_values(self, index: int, rows: Any = ...) -> Array:
        """Return a parameter's real values in the compute dtype: a view, or a copy of a 16-bit parameter."""
        compensation = self.arrays[index].get(COMPENSATION)
        return dtypes.decode_array(
            self.tree.real_views[index][rows], None if compensation is None else compensation[rows]
        )

    def sync_replaced_params(self) -> None:
        """Switch to the arrays that the user has assigned into the parameters' containers."""
        if self.engine.has_replaced_params():
            self.set_tree(self.tree.with_replacements())

    def set_tree(self, tree: Tree) -> None:
        """Switch to a tree with the same paths, shapes, dtypes and groups, keeping all state."""
        engine = self.engine
        engine.check_not_stepping()
        calls: list[Call] = [(setattr, self, "tree", tree)]
        for index, array in enumerate(tree.arrays):
            is_replaced = array is not self.tree.arrays[index]
            if is_replaced and engine.shared:
                raise RuntimeError(
                    f"params{tree.paths[index]} was replaced, but other processes train the previous array; "
                    "restore that array, and assign values to it with [...] ="
                )
            if is_replaced or not engine.is_layout_unchanged(index):
                calls.append(self._prepare_parameter(tree, index))
                calls.append((engine.set_operands, index, self.operands[index]))
        tree.write_pending_replacements()
        commit_calls([(engine.set_containers, tree.root, tree.get_watches()), *calls])

    def widen_state(self, index: int) -> None:
        """Convert a parameter's int8 state to bfloat16, so that rows that shared a block can step alone."""
        arrays = self.arrays[index]
        source = {name: dtypes.decode_slot(arrays, name) for name in self.slots.get_names(arrays)}
        commit_calls(self._prepare_arrays({index: self.get_param_settings(index)}, {index: source}, {index}))

    def _prepare_parameter(self, tree: Tree, index: int) -> Call:
        array, real_view = tree.arrays[index], tree.real_views[index]
        return (
            self.engine.set_parameter,
            index,
            array,
            real_view,
            tree.paths[index],
            tree.group_indices[index],
        )

    def _prepare_arrays(
        self,
        settings_by_param: Mapping[int, Settings],
        sources: ArraysByParam,
        widened_indices: Collection[int],
        param_values: Sequence[Array] | None = None,
    ) -> list[Call]:
        """Return the calls that install the result of `Slots.prepare_arrays`."""
        arrays, calls = self.slots.prepare_arrays(
            self.tree, self.arrays, settings_by_param, sources, widened_indices, param_values
        )
        options: dict[tuple[int, np.dtype[Any]], Arrays] = {}  # Shared by a group's parameters of one dtype.
        for index, settings in settings_by_param.items():
            operands = self.slots.select_enabled(settings, self.tree.real_views[index], arrays[index])
            dtype = self.tree.real_views[index].dtype
            if (id(settings), dtype) not in options:
                options[id(settings), dtype] = _cast_per_element_options(settings, dtype)
            for name, option in options[id(settings), dtype].items():
                operands[name] = self._broadcast_option(index, name, option)
            calls += [
                (self.engine.set_operands, index, operands),
                (self.arrays.__setitem__, index, arrays[index]),
                (self.operands.__setitem__, index, operands),
            ]
        return calls

    def _broadcast_option(self, index: int, name: str, option: Array) -> Array:
        """Return a per-element option as a view with the shape of the parameter's real view."""
        param = self.tree.arrays[index]
        try:
            view = np.broadcast_to(option, param.shape)
        except ValueError:
            raise ValueError(
                f"{'lr_scale' if name == 'lr_scale' else 'bounds'} has shape {option.shape}, which does not "
                f"fit params{self.tree.paths[index]} of shape {param.shape}; set it in a Group of that array"
            ) from None
        return np.broadcast_to(view[..., None], (*param.shape, 2)) if param.dtype.kind == "c" else view


def _cast_per_element_options(settings: Settings, param_dtype: np.dtype[Any]) -> Arrays:
    options = get_per_element_options(settings)
    if settings.bounds and dtypes.is_16_bit(param_dtype):
        options |= round_bounds_inward(settings, param_dtype)
    dtype = dtypes.get_compute_dtype(param_dtype)
    with np.errstate(over="ignore"):
        return {name: option.astype(dtype, copy=False) for name, option in options.items()}
