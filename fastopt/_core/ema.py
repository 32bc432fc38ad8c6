"""The EMA updates that happen outside the update pass.

An EMA starts from the values that its parameter has at the next step, so weights can be loaded after the
optimizer is built. Until then it follows the parameter, unless the user has written other values into it.

The EMA of an element that a step skips must keep approaching that element. Since the element is constant
meanwhile, any number of missed updates can be applied at once, when the element is next stepped or the EMA is
read. This keeps the cost of a sparse step proportional to its rows. Updates are not deferred while the user
holds a view of the EMA, which would otherwise go stale.
"""

import math
import weakref
import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from fastopt import _kernels
from fastopt._core.buffers import Buffers
from fastopt._core.dtypes import Array
from fastopt._core.gradients import ConvertedGrad, get_lazy_rows
from fastopt._core.slots import EMA, Call
from fastopt._kernels.engine.engine import commit_calls, copy_if_changed

FLUSH_CHUNK_SIZE = 2**18  # Elements. This bounds the temporary memory for a large table.


class LazyEma:
    """Tracks the missed EMA updates as an age: the sum of `-log(ema_decay)` over the missed steps.

    Attributes:
        ages: Each parameter's age since its last flush, float64 of shape (param_count,).
        row_ages: For each parameter that was stepped by rows, its age at each row's last update, float64 of
            shape (row_count,).
        unstarted_checksums: The CRC-32 of each EMA that awaits its first step, which detects user edits.
        sparse_indices: The parameters that have been stepped by a lazy `RowGrad`.
    """

    def __init__(self, param_count: int) -> None:
        self.ages = np.zeros(param_count)
        self.row_ages: dict[int, Array] = {}
        self.unstarted_checksums: dict[int, int] = {}
        self.sparse_indices: set[int] = set()
        self._views: dict[int, list[weakref.ref[Array]]] = {}

    def mark_unstarted(self, buffers: Buffers, indices: Iterable[int]) -> None:
        """Make these EMAs follow their parameters until the next step."""
        for index in indices:
            if (ema := buffers.operands[index].get(EMA)) is not None:
                buffers.engine.has_pending_ema = True
                self.unstarted_checksums[index] = _compute_checksum(ema)

    def read(self, buffers: Buffers, index: int) -> Array:
        """Return a flushed EMA for the user: a view that stays current, or a read-only copy.

        A parameter that is stepped by rows gets the copy, since a view would make each step update all rows.
        """
        ema = buffers.arrays[index][EMA]
        if index in self.sparse_indices:
            snapshot = ema.copy("K")
            snapshot.flags.writeable = False
            return snapshot
        # The memoryview ends NumPy's chain of bases, so every slice of `view` keeps `view` itself alive.
        view = np.asarray(memoryview(ema))
        self.track_view(index, view)
        return view.view(type(ema))  # An array in shared memory is pickled by its subclass.

    def track_view(self, index: int, view: Array) -> None:
        """Apply this parameter's EMA updates after each step for as long as `view` is alive."""
        views = [reference for reference in self._views.get(index, ()) if reference() is not None]
        self._views[index] = [*views, weakref.ref(view)]

    def update_before_step(self, buffers: Buffers, grads: Sequence[ConvertedGrad]) -> None:
        """Start new EMAs, and apply the missed updates of the elements that the step will change."""
        for index in list(self.unstarted_checksums):
            self._follow_param(buffers, index)
        for index in np.flatnonzero(self.ages).tolist():
            if (rows := get_lazy_rows(grads[index])) is not None:
                self._update_rows(buffers, index, np.unique(rows))
            elif grads[index] is not None:
                self._flush_param(buffers, index)

    def update_after_step(self, buffers: Buffers, grads: Sequence[ConvertedGrad]) -> None:
        """Record the updates that the step has skipped."""
        self.unstarted_checksums.clear()
        for index, grad in enumerate(grads):
            rows = get_lazy_rows(grad)
            if grad is not None and rows is None:
                continue
            if (decay := buffers.get_param_settings(index).ema_decay) is not None:
                self.ages[index] -= math.log(max(decay, 1e-30))
                if rows is not None:
                    self._get_row_ages(buffers, index)[rows] = self.ages[index]
                    self.sparse_indices.add(index)
                if any(reference() is not None for reference in self._views.get(index, ())):
                    self._flush_param(buffers, index)
        buffers.engine.has_pending_ema = buffers.engine.shared or bool(self.ages.any())

    def flush(self, buffers: Buffers, indices: Iterable[int]) -> None:
        """Bring the EMAs of these parameters up to date."""
        for index in indices:
            if index in self.unstarted_checksums:
                self._follow_param(buffers, index)
            if self.ages[index]:
                self._flush_param(buffers, index)
        buffers.engine.has_pending_ema = buffers.engine.shared or bool(
            self.unstarted_checksums or self.ages.any()
        )

    def prepare_reset(self, *indices: int) -> list[Call]:
        """Return the calls that mark these parameters, or all, as having no missed updates."""
        ages = [self.ages[index, ...] for index in indices] or [self.ages]
        row_ages = [self.row_ages[index] for index in indices or self.row_ages if index in self.row_ages]
        return [(copy_if_changed, array, np.zeros(())) for array in ages + row_ages]

    def _follow_param(self, buffers: Buffers, index: int) -> None:
        """Copy the parameter into an unstarted EMA, unless that has been edited or disabled."""
        ema = buffers.operands[index].get(EMA)
        if ema is None or _compute_checksum(ema) != self.unstarted_checksums[index]:
            del self.unstarted_checksums[index]
        else:
            copy_if_changed(ema, buffers.get_param_values(index))
            self.unstarted_checksums[index] = _compute_checksum(ema)

    def _get_row_ages(self, buffers: Buffers, index: int) -> Array:
        if index not in self.row_ages:
            self.row_ages[index] = np.zeros(len(buffers.tree.arrays[index]))
        return self.row_ages[index]

    def _flush_param(self, buffers: Buffers, index: int) -> None:
        ema = buffers.arrays[index][EMA]
        if index not in self.row_ages:
            self._update_rows(buffers, index, None)
        elif ema.size:
            if buffers.engine.shared and self.row_ages[index].any():  # Another process steps it by rows.
                self.sparse_indices.add(index)
            chunk_rows = FLUSH_CHUNK_SIZE * len(ema) // ema.size + 1
            for start in range(0, len(ema), chunk_rows):
                self._update_rows(buffers, index, slice(start, start + chunk_rows))
        commit_calls(self.prepare_reset(index))

    def _update_rows(self, buffers: Buffers, index: int, rows: Array | slice | None) -> None:
        """Apply the missed updates of distinct `rows`. None treats the whole array as one row."""
        ema, age = buffers.arrays[index][EMA], self.ages[index]
        mark_updated: Call
        if rows is None:
            last_ages, mark_updated = np.zeros(1), (self.ages.__setitem__, index, 0.0)
        else:
            row_ages = self._get_row_ages(buffers, index)
            last_ages, mark_updated = row_ages[rows], (row_ages.__setitem__, rows, age)
        # The clip matters in shared memory, where another process may have just reset the age.
        rates = (-np.expm1(last_ages - age)).clip(0)
        updated = ema[rows].copy()
        if updated.size:
            values = np.require(buffers.get_param_values(index, rows), requirements=["C", "A"]).reshape(
                len(rates), -1
            )
            _kernels.load("step").update_ema_rows(
                updated.reshape(len(rates), -1), values, rates, buffers.engine.step_count
            )
            commit_calls([(ema.__setitem__, rows, updated), mark_updated])


def _compute_checksum(array: Array) -> int:
    return zlib.crc32(array.ravel("K").data)
