from typing import Any, final

from numpy.typing import NDArray

ACTIVATIONS: dict[str, int]
FROM_PRODUCT: int
LOSS_KINDS: dict[str, int]

@final
class Network:
    """The buffers of an MLP's passes. One thread may use it at a time.

    Attributes:
        inputs: Each layer's input, of shape `(max_batch_size, n_in)`.
        output_grads: The gradient of each layer's pre-activation, of shape `(max_batch_size, n_out)`.
        outputs: The last layer's output.
        input_grads: The gradient of the features, after `allocate_grads(with_input_grads=True)`.
        losses: The loss of each batch of `set_rows`, float64.
        dropout_step: Selects the dropout masks of batch 0. Each later batch counts as one more step.
    """

    dropout_step: int
    def __new__(
        cls,
        params: list[NDArray[Any]],
        activation: int,
        max_batch_size: int,
        dropout: float = ...,
        seed: int = ...,
    ) -> Network: ...
    @property
    def inputs(self) -> list[NDArray[Any]]: ...
    @property
    def output_grads(self) -> list[NDArray[Any]]: ...
    @property
    def outputs(self) -> NDArray[Any]: ...
    @property
    def input_grads(self) -> NDArray[Any]: ...
    @property
    def losses(self) -> NDArray[Any]: ...
    def set_features(self, features: NDArray[Any]) -> None: ...
    def set_loss(
        self,
        kind: int,
        evaluate_range: int,
        targets: NDArray[Any],
        sample_weights: NDArray[Any] | None,
        gradient_scale: float = ...,
        loss_scale: float = ...,
        max_loss: float = ...,
    ) -> None:
        """`evaluate_range` is a loss module's `EVALUATE_RANGE`. 1-D softmax targets are labels."""

    def set_l2_penalty(self, penalty: float, adds_gradient: bool) -> None:
        """Call it after `allocate_grads`."""

    @property
    def squared_weight_sum(self) -> float:
        """The sum over all weights at the last forward pass, or 0 without an L2 penalty."""

    def set_rows(self, indices: NDArray[Any] | None) -> None:
        """Divide these rows of the features, or all, into batches of `max_batch_size`."""

    def allocate_grads(
        self, min_factored_size: int = ..., with_input_grads: bool = ...
    ) -> list[NDArray[Any] | None]:
        """Return new gradient buffers, with None for weights of `min_factored_size` or more if possible."""

    def run_batches(self, start: int, stop: int, forward: bool, loss: bool, backward: bool) -> int:
        """Return `stop`, or the index of the first batch with a feature that is not finite."""

    def get_gradient_callback(self, start: int, stop: int) -> tuple[int, int]:
        """Return the function and context addresses for `Engine.run_step_loop` over these batches."""

def should_use_blas(batch_size: int, input_count: int, output_count: int) -> bool: ...
def multiply(
    x: object,
    weights: object,
    bias: object = ...,
    relu: bool = ...,
    gate: object = ...,
    use_openmp: bool = ...,
    always: bool = ...,
    squares: object = ...,
    out: object = ...,
) -> NDArray[Any] | None: ...
def product(
    a: NDArray[Any],
    b: NDArray[Any],
    *,
    use_openmp: bool = ...,
    symmetric: bool = ...,
    scale: float = ...,
    addend: NDArray[Any] | None = ...,
    keep: float = ...,
    diagonal: float = ...,
    out: NDArray[Any] | None = ...,
) -> NDArray[Any]: ...
def compute_reflections(panel: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]: ...
