"""The progress display of a training run."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec

from fastopt._core.validation import check_bool
from fastopt._runtime.progress import create_progress_bar


def should_show_progress(progress: bool | None) -> bool:
    """Resolve the `progress` argument of `fit`. None means: on a terminal, if tqdm is installed."""
    if progress is not None:
        return check_bool("progress", progress)
    return sys.stderr is not None and sys.stderr.isatty() and find_spec("tqdm") is not None


class TrainingProgress:
    """Shows the batch count of the whole run and the latest epoch's metrics."""

    def __init__(self, epochs: int, batches_per_epoch: int | None) -> None:
        self._epochs = epochs
        total = batches_per_epoch and epochs * batches_per_epoch
        self._bar = create_progress_bar(total, unit="batch", description=f"0/{epochs} epochs")

    def track_batches[Batch](self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            yield batch
            self._bar.update()

    def add_batches(self, batch_count: int) -> None:
        self._bar.update(batch_count)

    def show_epoch(self, epoch_count: int, metrics: Mapping[str, float]) -> None:
        # A loader without a length reveals its batch count only at the end of an epoch.
        self._bar.total = self._bar.n * self._epochs // epoch_count
        self._bar.set_description_str(f"{epoch_count}/{self._epochs} epochs", refresh=False)
        text = ", ".join([f"{name}={value:.4g}" for name, value in metrics.items()])
        self._bar.set_postfix_str(text, refresh=False)

    def close(self) -> None:
        self._bar.close()
