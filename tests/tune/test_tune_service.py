"""Runs on a cluster of real processes, whose workers and clients join and leave."""

import ctypes
import os
import signal
import subprocess
import sys
import time

import pytest
from dask_processes import Processes
from distributed import Client
from tuning_problems import (
    SPACE,
    assert_same_run,
    init,
    run_pbt,
    run_ranked_pbt,
    start_python,
    train,
    wait_until,
)

from fastopt import tune
from fastopt.tune.dask.cluster import ReplicatedState

pytestmark = pytest.mark.frameworks

OPTIONS = {"population": 5, "mode": "min"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("cluster")) as processes:
        yield processes


def set_worker_count(cluster, client, count=2):
    cluster.workers = [worker for worker in cluster.workers if worker.poll() is None]
    while len(cluster.workers) != count:
        cluster.add_worker() if len(cluster.workers) < count else cluster.kill_worker(-1)
    pids = {worker.pid for worker in cluster.workers}
    wait_until(lambda: set(client.run(os.getpid, on_error="ignore").values()) == pids)


@pytest.fixture
def client(cluster):
    with Client(cluster.address) as client:
        set_worker_count(cluster, client)
        yield client


def list_cluster_keys(client):
    return [key for keys in client.has_what().values() for key in keys if key.startswith("fastopt")]


@pytest.mark.parametrize("saved", [False, True])
def test_only_best_state_is_fetched(saved, client, tmp_path, monkeypatch):
    fetched, fetch = [], ReplicatedState.fetch
    monkeypatch.setattr(ReplicatedState, "fetch", lambda self: fetched.append(1) or fetch(self))
    options = {"evaluate": lambda state, config, rng: abs(state["weights"]).mean() + rng.normal(0, 0.01)}
    if saved:
        run_pbt(executor=client, directory=tmp_path, rounds=2, **options)
        fetched.clear()
    result = run_pbt(executor=client, directory=tmp_path if saved else None, **options)
    assert_same_run(result, run_pbt(**options))
    assert len(fetched) == 1
    wait_until(lambda: not list_cluster_keys(client))


def test_caller_stores_states_if_workers_cannot_access_directory(client, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "run", lambda *_, **__: {"a worker": False})
    for rounds in (2, 6):
        result = run_pbt(executor=client, directory=tmp_path, rounds=rounds)
    assert_same_run(result, run_pbt())


def test_resumed_run_repeats_stored_trial_on_cluster(client, tmp_path):
    data_path = tmp_path / "offset.txt"

    def objective(config):
        return "model", config["x"] + float(data_path.read_text())

    arguments, options = (objective, {"x": [1, 2]}), {"mode": "min", "directory": tmp_path}
    data_path.write_text("0")
    tune.grid_search(objective, {"x": [1]}, executor=client, **options)
    assert len(tune.grid_search(*arguments, executor=client, **options).history) == 2
    data_path.write_text("5")
    with pytest.raises(tune.DirectoryError, match=r"gave 1\.0 and now gives 6\.0"):
        tune.grid_search(*arguments, executor=client, **options)
    job = tune.submit(client, "resumed", tune.grid_search, *arguments, **options)
    with pytest.raises(tune.DirectoryError, match=r"gave 1\.0 and now gives 6\.0"):
        job.result(timeout=60)
    job.delete()


def test_halving_and_search_run_on_client(client):
    def run_both(**options):
        halved = tune.halving(init, train, SPACE, trials=9, rounds=3, mode="min", **options)
        found = tune.random_search(
            lambda config: ([config["lr"]], 1 / (config["steps"] - 1)), SPACE, trials=9, mode="min", **options
        )
        return halved.history, [record.score for record in found.history], found.best_state

    assert run_both(executor=client) == run_both()


@pytest.mark.parametrize("killed", [1, 2])
def test_lost_state_is_restored_from_replica_or_lineage(killed, cluster, client, tmp_path):
    def count_and_train(*arguments):
        (tmp_path / os.urandom(8).hex()).touch()
        time.sleep(0.3 * bool(tmp_path.joinpath("killed").exists()))
        return train(*arguments)

    def kill(record):
        if len(os.listdir(tmp_path)) == 16 and record.round == 7 and finished_rounds.count(7) == 1:
            time.sleep(0.5)  # for the replicas
            (tmp_path / "killed").touch()
            for _ in range(killed):
                cluster.kill_worker(0)
            cluster.add_worker()
        finished_rounds.append(record.round)

    finished_rounds, options = [], {"population": 2, "rounds": 9}
    assert_same_run(
        run_pbt(count_and_train, executor=client, callbacks=[kill], **options), run_pbt(**options)
    )
    repeated_count = len(os.listdir(tmp_path)) - 1 - 18
    assert 0 <= repeated_count <= 5 if killed == 1 else repeated_count >= 8


SUBMITTER_SCRIPT = """
    import sys, time, tuning_problems
    from dataclasses import dataclass
    from distributed import Client
    from fastopt import tune

    @dataclass
    class Box:
        state: dict

    def train(box, config, rng):
        time.sleep(0.06)
        state, score = tuning_problems.train(box.state, config, rng)
        return Box(state), score

    init = lambda config, rng: Box(tuning_problems.init(config, rng))
    job = tune.submit(
        Client(sys.argv[1]), "chaos", tune.pbt, init, train, tuning_problems.SPACE,
        population=5, rounds=10**6, mode="min", test=lambda box, config: type(box).__name__,
    )
    print(flush=True)
    job.result()
"""


def test_killing_client_and_workers_does_not_change_result(cluster, client, rng):
    with start_python(SUBMITTER_SCRIPT, cluster.address, stdout=subprocess.PIPE) as submitter:
        submitter.stdout.readline()
        time.sleep(rng.random() / 2)
        submitter.kill()
    job = tune.attach(client, "chaos")
    for _ in range(4):
        target_count = len(job.status().history) + rng.integers(1, 8)
        wait_until(lambda target_count=target_count: len(job.status().history) >= target_count)
        time.sleep(rng.random() / 10)
        cluster.kill_worker(rng.integers(len(cluster.workers)))
        cluster.add_worker()
    status = job.status(state=True)
    assert (status.live, job.done, type(status.best_state).__name__) == (True, False, "Box")
    with pytest.raises(TimeoutError, match="still running"):
        job.result(timeout=0.01)
    job.stop()
    stopped = job.result(timeout=60)
    assert (stopped.stopped_by, stopped.live, stopped.failures) == ("stop", False, [])
    job.extend(rounds=(rounds := stopped.history[-1].round + 2))
    result = job.result(timeout=60)
    result.best_state = result.best_state.state
    assert_same_run(result, run_pbt(rounds=rounds))
    assert (result.test_score, result.stopped_by) == ("Box", None)
    job.delete()
    wait_until(lambda: not list_cluster_keys(client))


@pytest.mark.parametrize("saved", [False, True])
def test_live_job_can_be_extended(saved, client, tmp_path):
    def wait_and_train(*arguments):
        wait_until((tmp_path / "go").exists)
        return train(*arguments)

    options = OPTIONS | {"directory": tmp_path if saved else None, "rounds": 3}
    job = tune.submit(client, "held", tune.pbt, init, wait_and_train, SPACE, **options)
    wait_until(lambda: len(job.status().running) == 2)
    with pytest.raises(ValueError, match="has a run named 'held'"):
        tune.submit(client, "held", tune.pbt, init, train, SPACE, **options)
    (tmp_path / "go").touch()
    with pytest.raises(TypeError, match="'trials'"):
        job.extend(trials=9)
    job.extend(rounds=6)
    assert_same_run(job.result(timeout=60), run_pbt())
    job.delete()


def test_argument_and_trial_errors_reach_client(client):
    with pytest.raises(ValueError, match="rounds must be at least 1"):
        tune.submit(client, "wrong", tune.pbt, init, train, SPACE, rounds=0, **OPTIONS)
    with pytest.raises(LookupError, match="no run named 'wrong'"):
        tune.attach(client, "wrong")
    job = tune.submit(client, "wrong", tune.grid_search, lambda config: 1 / 0, {"x": [1, 2]}, mode="min")
    with pytest.raises(ZeroDivisionError, match="Every trial failed") as caught:
        job.result(timeout=60)
    assert len(caught.value.result.failures) == 2
    job.delete()


def test_hanging_and_crashing_trials_fail(cluster, client):
    def hang_or_crash(state, config, rng):
        if state and config["x"] == 1:
            time.sleep(600)
        if state and config["x"] == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return True, config["x"]

    for _ in range(2):
        cluster.kill_worker(0)
        cluster.add_worker(nanny=True)
    try:
        wait_until(
            lambda: sum(bool(worker["nanny"]) for worker in client.scheduler_info()["workers"].values()) == 2
        )
        result = run_ranked_pbt(
            hang_or_crash, population=4, rounds=2, exploit=None, executor=client, trial_timeout=1.5
        )
    finally:
        while cluster.workers:
            cluster.kill_worker(0)
    hung, crashed = result.failures
    assert (hung.member, crashed.member, len(result.history)) == (1, 2, 8)
    assert "trial_timeout of 1.5 s" in hung.error
    assert "died" in crashed.error


@pytest.mark.parametrize("nanny", [False, True])
def test_trial_that_holds_gil_fails_at_its_timeout(nanny, cluster, client):
    def objective(config):
        ctypes.PyDLL(None).sleep(config["seconds"])  # A `PyDLL` call keeps the GIL.
        return config["seconds"]

    set_worker_count(cluster, client, 0)
    cluster.add_worker(nanny=nanny)
    try:
        result = tune.grid_search(
            objective, {"seconds": [0, 40]}, mode="max", executor=client, trial_timeout=1
        )
    finally:
        while cluster.workers:
            cluster.kill_worker(0)
    assert [record.score for record in result.history] == [0, None]
    assert "trial_timeout of 1 s" in result.failures[0].error
    assert result.failures[0].seconds < 40
    assert not client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.task_metadata)


TWO_RUNS_SCRIPT = """
    import pathlib, sys, tuning_problems
    from distributed import Client
    from fastopt import tune

    client, start_file, jobs = Client(sys.argv[1]), pathlib.Path(sys.argv[2]), {}

    def submit(name):
        def train(model, config, rng):
            tuning_problems.wait_until(start_file.exists)
            return model, model.predict()

        jobs[name] = Model, tune.submit(
            client, name, tune.pbt, lambda config, rng: Model(), train, {}, population=2, rounds=4,
            mode="max", test=lambda model, config: model.predict(), directory=start_file.with_name(name),
        )

    class Model:
        def predict(self):
            return FACTOR

    for FACTOR in (1, 2):
        submit(f"model{FACTOR}")

    class Model:
        def predict(self):
            return 3

    submit("model3")
    start_file.touch()
    for model_class, job in jobs.values():
        assert type(job.result(timeout=60).best_state) is model_class
"""


def test_concurrent_runs_keep_their_own_script_classes(cluster, client, tmp_path):
    with start_python(TWO_RUNS_SCRIPT, cluster.address, tmp_path / "start") as process:
        assert process.wait() == 0
    for factor in (1, 2, 3):
        job = tune.attach(client, f"model{factor}")
        result = job.result(timeout=60)
        assert [record.score for record in result.history] == [factor] * 8
        assert result.best_state.predict() == result.test_score == factor
        job.delete()
    has_model = lambda: hasattr(sys.modules["__main__"], "Model")  # noqa: E731
    assert not any([has_model(), client.run_on_scheduler(has_model), *client.run(has_model).values()])
