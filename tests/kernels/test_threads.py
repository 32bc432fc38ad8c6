"""The thread limit, and steps on several threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastopt
from fastopt._runtime import cgroups, threads
from reference import compute_state_fingerprint
from subprocesses import run_script


@pytest.mark.parametrize("size", [100, 300_000])
@pytest.mark.parametrize("optimizers", [1, 2])
def test_concurrent_steps_are_serialized(size, optimizers, set_threads):
    def create_optimizer():
        return fastopt.Adam(np.zeros(size, np.float32), clip_norm=1.0)

    set_threads(2)
    grad, shared, expected = (
        np.linspace(-1, 1, size, dtype=np.float32),
        [create_optimizer(), create_optimizer()],
        create_optimizer(),
    )
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: shared[index % optimizers].step(grad), range(200)))
    for _ in range(200 // optimizers):
        expected.step(grad)
    assert all(
        compute_state_fingerprint(opt) == compute_state_fingerprint(expected) for opt in shared[:optimizers]
    )


@pytest.mark.parametrize("count", [2, 3, 8, 64])
def test_any_thread_count_updates_each_element_once(count, set_threads):
    set_threads(count)
    params = [np.zeros(size, np.float32) for size in (4_200_001, 17, 90_000)]
    opt, grads = fastopt.SGD(params, 1.0, nonfinite="skip"), [np.ones_like(p) for p in params]
    for _ in range(10):
        opt.step(grads)
        opt.step([None, *grads[1:]])
    assert [set(p.tolist()) for p in params] == [{-10}, {-20}, {-20}]


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", True, 1000])
def test_invalid_thread_count_raises(count):
    with pytest.raises((ValueError, TypeError), match="number of threads"):
        fastopt.set_num_threads(count)


@pytest.mark.parametrize(
    ("fastopt_value", "openmp_value", "expected"),
    [("3", "1", 3), ("", "1", 1), ("", "2,1", 2), ("", "99", 4), ("", "junk", 4), (" ", "", 4)],
)
def test_default_thread_count(fastopt_value, openmp_value, expected, monkeypatch):
    monkeypatch.setenv("FASTOPT_NUM_THREADS", fastopt_value)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp_value)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 2, 4, 6}, raising=False)
    monkeypatch.setattr(threads, "get_cpu_quota", lambda: 6.5)
    assert threads.get_default_num_threads() == expected


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "50000 100000\n"}, 0.5),
        (
            "3:memory:/x\n2:cpu,cpuacct:/x",
            {"cpu/cpu.cfs_quota_us": "300\n", "cpu/cpu.cfs_period_us": "100"},
            3,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, np.inf),
        ("0::/", {}, np.inf),
    ],
)
def test_cgroup_quota(membership, files, quota, tmp_path):
    for name, text in {**files, "cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroups.get_cpu_quota(str(tmp_path / "cgroup"), str(tmp_path)) == quota


@pytest.mark.parametrize("name", ["FASTOPT_SIMD", "FASTOPT_NUM_THREADS"])
def test_invalid_environment_variable_raises(name):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        run_script("import fastopt", **{name: "many"})
    assert name in failure.value.stderr.splitlines()[-1]


@pytest.mark.skipif(sys.platform != "linux" or os.process_cpu_count() < 2, reason="needs two Linux CPUs")
@pytest.mark.parametrize(
    "imports",
    [
        "ctypes.CDLL('libgomp.so.1'); import fastopt",
        "import fastopt; ctypes.CDLL('libgomp.so.1')",
        pytest.param("import torch, fastopt", marks=pytest.mark.peers),
    ],
)
def test_openmp_binding_limits_neither_thread_count_nor_worker_affinity(imports):
    script = f"""
        import ctypes, os, time, numpy as np
        cpus = os.sched_getaffinity(0)
        {imports}
        assert len(os.sched_getaffinity(0)) < len(cpus)
        print(fastopt.get_num_threads())
        fastopt.set_num_threads(2)
        old_tasks = set(os.listdir("/proc/self/task"))
        fastopt.SGD(np.zeros(2**17), 1.0).step(np.ones(2**17))
        new_tasks = set(os.listdir("/proc/self/task")) - old_tasks  # ThreadSanitizer adds one to the worker.
        deadline = time.monotonic() + 10
        while all(os.sched_getaffinity(int(task)) != cpus for task in new_tasks):
            assert time.monotonic() < deadline
            time.sleep(0.001)
    """
    environment = {"FASTOPT_NUM_THREADS": "", "OMP_NUM_THREADS": ""}
    expected = run_script("import fastopt; print(fastopt.get_num_threads())", **environment)
    assert run_script(script, OMP_PROC_BIND="close", OMP_PLACES="threads", **environment) == expected


def test_show_config_follows_the_environment():
    report = run_script(
        "import fastopt; fastopt.show_config()", FASTOPT_SIMD="baseline", FASTOPT_NUM_THREADS="5"
    )
    assert "SIMD level: baseline" in report
    assert "threads: 5" in report


@pytest.mark.parametrize("imports", ["fastopt, threadpoolctl", "threadpoolctl, fastopt"])
def test_threadpoolctl_limits_thread_count(imports):
    script = f"""
        import {imports}
        with threadpoolctl.threadpool_limits(1):
            print(fastopt.get_num_threads())
        print(fastopt.get_num_threads())
    """
    assert run_script(script, FASTOPT_NUM_THREADS="3").split() == ["1", "3"]
