"""The command line, the comparison of PBT with random search, and the plots that the five systems share."""

import argparse
import sys
from abc import ABC, abstractmethod
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from fastopt import tune

SHARED_MODULES = ["experiment.py", "agents.py", "mazes.py"]  # Each imports only those before it.
METHOD_LABELS = {"pbt": "PBT", "search": "Random search"}
TEST_SEED = 2017


class System(ABC):
    """A model to tune. A subclass defines `init`, `train`, `evaluate` and `test` for `tune.pbt`."""

    name: str
    score_name: str
    space: dict
    pbt_options = {}  # Further arguments of `tune.pbt`.

    @abstractmethod
    def compute_baselines(self):
        """Return reference test scores by name, such as that of a random policy."""

    def save_samples(self, state, path_stem):  # noqa: B027
        """Write sample outputs to `path_stem` plus a suffix. Only the generative models have any."""


def seed_torch(rng):
    torch.manual_seed(rng.integers(2**63))


def parse_positive_int(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def create_parser(description, *, population, paper_population, rounds, steps):
    """Return a parser of the common options, with these defaults."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for option, default, help_text in [
        ("--population", population, "the number of members"),
        ("--rounds", rounds, "the number of rounds; increase it to extend a run"),
        ("--steps", steps, "training steps per member and round"),
    ]:
        parser.add_argument(option, type=parse_positive_int, default=default, help=f"{help_text} ({default})")
    parser.add_argument(
        "--paper",
        dest="population",
        action="store_const",
        const=paper_population,
        help="use the paper's population size (%(const)s)",
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="run the comparison for each seed")
    parser.add_argument("--methods", nargs="+", choices=METHOD_LABELS, default=list(METHOD_LABELS))
    parser.add_argument(
        "--directory", type=Path, default=Path("pbt-runs"), help="where runs and plots go (%(default)s)"
    )
    backends = parser.add_mutually_exclusive_group()
    backends.add_argument("--workers", type=parse_positive_int, help="train in this many local processes")
    backends.add_argument("--dask", metavar="ADDRESS", help="train on the cluster of this Dask scheduler")
    return parser


def compare_methods(system, args):
    """Run or resume each method on each seed, print the test scores, and return the results by method."""
    results = {method: [] for method in args.methods}
    with ExitStack() as stack:
        client = args.dask and stack.enter_context(connect_to_cluster(args.dask))
        for seed in args.seeds:
            for method, runs in results.items():
                runs.append(run_method(system, method, seed, args, client))
    for name, score in system.compute_baselines().items():
        print(f"{name}: {score:.3f}")
    test_scores = {
        METHOD_LABELS[method]: [run.test_score for run in runs] for method, runs in results.items()
    }
    if len(test_scores) == 2:
        test_scores["PBT's gain"] = np.subtract(test_scores["PBT"], test_scores["Random search"])
    for name, scores in test_scores.items():
        standard_error = f" ± {np.std(scores, ddof=1) / len(scores) ** 0.5:.3f}" if len(scores) > 1 else ""
        print(f"{name}: {np.mean(scores):.3f}{standard_error}")
    save_plots(system, results, args.directory / system.name)
    print(f"The plots are in {args.directory / system.name}")
    return results


def connect_to_cluster(address):
    """Return a Dask client whose workers can import `SHARED_MODULES`."""
    from dask.distributed import Client

    client = Client(address)
    for file_name in SHARED_MODULES:
        client.upload_file(str(Path(__file__).with_name(file_name)))
    return client


def run_method(system, method, seed, args, client):
    """Run or resume "pbt" or "search" for one seed, and return the result."""
    run_directory = args.directory / system.name / f"{method}-{seed}"
    # The paper's baseline trains the same initial members independently.
    options = system.pbt_options | ({"exploit": None} if method == "search" else {})
    try:
        result = tune.pbt(
            system.init,
            system.train,
            system.space,
            evaluate=system.evaluate,
            test=system.test,
            population=args.population,
            rounds=args.rounds,
            mode="max",
            seed=seed,
            directory=run_directory,
            workers=args.workers,
            executor=client,
            progress=True,
            **options,
        )
    except tune.DirectoryError as error:
        sys.exit(f"{error}\nTo start a new run, pass another --directory.")
    if result.test_error:
        sys.exit(result.test_error)
    config = ", ".join(f"{name} {value:.3g}" for name, value in result.best_config.items())
    scores = f"score {result.best_score:.3f}, test {result.test_score:.3f}"
    print(f"{METHOD_LABELS[method]}, seed {seed}: {scores}; ends with {config}", flush=True)
    system.save_samples(result.best_state, run_directory / "samples")
    return result


def get_score_matrix(result):
    """Return the scores in shape `(round_count, member_count)`, with NaN for a failed trial."""
    member_count = result.history[-1].member + 1
    return np.array([record.score for record in result.history], float).reshape(-1, member_count)


def save_plots(system, results, output_directory):
    """Plot the mean learning curves over all seeds, and the first seed's lineage and schedule."""
    from matplotlib import pyplot

    curves_figure, (curves_ax, lineage_ax) = pyplot.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
    for (method, runs), color in zip(results.items(), ["#d1342f", "#3d6a99"], strict=False):
        scores = np.array([get_score_matrix(run) for run in runs])
        for reduce, line_style, label in [(np.nanmax, "-", "best"), (np.nanmedian, ":", "median")]:
            curve = reduce(scores, axis=2).mean(axis=0)
            curves_ax.plot(curve, line_style, color=color, label=f"{METHOD_LABELS[method]}, {label} member")
    curves_ax.set(xlabel="round", ylabel=system.score_name, title=f"Mean over seeds ({len(runs)})")
    curves_ax.locator_params(axis="x", integer=True)
    curves_ax.legend()
    method = "pbt" if "pbt" in results else "search"
    first_run = results[method][0]
    tune.plot_lineage(first_run, ax=lineage_ax).set_title(f"{METHOD_LABELS[method]}, seed {first_run.seed}")
    for name, figure in [("curves", curves_figure), ("schedule", tune.plot_schedule(first_run))]:
        figure.savefig(output_directory / f"{name}.png", dpi=80)
        pyplot.close(figure)
