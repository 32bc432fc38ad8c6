"""Population Based Training: exploit, explore, failures and replay."""

import numpy as np
import pytest
from scipy import stats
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

import fastopt
import pbt_toy
from fastopt import tune
from fastopt.tune.schedulers.exploit import compute_welch_p_value


def get_copy_records(result):
    return [record for record in result.history if record.copied_from is not None]


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize(("population", "count"), [(1, 0), (2, 1), (3, 1), (9, 1), (10, 2), (80, 16)])
def test_truncation_replaces_worst_fifth_with_best_fifth(population, count, mode):
    best_first = list(range(population))[:: 1 if mode == "min" else -1]
    children = get_copy_records(run_ranked_pbt(population=population, rounds=2, mode=mode))
    assert {child.member for child in children} == set(best_first[population - count :])
    assert {child.copied_from for child in children} <= set(best_first[:count])
    assert count < 16 or len({child.copied_from for child in children}) > 5


@pytest.mark.parametrize("population", [1, 2, 3])
@pytest.mark.parametrize("exploit", ["truncation", "tournament", "ttest", tune.Truncation(0.5)])
def test_leader_of_small_population_never_copies(population, exploit):
    result = run_ranked_pbt(population=population, exploit=exploit, explore=None)
    for start in range(0, 5 * population, population):
        leader = max(result.history[start : start + population], key=lambda record: record.score)
        assert result.history[leader.trial + population].parent == leader.trial
    assert (result.best_score, len(result.history)) == (population - 1, population * 6)


def test_tournament_copies_better_rival_half_the_time():
    children = get_copy_records(run_ranked_pbt(population=100, rounds=2, exploit="tournament"))
    assert all(child.copied_from > child.member for child in children)
    assert 38 < len(children) < 62


@pytest.mark.parametrize("mode", ["min", "max"])
def test_t_test_decisions_match_scipy(mode):
    result = run_ranked_pbt(
        lambda state, config, rng: (state, config["x"] + rng.normal()),
        population=2,
        rounds=150,
        mode=mode,
        exploit=tune.TTest(window=4, alpha=0.2),
    )
    history = result.history

    def get_recent_scores(trial, count=4):
        return (
            []
            if trial is None or not count
            else [history[trial].score, *get_recent_scores(history[trial].parent, count - 1)]
        )

    assert not any(record.copied_from is not None for record in history[:4])
    for record in history[4:]:
        own_scores, rival_scores = (
            get_recent_scores(record.trial - 2),
            get_recent_scores((record.trial - 2) ^ 1),
        )
        alternative = "greater" if mode == "max" else "less"
        p_value = stats.ttest_ind(rival_scores, own_scores, equal_var=False, alternative=alternative).pvalue
        assert (record.copied_from is not None) == (p_value < 0.2)
    assert len(get_copy_records(result)) > 5


def test_welch_p_value_matches_scipy(rng):
    for _ in range(200):
        a, b = (rng.normal(rng.normal(), 10 ** rng.uniform(-2, 1), rng.integers(2, 60)) for _ in range(2))
        expected = stats.ttest_ind(a, b, equal_var=False, alternative="greater").pvalue
        for scale in (1, 1e300):
            assert compute_welch_p_value(a * scale, b * scale) == pytest.approx(expected, rel=1e-9, abs=0)
    assert [compute_welch_p_value([x] * 3, [0.1] * 3) for x in (0, 0.1, 1)] == [1, 1, 0]


def test_child_uses_parent_momentum_and_own_learning_rate():
    def step(opt, config, rng):
        opt.lr, before = config["x"], opt.params.item()
        opt.step(np.array(1.0))
        return opt, before - opt.params.item()

    result = run_ranked_pbt(step, lambda config, rng: fastopt.SGD(np.array(0.0), momentum=0.5))
    assert any(child.config != result.history[child.parent].config for child in get_copy_records(result))
    for record in result.history:
        assert record.score == pytest.approx(record.config["x"] * (2 - 0.5**record.round))


def test_child_can_copy_only_weights():
    def new_optimizer(state, config):
        return {"weights": state["weights"], "opt": fastopt.Adam(state["weights"])}

    result = run_pbt(copy_config=False, explore=None, on_copy=new_optimizer, rounds=12, population=10, seed=1)
    assert all(record.config == result.history[record.member].config for record in result.history)
    last_copy = max(record.round for record in result.lineage if record.copied_from is not None)
    assert result.best_state["opt"].step_count == sum(
        config["steps"] for config in result.schedule[last_copy:]
    )
    assert_same_state(tune.replay(init, train, result), result.best_state)


@pytest.mark.parametrize("copy_config", [True, False])
def test_fixed_hyperparameter_is_copied_with_state(copy_config):
    def check_width(width, config, rng):
        assert width == config["width"]
        return width, rng.random()

    space = {"width": tune.fixed(tune.randint(1, 999)), "lr": SPACE["lr"]}
    result = run_pbt(check_width, space, lambda config, rng: config["width"], copy_config=copy_config)
    assert get_copy_records(result)
    assert not result.failures


def test_members_get_separate_copies_of_same_option():
    def get_model(config, rng):
        return config["model"]

    def append_to_model(model, config, rng):
        model.append(0)
        return model, len(model)

    space = {"model": tune.fixed([["a"], ["b"]])}
    result = run_pbt(append_to_model, space, get_model)
    assert all(record.score == record.round + 2 for record in result.history)
    assert tune.replay(get_model, append_to_model, result) == result.best_state
    tune.Controller(space, rounds=1, mode="min").ask().config["model"].clear()
    assert space["model"].options == [["a"], ["b"]]


def test_exploration_escapes_zero_in_toy_problem():
    for explore in ("perturb", tune.Perturb(resample=0)):
        assert min(pbt_toy.run_pbt(seed, explore=explore).best_score for seed in range(5)) > 1.19


def test_custom_exploit_and_explore_functions():
    result = run_ranked_pbt(
        exploit=lambda record, ranking, rng: ranking[0],
        explore=lambda config, space, rng: {"x": np.int64(config["x"] + 1)},
    )
    assert [config["x"] for config in result.schedule] == [4, 5, 6, 7, 8, 9]
    assert type(result.best_config["x"]) is float
    with pytest.raises(ValueError, match="explore: x is -1, outside"):
        run_ranked_pbt(explore=lambda config, space, rng: {"x": -1})
    with pytest.raises(TypeError, match="exploit must return a record"):
        run_ranked_pbt(exploit=lambda record, ranking, rng: 0)


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("exploit", ["truncation", "tournament", "ttest"])
def test_replay_reproduces_best_state_exactly(exploit, asynchronous):
    result = run_pbt(exploit=exploit, asynchronous=asynchronous, rounds=15)
    assert get_copy_records(result)
    assert result.best_score == min(record.score for record in result.history[-5:])
    assert [record.parent for record in result.lineage] == [
        None,
        *(record.trial for record in result.lineage[:-1]),
    ]
    assert result.schedule[-1] == result.best_config
    assert_same_state(tune.replay(init, train, result), result.best_state)


def test_test_function_gets_one_copy_of_best_state():
    calls = []

    def overwrite_weights(state, config):
        calls.append(config)
        state["weights"][:] = 0
        return "held out"

    result = run_pbt(test=overwrite_weights)
    assert (calls, result.test_score) == ([result.best_config], "held out")
    assert_same_run(result, run_pbt())


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("exploit", ["truncation", "tournament", "ttest", None])
def test_failed_trial_is_never_parent_or_winner(exploit, asynchronous):
    def train_or_fail(state, config, rng):
        state, score = train(state, config, rng)
        if (draw := rng.random()) < 0.2:
            state["weights"][:] = np.nan
            return state, np.nan if draw < 0.1 else 1 // 0
        return state, score

    result = run_pbt(train_or_fail, population=12, exploit=exploit, asynchronous=asynchronous)
    failed = {record.trial for record in result.failures}
    assert not failed & ({record.parent for record in result.history} | {result.lineage[-1].trial})
    assert {"the score is nan" in record.error for record in result.failures} == {True, False}
    assert any("in train_or_fail" in record.error for record in result.failures)
    assert (len(result.history) == 72) == (exploit is not None)
    assert_same_state(tune.replay(init, train_or_fail, result), result.best_state)


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("good_rounds", [0, 2])
def test_first_error_is_raised_if_every_member_keeps_failing(good_rounds, asynchronous):
    errors = []

    def fail_from_round(age, config, rng):
        if age >= good_rounds:
            errors.append(LookupError(len(errors)))
            raise errors[-1]
        return age + 1, 0

    with pytest.raises(LookupError, match="Every member") as caught:
        run_ranked_pbt(fail_from_round, lambda config, rng: 0, asynchronous=asynchronous)
    assert caught.value in errors[: 5 if asynchronous else 1]


def train_unreliably(total, config, rng):
    """Fail 40% of the trials after the first round."""
    if total is not None and rng.random() < 0.4:
        raise MemoryError
    total = np.full(10_000, config["x"]) + (0 if total is None else total)
    return total, total[0]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_run_continues_while_a_member_has_a_good_state(asynchronous):
    recovery_count = 0
    for seed in range(25):
        result = run_ranked_pbt(
            train_unreliably, population=4, rounds=20, seed=seed, asynchronous=asynchronous
        )
        assert len(result.history) == 80
        assert result.best_state[0] == result.best_score
        assert result.best_score == pytest.approx(sum(config["x"] for config in result.schedule), rel=1e-12)
        assert all(record.copied_from != record.member for record in result.history)
        recovery_count += "xxxx" in "".join("x" if record.error else "." for record in result.history)
    assert recovery_count > 10


@pytest.mark.parametrize("rounds", [3, 4])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_round_in_which_every_member_fails_restarts_from_previous_leader(asynchronous, rounds, tmp_path):
    def run_with_failures(**options):
        def train_or_fail(total, config, rng):
            return train_unreliably(None, config, rng) if rng.random() not in third_round else 1 // 0

        return run_ranked_pbt(
            train_or_fail, population=3, rounds=rounds, asynchronous=asynchronous, **options
        )

    with tune.Controller({}, population=3, rounds=3, mode="max", exploit=None) as controller:
        draws = [controller.tell(trial, 0, 0) or trial.rng.random() for trial in iter(controller.ask, None)]
    third_round = draws[6:]
    result = run_with_failures()
    assert [record.trial for record in result.failures] == [6, 7, 8]
    leader = max(result.history[3:6], key=lambda record: record.score)
    assert (result.lineage[-1].trial if rounds == 3 else result.history[9].parent) == leader.trial
    assert result.best_state[0] == result.best_score
    for stop in range(5, 3 * rounds):
        resumed = run_with_failures(directory=tmp_path, callbacks=[lambda record: record.trial >= stop])  # noqa: B023
    assert asynchronous or resumed.history == result.history
    assert tune.load(tmp_path).best_state[0] == resumed.best_score


@pytest.mark.parametrize("asynchronous", [False, True])
def test_persistent_failure_ends_a_long_run(asynchronous):
    with pytest.raises(ZeroDivisionError) as caught:
        run_ranked_pbt(
            lambda state, config, rng: (1, 1 / (state is None)), rounds=10**6, asynchronous=asynchronous
        )
    assert (len(caught.value.result.failures), caught.value.result.best_state) == (50, 1)


def test_initial_configs_are_completed_and_converted():
    given = [{"noise": 1, "steps": 2.0}, {"shape": np.abs, "lr": np.float32(0.001)}]
    first, second = (record.config for record in run_pbt(initial_configs=given).history[:2])
    assert (repr(first["noise"]), repr(first["steps"]), first.keys()) == ("1.0", "2", SPACE.keys())
    assert (second["shape"], second["lr"]) == (np.abs, pytest.approx(0.001))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mode": "best"}, ValueError, "mode must be"),
        ({"population": 0}, ValueError, "population"),
        ({"population": 10**12}, ValueError, "population"),
        ({"rounds": 1.5}, TypeError, "rounds"),
        ({"seed": -1}, ValueError, "seed"),
        ({"asynchronous": "no"}, TypeError, "asynchronous"),
        ({"exploit": "best"}, ValueError, "'truncation'"),
        ({"workers": 0}, ValueError, "workers"),
        ({"executor": 2}, TypeError, "or a Dask Client"),
        ({"executor": 2, "workers": 2}, ValueError, "not both"),
        ({"space": [1]}, TypeError, "dict"),
        ({"initial_configs": {"lr": 0.1}}, TypeError, "list of dicts"),
        ({"initial_configs": [{"rl": 0.1}]}, ValueError, "'rl', which is not in the space"),
        ({"initial_configs": [{"lr": 2}]}, ValueError, "outside loguniform"),
        ({"initial_configs": [{}] * 6}, ValueError, "population=5"),
        ({"train": create_no_state}, TypeError, r"train\(state, config, rng\)"),
        ({"test": lambda state: 0}, TypeError, r"test\(state, config\)"),
    ],
)
def test_invalid_arguments_raise_before_anything_is_stored(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        run_pbt(directory=tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_invalid_return_values_raise():
    with pytest.raises(TypeError, match=r"pair \(state, score\)"):
        run_pbt(lambda state, config, rng: 0.5)
    with pytest.raises(TypeError, match="state must be picklable"):
        run_pbt(lambda state, config, rng: ((x for x in []), 0.5))
