from typing import Any

from numpy.typing import NDArray
from typing_extensions import disjoint_base

@disjoint_base
class RelocatedBase:
    @property
    def base(self) -> NDArray[Any]: ...

def relocate_array(array: NDArray[Any], target: NDArray[Any], base: NDArray[Any]) -> NDArray[Any] | None: ...
