"""Compares PBT with random search at equal compute, for pbt_fashion_mnist.py and pbt_cartpole.py.

PBT evaluates after every round. A search evaluates only at the end, so it can afford more configs.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastopt import schedules, tune

PBT_OPTIONS = {"PBT": {}, "multifrequency": {"exploit": "multifrequency"}, "pb2": {"explore": "pb2"}}
USES_COSINE_DECAY = {"Random search": False, "With cosine decay": True}


class Problem(NamedTuple):
    """The arguments of `tune.pbt`, and the costs of training and evaluation in one unit."""

    name: str
    space: dict
    init: Callable
    train: Callable
    evaluate: Callable
    test: Callable
    round_cost: float
    compute_evaluation_cost: Callable  # It takes the score, since a longer episode costs more.
    race: tune.Race | None


def create_parser(description, population, rounds):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, default=10, help="the number of seeds")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--population", type=int, default=population)
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument(
        "--also", nargs="+", default=[], choices=["multifrequency", "pb2"], help="further variants of PBT"
    )
    parser.add_argument("--workers", type=int, help="train in this many local processes")
    parser.add_argument("--directory", type=Path, help="save the runs here, and resume them")
    parser.add_argument("--pictures", type=Path, help="the output directory for plots of the first seed")
    return parser


def merge_rounds(train, round_count, use_cosine_decay):
    """Return a `train` function that runs `round_count` rounds in one call."""

    def train_all_rounds(state, config, rng):
        for round_index in range(round_count):
            lr = (
                schedules.Cosine(config["lr"], round_count)(round_index) if use_cosine_decay else config["lr"]
            )
            state, _ = train(state, config | {"lr": lr}, rng)
        return state, None

    return train_all_rounds


def compute_cost(problem, result, rounds_per_trial):
    """Return a run's total cost: training, evaluation and the final race."""
    scores = [record.score or 0 for record in result.history]
    scores += [score for race_scores in (result.race or {}).values() for score in race_scores]
    training_cost = len(result.history) * rounds_per_trial * problem.round_cost
    return training_cost + sum(map(problem.compute_evaluation_cost, scores))


def run_methods(problem, args, seed):
    """Yield `(method, result, cost)` for each method."""

    def run_pbt(method, train, **options):
        directory = args.directory and args.directory / f"{problem.name}-{method}-{seed}"
        options |= {"evaluate": problem.evaluate, "race": problem.race, "test": problem.test, "seed": seed}
        options |= {"mode": "max", "workers": args.workers, "directory": directory}
        return tune.pbt(problem.init, train, problem.space, **options)

    costs = {}
    for method in ["PBT", *args.also]:
        options = {"population": args.population, "rounds": args.rounds} | PBT_OPTIONS[method]
        result = run_pbt(method, problem.train, **options)
        costs[method] = compute_cost(problem, result, 1)
        yield method, result, costs[method]
    # PBT with one round is a random search. Its training alone may cost as much as all of PBT.
    config_count = math.floor(costs["PBT"] / (args.rounds * problem.round_cost))
    for method, use_cosine_decay in USES_COSINE_DECAY.items():
        train = merge_rounds(problem.train, args.rounds, use_cosine_decay)
        result = run_pbt(method, train, population=config_count, rounds=1)
        yield method, result, compute_cost(problem, result, args.rounds)


def compare_methods(problem, args):
    """Print the winners' test scores, and return each method's results by seed."""
    results, total_costs = {}, {}
    for seed in range(args.first_seed, args.first_seed + args.seeds):
        for method, result, cost in run_methods(problem, args, seed):
            results.setdefault(method, []).append(result)
            total_costs[method] = total_costs.get(method, 0) + cost
            scores = f"score {result.best_score:.4f}  test {result.test_score:.4f}"
            print(f"seed {seed}  {method:17} {scores}  members {result.history[-1].member + 1}", flush=True)

    test_scores = {method: np.array([run.test_score for run in runs]) for method, runs in results.items()}
    for method, scores in test_scores.items():
        gains, relative_cost = test_scores["PBT"] - scores, total_costs[method] / total_costs["PBT"]
        print(f"{method:17} test {format_mean(scores)}  cost {relative_cost:.2f}", end="  ")
        print(f"PBT gains {format_mean(gains)}, ahead on {sum(gains > 0)}, behind on {sum(gains < 0)}")
    if args.pictures:
        save_plots(problem.name, results["PBT"][0], args.pictures)
    return results


def format_mean(values):
    """Format the mean and its standard error."""
    standard_error = np.std(values, ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.nan
    return f"{np.mean(values):.4f} ± {standard_error:.4f}"


def save_plots(name, result, output_directory):
    from matplotlib import pyplot

    output_directory.mkdir(parents=True, exist_ok=True)
    scores_figure, (scores_ax, lineage_ax) = pyplot.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    tune.plot_scores(result, scores_ax)
    tune.plot_lineage(result, y="lr", ax=lineage_ax)
    for suffix, figure in [("", scores_figure), ("_schedule", tune.plot_schedule(result))]:
        figure.savefig(output_directory / f"pbt_{name}{suffix}.png", dpi=80)
        pyplot.close(figure)
