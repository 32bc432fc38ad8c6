"""A search space: a tree of named distributions, which converts between configs and their codes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np

from .configs import Config, SpaceSchema, create_schema
from .distributions import ATOMIC_TYPES, Choice, Constant, Distribution, RandInt
from .entries import convert_to_distribution, fixed, holds_distribution, is_nested_space

Codes = dict[str, Any]
"""A config as flat JSON: by name, the number or the option's index of each active hyperparameter."""

MAX_CONFIGS = 10_000_000
_MAX_DEPTH = 32


class _Container(NamedTuple):
    """A dict, list or tuple whose items are nodes."""

    python_type: type
    items: dict[Any, _Node]


class _Conditional(NamedTuple):
    """A choice among options that have their own hyperparameters. The distribution `name` selects one."""

    name: str
    branches: list[_Node]


type _Node = str | _Container | _Conditional  # A string is the name of a distribution.


class _Location(NamedTuple):
    """The position of an entry in the space."""

    name: str = ""  # Unique, such as "opt[1].lr".
    path: tuple[object, ...] = ()  # The keys in a config, such as ("opt", "lr"), which branches may share.
    condition: tuple[str, int] | None = None  # The conditional and branch index that activate the entry.
    is_fixed: bool = False
    is_in_option: bool = False  # Inside an option, a list is a value and not a choice.

    def get_child(self, key: object) -> _Location:
        return self._replace(name=f"{self.name}.{key}" if self.name else str(key), path=(*self.path, key))


class SearchSpace:
    """Parses the user's dict of hyperparameters, or a list of such dicts, which are alternatives."""

    def __init__(self, entries: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        self.distributions: dict[str, Distribution] = {}
        self._locations: dict[str, _Location] = {}
        self._conditional_names: set[str] = set()
        if isinstance(entries, list | tuple) and entries:
            self._root = self._parse_conditional(entries, _Location(), self._parse_root)
        else:
            self._root = self._parse_root(entries, _Location())
        self.is_list = isinstance(self._root, _Conditional)
        self._flat_decoders = None  # The fast path for a space without nesting.
        if isinstance(self._root, _Container) and all(
            type(node) is str for node in self._root.items.values()
        ):
            self._flat_decoders = [(name, leaf.decode) for name, leaf in self.distributions.items()]
        # Sorting makes samples independent of the dict's order, and puts a conditional before its branches.
        self._sampling_order = [
            (name, self.distributions[name], self._locations[name].condition)
            for name in sorted(self.distributions)
        ]

    def _parse_root(self, entries: object, location: _Location) -> _Node:
        if not isinstance(entries, Mapping):
            raise TypeError(f"the space must be a dict of hyperparameters, not {type(entries).__name__}")
        if invalid_names := [name for name in entries if not isinstance(name, str)]:
            raise TypeError(f"the names in a space must be strings, not {invalid_names[0]!r}")
        return self._parse_container(entries, location)

    def _parse_container(self, entries: Any, location: _Location) -> _Node:
        if len(location.path) > _MAX_DEPTH:
            raise ValueError(f"the space is nested more than {_MAX_DEPTH} levels deep")
        is_dict = isinstance(entries, Mapping)
        items = entries.items() if is_dict else enumerate(entries)
        nodes = {key: self._parse_entry(entry, location.get_child(key)) for key, entry in items}
        return _Container(dict if is_dict else type(entries), nodes)

    def _parse_entry(self, entry: Any, location: _Location) -> _Node:
        try:
            is_container = not isinstance(entry, Distribution) and (
                holds_distribution(entry) if location.is_in_option else is_nested_space(entry)
            )
            if not (is_container or isinstance(entry, Distribution)):
                entry = Choice([entry]) if location.is_in_option else convert_to_distribution(entry)
            is_conditional = type(entry) is Choice and holds_distribution(entry.options)
        except (TypeError, ValueError) as error:
            error.args = (f"space{''.join(f'[{key!r}]' for key in location.path)}: {error}",)
            raise
        if is_container:
            return self._parse_container(entry, location)
        if is_conditional:
            location = location._replace(is_in_option=True, is_fixed=location.is_fixed or entry.is_fixed)
            return self._parse_conditional(entry.options, location, self._parse_option)
        return self._add_distribution(entry, location)

    def _parse_option(self, option: object, location: _Location) -> _Node:
        return (self._parse_container if type(option) is dict else self._parse_entry)(option, location)

    def _parse_conditional(
        self, options: Sequence[object], location: _Location, parse: Callable[[Any, _Location], _Node]
    ) -> _Node:
        name = self._add_distribution(Choice([f"option {index}" for index in range(len(options))]), location)
        self._conditional_names.add(name)
        branches = [
            parse(option, location._replace(name=f"{name}[{index}]", condition=(name, index)))
            for index, option in enumerate(options)
        ]
        return _Conditional(name, branches)

    def _add_distribution(self, distribution: Distribution, location: _Location) -> str:
        if location.name in self.distributions:
            raise ValueError(f"two entries of the space are named {location.name!r}")
        self.distributions[location.name] = fixed(distribution) if location.is_fixed else distribution
        self._locations[location.name] = location
        return location.name

    @cached_property
    def description(self) -> dict[str, Any]:
        """The JSON that identifies the space in a directory."""
        return {
            name: {**leaf.describe(), "fixed": leaf.is_fixed} for name, leaf in self.distributions.items()
        }

    @cached_property
    def schema(self) -> SpaceSchema:
        return create_schema(
            (self._locations[name].path, self.description[name], isinstance(distribution, Constant))
            for name, distribution in self.distributions.items()
            if name not in self._conditional_names
        )

    @property
    def has_json_configs(self) -> bool:
        """Whether every config is flat and equals its JSON description."""
        choices = (leaf for leaf in self.distributions.values() if isinstance(leaf, Choice))
        return all(len(location.path) <= 1 for location in self._locations.values()) and all(
            type(option) in ATOMIC_TYPES and option == description
            for choice in choices
            for option, description in zip(choice.options, choice.descriptions, strict=True)
        )

    def get_explorable_names(self) -> set[object]:
        """Return the top-level keys that hold a hyperparameter that can vary and is not fixed."""
        names = (name for name, leaf in self.distributions.items() if leaf.size > 1 and not leaf.is_fixed)
        return {key for name in names for key in self._locations[name].path[:1]}

    def sample_codes(self, rng: np.random.Generator, given: Codes | None = None) -> Codes:
        """Sample the codes that `given` lacks, and omit those of inactive branches."""
        given = given or {}
        return self.select_codes(lambda name, leaf: given[name] if name in given else leaf.sample_code(rng))

    def select_codes(self, select: Callable[[str, Distribution], Any]) -> Codes:
        """Call `select` for each hyperparameter that is active under the codes selected before it."""
        codes: Codes = {}
        for name, distribution, condition in self._sampling_order:
            if condition is None or codes.get(condition[0]) == condition[1]:
                codes[name] = select(name, distribution)
        return codes

    def count_configs(self, continuous_size: float = math.inf) -> float:
        """Return the number of configs, where a range of floats has `continuous_size` values."""

        def count(node: _Node) -> float:
            if isinstance(node, str):
                return continuous_size if (size := self.distributions[node].size) == math.inf else size
            if isinstance(node, _Conditional):
                return sum(map(count, node.branches))
            # Finite floats avoid both `OverflowError` and the NaN of `inf * 0`.
            return math.prod(float(min(count(item), 1e300)) for item in node.items.values())

        return count(self._root)

    def iterate_grid(self) -> Iterator[Codes]:
        """Check that the space is a grid, and return its points, with the last name changing fastest."""
        for name, distribution in self.distributions.items():
            if not isinstance(distribution, Choice | RandInt):
                raise TypeError(
                    f"a grid cannot cover space[{name!r}] = {distribution!r}: list its values, for example "
                    "with numpy.linspace or numpy.geomspace, or use random_search"
                )
        if self.count_configs() > MAX_CONFIGS:
            raise ValueError(f"the grid has more than {MAX_CONFIGS:,} points: use random_search")
        return map(dict, self._iterate_points(self._root))

    def _iterate_points(self, node: _Node) -> Iterator[tuple[tuple[str, int], ...]]:
        if isinstance(node, _Conditional):
            for index, branch in enumerate(node.branches):
                yield from (((node.name, index), *point) for point in self._iterate_points(branch))
        elif isinstance(node, _Container):
            yield from (
                tuple(chain(*parts)) for parts in product(*map(self._iterate_points, node.items.values()))
            )
        else:
            distribution = self.distributions[node]
            assert isinstance(distribution, Choice | RandInt)
            yield from (((node, code),) for code in distribution.list_codes())

    def decode(self, codes: Codes) -> Config:
        if self._flat_decoders is not None:
            return {name: decode(codes[name]) for name, decode in self._flat_decoders}
        config: Config = self._decode_node(self._root, codes, as_json=False)
        return config

    def decode_to_json(self, codes: Codes) -> Config:
        """Return the config with a description for each option, and a list for each tuple."""
        config: Config = self._decode_node(self._root, codes, as_json=True)
        return config

    def decode_by_name(self, codes: Codes) -> Config:
        """Return the config as a flat dict with the keys of `distributions`."""
        return {name: leaf.decode(codes[name]) for name, leaf in self.distributions.items() if name in codes}

    def decode_by_path(self, codes: Codes) -> dict[tuple[object, ...], Any]:
        values = self.decode_by_name(codes)
        return {self._locations[name].path: values[name] for name in values.keys() - self._conditional_names}

    def _decode_node(self, node: _Node, codes: Codes, as_json: bool) -> Any:
        if isinstance(node, str):
            distribution, code = self.distributions[node], codes[node]
            if as_json:
                return distribution.descriptions[code] if isinstance(distribution, Choice) else code
            return distribution.decode(code)
        if isinstance(node, _Conditional):
            return self._decode_node(node.branches[codes[node.name]], codes, as_json)
        items = {key: self._decode_node(item, codes, as_json) for key, item in node.items.items()}
        if node.python_type is dict:
            return {str(key): item for key, item in items.items()} if as_json else items
        return (list if as_json else getattr(node.python_type, "_make", node.python_type))(items.values())

    def encode(self, config: object, source: str, by_name: bool = False) -> Codes:
        """Check a partial config from the user and return its codes. Errors start with `source`.

        With `by_name`, the config is flat, as `decode_by_name` returns it.
        """
        root = _Container(dict, {name: name for name in self.distributions}) if by_name else self._root
        try:
            return self._encode_node(root, config)
        except (TypeError, ValueError) as error:
            error.args = (f"{source}: {error}",)
            raise

    def _encode_node(self, node: _Node, value: Any) -> Codes:
        if isinstance(node, str):
            return {node: self.distributions[node].encode(node, value)}
        if isinstance(node, _Conditional):
            for index, branch in enumerate(node.branches):
                with suppress(TypeError, ValueError):
                    return {node.name: index} | self._encode_node(branch, value)
            raise ValueError(f"{value!r} matches no option of {node.name or 'the space'}")
        if not isinstance(value, Mapping if node.python_type is dict else list | tuple):
            raise TypeError(f"it must be a {node.python_type.__name__}, not {type(value).__name__}")
        codes: Codes = {}
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if key not in node.items:
                raise ValueError(f"it has {key!r}, which is not in the space")
            codes |= self._encode_node(node.items[key], item)
        return codes
