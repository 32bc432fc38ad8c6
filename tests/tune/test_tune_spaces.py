"""Distributions, and how the entries of a space are interpreted."""

from collections import Counter

import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from scipy import stats
from tuning_problems import create_no_state, run_pbt

from fastopt import tune


def sample_values(distribution, count=3000):
    space = {"x": distribution, "so that values may repeat": tune.uniform(0, 1)}
    result = tune.random_search(lambda config: 0, space, trials=count, mode="min")
    return [record.config["x"] for record in result.history]


@pytest.mark.parametrize(
    ("distribution", "reference"),
    [(tune.uniform(-1, 3), stats.uniform(-1, 4)), (tune.loguniform(1e-5, 0.1), stats.loguniform(1e-5, 0.1))],
)
def test_floats_follow_their_prior(distribution, reference):
    values = sample_values(distribution)
    assert {type(value) for value in values} == {float}
    assert stats.kstest(values, reference.cdf).pvalue > 0.01


@pytest.mark.parametrize("distribution", [tune.randint(2, 5), [2, 3, 4, 5], np.arange(2, 6), {5, 4, 3, 2}])
def test_integers_and_choices_are_uniform_and_inclusive(distribution):
    counts = Counter(sample_values(distribution))
    assert sorted(counts) == [2, 3, 4, 5]
    assert {type(value) for value in counts} == {int}
    assert stats.chisquare(list(counts.values())).pvalue > 0.01


@pytest.mark.parametrize("constant", ["adam", None, 0.5, {"depth": 2}, len])
def test_non_collection_is_constant(constant):
    assert sample_values(constant, 2) == [constant] * 2


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(
        [(tune.uniform, float), (tune.loguniform, float), (tune.randint, int), (tune.lograndint, int)]
    ),
    st.integers(-50, 50),
    st.integers(0, 1000),
    st.lists(st.floats(0.01, 100), max_size=30),
)
def test_perturbed_values_keep_their_range_and_type(kind, low, width, factors):
    create, number_type = kind
    low = abs(low) + 1 if create in (tune.loguniform, tune.lograndint) else low
    distribution = create(low, low + width)
    value = distribution.sample(np.random.default_rng(0))
    for factor in factors:
        value = distribution.perturb(value, factor)
        assert type(value) is number_type
        assert low <= value <= low + width


@pytest.mark.parametrize(
    ("distribution", "value", "down", "up"),
    [
        (tune.uniform(0, 10), 5.0, 4.0, 6.0),
        (tune.uniform(0, 10), 10.0, 8.0, 8.0),
        (tune.uniform(0.9, 1), 0.99, 1 - 0.01 / 0.8, 1 - 0.01 / 1.2),
        (tune.loguniform(1e-3, 1), 0.1, 0.08, 0.12),
        (tune.loguniform(1e-3, 1), 0.81, 0.648, 0.9),
        (tune.randint(100, 110), 104, 102, 107),
        (tune.uniform(0, 10), 0.0, 2.0, 2.0),
        (tune.uniform(-10, 0), 0.0, -2.0, -2.0),
        (tune.uniform(-5, 5), 0.0, -1.0, 1.0),
        (tune.randint(0, 99), 1, 0, 2),
        (tune.randint(0, 99), 2, 1, 3),
        (tune.randint(0, 99), 50, 40, 60),
        (tune.randint(-9, 9), 0, -1, 1),
        (tune.randint(-9, 9), -2, -1, -3),
        (tune.choice([128, 32, 64]), 64, 32, 128),
        (tune.choice([128, 32, 64]), 32, 32, 64),
        (tune.choice(["a", "b"]), "a", "a", "a"),
    ],
)
def test_perturbation_moves_small_integers_and_zero(distribution, value, down, up):
    assert [distribution.perturb(value, 0.8), distribution.perturb(value, 1.2)] == pytest.approx([down, up])


def test_perturb_resample_and_factor_probabilities(rng):
    space = {"x": tune.uniform(0, 10)}
    counts = Counter(tune.Perturb()({"x": 5.0}, space, rng)["x"] for _ in range(4000))
    assert [counts[4.0], counts[6.0], len(counts) - 2] == pytest.approx([1500, 1500, 1000], abs=90)
    jitter = tune.Perturb((0.99, 1.01), resample=0)
    assert {jitter({"x": 1.0}, space, rng)["x"] for _ in range(50)} == {0.99, 1.01}


@pytest.mark.parametrize(
    ("create", "error", "message"),
    [
        (lambda: tune.uniform(2, 1), ValueError, "low <= high"),
        (lambda: tune.uniform(0, np.inf), ValueError, "high must be finite"),
        (lambda: tune.uniform(-1e308, 1e308), ValueError, "too wide"),
        (lambda: tune.uniform("0", 1), TypeError, "low must be a number"),
        (lambda: tune.loguniform(0, 1), ValueError, "low > 0"),
        (lambda: tune.randint(0.5, 3), TypeError, "low must be an integer"),
        (lambda: tune.choice([]), ValueError, "from 1 to"),
        (lambda: tune.choice(range(10**12)), ValueError, "100,000"),
        (lambda: tune.choice("abc"), TypeError, "list of options"),
        (lambda: sample_values({"inner": []}), ValueError, r"space\['x'\]\['inner'\].*from 1 to"),
        (lambda: tune.lograndint(0, 9), ValueError, "low >= 1"),
        (lambda: tune.grid_search(len, {"a.b": 1, "a": {"b": [1]}}, mode="min"), ValueError, "named 'a.b'"),
        (lambda: sample_values(stats.norm()), TypeError, "SciPy"),
        (lambda: sample_values(stats.Normal()), TypeError, "SciPy"),
        (lambda: tune.Perturb(factors=1.2), TypeError, "list"),
        (lambda: tune.Perturb(factors=[0]), ValueError, "above 0"),
        (lambda: tune.Perturb(resample=2), ValueError, "resample"),
        (lambda: tune.Truncation(0), ValueError, "exploit=None"),
        (lambda: tune.Truncation(0.6), ValueError, "fraction"),
        (lambda: tune.TTest(window=1), ValueError, "window"),
    ],
)
def test_invalid_arguments_raise(create, error, message):
    with pytest.raises(error, match=message):
        create()


def test_log_scale_integers_follow_their_prior():
    counts = Counter(sample_values(tune.lograndint(1, 9)))
    expected = 3000 * np.log10(1 + 1 / np.arange(1, 10))
    assert stats.chisquare([counts[value] for value in range(1, 10)], expected).pvalue > 0.01


@pytest.mark.parametrize("kind", [tune.uniform, tune.loguniform])
def test_pbt_moves_values_inside_a_narrow_range(kind):
    result = run_pbt(
        lambda state, config, rng: (state, rng.random()), {"x": kind(0.9, 0.9999)}, create_no_state, rounds=99
    )
    copies = [record for record in result.history if record.copied_from is not None]
    assert len(copies) == 98
    assert all(0.9 < item.config["x"] < 0.9999 for item in copies)
    assert all(item.config != result.history[item.parent].config for item in copies)


def list_grid_configs(space):
    return [record.config for record in tune.grid_search(len, space, mode="min").history]


@pytest.mark.parametrize("rates", [[0.1, 0.01], (0.1, 0.01), tune.choice([0.1, 0.01])])
def test_dict_of_options_is_nested_space(rates):
    assert list_grid_configs({"opt": {"inner": {"lr": rates}, 0: "adam"}}) == [
        {"opt": {"inner": {"lr": lr}, 0: "adam"}} for lr in (0.1, 0.01)
    ]


@pytest.mark.parametrize("size", [2, 32, 33, 1000])
def test_array_in_nested_dict_follows_one_rule_at_any_size(size):
    rates = np.geomspace(1e-4, 1, size)
    with pytest.raises(ValueError, match=r"space\['model'\]: .*ambiguous.*tune.choice.*tune.constant"):
        list_grid_configs({"model": {"lr": rates}})
    for model in [{"lr": tune.choice(rates)}, {"lr": list(rates)}, {"lr": rates, "depth": tune.choice([1])}]:
        assert [config["model"]["lr"] for config in list_grid_configs({"model": model})] == list(rates)
    assert [config["lr"] for config in list_grid_configs({"lr": rates})] == list(rates)


@pytest.mark.parametrize(
    "data",
    [
        {"x": np.eye(3), "names": ["a", "b"]},
        {"train": {"y": np.zeros(3)}},
        {"x": pandas.DataFrame({"a": [1, 2]}), "names": ["a"]},
        {"y": pandas.Series([1, 2])},
        {"x": tune.constant(np.eye(3)), "y": np.zeros(3)},
    ],
)
def test_data_set_in_dict_requires_constant(data):
    with pytest.raises(ValueError, match="ambiguous"):
        list_grid_configs({"data": data})
    assert list_grid_configs({"data": tune.constant(data)})[0]["data"] is data


@pytest.mark.parametrize("value", [[1, 2], (0.9, 0.99), np.eye(2), [tune.uniform(0, 1)], stats.norm()])
def test_constant_is_passed_unchanged_at_any_depth(value):
    wrapped, received = tune.constant(value), []
    space = {"top": wrapped, "nested": {"inner": wrapped}, "option": [{"inner": wrapped}]}
    tune.grid_search(lambda config: received.append(config) or 0, space, mode="min")
    (config,) = received
    assert config["top"] is config["nested"]["inner"] is config["option"]["inner"] is value


def test_dict_of_data_frames_is_shared():
    data = {"train": pandas.DataFrame({"a": [1, 2]})}
    assert tune.grid_search(lambda config: config["data"] is data, {"data": data}, mode="min").best_score == 1


@pytest.mark.parametrize(
    "nest", [lambda value: value, lambda value: {"a": value}, lambda value: [None, {"a": (value, 1)}]]
)
@pytest.mark.parametrize(
    "distribution", [FloatDistribution(0, 1), IntDistribution(0, 9), CategoricalDistribution([1, 2])]
)
def test_optuna_distribution_raises(distribution, nest):
    name = type(distribution).__name__
    with pytest.raises(TypeError, match=rf"space\['x'\].*{name} is a distribution of Optuna"):
        list_grid_configs({"x": nest(distribution)})


def test_options_are_not_nested_spaces():
    assert list_grid_configs({"model": [{"widths": [8, 8]}]}) == [{"model": {"widths": [8, 8]}}]


def test_grid_covers_conditional_hyperparameters():
    options = [{"name": "sgd", "momentum": tune.choice([0, 0.9])}, {"betas": (tune.randint(1, 2), 3)}, None]
    assert [point["opt"] for point in list_grid_configs({"opt": options})] == [
        *({"name": "sgd", "momentum": value} for value in (0, 0.9)),
        *({"betas": (value, 3)} for value in (1, 2)),
        None,
    ]


CONDITIONAL = {
    "opt": tune.choice(
        [
            {"name": "sgd", "lr": tune.uniform(1, 2)},
            {"name": "adam", "lr": tune.uniform(3, 4), "eps": tune.randint(5, 6)},
        ]
    ),
    "net": tune.fixed({"width": tune.randint(1, 999)}),
    "decay": [0, tune.loguniform(0.1, 1)],
}


@pytest.mark.parametrize("explore", ["perturb", "pb2"])
def test_pbt_explores_a_conditional_space(explore, tmp_path):
    def check_config(width, config, rng):
        opt = config["opt"]
        assert width == config["net"]["width"]
        assert (1 <= opt["lr"] <= 2, "eps" not in opt) == (opt["name"] == "sgd",) * 2
        return width, rng.random()

    def run_conditional(**options):
        first = [{"opt": {"name": "adam", "eps": 6}, "decay": 0}]
        start = lambda config, rng: config["net"]["width"]  # noqa: E731
        return run_pbt(check_config, CONDITIONAL, start, initial_configs=first, explore=explore, **options)

    run_conditional(directory=tmp_path, rounds=3)
    result = run_conditional(directory=tmp_path, rounds=12)
    assert (result.failures, result.history) == ([], run_conditional(rounds=12).history)
    assert (result.history[0].config["opt"]["eps"], result.history[0].config["decay"]) == (6, 0)
    for item in (result, tune.load(tmp_path)):
        frame = item.to_dataframe()
        assert frame["config.opt.lr"].tolist() == [record.config["opt"]["lr"] for record in result.history]
        assert (frame["config.opt.eps"].isna() == (frame["config.opt.name"] == "sgd")).all()
