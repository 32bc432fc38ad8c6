"""The machine's peaks of arithmetic and memory bandwidth, and what a network's step asks of them."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import pairwise
from timeit import repeat

import numpy as np

import fastopt
from memory_limit import create_memory_pass  # also lets Python import the .pyx files
from settings import ALL_THREADS

BLAS_SPIN_SECONDS = 0.15  # after which the threads of NumPy's BLAS have left the cores to the next contender


@cache
def measure_fma_peak():
    """float32 operations a second, on all threads."""
    from multiply_add import multiply_add

    time.sleep(BLAS_SPIN_SECONDS)
    rounds = [20_000_000] * ALL_THREADS
    with ThreadPoolExecutor(ALL_THREADS) as pool:
        seconds = min(repeat(lambda: list(pool.map(multiply_add, rounds)), number=1, repeat=5))
    return multiply_add(1) * sum(rounds) / seconds


@cache
def measure_bandwidth():
    """Bytes a second, read and written, far beyond the caches: the better of a bare loop and a plain step."""
    param = np.ones(2**25, np.float32)
    passes = create_memory_pass(param.nbytes, 3, ALL_THREADS), partial(fastopt.Adam(param).step, param.copy())
    time.sleep(BLAS_SPIN_SECONDS)
    return 7 * param.nbytes / min(min(repeat(run, number=1, repeat=5)) for run in passes)


def count_step_flops(widths, rows):
    """Three products for each layer, but no backward one for the first."""
    sizes = [inputs * outputs for inputs, outputs in pairwise(widths)]
    return 2 * rows * (3 * sum(sizes) - sizes[0])


def count_step_bytes(widths):
    """Both passes read the float32 weights, and Adam reads and writes them and two moments."""
    sizes = [inputs * outputs for inputs, outputs in pairwise(widths)]
    return 4 * (8 * sum(sizes) - sizes[0])
