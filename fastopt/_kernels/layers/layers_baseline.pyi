from typing import Any

import numpy as np
from numpy.typing import NDArray

def apply_dropout(
    source: NDArray[Any], target: NDArray[Any], seed: int, probability: float, row_length: int
) -> None: ...
def apply_gelu(
    source: NDArray[Any], target: NDArray[Any], output_grad: NDArray[Any] | None = ...
) -> None: ...
def compute_attention(
    query: NDArray[Any],
    key: NDArray[Any],
    value: NDArray[Any],
    bias: NDArray[Any] | None,
    output: NDArray[Any],
    seed: int,
    probability: float,
    scale: float,
    is_causal: bool,
    grads: tuple[NDArray[Any], ...] | None = ...,
) -> None: ...
def compute_logsumexp(
    logits: NDArray[Any], labels: NDArray[np.int64], logsumexp: NDArray[np.float64]
) -> None: ...
def compute_logits_grad(
    logits: NDArray[Any],
    labels: NDArray[np.int64],
    logsumexp: NDArray[np.float64],
    loss_grad: float,
    logits_grad: NDArray[Any],
) -> None: ...
def find_nonzero_rows(matrix: NDArray[Any]) -> NDArray[np.int64]: ...
