import copy
import io
import re
import sys

import joblib
import numpy as np
import pytest

import fastopt
from fastopt import History, fit
from subprocesses import run_script

X = np.random.default_rng(0).normal(size=(50, 3))
Y = X @ [1, -2, 3]


def loss_and_grad(w, batch):
    x, y = batch
    loss, output_grad = fastopt.losses.mean_squared_error(x @ w, y)
    return loss, x.T @ output_grad


def collect_batches(rows=10, **options):
    """Return the batches of a run over the numbers up to `rows`."""
    batches = []
    fit(lambda w, batch: (batches.append(batch.tolist()) or 0.0, w), make_adam(), np.arange(rows), **options)
    return batches


def make_adam(**options):
    return fastopt.Adam(np.zeros(3), **{"lr": 0.1, **options})


@pytest.mark.peers
@pytest.mark.parametrize("batch_size", [None, 1, 16, 50, 1000])
def test_fit_matches_torch_loop(batch_size):
    import torch

    opt = make_adam()
    history = fit(loss_and_grad, opt, (X, Y), epochs=3, batch_size=batch_size, shuffle=False)
    w = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    reference, expected = torch.optim.Adam([w], lr=0.1), [0, 0, 0]
    for epoch in range(3):
        for x, y in zip(*(torch.tensor(array).split(batch_size or 50) for array in (X, Y)), strict=True):
            reference.zero_grad()
            loss = ((x @ w - y) ** 2).mean()
            loss.backward()
            reference.step()
            expected[epoch] += loss.item() * len(x) / 50
    np.testing.assert_allclose(opt.params, w.detach().numpy(), rtol=1e-12)
    np.testing.assert_allclose(history["loss"], expected, rtol=1e-10)
    assert (list(history), history.epochs, history.stopped_by) == (["loss", "lr", "seconds"], 3, "epochs")


def test_epoch_visits_each_row_once_in_seeded_order():
    batches = collect_batches(epochs=2, batch_size=4)
    assert list(map(len, batches)) == [4, 4, 2] * 2
    first, second = np.concatenate(batches).reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert (
        batches == collect_batches(epochs=2, batch_size=4) != collect_batches(epochs=2, batch_size=4, seed=1)
    )


@pytest.mark.parametrize(("rows", "lengths"), [(4, [4]), (7, [4]), (8, [4, 4]), (9, [4, 4])])
def test_drop_last(rows, lengths):
    assert list(map(len, collect_batches(rows, epochs=1, batch_size=4, drop_last=True))) == lengths


def test_resumed_run_matches_uninterrupted_run(tmp_path):
    uninterrupted, first, second = make_adam(), make_adam(), make_adam(lr=5.0)
    options = {"batch_size": 8, "validation": 0.2, "seed": 3}
    expected = fit(loss_and_grad, uninterrupted, (X, Y), epochs=5, **options)
    history = fit(loss_and_grad, first, (X, Y), epochs=2, **options)
    first.save(tmp_path / "run.npz")
    second.load(tmp_path / "run.npz")
    assert fit(loss_and_grad, second, (X, Y), epochs=3, history=history, **options) is history
    np.testing.assert_array_equal(second.params, uninterrupted.params)
    assert (history["val_loss"], history.best_epoch) == (expected["val_loss"], expected.best_epoch)


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("shuffle", [True, False])
def test_holdout_matches_split_and_is_excluded_from_training(batch_size, shuffle):
    held_out = []
    trained = collect_batches(
        20,
        epochs=1,
        batch_size=batch_size,
        shuffle=shuffle,
        validation=0.25,
        evaluate=lambda w, batch: held_out.extend(batch) or 0,
    )
    assert held_out == fastopt.split(np.arange(20), validation=0.25, test=0, shuffle=shuffle)[1].tolist()
    assert sorted([*np.concatenate(trained), *held_out]) == list(range(20))


def test_validation_metrics_are_means_over_rows():
    def evaluate(w, batch):
        return {"loss": loss_and_grad(w, batch)[0], "target": batch[1].mean(dtype=np.float32)}

    opt, part = make_adam(), (X[:21], Y[:21])
    history = fit(
        loss_and_grad,
        opt,
        (X, Y),
        epochs=1,
        batch_size=16,
        drop_last=True,
        validation=part,
        evaluate=evaluate,
    )
    assert history["val_loss"] == [pytest.approx(loss_and_grad(opt.params, part)[0], rel=1e-14)]
    assert history["val_target"] == [pytest.approx(Y[:21].mean(), rel=1e-5)]


@pytest.mark.parametrize(
    "pack_result",
    [
        lambda loss, grads, metrics: (loss, grads, metrics),
        lambda loss, grads, metrics: ((loss, metrics), grads),
        lambda loss, grads, metrics: ({"loss": loss, **metrics}, grads),
    ],
)
def test_training_metrics_are_means_over_rows(pack_result):
    def compute_with_metrics(w, batch):
        return pack_result(*loss_and_grad(w, batch), {"target": batch[1].mean()})

    options = {"epochs": 2, "batch_size": 16, "validation": (X[:21], Y[:21])}
    history, plain = (
        fit(function, make_adam(), (X, Y), **options) for function in (compute_with_metrics, loss_and_grad)
    )
    assert list(history) == ["loss", "target", "val_loss", "val_target", "lr", "seconds"]
    assert (history["loss"], history["val_loss"]) == (plain["loss"], plain["val_loss"])
    np.testing.assert_allclose(
        [history["target"], history["val_target"]], [[Y.mean()] * 2, [Y[:21].mean()] * 2]
    )


def test_optimizer_detached_by_joblib_raises(tmp_path):
    w = np.zeros(3)
    joblib.dump((w, fastopt.Adam(w)), tmp_path / "model")
    with pytest.raises(RuntimeError, match="no longer share params"):
        fit(loss_and_grad, joblib.load(tmp_path / "model")[1], (X, Y), epochs=1)


def test_history_records_lr_of_each_group():
    params = {"a": np.zeros(1), "b": np.zeros(1)}
    opt = fastopt.SGD(
        {"a": fastopt.Group(params["a"], lr=lambda step: 1 / (1 + step)), "b": params["b"]}, lr=0.5
    )
    history = fit(lambda p, _: (p["b"].sum(), {"a": [1], "b": [1]}), opt, X, epochs=2, batch_size=25)
    assert (history["lr_0"], history["lr_1"], history["loss"]) == ([1, 1 / 3], [0.5, 0.5], [-0.25, -1.25])


def make_tensor(value):
    import torch

    return torch.tensor(value)


@pytest.mark.parametrize(
    "make_scalar",
    [int, np.int64, pytest.param(make_tensor, marks=pytest.mark.peers), lambda n: np.array([n])],
)
def test_only_boolean_true_stops_and_all_callbacks_run(make_scalar):
    calls = []
    callbacks = [lambda h: make_scalar(h.epochs) == 3, lambda h: calls.append(h.epochs) or make_scalar(17)]
    history = fit(loss_and_grad, make_adam(), (X, Y), epochs=9, callbacks=callbacks)
    assert (calls, history.stopped_by) == ([1, 2, 3], "callback")


def test_skipped_steps_are_excluded_from_loss():
    opt = fastopt.SGD(np.zeros(1), nonfinite="skip")
    history = fit(lambda w, x: (x[0], x), opt, np.array([1, np.nan, 3]), epochs=1, batch_size=1)
    assert (history["loss"], opt.skipped_steps) == ([2], 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 1.5}, "epochs must be an integer"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 51, "drop_last": True}, "leaves no batch"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"validation": 1.0}, "validation must be in [0, 1)"),
        ({"validation": 50}, "leaves none to train on"),
        ({"validation": (X, Y[:4])}, "validation[1] has 4 rows, but validation[0] has 50"),
        ({"evaluate": loss_and_grad}, "requires validation data"),
        ({"evaluate": loss_and_grad, "validation": 0}, "requires validation data"),
        ({"monitor": "val_loss"}, "requires validation data"),
        ({"monitor": "val_accuracy", "validation": 5}, "needs mode="),
        ({"patience": 0}, "patience must be at least 1"),
        ({"callbacks": [3]}, "each of callbacks must be a function"),
        ({"history": {}}, "history must be a fastopt.History"),
        ({"optimizer": fastopt.Adam}, "optimizer must be an instance such as"),
        ({"data": lambda: [(X, Y)], "validation": 0.1}, "separate validation data"),
        ({"data": lambda: [(X, Y)], "batch_size": 8}, "data is a loader"),
        ({"data": lambda: [(X, Y)], "drop_last": True}, "data is a loader"),
        ({"data": lambda: None}, "must return an iterator of batches"),
        ({"data": list}, "yielded no batches"),
        ({"data": iter([(X, Y)])}, "pass a function that returns a new one"),
        ({"batch_weight": 3}, "batch_weight must be a function"),
        ({"batch_weight": lambda batch: -1}, "batch_weight must be at least 0"),
        ({"loss_and_grad": lambda w, batch: (0, w, 0.5)}, "must be a dict"),
        ({"loss_and_grad": lambda w, batch: (0, w, {"lr": 1})}, "metric named 'lr'"),
        ({"loss_and_grad": lambda w, batch: ({"cost": 1}, w)}, "needs a 'loss'"),
        ({"loss_and_grad": lambda w, batch: w}, "must return a pair (loss, grads)"),
        ({"loss_and_grad": lambda w, batch: (w, 1.0)}, "not an array of shape (3,)"),
    ],
)
def test_invalid_arguments_raise_before_first_step(options, message):
    opt = make_adam()
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        fit(**{"loss_and_grad": loss_and_grad, "optimizer": opt, "data": (X, Y), "epochs": 1, **options})
    assert opt.step_count == 0


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "progress", "is_shown"),
    [(Terminal, None, True), (io.StringIO, None, False), (Terminal, False, False), (io.StringIO, True, True)],
)
def test_progress_bar_visibility(stream, progress, is_shown, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream())
    fit(loss_and_grad, make_adam(), (X, Y), epochs=3, batch_size=16, validation=(X, Y), progress=progress)
    text = sys.stderr.getvalue()
    assert re.search(r"3/3 epochs.*12/12.*val_loss=", text) if is_shown else text == ""


def test_fit_requires_only_numpy():
    script = """
import sys, numpy as np, fastopt
assert "fastopt.training" not in sys.modules
sys.modules.update(dict.fromkeys(["tqdm", "pandas", "scipy", "matplotlib"]))
sys.stderr = type("Terminal", (), {"isatty": lambda self: True, "flush": id})()
run = lambda **more: fastopt.fit(lambda w, x: (0, w), fastopt.SGD(np.ones(1)), np.ones(9), epochs=1, **more)
history = run(validation=2, patience=1)
for function in history.plot, history.to_dataframe, lambda: run(progress=True):
    try:
        function()
    except ModuleNotFoundError as error:
        print(error)
sys.stderr = sys.__stderr__
"""
    assert re.findall(r"\.\[(\w+)\]", run_script(script)) == ["plot", "pandas", "progress"]


def test_history_pads_missing_metrics_and_supports_deepcopy():
    history = fit(loss_and_grad, make_adam(), (X, Y), epochs=2)
    fit(loss_and_grad, make_adam(), (X, Y), epochs=1, validation=5, history=history)
    fit(loss_and_grad, make_adam(), (X, Y), epochs=1, history=history)
    frame = history.to_dataframe()
    assert frame.index.name == "epoch" and frame["val_loss"].isna().tolist() == [True, True, False, True]
    history_copy = copy.deepcopy(history)
    assert (type(history_copy), history_copy["loss"], history_copy.best_epoch) == (
        History,
        history["loss"],
        3,
    )


def test_history_plot():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    history = fit(loss_and_grad, make_adam(), (X, Y), epochs=4, validation=5)
    ax = history.plot()
    assert [text.get_text() for text in ax.get_legend().texts] == ["loss", "val_loss", "best epoch"]
    assert ax.lines[1].get_ydata().tolist() == history["val_loss"]
    history.record({"loss": 1.0, r"cost in $\bad$": 2.0})
    assert history.plot(r"cost in $\bad$", ax=ax) is ax
    ax.figure.canvas.draw()
    pyplot.close(ax.figure)
    with pytest.raises(ValueError, match="has no 'accuracy'"):
        history.plot("accuracy")
