"""Interleaved benchmarks, so that machine noise affects all compared functions equally."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from operator import truediv
from statistics import median
from timeit import timeit
from typing import Any, NamedTuple

PAUSE_SECONDS = 0.01  # lets the previous benchmark's threads stop spinning


class TimedFunction(NamedTuple):
    run: Callable[[], Any]
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Entered around each measurement, for example to set a thread count."""
    self_timed: bool = False
    """Whether `run` returns its own time in seconds, such as that of the steps in a training loop."""


def time_interleaved(
    contenders: Mapping[str, TimedFunction], rounds: int, turn_seconds: float = 0.02
) -> dict[str, float]:
    """Return each contender's seconds per call.

    The first is the baseline, and gets its median time. The others are scaled by their median ratio to the
    baseline within a round, which is stable when the machine's speed drifts between rounds.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(PAUSE_SECONDS)
            with contender.setting():
                samples[name].append(_time_contender(contender, turn_seconds, is_first=not samples[name]))
    baseline = next(iter(samples.values()))
    return {
        name: median(baseline) * median(map(truediv, seconds, baseline)) for name, seconds in samples.items()
    }


def _time_contender(contender: TimedFunction, seconds: float, is_first: bool) -> float:
    if contender.self_timed:
        return float(contender.run())
    if is_first:
        contender.run()  # Warm up: JIT compilation and page faults.
    calls = 1
    while (elapsed := timeit(contender.run, number=calls)) < seconds / 4:  # This also warms the caches.
        calls *= 2
    if elapsed > 10 * seconds:
        return elapsed / calls
    calls = math.ceil(calls * seconds / elapsed)
    return timeit(contender.run, number=calls) / calls


def format_duration(seconds: float) -> str:
    """Format a time with three significant digits, in ASCII so that any terminal can show it."""
    rounded = float(f"{seconds:.3g}")
    unit, name = (1, "s") if rounded >= 1 else (1e-3, "ms") if rounded >= 1e-3 else (1e-6, "us")
    return f"{rounded / unit:.{max(0, 2 - math.floor(math.log10(max(rounded / unit, 1))))}f} {name}"
