"""`fit` with an `MLP` gives the same bits as a Python loop, and stays at a whole step when it stops."""

import signal
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal, assert_equal

import fastopt
from fastopt import schedules, tune
from fastopt.nn import MLP

RNG = np.random.default_rng(0)
X = RNG.normal(size=(203, 6))
Y = (X[:, 0] > 0) + 1 * (X[:, 1] * X[:, 2] > 0)


def train(
    create_optimizer, is_compiled, data=(X, Y), sizes=(6, 17, 3), epochs=2, batch_size=16, **fit_options
):
    """Return all that a run produces. Wrapping the model in a function selects the Python loop."""
    model = MLP(sizes, dropout=0.1)
    optimizer = create_optimizer(model.params)
    model.dropout_step = optimizer.step_count
    loss_and_grad = model if is_compiled else lambda params, batch: model(params, batch)
    if not is_compiled and "validation" in fit_options:
        fit_options["evaluate"] = model.evaluate
    if not is_compiled:
        fit_options.setdefault("batch_weight", model._get_batch_weight)
    try:
        history = fastopt.fit(
            loss_and_grad, optimizer, data, epochs=epochs, batch_size=batch_size, **fit_options
        )
        outcome = [history[name] for name in ("loss", "val_loss") if name in history]
    except (FloatingPointError, ValueError) as error:
        outcome = repr(error)
    saved = optimizer.state_dict()
    return (
        outcome,
        model.params,
        saved["state"],
        optimizer.step_count,
        optimizer.skipped_steps,
        optimizer.grad_norm,
    )


def assert_same_run(create_optimizer, **options):
    compiled = train(create_optimizer, True, **options)
    assert_equal(compiled, train(create_optimizer, False, **options))
    return compiled


def test_compiled_epoch_calls_no_python_per_batch():
    with (
        patch("fastopt.nn._inputs.read_features", wraps=fastopt.nn._inputs.read_features) as read_features,
        patch("fastopt.nn._epochs._run_steps", wraps=fastopt.nn._epochs._run_steps) as run_steps,
    ):
        assert train(fastopt.Adam, True, epochs=1, batch_size=1, validation=(X, Y))[3] == len(X)
    assert (read_features.call_count, run_steps.call_count) == (2, 1)


@pytest.mark.parametrize("name", fastopt.RULES)
def test_every_rule_matches_python_loop(name):
    assert assert_same_run(fastopt.RULES[name])[3] == 26


@pytest.mark.peers
def test_custom_rule_matches_python_loop():
    @fastopt.define_rule(slots=("m",), lr=0.05)
    def Custom(p, g, m, t, lr):
        m = 0.5 * m + g
        return p - lr / t * m, m

    assert assert_same_run(Custom)[3] == 26


OPTIONS = [
    {"clip_norm": 0.3},
    {"clip_value": 0.01, "maximize": True},
    {"weight_decay": 0.1, "bounds": (-0.2, 0.2)},
    {"ema_decay": 0.999, "lr_scale": np.array([0.5])},
    {"state_dtype": "bfloat16", "seed": 4},
    {"state_dtype": "int8"},
    {"nonfinite": "skip"},
    {"lr": schedules.Warmup(schedules.Cosine(0.1, 20), 3)},
    {"lr": lambda step: 0.1 / (1 + step)},
]


@pytest.mark.parametrize("sizes", [(6, 17, 3), (6, 260, 270, 3)], ids=["stored", "factored"])
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
def test_every_option_matches_python_loop(options, sizes, simd_level):
    assert assert_same_run(lambda params: fastopt.NAdam(params, **options), sizes=sizes)[3] == 26


def test_groups_with_unequal_step_counts_match_python_loop():
    def create_optimizer(params):
        optimizer = fastopt.NAdam([fastopt.Group(params[0], lr=0.1), *params[1:]])
        optimizer.step([None, np.ones(17), None, None])
        return optimizer

    assert assert_same_run(create_optimizer)[3] == 27


@pytest.mark.parametrize(
    "options",
    [
        {"drop_last": True},
        {"shuffle": False},
        {"batch_size": None},
        {"batch_size": 1000},
        {"batch_size": 1},
        {"validation": 0.2, "patience": 1, "epochs": 5},
        {"validation": (X[:50], Y[:50], np.arange(50))},
        {"data": (pd.DataFrame(X), pd.Series(Y), np.arange(203) % 3)},
        {"data": (X.astype(np.float16), Y)},
        {"batch_weight": lambda batch: batch[1].sum()},
        {"progress": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_arguments_of_fit_match_python_loop(options):
    assert assert_same_run(fastopt.Adam, **options)[3] > 0


def test_skipped_steps_match_python_loop():
    x = X.copy()
    x[::50] = 1e30
    result = assert_same_run(
        lambda params: fastopt.NAdam(params, schedules.Cosine(0.1, 26), nonfinite="skip"), data=(x, Y)
    )
    assert 0 < result[4] < 26


@pytest.mark.parametrize("options", [{}, {"clip_norm": 1.0}])
def test_nonfinite_gradient_raises_as_in_python_loop(options):
    x = X.copy()
    x[100:110] = 1e30
    result = assert_same_run(lambda params: fastopt.Adam(params, **options), data=(x, Y), shuffle=False)
    assert "FloatingPointError" in result[0]


def test_invalid_schedule_raises_at_its_step():
    result = assert_same_run(lambda params: fastopt.SGD(params, lambda step: 0.55 - 0.1 * step))
    assert ("ValueError" in result[0], result[3]) == (True, 6)


def test_overridden_step_and_call_are_used():
    calls = []

    class CountingAdam(fastopt.Adam):
        def step(self, grads):
            calls.append("step")
            super().step(grads)

    class CountingMLP(MLP):
        def __call__(self, params, batch):
            calls.append("call")
            return super().__call__(params, batch)

    assert_equal(train(CountingAdam, True), train(fastopt.Adam, True))
    model = CountingMLP([6, 3])
    fastopt.fit(model, fastopt.Adam(model.params), (X, Y), epochs=1, batch_size=100)
    assert calls == ["step"] * 26 + ["call"] * 3


@pytest.mark.parametrize("dtype", [np.float64, np.float16], ids=["compiled", "Python loop"])
def test_optimizer_may_hold_subset_of_params_in_groups(dtype):
    model, expected_model = MLP([6, 17, 3]), MLP([6, 17, 3])
    weights, bias, last_weights, _ = model.params
    optimizer = fastopt.Adam({"matrices": fastopt.Group([last_weights, weights], lr=0.1), "bias": bias})
    rates = zip(expected_model.params, [0.1, 1e-3, 0.1, 0.0], strict=True)
    expected_optimizer = fastopt.Adam([fastopt.Group(param, lr=lr) for param, lr in rates])
    fastopt.fit(model, optimizer, (X.astype(dtype), Y), epochs=1)
    fastopt.fit(expected_model, expected_optimizer, (X.astype(dtype), Y), epochs=1)
    assert_equal(model.params, expected_model.params)
    assert (bias.any(), model.params[3].any()) == (True, False)


def test_optimizer_of_other_arrays_is_rejected():
    with pytest.raises(ValueError, match=r"params\[0\] is not one of model.params"):
        fastopt.fit(MLP([6, 3]), fastopt.Adam(MLP([6, 3]).params), (X, Y), epochs=1)


@pytest.mark.parametrize("dtype", [np.float64, np.float16], ids=["compiled", "Python loop"])
def test_epoch_losses_are_weighted_means_over_all_rows(dtype):
    model, data = MLP([6, 17, 3]), (X.astype(dtype), Y, np.arange(203) * (np.arange(203) < 40))
    history = fastopt.fit(model, fastopt.SGD(model.params, lr=0.0), data, epochs=1, validation=data)
    expected = fastopt.losses.softmax_cross_entropy(model.predict(data[0]), *data[1:])[0]
    assert [*history["loss"], *history["val_loss"]] == pytest.approx([expected] * 2, rel=1e-6)


@pytest.mark.parametrize("dtype", [np.float64, np.float16])
@pytest.mark.parametrize(
    "options", [{}, {"batch_size": 500}, {"batch_size": None, "validation": 0.9}, {"validation": 0.9}]
)
def test_errors_name_row_of_data_set(options, dtype):
    model, x, y = MLP([6, 3]), X.astype(dtype), Y.copy()
    x[150, 3], y[160] = np.nan, 7
    with pytest.raises(ValueError, match=r"data\[0\] has nan at row 150, column 3"):
        fastopt.fit(model, fastopt.SGD(model.params), (x, Y), epochs=1, **options)
    with pytest.raises(ValueError, match=r"\[160\] is 7"):
        fastopt.fit(model, fastopt.SGD(model.params), (X.astype(dtype), y), epochs=1, **options)


def test_loader_and_memory_map_parts_train_like_arrays(tmp_path):
    np.save(tmp_path / "x.npy", X)
    part = fastopt.split((np.load(tmp_path / "x.npy", mmap_mode="r"), Y)).train
    x, y = np.asarray(part[0]), part[1]
    expected = train(fastopt.Adam, True, data=(x, y), batch_size=32, shuffle=False)
    for data in (
        part,
        lambda: ((x[start : start + 32], y[start : start + 32]) for start in range(0, len(x), 32)),
    ):
        assert_equal(train(fastopt.Adam, True, data=data, batch_size=32, shuffle=False), expected)


def test_resuming_from_checkpoint_is_exact_with_dropout(tmp_path):
    for epoch in range(2):
        model = MLP([6, 17, 3], dropout=0.1)
        optimizer = fastopt.Adam(model.params)
        if epoch:
            optimizer.load(tmp_path / "run.npz")
        fastopt.fit(model, optimizer, (X, Y), epochs=1, batch_size=16)
        optimizer.save(tmp_path / "run.npz")
    assert_equal(model.params, train(fastopt.Adam, True)[1])


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a POSIX timer")
def test_interrupt_leaves_whole_step():
    model, expected_model = (MLP([6, 64, 3], dropout=0.1) for _ in range(2))
    optimizer, expected_optimizer = (fastopt.NAdam(item.params) for item in (model, expected_model))
    data = np.tile(X, (1000, 1)), np.tile(Y, 1000)

    def interrupt_after_first_step(*_):
        if optimizer.step_count:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGALRM, interrupt_after_first_step)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    try:
        with pytest.raises(KeyboardInterrupt):
            fastopt.fit(model, optimizer, data, epochs=1, batch_size=1, shuffle=False)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
    assert model.dropout_step == optimizer.step_count < len(data[0])
    for row in range(optimizer.step_count):
        expected_optimizer.step(
            expected_model(expected_model.params, [array[row : row + 1] for array in data])[1]
        )
    assert_equal(model.params, expected_model.params)
    assert_equal(optimizer.state_dict(), expected_optimizer.state_dict())


def init_member(config, rng):
    model = MLP([6, 48, 3], seed=rng.integers(2**32))
    return model, fastopt.Adam(model.params)


def train_member(state, config, rng):
    model, optimizer = state
    optimizer.lr, model.dropout = config["lr"], config["dropout"]
    return state, fastopt.fit(model, optimizer, (X, Y), epochs=2, validation=0.2)["val_loss"][-1]


def test_pbt_on_threads_matches_one_thread():
    space = {"lr": tune.loguniform(1e-3, 0.1), "dropout": tune.uniform(0, 0.3)}
    with ThreadPoolExecutor(2) as pool:
        serial, threaded = (
            tune.pbt(init_member, train_member, space, population=6, rounds=3, mode="min", executor=executor)
            for executor in (None, pool)
        )
    assert threaded.best_score == serial.best_score
    assert_array_equal(threaded.best_state[0].predict(X), serial.best_state[0].predict(X))
