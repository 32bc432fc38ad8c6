"""An in-memory copy of an optimizer's parameters and state, from which `fit` restores the best epoch."""

from fastopt._core.state import StateContents
from fastopt._optimizer.interface import get_state
from fastopt._optimizer.optimizer import Optimizer
from fastopt._serialization.schedule_records import deserialize_schedules, serialize_schedules


class StateSnapshot:
    """A copy of the parameters, state arrays, counters, hyperparameters and schedules of `optimizer`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._structure = _get_structure(optimizer)
        self._contents: StateContents | None = None

    def is_compatible(self, optimizer: Optimizer) -> bool:
        """Return whether `optimizer` is the one copied, and `rebind` has not changed its structure."""
        return optimizer is self.optimizer and _get_structure(optimizer) == self._structure

    def capture_state(self) -> None:
        """Copy the optimizer's current values, reusing the buffers of the previous capture."""
        state = get_state(self.optimizer)
        with state.lock:
            self._schedule_records = serialize_schedules([settings.lr for settings in state.settings])
            self._contents = state.copy(into=self._contents)

    def restore_state(self) -> None:
        """Write the captured values back into the optimizer, atomically."""
        assert self._contents is not None
        state = get_state(self.optimizer)
        with state.lock:
            learning_rates, restore_schedules = deserialize_schedules(
                self._schedule_records, [settings.lr for settings in state.settings]
            )
            for settings, lr in zip(self._contents.settings, learning_rates, strict=True):
                settings.lr = lr
            state.restore(self._contents, [(restore_schedules,)])


def _get_structure(optimizer: Optimizer) -> object:
    """Return a comparable description of everything that `rebind` can change."""
    tree = get_state(optimizer).tree
    shapes_and_dtypes = [(param.shape, param.dtype) for param in tree.arrays]
    return tree.paths, tree.group_indices, len(optimizer.groups), shapes_and_dtypes
