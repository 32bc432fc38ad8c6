"""`Result.to_optuna_study`."""

import math

import numpy as np
import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState
from tuning_problems import run_pbt

from fastopt import tune

SPACE = {
    "lr": tune.loguniform(1e-4, 1),
    "dropout": tune.uniform(0, 0.5),
    "width": tune.fixed(tune.lograndint(8, 64)),
    "depth": tune.randint(1, 3),
    "activation": ["relu", None],
    "data": tune.constant(np.zeros(3)),
}


def objective(config):
    return -abs(math.log10(config["lr"]) + 2)


def test_search_exports_configs_scores_metrics_and_times():
    result = tune.random_search(
        lambda config: {"score": objective(config), "size": 3}, SPACE, trials=30, mode="max", metric="score"
    )
    study = result.to_optuna_study()
    assert (study.best_trial.number, study.best_value) == (result.lineage[0].trial, result.best_score)
    for trial, record in zip(study.trials, result.history, strict=True):
        assert trial.params == {name: value for name, value in record.config.items() if name != "data"}
        assert (trial.value, trial.user_attrs["size"]) == (record.score, 3)
        assert trial.datetime_start.timestamp() == pytest.approx(record.started, abs=1e-5)
        assert trial.duration.total_seconds() == pytest.approx(record.seconds, abs=1e-5)
    assert study.best_trial.distributions == {
        "lr": FloatDistribution(1e-4, 1, log=True),
        "dropout": FloatDistribution(0, 0.5),
        "width": IntDistribution(8, 64, log=True),
        "depth": IntDistribution(1, 3),
        "activation": CategoricalDistribution(["relu", None]),
    }
    assert next(iter(optuna.importance.get_param_importances(study))) == "lr"


def test_failed_trial_is_exported_with_its_error():
    result = tune.grid_search(lambda config: 1 / config["x"], {"x": [0, 1]}, mode="min")
    failed, complete = result.to_optuna_study().trials
    assert (failed.state, failed.params, complete.state) == (TrialState.FAIL, {"x": 0}, TrialState.COMPLETE)
    assert "ZeroDivisionError" in failed.user_attrs["error"]


def test_halving_exports_one_trial_per_config():
    def train(total, config, rng):
        return total + objective(config), total + objective(config)

    result = tune.halving(lambda config, rng: 0, train, SPACE, trials=18, rounds=3, mode="max")
    study = result.to_optuna_study()
    assert (len(study.trials), study.best_value) == (18, result.best_score)
    for trial in study.trials:
        scores = [record.score for record in result.history if record.member == trial.number]
        assert (trial.intermediate_values, trial.value) == (dict(enumerate(scores)), scores[-1])
        assert trial.state == (TrialState.COMPLETE if len(scores) == 3 else TrialState.PRUNED)
    first_rung = result.to_optuna_study(rounds=1).get_trials(states=[TrialState.COMPLETE])
    assert [trial.value for trial in first_rung] == [objective(trial.params) for trial in study.trials]
    with pytest.raises(ValueError, match="rounds"):
        result.to_optuna_study(rounds=0)


def test_pbt_exports_each_member_with_its_lineage():
    result = run_pbt()
    study = result.to_optuna_study()
    assert [trial.value for trial in study.trials] == [record.score for record in result.history[-5:]]
    assert study.best_params["lr"] == result.best_config["lr"]
    assert study.best_trial.intermediate_values == {record.round: record.score for record in result.lineage}


def test_objects_and_conditional_spaces_survive_database_and_load(tmp_path):
    space = {
        "opt": [{"lr": tune.uniform(0, 1)}, {"lr": tune.loguniform(0.1, 1), "beta": tune.uniform(0, 1)}],
        "layers": [(8,), (8, 8), "a" * 300],
        "flag": [1, True, 1.0],
        "decay": ["off", tune.uniform(0, 1)],
        "function": [np.abs, math.inf],
    }
    result = tune.random_search(lambda config: 1, space, trials=12, mode="min", directory=tmp_path)
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(f"{tmp_path}/log"))
    result.to_optuna_study(storage=storage, study_name="run")
    trials = optuna.load_study(study_name="run", storage=storage).trials
    loaded_trials = tune.load(tmp_path).to_optuna_study().trials
    assert [trial.params for trial in trials] == [trial.params for trial in loaded_trials]
    assert {trial.params["function"] for trial in trials} == {"absolute", "inf"}
    for trial, record in zip(trials, result.history, strict=True):
        config, params = record.config, trial.params
        assert (params["opt.lr"], params.get("opt.beta")) == (config["opt"]["lr"], config["opt"].get("beta"))
        assert (params["flag"], params["decay"]) == (repr(config["flag"]), config["decay"])


def test_run_without_finished_trials_exports_empty_study(tmp_path):
    with tune.Controller(SPACE, rounds=1, mode="min", directory=tmp_path) as controller:
        controller.ask()
        assert tune.load(tmp_path).to_optuna_study().trials == []
