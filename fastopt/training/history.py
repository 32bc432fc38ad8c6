"""The per-epoch metrics of a training run, and the state from which a later run resumes."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

from fastopt._optimizer.optimizer import Optimizer
from fastopt._runtime.extras import require_extra
from fastopt.training.checksum import compute_params_checksum
from fastopt.training.interrupts import run_to_completion
from fastopt.training.snapshot import StateSnapshot

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

_PICKLE_KEYS = {"_resume_point": "_left_at", "_epochs_without_improvement": "_stale_epochs"}
"""The attributes whose key in a pickle differs from their name."""


class History(dict[str, list[float]]):
    """A dict of lists with one value for each finished epoch. Epochs count from 0.

    The keys are `"loss"`, each training metric, each validation metric with `"val_"` before its name, `"lr"`
    at the epoch's first step (`"lr_0"`, `"lr_1"`, ... for several groups), and the epoch's `"seconds"`.

    Attributes:
        best_epoch: The epoch with the best monitored value, or None if none was finite. With `restore_best`,
            only the epochs that can be restored count.
        stopped_by: What ended the latest run: `"epochs"`, `"patience"` or `"callback"`. It is None during
            the run and after an exception.
    """

    __module__ = "fastopt"

    best_epoch: int | None = None
    stopped_by: Literal["epochs", "patience", "callback"] | None = None

    # The state from which a later run resumes.
    _snapshot: StateSnapshot | None = None  # of the best epoch, until it is restored
    _resume_point: tuple[int | None, int | None] = (None, None)  # an epoch and its parameters' checksum
    _epochs_without_improvement = 0
    _first_epoch = 0  # earlier epochs trained another model

    def _begin_run(self, optimizer: Optimizer) -> int | None:
        """Return the epoch whose parameters `optimizer` has, if known. Forget the epochs of another model."""
        epoch, checksum = self._resume_point
        if checksum == compute_params_checksum(optimizer):
            return epoch
        if not optimizer.step_count:
            self._first_epoch, self._epochs_without_improvement = self.epochs, 0
        return None

    def restore_best(self) -> None:
        """Restore the optimizer to the best epoch, after an exception ended a run with `restore_best`.

        Raises:
            ValueError: There is no copy of that epoch.
        """
        snapshot = self._snapshot
        if snapshot is None or self.best_epoch is None:
            raise ValueError(
                "this history has no copy of a best epoch: fit keeps one with patience or "
                "restore_best=True until it is restored, and pickles exclude it"
            )
        if not snapshot.is_compatible(snapshot.optimizer):
            raise ValueError(f"cannot restore epoch {self.best_epoch}: rebind has changed the model since")

        def restore_snapshot() -> None:
            snapshot.restore_state()
            snapshot.optimizer.eval()
            self._resume_point = self.best_epoch, compute_params_checksum(snapshot.optimizer)
            self._snapshot, self._epochs_without_improvement = None, 0

        run_to_completion(restore_snapshot)

    def __getstate__(self) -> dict[str, object]:
        return {
            _PICKLE_KEYS.get(name, name): value for name, value in vars(self).items() if name != "_snapshot"
        }

    def __setstate__(self, state: Mapping[str, object]) -> None:
        names = {key: name for name, key in _PICKLE_KEYS.items()}
        vars(self).update({names.get(key, key): value for key, value in state.items()})

    @property
    def epochs(self) -> int:
        """The number of finished epochs."""
        return len(self.get("loss", ()))

    def record(self, values: Mapping[str, float]) -> None:
        """Append an epoch's `values`, with NaN for the keys that it lacks."""
        if values.keys() != self.keys():
            self.update({name: [math.nan] * self.epochs for name in values if name not in self})
        # No bytecode runs between the appends, so KeyboardInterrupt cannot leave unequal lengths.
        list(map(list.append, self.values(), [values.get(name, math.nan) for name in self]))

    def to_dataframe(self) -> DataFrame:
        """Return a pandas DataFrame with a row for each epoch. Requires the `pandas` extra."""
        with require_extra("pandas"):
            import pandas  # type: ignore[import-untyped, unused-ignore]
        return pandas.DataFrame(self).rename_axis("epoch")

    def plot(self, *names: str, ax: Axes | None = None) -> Axes:
        """Plot metrics against the epoch, and mark the best epoch. Requires the `plot` extra.

        Args:
            *names: The keys to plot. By default, the training and validation loss.
            ax: The axes to plot on. By default, those of a new figure.
        """
        with require_extra("plot"):
            from matplotlib import pyplot, ticker
        names = names or ("loss", "val_loss")[: 1 + ("val_loss" in self)]
        for name in names:
            if name not in self:
                raise ValueError(f"the history has no {name!r}; it has {list(self)}")
        if ax is None:
            ax = pyplot.subplots(layout="constrained")[1]
        # Matplotlib would parse dollar signs as mathtext.
        labels = [name.replace("$", r"\$") for name in names]
        lines = [ax.plot(self[name], marker="." if self.epochs <= 50 else "")[0] for name in names]
        if self.best_epoch is not None:
            lines.append(ax.axvline(self.best_epoch, color="gray", linestyle=":"))
            labels.append("best epoch")
        for line, label in zip(lines, labels, strict=True):
            line.set_label(label)
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
        ax.set_xlabel("epoch")
        ax.legend()
        return ax
