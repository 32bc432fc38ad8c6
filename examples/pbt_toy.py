"""The toy problem of Jaderberg et al. (2017), which no fixed hyperparameters solve.

The objective is Q = 1.2 - (θ0² + θ1²), but training has gradients only of Q̂ = 1.2 - (h0 θ0² + h1 θ1²).
"""

import argparse
from pathlib import Path

import numpy as np

import fastopt
from fastopt import tune

SPACE = {"h0": tune.uniform(0, 1), "h1": tune.uniform(0, 1)}
INITIAL_CONFIGS = [{"h0": 1, "h1": 0}, {"h0": 0, "h1": 1}]
ROUND_COUNT, STEPS_PER_ROUND = 40, 4
VARIANTS = {
    "PBT": {},
    "PBT without explore": {"explore": None},
    "Copying weights only": {"explore": None, "copy_config": False},
}


def init(config, rng):
    return fastopt.SGD(np.array([0.9, 0.9]), lr=0.05, maximize=True)


def train(optimizer, config, rng):
    theta, h = optimizer.params, np.array([config["h0"], config["h1"]])
    for _ in range(STEPS_PER_ROUND):
        optimizer.step(-2 * h * theta)
    return optimizer, 1.2 - theta @ theta


def train_fixed_config(config):
    optimizer = init(config["h"], None)
    for _ in range(ROUND_COUNT):
        optimizer, score = train(optimizer, config["h"], None)
    return score


def run_pbt(seed, **options):
    return tune.pbt(
        init,
        train,
        SPACE,
        population=2,
        rounds=ROUND_COUNT,
        mode="max",
        seed=seed,
        initial_configs=INITIAL_CONFIGS,
        **options,
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100, help="the number of seeds")
    parser.add_argument("--pictures", type=Path, help="the output directory for the plot of seed 0")
    args = parser.parse_args(argv)

    scores = {
        "Grid search": [tune.grid_search(train_fixed_config, {"h": INITIAL_CONFIGS}, mode="max").best_score]
    }
    for name, options in VARIANTS.items():
        scores[name] = [run_pbt(seed, **options).best_score for seed in range(args.seeds)]
    for name, values in scores.items():
        print(f"{name:20} median {np.median(values):.4f}, worst {min(values):.4f}")

    if args.pictures:
        from matplotlib import pyplot

        result = run_pbt(0)
        figure, (scores_ax, lineage_ax) = pyplot.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
        tune.plot_scores(result, scores_ax).axhline(
            scores["Grid search"][0], color="0.4", ls=":", label="grid search"
        )
        scores_ax.legend()
        tune.plot_lineage(result, "h0", "h1", lineage_ax)
        args.pictures.mkdir(parents=True, exist_ok=True)
        figure.savefig(args.pictures / "pbt_toy.png", dpi=80)
        pyplot.close(figure)
    return scores


if __name__ == "__main__":
    main()
