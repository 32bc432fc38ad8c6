"""Failures, outages and interruptions cost only the trials that they hit."""

import contextlib
import errno
import fcntl
import gc
import os
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import psutil
import pytest
import threadpoolctl
from tuning_problems import (
    assert_same_run,
    assert_same_state,
    init,
    run_pbt,
    run_ranked_pbt,
    train,
    wait_until,
)

from fastopt import tune


def run_grid(objective, size=4, **options):
    return tune.grid_search(objective, {"i": range(size)}, mode="max", **options)


@pytest.mark.parametrize("method", ["search", "pbt"])
def test_failed_trial_is_freed_without_garbage_collection(method):
    references, live_counts = [], []

    def allocate_and_fail(i):
        live_counts.append(sum(reference() is not None for reference in references))
        model = np.zeros(10)
        references.append(weakref.ref(model))
        try:
            return i if i == 9 else model.missing
        except AttributeError as error:
            raise MemoryError from error

    gc.disable()
    try:
        if method == "search":
            run_grid(lambda config: allocate_and_fail(config["i"]), 10)
        else:
            run_ranked_pbt(
                lambda state, config, rng: (state, allocate_and_fail(config["x"])), population=10, rounds=1
            )
    finally:
        gc.enable()
    assert live_counts == [0] * 10


class FailAfter:
    """Calls `function` for the first `calls` calls, and then raises."""

    def __init__(self, function, calls):
        self.function, self.remaining_calls, self.calls = function, calls, 0

    def __call__(self, *arguments):
        self.remaining_calls, self.calls = self.remaining_calls - 1, self.calls + 1
        if self.remaining_calls < 0:
            raise ConnectionError("the data is unreachable")
        return self.function(*arguments)


def test_resumed_search_retries_failed_trials(tmp_path):
    objective = FailAfter(lambda config: config["i"], 1)
    assert len(run_grid(objective, 10, directory=tmp_path).failures) == 9
    assert len(tune.load(tmp_path).failures) == 9
    objective.remaining_calls = 1 + 9  # The first call checks the stored score.
    result = run_grid(objective, 10, directory=tmp_path)
    assert (result.best_score, result.failures, tune.read_history(tmp_path)) == (9, [], result.history)


@pytest.mark.parametrize("calls", [0, 1, 5, 7, 13, 26, 29])
@pytest.mark.parametrize("exploit", ["truncation", "tournament", None])
def test_pbt_resumed_after_outage_equals_uninterrupted_run(exploit, calls, tmp_path):
    with contextlib.suppress(ConnectionError):
        run_pbt(FailAfter(train, calls), directory=tmp_path, exploit=exploit)
    result = run_pbt(FailAfter(train, 30 - calls), directory=tmp_path, exploit=exploit)
    assert_same_run(result, run_pbt(exploit=exploit))
    assert len(list(tmp_path.rglob("*.pkl"))) == 5


def interrupt_after(function, calls, error=KeyboardInterrupt):
    numbers = count()

    def interrupted(*arguments):
        result = function(*arguments)
        if next(numbers) == calls:
            raise error
        return result

    return interrupted


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_interrupted_search_attaches_result_to_exception(error):
    with pytest.raises(error, match=r"sys\.last_value\.result") as caught:
        run_grid(interrupt_after(lambda config: config["i"], 3, error), 9)
    result = caught.value.result
    assert (result.best_config, len(result.history), result.stopped_by) == ({"i": 2}, 3, "interrupt")


@pytest.mark.parametrize("population", [1, 2, 5])
@pytest.mark.parametrize("calls", [1, 5, 10, 11, 14])
def test_interrupted_pbt_attaches_unmodified_state_to_exception(calls, population):
    with pytest.raises(KeyboardInterrupt) as caught:
        run_pbt(interrupt_after(train, calls), population=population, rounds=20)
    result = caught.value.result
    assert len(result.history) == calls
    assert_same_state(result.best_state, tune.replay(init, train, result))


def has_exited(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.slow
def test_each_kind_of_worker_exit_fails_one_trial(tmp_path):
    def objective(config):
        if config["i"] == 0:
            if not (child := os.fork()):
                time.sleep(600)
            (tmp_path / str(child)).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        exit_functions = {1: sys.exit, 2: partial(os._exit, 3), 3: partial(time.sleep, 600)}
        return exit_functions.get(config["i"], lambda: config["i"])()

    result = run_grid(objective, 5, trial_timeout=2)
    reasons = ["killed by SIGKILL", "SystemExit", "status 3", "trial_timeout of 2 s"]
    assert [reason in record.error for reason, record in zip(reasons, result.failures, strict=True)] == [
        True
    ] * 4
    assert result.best_score == 4
    wait_until(lambda: has_exited(int(os.listdir(tmp_path)[0])))


def test_system_exit_in_every_trial_raises_runtime_error():
    with ThreadPoolExecutor(1) as threads, pytest.raises(RuntimeError, match="SystemExit"):
        run_grid(lambda config: sys.exit(), executor=threads)


def get_blas_threads():
    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}


def test_thread_limit_holds_until_last_concurrent_trial_ends():
    first_has_finished = threading.Event()

    def objective(config):
        if config["i"] == 0:
            time.sleep(0.05)
        elif config["i"] == 1:
            assert first_has_finished.wait(60)
        return max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())

    with threadpoolctl.threadpool_limits(2), ThreadPoolExecutor(2) as threads:
        before = threadpoolctl.threadpool_info()
        assert get_blas_threads() == {2}
        assert run_grid(objective, 1).best_score == 1
        assert (
            run_grid(
                objective, 2, executor=threads, callbacks=[lambda _: first_has_finished.set()]
            ).best_score
            == 1
        )
        assert threadpoolctl.threadpool_info() == before
        assert threads.submit(get_blas_threads).result() == {2}


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_stale_lock_without_flock_is_named_in_error(tmp_path, monkeypatch):
    def raise_not_implemented(*_):
        raise OSError(errno.ENOSYS, "not implemented")

    first = run_grid(len, directory=tmp_path)
    monkeypatch.setattr(fcntl, "flock", raise_not_implemented)
    (lock := tmp_path / "fastopt-tune/lock").write_text("12345\nanother-host\n")
    with pytest.raises(tune.DirectoryError, match=f"delete {lock}"):
        run_grid(len, directory=tmp_path)
    lock.unlink()
    assert run_grid(len, directory=tmp_path).history == first.history


@pytest.mark.skipif(sys.platform != "linux", reason="it names descriptors through /proc")
def test_commit_syncs_files_before_run_file_and_deletions(tmp_path, monkeypatch):
    run_pbt(directory=tmp_path, rounds=1)
    events = []

    def record_calls(name, get_path):
        function = getattr(os, name)
        monkeypatch.setattr(
            os, name, lambda *a: (function(*a), events.append((name, Path(get_path(*a)).name)))[0]
        )

    record_calls("fsync", lambda descriptor: os.readlink(f"/proc/self/fd/{descriptor}"))
    record_calls("replace", lambda source, target: target)
    record_calls("unlink", str)
    run_pbt(directory=tmp_path, rounds=2)
    commit_index = max(index for index, event in enumerate(events) if event == ("replace", "run.json"))
    write_index = events.index(("replace", "9.pkl"))
    synced = {name for kind, name in events[write_index:commit_index] if kind == "fsync"}
    assert synced >= {"9.pkl", "states", "history.jsonl", "fastopt-tune"}
    assert all(("fsync", f"{trial}.pkl") in events[:commit_index] for trial in range(5, 10))
    assert events.index(("unlink", "4.pkl")) > events.index(("fsync", "fastopt-tune"), commit_index)
