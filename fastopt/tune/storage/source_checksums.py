"""Checksums of the source code of the user's functions, which a resumed run compares with the stored ones.

Comments, docstrings, formatting and installed libraries are ignored, and so is a function whose source is not
available. Data and constants are not inspected: a resumed run detects those by repeating a trial.
"""

import ast
import inspect
import os
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType

from ..space.distributions import Choice
from ..space.search_space import SearchSpace

type FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_LIBRARY_DIRECTORIES = (f"{Path(os.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}")


def compute_source_checksums(functions: Mapping[str, object], space: SearchSpace) -> dict[str, int]:
    """Return a CRC-32 for each of `functions`, each function in `space`, and each function that those name.

    The keys are labels for error messages, such as "train" or "Model.fit, which train uses,".
    """
    roots = dict(functions)
    name_counts: Counter[str] = Counter()
    for name, distribution in space.distributions.items():
        for option in distribution.options if isinstance(distribution, Choice) else ():
            if isinstance(option, FunctionType | type | partial):
                name_counts[label := f"{getattr(option, '__name__', 'partial')} in space[{name!r}]"] += 1
                roots[f"{label}, number {name_counts[label]},"] = option
    checksums: dict[str, int] = {}
    for root_label, root in roots.items():
        own_functions = list(_iterate_functions(root))
        pending = list(own_functions)
        for function in pending:
            if (node := _find_function_node(function.__code__)) is None:
                continue
            is_root = function in own_functions and not isinstance(root, type) and len(own_functions) == 1
            label = root_label if is_root else f"{function.__qualname__}, which {root_label} uses,"
            checksums[label] = zlib.crc32(ast.unparse(node).encode(), checksums.get(label, 0))
            for value in _iterate_referenced_values(function, node):
                pending += [found for found in _iterate_functions(value) if found not in pending]
    return checksums


def _iterate_functions(value: object) -> Iterator[FunctionType]:
    """Yield the user's Python functions behind a function, wrapper, method, class or instance."""
    if isinstance(value, partial):
        yield from _iterate_functions(value.func)
    elif isinstance(value, MethodType):
        yield from _iterate_functions(value.__func__)
        yield from _iterate_functions(value.__self__)
    elif isinstance(value, FunctionType):
        if not _is_library_file(value.__code__.co_filename):
            yield value
    else:
        for base in (value if isinstance(value, type) else type(value)).__mro__:
            for member in list(vars(base).values()):
                if isinstance(member, property | cached_property):
                    member = member.fget if isinstance(member, property) else member.func
                if isinstance(member, FunctionType | staticmethod | classmethod):
                    yield from _iterate_functions(getattr(member, "__func__", member))
    if callable(value) and isinstance(inspect.getattr_static(value, "__wrapped__", None), FunctionType):
        yield from _iterate_functions(inspect.getattr_static(value, "__wrapped__"))


def _is_library_file(filename: str) -> bool:
    return filename.startswith(_LIBRARY_DIRECTORIES) or "-packages" in filename


def _iterate_referenced_values(function: FunctionType, node: FunctionNode) -> Iterator[object]:
    """Yield the globals, closure variables and module attributes that the source of `function` names."""
    code = function.__code__
    variables = {name: value for name, value in function.__globals__.items() if name not in code.co_varnames}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not assigned yet.
            variables[name] = cell.cell_contents
    for child in ast.walk(node):
        match child:
            case ast.Name(name) if name in variables:
                yield variables[name]
            case ast.Attribute(ast.Name(name), attribute) if isinstance(variables.get(name), ModuleType):
                yield vars(variables[name]).get(attribute)


def _find_function_node(code: CodeType) -> FunctionNode | None:
    """Return the syntax tree of a function without its name and docstrings, or None if it has no source.

    `inspect.getsource` does not suffice: for a lambda it returns the whole line, with the other arguments of
    the call, such as `trials=20`.
    """
    try:
        nodes = _index_function_nodes("".join(inspect.findsource(code)[0]))
    except OSError, SyntaxError:
        return None
    candidates = nodes.get((code.co_name, code.co_firstlineno), [])
    if len(candidates) > 1:  # Of several lambdas on one line, select the innermost that spans this code.
        starts = [(line, start) for line, _, start, end in code.co_positions() if line and start and end]
        candidates = [
            node
            for node in candidates
            if all(
                _get_body_start(node) <= start < (node.end_lineno, node.end_col_offset) for start in starts
            )
        ]
    return candidates[-1] if candidates else None


def _get_body_start(node: FunctionNode) -> tuple[int, int]:
    body = node.body if isinstance(node, ast.Lambda) else node
    return body.lineno, body.col_offset


@lru_cache(maxsize=8)
def _index_function_nodes(source: str) -> dict[tuple[str, int], list[FunctionNode]]:
    """Return the functions of a file by name and first line, outermost first."""
    nodes: dict[tuple[str, int], list[FunctionNode]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Lambda):
            nodes.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            if ast.get_docstring(node) is not None:
                del node.body[0]
            if not isinstance(node, ast.ClassDef):
                nodes[node.name, min(part.lineno for part in [node, *node.decorator_list])] = [node]
                node.name = "function"
    return nodes
