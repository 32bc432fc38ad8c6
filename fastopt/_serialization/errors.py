"""Distinguishes invalid stored data from unrelated exceptions that occur while it is being loaded."""

import errno
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

_READER_PACKAGES = {"fastopt", "numpy", *sys.stdlib_module_names}


@contextmanager
def convert_load_errors(source: str) -> Iterator[None]:
    """Convert the exceptions that invalid data causes to a ValueError that names `source`."""
    outer_error = sys.exception()
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        if (external_error := _find_external_error(error, outer_error)) is error:
            raise
        if external_error:
            raise external_error from None
        cause = f"it lacks the entry {error}" if isinstance(error, KeyError) else str(error)
        # Truncate the cause, which may quote the file's contents.
        raise ValueError(f"cannot load {source}: {cause:.600}") from error


@contextmanager
def convert_parse_errors() -> Iterator[None]:
    """Convert the many exception types that zipfile, json and NumPy raise on corrupt bytes to ValueError."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(
            f"it is damaged or not a fastopt checkpoint ({type(error).__name__}: {error})"
        ) from error


def _find_external_error(
    error: BaseException | None, outer_error: BaseException | None
) -> BaseException | None:
    """Return the exception in the chain from a signal handler, a user's schedule or an I/O failure."""
    while error is not None and error is not outer_error:
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        packages = {module.partition(".")[0] for module in [*modules, type(error).__module__]}
        is_io_error = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
        if is_io_error or not packages <= _READER_PACKAGES:
            return error
        error = error.__cause__ or error.__context__
    return None
