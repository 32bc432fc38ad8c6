"""Stored directories still open, and damaged ones are rejected without being modified.

Never regenerate a sample: a new format adds its own beside them.
"""

import json
import os
import pickle
import shutil
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest

from fastopt import tune
from fastopt._compat.former_names.tune import FORMER_NAMES

SAMPLES = Path(__file__).with_name("format_1")
SPACE = {
    "rate": tune.loguniform(0.01, 1),
    "shift": tune.uniform(0, 1),
    "steps": tune.randint(1, 3),
    "width": tune.fixed([2, 3]),
    "kind": ["naïve", None, (1, 2), np.tanh],
}


def init(config, rng):
    flat = np.zeros(config["width"])
    return {"flat": flat, "head": flat[:1]}


def train(state, config, rng):
    state["flat"] += config["rate"]
    return state, np.nan if config["shift"] == 1 else state["head"][0]


def open_pbt(directory, rounds=3):
    options = {"population": 3, "mode": "max", "seed": 7, "initial_configs": [{"shift": 1}]}
    return tune.pbt(init, train, SPACE, rounds=rounds, directory=directory, **options)


def open_random(directory, objective):
    return tune.random_search(
        objective, SPACE, trials=3, mode="max", directory=directory, allow_changed_code=True
    )


def open_grid(directory, objective):
    return tune.grid_search(
        objective,
        {"rate": [0.5, 0.25], "kind": "x"},
        mode="min",
        directory=directory,
        allow_changed_code=True,
    )


@pytest.fixture
def run_directory(tmp_path):
    return shutil.copytree(SAMPLES / "pbt", tmp_path / "pbt") / "fastopt-tune"


def test_format_1_pbt_sample_opens_and_resumes(run_directory):
    stored = [json.loads(line) for line in (run_directory / "history.jsonl").read_bytes().splitlines()]
    result = open_pbt(run_directory.parent)
    for record, entry in zip(result.history, stored, strict=True):
        assert record.config["kind"] is SPACE["kind"][entry["options"]["kind"]]
        assert record.config | {"kind": None} == entry["config"] | {"kind": None}
        for name in ("trial", "member", "round", "parent", "copied_from", "score", "error", "seconds"):
            assert getattr(record, name) == entry[name]
    assert result.failures[0].trial == 0
    assert result.best_score == max(entry["score"] for entry in stored[-3:]) == result.best_state["flat"][-1]
    longer = open_pbt(run_directory.parent, rounds=5)
    assert longer.history[:9] == result.history
    assert longer.best_score == pytest.approx(sum(config["rate"] for config in longer.schedule))
    np.testing.assert_equal(tune.replay(init, train, longer), longer.best_state)


@pytest.mark.parametrize(
    ("name", "open_sample", "trials"), [("random", open_random, 3), ("grid", open_grid, 2)]
)
def test_format_1_search_samples_open(name, open_sample, trials, tmp_path):
    result = open_sample(
        shutil.copytree(SAMPLES / name, tmp_path / name), lambda config: pytest.fail("it ran")
    )
    assert len(result.history) == trials
    assert all(record.score == record.config["rate"] for record in result.history)


NESTED = {
    "opt": [{"rate": tune.loguniform(0.01, 1)}, {"rate": 0.5, "steps": tune.lograndint(1, 9)}],
    "width": 2,
}


def open_format_2(directory, rounds=2, trials=4):
    """Create or resume the runs of the format 2 samples."""

    def step(state, config, rng):
        state["flat"] += config["opt"]["rate"]
        return state, {"sum": state["head"][0], "odd": np.inf}

    def options(name):
        return {"mode": "max", "metric": "sum", "directory": directory / name, "allow_changed_code": True}

    with tune.Controller(NESTED, population=3, rounds=rounds, **options("pbt")) as controller:
        for trial in iter(controller.ask, None):
            if trial.number == 1:
                controller.fail(trial, "the node was taken away")
            else:
                controller.tell(trial, *step(trial.state or init(trial.config, None), trial.config, None))
        population = controller.result()
    evaluate = lambda state, config, rng: state["head"][0] + rng.random()  # noqa: E731
    halved = tune.halving(
        init, step, NESTED, trials=trials, rounds=3, evaluate=evaluate, **options("halving")
    )
    found = tune.random_search(
        lambda config: step(init(config, None), config, None), NESTED, trials=trials, **options("random")
    )
    return {"pbt": population, "halving": halved, "random": found}


def test_format_2_samples_open_and_resume(tmp_path):
    samples = shutil.copytree(SAMPLES.with_name("format_2"), tmp_path / "samples")
    loaded = {name: tune.load(samples / name) for name in ("pbt", "halving", "random")}
    before = [path.read_bytes() for path in list_files(samples)]
    opened = open_format_2(samples)
    assert [path.read_bytes() for path in list_files(samples) if path.name != "run.json"] == [
        content for path, content in zip(list_files(samples), before, strict=True) if path.name != "run.json"
    ]
    for name, longer in open_format_2(samples, rounds=3, trials=7).items():
        result, stored = opened[name], loaded[name]
        assert (result.history, result.race, result.lineage) == (stored.history, stored.race, stored.lineage)
        assert result.best_state["head"][0] == result.lineage[-1].metrics["sum"]
        assert result.lineage[-1].metrics["odd"] == np.inf
        assert (
            [record for record in longer.history if record in result.history]
            == result.history
            != longer.history
        )
        assert longer.best_state["head"][0] == pytest.approx(
            sum(config["opt"]["rate"] for config in longer.schedule)
        )
    assert (opened["pbt"].failures[0].trial, len(opened["halving"].race)) == (1, 1)


def list_files(run_directory):
    return sorted(path for path in run_directory.rglob("*") if path.is_file() and path.name != "lock")


def assert_rejected(run_directory, message="damaged|upgrade fastopt"):
    def stat_files():
        return [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in list_files(run_directory)]

    before = stat_files()
    tracemalloc.start()
    try:
        with pytest.raises(tune.DirectoryError, match=message):
            open_pbt(run_directory.parent, rounds=4)
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()
    assert stat_files() == before


@pytest.mark.slow
def test_truncated_corrupted_and_missing_files_are_rejected(run_directory, rng):
    assert len(list_files(run_directory)) == 5
    for path in list_files(run_directory):
        original = path.read_bytes()
        for offset in [
            0,
            len(original) - 1,
            original.find(b"\n") % len(original),
            *rng.integers(len(original), size=15),
        ]:
            flipped = bytearray(original)
            flipped[offset] ^= 1 << rng.integers(8)
            for content in (original[:offset], flipped):
                path.write_bytes(content)
                assert_rejected(run_directory)
        path.unlink()
        assert_rejected(run_directory)
        path.write_bytes(original)
    assert len(open_pbt(run_directory.parent).history) == 9


def test_states_without_history_are_not_overwritten(run_directory):
    for name in ("run.json", "history.jsonl"):
        (run_directory / name).unlink()
    assert_rejected(run_directory, "run.json is missing")


def encode_line(content):
    """Encode a line as docs/tuning-directories.md specifies it."""
    body = json.dumps({key: value for key, value in content.items() if key != "crc32"}).encode()[:-1]
    return body + b', "crc32": %d}\n' % zlib.crc32(body)


def rewrite_files(run_directory, run_changes, last_entry_changes):
    *lines, last = (run_directory / "history.jsonl").read_bytes().splitlines(keepends=True)
    size = (run_directory / "history.jsonl").write_bytes(
        b"".join(lines) + encode_line(json.loads(last) | last_entry_changes)
    )
    run = json.loads((run_directory / "run.json").read_bytes())
    (run_directory / "run.json").write_bytes(encode_line(run | {"history_bytes": size} | run_changes))


@pytest.mark.parametrize(
    ("run", "entry", "message"),
    [
        ({"version": 3}, {}, "version 3; upgrade"),
        ({"history_bytes": 10**18}, {}, "bytes where"),
        ({"settings": []}, {}, "does not describe a run"),
        ({}, {"state_bytes": 10**18}, "bytes where"),
        ({}, {"state_bytes": None}, "damaged"),
        ({}, {"member": 10**18}, "out of order"),
        ({}, {"round": 10**18}, "rounds"),
        ({}, {"parent": 8}, "out of order"),
        ({}, {"score": "high"}, "does not describe a trial"),
        ({}, {"options": {"kind": 10**18, "width": 0}}, "not in the space"),
    ],
)
def test_invalid_content_with_valid_checksum_is_rejected(run, entry, message, run_directory):
    rewrite_files(run_directory, run, entry)
    assert_rejected(run_directory, message)


@pytest.mark.parametrize("name", ["run.json", "history.jsonl", "states/8.pkl"])
def test_huge_file_is_not_read_into_memory(name, run_directory):
    (run_directory / name).write_bytes(b"[" * 100_000)
    os.truncate(run_directory / name, 4 << 30)  # sparse
    assert_rejected(run_directory)
    (run_directory / name).unlink()


@pytest.mark.parametrize("lost", ["part of a line", "a state"])
def test_torn_writes_after_last_commit_are_rerun(lost, run_directory):
    expected = open_pbt(run_directory.parent, rounds=4)
    shutil.copytree(
        SAMPLES / "pbt", run_directory.parent, dirs_exist_ok=True, ignore=lambda *_: ["history.jsonl"]
    )
    path = run_directory / ("states/10.pkl" if lost == "a state" else "history.jsonl")
    os.truncate(path, path.stat().st_size - 20)
    result = open_pbt(run_directory.parent, rounds=4)
    assert result.history == expected.history
    np.testing.assert_equal(result.best_state, expected.best_state)


@pytest.mark.parametrize("name", tune.__all__)
def test_public_names_are_pickled_with_public_module(name):
    assert pickle.dumps(getattr(tune, name), 0).startswith(f"cfastopt.tune\n{name}\n".encode())


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module, names in FORMER_NAMES.items() for name in names]
)
def test_former_names_resolve(module, name):
    resolved = pickle.loads(f"c{module}\n{name}\n.".encode())
    assert resolved.__name__ == FORMER_NAMES[module][name].partition(":")[2]
