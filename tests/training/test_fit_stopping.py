import itertools
import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from inspect import CO_GENERATOR
from math import inf, nan

import numpy as np
import pytest

import fastopt
from fastopt import History, fit, schedules

ROWS = np.arange(4.0)


def make_optimizer(**options):
    return fastopt.Adam([np.ones(2), np.ones(3, np.float32)], **{"lr": 0.1, "ema_decay": 0.9, **options})


def loss_and_grad(params, batch):
    return 1.0, [param + batch.sum() for param in params]


def fit_with_validation_values(opt, values, **options):
    """Train with two steps an epoch and the given validation results."""
    results = iter(values)
    options = {"epochs": len(values), "validation": ROWS[:1], "evaluate": lambda *_: next(results), **options}
    return fit(loss_and_grad, opt, ROWS, batch_size=2, **options)


def copy_state(opt):
    return opt.state_dict(), [param.copy() for param in opt.params]


def get_state_after_epochs(epochs):
    opt = make_optimizer()
    fit(loss_and_grad, opt, ROWS, epochs=epochs, batch_size=2)
    return copy_state(opt)


@pytest.mark.parametrize(
    ("values", "options", "epochs", "best"),
    [
        ([5, 3, 4, 3, 1], {}, 4, 1),
        ([5, 6, 4, 6, 3, 6], {}, 6, 4),
        ([5, nan, nan, 1], {}, 3, 0),
        ([nan, 5, -inf, inf, 1], {}, 4, 1),
        ([5, 4.9, 4.8, 1], {"min_delta": 0.5}, 3, 2),
        ([5, 4.7, 4.4, 4.1, 3.8], {"min_delta": 0.5}, 5, 4),
        ([{"score": value} for value in (1, 3, 2, 2, 9)], {"monitor": "val_score", "mode": "max"}, 4, 1),
    ],
)
def test_early_stopping_restores_best_epoch(values, options, epochs, best):
    opt = make_optimizer()
    params, ema_params = opt.params, opt.ema_params
    history = fit_with_validation_values(opt, values, patience=2, **options)
    assert (history.epochs, history.best_epoch) == (epochs, best)
    assert history.stopped_by == ("patience" if epochs < len(values) else "epochs")
    np.testing.assert_equal((opt.state_dict(), params), get_state_after_epochs(best + 1))
    np.testing.assert_equal(ema_params, opt.ema_params)


@pytest.mark.parametrize(
    ("values", "options", "expected_epochs"),
    [
        ([1, 2, 3], {}, 3),
        ([1, 2, 3], {"restore_best": True}, 1),
        ([1, 2, 3], {"patience": 1, "restore_best": False}, 2),
        ([nan, nan, nan], {}, 3),
    ],
)
def test_restore_best_selects_final_state(values, options, expected_epochs):
    fit_with_validation_values(opt := make_optimizer(), values, **options)
    np.testing.assert_equal(copy_state(opt), get_state_after_epochs(expected_epochs))


@pytest.mark.parametrize("value", [nan, inf, -inf])
@pytest.mark.parametrize(
    ("options", "epochs"), [({"patience": 2}, 2), ({"patience": 9}, 3), ({"restore_best": True}, 3)]
)
def test_monitored_value_that_is_never_finite_raises(value, options, epochs):
    with pytest.raises(FloatingPointError, match="'val_loss' was NaN or infinite in every epoch") as caught:
        fit_with_validation_values(opt := make_optimizer(), [value] * 3, **options)
    assert (caught.value.fit_history.epochs, caught.value.fit_history.stopped_by) == (epochs, None)
    np.testing.assert_equal(copy_state(opt), get_state_after_epochs(epochs))


def test_plateau_schedule_without_finite_values_raises():
    opt = make_optimizer(lr=schedules.ReduceOnPlateau(0.1, "max"))
    with pytest.raises(FloatingPointError, match="'val_auc' was NaN"):
        fit_with_validation_values(opt, [{"auc": nan}] * 2, monitor="val_auc", mode="max")


def fit_with_gradients(gradients, **options):
    """Train with one step for each epoch, skipping the non-finite `gradients`."""
    opt, remaining = fastopt.SGD(np.zeros(1), nonfinite="skip"), iter(gradients)
    options = {"epochs": len(gradients), "validation": ROWS, "evaluate": lambda *_: 1.0, **options}
    return fit(lambda *_: (1.0, [next(remaining)]), opt, ROWS, **options)


@pytest.mark.parametrize(
    ("gradients", "options"),
    [([nan], {}), ([nan, inf, nan], {}), ([nan] * 9, {"patience": 2}), ([1, nan, nan], {})],
)
def test_run_that_skips_every_step_raises(gradients, options):
    with pytest.raises(FloatingPointError, match=r"skipped every step.*'val_loss'"):
        fit_with_gradients(gradients, **options)


@pytest.mark.parametrize(
    ("gradients", "options"), [([nan, nan, 1], {}), ([1, nan], {}), ([1, nan, nan], {"patience": 2})]
)
def test_run_with_usable_result_tolerates_skipped_epochs(gradients, options):
    assert fit_with_gradients(gradients, **options).epochs == len(gradients)


def test_history_pickle_keys_are_stable():
    history = fit_with_validation_values(make_optimizer(), [1, 2], patience=2)
    assert {"_left_at", "_stale_epochs"} < history.__getstate__().keys()
    assert b"fastopt.training" not in pickle.dumps((history, fastopt.split(ROWS)))


def test_full_batch_run_restores_weights_with_best_loss():
    w = np.ones(1)
    opt = fastopt.SGD(w, lr=lambda step: 0.25 if step < 3 else 5.0)
    history = fit(lambda w, _: (w @ w, 2 * w), opt, ROWS, epochs=9, batch_size=None, patience=2)
    assert w @ w == min(history["loss"]) == 1 / 64


def test_maximize_selects_highest_value():
    assert fit_with_validation_values(make_optimizer(maximize=True), [1, 3, 2]).best_epoch == 1


@pytest.mark.parametrize(
    "wrap", [lambda lr: lr, lambda lr: schedules.Join([lr, schedules.Warmup(lr, 1, 1.0)], [2])]
)
def test_plateau_schedule_updates_once_per_epoch(wrap):
    plateau = schedules.ReduceOnPlateau(1.0, factor=0.5, patience=1)
    opt = fastopt.SGD([fastopt.Group(np.ones(1)), fastopt.Group(np.ones(1))], lr=wrap(plateau))
    assert fit_with_validation_values(opt, [3, 2, 2, nan, 2, 2, 2])["lr_1"] == [1, 1, 1, 1, 0.5, 0.5, 0.25]


def test_plateau_schedule_with_opposite_mode_raises():
    with pytest.raises(ValueError, match="ReduceOnPlateau has mode='max'"):
        fit_with_validation_values(make_optimizer(lr=schedules.ReduceOnPlateau(0.1, "max")), [1])


def test_unknown_monitor_error_lists_metrics():
    with pytest.raises(ValueError, match=r"cannot monitor 'val_loss'.*val_accuracy"):
        fit_with_validation_values(make_optimizer(), [{"accuracy": 1}])


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, MemoryError])
def test_exception_preserves_last_step_and_best_snapshot(error_type):
    def raise_error(history):
        if history.epochs == 4:
            raise error_type

    with pytest.raises(error_type, match="best epoch, 1, call restore_best") as caught:
        fit_with_validation_values(
            opt := make_optimizer(), [2, 1, 3, 4, 5], patience=5, callbacks=raise_error
        )
    history = caught.value.fit_history
    assert (history["val_loss"], history.stopped_by) == ([2, 1, 3, 4], None)
    np.testing.assert_equal(copy_state(opt), get_state_after_epochs(4))
    with pytest.raises(ValueError, match="no copy of a best epoch"):
        pickle.loads(pickle.dumps(history)).restore_best()
    history.restore_best()
    np.testing.assert_equal(copy_state(opt), get_state_after_epochs(2))


def test_run_resumed_after_error_matches_uninterrupted_run():
    opt, history = make_optimizer(), History()
    with pytest.raises(TypeError, match="the loss from evaluate must be a number"):
        fit_with_validation_values(opt, [2, 1, 3, 3, "oops"], patience=3, history=history)
    fit_with_validation_values(opt, [1.5, 0, 0], patience=3, history=history)
    assert (history["val_loss"], history.best_epoch, history.stopped_by) == ([2, 1, 3, 3, 1.5], 1, "patience")
    np.testing.assert_equal(copy_state(opt), get_state_after_epochs(2))


@pytest.mark.parametrize("is_pickled", [False, True])
@pytest.mark.parametrize(
    ("first", "options", "second", "epochs", "best", "trained"),
    [
        ([2, 1, 3, 3], {"patience": 2}, [5, 4, 3], 6, 1, 2),
        ([2, 1, 3, 3], {"patience": 2}, [5, 0, 3, 3, 3], 8, 5, 4),
        ([2, 1], {}, [5, 4, 3], 4, 1, 2),
        ([1, 2], {}, [5, 4, 3], 4, 1, 2),  # epoch 0 was never copied
        ([1, 9], {}, [5, 4, 3], 4, 3, 4),
    ],
)
def test_second_run_continues_from_best_epoch(first, options, second, epochs, best, trained, is_pickled):
    history = fit_with_validation_values(opt := make_optimizer(), first, **options)
    if is_pickled:
        opt, history = pickle.loads(pickle.dumps((opt, history)))
    fit_with_validation_values(opt, second, patience=2, history=history)
    assert (history.epochs, history.best_epoch) == (epochs, best)
    np.testing.assert_equal(copy_state(opt), get_state_after_epochs(trained))


def test_second_run_recognizes_params_under_new_optimizer():
    history = fit_with_validation_values(opt := make_optimizer(), [2, 1], patience=2)
    fit_with_validation_values(fastopt.SGD(opt.params), [5, 4], patience=2, history=history)
    np.testing.assert_equal(copy_state(opt), get_state_after_epochs(2))
    fit_with_validation_values(fresh := make_optimizer(), [5, 4], patience=1, history=history)
    assert (history.best_epoch, fresh.step_count) == (5, 4)  # a new model ignores the old model's best


def test_full_batch_metric_describes_weights_before_step():
    w = np.ones(1)
    opt = fastopt.SGD(w, lr=lambda step: 0.25 if step < 3 else 5.0)
    options = {"epochs": 9, "patience": 2, "monitor": "gain", "mode": "max"}
    fit(lambda w, _: (0.0, 2 * w, {"gain": -w @ w}), opt, lambda: [ROWS], **options)
    assert w @ w == 1 / 64


@pytest.mark.parametrize("batch_size", [None, 2])
def test_snapshot_uses_one_copy_and_is_freed(batch_size):
    w, grad, losses = np.ones(1 << 18), np.ones(1 << 18), itertools.count(0, -1)
    opt = fastopt.Adam(w)
    opt.step(grad)
    tracemalloc.start()
    try:
        history = fit(lambda *_: (next(losses), grad), opt, ROWS, epochs=4, batch_size=batch_size, patience=2)
        remaining_bytes, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert history.best_epoch == 3 and peak < 3.2 * w.nbytes and remaining_bytes < w.nbytes / 2


def test_restore_best_works_in_worker_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fit_with_validation_values, opt := make_optimizer(), [1, 2], patience=1).result()
    np.testing.assert_equal(copy_state(opt), get_state_after_epochs(1))


@pytest.mark.slow
@pytest.mark.usefixtures("no_collection")
def test_interrupt_at_any_call_leaves_consistent_state():
    def run_fit(opt, history):
        fit_with_validation_values(opt, [2, 1, 3], patience=1, history=history)

    steps, opt = {}, make_optimizer()
    real_step = opt.step

    def recording_step(grads):
        steps[opt.step_count] = copy_state(opt)
        real_step(grads)
        steps[opt.step_count] = copy_state(opt)

    vars(opt)["step"] = recording_step
    run_fit(opt, History())
    reached = set()
    # Python runs signal handlers as functions begin and as calls return, as it does profile hooks.
    for event_index in itertools.count():
        opt, history, events = make_optimizer(), History(), itertools.count()

        def interrupt(frame, event, argument, event_index=event_index, events=events):
            # A generator also resumes to be collected, where Python drops any exception.
            is_package_frame = (
                "fastopt" in frame.f_globals["__name__"] and not frame.f_code.co_flags & CO_GENERATOR
            )
            if is_package_frame and event in ("call", "c_return") and next(events) == event_index:
                raise TimeoutError

        try:
            sys.setprofile(interrupt)
            run_fit(opt, history)
        except TimeoutError:
            sys.setprofile(None)
        else:
            sys.setprofile(None)
            assert next(events) <= event_index
            break
        np.testing.assert_equal(copy_state(opt), steps[opt.step_count])
        assert len({len(values) for values in history.values()}) <= 1
        reached.add(opt.step_count)
        if history._snapshot:
            history.restore_best()
            np.testing.assert_equal(copy_state(opt), steps[2 * history.best_epoch + 2])
        opt.step(opt.params)
    assert reached == set(range(7))


@pytest.mark.parametrize(
    "change_params", [lambda a, b: [a, b, np.ones(1)], lambda a, b: [np.append(a, 1), b]]
)
def test_rebind_discards_earlier_best_epoch(change_params):
    opt, states = make_optimizer(), []

    def rebind_params(history):
        states.append(copy_state(opt))
        if history.epochs == 2:
            opt.rebind(change_params(*opt.params))

    history = fit_with_validation_values(opt, [1, 2, 5, 3, 4], patience=9, callbacks=[rebind_params])
    assert history.best_epoch == 3
    np.testing.assert_equal(copy_state(opt), states[3])


def test_restore_best_after_rebind_raises():
    opt, history = make_optimizer(), History()
    with pytest.raises(ZeroDivisionError):
        fit_with_validation_values(opt, [1, 2], patience=9, history=history, callbacks=[lambda _: 1 / 0])
    opt.rebind([np.ones(4)])
    with pytest.raises(ValueError, match="rebind has changed the model"):
        history.restore_best()
