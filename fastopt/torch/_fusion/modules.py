"""How a layer is fused and restored.

As in `torch.nn.utils.parametrize`, the layer's class is replaced by a subclass. A `forward` attribute on the
instance would form a reference cycle, and a shallow clone would compute with the original's parameters.
"""

import copyreg
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

FALLBACK_PREFIX = "torch: "
STATE_ATTRIBUTE = "_fusion_state"


class LayerState:
    """What fastopt stores on one fused layer.

    Attributes:
        path: The implementation that ran in the latest call, or None before the first call.
    """

    def __init__(self) -> None:
        self.path: str | None = None

    def record_path(self, path: str) -> None:
        """Store `path`, unless that would replace the record of a training step by one of an evaluation."""
        if torch.compiler.is_compiling():
            _record_compiled_path(self, path)
        elif torch.is_grad_enabled() or self.path is None:
            self.path = path

    def record_fallback(self, reason: str) -> None:
        """Store why torch's implementation ran."""
        self.record_path(FALLBACK_PREFIX + reason)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of a layer is not fused.


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _record_compiled_path(state: LayerState, path: str) -> None:
    """Record at trace time, since a side effect in the graph would break it inside a checkpoint."""
    state.path = f"{path}, under torch.compile"


class FusedModule(nn.Module):
    """The base of the mixins. A mixin for a layer with one input overrides only `_try_forward`."""

    _original_class: ClassVar[type[nn.Module]]
    _fusion_state: LayerState

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # The state is missing or None if `parametrize` has derived its own class from the fused one.
        if (state := self.__dict__.get(STATE_ATTRIBUTE)) is not None:
            if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
                state.record_fallback("the input is not one positional tensor")
            elif isinstance(output := self._try_forward(args[0]), str):
                state.record_fallback(output)
            else:
                return output
        return self._original_class.forward(self, *args, **kwargs)

    def _try_forward(self, x: Tensor) -> Tensor | str:
        """Return the output and record the path, or return why torch's implementation should run."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # A copy has no handle to remove it, and a pickle must load without fastopt.
        attributes = self.__getstate__()  # type: ignore[no-untyped-call]
        attributes.pop(STATE_ATTRIBUTE, None)
        return copyreg._reconstructor, (self._original_class, object, None), attributes  # type: ignore[attr-defined]


def get_original_class(layer: nn.Module) -> type[nn.Module]:
    """Return the class that `layer` has when it is not fused."""
    original_class: type[nn.Module] = vars(type(layer)).get("_original_class", type(layer))
    return original_class


@cache
def _create_fused_class(mixin: type, original_class: type) -> type[nn.Module]:
    # `repr` shows the name, and `torch.fx` finds its leaf modules by `__module__`.
    members = {"_original_class": original_class, "__module__": original_class.__module__}
    if final_class := getattr(original_class, "cls_to_become", None):  # A lazy module changes its class.
        members["cls_to_become"] = _create_fused_class(mixin, final_class)
    return type(original_class.__name__, (mixin, original_class), members)


def install_mixin(layer: nn.Module, mixin: type[FusedModule], state: LayerState) -> None:
    """Make `layer` run the `forward` of `mixin`."""
    layer.__class__ = _create_fused_class(mixin, get_original_class(layer))  # type: ignore[arg-type]
    vars(layer)[STATE_ATTRIBUTE] = state


def remove_state(layer: nn.Module, state: LayerState) -> bool:
    """Remove `state` from `layer`. Return False if a later call has replaced it."""
    if vars(layer).get(STATE_ATTRIBUTE) is not state:
        return False
    del vars(layer)[STATE_ATTRIBUTE]
    return True


def remove_mixin(layer: nn.Module, state: LayerState) -> None:
    """Restore the class of `layer`, unless a later call has installed another state on it."""
    if remove_state(layer, state):
        layer.__class__ = get_original_class(layer)
