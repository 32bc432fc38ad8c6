"""Scores as dicts, evaluation and the race, timeouts, callbacks, leases and live runs."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tuning_problems import SPACE, assert_same_run, assert_same_state, init, run_pbt, run_ranked_pbt, train

from fastopt import tune


def run_grid(objective, size=6, **options):
    return tune.grid_search(objective, {"i": range(size)}, mode="max", **options)


def test_records_keep_all_metrics_and_timestamps(tmp_path):
    def objective(config):
        i = config["i"]
        return {"acc": i if i < 5 else np.nan, "loss": np.array(-0.5 * i), "n": np.int8(i), "odd": np.inf}

    before = time.time()
    result = run_grid(objective, metric="acc", directory=tmp_path)
    for view in (result, tune.load(tmp_path)):
        assert view.history[3].metrics == {"acc": 3, "loss": -1.5, "n": 3, "odd": np.inf}
        assert (view.best_score, view.failures[0].metrics["loss"]) == (4, -2.5)
        assert all(before <= record.started <= record.ended <= time.time() for record in view.history)
        frame = view.to_dataframe()
        assert frame["metrics.loss"].tolist() == [-0.5 * i for i in range(6)]
        assert frame["ended"][0].timestamp() == pytest.approx(view.history[0].ended, abs=1e-3)
    with pytest.raises(tune.DirectoryError, match="metric was 'acc'"):
        run_grid(objective, metric="loss", directory=tmp_path)


@pytest.mark.parametrize(
    ("score", "metric", "message"),
    [
        ({"acc": 1}, None, r"one of \['acc'\] as metric="),
        ({"acc": 1}, "loss", "without 'loss'"),
        (None, None, "not NoneType"),
        ((0.5, 0.9), None, "not tuple"),
        (np.ones(2), None, "shape"),
    ],
)
def test_invalid_score_type_raises_at_first_trial(score, metric, message):
    calls = []
    with pytest.raises(TypeError, match=message):
        run_grid(lambda config: calls.append(config) or score, metric=metric)
    with pytest.raises(TypeError, match=message):
        run_pbt(lambda state, config, rng: calls.append(config) or (state, score), metric=metric)
    assert len(calls) == 2


def evaluate_destructively(state, config, rng):
    score = np.abs(state["weights"]).mean() + rng.normal(0, 0.01)
    state["weights"][:] = np.nan
    return score


@pytest.mark.parametrize("execution_mode", ["in_process", "saved", "workers"])
def test_evaluate_ranks_members_without_modifying_states(execution_mode, tmp_path):
    options = {"in_process": {}, "saved": {"directory": tmp_path}, "workers": {"workers": 2}}[execution_mode]
    result, expected = (
        run_pbt(evaluate=evaluate_destructively, **options),
        run_pbt(evaluate=evaluate_destructively),
    )
    assert_same_run(result, expected)
    assert (result.failures, result.race) == ([], expected.race)
    assert_same_state(result.best_state, tune.replay(init, train, result))
    assert [record.metrics["train"] for record in result.history[:5]] == [
        record.score for record in run_pbt().history[:5]
    ]
    worst = max(result.history[:5], key=lambda record: record.score)
    assert [record.member for record in result.history[5:10] if record.copied_from is not None] == [
        worst.member
    ]


def test_race_reduces_selection_bias(tmp_path):
    calls = []

    def evaluate(state, config, rng):
        calls.append(config["x"])
        return config["x"] + 3 * rng.normal(size=10)[int(config["x"])]

    def run_noisy(seed, **options):
        return run_ranked_pbt(
            lambda state, config, rng: (state, None),
            population=10,
            rounds=1,
            evaluate=evaluate,
            seed=seed,
            **options,
        )

    unraced_values = [run_noisy(seed, race=None).best_config["x"] for seed in range(30)]
    raced = [run_noisy(seed, race=tune.Race(6, 40)) for seed in range(30)]
    assert np.mean(unraced_values) < 8.2 < 8.7 < np.mean([result.best_config["x"] for result in raced])
    assert all(
        result.best_score == pytest.approx(max(map(np.mean, result.race.values()))) for result in raced
    )
    calls.clear()
    first, repeated, loaded = (
        run_noisy(1, directory=tmp_path),
        run_noisy(1, directory=tmp_path),
        tune.load(tmp_path),
    )
    assert len(calls) == 10 + 5 * 5
    assert first.lineage == repeated.lineage == loaded.lineage
    assert first.best_score == repeated.best_score == loaded.best_score


def test_extended_run_with_race_equals_uninterrupted_run(tmp_path):
    run_pbt(evaluate=evaluate_destructively, directory=tmp_path, rounds=3)
    result, expected = (
        run_pbt(evaluate=evaluate_destructively, directory=tmp_path),
        run_pbt(evaluate=evaluate_destructively),
    )
    assert_same_run(result, expected)
    assert result.race == expected.race == tune.load(tmp_path).race


@pytest.mark.parametrize("stop_value", [True, np.True_, pytest.param("tensor", marks=pytest.mark.peers)])
def test_callback_stops_run_that_can_be_resumed(stop_value, tmp_path):
    if stop_value == "tensor":
        stop_value = pytest.importorskip("torch").tensor(True)
    records = []
    callbacks = [lambda record: stop_value if record.trial == 12 else 7, records.append]
    result = run_pbt(callbacks=callbacks, directory=tmp_path)
    assert (result.stopped_by, len(records), result.history) == ("callback", 13, records)
    assert_same_state(result.best_state, tune.replay(init, train, result))
    assert_same_run(run_pbt(directory=tmp_path), run_pbt())


@pytest.mark.parametrize("on_threads", [False, True])
def test_no_trial_starts_after_timeout(on_threads):
    with ThreadPoolExecutor(2) as threads:
        options = {"executor": threads} if on_threads else {}
        result = run_grid(lambda config: time.sleep(0.02) or config["i"], 1000, timeout=0.1, **options)
    assert (result.stopped_by, result.failures, result.running) == ("timeout", [], [])
    assert result.best_score + 1 == len(result.history) < 500
    assert run_grid(len, timeout=1e6).stopped_by is None


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"timeout": 0}, ValueError, "timeout must be above 0"),
        ({"trial_timeout": 1, "executor": ThreadPoolExecutor()}, ValueError, "cannot stop a trial"),
        ({"callbacks": [lambda: 0]}, TypeError, r"callback\(record\)"),
        ({"metric": 0}, TypeError, "metric must be"),
        ({"worker": 2}, TypeError, "unexpected keyword argument 'worker'"),
        ({"evaluate": lambda state: 0}, TypeError, r"evaluate\(state, config, rng\)"),
        ({"race": 3}, TypeError, "tune.Race"),
        ({"exploit": "multifrequency"}, ValueError, "population of 8"),
    ],
)
def test_invalid_options_raise_before_anything_is_stored(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        run_pbt(directory=tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("lease", [100, None])
def test_controller_reissues_trial_with_expired_lease(lease, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    controller = tune.Controller(SPACE, population=3, rounds=1, mode="min", lease=lease)
    lost, slow, fast = iter(controller.ask, None)
    controller.tell(fast, "quick", 3)
    now[0] = 59
    controller.renew(slow)
    assert controller.ask() is None
    now[0] = 101
    (repeated,) = iter(controller.ask, None)
    assert (repeated.number, repeated.config, repeated.rng.random()) == (
        lost.number,
        lost.config,
        lost.rng.random(),
    )
    controller.tell(repeated, "again", 1)
    controller.tell(lost, "too late", 0)
    controller.tell(slow, "slow", 2)
    assert (controller.done, controller.result().best_state) == (True, "again")


def test_load_returns_running_trial_and_leader_of_live_run(tmp_path):
    views = []

    def load_and_train(*arguments):
        views.append(tune.load(tmp_path))
        return train(*arguments)

    result = run_pbt(load_and_train, SPACE | {"shape": [np.abs]}, directory=tmp_path)
    assert np.isnan(views[0].best_score)
    for trial, view in enumerate(views):
        assert (view.live, len(view.history), [record.trial for record in view.running]) == (
            True,
            trial,
            [trial],
        )
        assert not trial or np.abs(view.best_state["weights"]).mean() == view.best_score
    finished = tune.load(tmp_path)
    assert (finished.live, finished.running, finished.best_score) == (False, [], result.best_score)
    with pytest.raises(ValueError, match="without the objects"):
        tune.replay(init, train, finished)


def test_loaded_run_with_json_configs_can_be_replayed(tmp_path):
    def accumulate(total, config, rng):
        return (total or 0) + config["x"] * rng.random(), config["x"]

    result = run_ranked_pbt(accumulate, directory=tmp_path)
    assert tune.replay(lambda config, rng: None, accumulate, tune.load(tmp_path)) == result.best_state


@pytest.mark.parametrize(
    ("read_config", "warns"),
    [
        (lambda config: 0, True),
        (lambda config: config["x"], False),
        (lambda config: config.get("x"), False),
        (lambda config: (lambda x: x)(**config), False),
    ],
)
def test_warns_if_only_init_reads_hyperparameter(read_config, warns, caplog):
    result = run_ranked_pbt(
        lambda state, config, rng: (state, read_config(config)), lambda config, rng: (config["x"], config)
    )
    assert caplog.text.count("init reads config['x'] and train does not") == warns
    assert type(result.best_state[1]) is dict
