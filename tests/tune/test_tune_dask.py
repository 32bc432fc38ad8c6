"""Runs on the `concurrent.futures` executor of a Dask client."""

import logging
import os
import signal

import dask
import pytest
from distributed import Client, LocalCluster
from tuning_problems import (
    UnpickleCounter,
    assert_same_run,
    assert_same_state,
    init,
    run_pbt,
    run_ranked_pbt,
    train,
    wait_until,
)

from fastopt import tune

pytestmark = pytest.mark.frameworks


@pytest.fixture(scope="module")
def client():
    # With a host and worker processes, Dask binds loopback alone and seeks no outward route.
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 1}),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client
        client.wait_for_workers(2, timeout=60)


def test_dask_executor_matches_local_run_and_sends_data_once(client, tmp_path):
    data = UnpickleCounter(tmp_path)

    def train_once_both_have_data(*arguments):
        wait_until(lambda: len(data.get_loader_pids()) >= 2)
        return train(*arguments)

    result = run_pbt(train_once_both_have_data, executor=client.get_executor(pure=False))
    assert_same_run(result, run_pbt())
    assert len(data.get_loader_pids()) == len(set(data.get_loader_pids())) == 2


@pytest.mark.parametrize("asynchronous", [False, True])
def test_killed_worker_does_not_change_result(asynchronous, client, tmp_path):
    def kill_worker_once(state, config, rng):
        if state["opt"].step_count > 5:
            try:
                (tmp_path / "killed").mkdir()
            except FileExistsError:
                pass
            else:
                os.kill(os.getpid(), signal.SIGKILL)
        return train(state, config, rng)

    executor = client.get_executor(pure=False)
    result = run_pbt(kill_worker_once, executor=executor, directory=tmp_path, asynchronous=asynchronous)
    assert (tmp_path / "killed").exists()
    assert (len(result.history), result.failures) == (30, [])
    assert asynchronous or result.history == run_pbt().history
    assert_same_state(tune.replay(init, train, result), result.best_state)


def test_trial_that_always_kills_its_worker_fails(client):
    def kill_own_worker(state, config, rng):
        if config["x"] == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return state, config["x"]

    client.wait_for_workers(2, timeout=60)
    result = run_ranked_pbt(
        kill_own_worker, population=2, rounds=3, explore=None, executor=client.get_executor(pure=False)
    )
    assert [record.trial for record in result.failures] == [1]
    assert "KilledWorker" in result.failures[0].error
    assert len(result.history) == 6
