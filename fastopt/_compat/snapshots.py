"""Upgrades the checkpoint headers and snapshots of earlier releases."""

from collections.abc import Mapping
from typing import Any


def upgrade_header(header: Mapping[str, Any]) -> Mapping[str, Any]:
    """Add what a format 1 checkpoint lacks: the train/eval mode and the samples of schedule functions.

    Its namedtuples are stored as plain sequences, which match by position, so they need no upgrade.
    """
    return header if header["format"] > 1 else {**header, "training": True, "function_rates": None}


def upgrade_snapshot(snapshot: Mapping[str, Any]) -> Mapping[str, Any]:
    """Add `last_momentum` to schedule-free state that was stored without it. `snapshot` is not modified."""
    entries = dict(snapshot["state"])
    for path, entry in entries.items():
        if "average_offset" in entry and "last_momentum" not in entry:
            group = snapshot["groups"][entry["group"]]
            momentum = group["momentum"] if "momentum" in group else group["betas"][0]
            entries[path] = {**entry, "last_momentum": momentum}
    return {**snapshot, "state": entries}
