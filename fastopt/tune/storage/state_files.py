"""Pickled states on disk, each identified by its size and checksum."""

import os
import zlib
from collections.abc import Iterable
from contextlib import ExitStack
from functools import reduce
from pathlib import Path
from typing import BinaryIO, NamedTuple

from fastopt._serialization.files import create_temporary_path

from ..errors import create_damage_error
from .run_file import STATES_SUBDIRECTORY

_CHUNK_BYTES = 1 << 18


class StateFile(NamedTuple):
    path: Path
    size: int
    crc32: int

    def open_verified(self) -> BinaryIO:
        """Open the file and verify its size and checksum. It stays readable if it is then deleted."""
        with ExitStack() as close_on_error:
            try:
                file = close_on_error.enter_context(open(self.path, "rb"))
            except FileNotFoundError, IsADirectoryError:
                raise create_damage_error(self.path.parent, f"{self.path.name} is missing") from None
            if (size := os.fstat(file.fileno()).st_size) != self.size:
                raise create_damage_error(self.path, f"it has {size:,} bytes where {self.size:,} were saved")
            if _compute_crc32(iter(lambda: file.read(min(size, _CHUNK_BYTES)), b"")) != self.crc32:
                raise create_damage_error(self.path, "it does not match its checksum")
            file.seek(0)
            close_on_error.pop_all()
        return file


def get_state_path(run_directory: Path, trial: int) -> Path:
    return run_directory / f"{STATES_SUBDIRECTORY}/{trial}.pkl"


def write_temporary_state(directory: Path, chunks: list[bytes]) -> StateFile:
    """Write a state under a unique name, which a surviving worker of a killed run cannot also be using."""
    path = create_temporary_path(directory)
    try:
        with open(path, "wb") as file:
            size = sum(map(file.write, chunks))
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return StateFile(path, size, _compute_crc32(chunks))


def _compute_crc32(chunks: Iterable[bytes]) -> int:
    return reduce(lambda crc, chunk: zlib.crc32(chunk, crc), chunks, 0)
