"""Reads and copies configs by the schema of their space, which results and directories store."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from .distributions import ATOMIC_TYPES

Config = dict[str, Any]
SpaceSchema = Mapping[str, Mapping[str, Any]]
"""By dotted path, the JSON description of the values at that path."""


def create_schema(leaves: Iterable[tuple[tuple[object, ...], dict[str, Any], bool]]) -> SpaceSchema:
    """Merge the distributions that different options have at the same path.

    Each leaf is a path, the description of its distribution, and whether it is a constant that trials share.
    """
    schema: dict[str, dict[str, Any]] = {}
    for keys, description, is_shared in leaves:
        path, entry = list(map(str, keys)), dict(description)
        if len(path) > 1:
            entry["path"] = path
        if is_shared:
            entry["shared"] = True
        if (merged := schema.setdefault(".".join(path), entry)) is entry:
            continue
        if not is_shared:
            merged.pop("shared", None)
        if merged["kind"] != entry["kind"]:
            merged["kind"] = "mixed"
        elif "options" in entry:
            new_options = [option for option in entry["options"] if option not in merged["options"]]
            merged["options"] = merged["options"] + new_options
        elif "low" in entry:
            merged.update(low=min(merged["low"], entry["low"]), high=max(merged["high"], entry["high"]))
    return schema


def get_config_value(config: Config, name: str, schema: SpaceSchema) -> Any:
    """Return the value at the dotted path `name`, or None if this config has none."""
    value: Any = config
    for key in schema[name].get("path", [name]):
        if isinstance(value, list | tuple):
            value = dict(enumerate(value))
        if not isinstance(value, dict):
            return None
        value = value[key] if key in value else {str(other): item for other, item in value.items()}.get(key)
    return value


def copy_config(config: Config, schema: SpaceSchema) -> Config:
    """Return a config that the user's code may modify, for example by fitting a model in it."""
    return {
        name: value if type(value) in ATOMIC_TYPES else _copy_value(value, name, schema, {})
        for name, value in config.items()
    }


def _copy_value(value: object, name: str, schema: SpaceSchema, memo: dict[int, Any]) -> object:
    if name in schema and schema[name].get("shared"):
        return value
    if name not in schema and type(value) is dict:
        return {key: _copy_value(item, f"{name}.{key}", schema, memo) for key, item in value.items()}
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # An object such as a module can only be shared.
        if type(value) is dict:
            return {key: _copy_value(item, name, schema, {}) for key, item in value.items()}
        return value
