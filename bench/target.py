"""Wall time to a fixed validation loss, after AlgoPerf. Each stage adds its findings to target.json.

    price    the seconds of a step on one core, for each batch size and other option that changes them
    search   each contender's best config, from the same number of trials on one seed
    repeat   its median loss on fresh seeds in the task's time. The better peer's is the target.
    shorten  the fewest steps in which that median reaches the target
    race     those runs against the clock, in turns, on all cores

Only `price` and `compare` need an idle machine: the others turn seconds into steps by the prices.
"""

import argparse
import json
import os
from bisect import bisect_left
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median

# These hold OpenBLAS to older kernels. It reads them as it is loaded.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

from optuna.samplers import TPESampler
from threadpoolctl import threadpool_limits

from fastopt import tune
from fastopt._runtime.timing import TimedFunction, time_interleaved
from settings import ALL_THREADS, limit_torch_threads
from target_contenders import PEERS, SPACES, train
from target_tasks import TASKS, Perceptron

RESULTS_PATH = Path(__file__).with_suffix(".json")
TRIALS, TUNING_SEED, FRESH_SEEDS = 12, 0, (1, 2, 3)
# The shares of the task's time that a run may take. One that needs more has not arrived.
SHORTER, LONGER = ([2 ** (k / 8) for k in ks] for ks in (range(-55, 0), range(1, 8)))
PLAIN = {"lr": 2e-3, "gap1": 0.1, "gap2": 0.01, "weight_decay": 0.01, "adamw_lr_scale": 1.0}


def get_space(task, name):
    return task.space | SPACES[name]


def get_options(task, name):
    return {key: entry for key, entry in get_space(task, name).items() if isinstance(entry, list)}


def format_options(task, name, config):
    return " ".join(str(config[key]) for key in get_options(task, name))


def count_steps(share, task, name, config, task_results):
    return max(
        round(share * task.seconds / task_results[name]["prices"][format_options(task, name, config)]), 2
    )


def round_significant(value):
    return type(value)(f"{value:.3g}")


def measure_step_costs(task, name, task_results):
    def measure_step_seconds(options):
        config = {key: PLAIN.get(key) for key in get_space(task, name)} | options
        steps = config.get("precondition_frequency", 6)
        seconds = train(task, name, config, steps, TUNING_SEED, untimed=2).seconds
        if seconds < 0.05:
            steps *= round(0.08 / seconds)
            seconds = train(task, name, config, steps, TUNING_SEED, untimed=2).seconds
        return seconds / steps

    history = tune.grid_search(measure_step_seconds, get_options(task, name), mode="min").history
    return {
        "prices": {format_options(task, name, each.config): round_significant(each.score) for each in history}
    }


def search_configs(task, name, task_results):
    """A rule that torch has too takes its peer's config, so search for the peers first."""
    if f"torch {name}" in PEERS:
        return {"config": task_results[f"torch {name}"]["config"]}

    def objective(config):
        steps = count_steps(1 if name in PEERS else task.trial_share, task, name, config, task_results)
        return train(task, name, config, steps, TUNING_SEED).score()

    sampler = TPESampler(seed=0, n_startup_trials=8, multivariate=True)
    result = tune.random_search(objective, get_space(task, name), trials=TRIALS, mode="min", sampler=sampler)
    return {"config": {key: round_significant(value) for key, value in result.best_config.items()}}


def compute_test_seed_losses(share, task, name, task_results):
    config = task_results[name]["config"]
    steps = count_steps(share, task, name, config, task_results)
    return (train(task, name, config, steps, seed).score() for seed in FRESH_SEEDS)


def measure_final_loss(task, name, task_results):
    return {"loss": median(compute_test_seed_losses(1, task, name, task_results))}


def find_min_steps(task, name, task_results):
    """Each length is a run of its own, since the rate must fall to 0 by its end."""
    target = min(task_results[peer]["loss"] for peer in PEERS)
    *shares, otherwise = [*SHORTER, 1] if task_results[name]["loss"] <= target else [*LONGER, None]

    def reaches_target(share):
        votes = (loss <= target for loss in compute_test_seed_losses(share, task, name, task_results))
        return first if (first := next(votes)) == next(votes) else next(votes)  # the median of three

    share = [*shares, otherwise][bisect_left(shares, True, key=reaches_target)]
    return {"steps": share and count_steps(share, task, name, task_results[name]["config"], task_results)}


def time_runs(task, task_results):
    """A peer counts at its faster thread count. "in torch" changes only the optimizer of the peers' loop."""

    def timed(name, **settings):
        run, seeds = partial(train, task, name, task_results[name]["config"], **settings), cycle(FRESH_SEEDS)
        run(steps=3, seed=TUNING_SEED)  # loads what the first steps need
        return lambda: run(steps=task_results[name]["steps"], seed=next(seeds)).seconds

    contenders = {}
    for name in (name for name in SPACES if task_results[name]["steps"]):
        if name in PEERS:
            for threads in 1, ALL_THREADS:
                setting = partial(limit_torch_threads, threads, flush=True)
                contenders[name, f"{threads} threads"] = TimedFunction(timed(name), setting, self_timed=True)
        else:
            setting = partial(limit_torch_threads, ALL_THREADS, flush=True)
            contenders[name, "in torch"] = TimedFunction(timed(name, arrays=False), setting, self_timed=True)
            if isinstance(task, Perceptron):
                contenders[name, "on arrays"] = TimedFunction(timed(name), self_timed=True)
    updates = {name: {"seconds": {}} for name in SPACES}
    for (name, way), seconds in time_interleaved(contenders, 2 * len(FRESH_SEEDS)).items():
        updates[name]["seconds"][way] = round_significant(seconds)
    return updates


def read_results():
    return json.loads(RESULTS_PATH.read_text())


def record_results(title, updates):
    all_results = read_results()
    for name, new in updates.items():
        all_results.setdefault(title, {}).setdefault(name, {}).update(new)
        print(title, name, new, flush=True)
    RESULTS_PATH.write_text(json.dumps(all_results, indent=1) + "\n")


def main():
    stages = {
        "price": measure_step_costs,
        "search": search_configs,
        "repeat": measure_final_loss,
        "shorten": find_min_steps,
        "race": time_runs,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stages", nargs="+", choices=stages)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--contenders", nargs="+", choices=SPACES, default=SPACES, help="a race has them all")
    arguments = parser.parse_args()
    for title in arguments.tasks:
        for stage in map(stages.get, arguments.stages):
            if stage is time_runs:
                record_results(title, time_runs(TASKS[title], read_results()[title]))
            else:
                with threadpool_limits(1), limit_torch_threads(1, flush=True):
                    for name in arguments.contenders:
                        record_results(title, {name: stage(TASKS[title], name, read_results().get(title))})


if __name__ == "__main__":
    main()
