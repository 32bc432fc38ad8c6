"""One entry of a run's history."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Record:
    """A finished trial: one call of `objective`, or one round of `train` by one member.

    Attributes:
        trial: The trial number. It is `round * population + member` in PBT, and `member * rounds + round` in
            halving.
        member: The member that ran the trial. In halving and in a search, each config is one member.
        round: The number of trials that the member had run before.
        config: The hyperparameters.
        parent: The trial whose state this one started from, or None if it started from a new state.
        copied_from: The member that ran `parent`, if that was another member.
        score: The value that ranks the trial, or None if it failed.
        error: The traceback, if the trial failed.
        seconds: The duration.
        metrics: Every value of a score that was a dict. With `evaluate=`, it also has what `train` returned:
            the items of its dict, or its number as "train".
        started: The start time in seconds since the epoch, or None if the run did not store it.

    Equality ignores the times and the metrics.
    """

    trial: int
    member: int
    round: int
    config: dict[str, Any]
    parent: int | None = None
    copied_from: int | None = None
    score: float | None = None
    error: str | None = None
    seconds: float = field(default=0.0, compare=False)
    metrics: dict[str, Any] = field(default_factory=dict, compare=False)
    started: float | None = field(default=None, compare=False)

    @property
    def ended(self) -> float | None:
        """The end time in seconds since the epoch."""
        return None if self.started is None else self.started + self.seconds


# A pickle lists the fields in order, and an older pickle lacks the last ones, which `__init__` defaults.
# `dataclass` would overwrite this method if the class body defined it.
Record.__setstate__ = lambda self, values: self.__init__(*values)  # type: ignore[attr-defined]


def iterate_ancestors(records: Mapping[int, Record], record: Record) -> Iterator[Record]:
    """Yield `record`, its parent, and so on, up to the trial that started from a new state."""
    yield record
    while record.parent is not None:
        record = records[record.parent]
        yield record


def get_sort_key(record: Record, sign: int) -> tuple[float, int]:
    """Return a key that sorts successful trials best first, and equal scores by trial number."""
    assert record.score is not None
    return -sign * record.score, record.trial


def find_most_trained(records: Iterable[Record | None], sign: int) -> Record | None:
    """Return the best successful trial of the latest round that has one."""
    successes = (record for record in records if record is not None and record.score is not None)
    return min(successes, key=lambda record: (-record.round, get_sort_key(record, sign)), default=None)
