"""The final race, and the ranking of a run's possible winners with or without one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from heapq import nsmallest
from statistics import mean

from fastopt._core.validation import check_integer

from ..record import Record, find_most_trained


@dataclass
class Race:
    """Score the leaders again before choosing the winner, because the best of many noisy scores is biased.

    The best mean of the new scores wins, and is the result's `best_score`.

    Args:
        finalists: The number of leaders that take part.
        heats: The number of times that `evaluate` scores each finalist.
    """

    finalists: int = 5
    heats: int = 5

    def __post_init__(self) -> None:
        self.finalists = check_integer("finalists", self.finalists, 1)
        self.heats = check_integer("heats", self.heats, 1)


def find_leaders(
    method: str,
    sign: int,
    records: Mapping[int, Record],
    race_scores: Mapping[int, Sequence[float]],
    count: int,
) -> list[Record]:
    """Return up to `count` of the members' latest trials, best first.

    If all of those failed, return the best trial of the latest round that has a success.
    """
    latest = {records[trial].member: records[trial] for trial in sorted(records)}
    candidates = [record for record in latest.values() if record.score is not None]
    if not candidates:
        fallback = find_most_trained(records.values(), sign)
        return [] if fallback is None else [fallback]

    def get_key(record: Record) -> tuple[int, bool, float, int]:
        has_raced = record.trial in race_scores
        score = mean(race_scores[record.trial]) if has_raced else record.score or 0.0
        return -record.round if method == "halving" else 0, not has_raced, -sign * score, record.trial

    return nsmallest(count, candidates, key=get_key)
