"""Pickles code objects with the version of Python that compiled them.

cloudpickle stores a lambda as bytecode, which would crash another version of Python. With the version tag,
such a state still opens, and only a call of that function raises an error.
"""

import marshal
from collections.abc import Callable
from importlib.util import MAGIC_NUMBER
from types import CodeType

from fastopt._compat.tune_code_objects import create_placeholder_code


def reduce_code(code: CodeType) -> tuple[Callable[..., CodeType], tuple[bytes, bytes, str, int]]:
    """Return the reduce value of `code`. Unlike cloudpickle's, it keeps the file name for tracebacks."""
    return load_code, (MAGIC_NUMBER, marshal.dumps(code), code.co_name, len(code.co_freevars))


def load_code(magic_number: bytes, data: bytes, name: str, free_variable_count: int) -> CodeType:
    """Undo `reduce_code`. Stored states name this function."""
    if magic_number != MAGIC_NUMBER:
        return create_placeholder_code(name, free_variable_count)
    code: CodeType = marshal.loads(data)
    return code
