"""What the benchmarks of a step share: inputs, names and byte counts."""

import math
import time
from functools import partial

import numpy as np

import fastopt
from fastopt._runtime.timing import TimedFunction
from settings import ALL_THREADS, limit_fastopt_threads

KI, MI = 2**10, 2**20


def create_arrays(shapes, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, dtype) for shape in shapes]


def create_params_and_grads(shapes, dtype="float32"):
    return create_arrays(shapes, dtype), create_arrays(shapes, dtype, seed=1)


def format_size(size):
    for unit, suffix in ((MI, "Mi"), (KI, "Ki")):
        if size % unit == 0:
            return f"{size // unit} {suffix}"
    return f"{size:,}"


def count_elements(shapes):
    return sum(map(math.prod, shapes))


def count_slots(rule):
    state = fastopt.RULES[rule](np.zeros(1)).state_dict()["state"]["params"]
    return sum(isinstance(value, np.ndarray) for value in state.values())


def count_moved_bytes(rule, params):
    """The gradient is read. The parameter and each state array are read and written."""
    return sum(p.nbytes for p in params) * (3 + 2 * count_slots(rule))


def create_fastopt_contender(rule, params, grads, threads=ALL_THREADS, **options):
    opt = fastopt.RULES[rule](params, **options)
    return TimedFunction(lambda: opt.step(grads), partial(limit_fastopt_threads, threads))


def add_untimed_setup(prepare, contender, seconds=0.03):
    """Return the contender with `prepare` run, untimed, before each of its calls."""
    if contender is None:
        return None
    if not isinstance(contender, TimedFunction):
        contender = TimedFunction(contender)

    def run():
        durations, end = [], time.perf_counter() + seconds
        while len(durations) < 2 or time.perf_counter() < end:
            prepare()
            start = time.perf_counter()
            contender.run()
            durations.append(time.perf_counter() - start)
        return np.mean(durations[len(durations) // 4 or 1 :])

    return contender._replace(run=run, self_timed=True)
