"""`LazyTensor`: a tensor that keeps a compact representation until an operator needs its elements."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_DETACH = torch.ops.aten.detach.default
_NO_STORAGE_MESSAGE = (
    "this tensor is, or shares the storage of, a lazy gradient of fastopt.torch.fuse_linear, whose storage "
    "holds no data; pass grad.data or grad.clone() instead of grad"
)


class CompactValue:
    """The value that a `LazyTensor` and its aliases share.

    Attributes:
        dense: The materialized tensor. Once it is set, the compact representation is obsolete.
    """

    dense: Tensor | None = None

    def materialize(self) -> Tensor:
        """Compute the dense tensor. This is called at most once."""
        raise NotImplementedError

    def try_dispatch(self, operator: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """Apply `operator` to the compact representation, or return None if it needs the dense tensor."""
        return None


def _delegate_to_dense(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(materialize(self), name)(*args, **kwargs)


class LazyTensor(Tensor):
    """A wrapper subclass with the shape and strides of `like`, whose operators run on the dense tensor."""

    compact: CompactValue
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, compact: CompactValue, like: Tensor, dtype: torch.dtype | None = None) -> Self:
        self: Self = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=dtype or like.dtype, device=like.device
        )
        self.compact = compact
        # `other.data = self` and `to_dlpack(self)` take the storage without dispatch. Its data pointer is
        # null, so access must raise instead of causing a segmentation fault.
        storage = Tensor.untyped_storage(self)
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _NO_STORAGE_MESSAGE)
        return self

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if operator is _DETACH:
            return cls(args[0].compact, args[0])
        for operand in filter(is_compact, args[:2]):
            if (result := operand.compact.try_dispatch(operator, args, kwargs)) is not None:
                return result
        args, kwargs = tree_map_only(LazyTensor, materialize, (args, kwargs))
        return operator(*args, **kwargs)

    # These methods access memory without dispatching an operator.
    __deepcopy__ = _delegate_to_dense("__deepcopy__")
    __dlpack__ = _delegate_to_dense("__dlpack__")
    __repr__ = _delegate_to_dense("__repr__")  # type: ignore[assignment]
    apply_ = _delegate_to_dense("apply_")
    const_data_ptr = _delegate_to_dense("const_data_ptr")
    data_ptr = _delegate_to_dense("data_ptr")
    is_shared = _delegate_to_dense("is_shared")
    numpy = _delegate_to_dense("numpy")
    share_memory_ = _delegate_to_dense("share_memory_")
    tolist = _delegate_to_dense("tolist")
    untyped_storage = _delegate_to_dense("untyped_storage")

    @property
    def data(self) -> Tensor:
        """An alias of the dense tensor, so that it can be assigned to another tensor's `data`."""
        return materialize(self).data

    @data.setter
    def data(self, value: Tensor) -> None:
        dense = materialize(value).detach()
        # The inherited setter takes the shape, strides and dtype from a tensor of the same type.
        Tensor.data.__set__(self, LazyTensor(self.compact, dense))  # type: ignore[attr-defined]
        self.compact = CompactValue()
        self.compact.dense = dense

    def __reduce_ex__(self, protocol: Any) -> Any:
        return materialize(self).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def is_compact(value: object) -> bool:
    """Return whether `value` is a `LazyTensor` that has not been materialized."""
    return type(value) is LazyTensor and value.compact.dense is None


def materialize(tensor: Tensor) -> Tensor:
    """Return the dense tensor behind a `LazyTensor`, and any other tensor as it is."""
    if not isinstance(tensor, LazyTensor):
        return tensor
    if tensor.compact.dense is None:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            dense = tensor.compact.materialize().to(tensor.dtype)
            if dense.stride() != tensor.stride():
                dense = dense.new_empty_strided(tensor.shape, tensor.stride()).copy_(dense)
        tensor.compact.dense = dense
    return tensor.compact.dense
