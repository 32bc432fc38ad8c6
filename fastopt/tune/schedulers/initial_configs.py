"""Validates the argument `initial_configs`, and describes it for a directory."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from ..space.configs import Config
from ..space.descriptions import describe
from ..space.search_space import Codes, SearchSpace

InitialConfigs = Iterable[Mapping[str, Any]] | None


def encode_initial_configs(
    space: SearchSpace, configs: InitialConfigs, limit_name: str, limit: int
) -> list[Codes]:
    """Return the codes of each partial config. The argument `limit_name` allows at most `limit` of them."""
    if isinstance(configs, Mapping):
        raise TypeError("initial_configs must be a list of dicts, not one dict")
    configs = list(islice(() if configs is None else configs, limit + 1))
    if len(configs) > limit:
        raise ValueError(f"there are more initial_configs than {limit_name}={limit}")
    return [space.encode(config, f"initial_configs[{index}]") for index, config in enumerate(configs)]


def describe_initial_configs(space: SearchSpace, initial_codes: list[Codes]) -> list[Config]:
    """Return the JSON that a resuming call must match."""
    return [
        {name: describe(value) for name, value in sorted(space.decode_by_name(codes).items())}
        for codes in initial_codes
    ]
