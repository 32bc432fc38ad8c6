"""Measure the import time, and the cost for each array as arrays grow many. Fail past the limits."""

import compileall
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

import fastopt

IMPORT_LIMIT_MS = 20
GROWTH_LIMIT = 3  # of the cost for each array, between the two counts; a quadratic cost grows 20 times
COUNTS = (5_000, 100_000)


def measure_import_ms():
    compileall.compile_dir(fastopt.__path__[0], quiet=1)  # as an install does, which a checkout may lack
    script = "import numpy, time; t = time.perf_counter(); import fastopt; print(time.perf_counter() - t)"
    return 1e3 * statistics.median(
        float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(15)
    )


def measure_microseconds_per_array(count, path):
    """Every count handles as many arrays in all, so that none gains from fitting in the caches."""

    def measure_operation(name, function, *columns):
        start = time.process_time()
        results = list(map(function, *columns))
        costs[name] = (time.process_time() - start) / max(COUNTS) * 1e6
        return results

    costs, models, rule = {}, range(max(COUNTS) // count), fastopt.Momentum
    params, grads = ([{f"layer{k}": np.ones(4) for k in range(count)} for _ in models] for _ in range(2))
    opts = measure_operation("build", rule, params)
    measure_operation("step", rule.step, opts, grads)
    measure_operation(
        "load_state_dict", rule.load_state_dict, opts, measure_operation("state_dict", rule.state_dict, opts)
    )
    measure_operation("unpickle", pickle.loads, measure_operation("pickle", pickle.dumps, opts))
    measure_operation("save", lambda opt: opt.save(path), opts)
    measure_operation("load", lambda opt: opt.load(path), opts)
    return costs


def main():
    milliseconds = measure_import_ms()
    print(f"import after NumPy: {milliseconds:.1f} ms")
    with tempfile.TemporaryDirectory() as directory:
        few_array_costs, many_array_costs = (
            measure_microseconds_per_array(n, os.path.join(directory, "run.npz")) for n in COUNTS
        )
    print(f"{'us for each array of':<20}{COUNTS[0]:>10,}{COUNTS[1]:>10,}")
    for name in few_array_costs:
        print(f"{name:<20}{few_array_costs[name]:>10.2f}{many_array_costs[name]:>10.2f}")
    return milliseconds > IMPORT_LIMIT_MS or any(
        many_array_costs[name] > GROWTH_LIMIT * few_array_costs[name] for name in few_array_costs
    )


if __name__ == "__main__":
    sys.exit(main())
