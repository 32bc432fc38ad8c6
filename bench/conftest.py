import os
import sys

import pytest

# These hold OpenBLAS to older kernels, which would make it a weak peer. It reads them as it is loaded.
if [os.environ.pop(name) for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE") if name in os.environ]:
    assert "numpy" not in sys.modules, "unset OPENBLAS_CORETYPE and OPENBLAS_L2_SIZE, or run bench/report.py"

from fastopt._runtime.timing import TimedFunction, time_interleaved
from memory import measure_peak_bytes

os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # huge pages for torch's arrays, as NumPy's have


@pytest.fixture
def compare(benchmark):
    """Time "fastopt" in turns with its peers, and record one row of a table.

    A contender is a function, a `TimedFunction`, or None if it is not installed. Variants of one peer
    are named "peer, variant", and the fastest stands for it. "limit" is no peer but a bound on the speed.
    `target` is the ratio to reach over the fastest peer, and `moved` the bytes that one call must move.
    `budget` is a time to stay under. `limit_target` is a share of the limit's speed to reach as well as
    `target`, or with `either` instead of it.
    """

    def run(table, case, contenders, *, target=None, moved=None, rounds=5, **details):
        present = {
            name: each if isinstance(each, TimedFunction) else TimedFunction(each)
            for name, each in contenders.items()
            if each is not None
        }
        seconds = dict.fromkeys(contenders) | time_interleaved(present, rounds)
        # Small rises are lost in the allocator's own, and a self-timed run holds more than a step.
        if moved and moved > 2**24 and not present["fastopt"].self_timed:
            details["peak_bytes"] = {name: measure_peak_bytes(each) for name, each in present.items()}
        benchmark.group = table
        benchmark.extra_info.update(case=case, seconds=seconds, target=target, moved=moved, **details)
        # Ours once more alone, for pytest-benchmark's statistics and its comparison between commits.
        ours = present["fastopt"]
        long_running = ours.self_timed or seconds["fastopt"] > 0.2
        with ours.setting():
            calls = 1 if long_running else max(1, int(0.002 / seconds["fastopt"]))
            benchmark.pedantic(ours.run, rounds=1 if long_running else rounds, iterations=calls)
        return seconds

    return run
