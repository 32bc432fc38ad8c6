"""Tracking of the best epoch of a history, across any number of `fit` calls."""

import math
from collections.abc import Mapping

from fastopt._optimizer.optimizer import Optimizer
from fastopt.training.checksum import compute_params_checksum
from fastopt.training.history import History
from fastopt.training.interrupts import run_to_completion
from fastopt.training.monitor import Monitor
from fastopt.training.snapshot import StateSnapshot


class BestEpochTracker:
    """Updates `history.best_epoch` and, with `restore_best`, keeps a snapshot of the optimizer there."""

    def __init__(self, history: History, optimizer: Optimizer, monitor: Monitor, restore_best: bool) -> None:
        self._history, self._optimizer, self._monitor = history, optimizer, monitor
        self._restore_best = restore_best
        current_epoch = history._begin_run(optimizer)
        has_snapshot = history._snapshot is not None and history._snapshot.is_compatible(optimizer)
        snapshot_epoch = history.best_epoch if has_snapshot else None
        # With restore_best, an earlier epoch is a candidate only if its parameters are still available.
        candidates = [
            (cost, epoch)
            for epoch, cost in monitor.replay_history().items()
            if not restore_best or epoch in (snapshot_epoch, current_epoch)
        ]
        self._best_cost, best_epoch = min(candidates, default=(math.inf, None))
        if not restore_best or best_epoch is None or best_epoch != snapshot_epoch:
            history._snapshot = None
            self._set_best_epoch(best_epoch, capture=best_epoch is not None)
        self._is_measured_before_step = False
        self._current_epoch: int | None = None  # the epoch whose metrics describe the current parameters

    def on_single_batch(self, metrics: Mapping[str, float]) -> None:
        """Handle the training `metrics` of an epoch's only batch, before its step.

        They describe the parameters before the step, so those are the ones to capture.
        """
        name = self._monitor.name
        self._is_measured_before_step = name in metrics
        if name in metrics and self._monitor.to_cost(metrics[name]) < self._best_cost:
            self._set_best_epoch(self._history.best_epoch, capture=True)

    def on_epoch_end(self) -> None:
        epoch = self._history.epochs - 1
        cost = self._monitor.to_cost(self._history[self._monitor.name][-1])
        if cost < self._best_cost:
            self._best_cost = cost
            self._set_best_epoch(epoch, capture=not self._is_measured_before_step)
        self._current_epoch = None if self._is_measured_before_step else epoch
        self._is_measured_before_step = False

    def on_callbacks_end(self) -> None:
        """Discard the best epoch if a callback called `rebind`, because its snapshot no longer fits."""
        snapshot = self._history._snapshot
        if snapshot and not snapshot.is_compatible(self._optimizer):
            self._history._snapshot, self._best_cost, self._current_epoch = None, math.inf, None
            self._set_best_epoch(None, capture=False)

    def on_run_end(self) -> None:
        if self._restore_best and self._history.best_epoch is not None:
            self._history.restore_best()
        elif self._current_epoch is not None:
            self._history._resume_point = self._current_epoch, compute_params_checksum(self._optimizer)

    def _set_best_epoch(self, epoch: int | None, capture: bool) -> None:
        history = self._history

        def update_history() -> None:
            if capture and self._restore_best:
                history._snapshot = history._snapshot or StateSnapshot(self._optimizer)
                history._snapshot.capture_state()
            history.best_epoch = epoch

        run_to_completion(update_history)
