"""Construction of the compiled network, and running it in blocks of batches."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastopt import _kernels
from fastopt._core.dtypes import Array
from fastopt.nn._inputs import LabelledData, make_feature_error

if TYPE_CHECKING:
    from fastopt._kernels.dense.dense_baseline import Network

MULTIPLY_ADDS_PER_BLOCK = 100_000_000
"""The work of one compiled call. It takes a few milliseconds, after which Python handles Ctrl-C."""

MAX_BATCHES_PER_BLOCK = 256


class Objective(NamedTuple):
    """The loss of a network.

    Attributes:
        loss: The name of a function in `fastopt.losses`.
        gradient_scale: A factor of that loss and of its gradient.
        loss_scale: A further factor of the reported loss only.
        l2_penalty: Adds `l2_penalty / 2 * sum(weights**2)`, divided by the batch's total sample weight, to
            the loss of a training batch. It requires C-contiguous weights.
        max_loss: Limits each term of a reported cross-entropy, as clipping the probabilities would.
    """

    loss: str
    gradient_scale: float = 1.0
    loss_scale: float = 1.0
    l2_penalty: float = 0.0
    max_loss: float = math.inf


def create_network(
    params: list[Array],
    activation: str,
    features: Array,
    batch_size: int,
    dropout: float = 0.0,
    seed: int = 0,
) -> Network:
    """Return a network that reads these arrays in place, from `to_network_params` and `read_features`."""
    kernels = _kernels.load("dense")
    network: Network = kernels.Network(params, kernels.ACTIVATIONS[activation], batch_size, dropout, seed)
    network.set_features(features)
    return network


def attach_objective(network: Network, objective: Objective, data: LabelledData) -> None:
    network.set_loss(
        _kernels.load("dense").LOSS_KINDS[objective.loss],
        _kernels.load("losses").EVALUATE_RANGE,
        data.targets,
        data.sample_weights,
        objective.gradient_scale,
        objective.loss_scale,
        objective.max_loss,
    )


def count_batches_per_block(params: Sequence[Array], batch_size: int) -> int:
    # Reading and updating the weights costs about as much as 32 more rows.
    multiply_adds = 3 * (batch_size + 32) * sum(param.size for param in params)
    return min(max(MULTIPLY_ADDS_PER_BLOCK // multiply_adds, 1), MAX_BATCHES_PER_BLOCK)


def run_all_rows(network: Network, features: Array, *, loss: bool, backward: bool) -> None:
    """Run the forward pass over all of `features` as one batch, followed by the selected passes."""
    network.set_rows(None)
    if not network.run_batches(0, 1, True, loss, backward):
        raise make_feature_error(features, np.arange(len(features)), network.outputs.dtype, "the batch's x")


def predict_rows(params: list[Array], activation: str, features: Array) -> Array:
    """Return the last layer's output, of shape `(len(features), output_count)`, computed without dropout."""
    dtype: np.dtype[Any] = params[0].dtype
    outputs = np.empty((len(features), len(params[-1])), dtype)
    batch_size = max(min(len(features), 512), 1)  # The activations of such a batch stay in the cache.
    network = create_network(params, activation, features, batch_size)
    network.set_rows(None)
    for batch_index, start in enumerate(range(0, len(features), batch_size)):
        block = outputs[start : start + batch_size]
        if network.run_batches(batch_index, batch_index + 1, True, False, False) == batch_index:
            raise make_feature_error(features, np.arange(start, start + len(block)), dtype)
        block[...] = network.outputs[: len(block)]
    return outputs
