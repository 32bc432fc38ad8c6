from typing import Any

from numpy.typing import NDArray

ADDRESSES: dict[str, int]
FORMATS: dict[str, int]
KERNELS: dict[str, dict[str, Any]]
SCALED_BLOCK: int

def sum_squares(
    matrices: NDArray[Any], factor: float, use_openmp: bool
) -> tuple[NDArray[Any], NDArray[Any]]: ...
def convert_rows(
    format: int, values: NDArray[Any], stored: NDArray[Any], extra: NDArray[Any] | None, encoding: bool
) -> None: ...
def update_ema_rows(averages: NDArray[Any], values: NDArray[Any], rates: NDArray[Any], step: int) -> None: ...
