"""Converts any hyperparameter value to JSON that is the same in every process.

Directories store these descriptions and compare them on resuming, so a change here changes the format.
"""

import functools
import json
import math
import re
import zlib
from collections.abc import Mapping, Set
from operator import itemgetter
from typing import Any

import numpy as np

_MAX_LENGTH = 200
_MAX_DEPTH = 6


def describe(value: object, depth: int = 0) -> Any:
    """Return short JSON data unchanged, and a short string for anything else."""
    description = _describe_untruncated(value.item() if isinstance(value, np.generic) else value, depth + 1)
    text = description if isinstance(description, str) else json.dumps(description)
    if len(text) <= _MAX_LENGTH:
        return description
    return f"{text[:_MAX_LENGTH]}... crc32 {zlib.crc32(text.encode(errors='backslashreplace'))}"


def _describe_untruncated(value: Any, depth: int) -> Any:
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    if depth > _MAX_DEPTH:
        return "..."
    if isinstance(value, np.ndarray):
        if value.size <= _MAX_LENGTH or value.dtype.hasobject:
            return describe(value.tolist(), depth)
        return f"array of shape {value.shape}, crc32 {zlib.crc32(value.tobytes())}"
    if isinstance(value, list | tuple):
        return [describe(item, depth) for item in value]
    if isinstance(value, Set):
        return sorted((describe(item, depth) for item in value), key=str)
    if isinstance(value, Mapping):
        items = ((str(key), describe(item, depth)) for key, item in value.items())
        return dict(sorted(items, key=itemgetter(0)))
    if isinstance(value, functools.partial):
        return describe([value.func, *value.args, value.keywords], depth)
    if callable(value) and isinstance(getattr(value, "__name__", None), str):
        return value.__name__
    if type(value).__repr__ is vars(object)["__repr__"]:
        # Attributes with a leading or trailing underscore usually hold what training changes.
        attributes = getattr(value, "__dict__", {})
        settings = {name: item for name, item in attributes.items() if name == name.strip("_")}
        return f"{type(value).__name__}({describe(settings, depth) or ''})"
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def escape_unprintable(value: object) -> str:
    """Return `str(value)` with control characters and surrogates escaped, for terminals and Matplotlib."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))
