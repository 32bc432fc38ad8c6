"""Detection of a run that stopped training because all of its gradients are non-finite."""

from fastopt._optimizer.optimizer import Optimizer


class SkippedEpochCounter:
    """Counts the latest consecutive epochs in which `nonfinite="skip"` skipped every step."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._epoch_count = self._skipped_epoch_count = 0

    def record_epoch(self, step_count_at_start: int) -> None:
        self._epoch_count += 1
        is_skipped = self._optimizer.step_count == step_count_at_start and self._optimizer.skipped_steps > 0
        self._skipped_epoch_count = self._skipped_epoch_count + 1 if is_skipped else 0

    def check_run(self, metric_name: str, has_best_snapshot: bool) -> None:
        """Raise if the run took no step, or ended in skipped epochs without an earlier one to restore."""
        count = self._skipped_epoch_count
        # One skipped epoch may be a single skipped batch, as in full-batch training with loss scaling.
        if count and (count == self._epoch_count or (count > 1 and not has_best_snapshot)):
            raise FloatingPointError(
                f"nonfinite='skip' skipped every step of the last {count} of {self._epoch_count} epochs, so "
                f"{metric_name!r} could not improve; check the training data for NaN and infinity, "
                "or lower the learning rate"
            )
