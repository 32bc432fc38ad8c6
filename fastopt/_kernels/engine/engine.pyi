from collections.abc import Callable, Iterable, Sequence
from threading import RLock
from types import SimpleNamespace
from typing import Any, final

from numpy.typing import NDArray
from typing_extensions import disjoint_base

type _Array = NDArray[Any]

def compute_clip_factor(clip_norm: float, grad_norm: float) -> float: ...
def commit_calls(calls: list[tuple[Any, ...]]) -> None: ...
def copy_if_changed(target: _Array, source: _Array) -> None: ...

@final
class Memory:
    def __init__(self, arrays: Iterable[_Array]) -> None: ...
    @property
    def arrays(self) -> list[_Array]: ...
    @property
    def clusters(self) -> list[list[int]]: ...

@final
class Kernel:
    def __init__(
        self,
        sweepers: tuple[int, int],
        slots: Sequence[str],
        inputs: Sequence[str],
        scalars: Sequence[str],
        sums: int,
        reads_gradient: bool,
        blocks: tuple[int, int] = ...,
    ) -> None: ...
    @property
    def slots(self) -> tuple[str, ...]: ...
    @property
    def inputs(self) -> tuple[str, ...]: ...
    @property
    def scalars(self) -> tuple[str, ...]: ...
    @property
    def sums(self) -> int: ...

@disjoint_base
class Factors:
    x: Any
    delta: Any
    def __init__(self, x: Any, delta: Any) -> None: ...
    @property
    def is_cleared(self) -> bool: ...

@final
class ScalarPacker:
    def __init__(
        self, kernel: Kernel, constants: dict[str, Any], scalar_state_names: tuple[str, ...] = ...
    ) -> None: ...

@final
class Parameter: ...

@final
class GroupPlan: ...

@final
class ScalarTable:
    def __init__(self, engine: Engine, grads: list[Any], capacity: int) -> None: ...

@final
class Engine:
    """Steps the parameters of one optimizer.

    Attributes:
        grad_norm: The gradient norm of the last step, if it was measured.
        use_openmp: Whether the passes run on torch's OpenMP threads instead of fastopt's pool.
        shared: Whether other processes advance the same counters.
        lagging: Whether some EMA has deferred updates; see `_core/ema.py`.
        successor: The engine that replaced this one. Steps that were waiting for the lock go there.
        counts: The numbers of steps taken and skipped, int64 of shape (2,).
        steps: Each parameter's step count, int64 of shape (param_count,).
        scalar_state: float64 of shape (param_count, len(scalar_state_names)).
    """

    grad_norm: float | None
    use_openmp: bool
    shared: bool
    has_pending_ema: bool
    successor: Engine | None
    def __init__(
        self,
        param_count: int,
        group_count: int,
        addresses: dict[str, int],
        kernel: Kernel | None,
        compute_scalars: Callable[..., Any] | None,
        scalar_state_names: tuple[str, ...],
    ) -> None: ...
    @property
    def counts(self) -> _Array: ...
    @property
    def steps(self) -> _Array: ...
    @property
    def scalar_state(self) -> _Array: ...
    @property
    def step_count(self) -> int: ...
    def move_counters(self, counts: _Array, steps: _Array, scalar_state: _Array) -> None: ...
    def set_containers(self, root: Any, watches: list[Any]) -> None: ...
    def set_parameter(self, index: int, array: _Array, real_view: _Array, path: str, group: int) -> None: ...
    def set_operands(self, index: int, arrays: dict[str, _Array]) -> None: ...
    def configure_group(self, index: int, settings: SimpleNamespace, constants: dict[str, Any]) -> None: ...
    def set_lr(self, index: int, lr: float | Callable[[int], float]) -> None: ...
    def check_parameters(self, indices: Iterable[int], writing: bool = ...) -> None: ...
    def is_layout_unchanged(self, index: int) -> bool: ...
    def has_replaced_params(self) -> bool: ...
    def check_not_stepping(self) -> int: ...
    def set_callbacks(self, callbacks: object, lock: RLock) -> None: ...
    def step(self, grads: Any, grad_scale: float, zero_grad: bool) -> None: ...
    @property
    def is_multi_pass(self) -> bool: ...
    @property
    def supports_step_loop(self) -> bool: ...
    def run_step_loop(
        self, grads: Any, compute_gradients: int, context: int, is_updated: _Array, start: int, stop: int
    ) -> int:
        """Step once for each batch from `start` to `stop`, and return the index of the first batch left.

        The C function at `compute_gradients` refills `grads` before each step. `is_updated`, a bool array
        indexed by batch, records which steps were not skipped.
        """

    def run_phase(self, calls: list[Any]) -> _Array: ...
