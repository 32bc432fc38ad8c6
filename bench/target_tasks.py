"""The three tasks of target.py: data, model and validation score, with no optimizer."""

import sys
from functools import cached_property
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import fastopt
from fastopt import dense, tune

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import image_data
import network


class Task:
    seconds: float  # that the peers train on one core, to set the target
    trial_share = 1 / 3  # of that time, for a tuning trial of fastopt's, which is meant to arrive sooner
    space: dict  # the hyperparameters that every contender has

    def batches(self, size, rng):
        x, y = self.data[0]
        while True:
            order = rng.permutation(len(x))
            for rows in order[: len(x) // size * size].reshape(-1, size):
                yield x.take(rows, 0), y.take(rows, 0)

    def score(self, predict):
        """The loss on the validation data, given a function from arrays to arrays."""
        x, y = self.data[1]
        return self.loss(np.concatenate([predict(part) for part in np.array_split(x, 20)]), y)[0]


class Classification(Task):
    loss = staticmethod(fastopt.losses.softmax_cross_entropy)

    @staticmethod
    def torch_loss(logits, labels):
        return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


class Perceptron(Task):
    """A model that is written twice, in torch and on arrays, with the same initial weights."""

    sizes: list[int]
    activation: type[nn.Module]

    def arrays(self, seed):
        return network.init_params(self.sizes, np.random.default_rng(seed))

    def module(self, seed):
        params, layers = self.arrays(seed), []
        for weights, bias in zip(params[::2], params[1::2], strict=True):
            layers += [layer := nn.Linear(*weights.shape), self.activation()]
            layer.load_state_dict({"weight": torch.from_numpy(weights.T), "bias": torch.from_numpy(bias)})
        return nn.Sequential(*layers[:-1])

    def is_hidden(self, shape):
        """Whether Muon takes this matrix: not the few inputs or outputs at the ends."""
        return len(shape) == 2 and min(shape) > 16

    def forward(self, params, x):
        """Return each layer's input, then the output."""
        relu, inputs = self.activation is nn.ReLU, [x]
        for weights, bias in zip(params[:-2:2], params[1:-2:2], strict=True):
            hidden = dense.forward(inputs[-1], weights, bias, relu=relu)
            inputs.append(hidden if relu else np.tanh(hidden, out=hidden))
        return [*inputs, dense.forward(inputs[-1], *params[-2:])]


class FashionMNIST(Classification, Perceptron):
    """Cross-entropy on the 10,000 test images."""

    seconds, sizes, activation = 3, [784, 256, 128, 10], nn.ReLU
    space = {"batch": [64, 128, 256, 512], "weight_decay": tune.loguniform(0.01, 1)}

    @cached_property
    def data(self):
        images = image_data.load_fashion_mnist()
        mean, spread = images.train_x.mean(axis=0), images.train_x.std()
        return [((x - mean) / spread, y) for x, y in (images[:2], images[2:])]

    def gradients(self, params, batch):
        return network.compute_fused_loss_and_grad(params, batch)[1]


class Kepler(Perceptron):
    """A planet's position from its mean anomaly and its orbit's eccentricity: root mean squared error."""

    seconds, sizes, activation = 2, [2, 64, 64, 64, 2], nn.Tanh
    space = {"batch": [64, 128, 256, 512], "weight_decay": 0.0}
    loss, torch_loss = staticmethod(fastopt.losses.mean_squared_error), staticmethod(functional.mse_loss)

    @cached_property
    def data(self):
        x = np.random.default_rng(0).uniform(-1, 1, (70_000, 2))
        mean_anomaly, eccentricity = np.pi * x[:, 0], 0.4 * (x[:, 1] + 1)
        anomaly = mean_anomaly
        for _ in range(150):  # Kepler's equation, as a contraction
            anomaly = mean_anomaly + eccentricity * np.sin(anomaly)
        y = np.stack([np.cos(anomaly) - eccentricity, np.sqrt(1 - eccentricity**2) * np.sin(anomaly)], 1)
        x, y = (np.sqrt(3) * x).astype(np.float32), y.astype(np.float32)
        return (x[10_000:], y[10_000:]), (x[:10_000], y[:10_000])

    def score(self, predict):
        return super().score(predict) ** 0.5

    def gradients(self, params, batch):
        *inputs, output = self.forward(params, batch[0])
        delta, grads = self.loss(output, batch[1])[1], []
        for layer in reversed(range(len(inputs))):
            grads[:0] = [fastopt.ProductGrad(inputs[layer], delta), delta.sum(axis=0)]
            if layer:
                delta = dense.backward(delta, params[2 * layer])
                delta *= 1 - np.square(inputs[layer])
        return grads


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.merge = nn.Linear(width, width, bias=False)
        self.transform = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x):
        q, k, v = self.attend(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.transform(x)


class Transformer(nn.Module):
    def __init__(self, characters, context, width):
        super().__init__()
        self.characters = nn.Parameter(0.1 * torch.randn(characters, width))
        self.positions = nn.Parameter(0.1 * torch.randn(context, width))
        self.layers = nn.Sequential(
            Block(width, 4), Block(width, 4), nn.LayerNorm(width), nn.Linear(width, characters)
        )

    def forward(self, text):
        return self.layers(functional.embedding(text, self.characters) + self.positions)


class Characters(Classification):
    """The next character of Python's reference manual: cross-entropy on a tenth of its paragraphs."""

    seconds, trial_share, context, width, characters = 3, 1 / 2, 32, 64, 96
    space = {"batch": [4, 8, 16, 32], "weight_decay": tune.loguniform(0.01, 1)}

    @cached_property
    def data(self):
        # Topics repeat each other's paragraphs, which must not be on both sides.
        paragraphs = (" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n"))
        distinct = list(dict.fromkeys(paragraphs))
        held_out = distinct[::10]
        del distinct[::10]
        return self.windows(distinct, 1), self.windows(held_out, self.context)

    def windows(self, paragraphs, stride):
        text = np.frombuffer("\n".join(paragraphs).encode("ascii", "replace"), np.uint8)
        codes = np.maximum(text.astype(np.int64) - 31, 0)
        windows = np.lib.stride_tricks.sliding_window_view(codes, self.context + 1)[::stride]
        return windows[:, :-1].copy(), windows[:, 1:].copy()

    def module(self, seed):
        torch.manual_seed(seed)
        return Transformer(self.characters, self.context, self.width)

    def is_hidden(self, shape):
        """Whether Muon takes this matrix: not the embeddings or the output layer."""
        return len(shape) == 2 and self.characters not in shape and self.context not in shape


TASKS = {"images": FashionMNIST(), "text": Characters(), "orbits": Kepler()}
