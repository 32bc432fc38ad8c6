"""Forking during a step, being killed during a save, and exiting with running threads."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import fastopt
from subprocesses import run_isolated, run_script

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
THREADED_ELEMENT_COUNT = 2**22  # Large enough that every step uses the thread pool.


def fork_during_steps():
    def step_until_done():
        while not done.is_set():
            opt.step(grad)
            stepping.set()

    fastopt.set_num_threads(4)
    opt, grad = (
        fastopt.SGD(np.zeros(THREADED_ELEMENT_COUNT, np.float32), 1.0),
        np.ones(THREADED_ELEMENT_COUNT, np.float32),
    )
    stepping, done = threading.Event(), threading.Event()
    stepper = threading.Thread(target=step_until_done, daemon=True)
    stepper.start()
    for _ in range(20):
        stepping.wait()
        stepping.clear()
        if not (child_pid := os.fork()):
            signal.alarm(300)  # a child that hangs must not outlive the test
            expected = opt.params - 1
            opt.step(grad)
            os._exit(not (opt.params == expected).all())
        assert os.waitpid(child_pid, 0)[1] == 0
    done.set()
    stepper.join()
    assert (opt.params == -opt.step_count).all()


@pytest.mark.slow
@needs_fork
def test_child_forked_during_a_step_can_step():
    run_isolated(fork_during_steps)


def kill_during_saves(directory):
    def create_optimizer():
        return fastopt.Momentum([np.zeros(20_000) for _ in range(4)], lr=1.0, momentum=0.5, dampening=0.5)

    path, opt, rng = Path(directory, "run.npz"), create_optimizer(), np.random.default_rng(0)
    opt.save(path)
    interrupted_count = 0
    while interrupted_count < 100:
        reader, writer = os.pipe()
        if not (child_pid := os.fork()):
            signal.alarm(300)
            os.write(writer, b"x")
            while True:
                opt.step([np.ones(20_000)] * 4)
                opt.save(path)
        os.read(reader, 1)
        time.sleep(rng.uniform(0, 0.02))
        os.kill(child_pid, signal.SIGKILL)
        assert os.WTERMSIG(os.waitpid(child_pid, 0)[1]) == signal.SIGKILL
        os.close(reader)
        os.close(writer)

        previous_step_count, opt = opt.step_count, create_optimizer()
        opt.load(path)
        assert opt.step_count >= previous_step_count
        assert (np.array(opt.params) == -opt.step_count).all()
        for temporary_path in Path(directory).glob(".fastopt-*.tmp"):
            interrupted_count += 1
            temporary_path.unlink()


@pytest.mark.slow
@needs_fork
def test_checkpoint_loads_after_each_of_100_killed_saves(tmp_path):
    run_isolated(kill_during_saves, str(tmp_path))


@pytest.mark.parametrize(
    "exit_statement",
    [
        "pass",
        "atexit.register(step)",
        "threading.Thread(target=lambda: [step() for _ in range(20)]).start()",
        "threading.Thread(target=lambda: list(iter(step, 1)), daemon=True).start(); step()",
    ],
    ids=["workers idle", "step at exit", "thread stepping", "daemon thread stepping"],
)
def test_interpreter_exits_cleanly_with_a_running_thread_pool(exit_statement):
    script = f"""
        import atexit, functools, threading, numpy as np, fastopt
        param, grad = np.ones((2, {THREADED_ELEMENT_COUNT}), np.float32)
        step = functools.partial(fastopt.Adam(param).step, grad)
        step()
        {exit_statement}
        print("done")
    """
    assert run_script(script, FASTOPT_NUM_THREADS="4").split() == ["done"]
