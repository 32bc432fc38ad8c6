"""`clone`, `dumps` and `loads`: copies and pickles that preserve views."""

import io
import pickle
from collections.abc import Buffer
from types import FunctionType
from typing import Any

from fastopt._serialization.views import dump_with_views


def dumps(obj: object) -> bytes:
    """Pickle `obj`, preserving all memory that its NumPy arrays and torch tensors share.

    `pickle.dumps` stores each view as an independent array. Use this function for a model that keeps views of
    its parameters, such as a transposed tied weight, or arrays from `ema_params` or `state`.
    """
    return _dump_to_bytes(obj, pickle.Pickler)


def loads(data: Buffer) -> Any:
    """Return the object that `dumps` has pickled. Load only trusted data, since pickles can run code."""
    return pickle.loads(data)


def clone[T](obj: T) -> T:
    """Return a deep copy of `obj` that preserves views as `dumps` does.

    As with `copy.deepcopy`, functions and classes are not copied, so they may be lambdas or local.

    Examples:
        >>> model = {"encoder": np.ones((2, 3))}
        >>> model["decoder"], model["opt"] = model["encoder"].T, fastopt.SGD(model["encoder"], lr=0.5)
        >>> copy = fastopt.clone(model)
        >>> copy["opt"].step(np.ones((2, 3)))
        >>> copy["decoder"][0], model["decoder"][0]
        (array([0.5, 0.5]), array([1., 1.]))
    """
    definitions: dict[int, object] = {}
    unpickler = _CloneUnpickler(io.BytesIO(_dump_to_bytes(obj, _ClonePickler, definitions=definitions)))
    unpickler.definitions = definitions
    copied: T = unpickler.load()
    return copied


def _dump_to_bytes(obj: object, base: type[pickle.Pickler], **attributes: object) -> bytes:
    file = io.BytesIO()

    def create_pickler(pickler_class: type) -> Any:
        file.seek(0)
        file.truncate()
        pickler = pickler_class(file, 5)
        vars(pickler).update(attributes)
        return pickler

    dump_with_views(obj, base, create_pickler)
    return file.getvalue()


class _ClonePickler(pickle.Pickler):
    """Passes functions and classes to `_CloneUnpickler` by reference."""

    definitions: dict[int, object]

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, type | FunctionType):
            return None
        self.definitions[id(value)] = value
        return id(value)


class _CloneUnpickler(pickle.Unpickler):
    definitions: dict[int, object]

    def persistent_load(self, key: int) -> object:
        return self.definitions[key]
