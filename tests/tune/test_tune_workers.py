"""Runs on local worker processes and on executors."""

import os
import signal
import subprocess
import tempfile
import threading
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import Process, get_context

import psutil
import pytest
import threadpoolctl
from tuning_problems import (
    SPACE,
    UnpickleCounter,
    assert_same_run,
    assert_same_state,
    init,
    run_pbt,
    run_ranked_pbt,
    start_python,
    train,
    wait_until,
)

import fastopt
from fastopt import tune
from fastopt.tune.runners.local_workers import LocalWorkerRunner
from subprocesses import run_python


def create_process_pool(count=2, **options):
    return ProcessPoolExecutor(count, get_context("spawn"), **options)


@pytest.mark.parametrize(("workers", "saved"), [(1, False), (3, False), (2, True)])
def test_local_workers_match_in_process_run_and_load_data_once(workers, saved, tmp_path, tmp_path_factory):
    data = UnpickleCounter(tmp_path_factory.mktemp("data"))
    result = run_pbt(
        lambda state, config, rng: data and train(state, config, rng),
        workers=workers,
        directory=tmp_path if saved else None,
    )
    assert_same_run(result, run_pbt())
    assert len(data.get_loader_pids()) == len(set(data.get_loader_pids())) == workers
    assert not any(psutil.pid_exists(int(pid)) for pid in data.get_loader_pids())


@pytest.mark.parametrize(("make", "copies"), [(ThreadPoolExecutor, [0]), (create_process_pool, [1, 2])])
@pytest.mark.slow
def test_executors_match_in_process_run_and_load_data_once(make, copies, tmp_path):
    data, sent = UnpickleCounter(tmp_path), []
    with make(2) as executor:
        submit = executor.submit
        executor.submit = lambda *call: sent.append(call[2] is not None) or submit(*call)
        result = run_pbt(lambda *arguments: data and train(*arguments), executor=executor, rounds=30)
    assert_same_run(result, run_pbt(rounds=30))
    assert len(data.get_loader_pids()) == len(set(data.get_loader_pids())) in copies
    assert sum(sent) <= 14  # an executor cannot address a worker, so a few payloads are wasted


@pytest.mark.parametrize("asynchronous", [False, True])
def test_temporary_state_files_are_bounded_and_removed(asynchronous, tmp_path, monkeypatch):
    def count_files(state, config, rng):
        return state, len(list(tmp_path.glob("fastopt-*/*"))) + rng.random()

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    result = run_ranked_pbt(count_files, workers=2, rounds=10, asynchronous=asynchronous)
    assert not result.failures
    assert 5 <= max(record.score for record in result.history) < 2 * 5 + 1
    assert not list(tmp_path.glob("fastopt-*"))


@pytest.mark.slow
def test_executor_that_replaces_its_workers():
    with create_process_pool(max_tasks_per_child=3) as executor:
        assert_same_run(run_pbt(executor=executor, population=2, rounds=4), run_pbt(population=2, rounds=4))


def test_searches_run_on_workers():
    def search(**options):
        return tune.random_search(
            lambda config: config["lr"], SPACE, trials=30, mode="min", **options
        ).history

    with ThreadPoolExecutor(3) as threads:
        assert search(workers=2) == search(executor=threads) == search()


def test_asynchronous_worker_continues_while_other_is_blocked(tmp_path):
    def block_first_member(state, config, rng):
        if state["opt"].step_count == 0 and config["noise"] == 1:
            wait_until(lambda: len(tune.read_history(tmp_path)) == 24)
        return train(state, config, rng)

    result = run_pbt(
        block_first_member,
        initial_configs=[{"noise": 1}],
        asynchronous=True,
        workers=2,
        directory=tmp_path,
    )
    assert len(result.history) == 30
    assert not result.failures
    assert_same_state(tune.replay(init, train, result), result.best_state)


@pytest.mark.parametrize("workers", [None, 1])
@pytest.mark.parametrize("threads", [1, 2])
def test_threads_are_limited_only_inside_trials(workers, threads):
    def get_thread_counts():
        return {fastopt.get_num_threads(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())}

    before = threadpoolctl.threadpool_info()
    result = run_ranked_pbt(
        lambda *_: (get_thread_counts(), 0), population=1, rounds=1, workers=workers, threads=threads
    )
    assert max(result.best_state) == threads
    assert threadpoolctl.threadpool_info() == before


def kill_worker_if_x_is_four(state, config, rng):
    if config["x"] == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    return state, config["x"]


def test_dead_worker_fails_only_its_trial():
    result = run_ranked_pbt(kill_worker_if_x_is_four, workers=2, explore=None)
    assert [record.trial for record in result.failures] == [4]
    assert "SIGKILL" in result.failures[0].error
    assert (result.best_score, len(result.history)) == (3, 30)


def test_broken_executor_ends_run_that_can_be_resumed(tmp_path):
    with create_process_pool() as executor, pytest.raises(BrokenExecutor):
        run_ranked_pbt(kill_worker_if_x_is_four, executor=executor, directory=tmp_path)
    assert run_ranked_pbt(directory=tmp_path).history == run_ranked_pbt().history


class UnpicklableError(Exception):
    def __init__(self, first, second):
        super().__init__(first + second)


@pytest.mark.parametrize(("make", "expected_type"), [(KeyError, KeyError), (UnpicklableError, RuntimeError)])
def test_worker_error_has_remote_traceback(make, expected_type):
    def raise_error(state, config, rng):
        raise make("out of ", "luck")

    with pytest.raises(expected_type, match=r"(?s)workers.py.*in raise_error.*raise make.*luck"):
        run_pbt(raise_error, workers=1)


def test_trial_can_start_subprocesses():
    def objective(config):
        process = Process(target=os._exit, args=[config["code"]])
        process.start()
        process.join()
        return process.exitcode

    assert tune.grid_search(objective, {"code": 7}, mode="min", workers=1).best_score == 7


def test_unpicklable_function_raises():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="must be picklable"):
        run_pbt(lambda state, config, rng: (state, lock.locked()), workers=1)


@pytest.mark.slow
def test_workers_exit_when_parent_is_killed(tmp_path, tmp_path_factory):
    code = """
        import os, sys, time, tuning_problems
        directory, os.environ["TMPDIR"] = sys.argv[1:]
        train = lambda *_: os.mkdir(f"{directory}/{os.getpid()}") or time.sleep(90)
        tuning_problems.run_pbt(train, workers=2)
    """
    with start_python(
        code, tmp_path, tmp_path_factory.mktemp("states"), stderr=subprocess.DEVNULL
    ) as process:
        try:
            wait_until(lambda: len(os.listdir(tmp_path)) == 2)
            workers = [psutil.Process(int(name)) for name in os.listdir(tmp_path)]
        finally:
            process.kill()

    def has_exited(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_exited, workers)))


SCRIPT = """
import sys
from dataclasses import dataclass
import numpy as np
from fastopt import tune

DATA = np.arange(100_000.0)

@dataclass
class Model:
    total: float = 0.0

    def fit(self, config):
        self.total += config["x"] * DATA[1]
        return self, self.total

result = tune.pbt(
    lambda config, rng: Model(), lambda model, config, rng: model.fit(config), {"x": tune.uniform(0, 1)},
    population=4, rounds=int(sys.argv[1]), mode="max", workers=2, directory="run",
)
assert type(result.best_state) is Model and not result.failures
assert result.best_state.total == sum(config["x"] for config in result.schedule)
"""


@pytest.mark.slow
def test_script_class_is_stored_without_its_global_data(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    for rounds in "24":
        run_python("script.py", rounds, cwd=tmp_path)
    assert max(path.stat().st_size for path in tmp_path.rglob("*.pkl")) < 1000


def test_trial_that_exceeds_timeout_fails_although_it_finishes(tmp_path, monkeypatch):
    def objective(config):
        time.sleep(config["seconds"])
        return "model", config["seconds"]

    monkeypatch.setattr(
        LocalWorkerRunner, "_poll_worker", lambda self, worker: None
    )  # The runner kills no worker.
    result = tune.grid_search(
        objective, {"seconds": [0, 0.6]}, mode="max", trial_timeout=0.5, directory=tmp_path
    )
    assert [record.score for record in result.history] == [0, None]
    assert [path.name for path in tmp_path.glob("*/states/*")] == ["0.pkl"]
