"""Encodes and reads `history.jsonl`, which has a line for each trial and each finalist of a race."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import UnionType
from typing import Any

from fastopt._compat.tune_format_1 import upgrade_trial

from ..errors import DirectoryError, create_damage_error
from ..record import Record
from ..space.configs import Config
from ..space.search_space import Codes
from .json_lines import MAX_LINE_BYTES, check_line_crc, encode_line_with_crc, parse_line
from .run_file import HISTORY_FILENAME, RunFile
from .state_files import StateFile, get_state_path

_TRIAL_FIELD_TYPES: dict[str, type | UnionType] = {
    **dict.fromkeys(["trial", "member", "round"], int),
    **dict.fromkeys(["parent", "copied_from", "state_bytes", "state_crc32"], int | None),
    **dict.fromkeys(["config", "codes", "metrics"], dict),
    **dict.fromkeys(["score", "started"], float | None),
    "error": str | None,
    "seconds": float,
}
_RECORD_FIELDS = [item.name for item in fields(Record)]
_NON_FINITE_STRINGS = ("nan", "inf", "-inf")  # JSON has no such numbers.


@dataclass
class History:
    """The content of the file, by trial number. The configs hold descriptions instead of objects."""

    records: dict[int, Record] = field(default_factory=dict)
    codes: dict[int, Codes] = field(default_factory=dict)
    race_scores: dict[int, list[float]] = field(default_factory=dict)
    state_files: dict[int, StateFile] = field(default_factory=dict)  # Includes files that were deleted.
    valid_bytes: int = 0

    def has_succeeded(self, trial: int) -> bool:
        return trial in self.records and self.records[trial].score is not None


def encode_trial_line(
    record: Record, json_config: Config, codes: Codes, state_file: StateFile | None
) -> bytes:
    entry = {name: getattr(record, name) for name in _RECORD_FIELDS}
    metrics = {
        name: str(value) if type(value) is float and not math.isfinite(value) else value
        for name, value in record.metrics.items()
    }
    _, size, crc32 = state_file or (None, None, None)
    entry.update(config=json_config, metrics=metrics, codes=codes, state_bytes=size, state_crc32=crc32)
    return encode_line_with_crc(entry)


def encode_race_line(trial: int, scores: Sequence[float]) -> bytes:
    return encode_line_with_crc({"race": trial, "scores": list(scores)})


def read_history_file(run_directory: Path, run: RunFile, committed_only: bool = False) -> History:
    history, path = History(), run_directory / HISTORY_FILENAME
    for entry, end_offset in _read_entries(path, run.committed_bytes):
        if committed_only and end_offset > run.committed_bytes:
            break
        history.valid_bytes = end_offset
        if "race" in entry:
            history.race_scores[entry["race"]] = entry["scores"]
            continue
        record = _decode_record(entry)
        trial, parent = record.trial, record.parent
        if history.has_succeeded(trial) or not (parent is None or history.has_succeeded(parent)):
            raise create_damage_error(path, f"trial {trial} is out of order")
        history.records[trial], history.codes[trial] = record, entry["codes"]
        if record.score is not None:
            history.race_scores.clear()
        if entry["state_bytes"] is not None:
            state_path = get_state_path(run_directory, trial)
            history.state_files[trial] = StateFile(state_path, entry["state_bytes"], entry["state_crc32"])
        elif record.score is not None and run.settings.get("method") in ("pbt", "halving"):
            raise create_damage_error(path, f"trial {trial} has no state")
    return history


def _read_entries(path: Path, committed_bytes: int) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield each line with the offset of its end.

    A crash may leave anything after `committed_bytes`, so the first invalid line there ends the history.
    """
    size = path.stat().st_size if path.exists() else 0
    if size < committed_bytes:
        raise create_damage_error(path, f"it has {size:,} bytes where {committed_bytes:,} were saved")
    if not size:
        return
    with open(path, "rb") as file:
        for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
            try:
                entry = _parse_entry(line, path, f"line {line_number}")
            except DirectoryError:
                if file.tell() - len(line) < committed_bytes:
                    raise
                return
            yield entry, file.tell()


def _parse_entry(line: bytes, path: Path, location: str) -> dict[str, Any]:
    check_line_crc(line, path, location)
    entry = parse_line(line, path, location)
    if "race" in entry:
        scores = entry.get("scores")
        has_scores = isinstance(scores, list) and {type(score) for score in scores} == {float}
        is_valid = has_scores and isinstance(entry["race"], int)
    else:
        upgrade_trial(entry)
        is_valid = all(isinstance(entry.get(key, ...), types) for key, types in _TRIAL_FIELD_TYPES.items())
    if not is_valid:
        raise create_damage_error(path, f"{location} does not describe a trial")
    return entry


def _decode_record(entry: dict[str, Any]) -> Record:
    entry["metrics"] = {
        name: float(value) if value in _NON_FINITE_STRINGS else value
        for name, value in entry["metrics"].items()
    }
    return Record(*(entry[name] for name in _RECORD_FIELDS))
