"""Tune AdamW's learning rate and weight decay for an MLP on Fashion-MNIST, with and without PBT."""

from itertools import islice
from pathlib import Path

import numpy as np

import fastopt
import image_data
import network
from fastopt import tune
from pbt_comparison import Problem, compare_methods, create_parser

SPACE = {"lr": tune.loguniform(1e-5, 1e-1), "weight_decay": tune.loguniform(1e-4, 1)}
HIDDEN_SIZE, BATCH_SIZE, STEPS_PER_ROUND = 128, 128, 60


def main(argv=None):
    parser = create_parser(__doc__, population=10, rounds=12)
    parser.add_argument(
        "--data", type=Path, default=image_data.DEBIAN_FASHION_MNIST, help="the Fashion-MNIST directory"
    )
    parser.add_argument("--digits", action="store_true", help="use scikit-learn's small digits instead")
    args = parser.parse_args(argv)
    data = image_data.load_digits() if args.digits else image_data.load_fashion_mnist(args.data)
    train_count = len(data.train_x) * 5 // 6  # The other images are the validation split.
    train_x, validation_x = np.split(data.train_x, [train_count])
    train_y, validation_y = np.split(data.train_y, [train_count])

    def init(config, rng):
        return fastopt.AdamW(network.init_params([train_x.shape[1], HIDDEN_SIZE, 10], rng))

    def train(optimizer, config, rng):
        optimizer.lr, optimizer.weight_decay = config["lr"], config["weight_decay"]
        params = optimizer.params
        for batch in islice(network.iterate_batches(train_x, train_y, BATCH_SIZE, rng), STEPS_PER_ROUND):
            optimizer.step(network.compute_loss_and_grad(params, batch)[1])
        return optimizer, None

    def evaluate(optimizer, config, rng):
        return network.compute_accuracy(optimizer.params, validation_x, validation_y)

    def test(optimizer, config):
        return network.compute_accuracy(optimizer.params, data.test_x, data.test_y)

    # Costs are in training images, and a forward pass counts as a third of one.
    costs = min(STEPS_PER_ROUND * BATCH_SIZE, train_count), lambda score: len(validation_x) / 3
    name = "digits" if args.digits else "fashion_mnist"
    # The score is deterministic, so a final race would add nothing.
    return compare_methods(Problem(name, SPACE, init, train, evaluate, test, *costs, race=None), args)


if __name__ == "__main__":
    main()
