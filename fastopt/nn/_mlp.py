"""The `MLP` class."""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastopt._core.dtypes import Array
from fastopt._core.validation import check_decay, check_integer, check_seed, make_choice_check
from fastopt.nn import _inputs
from fastopt.nn._epochs import Epochs
from fastopt.nn._network import Objective, attach_objective, create_network, predict_rows, run_all_rows
from fastopt.training.compiled_model import CompiledEpochs, CompiledModel

if TYPE_CHECKING:
    from fastopt._kernels.dense.dense_baseline import Network

Activation = Literal["relu", "tanh", "logistic", "gelu", "identity"]
Loss = Literal["softmax_cross_entropy", "binary_cross_entropy", "mean_squared_error"]

_EVALUATION_ROWS = 4096  # Evaluating this many rows at a time bounds the memory of the activations.
_ATTRIBUTE_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "activation": make_choice_check(*get_args(Activation)),
    "loss": make_choice_check(*get_args(Loss)),
    "dropout": check_decay,
    "seed": check_seed,
    "dropout_step": check_integer,
}


class ForwardCache:
    """The activations that `MLP.forward` keeps for `MLP.backward`. It has no public attributes."""

    def __init__(self, network: Network) -> None:
        self._network = network


class MLP(CompiledModel):
    """A stack of dense layers, `x @ weights + bias`, with an activation after each but the last.

    The model is a `loss_and_grad` function for [`fit`][fastopt.fit], which runs its epochs in compiled code
    when the data are arrays. Weights start Glorot-uniform, and biases at 0.

    Args:
        sizes: The number of features, of units in each hidden layer, and of outputs.
        activation: `"relu"`, `"tanh"`, `"logistic"`, `"gelu"` (the exact form) or `"identity"`.
        loss: The name of a function in `fastopt.losses`, which receives the last layer's output.
        dropout: The probability with which a hidden unit is zeroed during training.
        seed: Seeds the initial weights and the dropout masks.
        dtype: float32 or float64.

    Attributes:
        params: `[weights, bias, weights, bias, ...]`, of shapes `(n_in, n_out)` and `(n_out,)`.
        dropout_step: With `seed`, selects the next dropout masks. Each training call increments it, and `fit`
            sets it from the optimizer's step count.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(500, 2))
        >>> y = x[:, 0] * x[:, 1] > 0
        >>> model = fastopt.nn.MLP([2, 32, 2])
        >>> history = fastopt.fit(model, fastopt.Adam(model.params, lr=0.01), (x, y), epochs=20)
        >>> print(np.mean(model.predict(x).argmax(axis=1) == y) > 0.95)
        True
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: Activation = "relu",
        loss: Loss = "softmax_cross_entropy",
        dropout: float = 0.0,
        seed: int = 0,
        dtype: DTypeLike = np.float32,
    ) -> None:
        if np.ndim(sizes) != 1 or len(sizes) < 2:
            raise ValueError(f"sizes must list at least the input and output counts, not {sizes!r}")
        sizes = [check_integer(f"sizes[{index}]", size, 1) for index, size in enumerate(sizes)]
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64, not {np.dtype(dtype)}")
        rng, params = np.random.default_rng(check_seed("seed", seed)), []
        for input_count, output_count in pairwise(sizes):
            limit = math.sqrt(6 / (input_count + output_count))
            weights = rng.uniform(-limit, limit, (input_count, output_count))
            params += [weights.astype(dtype), np.zeros(output_count, dtype)]
        self._initialize(params, activation, loss, dropout, seed)

    @classmethod
    def from_params(
        cls,
        params: Sequence[Array],
        activation: Activation = "relu",
        loss: Loss = "softmax_cross_entropy",
        dropout: float = 0.0,
        seed: int = 0,
    ) -> Self:
        """Return a model that trains these very arrays, `[weights, bias, ...]`, in any memory layout."""
        model = cls.__new__(cls)
        _inputs.get_layer_sizes(params)
        model._initialize(
            params if isinstance(params, list) else list(params), activation, loss, dropout, seed
        )
        return model

    def _initialize(
        self, params: list[Array], activation: Activation, loss: Loss, dropout: float, seed: int
    ) -> None:
        self.params, self.activation, self.loss = params, activation, loss
        self.dropout, self.seed, self.dropout_step = dropout, seed, 0

    def __setattr__(self, name: str, value: Any) -> None:
        check = _ATTRIBUTE_CHECKS.get(name)
        super().__setattr__(name, check(name, value) if check else value)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.sizes}, activation={self.activation!r}, loss={self.loss!r}, "
            f"dropout={self.dropout})"
        )

    @property
    def sizes(self) -> list[int]:
        """The number of features, of units in each hidden layer, and of outputs."""
        return _inputs.get_layer_sizes(self.params)

    def __call__(self, params: Sequence[Array], batch: Sequence[Any]) -> tuple[float, list[Array]]:
        """Return the mean loss of `batch`, with dropout, and its gradients in the order of `params`.

        Args:
            params: The model's `params`, or other arrays in that form.
            batch: `(x, y)` or `(x, y, sample_weight)`. `y` has the shape of the output, or `(batch_size,)`
                for class labels or a single output.

        Raises:
            ValueError: A shape does not fit, a feature is not finite, or a target is invalid.
        """
        sizes = _inputs.get_layer_sizes(params)
        data = _inputs.read_labelled_data(batch, sizes, self.loss)
        network = self._create_training_network(params, data.features)
        attach_objective(network, Objective(self.loss), data)
        grads: list[Any] = network.allocate_grads()
        run_all_rows(network, data.features, loss=True, backward=True)
        return self._check_loss(network.losses.item(), data, sizes[-1]), grads

    def evaluate(self, params: Sequence[Array], batch: Sequence[Any]) -> float:
        """Return the mean loss of `batch` without dropout. `fit` validates with it by default."""
        sizes = _inputs.get_layer_sizes(params)
        data = _inputs.read_labelled_data(batch, sizes, self.loss)
        epochs = self._create_epochs(_inputs.to_network_params(params), data, "the batch's x")
        indices = np.arange(len(data.features))
        losses = epochs.evaluate(indices, _EVALUATION_ROWS)
        loss = (
            losses.item() if len(losses) == 1 else epochs.compute_mean_loss(losses, indices, _EVALUATION_ROWS)
        )
        return self._check_loss(loss, data, sizes[-1])

    def predict(self, x: ArrayLike, params: Sequence[Array] | None = None) -> Array:
        """Return the last layer's output without dropout: logits, for the cross-entropy losses.

        Args:
            x: Shape `(row_count, feature_count)`.
            params: Other arrays to predict with, such as `opt.ema_params`.
        """
        params = self.params if params is None else params
        features = _inputs.read_features(x, _inputs.get_layer_sizes(params)[0])
        return predict_rows(_inputs.to_network_params(params), self.activation, features)

    def forward(self, x: ArrayLike) -> tuple[Array, ForwardCache]:
        """Return the last layer's output with dropout, and the cache that `backward` takes."""
        features = _inputs.read_features(x, self.sizes[0])
        if not len(features):
            raise ValueError("x has no rows")
        network = self._create_training_network(self.params, features)
        run_all_rows(network, features, loss=False, backward=False)
        return network.outputs.copy(), ForwardCache(network)

    def backward(self, cache: ForwardCache, output_grad: ArrayLike) -> tuple[list[Array], Array]:
        """Return the gradients of `params` and of `x`. Call it before a step changes the weights.

        Args:
            cache: From `forward`.
            output_grad: The gradient of your loss with respect to the output of `forward`, in its shape.
        """
        if not isinstance(cache, ForwardCache):
            raise TypeError(f"cache must be the second result of forward, not a {type(cache).__name__}")
        network, values = cache._network, _inputs.to_gatherable(output_grad, "output_grad")
        if values.shape != network.outputs.shape:
            raise ValueError(
                f"output_grad has shape {values.shape}, but the output has {network.outputs.shape}"
            )
        network.output_grads[-1][...] = values
        grads: list[Any] = network.allocate_grads(with_input_grads=True)
        network.run_batches(0, 1, False, False, True)
        return grads, network.input_grads

    def _create_training_network(self, params: Sequence[Array], features: Array) -> Network:
        network = create_network(
            _inputs.to_network_params(params),
            self.activation,
            features,
            len(features),
            self.dropout,
            self.seed,
        )
        network.dropout_step = self.dropout_step
        self.dropout_step += 1
        return network

    def _create_epochs(self, params: list[Array], data: _inputs.LabelledData, name: str) -> Epochs:
        return Epochs(params, self.activation, Objective(self.loss), data, self.dropout, self.seed, name)

    def _check_loss(self, loss: float, data: _inputs.LabelledData, output_count: int) -> float:
        if not math.isfinite(loss):  # Either a target is invalid, or the weights have diverged.
            _inputs.check_targets(data.targets, data.sample_weights, output_count, self.loss)
        return loss

    def _get_batch_weight(self, batch: Any) -> float:
        _inputs.check_batch_structure(batch)
        if len(batch) == 2 or batch[2] is None:
            return float(np.shape(batch[0])[0])
        return float(_inputs.to_gatherable(batch[2], "sample_weight").sum(dtype=np.float64))

    def _set_step(self, step: int) -> None:
        self.dropout_step = step

    def _bind_data(self, data: Any, name: str) -> CompiledEpochs | None:
        if type(self).__call__ is not MLP.__call__ or type(self).evaluate is not MLP.evaluate:
            return None
        _inputs.check_batch_structure(data)
        sizes, params = self.sizes, _inputs.to_network_params(self.params)
        targets, weights = _inputs.read_targets(data, np.shape(data[0])[0], sizes[-1], self.loss)
        _inputs.check_targets(targets, weights, sizes[-1], self.loss)
        if not _inputs.is_gatherable(data[0]) or any(map(operator.is_not, params, self.params)):
            return None
        features = _inputs.read_features(data[0], sizes[0])
        return self._create_epochs(params, _inputs.LabelledData(features, targets, weights), f"{name}[0]")
