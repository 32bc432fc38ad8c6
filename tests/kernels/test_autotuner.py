"""The thread count autotuner, observed through a rule that writes its thread's ID into the parameter."""

import sys

import pytest

from subprocesses import run_script

SCRIPT = """
    import ctypes, sys, numpy as np, fastopt
    libc = ctypes.CDLL(None)
    thread, sleep = libc.pthread_self, libc.usleep
    thread.argtypes, thread.restype, sleep.argtypes = [], ctypes.c_size_t, [ctypes.c_uint]

    @fastopt.define_rule(lr=1.0, caller=0.0, caller_delay=0.0, worker_delay=0.0)
    def RecordThread(p, g, t, lr, caller, caller_delay, worker_delay):
        if g:
            sleep(int(caller_delay if thread() == caller else worker_delay))
        return float(thread())

    param, grad = np.zeros((2, 2**16))
    grad[100::8192] = 1
    caller_delay, worker_delay = map(float, sys.argv[1:])
    opt = RecordThread(param, caller=thread(), caller_delay=caller_delay, worker_delay=worker_delay)
    for _ in range(20):
        opt.step(grad)
        print(len(set(param)), end="")
"""


@pytest.mark.peers
@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX threads")
@pytest.mark.parametrize(
    ("caller_delay", "worker_delay", "expected_count"), [(20_000, 0, "2"), (3000, 150_000, "1")]
)
def test_autotuner_probes_serial_mode_and_keeps_faster_mode(caller_delay, worker_delay, expected_count):
    threads = run_script(SCRIPT, caller_delay, worker_delay, FASTOPT_NUM_THREADS="2")
    assert "2" in threads[:8]
    assert threads[8:12] == "1111"
    assert max(threads[12:]) == expected_count
