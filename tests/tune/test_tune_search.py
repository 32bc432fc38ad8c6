"""Grid search and random search."""

from itertools import product

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from tuning_problems import SPACE

from fastopt import tune


def compute_distance(config):
    return abs(config["lr"] - 0.1) + config["noise"]


def run_search(objective=compute_distance, space=SPACE, **options):
    return tune.random_search(objective, space, **{"trials": 20, "mode": "min", **options})


@pytest.mark.parametrize(("mode", "best"), [("min", (3, 0)), ("max", (-1, 0))])
def test_grid_tries_each_point_once_and_earliest_tie_wins(mode, best):
    space = {"a": [-1, 3, 2], "b": tune.randint(0, 1), "name": "x"}
    result = tune.grid_search(lambda config: -config["a"], space, mode=mode)
    assert [tuple(record.config.values()) for record in result.history] == list(
        product([-1, 3, 2], [0, 1], ["x"])
    )
    assert (result.best_config["a"], result.best_config["b"]) == best
    assert (result.best_score, result.best_state, result.schedule) == (-best[0], None, [result.best_config])


def test_continuous_and_huge_grids_are_rejected():
    with pytest.raises(TypeError, match="list its values"):
        tune.grid_search(compute_distance, SPACE, mode="min")
    for space in [{"x": tune.randint(-(2**63), 2**63 - 1)}, dict.fromkeys("abcdefghijk", range(100))]:
        with pytest.raises(ValueError, match="more than 10,000,000"):
            tune.grid_search(compute_distance, space, mode="min")


def test_samples_depend_only_on_seed():
    result = run_search(seed=3)
    assert result.best_score == min(compute_distance(record.config) for record in result.history)
    assert run_search(seed=3, space=dict(reversed(SPACE.items()))).history == result.history
    assert run_search(seed=3, trials=30).history[:20] == result.history
    assert run_search(seed=4).history != result.history
    unseeded = run_search(seed=None)
    assert run_search(seed=unseeded.seed).history == unseeded.history != run_search(seed=None).history


def test_test_function_runs_once_on_winner():
    calls = []
    result = run_search(test=lambda config: calls.append(config) or -1)
    assert calls == [result.best_config]
    assert (result.test_score, result.best_score) == (-1, run_search().best_score)


def test_failing_test_function_keeps_result(caplog):
    result = run_search(test=lambda config: 1 / 0)
    assert (result.test_score, result.history) == (None, run_search().history)
    assert "ZeroDivisionError" in result.test_error
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("mode", ["min", "max"])
def test_failures_are_reported_and_never_win(mode, caplog):
    scores = [np.nan, np.inf, -np.inf, None, "1", np.ones(2), np.complex128(1j), 7]
    result = tune.grid_search(lambda config: scores[config["i"]], {"i": range(9)}, mode=mode)
    assert result.best_score == 7
    assert [record.trial for record in result.failures] == [0, 1, 2, 3, 4, 5, 6, 8]
    assert "the score is nan" in result.failures[0].error
    assert "must be one number" in result.failures[-2].error
    assert "Traceback" in result.failures[-1].error
    assert "IndexError" in caplog.text


def test_first_error_is_raised_if_every_trial_fails():
    with pytest.raises(KeyError, match="first"):
        tune.grid_search(lambda config: {}[config["key"]], {"key": ["first", "second"]}, mode="min")


@pytest.mark.parametrize("score", [2, np.float32(2), np.array([[2]])])
def test_scalar_scores_are_converted_to_float(score):
    best = run_search(lambda config: score, trials=1).best_score
    assert (best, type(best)) == (2, float)


def test_masked_score_is_failure():
    losses = np.ma.masked_invalid([[np.nan, np.nan], [1, np.nan]])
    result = tune.grid_search(lambda config: losses[config["i"]].mean(), {"i": [0, 1]}, mode="min")
    assert (result.best_score, len(result.failures)) == (1, 1)


def test_objective_may_modify_its_config():
    assert run_search(lambda config: config.pop("lr")).best_config.keys() == SPACE.keys()


def test_options_are_copied_and_constants_are_shared(tmp_path):
    data = {"rows": np.zeros(3)}
    space = {"widths": [[8], [8, 8]], "library": [np, pytest], "data": tune.constant(data)}

    def objective(config):
        assert config["data"] is data
        config["widths"].insert(0, 784)
        return len(config["widths"])

    for _ in range(2):
        result = tune.grid_search(objective, space, mode="min", test=objective, directory=tmp_path)
        assert [record.score for record in result.history] == [2, 2, 3, 3]
        assert (result.best_config["widths"], result.test_score) == ([8], 2)


def test_resume_runs_only_remaining_trials(tmp_path):
    calls = []
    first = run_search(directory=tmp_path, trials=8, seed=None)
    result = run_search(directory=tmp_path, seed=None, callbacks=[calls.append])
    assert len(calls) == 12
    assert result.history == run_search(seed=first.seed).history
    assert run_search(directory=tmp_path, trials=8, seed=None).history == first.history


@pytest.mark.parametrize(
    ("wider_grid", "new_points"),
    [
        ({"b": [3, 4], "a": [1, 2]}, []),
        ({"a": [0, 1, 2], "b": [4, 3]}, [(0, 4), (0, 3)]),
        ([{"a": [9], "b": [9]}, {"a": [1, 2], "b": [3, 4]}, {"a": 2, "b": [4, 5]}], [(9, 9), (2, 5)]),
    ],
)
def test_widened_grid_runs_only_new_points(wider_grid, new_points, tmp_path):
    calls = []

    def multiply(config):
        calls.append((config["a"], config["b"]))
        return config["a"] * config["b"]

    first = tune.grid_search(multiply, {"a": [1, 2], "b": [3, 4]}, mode="min", directory=tmp_path)
    for _ in range(2):
        result = tune.grid_search(
            multiply, wider_grid, mode="min", directory=tmp_path, allow_changed_code=True
        )
        assert (calls[4:], result.history[:4], len(result.history)) == (
            new_points,
            first.history,
            4 + len(new_points),
        )
        assert all(record.score == record.config["a"] * record.config["b"] for record in result.history)
    with pytest.raises(tune.DirectoryError, match="can only be widened"):
        tune.grid_search(multiply, {"a": [1, 2], "b": [3]}, mode="min", directory=tmp_path)


def test_grid_of_lambdas_can_only_be_appended_to(tmp_path):
    def run_grid(options):
        return tune.grid_search(lambda config: config["f"](), {"f": options}, mode="min", directory=tmp_path)

    one, two, three = lambda: 1, lambda: 2, lambda: 3
    run_grid([one, two])
    with pytest.raises(tune.DirectoryError, match="<lambda> in space"):
        run_grid([three, one, two])
    assert [(record.config["f"], record.score) for record in run_grid([one, two, three]).history] == [
        (one, 1),
        (two, 2),
        (three, 3),
    ]


@pytest.mark.parametrize("trials", [5, 9, 50])
def test_small_space_is_sampled_without_replacement(trials, tmp_path):
    space = {"a": [1, 1, 2, 3], "b": [{"c": tune.randint(0, 1)}, None]}
    run_search(len, space, trials=4, directory=tmp_path)
    result = run_search(len, space, trials=trials, directory=tmp_path)
    assert len({repr(record.config) for record in result.history}) == len(result.history) == min(trials, 9)
    assert result.history == run_search(len, space, trials=trials).history


@pytest.mark.parametrize("model", [[[]], [{"rows": []}], {"name": "plain"}, Ridge()])
def test_single_option_and_model_are_copied_per_trial(model):
    seen = []
    tune.grid_search(lambda config: seen.append(config["m"]) or 0, {"m": model, "i": [0, 1]}, mode="min")
    assert len({*map(id, seen), id(model[0] if isinstance(model, list) else model)}) == 3


@pytest.mark.parametrize(
    "execution_mode", ["in_process", "saved", pytest.param("workers", marks=pytest.mark.slow)]
)
def test_search_returns_best_model(execution_mode, tmp_path):
    def fit(config):
        return {"weights": np.full(10_000, config["lr"])}, compute_distance(config)

    options = {"in_process": {}, "saved": {"directory": tmp_path}, "workers": {"workers": 2}}[execution_mode]
    for _ in range(1 + (execution_mode == "saved")):
        result = run_search(fit, test=lambda model, config: model["weights"][0], **options)
        assert result.best_state["weights"][-1] == result.test_score == run_search().best_config["lr"]
    assert len(list(tmp_path.rglob("*.pkl"))) == (execution_mode == "saved")


@pytest.mark.peers
def test_torch_scores_are_converted_and_torch_models_are_copied():
    torch = pytest.importorskip("torch")
    test_scalar_scores_are_converted_to_float(torch.tensor(2.0, requires_grad=True))
    test_single_option_and_model_are_copied_per_trial(torch.nn.Linear(1, 1))
    result = run_search(lambda config: {"a": 1, "loss": torch.tensor(-0.5)}, trials=1, metric="a")
    assert repr(result.history[0].metrics) == "{'a': 1, 'loss': -0.5}"
