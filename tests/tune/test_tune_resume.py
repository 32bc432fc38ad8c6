"""A run with a directory resumes after an interrupt, a kill or a full disk."""

import json
import pickle
import resource
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from tuning_problems import (
    SPACE,
    assert_same_run,
    assert_same_state,
    create_no_state,
    init,
    return_x_as_score,
    run_pbt,
    run_ranked_pbt,
    start_python,
    train,
    wait_until,
)

from fastopt import tune
from fastopt.tune.storage import directory as directory_module
from fastopt.tune.storage import snapshots


def fail_after(trials, error=KeyboardInterrupt):
    calls = count()

    def train_or_raise(*arguments):
        if next(calls) >= trials:
            raise error
        return train(*arguments)

    return train_or_raise


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("exploit", ["truncation", "tournament", tune.TTest(alpha=0.4)])
def test_run_resumed_after_every_trial_equals_uninterrupted_run(exploit, asynchronous, tmp_path):
    options = {"exploit": exploit, "asynchronous": asynchronous, "rounds": 4}
    for _ in range(19):
        with pytest.raises(KeyboardInterrupt):
            run_pbt(fail_after(1), directory=tmp_path, **options)
    assert_same_run(run_pbt(fail_after(1), directory=tmp_path, **options), run_pbt(**options))


def test_more_rounds_extend_run_and_finished_run_trains_nothing(tmp_path):
    run_pbt(directory=tmp_path, rounds=3)
    assert_same_run(run_pbt(fail_after(15), directory=tmp_path), run_pbt())
    assert_same_run(run_pbt(fail_after(0), directory=tmp_path), run_pbt())


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.slow
def test_resumes_after_sigkill_at_random_times(workers, tmp_path, rng):
    code = f"""
        import sys, tuning_problems
        from fastopt.tune.storage import directory
        directory._COMMIT_INTERVAL_SECONDS = 0.02
        tuning_problems.run_pbt(directory=sys.argv[1], rounds=10**6, workers={workers})
    """
    (tmp_path / "fastopt-tune").mkdir()
    saved = []
    for _ in range(5):
        target_count = len(saved) + rng.integers(1, 30)
        with start_python(code, tmp_path, stderr=subprocess.DEVNULL) as process:
            try:
                wait_until(lambda target_count=target_count: len(tune.read_history(tmp_path)) >= target_count)
            finally:
                process.kill()
        assert process.returncode == -signal.SIGKILL
        before, saved = saved, tune.read_history(tmp_path)
        assert all(record in saved for record in before)
    rounds = saved[-1].round + 2
    assert_same_run(
        run_pbt(fail_after(5 * rounds - len(saved)), directory=tmp_path, rounds=rounds),
        run_pbt(rounds=rounds),
    )
    assert len(list(tmp_path.glob("*/states/*"))) == 5


@pytest.mark.slow
def test_resumes_after_sigkill_before_each_file_operation(tmp_path):
    code = """
        import itertools, os, signal, sys, tuning_problems
        from fastopt.tune.storage import directory
        directory._COMMIT_INTERVAL_SECONDS = 0
        tuning_problems.run_pbt(population=2, rounds=1, directory=f"{sys.argv[1]}-imports")
        for moment in itertools.count():
            if not os.fork():
                events = itertools.count()
                def kill(event, _):
                    if event in ("open", "os.rename", "os.remove", "os.mkdir") and next(events) == moment:
                        os.kill(os.getpid(), signal.SIGKILL)
                sys.addaudithook(kill)
                tuning_problems.run_pbt(population=2, rounds=3, directory=f"{sys.argv[1]}/{moment}")
                os._exit(0)
            if os.wait()[1] != signal.SIGKILL:
                break
    """
    with start_python(code, tmp_path / "runs") as process:
        assert process.wait() == 0
    expected, directories = run_pbt(population=2, rounds=3), list((tmp_path / "runs").iterdir())
    assert len(directories) > 40
    for directory in directories:
        remaining_count = (
            6 - len(tune.read_history(directory)) if (directory / "fastopt-tune").exists() else 6
        )
        assert_same_run(
            run_pbt(fail_after(remaining_count), population=2, rounds=3, directory=directory), expected
        )


@contextmanager
def limit_file_size(size):
    """Make the system truncate and then reject writes, as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("workers", [None, 2])
def test_full_disk_while_writing_state_loses_nothing(workers, tmp_path):
    run_pbt(directory=tmp_path, rounds=2)
    with pytest.raises(OSError, match="too large"), limit_file_size(100_000):
        run_pbt(directory=tmp_path, workers=workers)
    assert len(tune.read_history(tmp_path)) == 10
    assert_same_run(run_pbt(fail_after(20), directory=tmp_path), run_pbt())


@pytest.mark.parametrize("free_bytes", [0, 1, 100, 1000, 2000])
def test_full_disk_while_writing_history_loses_nothing(free_bytes, tmp_path):
    run_ranked_pbt(directory=tmp_path, rounds=2)
    size = (tmp_path / "fastopt-tune/history.jsonl").stat().st_size
    with pytest.raises(OSError, match="too large"), limit_file_size(size + free_bytes):
        run_ranked_pbt(directory=tmp_path)
    assert len(tune.read_history(tmp_path)) >= 10 + free_bytes // 400
    assert (
        run_ranked_pbt(directory=tmp_path).history == run_ranked_pbt().history == tune.read_history(tmp_path)
    )


def test_tell_can_be_repeated_after_full_disk(tmp_path):
    with tune.Controller({}, population=1, rounds=1, mode="min", directory=tmp_path) as controller:
        trial = controller.ask()
        with pytest.raises(OSError, match="too large"), limit_file_size(10_000):
            controller.tell(trial, bytes(20_000), 1)
        controller.tell(trial, bytes(20_000), 1)
        assert controller.result().best_state == bytes(20_000)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_failed_run_resumes_from_last_good_states(asynchronous, tmp_path):
    with pytest.raises(MemoryError):
        run_pbt(fail_after(15, MemoryError), directory=tmp_path, asynchronous=asynchronous)
    result = run_pbt(fail_after(15), directory=tmp_path, asynchronous=asynchronous)
    assert (len(result.history), result.failures) == (30, [])
    assert_same_state(tune.replay(init, train, result), result.best_state)


def test_resumed_run_reproduces_failures(tmp_path):
    def train_or_fail(state, config, rng):
        return state, np.nan if rng.random() < 0.3 else config["x"]

    for rounds in range(1, 9):
        result = run_ranked_pbt(train_or_fail, directory=tmp_path, rounds=rounds)
    assert result.failures
    assert result.history == run_ranked_pbt(train_or_fail, rounds=8).history


def test_deleted_state_is_recomputed(tmp_path):
    def delete_state_and_train(*arguments):
        if len(tune.read_history(tmp_path)) == 15:
            (tmp_path / "fastopt-tune/states/12.pkl").unlink()
        return train(*arguments)

    assert_same_run(run_pbt(delete_state_and_train, directory=tmp_path), run_pbt())


@pytest.mark.slow
def test_second_live_run_is_rejected(tmp_path):
    code = """
        import sys, tuning_problems
        tuning_problems.run_pbt(lambda *_: print(flush=True) or input(), directory=sys.argv[1])
    """
    with start_python(code, tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            with pytest.raises(tune.DirectoryError, match="in use"):
                run_pbt(directory=tmp_path)
        finally:
            process.kill()
    with pytest.raises(tune.DirectoryError, match="in use"):
        run_pbt(lambda *_: run_pbt(directory=tmp_path), directory=tmp_path)
    assert_same_run(run_pbt(directory=tmp_path), run_pbt())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"space": SPACE | {"lr": tune.loguniform(1e-3, 2)}},
            r"space\['lr'\]\['high'\] was 1.0 and is now 2.0",
        ),
        ({"space": SPACE | {"steps": tune.uniform(1, 4)}}, "kind"),
        ({"space": SPACE | {"shape": [np.square, np.abs]}}, "options"),
        ({"space": SPACE | {"lr": tune.fixed(SPACE["lr"])}}, "fixed"),
        ({"space": SPACE | {"more": 1}}, "was added"),
        ({"seed": 1}, "seed"),
        ({"mode": "max"}, "mode"),
        ({"population": 6}, "population"),
        ({"exploit": tune.Truncation(0.4)}, "fraction"),
        ({"explore": None}, "explore"),
        ({"initial_configs": [{"lr": 1}]}, "initial_configs"),
        ({"rounds": 1}, "is less than the"),
    ],
)
def test_different_experiment_is_rejected(change, message, tmp_path):
    run_pbt(directory=tmp_path, rounds=2)
    with pytest.raises(tune.DirectoryError, match=message):
        run_pbt(directory=tmp_path, **change)
    assert_same_run(run_pbt(fail_after(0), directory=tmp_path, rounds=2), run_pbt(rounds=2))


def test_values_and_unicode_round_trip(tmp_path):
    space = {
        "x": tune.uniform(1, 1),
        "count": tune.randint(1, 3),
        "größe\n": [1, 1.0, True, "1", "=1+1", "naïve\u2028\udc80", None, (1, 2), np.inf, np.float32],
    }
    options = {
        "train": return_x_as_score,
        "space": space,
        "init": create_no_state,
        "population": 40,
        "rounds": 2,
    }
    directory = tmp_path / "my runs" / "été"
    first, again = (run_pbt(directory=str(directory), **options) for _ in range(2))
    assert repr(first.history) == repr(again.history)
    assert "naïve" in (directory / "fastopt-tune/history.jsonl").read_text("utf-8")


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("commit_seconds", [0, 0.005, 1000])
def test_state_file_count_is_bounded(commit_seconds, asynchronous, tmp_path, monkeypatch):
    monkeypatch.setattr(directory_module, "_COMMIT_INTERVAL_SECONDS", commit_seconds)
    counts = []

    def count_files_and_train(*arguments):
        counts.append(len(list(tmp_path.glob("*/states/*"))))
        return return_x_as_score(*arguments)

    run_ranked_pbt(count_files_and_train, directory=tmp_path, rounds=20, asynchronous=asynchronous)
    assert max(counts) <= 3 * 5
    assert len(list(tmp_path.glob("*/states/*"))) == 5


def test_history_is_json_and_loads_without_unpickling(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    result = run_pbt(directory=tmp_path)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    monkeypatch.delattr(snapshots, "StateUnpickler")
    with pytest.raises(NameError, match="Unpickler"):  # This shows that loading a state would fail.
        tune.load(tmp_path)
    named = [
        replace(record, config=record.config | {"shape": record.config["shape"].__name__})
        for record in result.history
    ]
    assert tune.read_history(tmp_path) == tune.load(tmp_path, state=False).history == named
    lines = (tmp_path / "fastopt-tune/history.jsonl").read_bytes().splitlines()
    assert [json.loads(line)["score"] for line in lines] == [record.score for record in named]
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(FileNotFoundError, match="no tuning run"):
        tune.read_history(tmp_path / "elsewhere")


@pytest.mark.parametrize("trial_count", [0, 3])
def test_interrupt_says_how_to_resume_only_with_directory(trial_count, tmp_path):
    for directory in (None, tmp_path):
        with pytest.raises(KeyboardInterrupt) as caught:
            run_pbt(fail_after(trial_count), directory=directory)
        expected = f"Finished trials are saved in {tmp_path}. Run the same call again to resume."
        assert (expected in getattr(caught.value, "__notes__", ())) == (directory is not None)
