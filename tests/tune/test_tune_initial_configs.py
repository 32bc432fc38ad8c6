"""`initial_configs` in random search and halving."""

from functools import partial

import pytest
from optuna.samplers import GridSampler, TPESampler

from fastopt import tune

SPACE = {"x": tune.uniform(0, 1), "n": tune.randint(0, 3)}
INITIAL_CONFIGS = [{"x": 0.25, "n": 2}, {"x": 0.75}]


def run_search(space=SPACE, **options):
    return tune.random_search(lambda config: config["x"], space, **{"trials": 8, "mode": "min"} | options)


def run_halving(space=SPACE, **options):
    options = {"trials": 8, "rounds": 3, "mode": "min"} | options
    return tune.halving(lambda config, rng: 0, lambda state, config, rng: (0, config["x"]), space, **options)


def get_configs(result):
    return [record.config for record in result.history if record.round == 0]


@pytest.fixture(params=[run_search, run_halving])
def run_method(request):
    return request.param


def test_initial_configs_replace_only_first_samples(run_method):
    first, second, *others = get_configs(run_method(initial_configs=iter(INITIAL_CONFIGS)))
    assert (first, second["x"]) == (INITIAL_CONFIGS[0], 0.75)
    assert second["n"] in range(4)
    assert others == get_configs(run_method())[2:]


@pytest.mark.parametrize("seed", range(5))
def test_finite_space_is_still_sampled_without_replacement(run_method, seed):
    space = {"x": [0, 1], "n": range(3)}
    configs = get_configs(run_method(space, initial_configs=[{"x": 1}] * 3, seed=seed))
    assert [config["x"] for config in configs] == [1, 1, 1, 0, 0, 0]
    assert len({tuple(config.values()) for config in configs}) == 6


def test_repeated_initial_config_runs_each_time(run_method):
    configs = get_configs(run_method({"x": [0, 1]}, initial_configs=[{"x": 1}] * 2))
    assert configs == [{"x": 1}, {"x": 1}, {"x": 0}]


def test_initial_config_selects_option_of_conditional_space(run_method):
    space = {"x": [0], "opt": [{"rule": "sgd"}, {"rule": "adam", "beta": tune.uniform(0.5, 1)}]}
    configs = get_configs(run_method(space, initial_configs=[{"opt": {"rule": "adam"}}] * 4))
    assert all(0.5 <= config["opt"]["beta"] <= 1 for config in configs[:4])


def test_optuna_sampler_learns_from_initial_configs():
    seen_trials = []

    class RecordingSampler(TPESampler):
        def before_trial(self, study, trial):
            seen_trials.append([(item.params, item.value) for item in study.trials if item.value is not None])

    configs = get_configs(run_search(sampler=RecordingSampler(seed=0), initial_configs=INITIAL_CONFIGS))
    assert seen_trials[0] == [(configs[0], 0.25), (configs[1], 0.75)]


def test_grid_sampler_covers_its_grid_after_initial_configs(run_method):
    sampler = GridSampler({"x": [0, 1, 2]}, seed=0)
    configs = get_configs(run_method({"x": range(9)}, sampler=sampler, initial_configs=[{"x": 7}]))
    assert configs[0] == {"x": 7}
    assert sorted(config["x"] for config in configs[1:]) == [0, 1, 2]


@pytest.mark.parametrize("create_sampler", [lambda: None, partial(TPESampler, seed=0, n_startup_trials=3)])
def test_resumed_search_equals_uninterrupted_search(create_sampler, tmp_path):
    options = {"initial_configs": INITIAL_CONFIGS, "directory": tmp_path}
    for _ in range(4):
        run_search(sampler=create_sampler(), callbacks=[lambda record: True], **options)
    expected = run_search(sampler=create_sampler(), initial_configs=INITIAL_CONFIGS)
    assert run_search(sampler=create_sampler(), **options).history == expected.history


def test_directory_rejects_other_initial_configs(run_method, tmp_path):
    expected = run_method(initial_configs=INITIAL_CONFIGS, directory=tmp_path)
    assert run_method(initial_configs=INITIAL_CONFIGS, directory=tmp_path).history == expected.history
    for configs in (None, INITIAL_CONFIGS[:1]):
        with pytest.raises(tune.DirectoryError, match="initial_configs was"):
            run_method(initial_configs=configs, directory=tmp_path)


@pytest.mark.parametrize(
    ("configs", "error", "message"),
    [
        ({"x": 0.5}, TypeError, "list of dicts"),
        ([{}] * 9, ValueError, "more initial_configs than trials=8"),
        ([{}, {"x": 2}], ValueError, r"initial_configs\[1\]: x is 2"),
        ([{"y": 0}], ValueError, "'y', which is not in the space"),
    ],
)
def test_invalid_initial_configs_raise(run_method, configs, error, message):
    with pytest.raises(error, match=message):
        run_method(initial_configs=configs)
