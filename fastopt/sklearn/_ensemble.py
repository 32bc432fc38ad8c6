"""Fitting the members of an estimator with `n_estimators > 1`, one to a thread."""

import contextvars
import threading
import warnings
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any

import sklearn
from sklearn.base import clone, is_classifier
from sklearn.utils import check_random_state

from fastopt._runtime.threads import get_num_threads, limit_current_thread
from fastopt.sklearn._loop import STOP_REQUEST

NETWORK_ATTRIBUTES = (
    *("coefs_", "intercepts_", "n_layers_", "out_activation_", "t_", "loss_", "loss_curve_", "best_loss_"),
    *("validation_scores_", "best_validation_score_", "_best_coefs", "_best_intercepts"),
    "_no_improvement_count",
)
"""The fitted attributes of a single network, which an ensemble has only in its members."""


def fit_ensemble(model: Any, x: Any, y: Any, sample_weight: Any, incremental: bool) -> None:
    """Fit `model.estimators_`. A member's result depends on its own seed, and not on the thread count."""
    continues = hasattr(model, "estimators_") and (incremental or model.warm_start)
    targets = model._validate_input(x, y, incremental, reset=not continues)[1]
    members = model.estimators_ if continues else _create_members(model)
    for member in members:
        arguments = model.get_params(deep=False) | {"n_estimators": 1, "random_state": member.random_state}
        vars(member).update(arguments)
        if is_classifier(model):  # `partial_fit` may know classes that `y` lacks.
            member.classes_, member._label_binarizer = model.classes_, model._label_binarizer
    _fit_members(members, x, y, sample_weight, incremental)
    if not (members := [member for member in members if hasattr(member, "coefs_")]):
        raise KeyboardInterrupt  # It arrived before any member had started.
    for name in (*NETWORK_ATTRIBUTES, "_optimizer"):
        vars(model).pop(name, None)
    model.estimators_ = members
    model.n_outputs_ = targets.shape[1] if targets.ndim == 2 else 1
    model.n_iter_ = max(member.n_iter_ for member in members)


def _create_members(model: Any) -> list[Any]:
    seeds = check_random_state(model.random_state).randint(2**31 - 1, size=model.n_estimators)
    return [clone(model).set_params(random_state=seed) for seed in seeds.tolist()]


def _fit_members(members: list[Any], *fit_arguments: Any) -> None:
    """After Ctrl-C, the running members stop as a single network does, and the others never start."""
    stop_request: Future[type[BaseException]] = Future()
    are_all_submitted, config = threading.Event(), sklearn.get_config()

    def fit_member(member: Any) -> None:
        STOP_REQUEST.set(stop_request)
        are_all_submitted.wait()  # The executor does not join a thread whose start Ctrl-C interrupts.
        if not stop_request.done():
            with sklearn.config_context(**config):
                member._fit(*fit_arguments)

    worker_count = min(get_num_threads(), len(members))
    threads_per_worker = get_num_threads() // worker_count
    executor = ThreadPoolExecutor(
        worker_count, "fastopt-ensemble", limit_current_thread, (threads_per_worker,)
    )
    # scikit-learn's validation swaps the warning filters, and threads can restore them out of order.
    with warnings.catch_warnings(), executor:
        try:
            # The context has NumPy's error state and, where they are context-local, the warning filters.
            futures = [
                executor.submit(contextvars.copy_context().run, fit_member, member) for member in members
            ]
            are_all_submitted.set()
            pending = set(futures)
            while pending:  # A wait without a timeout misses a signal that arrives just before it blocks.
                finished, pending = wait(pending, timeout=0.05, return_when=FIRST_EXCEPTION)
                for future in filter(finished.__contains__, futures):
                    future.result()
        except KeyboardInterrupt:
            stop_request.set_result(KeyboardInterrupt)
            warnings.warn(
                "Training interrupted by user. Members that have not started are left out.", stacklevel=1
            )
        except BaseException:
            stop_request.set_result(CancelledError)
            raise
        finally:
            are_all_submitted.set()
