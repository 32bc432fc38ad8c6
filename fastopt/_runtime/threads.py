"""The thread limit of the kernels. Importing this module configures the thread pool."""

import math
import os
from contextlib import suppress
from numbers import Integral

from fastopt._kernels.pool import fastopt_pool
from fastopt._runtime.affinity import get_unbound_cpus
from fastopt._runtime.cgroups import get_cpu_quota

with suppress(ImportError):  # threadpoolctl has no entry point, so the plugin must be registered on import.
    from fastopt._runtime import threadpoolctl_plugin  # noqa: F401


def set_num_threads(n: int) -> None:
    """Allow each step up to `n` threads, the calling one included. Results do not depend on `n`."""
    fastopt_pool.set_thread_limit(_check_thread_count("the number of threads", n))


def limit_current_thread(n: int) -> None:
    """Allow the calling thread's steps at most `n` threads, since other threads train on the other cores."""
    fastopt_pool.set_local_thread_limit(_check_thread_count("the number of threads", n))


def get_num_threads() -> int:
    """Return the maximum number of threads for a step. A step uses fewer where that is faster."""
    return fastopt_pool.get_thread_limit()


def get_default_num_threads() -> int:
    """Return `FASTOPT_NUM_THREADS`, or else the available cores, limited by `OMP_NUM_THREADS`."""
    if text := os.environ.get("FASTOPT_NUM_THREADS", "").strip():
        return _check_thread_count("FASTOPT_NUM_THREADS", int(text) if text.isdecimal() else text)
    cpu_count = len(get_unbound_cpus()) or os.process_cpu_count() or 1
    # The variable may list a count for each nesting level. It is OpenMP's, so an invalid value is ignored.
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    requested = int(text) if text.isdecimal() and int(text) else cpu_count
    return max(1, math.floor(min(requested, cpu_count, get_cpu_quota(), fastopt_pool.MAX_THREADS)))


def _check_thread_count(name: str, value: object) -> int:
    message = f"{name} must be an integer from 1 to {fastopt_pool.MAX_THREADS}, not {value!r}"
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(message)
    if not 1 <= int(value) <= fastopt_pool.MAX_THREADS:
        raise ValueError(message)
    return int(value)


set_num_threads(get_default_num_threads())
fastopt_pool.set_worker_cpus(get_unbound_cpus())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=fastopt_pool.reset_workers)
