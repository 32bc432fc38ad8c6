"""Train a small network on two spirals, with gradients from the autograd package."""

import autograd
import autograd.numpy as anp
import numpy as np

import fastopt


def generate_spirals(count, rng):
    labels = rng.integers(2, size=count)
    radius = rng.uniform(0.2, 2, count)
    angle = 4 * radius + np.pi * labels + rng.normal(0, 0.25, count)
    return np.column_stack([radius * np.cos(angle), radius * np.sin(angle)]), labels


def predict(params, x):
    for layer in params[:-1]:
        x = anp.tanh(x @ layer["w"] + layer["b"])
    return (x @ params[-1]["w"] + params[-1]["b"])[:, 0]


def compute_loss(params, batch):
    x, y = batch
    logits = predict(params, x)
    return anp.mean(anp.logaddexp(0, logits) - y * logits)


def main():
    rng = np.random.default_rng(0)
    train, validation, (test_x, test_y) = fastopt.split(generate_spirals(2000, rng))
    params = [
        {"w": rng.normal(0, fan_in**-0.5, (fan_in, fan_out)), "b": np.zeros(fan_out)}
        for fan_in, fan_out in [(2, 32), (32, 32), (32, 1)]
    ]
    history = fastopt.fit(
        autograd.value_and_grad(compute_loss),
        fastopt.Adam(params, lr=0.01),
        train,
        epochs=40,
        validation=validation,
        evaluate=compute_loss,
        patience=5,
    )
    accuracy = np.mean((predict(params, test_x) > 0) == test_y)
    print(f"test accuracy {accuracy:.1%} with the weights of epoch {history.best_epoch}")
    return accuracy


if __name__ == "__main__":
    main()
