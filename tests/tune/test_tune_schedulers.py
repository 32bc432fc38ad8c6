"""Halving, Optuna's samplers, multiple frequencies and PB2."""

import contextlib
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optuna
import pytest
from tuning_problems import (
    SPACE,
    assert_same_run,
    assert_same_state,
    create_no_state,
    init,
    run_pbt,
    run_ranked_pbt,
    train,
)

from fastopt import tune


def run_halving(train=train, space=SPACE, init=init, **options):
    defaults = {"trials": 20, "rounds": 9, "mode": "min", "allow_changed_code": True}
    return tune.halving(init, train, space, **defaults | options)


def count_rounds(result):
    return dict(Counter(record.member for record in result.history))


def run_reference_asha(scores, stops, reduction):
    """Run the single-worker loop of Li et al., then promote one member to the top rung."""
    rungs, promoted, new = [[] for _ in stops], set(), iter(range(len(scores)))
    while True:
        ranked = [
            sorted(rung, key=lambda member: scores[member][stop - 1])
            for rung, stop in zip(rungs, stops, strict=True)
        ]
        jobs = [
            (member, level)
            for level in reversed(range(len(stops) - 1))
            for member in ranked[level][: len(rungs[level]) // reduction]
            if (member, level) not in promoted
        ]
        if not jobs and (member := next(new, None)) is not None:
            jobs = [(member, -1)]
        if not jobs and not rungs[-1]:
            top = max(level for level, rung in enumerate(rungs) if rung)
            jobs = [(ranked[top][0], top)]
        if not jobs:
            return {member: stop for rung, stop in zip(rungs, stops, strict=True) for member in rung}
        promoted.add(jobs[0])
        rungs[jobs[0][1] + 1].append(jobs[0][0])


@pytest.mark.parametrize(
    ("trials", "reduction", "stops"),
    [(81, 3, [1, 3, 9, 27]), (1, 3, [1, 3, 9]), (10, 3, [1, 3, 9, 20]), (50, 2, [2, 4, 8, 11]), (5, 4, [3])],
)
def test_halving_promotions_match_paper(trials, reduction, stops, rng):
    scores, members, calls = rng.random((trials, stops[-1])), iter(range(trials)), []

    def step(state, config, rng):
        calls.append(state)
        return (state[0], state[1] + 1), scores[state]

    options = {"trials": trials, "rounds": stops[-1], "reduction": reduction, "min_rounds": stops[0]}
    result = run_halving(step, init=lambda config, rng: (next(members), 0), **options)
    expected = run_reference_asha(scores, stops, reduction)
    assert (count_rounds(result), len(calls)) == (expected, len(result.history))
    assert result.best_score == min(
        scores[member, -1] for member, rounds in expected.items() if rounds == stops[-1]
    )
    assert result.best_state == (result.lineage[0].member, stops[-1])


def test_halving_result_is_independent_of_timing():
    def train_with_random_delay(*arguments):
        time.sleep(random.random() * 0.005)
        return train(*arguments)

    expected = run_halving()
    with ThreadPoolExecutor(5) as threads:
        assert_same_run(run_halving(train_with_random_delay, executor=threads), expected)
    assert_same_state(tune.replay(init, train, expected), expected.best_state)


def test_halving_resumes_after_every_trial_and_keeps_few_states(tmp_path):
    expected = run_halving()
    for _ in expected.history:
        result = run_halving(directory=tmp_path, callbacks=[lambda record: True])
        assert len(list(tmp_path.rglob("*.pkl"))) <= 10
    assert_same_run(result, expected)
    assert tune.load(tmp_path).best_score == expected.best_score


def test_extended_halving_recomputes_deleted_states(tmp_path):
    run_halving(directory=tmp_path, trials=9)
    result, expected = run_halving(directory=tmp_path, trials=60), run_halving(trials=60)
    assert all(record in result.history for record in expected.history)
    assert_same_state(tune.replay(init, train, result), result.best_state)
    with pytest.raises(tune.DirectoryError, match="is less than the"):
        run_halving(directory=tmp_path)


def test_halving_finishes_a_config_when_early_leaders_diverge(tmp_path):
    def step(age, config, rng):
        return age + 1, np.nan if age > 3 and config["x"] < 0.5 else config["x"]

    for _ in range(2):
        result = run_halving(step, {"x": tune.uniform(0, 1)}, lambda config, rng: 0, directory=tmp_path)
        assert result.best_state == 9
        assert result.best_score == min(
            record.config["x"] for record in result.history if record.config["x"] >= 0.5
        )


def test_halving_races_only_fully_trained_configs():
    result = run_halving(trials=30, evaluate=lambda state, config, rng: np.abs(state["weights"]).mean())
    assert result.race.keys() == {record.trial for record in result.history if record.round == 8}


QUADRATIC_SPACE = {
    "lr": tune.loguniform(1e-4, 1),
    "n": tune.lograndint(1, 64),
    "act": ["a", "b"],
    "x": tune.uniform(0, 1),
}


def compute_quadratic_loss(config):
    return (
        np.log10(config["lr"] / 0.01) ** 2
        + np.log2(config["n"] / 8) ** 2 / 4
        + (config["act"] == "a")
        + config["x"]
    )


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("kind", [optuna.samplers.TPESampler, optuna.samplers.NSGAIISampler])
def test_sampler_matches_optuna_study_across_resume(kind, mode, tmp_path):
    def objective(trial):
        config = {"act": trial.suggest_categorical("act", ["a", "b"])}
        config["lr"] = trial.suggest_float("lr", 1e-4, 1, log=True)
        return compute_quadratic_loss(
            config | {"n": trial.suggest_int("n", 1, 64, log=True), "x": trial.suggest_float("x", 0, 1)}
        )

    study = optuna.create_study(direction=f"{mode}imize", sampler=kind(seed=3))
    study.optimize(objective, 25)
    for trials in (14, 25):
        result = tune.random_search(
            compute_quadratic_loss,
            QUADRATIC_SPACE,
            trials=trials,
            mode=mode,
            sampler=kind(seed=3),
            directory=tmp_path,
        )
    assert [record.config for record in result.history] == [trial.params for trial in study.trials]


def test_unseeded_sampler_resumes_with_stored_scores(tmp_path):
    class RecordingSampler(optuna.samplers.RandomSampler):
        def before_trial(self, study, trial):
            self.known = [
                (finished.params, finished.value) for finished in study.trials if finished.value is not None
            ]

    for trials in (5, 6):
        sampler = RecordingSampler()
        result = tune.random_search(
            compute_quadratic_loss,
            QUADRATIC_SPACE,
            trials=trials,
            mode="min",
            sampler=sampler,
            directory=tmp_path,
        )
    assert sampler.known == [(record.config, record.score) for record in result.history[:5]]


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize("name", ["TPESampler", "GridSampler", "BruteForceSampler", "QMCSampler"])
def test_every_sampler_covers_small_space_once(name):
    space = {"a": [1, 2, 3], "b": ["x", "y"]}
    sampler = getattr(optuna.samplers, name)(*[space] * (name == "GridSampler"), seed=0)
    result = tune.random_search(
        lambda config: 1 / (config["a"] - 1), space, trials=20, mode="min", sampler=sampler
    )
    assert sorted(tuple(record.config.values()) for record in result.history) == [
        (a, b) for a in (1, 2, 3) for b in "xy"
    ]


def test_sampler_improves_halving_in_conditional_space():
    space = QUADRATIC_SPACE | {"extra": [None, {"f": tune.choice([np.abs, np.square])}]}

    def get_late_mean_score(sampler, **options):
        result = run_halving(
            lambda state, config, rng: (state, compute_quadratic_loss(config)),
            space,
            create_no_state,
            trials=60,
            sampler=sampler,
            **options,
        )
        return np.mean(
            [record.score for record in result.history if record.round == 0 and record.member >= 30]
        )

    with ThreadPoolExecutor(2) as threads:
        for options in ({}, {"executor": threads}):
            assert get_late_mean_score(
                optuna.samplers.TPESampler(seed=0), **options
            ) < 0.7 * get_late_mean_score(None)
    with pytest.raises(TypeError, match="Optuna sampler"):
        get_late_mean_score("tpe")


def test_multifrequency_periods_and_asymmetric_migration():
    def get_copies_by_round(values, periods):
        first = [{"x": x} for x in values]
        exploit = tune.MultiFrequency(periods)
        increment_x = lambda config, space, rng: {"x": config["x"] + 0.5}  # noqa: E731
        history = run_ranked_pbt(
            population=8, rounds=3, initial_configs=first, exploit=exploit, explore=increment_x
        ).history
        return [
            {
                record.member: (record.copied_from, record.config["x"])
                for record in history[start : start + 8]
                if record.copied_from is not None
            }
            for start in (8, 16)
        ]

    # Even members are the fast group. Its third takes the slow group's leader with its config.
    first, _ = get_copies_by_round([1, 10, 2, 20, 3, 30, 4, 40], (1, 2))
    assert first == {0: (6, 4.5), 2: (7, 40)}
    # The slow group's third takes the fast leader's state, but its own leader's config.
    first, second = get_copies_by_round([10, 1, 20, 2, 30, 3, 40, 4], (1, 2))
    assert first == {0: (6, 40.5)}
    assert second == {2: (0, 41), 1: (7, 4.5), 3: (0, 4)}


def test_multifrequency_beats_truncation_on_myopic_score():
    def step(total, config, rng):  # a high rate makes progress, but its noise hides that for several rounds
        total = (total or 0) + config["x"]
        return total, total - 5 * config["x"]

    def get_mean_progress(exploit):
        options = {"population": 16, "rounds": 30, "mode": "max", "explore": tune.Perturb(resample=0)}
        space = {"x": tune.loguniform(0.01, 1)}
        return np.mean(
            [
                run_pbt(step, space, create_no_state, exploit=exploit, seed=seed, **options).best_state
                for seed in range(5)
            ]
        )

    assert get_mean_progress("multifrequency") > 2 * get_mean_progress("truncation")


@pytest.mark.parametrize("mode", ["min", "max"])
def test_pb2_selects_configs_with_high_gain(mode):
    def step(total, config, rng):
        gain = 1 - 4 * (config["x"] - 0.7) ** 2 - (config["kind"] != "good")
        total = (total or 0) + (gain if mode == "max" else -gain)
        return total, total

    space = {"x": tune.uniform(0, 1), "kind": ["bad", "good", "worse"]}
    result = run_pbt(
        step, space, create_no_state, population=4, rounds=24, mode=mode, explore=tune.PB2(candidates=100)
    )
    late = [record for record in result.history[48:] if record.copied_from is not None]
    gains = [
        (record.score - result.history[record.parent].score) * (1 if mode == "max" else -1) for record in late
    ]
    assert np.mean(gains) > 0.5  # of at most 1, where draws from the prior gain -0.16


@pytest.mark.parametrize("options", [{"exploit": "multifrequency"}, {"explore": tune.PB2(20, 20)}])
def test_multifrequency_and_pb2_resume_exactly_with_failures(options, tmp_path):
    def train_or_fail(state, config, rng):
        state, score = train(state, config, rng)
        return state, np.nan if config["noise"] > 0.85 else score

    options = options | {"population": 10, "rounds": 4}
    expected = run_pbt(train_or_fail, **options)
    for last in (13, 24, 27, 35):
        with contextlib.suppress(FloatingPointError):
            run_pbt(
                train_or_fail,
                directory=tmp_path,
                callbacks=[lambda record, last=last: record.trial == last],
                **options,
            )
    assert_same_run(run_pbt(train_or_fail, directory=tmp_path, **options), expected)
    assert len(run_pbt(train_or_fail, asynchronous=True, **options).history) == 40


COMPOSITE_OPTIONS = [
    [(8,), (8, 8), (16, 4)],
    [[8], [8, 8], None],
    [{"depth": 1}, {"depth": 2}, "auto"],
    [np.tanh, abs, np.float32],
]


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning", "ignore:.*contains a value")
@pytest.mark.parametrize("options", COMPOSITE_OPTIONS)
def test_grid_and_fixed_samplers_name_composite_options(options, tmp_path):
    def search(sampler, trials, directory=None):
        space = {"layers": options, "x": tune.randint(0, 99)}
        result = tune.random_search(
            len, space, trials=trials, mode="min", sampler=sampler, directory=directory
        )
        return [(record.config["layers"], record.config["x"]) for record in result.history]

    for trials in (1, 9):
        points = search(
            optuna.samplers.GridSampler({"layers": options[1:], "x": [5]}, seed=0), trials, tmp_path
        )
    assert sorted(points, key=str) == sorted([(option, 5) for option in options[1:]], key=str)
    sampler = optuna.samplers.PartialFixedSampler({"layers": options[1]}, optuna.samplers.TPESampler(seed=0))
    assert [layers for layers, _ in search(sampler, 12)] == [options[1]] * 12


@pytest.mark.parametrize("options", [*COMPOSITE_OPTIONS, [np.eye(2), np.ones(2)], [object(), np], [1, True]])
def test_sampler_draws_any_options_without_warning(options):
    space = {"option": options, "x": tune.uniform(0, 1)}
    sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=6)
    result = tune.random_search(len, space, trials=12, mode="min", sampler=sampler)
    assert {id(record.config["option"]) for record in result.history} == set(map(id, options))
