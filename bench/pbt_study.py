"""Compare variants of PBT with random search, cosine decay and ASHA at equal compute.

The "selection" phase compares all variants on four tasks. The "report" phase runs the selected variant and
the baselines on four other tasks, with other seeds. Each run is appended to a log, so the study resumes.
"""

import argparse
import json
import time
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import numpy as np
import threadpoolctl

from fastopt import schedules, tune
from pbt_study_tasks import create_task

POPULATION, ROUND_COUNT = 32, 18
TASKS = {
    "selection": ["fashion", "wine", "digits-augmented", "pendulum"],
    "report": ["adult", "friedman", "fashion-augmented", "reacher"],
}
SEEDS = {"selection": range(5), "report": range(100, 110)}


@dataclass
class Method:
    """A tuning method. The members are scored and tested with their EMA weights if `use_ema` is set."""

    use_ema: bool = True
    cosine_decay: bool = False

    def create_functions(self, task, rounds_per_trial):
        """Return `train` and `test` for a tuner whose trials each last `rounds_per_trial` rounds."""

        def get_params(optimizer):
            return optimizer.ema_params if self.use_ema else optimizer.params

        def train(optimizer, config, rng):
            lr = config["lr"]
            for _ in range(rounds_per_trial):
                if self.cosine_decay:
                    lr = schedules.Cosine(config["lr"], ROUND_COUNT)(
                        optimizer.step_count // task.steps_per_round
                    )
                task.train_round(optimizer, config | {"lr": lr}, rng)
            return optimizer, task.compute_loss(get_params(optimizer), "validation")

        return train, lambda optimizer, config: task.compute_loss(get_params(optimizer), "test")


def compute_trial_cost(task, rounds_per_trial):
    """Return a trial's training and validation cost, as a fraction of the cost of a whole PBT run."""
    budget = POPULATION * ROUND_COUNT * (task.round_cost + task.validation_cost)
    return (rounds_per_trial * task.round_cost + task.validation_cost) / budget


@dataclass
class Search(Method):
    """Random search. It validates only after the last round, and spends the saving on more configs."""

    def run(self, task, seed):
        train, test = self.create_functions(task, ROUND_COUNT)
        trial_cost = compute_trial_cost(task, ROUND_COUNT)
        options = {"population": round(1 / trial_cost), "rounds": 1, "mode": "min", "seed": seed}
        return tune.pbt(task.create_optimizer, train, task.space, test=test, **options), trial_cost


@dataclass
class Asha(Method):
    """Successive halving with rungs after 2, 6 and 18 rounds."""

    def run(self, task, seed):
        train, test = self.create_functions(task, ROUND_COUNT // 9)
        trial_cost = compute_trial_cost(task, ROUND_COUNT // 9)
        trials_per_config = 2.6  # Synchronous halving would need 2.33, but ASHA promotes some configs early.
        options = {"trials": round(1 / (trials_per_config * trial_cost)), "rounds": 9, "mode": "min"}
        return tune.halving(
            task.create_optimizer, train, task.space, test=test, seed=seed, **options
        ), trial_cost


@dataclass
class Pbt(Method):
    """PBT with truncation selection. Nothing is copied before `first_copy_round` rounds have finished."""

    factors: tuple[float, float] = (0.8, 1.2)
    resample: float = 0.25
    fraction: float = 0.2
    first_copy_round: int = 1
    restart: bool = False

    def run(self, task, seed):
        train, test = self.create_functions(task, 1)
        truncation, perturb = tune.Truncation(self.fraction), tune.Perturb(self.factors, self.resample)

        def exploit(record, ranking, rng):
            return truncation(record, ranking, rng) if record.round + 1 >= self.first_copy_round else None

        options = {"exploit": exploit, "explore": perturb}
        if self.restart:
            policy = RestartPolicy(task, truncation, perturb, np.random.default_rng(seed))
            options = {"exploit": policy.exploit, "explore": policy.explore, "on_copy": policy.reset_weights}
        options |= {"population": POPULATION, "rounds": ROUND_COUNT, "mode": "min", "seed": seed}
        return tune.pbt(task.create_optimizer, train, task.space, test=test, **options), compute_trial_cost(
            task, 1
        )


@dataclass
class RestartPolicy:
    """Restart the worse half of the population when the leader has improved by under 1% in three rounds.

    A restarted member resamples its whole config, and mixes a leader's weights with newly initialized ones.
    """

    task: object
    truncation: tune.Truncation
    perturb: tune.Perturb
    rng: np.random.Generator
    restart_round: int = -3
    is_restarting: bool = False  # `exploit` sets this for the call of `explore` that follows it.
    restarted_lrs: set[float] = field(default_factory=set)  # These identify the configs of restarted members.

    def exploit(self, record, ranking, rng):
        merits = ranking.recent_merits(ranking[0], 4)
        is_stagnant = len(merits) == 4 and merits[0] - merits[-1] < 0.01 * abs(merits[-1])
        if is_stagnant and record.round > self.restart_round + 3:
            self.restart_round = record.round
        self.is_restarting = record.round == self.restart_round and ranking.rank(record) >= len(ranking) // 2
        if self.is_restarting:
            return self.truncation.pick_leader(ranking, rng)
        return self.truncation(record, ranking, rng)

    def explore(self, config, space, rng):
        if not self.is_restarting:
            return self.perturb(config, space, rng)
        config = {name: distribution.sample(rng) for name, distribution in space.items()}
        self.restarted_lrs.add(config["lr"])
        return config

    def reset_weights(self, optimizer, config):
        if config["lr"] not in self.restarted_lrs:
            return optimizer
        self.restarted_lrs.remove(config["lr"])
        new_optimizer = self.task.create_optimizer(config, self.rng)
        for new_param, param in zip(new_optimizer.params, optimizer.params, strict=True):
            new_param[...] = 0.1 * new_param + 0.7 * param
        return new_optimizer


WIDE_FACTORS = (0.5, 2.0)
METHODS = {
    "random search": Search(),
    "cosine search": Search(cosine_decay=True),
    "cosine search, no EMA": Search(use_ema=False, cosine_decay=True),
    "ASHA": Asha(),
    "PBT, no EMA": Pbt(use_ema=False),
    "PBT": Pbt(),
    "PBT, no resampling": Pbt(resample=0),
    "PBT, wide": Pbt(factors=WIDE_FACTORS),
    "PBT, wide, no resampling": Pbt(factors=WIDE_FACTORS, resample=0),
    "PBT, delay": Pbt(first_copy_round=4),
    "PBT, restarts": Pbt(restart=True),
    "PBT, 35% truncation": Pbt(fraction=0.35),
    "PBT, cosine": Pbt(cosine_decay=True),
}
REFERENCE_METHOD = "PBT"
REPORTED_METHODS = ["random search", "cosine search", "ASHA", "PBT, no EMA", "PBT"]


def read_log(path):
    """Return the logged runs by (task, method, seed)."""
    runs = map(json.loads, path.read_text().splitlines()) if path.exists() else []
    return {(run["task"], run["method"], run["seed"]): run for run in runs}


def run_missing(task_names, method_names, seeds, table_directory, log_path):
    """Run each combination that is not in the log, and append it."""
    finished_runs = read_log(log_path)
    tasks = {name: create_task(name, table_directory) for name in task_names}
    for seed, task_name, method_name in product(seeds, task_names, method_names):
        if (task_name, method_name, seed) in finished_runs:
            continue
        start_time = time.process_time()
        with threadpoolctl.threadpool_limits(1):
            result, trial_cost = METHODS[method_name].run(tasks[task_name], seed)
        run = {
            "task": task_name,
            "method": method_name,
            "seed": seed,
            "validation_loss": result.best_score,
            "test_loss": result.test_score,
            "failure_count": len(result.failures),
            "cost": len(result.history) * trial_cost,
            "cpu_seconds": time.process_time() - start_time,
        }
        with log_path.open("a") as log_file:
            print(json.dumps(run), file=log_file)


def format_mean(values, digits):
    """Format the mean and its standard error."""
    return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=1) / np.sqrt(len(values)):.{digits}f}"


def print_tables(runs, task_names, method_names, seeds):
    """Print Markdown tables of the test losses, and of their differences from `REFERENCE_METHOD`."""

    def get_values(key, method_name):
        return np.array([[runs[task, method_name, seed][key] for seed in seeds] for task in task_names])

    def print_row(*cells):
        print(f"| {' | '.join(cells)} |")

    print_row("Test loss", *task_names, "Cost", "CPU seconds")
    for name in method_names:
        costs = (f"{get_values(key, name).mean():.2f}" for key in ("cost", "cpu_seconds"))
        print_row(name, *(format_mean(losses, 4) for losses in get_values("test_loss", name)), *costs)
    print()
    print_row(f"Loss above {REFERENCE_METHOD} in %, paired by seed", *task_names, "Mean")
    reference_losses = get_values("test_loss", REFERENCE_METHOD)
    for name in method_names:
        excess = (
            100 * (get_values("test_loss", name) - reference_losses) / reference_losses.mean(axis=1)[:, None]
        )
        print_row(name, *(format_mean(values, 2) for values in [*excess, excess.mean(axis=0)]))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("phase", choices=TASKS)
    parser.add_argument("tables", type=Path, help="the directory of the adult and wine quality tables")
    parser.add_argument("--log", type=Path, default=Path("pbt-study.jsonl"))
    parser.add_argument("--tasks", nargs="+", choices=[*TASKS["selection"], *TASKS["report"]])
    parser.add_argument("--methods", nargs="+", choices=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int)
    args = parser.parse_args(argv)
    task_names, seeds = args.tasks or TASKS[args.phase], args.seeds or SEEDS[args.phase]
    method_names = args.methods or (REPORTED_METHODS if args.phase == "report" else list(METHODS))
    method_names = list(dict.fromkeys([*method_names, REFERENCE_METHOD]))
    run_missing(task_names, method_names, seeds, args.tables, args.log)
    print_tables(read_log(args.log), task_names, method_names, seeds)


if __name__ == "__main__":
    main()
