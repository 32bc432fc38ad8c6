"""Train an MLP with each optimizer, and time its steps beside plain NumPy."""

import argparse
import time
from pathlib import Path

import numpy as np

import fastopt
import network
from image_data import Images, load_digits, load_fashion_mnist
from plain_numpy import PlainOptimizer

# The other optimizers do well with their default.
LEARNING_RATES = {
    "sgd": 0.1,
    "asgd": 0.1,
    "momentum": 0.02,
    "nesterov": 0.02,
    "rmsprop": 1e-3,
    "lion": 2e-4,
    "muon": 0.01,
}
BATCH_SIZE = 64
DEFAULT_IMAGE_COUNT = 30_000  # rounded down to whole epochs


def create_model(data: Images, seed: int = 0) -> fastopt.nn.MLP:
    return fastopt.nn.MLP([data.train_x.shape[1], 256, 128, 10], seed=seed)


def train_with_fastopt(create_optimizer, data: Images, epochs: int, seed: int = 0) -> tuple[float, float]:
    """Return the test accuracy and the mean seconds per step."""
    model = create_model(data, seed)
    optimizer = create_optimizer(model.params)
    history = fastopt.fit(
        model,
        optimizer,
        (data.train_x, data.train_y),
        epochs=epochs,
        batch_size=BATCH_SIZE,
        seed=seed,
        progress=False,
    )
    accuracy = np.mean(model.predict(data.test_x).argmax(axis=1) == data.test_y)
    return float(accuracy), sum(history["seconds"]) / optimizer.step_count


def train_with_numpy(rule, settings: dict, data: Images, epochs: int) -> tuple[float, float]:
    """Return the same for plain NumPy, with the same initial weights and batches."""
    params = create_model(data).params
    optimizer = PlainOptimizer(rule, params, **settings)
    start = time.perf_counter()
    for _ in range(epochs):
        rng = np.random.default_rng((0, optimizer.steps[0]))  # `fit` seeds each epoch's order in this way.
        for batch in network.iterate_batches(data.train_x, data.train_y, BATCH_SIZE, rng):
            optimizer.step(network.compute_loss_and_grad(params, batch)[1])
    seconds = (time.perf_counter() - start) / optimizer.steps[0]
    optimizer.eval()
    return network.compute_accuracy(params, data.test_x, data.test_y), seconds


def format_comparison(name: str, data: Images, epochs: int) -> str:
    rule = fastopt.RULES[name]
    settings = {"lr": LEARNING_RATES[name]} if name in LEARNING_RATES else {}
    time.sleep(0.1)  # NumPy's BLAS threads keep spinning for about this long after a matmul.
    accuracy, seconds = train_with_fastopt(lambda params: rule(params, **settings), data, epochs)
    numpy_accuracy, numpy_seconds = train_with_numpy(rule, settings, data, epochs)
    return (
        f"{rule.__name__:<18}{accuracy:>10.1%}{seconds * 1e6:>10.1f}"
        f"{numpy_accuracy:>14.1%}{numpy_seconds * 1e6:>10.1f}{numpy_seconds / seconds:>10.1f}x"
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directory", nargs="?", type=Path, help="of Fashion-MNIST (default: the 8 x 8 digits)"
    )
    parser.add_argument("--epochs", type=int, help="default: 20 for the digits, 1 for Fashion-MNIST")
    parser.add_argument("--rules", nargs="+", type=str.lower, choices=fastopt.RULES, metavar="RULE")
    args = parser.parse_args(arguments)
    if args.epochs is not None and args.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        data = load_fashion_mnist(args.directory) if args.directory else load_digits()
    except FileNotFoundError as error:
        parser.error(str(error))
    print("A step is the forward pass, the backward pass and the update, on 64 images.")
    print(f"{'':<18}{'fastopt':>20}{'plain NumPy':>24}")
    print(f"{'rule':<18}{'accuracy':>10}{'us/step':>10}{'accuracy':>14}{'us/step':>10}{'speed-up':>11}")
    for name in args.rules or fastopt.RULES:
        print(
            format_comparison(name, data, args.epochs or max(DEFAULT_IMAGE_COUNT // len(data.train_x), 1)),
            flush=True,
        )


if __name__ == "__main__":
    main()
