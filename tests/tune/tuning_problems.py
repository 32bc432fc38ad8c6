"""Small problems that the tuning tests share. Workers import them by name."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

import fastopt
from fastopt import tune
from subprocesses import create_environment

SPACE = {
    "lr": tune.loguniform(1e-3, 1),
    "noise": tune.uniform(0, 1),
    "steps": tune.randint(1, 4),
    "shape": tune.choice([np.abs, np.square]),
}


def init(config, rng):
    weights = rng.normal(size=10_000)  # Large enough to be an out-of-band buffer.
    return {"weights": weights, "opt": fastopt.Adam(weights)}


def train(state, config, rng):
    weights, opt = state["weights"], state["opt"]
    opt.lr = config["lr"]
    for _ in range(config["steps"]):
        opt.step(weights + config["noise"] * rng.normal(size=weights.shape))
    return state, config["shape"](weights).mean()


def run_pbt(train=train, space=SPACE, init=init, **options):
    """Tests interrupt and count trials by wrapping `train`, so changed code is allowed."""
    defaults = {"population": 5, "rounds": 6, "mode": "min", "allow_changed_code": True}
    return tune.pbt(init, train, space, **defaults | options)


def create_no_state(config, rng):
    return None


def return_x_as_score(state, config, rng):
    return state, config["x"]


def run_ranked_pbt(train=return_x_as_score, init=create_no_state, **options):
    """Run a population whose member i starts with x = i, which is its score."""
    initial_configs = [{"x": x} for x in range(options.setdefault("population", 5))]
    return run_pbt(
        train,
        {"x": tune.uniform(0, 100)},
        init,
        **{"mode": "max", "initial_configs": initial_configs, **options},
    )


def assert_same_state(state, expected):
    np.testing.assert_array_equal(state["weights"], expected["weights"], strict=True)
    np.testing.assert_equal(state["opt"].state_dict(), expected["opt"].state_dict())


def assert_same_run(result, expected):
    assert result.history == expected.history
    assert_same_state(result.best_state, expected.best_state)


def start_python(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    variables, test_directory = create_environment(), Path(__file__).parent
    variables["PYTHONPATH"] += f"{os.pathsep}{test_directory}{os.pathsep}{test_directory.parent}"
    return subprocess.Popen(command, env=variables, **options)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition did not become true within 60 s"
        time.sleep(0.002)


class UnpickleCounter:
    """Represents a data set, and creates a file in `directory` each time that it is unpickled."""

    def __init__(self, directory):
        self.directory, self.rows = directory, np.zeros(100_000)

    def __setstate__(self, attributes):
        vars(self).update(attributes)
        (self.directory / f"{os.getpid()}-{os.urandom(4).hex()}").touch()

    def get_loader_pids(self):
        return [path.name.split("-")[0] for path in self.directory.iterdir()]
