"""Lines of JSON that end with their own checksum, as in `run.json` and `history.jsonl`."""

import json
import zlib
from pathlib import Path
from typing import Any

from ..errors import create_damage_error

MAX_LINE_BYTES = 64 << 20

_CRC_PREFIX = b', "crc32": '
_encode_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def encode_line_with_crc(content: dict[str, Any]) -> bytes:
    """Return one line of JSON whose last key is the CRC-32 of all preceding bytes."""
    body = _encode_json(content).encode(errors="backslashreplace")[:-1]
    if len(body) > MAX_LINE_BYTES - 100:
        raise ValueError("the space is too large to store: its description exceeds 64 MiB")
    return b"%s%s%d}\n" % (body, _CRC_PREFIX, zlib.crc32(body))


def parse_line(line: bytes, path: Path, location: str) -> dict[str, Any]:
    """`path` and `location`, such as "line 3", are for the error message."""
    try:
        content = json.loads(line)
    except ValueError, RecursionError:
        content = None
    if not isinstance(content, dict):
        raise create_damage_error(path, f"{location} is not a JSON object")
    return content


def check_line_crc(line: bytes, path: Path, location: str) -> None:
    body, _, checksum = line.rpartition(_CRC_PREFIX)
    if checksum != b"%d}\n" % zlib.crc32(body):
        raise create_damage_error(path, f"{location} does not match its checksum")
