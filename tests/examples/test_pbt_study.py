"""bench/pbt_study.py gives its methods equal compute, and resumes from its log."""

import importlib
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def study(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    module = importlib.import_module("pbt_study")
    monkeypatch.setattr(module, "POPULATION", 4)
    return module


def test_methods_learn_at_equal_cost_and_resume(study, tmp_path, capsys):
    log_path = tmp_path / "log.jsonl"
    arguments = ["report", str(tmp_path), "--log", str(log_path), "--tasks", "friedman", "--seeds", "0", "1"]
    arguments += ["--methods", "cosine search", "ASHA", "PBT", "PBT, restarts"]
    study.main(arguments)
    runs, tables = study.read_log(log_path), capsys.readouterr().out
    assert len(runs) == 8
    for run in runs.values():
        # ASHA's cost depends on its promotions, which vary widely among so few configs.
        assert run["cost"] == pytest.approx(1, abs=0.5 if run["method"] == "ASHA" else 0.02)
        assert run["test_loss"] < 0.5  # The targets have variance 1.
    study.main(arguments)
    assert (study.read_log(log_path), capsys.readouterr().out) == (runs, tables)


@pytest.mark.parametrize("name", ["pendulum", "reacher"])
def test_policy_gradient_reduces_cost(name, study, rng):
    task = study.create_task(name, None)
    config = {"lr": 0.01, "weight_decay": 0.0, "one_minus_beta1": 0.1, "action_noise": 0.5, "discount": 0.9}
    optimizer = task.create_optimizer(config, rng)
    initial_cost = task.compute_loss(optimizer.params, "test")
    for _ in range(12):
        task.train_round(optimizer, config, rng)
    np.testing.assert_array_less(task.compute_loss(optimizer.ema_params, "test"), 0.8 * initial_cost)
