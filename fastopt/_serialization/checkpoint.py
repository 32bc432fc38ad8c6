"""Checkpoint files: a snapshot as an `.npz` archive of a JSON header and plain arrays, without pickles."""

import json
import math
import os
import zipfile
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.lib import format as npy

from fastopt._compat.snapshots import upgrade_header
from fastopt._core import dtypes, validation
from fastopt._core.dtypes import Array
from fastopt._core.state import State
from fastopt._serialization import loading, schedule_records, snapshot
from fastopt._serialization.errors import convert_load_errors, convert_parse_errors
from fastopt._serialization.files import replace_atomically
from fastopt._serialization.matching import Unmatched
from fastopt._serialization.stored_arrays import LazyArray

HEADER_NAME = "header"
READ_CHUNK_BYTES = 2**18


def save_checkpoint(state: State, path: str | os.PathLike[str], training: bool) -> None:
    header = snapshot.create_snapshot(state)
    state.engine.check_parameters(range(len(state.tree.arrays)))
    header["training"] = training
    header["function_rates"] = [
        schedule_records.sample_schedule(settings.lr, header["step_count"]) for settings in state.settings
    ]
    members: dict[str, Array] = {}
    for index, (entry, param) in enumerate(zip(header["state"].values(), state.tree.arrays, strict=True)):
        entry[snapshot.VALUE_KEY] = param
        entry.update(
            {name: _extract_arrays(value, f"{name}/{index}", members) for name, value in entry.items()}
        )
    for index, group in enumerate(header["groups"]):
        group.update(
            {name: _extract_arrays(value, f"group/{index}/{name}", members) for name, value in group.items()}
        )
    header_text = json.dumps(header, default=schedule_records.get_function_name)
    members[HEADER_NAME] = np.frombuffer(header_text.encode(), np.uint8)
    with replace_atomically(path) as file:
        np.savez(file, **members)  # type: ignore[arg-type]


def _extract_arrays(value: object, name: str, members: dict[str, Array]) -> object:
    """Move the arrays in `value` to `members`, and return `value` with references to them."""
    if isinstance(value, tuple):
        return [_extract_arrays(item, f"{name}/{index}", members) for index, item in enumerate(value)]
    if not isinstance(value, np.ndarray):
        return value
    members[name] = value.view(np.uint16) if dtypes.get_dtype_name(value.dtype) == "bfloat16" else value
    return {"array": name}


def load_checkpoint(
    state: State,
    path: str | os.PathLike[str],
    strict: bool,
    keep: Collection[str],
    record_mode: Callable[[bool], None],
) -> Unmatched:
    """Load the file. The compiled function `record_mode` gets the stored mode in the same commit."""
    with open(path, "rb") as file:
        with convert_load_errors(str(path)):
            with convert_parse_errors():
                archive = zipfile.ZipFile(file)
            header = _read_header(archive, os.fstat(file.fileno()).st_size, state)
            snapshot.check_format(header, snapshot.FORMAT)
            header = upgrade_header(header)
            mode_call = record_mode, validation.check_bool("training", header["training"])
        return loading.restore_snapshot(
            state, header, str(path), load_params=True, strict=strict, keep=keep, extra_calls=[mode_call]
        )


def _read_header(archive: zipfile.ZipFile, file_size: int, state: State) -> Any:
    """Return the parsed header, with an `_ArchiveArray` for each reference to a member."""
    if f"{HEADER_NAME}.npy" not in archive.namelist():
        raise ValueError("it is not a fastopt checkpoint, or it is damaged (it has no header)")
    # A compressed member may be larger than the file, but not larger than this model needs.
    max_header_bytes = max(file_size, 2**20 + sum(2048 + 24 * len(path) for path in state.tree.paths))
    max_option_bytes = max(file_size, 8 * max(param.size for param in state.tree.arrays))
    unreferenced_names = set(archive.namelist())
    schedules_by_id: dict[int, dict[str, Any]] = {}

    def resolve_reference(record: dict[str, Any]) -> object:
        # Abbreviated duplicates of a nested schedule would make evaluating it take exponential time.
        if "id" in record and schedules_by_id.setdefault(record["id"], record) != record:
            raise ValueError("different schedules have the same id")
        if list(record) != ["array"]:
            return record
        unreferenced_names.remove(f"{record['array']}.npy")  # Raises on a second reference to a member.
        return _ArchiveArray(archive, record["array"], max_option_bytes)

    header_text = _ArchiveArray(archive, HEADER_NAME, max_header_bytes).read_values().tobytes()
    with convert_parse_errors():
        return json.loads(header_text, object_hook=resolve_reference)


class _ArchiveArray(LazyArray):
    """An `.npy` member of the archive. Construction reads and validates only its shape and dtype."""

    def __init__(self, archive: zipfile.ZipFile, name: str, max_bytes: int) -> None:
        self.archive, self.name, self.max_bytes = archive, f"{name}.npy", max_bytes
        with convert_parse_errors():
            info = archive.getinfo(self.name)
            # zipfile decompresses the other methods without a memory limit.
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{self.name} is compressed by a method other than deflate")
            with archive.open(info) as member:
                npy.read_magic(member)
                try:
                    self.shape, self.is_fortran_order, self.dtype = npy.read_array_header_1_0(member)
                except MemoryError:  # Python's parser raises this on deep nesting.
                    raise ValueError(f"{self.name} has a malformed header") from None
                self.data_offset = member.tell()
            self.byte_count = math.prod(self.shape) * self.dtype.itemsize
            if self.data_offset + self.byte_count != info.file_size or self.dtype.kind not in "fciu":
                raise ValueError(f"{self.name} has an invalid dtype {self.dtype} or shape {self.shape}")

    def read_values(self, is_shape_validated: bool = False) -> Array:
        with convert_parse_errors(), self.archive.open(self.name) as member:
            if self.byte_count > self.max_bytes and not is_shape_validated:
                raise ValueError(f"{self.name} is too large: {self.dtype} of shape {self.shape}")
            member.read(self.data_offset)
            data = np.zeros(self.byte_count, np.uint8)
            # Reading to the end also makes zipfile verify the checksum.
            for start in range(0, self.byte_count, READ_CHUNK_BYTES):
                target = data[start : start + READ_CHUNK_BYTES]
                chunk = np.frombuffer(member.read(READ_CHUNK_BYTES), np.uint8)
                if len(chunk) != len(target):
                    raise ValueError(f"{self.name} is truncated")
                if chunk.max():  # Zero pages that are never written use no memory.
                    target[...] = chunk
            return data.view(self.dtype).reshape(self.shape, order="F" if self.is_fortran_order else "C")
