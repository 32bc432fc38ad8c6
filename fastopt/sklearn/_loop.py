"""The loop over epochs. Its random draws, hooks, stopping rule and messages are those of scikit-learn's."""

import warnings
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import _multilayer_perceptron

from fastopt._core.dtypes import Array
from fastopt.sklearn._epochs import EpochRunner

STOP_REQUEST: ContextVar[Future[type[BaseException]] | None] = ContextVar("STOP_REQUEST", default=None)
"""Receives the exception that an ensemble member's thread must raise. Only the main thread gets Ctrl-C."""

type Rows = tuple[Any, Array, Array | None]
"""`X`, `y` and `sample_weight`."""


def run_epochs(model: Any, x: Any, y: Array, sample_weight: Array | None, incremental: bool) -> None:
    """Train until the stopping rule or `max_iter` ends the fit, or for one epoch if `incremental`."""
    early_stopping, validation = model.early_stopping, (None, None, None)
    if early_stopping:
        if incremental:
            raise ValueError("partial_fit does not support early_stopping=True")
        (x, y, sample_weight), validation = _split_rows(model, x, y, sample_weight)
    indices = np.arange(len(y))
    runner = EpochRunner(model, x, y, sample_weight, _get_batch_size(model, len(y)), _check_interrupt)
    model.n_iter_ = 0
    try:
        for _ in range(1 if incremental else model.max_iter):
            if model.shuffle:
                model._random_state.shuffle(indices)
            model.loss_ = runner.run_epoch(indices)
            model.loss_curve_.append(model.loss_)
            model.n_iter_, model.t_ = model.n_iter_ + 1, model.t_ + len(indices)
            if model.verbose:
                print(f"Iteration {model.n_iter_}, loss = {model.loss_:.8f}")
            model._update_no_improvement_count(early_stopping, *validation)
            model._optimizer.iteration_ends(model.t_)
            if _should_stop(model):
                break
            if model.n_iter_ == model.max_iter and not incremental:
                message = (
                    f"Stochastic Optimizer: Maximum iterations ({model.max_iter}) reached and the "
                    "optimization hasn't converged yet."
                )
                warnings.warn(message, ConvergenceWarning, stacklevel=1)
    except KeyboardInterrupt:
        warnings.warn("Training interrupted by user.", stacklevel=1)
    if early_stopping:
        model.coefs_, model.intercepts_ = model._best_coefs, model._best_intercepts


def _check_interrupt() -> None:
    if (request := STOP_REQUEST.get()) and request.done():
        raise request.result()


def _split_rows(model: Any, x: Any, y: Array, sample_weight: Array | None) -> tuple[Rows, Any]:
    """Return the training rows and the validation rows. A classifier's validation targets are labels."""
    parts = _multilayer_perceptron.train_test_split(  # Users patch this name to choose the validation rows.
        *((x, y) if sample_weight is None else (x, y, sample_weight)),
        random_state=model._random_state,
        test_size=model.validation_fraction,
        stratify=y if is_classifier(model) and model.n_outputs_ == 1 else None,
    )
    train_x, validation_x, train_y, validation_y = parts[:4]
    train_weight, validation_weight = parts[4:] or (None, None)
    if len(validation_y) < 2:
        raise ValueError(
            f"The validation set is too small: validation_fraction={model.validation_fraction} leaves "
            f"{len(validation_y)} of {len(y)} rows, and at least 2 are required."
        )
    if is_classifier(model):
        validation_y = model._label_binarizer.inverse_transform(validation_y)
    return (train_x, train_y, train_weight), (validation_x, validation_y, validation_weight)


def _get_batch_size(model: Any, row_count: int) -> int:
    if model.batch_size == "auto":
        return min(200, row_count)
    if model.batch_size > row_count:
        message = "Got `batch_size` less than 1 or larger than sample size. It is going to be clipped"
        warnings.warn(message, stacklevel=1)
    return int(min(model.batch_size, row_count))


def _should_stop(model: Any) -> bool:
    """After too many epochs without improvement, the optimizer either stops or lowers its learning rate."""
    if model._no_improvement_count <= model.n_iter_no_change:
        return False
    reason = (
        f"{'Validation score' if model.early_stopping else 'Training loss'} did not improve more than "
        f"tol={model.tol:f} for {model.n_iter_no_change} consecutive epochs."
    )
    if model._optimizer.trigger_stopping(reason, model.verbose):
        return True
    model._no_improvement_count = 0
    return False
