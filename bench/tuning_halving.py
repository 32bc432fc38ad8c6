"""How long halving takes to reach the test accuracy of Optuna's TPE with successive halving.

Both tune one MLP on Fashion-MNIST with the same `train`, on one thread and for the same processor time. At
each moment a method's answer is its best model, by validation accuracy, at the highest rung that it has
reached. The curves are the mean test accuracy of those answers over the seeds; testing is not timed.
"""

import argparse
import json
import sys
import time
from itertools import islice
from pathlib import Path

import numpy as np
import optuna
import threadpoolctl

import fastopt
from fastopt import tune

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import image_data
import network

ROUNDS, STEPS, BATCH, VALIDATION = 27, 25, 128, 3000
RUNGS = 1, 3, 9, ROUNDS
SPACE = {
    "hidden": tune.lograndint(32, 256),
    "lr": tune.loguniform(1e-5, 1e-1),
    "momentum_gap": tune.loguniform(0.01, 0.5),
    "weight_decay": tune.loguniform(1e-4, 1),
}


class TimeBudgetExceeded(BaseException):
    pass


class Task:
    """The training that both methods share, which notes each new best model and when it came."""

    def __init__(self, data, seconds):
        self.data, self.seconds = data, seconds
        self.best, self.answers, self.start = (0, 0), [], time.process_time()
        self.training = 0.0  # the rest of the time is the method's own

    def init(self, config, rng):
        params = network.init_params([784, config["hidden"], 10], rng)
        betas = 1 - config["momentum_gap"], 0.999
        return fastopt.AdamW(params, config["lr"], betas=betas, weight_decay=config["weight_decay"])

    def train(self, opt, config, rng):
        if (began := time.process_time()) - self.start > self.seconds:
            raise TimeBudgetExceeded
        x, y = self.data.train_x, self.data.train_y
        for batch in islice(network.iterate_batches(x[VALIDATION:], y[VALIDATION:], BATCH, rng), STEPS):
            opt.step(network.compute_loss_and_grad(opt.params, batch)[1])
        score = network.compute_accuracy(opt.params, x[:VALIDATION], y[:VALIDATION])
        rounds, now = opt.step_count // STEPS, time.process_time()
        self.training += now - began
        if rounds in RUNGS and (rounds, score) > self.best:
            self.best = rounds, score
            self.answers.append(
                (now - self.start, network.compute_accuracy(opt.params, self.data.test_x, self.data.test_y))
            )
            self.start += time.process_time() - now
        return opt, score


def run_optuna(task, seed):
    def objective(trial):
        suggest = {name: trial.suggest_int if name == "hidden" else trial.suggest_float for name in SPACE}
        config = {name: suggest[name](name, each.low, each.high, log=True) for name, each in SPACE.items()}
        rng = np.random.default_rng([seed, trial.number])
        opt = task.init(config, rng)
        for round_ in range(1, ROUNDS + 1):
            opt, score = task.train(opt, config, rng)
            trial.report(score, round_)
            if round_ < ROUNDS and trial.should_prune():
                raise optuna.TrialPruned
        return score

    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3)
    study = optuna.create_study(
        direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner
    )
    study.optimize(objective, catch=FloatingPointError)


def run_halving(task, seed, **options):
    tune.halving(task.init, task.train, SPACE, trials=1000, rounds=ROUNDS, mode="max", seed=seed, **options)


METHODS = {
    "Optuna": run_optuna,
    "halving": run_halving,
    "halving with TPE": lambda task, seed: run_halving(
        task, seed, sampler=optuna.samplers.TPESampler(seed=seed)
    ),
}


def measure(data, method, seed, seconds):
    task = Task(data, seconds)
    try:
        with threadpoolctl.threadpool_limits(1):
            METHODS[method](task, seed)
    except TimeBudgetExceeded:
        return {"answers": task.answers, "overhead": 1 - task.training / seconds}


def compute_accuracy_curve(run, timestamps):
    """Before its first round, a run counts as guessing."""
    return [([0.1] + [a for t, a in run["answers"] if t <= timestamp])[-1] for timestamp in timestamps]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=6, help="for each method and seed")
    parser.add_argument("--log", type=Path, help="a JSON file that keeps the runs, to add seeds later")
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    data = image_data.load_fashion_mnist()
    runs = (
        json.loads(args.log.read_text()) if args.log and args.log.exists() else {name: [] for name in METHODS}
    )
    for seed in range(len(runs["Optuna"]), args.seeds):
        for method in METHODS:
            runs[method].append(measure(data, method, args.first_seed + seed, args.seconds))
        if args.log:
            args.log.write_text(json.dumps(runs))
    timestamps = np.linspace(0, args.seconds, 401)
    curves = {
        method: 100 * np.array([compute_accuracy_curve(run, timestamps) for run in each])
        for method, each in runs.items()
    }
    target = curves["Optuna"].mean(axis=0)[-1]
    for method, each in curves.items():
        error = each[:, -1].std() / max(len(each) - 1, 1) ** 0.5
        mean = each.mean(axis=0)
        print(
            f"{method:17} at each quarter: {mean[100::100].round(2)} ± {error:.2f}; "
            f"reaches {target:.2f} after {min(timestamps[mean >= target], default=np.inf):.1f} s; "
            f"outside train {np.mean([run['overhead'] for run in runs[method]]):.0%}"
        )


if __name__ == "__main__":
    main()
