"""Tells an optimizer's `__getstate__` what else is being copied, when the copier knows it."""

from contextvars import ContextVar
from typing import Any

from fastopt._core.containers import Attributes
from fastopt._core.dtypes import Array


class CopyContext:
    """The answers for `pickle` and joblib, which do not reveal the rest of the pickled object."""

    def get_owner(self, container: object) -> object | None:
        """Return the object whose attributes `container` exposes, if that object is copied too.

        `container` is an `Attributes` or a dict, which may be the `vars` of an object.
        """
        return None

    def is_aliased(self, array: Array) -> bool:
        """Return whether the copy of `array` will share memory with another copied array."""
        return False

    def is_copied(self, array: Array) -> bool:
        """Return whether the copy gets a new array instead of `array` itself."""
        return True


class DeepcopyContext(CopyContext):
    """The answers for `copy.deepcopy`. Nothing leaves the process, so the owner of `Attributes` is copied."""

    def __init__(self, memo: dict[int, Any]) -> None:
        self.memo = memo

    def get_owner(self, container: object) -> object | None:
        return container.owner if isinstance(container, Attributes) else None

    def is_copied(self, array: Array) -> bool:
        return self.memo.get(id(array)) is not array


_PICKLE_CONTEXT = CopyContext()
current_context = ContextVar("current_context", default=_PICKLE_CONTEXT)
