"""What tuning itself costs, with trials that do no real work.

Ray Tune takes part only with FASTOPT_BENCH_RAY=1. It adds minutes, and its compiled servers may look for a
route to a public DNS address whatever the settings.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec

import cloudpickle
import numpy as np
import pytest

import fastopt
import tuning_ray
from fastopt import tune
from fastopt._runtime.timing import TimedFunction
from tuning_ray import MEMBERS, ROUNDS, STATE_SIZE

# As from a script. By name, each worker would import this file, and pytest with it.
cloudpickle.register_pickle_by_value(sys.modules[__name__])

SPACE = {"lr": tune.loguniform(1e-5, 1e-1), "decay": tune.uniform(0, 0.1)}
STATES = {
    "an array": lambda config, rng: np.ones(STATE_SIZE, np.float32),
    "weights and Adam": lambda config, rng: fastopt.Adam(np.ones(STATE_SIZE // 3, np.float32)),
}


def train_nothing(state, config, rng):
    return state, rng.random()


def run(init=STATES["an array"], train=train_nothing, population=MEMBERS, rounds=ROUNDS, **options):
    return tune.pbt(init, train, SPACE, population=population, rounds=rounds, mode="max", **options)


def create_self_timed_contender(function, per=1):
    """A contender that is called once a turn, and counts its time per trial."""

    def seconds():
        start = time.perf_counter()
        function()
        return (time.perf_counter() - start) / per

    return TimedFunction(seconds, self_timed=True)


@pytest.mark.parametrize("timing", ["synchronous", "asynchronous"])
def test_pbt_against_ray(compare, timing):
    def run_fastopt():  # starting the workers counts, while starting Ray does not
        with tempfile.TemporaryDirectory() as directory:
            run(workers=2, directory=directory, asynchronous=timing == "asynchronous")

    def ray():
        output = subprocess.run(
            [sys.executable, tuning_ray.__file__, timing], capture_output=True, check=True
        )
        return float(output.stdout.split()[-1])

    peer = TimedFunction(ray, self_timed=True) if os.environ.get("FASTOPT_BENCH_RAY") == "1" else None
    case = f"{timing} PBT, {MEMBERS} members, {ROUNDS} rounds, 2.8 MB states, 2 workers, saved"
    compare(
        "tuning",
        case,
        {"fastopt": create_self_timed_contender(run_fastopt), "Ray Tune": peer},
        target=10,
        rounds=3,
    )


def test_random_search_against_optuna(compare):
    trials = 1000

    def run_fastopt():
        tune.random_search(lambda config: config["lr"] + config["decay"], SPACE, trials=trials, mode="min")

    def objective(trial):
        return trial.suggest_float("lr", 1e-5, 1e-1, log=True) + trial.suggest_float("decay", 0, 0.1)

    peer = None
    if find_spec("optuna"):
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.RandomSampler(0)
        peer = create_self_timed_contender(
            lambda: optuna.create_study(sampler=sampler).optimize(objective, trials), trials
        )
    compare(
        "tuning",
        "random search, per trial",
        {"fastopt": create_self_timed_contender(run_fastopt, trials), "Optuna": peer},
        target=2,
    )


@pytest.mark.parametrize("state", STATES)
def test_a_round_in_process(compare, state):
    run_fastopt = create_self_timed_contender(partial(run, STATES[state]), MEMBERS * ROUNDS)
    compare("tuning overhead", f"per member and round, 2.8 MB of {state}", {"fastopt": run_fastopt})


def test_two_workers(compare):
    def compute(state, config, rng):
        end = time.process_time() + 0.2
        while time.process_time() < end:
            pass
        return state, rng.random()

    each = partial(run, train=compute)
    contenders = {
        "fastopt": create_self_timed_contender(partial(each, workers=2)),
        "one process": create_self_timed_contender(each),
    }
    case = f"2 workers, {MEMBERS} members, {ROUNDS} rounds of 0.2 s, 2.8 MB states"
    compare("tuning workers", case, contenders, target=1.8, rounds=1)


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(("population", "rounds"), [(10, 10), (10, 1000), (1000, 10)])
def test_cost_by_length_of_history(compare, population, rounds, saved):
    def run_fastopt():
        with tempfile.TemporaryDirectory() as directory:
            run(
                lambda config, rng: 0,
                train_nothing,
                population,
                rounds,
                directory=directory if saved else None,
            )

    case = f"per member and round, {population:,} members, {rounds:,} rounds{', saved' * saved}"
    compare(
        "tuning overhead",
        case,
        {"fastopt": create_self_timed_contender(run_fastopt, population * rounds)},
        rounds=3,
    )


@pytest.mark.parametrize("trials", [1000, 100_000])
@pytest.mark.parametrize("method", ["random search", "halving"])
def test_cost_by_number_of_trials(compare, method, trials):
    def run_fastopt():
        start = time.perf_counter()
        if method == "halving":  # which runs about four rounds for each config
            result = tune.halving(
                lambda config, rng: 0, train_nothing, SPACE, trials=trials // 4, rounds=27, mode="max"
            )
        else:
            result = tune.random_search(lambda config: config["lr"], SPACE, trials=trials, mode="min")
        return (time.perf_counter() - start) / len(result.history)

    case = f"per trial, {method} of {trials:,}"
    compare("tuning overhead", case, {"fastopt": TimedFunction(run_fastopt, self_timed=True)}, rounds=1)
