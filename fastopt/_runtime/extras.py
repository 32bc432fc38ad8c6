"""Importing optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Make a failed import inside the block say which extra provides the module."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This part of fastopt needs the module {error.name!r}, which comes with the {extra!r} extra: "
            f'run pip install ".[{extra}]" in your fastopt checkout.',
            name=error.name,
        ) from error
