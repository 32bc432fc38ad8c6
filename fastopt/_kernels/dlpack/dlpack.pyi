from typing import Any, final

import numpy as np
from numpy.typing import NDArray

@final
class TensorViewer:
    def __new__(cls, tensor_class: type) -> TensorViewer: ...
    def create_view(self, tensor: object, dtype: np.dtype[Any]) -> NDArray[Any]: ...
