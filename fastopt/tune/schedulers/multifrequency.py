"""Multiple-Frequencies PBT (Doulazmi et al. 2025)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastopt._core.validation import check_integer

from ..record import Record
from .exploit import Ranking

_DEFAULT_PERIODS = (1, 3, 6, 12)


class Inheritance(NamedTuple):
    """The trials whose state and config a member copies, and whether it then explores."""

    state_source: Record
    config_source: Record
    explores: bool


@dataclass
class MultiFrequency:
    """Groups of members evolve at different periods, so that slow groups keep configs that pay off late.

    When a group evolves, its worst quarter copies its best quarter and explores. The second-worst quarter is
    replaced by better members of other groups. A migrant from a slower group brings its state and config. A
    migrant from a faster group brings only its state, and takes the config of its new group's leader.

    Args:
        periods: The number of rounds between evolutions of each group, in ascending order. Member `m` is in
            group `m % len(periods)`, and each group needs four members. The default is as many of 1, 3, 6
            and 12 as the population allows.
    """

    periods: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.periods is not None:
            if not isinstance(self.periods, Iterable):
                raise TypeError(f"periods must be a list such as (1, 4), not {self.periods!r}")
            self.periods = tuple(check_integer("a period", period, 1) for period in self.periods)
            if len(self.periods) < 2 or list(self.periods) != sorted(set(self.periods)):
                raise ValueError(f"periods must be two or more, in ascending order, not {self.periods}")

    def resolve_periods(self, population: int) -> MultiFrequency:
        """Return a copy with explicit periods, which are checked against `population`."""
        periods = self.periods or _DEFAULT_PERIODS[: max(2, population // 4)]
        if population < 4 * len(periods):
            raise ValueError(
                f"{len(periods)} periods need a population of {4 * len(periods)}, not {population}"
            )
        return MultiFrequency(periods)

    def select_inheritance(
        self, record: Record, ranking: Ranking, rng: np.random.Generator
    ) -> Inheritance | None:
        assert self.periods is not None
        group_count = len(self.periods)
        group = record.member % group_count
        if (record.round + 1) % self.periods[group]:
            return None
        plan = ranking._get_cached(group, lambda: _plan_evolution(ranking, group, group_count))
        if record.member in plan.losing_members:
            winner = plan.winners[rng.integers(len(plan.winners))]
            return Inheritance(winner, winner, explores=True)
        return plan.migrations.get(record.member)


class _EvolutionPlan(NamedTuple):
    winners: list[Record]
    losing_members: set[int]
    migrations: dict[int, Inheritance]  # By the member that is replaced.


def _plan_evolution(ranking: Ranking, group: int, group_count: int) -> _EvolutionPlan:
    records = [record for record in ranking if record.member % group_count == group]
    migrants = (record for record in ranking if record.member % group_count != group)
    quarter, migrations = len(records) // 4, {}
    migrant = next(migrants, None)
    for record in records[len(records) - 2 * quarter : len(records) - quarter]:
        if migrant is not None and ranking.merit(migrant) > ranking.merit(record):
            is_slower = migrant.member % group_count > group
            migrations[record.member] = Inheritance(
                migrant, migrant if is_slower else records[0], explores=False
            )
            migrant = next(migrants, None)
    losing_members = {record.member for record in records[len(records) - quarter :]}
    return _EvolutionPlan(records[:quarter], losing_members, migrations)
