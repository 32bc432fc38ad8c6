"""A resumed run rejects stored scores that came from other code, data or constants."""

import importlib.util
import itertools
import linecache
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tuning_problems import SPACE, init, train

from fastopt import tune
from subprocesses import run_python

UNIT_SPACE = {"x": tune.uniform(0, 1)}


def search(objective, directory, trials=2, **options):
    return tune.random_search(
        objective, UNIT_SPACE, trials=trials, mode="min", directory=directory, **options
    )


@pytest.fixture
def load_module(tmp_path):
    """Return a function that writes source code to one file, as an editor would, and executes it."""

    def load(source):
        path = tmp_path / "user_module.py"
        path.write_text(source)
        linecache.clearcache()
        module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(path.stem, path))
        exec(compile(source, path, "exec"), vars(module))
        return module

    return load


def read_files(directory):
    return {path: path.read_bytes() for path in directory.glob("fastopt-tune/**/*.*")}


@pytest.mark.parametrize(
    ("definition", "expression"),
    [
        ("FACTOR = VALUE", "FACTOR"),
        ("class Settings:\n    factor = VALUE", "Settings.factor"),
        ("import argparse\nargs = argparse.Namespace(lr=VALUE)", "args.lr"),
        ("import enum\nLevel = enum.Enum('Level', {'A': VALUE})", "Level.A.value"),
        ("import numpy as np\ndata = {'x': np.full(500, VALUE)}", "data['x'].mean()"),
        ("data = [VALUE] * 500", "data[0]"),
        ("import pathlib\npath = pathlib.Path('data_VALUE')", "int(path.name[-1])"),
        ("import fastopt\nschedule = fastopt.schedules.Cosine(VALUE, 100)", "schedule(0)"),
        ("builders = {'a': lambda: VALUE}", "builders['a']()"),
    ],
)
def test_changed_value_raises_with_both_scores(definition, expression, load_module, tmp_path):
    source = f"{definition}\ndef objective(config):\n    return config['x'] * {expression}"
    stored = search(load_module(source.replace("VALUE", "1")).objective, tmp_path)
    files = read_files(tmp_path)
    changed = load_module(source.replace("VALUE", "4")).objective
    with pytest.raises(
        tune.DirectoryError, match=f"{stored.best_score} and now gives {4 * stored.best_score}"
    ):
        search(changed, tmp_path, trials=3)
    assert read_files(tmp_path) == files
    assert search(changed, tmp_path, trials=3, allow_changed_code=True).history[:2] == stored.history


SOURCE = """
import functools, random

class Model:
    @property
    def offset(self):
        return 1

@functools.cache
def get_scale():
    return 2

def unrelated():
    return 3

def compute_score(config, shift=0):
    # A comment.
    return random.random() * get_scale() + Model().offset - shift

objective = functools.partial(compute_score)
other, trials, short_objective = lambda config: 4, 20, lambda config: 5 * random.random()
"""


@pytest.mark.parametrize(
    ("name", "old", "new", "label"),
    [
        ("objective", "- shift", "+ shift", "objective"),
        ("objective", "shift=0", "shift=1", "objective"),
        ("objective", "return 1", "return 9", "Model.offset, which objective uses,"),
        ("objective", "return 2", "return 9", "get_scale, which objective uses,"),
        ("objective", "return 3", "return 9", None),
        ("objective", "# A comment.", "\n\n", None),
        ("objective", "# A comment.", '"""A docstring."""', None),
        ("objective", "random.random() * get_scale()", "(random.random() *\n get_scale())", None),
        ("objective", "compute_score", "renamed", None),
        ("short_objective", "5 *", "6 *", "objective"),
        ("short_objective", "4, 20", "7, 300", None),
    ],
)
def test_changed_source_raises_although_score_is_random(name, old, new, label, load_module, tmp_path):
    stored = search(getattr(load_module(SOURCE), name), tmp_path)
    assert old in SOURCE
    changed = getattr(load_module(SOURCE.replace(old, new)), name)
    if label:
        with pytest.raises(tune.DirectoryError, match=f": {label} has changed.*allow_changed_code=True"):
            search(changed, tmp_path, trials=3)
        search(changed, tmp_path, allow_changed_code=True)
    assert search(changed, tmp_path, trials=3).history[:2] == stored.history


def test_function_without_source_is_checked_by_its_score(tmp_path):
    for _ in range(2):
        search(eval("lambda config: config['x']"), tmp_path)
    with pytest.raises(tune.DirectoryError, match="and now gives"):
        search(eval("lambda config: -config['x']"), tmp_path)


def test_random_score_resumes_with_warning(tmp_path, caplog):
    scores = itertools.count()
    for trials in (2, 3):
        assert not caplog.text
        result = search(lambda config: next(scores), tmp_path, trials)
    assert [record.score for record in result.history] == [0, 1, 4]
    assert "The score is random: trial 0 gave 0.0, and now 2.0 and 3.0" in caplog.text


def test_rounding_difference_resumes(tmp_path, caplog):
    for factor in (1, 1 + 1e-7):
        search(lambda config: config["x"] * factor, tmp_path)  # noqa: B023
    assert not caplog.text


def test_trial_that_now_fails_raises_with_its_error(tmp_path):
    data = {"factor": 1}

    def objective(config):
        return config["x"] * data["factor"]

    search(objective, tmp_path)
    data.clear()
    with pytest.raises(tune.DirectoryError, match="now fails with KeyError"):
        search(objective, tmp_path)


@pytest.mark.parametrize("runner", ["process", "threads", pytest.param("workers", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("method", "size"), [(tune.pbt, {"population": 4}), (tune.halving, {"trials": 4})])
def test_training_in_rounds_repeats_first_trial_of_lineage(method, size, runner, tmp_path):
    data, records = {"offset": np.zeros(3)}, []

    def train_with_data(state, config, rng):
        state, score = train(state, config, rng)
        return state, score + data["offset"].sum()

    with ThreadPoolExecutor(2) as executor:
        options = {"process": {}, "threads": {"executor": executor}, "workers": {"workers": 1}}[runner]
        options |= size | {"rounds": 3, "mode": "min", "directory": tmp_path, "callbacks": [records.append]}
        stored = method(init, train_with_data, SPACE, **options)
        files = read_files(tmp_path)
        assert method(init, train_with_data, SPACE, **options).history == stored.history
        data["offset"] += 1
        with pytest.raises(tune.DirectoryError, match=f"trial {stored.lineage[0].trial} gave"):
            method(init, train_with_data, SPACE, **options)
    assert len(records) == len(stored.history)
    assert read_files(tmp_path) == files


@pytest.mark.slow
def test_unchanged_script_resumes_in_another_process(tmp_path):
    (tmp_path / "script.py").write_text(
        "from fastopt import tune\n"
        "calls = []\n"
        "objective = lambda config: calls.append(config) or len({'a', 'b', 'c'})\n"
        "tune.grid_search(objective, {'x': [1, 2, 3]}, mode='min', directory='run')\n"
        "print(len(calls))"
    )
    call_counts = [run_python("script.py", cwd=tmp_path, PYTHONHASHSEED=seed).strip() for seed in "12"]
    assert call_counts == ["3", "1"]
