"""Atomic file writes: a crash leaves either the old or the new contents."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

TEMPORARY_FILE_PATTERN = ".fastopt-*.tmp"


def create_temporary_path(directory: Path) -> Path:
    """Return an unused path in `directory` that matches `TEMPORARY_FILE_PATTERN`."""
    return directory / TEMPORARY_FILE_PATTERN.replace("*", os.urandom(8).hex())


@contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` if the block succeeds.

    The contents go to `.fastopt-*.tmp` in the same directory. Only a killed process leaves that file behind.
    """
    target = Path(path).resolve()  # Replace a symbolic link's target, not the link.
    temporary_path = create_temporary_path(target.parent)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the directory {target.parent} does not exist")
    if target.exists() and not target.is_file():  # The rename would replace a device or a pipe.
        raise FileExistsError(f"cannot write {path}: it exists and is not a regular file")
    try:
        with open(temporary_path, "xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, target)
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_directory(target.parent)


def sync_directory(directory: Path) -> None:
    """Flush the directory's entries to disk, so that the caller can safely delete older files."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
    except PermissionError:  # Windows cannot open a directory, and a directory may be write-only.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems do not support it.
            raise
    finally:
        os.close(descriptor)
