"""A Wasserstein GAN with a gradient penalty (Gulrajani et al. 2017) on Fashion-MNIST, with and without PBT.

Members are selected on the Inception score (Salimans et al. 2016) of an MLP classifier. Selection may overfit
to that classifier, so the test uses a convolutional one that is trained on other images.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from experiment import TEST_SEED, System, compare_methods, create_parser, seed_torch
from torch import nn
from torch.nn import functional

import fastopt.torch
from fastopt import tune

IMAGE_SIZE, CLASS_COUNT = 28, 10
NOISE_SIZE, HIDDEN_SIZE, BATCH_SIZE = 32, 128, 64
CRITIC_STEPS = 2  # Per generator step.
PENALTY_WEIGHT = 10.0
VALIDATION_IMAGE_COUNT, TEST_IMAGE_COUNT = 2000, 10_000


def create_mlp(input_size, output_size):
    return nn.Sequential(
        nn.Linear(input_size, HIDDEN_SIZE),
        nn.LeakyReLU(0.2),
        nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE),
        nn.LeakyReLU(0.2),
        nn.Linear(HIDDEN_SIZE, output_size),
    )


def create_cnn():
    return nn.Sequential(
        nn.Unflatten(1, (1, IMAGE_SIZE, IMAGE_SIZE)),
        nn.Conv2d(1, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * (IMAGE_SIZE // 4) ** 2, CLASS_COUNT),
    )


def train_classifier(classifier, images, labels, epochs=3):
    batches = [indices for _ in range(epochs) for indices in torch.randperm(len(images)).split(128)]
    optimizer = fastopt.torch.Adam(classifier.parameters(), lr=fastopt.schedules.Cosine(5e-3, len(batches)))
    for indices in batches:
        functional.cross_entropy(classifier(images[indices]), labels[indices]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return classifier.requires_grad_(False)


def compute_logits(classifier, images):
    return torch.cat([classifier(batch) for batch in images.split(500)])


def compute_inception_score(logits):
    """Return a score from 1 to the class count, which needs confident predictions that cover all classes."""
    probs = logits.double().softmax(1)
    return (torch.special.entr(probs.mean(0)).sum() - torch.special.entr(probs).sum(1).mean()).exp().item()


@torch.no_grad()
def generate_images(generator, count, rng):
    return generator(torch.from_numpy(rng.standard_normal((count, NOISE_SIZE), np.float32)))


def compute_critic_loss(critic, real_images, fake_images, interpolation_weights):
    """Return the Wasserstein loss plus the gradient penalty at points between real and fake images."""
    interpolated = torch.lerp(real_images, fake_images, interpolation_weights).requires_grad_()
    (input_grads,) = torch.autograd.grad(critic(interpolated).sum(), interpolated, create_graph=True)
    real_scores, fake_scores = critic(torch.cat([real_images, fake_images])).chunk(2)
    return (fake_scores - real_scores).mean() + PENALTY_WEIGHT * (input_grads.norm(dim=1) - 1).square().mean()


def step_optimizer(optimizer, loss):
    """Take one step, computing gradients for the parameters of `optimizer` only."""
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()
    optimizer.zero_grad()


class GAN(System):
    """The state is `(generator, critic, generator_optimizer, critic_optimizer)`."""

    name, score_name = "gan", "Inception score"
    space = {"generator_lr": tune.loguniform(1e-4, 1e-2), "critic_lr": tune.loguniform(1e-4, 1e-2)}
    pbt_options = {"exploit": "tournament", "explore": tune.Perturb(factors=(0.5, 2.0), resample=0.25)}

    def __init__(self, data, steps_per_round):
        self.steps_per_round = steps_per_round
        self.images, labels, self.test_images, self.test_labels = map(torch.from_numpy, data)
        torch.manual_seed(0)
        mlp = create_mlp(IMAGE_SIZE**2, CLASS_COUNT)
        self.validation_classifier = train_classifier(mlp, self.images[::2], labels[::2])
        self.test_classifier = train_classifier(create_cnn(), self.images[1::2], labels[1::2])

    def init(self, config, rng):
        seed_torch(rng)
        models = create_mlp(NOISE_SIZE, IMAGE_SIZE**2).append(nn.Sigmoid()), create_mlp(IMAGE_SIZE**2, 1)
        return *models, *(fastopt.torch.Adam(model.parameters(), betas=(0.5, 0.9)) for model in models)

    def train(self, state, config, rng):
        generator, critic, generator_optimizer, critic_optimizer = state
        seed_torch(rng)
        generator_optimizer.param_groups[0]["lr"] = config["generator_lr"]
        critic_optimizer.param_groups[0]["lr"] = config["critic_lr"]
        for _ in range(self.steps_per_round):
            for _ in range(CRITIC_STEPS):
                real_images = self.images[torch.randint(len(self.images), [BATCH_SIZE])]
                fake_images = generate_images(generator, BATCH_SIZE, rng)
                critic_loss = compute_critic_loss(critic, real_images, fake_images, torch.rand(BATCH_SIZE, 1))
                step_optimizer(critic_optimizer, critic_loss)
            generator_loss = -critic(generator(torch.randn(BATCH_SIZE, NOISE_SIZE))).mean()
            step_optimizer(generator_optimizer, generator_loss)
        return state, None

    def evaluate(self, state, config, rng):
        images = generate_images(state[0], VALIDATION_IMAGE_COUNT, rng)
        return compute_inception_score(compute_logits(self.validation_classifier, images))

    def test(self, state, config):
        images = generate_images(state[0], TEST_IMAGE_COUNT, np.random.default_rng(TEST_SEED))
        return compute_inception_score(compute_logits(self.test_classifier, images))

    def compute_baselines(self):
        logits = compute_logits(self.test_classifier, self.test_images)
        return {
            "Accuracy of the test classifier": (logits.argmax(1) == self.test_labels).double().mean().item(),
            "Real images": compute_inception_score(logits),
            "Untrained generator": self.test(self.init({}, np.random.default_rng(0)), {}),
        }

    def save_samples(self, state, path_stem):
        from matplotlib import pyplot

        row_count, column_count = 4, 20
        images = generate_images(state[0], row_count * column_count, np.random.default_rng(TEST_SEED))
        images = images.reshape(row_count, column_count, IMAGE_SIZE, IMAGE_SIZE)
        grid = images.transpose(1, 2).reshape(row_count * IMAGE_SIZE, -1)
        pyplot.imsave(path_stem.with_suffix(".png"), grid.numpy(), cmap="gray_r", vmin=0, vmax=1)


def main(argv=None):
    sys.path.append(str(Path(__file__).resolve().parents[1]))  # image_data.py is in the parent directory.
    from image_data import DEBIAN_FASHION_MNIST, load_fashion_mnist

    parser = create_parser(__doc__, population=8, paper_population=45, rounds=20, steps=75)
    parser.add_argument(
        "--data", type=Path, default=DEBIAN_FASHION_MNIST, help="the Fashion-MNIST directory (%(default)s)"
    )
    args = parser.parse_args(argv)
    try:
        data = load_fashion_mnist(args.data)
    except OSError as error:
        parser.error(f"{error}. Install Debian's dataset-fashion-mnist, or pass its directory as --data.")
    if data.train_x.shape[1] != IMAGE_SIZE**2:
        parser.error(f"the images in {args.data} must have {IMAGE_SIZE} x {IMAGE_SIZE} pixels")
    torch.set_num_threads(1)  # A resumed run needs identical classifiers, whatever the number of cores.
    return compare_methods(GAN(data, args.steps), args)


if __name__ == "__main__":
    main()
