"""Converts the JSON of a format 1 tuning directory to that of format 2."""

from typing import Any

_ADDED_SETTINGS: dict[str, dict[str, object]] = {"pbt": {"evaluate": False}, "random": {"sampler": None}}


def upgrade_run(content: dict[str, Any]) -> None:
    """Upgrade the content of `run.json` in place, if it has format 1."""
    if content.get("version") == 1 and isinstance(settings := content.get("settings"), dict):
        content |= {"version": 2, "about": {"space": settings.get("space"), "replayable": False}}
        settings.pop("order", None)
        settings |= {"metric": None} | _ADDED_SETTINGS.get(str(settings.get("method")), {})


def upgrade_trial(entry: dict[str, Any]) -> None:
    """Upgrade a line of `history.jsonl` in place, if it has format 1. A resumed run keeps such lines."""
    if isinstance(entry.get("options"), dict) and isinstance(entry.get("config"), dict):
        entry |= {"codes": entry["config"] | entry["options"], "metrics": {}, "started": None}
