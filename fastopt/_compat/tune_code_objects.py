"""Reads the code objects in tuning states that were stored without the version of Python.

Those states hold cloudpickle's plain constructor call for each lambda and each method of a local class.
Bytecode of another version would crash the interpreter, and only its first opcodes identify the version.
"""

import dis
from types import CodeType
from typing import Any

_PRELUDE = bytes(
    dis.opmap[name] for name in ("MAKE_CELL", "COPY_FREE_VARS", "RETURN_GENERATOR", "POP_TOP", "EXTENDED_ARG")
)
_CACHE = bytes([dis.opmap["CACHE"]])
_RESUME = bytes([dis.opmap["RESUME"]]) + _CACHE * (list(dis.Bytecode(lambda: 0))[1].offset // 2 - 1)


def is_native_bytecode(bytecode: bytes) -> bool:
    """Return whether `bytecode` starts with this version's RESUME, whose opcode or size differs in others."""
    opcodes = bytecode[::2].lstrip(_PRELUDE)
    return opcodes.startswith(_RESUME) and not opcodes.startswith(_RESUME + _CACHE)


def load_untagged_code(*fields: Any) -> CodeType:
    """Replace `CodeType(*fields)` while a state is unpickled."""
    bytecode, name, free_variables = fields[6], fields[12], fields[16]
    if is_native_bytecode(bytecode):
        return CodeType(*fields)
    return create_placeholder_code(name, len(free_variables))


def create_placeholder_code(name: str, free_variable_count: int) -> CodeType:
    """Return code that raises `RuntimeError` and accepts a closure of `free_variable_count` cells."""
    message = (
        f"{name} was stored in a state by another version of Python, so it cannot run here. Have `train` "
        "replace it with a new function."
    )
    cells = ", ".join(f"cell{index}" for index in range(free_variable_count))
    source = f"def outer({cells}):\n def inner(*_, **__):\n  raise RuntimeError({message!r})\n  [{cells}]"
    code = compile(source, "<stored function>", "exec")
    for _ in ("outer", "inner"):
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return code
