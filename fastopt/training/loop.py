"""The training loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from time import perf_counter
from typing import Any, Literal

from fastopt._core.validation import check_bool, check_integer, check_seed
from fastopt._optimizer.groups import ParamGroup
from fastopt._optimizer.interface import check_attached
from fastopt._optimizer.optimizer import Optimizer
from fastopt._runtime.callbacks import is_stop_request
from fastopt.training.batches import (
    DEFAULT_BATCH_SIZE,
    create_batch_sources,
    match_validation_columns,
)
from fastopt.training.best_epoch import BestEpochTracker
from fastopt.training.compiled_model import CompiledModel
from fastopt.training.epochs import EpochRunner
from fastopt.training.history import History
from fastopt.training.model_epochs import ModelEpochRunner
from fastopt.training.monitor import Monitor
from fastopt.training.progress import TrainingProgress, should_show_progress
from fastopt.training.skipped_epochs import SkippedEpochCounter


def fit(
    loss_and_grad: Callable[[Any, Any], tuple[Any, ...]],
    optimizer: Optimizer,
    data: Any,
    *,
    epochs: int,
    batch_size: int | None = DEFAULT_BATCH_SIZE,
    shuffle: bool = True,
    drop_last: bool = False,
    seed: int = 0,
    batch_weight: Callable[[Any], float] | None = None,
    validation: Any = None,
    evaluate: Callable[[Any, Any], float | Mapping[str, float]] | None = None,
    monitor: str | None = None,
    mode: Literal["min", "max"] | None = None,
    patience: int | None = None,
    min_delta: float = 0.0,
    restore_best: bool | None = None,
    callbacks: Iterable[Callable[[History], object]] = (),
    progress: bool | None = None,
    history: History | None = None,
) -> History:
    """Train the optimizer's parameters in place, with one step for each batch of each epoch.

    Ctrl-C raises `KeyboardInterrupt` as usual, and leaves the optimizer at its last complete step. Any
    exception carries the history as its attribute `fit_history`. A schedule-free optimizer is in `eval` mode
    for validation and callbacks, and afterwards.

    Args:
        loss_and_grad: Takes `(params, batch)`. Returns the batch's mean loss, and the gradients in the
            structure of `params`. A dict of mean metrics may follow them. With an [`MLP`][fastopt.nn.MLP] and
            arrays as data, epochs run in compiled code.
        optimizer: Any fastopt optimizer.
        data: An array, memory map, DataFrame, Series or SciPy sparse matrix, or tuples and dicts of them with
            equally many rows. Rows are matched by position. A batch has the same structure, with arrays
            for DataFrames and Series, and CSR for sparse matrices. Alternatively, a loader such as
            torch's `DataLoader`, or a function without arguments that returns an epoch's batches.
        epochs: The maximum number of passes over the data.
        batch_size: The number of rows in a batch: 1 for online learning, None for the full batch.
        shuffle: Whether to shuffle the rows in each epoch.
        drop_last: Whether to drop an epoch's last training batch if it is smaller than `batch_size`.
        seed: Determines each epoch's order together with the optimizer's step count, so that a resumed run
            equals an uninterrupted one.
        batch_weight: Takes a batch. Returns its weight in an epoch's means, by default its number of rows.
        validation: Data or batches to evaluate after each epoch, or a fraction or number of the rows of
            `data` to hold out. Named columns are matched to those of `data` by name.
        evaluate: Takes `(params, batch)` for each batch of the validation data. Returns the mean loss, or a
            dict of mean metrics. By default they are the loss and metrics of `loss_and_grad`.
        monitor: The key of the history that selects the best epoch and drives a `ReduceOnPlateau` in the
            optimizer's `lr`. By default `"val_loss"`, or `"loss"` without validation.
        mode: Whether the `"min"` or `"max"` is best. Required unless a loss is monitored.
        patience: Stop after this many consecutive epochs without improvement. NaN and infinity never improve.
        min_delta: The change in the monitored value that an improvement must exceed.
        restore_best: Whether to end by restoring the parameters and the optimizer to the best epoch. By
            default, True if `patience` is set. After an exception, call `history.restore_best()`.
        callbacks: Functions that take the history after each epoch. One that returns True ends the run.
        progress: Whether to show a progress bar. By default, only on a terminal with the `progress` extra.
        history: A history to extend. The run continues with its best epoch and its count towards `patience`.

    Raises:
        FloatingPointError: Every step was skipped, or `patience`, `restore_best` or a `ReduceOnPlateau`
            depends on a monitored value that was not finite in any epoch.

    Examples:
        >>> def loss_and_grad(w, batch):
        ...     x, y = batch
        ...     loss, output_grad = fastopt.losses.mean_squared_error(x @ w, y)
        ...     return loss, x.T @ output_grad
        >>> x, w = np.random.default_rng(0).normal(size=(200, 2)), np.zeros(2)
        >>> history = fastopt.fit(loss_and_grad, fastopt.SGD(w, lr=0.1), (x, x @ [2, -1]), epochs=20)
        >>> w.round(3), history.epochs
        (array([ 2., -1.]), 20)
    """
    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    history = History() if history is None else history
    _check_types(loss_and_grad, optimizer, callbacks, history, evaluate=evaluate, batch_weight=batch_weight)
    epochs, seed = check_integer("epochs", epochs), check_seed("seed", seed)
    shuffle = check_bool("shuffle", shuffle)
    restore_best = patience is not None if restore_best is None else check_bool("restore_best", restore_best)
    training_source, validation_source = create_batch_sources(
        data, validation, batch_size, drop_last, shuffle, seed
    )
    match_validation_columns(training_source, validation_source)
    if validation_source is None and (evaluate is not None or str(monitor).startswith("val_")):
        argument = "evaluate" if evaluate else f"monitor={monitor!r}"
        raise ValueError(f"{argument} requires validation data, but validation={validation!r}")
    monitor = monitor or ("val_loss" if validation_source else "loss")
    metric_monitor = Monitor(history, optimizer, monitor, mode, patience, min_delta)
    check_attached(optimizer)
    display = (
        TrainingProgress(epochs, training_source.batch_count) if should_show_progress(progress) else None
    )

    with _attach_history_to_errors(history), closing(display) if display else nullcontext():
        tracker = BestEpochTracker(history, optimizer, metric_monitor, restore_best)
        runner = (
            ModelEpochRunner(loss_and_grad, evaluate, batch_weight, display)
            if isinstance(loss_and_grad, CompiledModel)
            else EpochRunner(loss_and_grad, evaluate, batch_weight, display)
        )
        skipped_epochs = SkippedEpochCounter(optimizer)
        history.stopped_by = None
        stopped_by: Literal["epochs", "patience", "callback"] = "epochs"
        params, groups = optimizer.params, optimizer.groups
        for epoch_count in range(1, epochs + 1):
            start_time, learning_rates = perf_counter(), _get_learning_rates(groups)
            step_count = optimizer.step_count
            shuffle_seed = (seed, step_count + optimizer.skipped_steps) if shuffle else None
            before_step = tracker.on_single_batch if training_source.batch_count == 1 else None
            optimizer.train()
            try:
                metrics = runner.train(optimizer, params, training_source, shuffle_seed, before_step)
            finally:
                optimizer.eval()
            skipped_epochs.record_epoch(step_count)
            if validation_source:
                match_validation_columns(training_source, validation_source)
                metrics |= runner.validate(params, validation_source)
            if display:
                display.show_epoch(epoch_count, metrics)
            metrics.update(learning_rates, seconds=perf_counter() - start_time)
            history.record(metrics)
            should_stop_early = metric_monitor.update(metrics, groups)
            tracker.on_epoch_end()
            if callbacks:
                results = [callback(history) for callback in callbacks]
                tracker.on_callbacks_end()
                if any(map(is_stop_request, results)):
                    stopped_by = "callback"
                    break
                params, groups = optimizer.params, optimizer.groups  # a callback may change the model
            if should_stop_early:
                stopped_by = "patience"
                break
        if epochs:
            skipped_epochs.check_run(monitor, has_best_snapshot=history._snapshot is not None)
            metric_monitor.check_any_finite(optimizer.groups, restore_best)
        tracker.on_run_end()
        history.stopped_by = stopped_by
    return history


def _get_learning_rates(groups: Sequence[ParamGroup]) -> dict[str, float]:
    """Return each group's current learning rate under its key in the history."""
    if len(groups) == 1:
        return {"lr": groups[0].current_lr}
    return {f"lr_{index}": group.current_lr for index, group in enumerate(groups)}


@contextmanager
def _attach_history_to_errors(history: History) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        with suppress(AttributeError):  # the exception may be a frozen dataclass
            error.fit_history = history  # type: ignore[attr-defined]
            if history._snapshot and history.best_epoch is not None:
                error.add_note(
                    f"The optimizer is at its last step. To restore the best epoch, {history.best_epoch}, "
                    "call restore_best() on this exception's fit_history."
                )
        raise


def _check_types(
    loss_and_grad: object,
    optimizer: object,
    callbacks: Iterable[object],
    history: object,
    **optional_functions: object,
) -> None:
    functions = [("loss_and_grad", loss_and_grad)]
    functions += [("each of callbacks", callback) for callback in callbacks]
    functions += [(name, function) for name, function in optional_functions.items() if function is not None]
    for name, function in functions:
        if not callable(function):
            raise TypeError(f"{name} must be a function, not a {type(function).__name__}")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be an instance such as fastopt.Adam(params), not {type(optimizer)}")
    if not isinstance(history, History):
        raise TypeError(f"history must be a fastopt.History, not a {type(history).__name__}")
