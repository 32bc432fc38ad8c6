"""Reads and writes `run.json`, which identifies the experiment and commits a prefix of its history."""

from pathlib import Path
from typing import Any, NamedTuple

from fastopt._compat.tune_format_1 import upgrade_run
from fastopt._serialization.files import replace_atomically

from ..errors import DirectoryError, create_damage_error
from .json_lines import MAX_LINE_BYTES, check_line_crc, encode_line_with_crc, parse_line

FORMAT_VERSION = 2
RUN_SUBDIRECTORY = "fastopt-tune"
RUN_FILENAME = "run.json"
HISTORY_FILENAME = "history.jsonl"
STATES_SUBDIRECTORY = "states"

_FIELD_TYPES = {"settings": dict, "source": dict, "about": dict, "history_bytes": int}
"""The stored key and the type of each field of `RunFile`, in order."""


class RunFile(NamedTuple):
    settings: dict[str, Any]  # What a resuming call must match.
    source_checksums: dict[str, int]
    metadata: dict[str, Any]  # What `load` needs besides the settings.
    committed_bytes: int = 0  # The length of the history that is known to be on disk.


def is_run_started(run_directory: Path) -> bool:
    return any(
        (run_directory / name).exists() for name in (RUN_FILENAME, HISTORY_FILENAME, STATES_SUBDIRECTORY)
    )


def write_run_file(run_directory: Path, run: RunFile) -> None:
    # Format 2 requires "code", which held checksums of bytecode. Readers ignore it.
    content = {"version": FORMAT_VERSION, "code": None, **dict(zip(_FIELD_TYPES, run, strict=True))}
    with replace_atomically(run_directory / RUN_FILENAME) as file:
        file.write(encode_line_with_crc(content))


def read_run_file(run_directory: Path) -> RunFile:
    path = run_directory / RUN_FILENAME
    if not path.is_file():
        raise create_damage_error(run_directory, f"{RUN_FILENAME} is missing")
    with open(path, "rb") as file:
        line = file.read(MAX_LINE_BYTES)
    content = parse_line(line, path, "its content")
    if isinstance(version := content.get("version"), int) and version > FORMAT_VERSION:
        raise DirectoryError(
            f"{run_directory} has format version {version}; upgrade fastopt, which reads {FORMAT_VERSION}"
        )
    check_line_crc(line, path, "its content")
    upgrade_run(content)
    content.setdefault("source", {})
    has_fields = all(isinstance(content.get(key), field_type) for key, field_type in _FIELD_TYPES.items())
    if content.get("version") != FORMAT_VERSION or not has_fields:
        raise create_damage_error(path, "it does not describe a run")
    return RunFile(*(content[key] for key in _FIELD_TYPES))
