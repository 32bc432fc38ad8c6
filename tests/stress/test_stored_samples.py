"""Checkpoints and pickles of format 1 must keep loading. Never rewrite a sample.

The samples of later formats are in tests/stored.
"""

import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

import fastopt
from fastopt import Group, schedules
from reference import assert_close
from rule_table import ALL_OPTIONS

RULES = [
    *("sgd", "momentum", "nesterov", "adagrad", "rmsprop", "adadelta", "adam", "adamw", "amsgrad"),
    *("adabound", "amsbound", "adamax", "nadam", "radam", "lion", "adabelief"),
]


def create_params():
    return {"w": np.asfortranarray(np.linspace(-1, 1, 6).reshape(2, 3)), "b": np.ones(2, np.float32)}


def group_params(params, **overrides):
    return {"w": params["w"], "b": Group(params["b"], **overrides)}


def run_steps(opt, steps):
    for _ in range(steps):
        opt.step({name: param**3 - 0.5 for name, param in opt.params.items()})
    return opt


def create_trained_optimizer(name):
    plateau = schedules.ReduceOnPlateau(0.02)
    plateau.update(1.0)
    lr = schedules.Join([schedules.Warmup(schedules.Cosine(0.05, 9), 2), plateau], [5])
    params = group_params(create_params(), lr=0.01, state_dtype="bfloat16", seed=3)
    return run_steps(fastopt.RULES[name](params, lr, **ALL_OPTIONS), 3)


@pytest.mark.parametrize("name", RULES)
def test_format_1_checkpoint_and_pickle_resume_the_run(name, tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("format_1") / "samples.zip") as samples:
        unpickled = pickle.loads(samples.read(f"{name}.pkl"))
        loaded = fastopt.RULES[name](group_params(create_params()))
        loaded.load(samples.extract(f"{name}.npz", tmp_path))
    expected = run_steps(create_trained_optimizer(name), 4)
    for opt in (run_steps(loaded, 4), run_steps(unpickled, 4)):
        assert repr(opt) == repr(expected)
        assert opt.step_count == 7
        for actual, reference in [(opt.params, expected.params), (opt.ema_params, expected.ema_params)]:
            assert_close([actual["w"]], [reference["w"]], 1e-5)
            assert_close([actual["b"]], [reference["b"]], 1e-3)  # Releases may round bfloat16 differently.
