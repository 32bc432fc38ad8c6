"""Compare the accuracy of int8 and float32 optimizer state on images, embeddings and text, over 5 seeds.

It needs Debian's dataset-fashion-mnist, and what fine_tune.py needs.
"""

from functools import cache, partial

import numpy as np

import fastopt
import fine_tune
import matrix_factorization
from image_data import load_fashion_mnist
from train_mlp import train_with_fastopt

SEEDS, EPOCHS, WIDTH, TEXT_STEPS = range(5), 4, 16, 40
load_images = cache(load_fashion_mnist)


def measure_image_accuracy(state_dtype, seed):
    return train_with_fastopt(
        partial(fastopt.Adam, state_dtype=state_dtype, seed=seed), load_images(), EPOCHS, seed
    )[0]


def measure_rating_error(state_dtype, seed):
    """WIDTH exceeds the true rank, since int8 state requires rows of at least 8 elements."""
    rng = np.random.default_rng(seed)
    training_data, _, test = fastopt.split(matrix_factorization.generate_ratings(200_000, rng))
    sizes = {"users": matrix_factorization.USERS, "items": matrix_factorization.ITEMS}
    params = {name: rng.normal(0, 0.1, (size, WIDTH)).astype(np.float32) for name, size in sizes.items()}
    optimizer = fastopt.Adam(params, fastopt.schedules.Cosine(0.02, 3750), state_dtype=state_dtype, seed=seed)
    fastopt.fit(
        matrix_factorization.loss_and_grad, optimizer, training_data, epochs=6, batch_size=256, progress=False
    )
    return matrix_factorization.loss_and_grad(params, test)[0] ** 0.5


def measure_text_loss(state_dtype, seed):
    return fine_tune.main(state_dtype or "float32", TEXT_STEPS, seed)


def main():
    lines = [f"{'':<16}{'float32':>20}{'int8':>20}{'difference':>20}"]
    for task in (measure_image_accuracy, measure_rating_error, measure_text_loss):
        float32_scores, int8_scores = (
            np.array([task(dtype, seed) for seed in SEEDS]) for dtype in (None, "int8")
        )
        cells = (
            f"{scores.mean():>11.4f} ± {scores.std(ddof=1):.4f}"
            for scores in (float32_scores, int8_scores, int8_scores - float32_scores)
        )
        lines.append(f"{task.__name__:<16}{''.join(cells)}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
