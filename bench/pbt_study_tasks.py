"""The eight tasks of pbt_study.py: two each of classification, regression, augmentation and control.

Every task trains an MLP with AdamW, and has a loss to minimize. Costs are counted in training examples, and
a forward pass alone counts as a third of one.
"""

import sys
from abc import ABC, abstractmethod
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import make_friedman1

import fastopt
from fastopt import tune
from fastopt.nn import MLP

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import image_data

OPTIMIZER_SPACE = {
    "lr": tune.loguniform(1e-4, 1e-1),
    "weight_decay": tune.loguniform(1e-4, 1),
    "one_minus_beta1": tune.loguniform(0.02, 0.5),
}


class Task(ABC):
    """A model, a search space, one round of training, and the validation and test losses."""

    space: dict
    layer_sizes: list[int]
    steps_per_round: int
    round_cost: float
    validation_cost: float

    def create_optimizer(self, config, rng):
        """Return a member's state. The EMA averages over about one round."""
        model = MLP(self.layer_sizes, seed=int(rng.integers(2**31)))
        return fastopt.AdamW(model.params, ema_decay=1 - 1 / self.steps_per_round)

    def train_round(self, optimizer, config, rng):
        optimizer.lr, optimizer.weight_decay = config["lr"], config["weight_decay"]
        optimizer.betas = (1 - config["one_minus_beta1"], 0.999)
        self.run_steps(optimizer, config, rng)

    @abstractmethod
    def run_steps(self, optimizer, config, rng):
        """Take `steps_per_round` optimizer steps."""

    @abstractmethod
    def compute_loss(self, params, split):
        """Return the loss of `params` on the "validation" or "test" split."""


class SupervisedTask(Task):
    """Classification if `y` holds integers, and otherwise regression.

    Args:
        x: Features of shape `(row_count, feature_count)`, which are standardized here.
        y: Targets of shape `(row_count,)`.
        train_count: The number of training rows.
        validation_count: The number of validation rows. Up to 10,000 of the other rows are the test split.
        augment: Whether to tune Gaussian input noise and input dropout too.
        min_scale: The least divisor of a feature, so that rare indicators do not become outliers.
    """

    steps_per_round, batch_size = 40, 64

    def __init__(self, x, y, train_count, validation_count, augment=False, min_scale=0.2):
        rng = np.random.default_rng(0)
        boundaries = np.cumsum([train_count, validation_count, 10_000])
        train_rows, validation_rows, test_rows, _ = np.split(rng.permutation(len(x)), boundaries)
        scale = np.maximum(x[train_rows].std(axis=0), min_scale)
        x = ((x - x[train_rows].mean(axis=0)) / scale).astype(np.float32)
        if np.issubdtype(y.dtype, np.integer):
            self.loss, output_count = "softmax_cross_entropy", int(y.max()) + 1
        else:
            self.loss, output_count = "mean_squared_error", 1
            y = ((y - y[train_rows].mean()) / y[train_rows].std()).astype(np.float32)
        split_rows = {"train": train_rows, "validation": validation_rows, "test": test_rows}
        self.splits = {name: (x[rows], y[rows]) for name, rows in split_rows.items()}
        self.layer_sizes = [x.shape[1], 64, 32, output_count]
        self.round_cost, self.validation_cost = self.steps_per_round * self.batch_size, validation_count / 3
        self.space = OPTIMIZER_SPACE | {"dropout": tune.uniform(0, 0.5)}
        if augment:
            self.space |= {"input_noise": tune.loguniform(0.02, 1), "input_dropout": tune.uniform(0, 0.5)}
            # Slicing a table of random numbers is several times faster than drawing new ones.
            table_shape = (4 * self.round_cost, x.shape[1])
            self.normal_table = rng.standard_normal(table_shape, np.float32)
            self.uniform_table = rng.random(table_shape, np.float32)

    def run_steps(self, optimizer, config, rng):
        x, y = self.splits["train"]
        rows = rng.integers(len(x), size=self.round_cost)
        x, y = x.take(rows, axis=0), y[rows]
        if "input_noise" in config:
            noise_offset, mask_offset = rng.integers(3 * len(x), size=2)
            x += config["input_noise"] * self.normal_table[noise_offset : noise_offset + len(x)]
            x *= self.uniform_table[mask_offset : mask_offset + len(x)] >= config["input_dropout"]
            x /= 1 - config["input_dropout"]
        seed = int(rng.integers(2**31))
        model = MLP.from_params(optimizer.params, loss=self.loss, dropout=config["dropout"], seed=seed)
        fastopt.fit(
            model, optimizer, (x, y), epochs=1, batch_size=self.batch_size, shuffle=False, progress=False
        )

    def compute_loss(self, params, split):
        return MLP.from_params(params, loss=self.loss).evaluate(params, self.splits[split])


class ControlTask(Task):
    """REINFORCE with a Gaussian policy, on short episodes that run in parallel. The loss is the mean cost."""

    steps_per_round, horizon = 8, 8
    group_count, group_size = 16, 4  # The episodes of a group share a start state, and hence a baseline.
    action_count: int

    def __init__(self):
        rng = np.random.default_rng(0)
        self.start_states = {
            "validation": self.sample_states(128, rng),
            "test": self.sample_states(2000, rng),
        }
        self.layer_sizes = [self.observe(self.start_states["test"]).shape[1], 32, 32, self.action_count]
        self.space = OPTIMIZER_SPACE | {
            "action_noise": tune.loguniform(0.02, 2),
            "discount": tune.uniform(0.5, 1),
        }
        self.round_cost = self.steps_per_round * self.horizon * self.group_count * self.group_size
        self.validation_cost = self.horizon * len(self.start_states["validation"]) / 3

    @abstractmethod
    def sample_states(self, count, rng):
        """Return start states of shape `(count, state_size)`."""

    @abstractmethod
    def observe(self, states):
        """Return the policy's input, of shape `(count, feature_count)`."""

    @abstractmethod
    def step(self, states, actions):
        """Update `states` in place for `actions` in [-1, 1], and return costs of shape `(count,)`."""

    def run_episodes(self, model, states, noise):
        """Return the observations and costs of each time step. `noise[t]` is added to the policy's output."""
        observations, costs = [], []
        for step_noise in noise:
            observations.append(self.observe(states))
            costs.append(self.step(states, np.tanh(model.predict(observations[-1]) + step_noise)))
        return np.concatenate(observations), np.array(costs)

    def run_steps(self, optimizer, config, rng):
        model = MLP.from_params(optimizer.params)
        for _ in range(self.steps_per_round):
            states = self.sample_states(self.group_count, rng).repeat(self.group_size, axis=0)
            noise = rng.standard_normal((self.horizon, len(states), self.action_count), np.float32)
            observations, returns = self.run_episodes(model, states, config["action_noise"] * noise)
            for later_step, earlier_step in pairwise(reversed(range(self.horizon))):
                returns[earlier_step] += config["discount"] * returns[later_step]
            returns = returns.reshape(self.horizon, self.group_count, self.group_size)
            advantages = (returns - returns.mean(axis=2, keepdims=True)).reshape(-1, 1)
            advantages /= (advantages.std() + 1e-8) * len(advantages)
            _, cache = model.forward(observations)
            optimizer.step(model.backward(cache, advantages * noise.reshape(len(advantages), -1))[0])

    def compute_loss(self, params, split):
        states = self.start_states[split].copy()
        return float(self.run_episodes(MLP.from_params(params), states, [0.0] * self.horizon)[1].mean())


class Pendulum(ControlTask):
    """Swing a pendulum up with a torque that is weaker than gravity. A state is (angle, angular velocity)."""

    action_count = 1

    def sample_states(self, count, rng):
        return rng.uniform([-np.pi, -1], [np.pi, 1], (count, 2)).astype(np.float32)

    def observe(self, states):
        return np.column_stack([np.cos(states[:, 0]), np.sin(states[:, 0]), states[:, 1]])

    def step(self, states, actions):
        states[:, 1] += 0.6 * (np.sin(states[:, 0]) + 0.7 * actions[:, 0])
        states[:, 0] += 0.6 * states[:, 1]
        return 1 - np.cos(states[:, 0])


class Reacher(ControlTask):
    """Move the tip of a two-link arm to a target. A state is (two link angles, the target's x and y)."""

    action_count = 2

    def sample_states(self, count, rng):
        return rng.uniform([-np.pi, -np.pi, -1.2, -1.2], [np.pi, np.pi, 1.2, 1.2], (count, 4)).astype(
            np.float32
        )

    def observe(self, states):
        return np.hstack([np.cos(states[:, :2]), np.sin(states[:, :2]), states[:, 2:]])

    def step(self, states, actions):
        states[:, :2] += 0.6 * actions
        cosines, sines = np.cos(states[:, :2]), np.sin(states[:, :2])
        return np.hypot(
            cosines[:, 0] + cosines[:, 1] - states[:, 2], sines[:, 0] + sines[:, 1] - states[:, 3]
        )


def load_fashion_mnist():
    """Return Fashion-MNIST's training images, averaged down to 7 x 7 pixels, and their labels."""
    images = image_data.load_fashion_mnist()
    return images.train_x.reshape(-1, 7, 4, 7, 4).mean(axis=(2, 4)).reshape(-1, 49), images.train_y


def load_digits():
    images = image_data.load_digits()
    return np.concatenate([images.train_x, images.test_x]), np.concatenate([images.train_y, images.test_y])


def load_table(path):
    """Return the one-hot encoded features and the last column of a CSV file without a header."""
    table = pd.read_csv(path, header=None, skipinitialspace=True)
    return pd.get_dummies(table.iloc[:, :-1]).to_numpy(float), table.iloc[:, -1].to_numpy()


def create_task(name, table_directory):
    match name:
        case "fashion":
            return SupervisedTask(*load_fashion_mnist(), 48_000, 2000)
        case "adult":
            x, income = load_table(table_directory / "adult-train.csv.gz")
            return SupervisedTask(x, (income == ">50K").astype(int), 20_000, 2000)
        case "wine":
            x, grade = load_table(table_directory / "winequality-white.csv.gz")
            return SupervisedTask(x, grade.astype(float), 2500, 1000, min_scale=0)
        case "friedman":
            return SupervisedTask(*make_friedman1(32_000, noise=1.0, random_state=0), 20_000, 2000)
        case "digits-augmented":
            return SupervisedTask(*load_digits(), 500, 500, augment=True)
        case "fashion-augmented":
            return SupervisedTask(*load_fashion_mnist(), 2000, 2000, augment=True)
        case "pendulum":
            return Pendulum()
        case "reacher":
            return Reacher()
    raise ValueError(f"there is no task {name!r}")
