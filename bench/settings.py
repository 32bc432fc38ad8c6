"""Thread counts and floating-point modes under which contenders take their turns."""

from contextlib import contextmanager
from functools import partial

import pytest

import fastopt
from fastopt._runtime.timing import TimedFunction

ALL_THREADS = fastopt.get_num_threads()
# torch.compile imports parts of torch that torch itself has deprecated.
COMPILER_WARNINGS = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


@contextmanager
def limit_fastopt_threads(threads):
    fastopt.set_num_threads(threads)
    yield
    fastopt.set_num_threads(ALL_THREADS)


@contextmanager
def limit_torch_threads(threads, flush=False):
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    torch.set_flush_denormal(flush)
    yield
    torch.set_flush_denormal(False)
    torch.set_num_threads(before)


def create_torch_thread_variants(name, run, most=ALL_THREADS, self_timed=False):
    """Return the variants of a peer that runs on torch's threads."""
    return {
        f"{name}, {threads} threads": TimedFunction(run, partial(limit_torch_threads, threads), self_timed)
        for threads in sorted({1, most})
    }
