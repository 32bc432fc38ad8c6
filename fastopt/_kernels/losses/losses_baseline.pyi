from types import ModuleType
from typing import Any

from numpy.typing import ArrayLike, NDArray

EVALUATE_RANGE: int

def mean_squared_error(
    predictions: ArrayLike,
    targets: ArrayLike,
    sample_weight: ArrayLike | None,
    reduction: str,
    errors: ModuleType,
) -> tuple[float, NDArray[Any]]: ...
def binary_cross_entropy(
    logits: ArrayLike, targets: ArrayLike, sample_weight: ArrayLike | None, reduction: str, errors: ModuleType
) -> tuple[float, NDArray[Any]]: ...
def softmax_cross_entropy(
    logits: ArrayLike, targets: ArrayLike, sample_weight: ArrayLike | None, reduction: str, errors: ModuleType
) -> tuple[float, NDArray[Any]]: ...
