"""The result that every tuning method returns."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from statistics import mean
from typing import TYPE_CHECKING, Any

from fastopt._core.validation import check_integer
from fastopt._runtime.extras import require_extra

from .record import Record, iterate_ancestors
from .space.configs import Config, SpaceSchema, get_config_value
from .validation import Mode

if TYPE_CHECKING:
    from optuna import Study
    from pandas import DataFrame
else:  # `inspect.signature` evaluates annotations, and these packages are optional.
    DataFrame = Study = Any


@dataclass(eq=False)
class Result:
    """The winner of a run, and the run's history.

    The winner of a search is its best trial. In PBT it is the best member after the last round, not an
    earlier peak, and in halving the best of the members that trained longest. Until a trial has succeeded,
    `best_score` is NaN and `lineage` is empty.

    Attributes:
        best_score: The score that selected the winner, which is therefore optimistically biased.
        best_config: The winner's hyperparameters; in PBT, those of its last round.
        best_state: The winner's state, or None after a search whose objective returns only scores.
        test_score: What `test=` returned for the winner, or None.
        test_error: The traceback, if `test=` raised.
        history: Every trial, ordered by trial number.
        lineage: The trials that trained the winner's state, first to last.
        mode: "min" or "max".
        seed: The run's seed, which was generated if the run had `seed=None`.
        space: The description of each hyperparameter's distribution, as plain data, by its dotted path.
        threads: The thread count of each trial, which `replay` also uses.
        on_copy: The function that was passed as `on_copy=`, which `replay` also calls.
        race: The scores of the final race, by the trial that produced each finalist's state; or None.
        method: "grid", "random", "halving" or "pbt".
        stopped_by: What ended the run early: "timeout", "callback", "stop", "interrupt" or "error".
        live: Whether the run was in progress at the call of `load` or `Job.status`.
        running: The trials that had started and not finished.
        replayable: False if `load` could not restore everything that `replay` needs.
    """

    best_score: float
    best_config: Config
    best_state: Any = field(repr=False)
    history: list[Record] = field(repr=False)
    lineage: list[Record] = field(repr=False)
    mode: Mode = field(repr=False)
    seed: int = field(repr=False)
    space: SpaceSchema = field(repr=False)
    test_score: Any = None
    test_error: str | None = field(default=None, repr=False)
    threads: int | None = field(default=None, repr=False)
    on_copy: Callable[[Any, Config], Any] | None = field(default=None, repr=False)
    race: dict[int, list[float]] | None = field(default=None, repr=False)
    method: str | None = field(default=None, repr=False)
    stopped_by: str | None = field(default=None, repr=False)
    live: bool = field(default=False, repr=False)
    running: Sequence[Record] = field(default=(), repr=False)
    replayable: bool = field(default=True, repr=False)

    @property
    def schedule(self) -> list[Config]:
        """The config of each round that trained the winner's state."""
        return [dict(record.config) for record in self.lineage]

    @property
    def failures(self) -> list[Record]:
        """The trials that raised, lost their worker or returned no finite score."""
        return [record for record in self.history if record.score is None]

    def to_dataframe(self) -> DataFrame:
        """Return the history as a data frame, with columns such as `config.lr` and `metrics.loss`."""
        with require_extra("pandas"):
            import pandas

        names = [*(item.name for item in fields(Record) if item.name not in ("config", "metrics")), "ended"]
        columns: dict[str, Any] = {name: [getattr(record, name) for record in self.history] for name in names}
        for name in ("started", "ended"):
            columns[name] = pandas.to_datetime(pandas.Series(columns[name], dtype=float), unit="s", utc=True)
        for name in self.space:
            values = [get_config_value(record.config, name, self.space) for record in self.history]
            types = set(map(type, values))  # pandas would convert [None, 1] to [nan, 1.0].
            is_mixed = len(types) > 1 and (types != {float, type(None)} or "options" in self.space[name])
            columns[f"config.{name}"] = pandas.Series(values, dtype=object if is_mixed else None)
        for name in dict.fromkeys(name for record in self.history for name in record.metrics):
            columns[f"metrics.{name}"] = [record.metrics.get(name) for record in self.history]
        return pandas.DataFrame(columns).astype({"parent": "Int64", "copied_from": "Int64"})

    def to_optuna_study(
        self, *, rounds: int | None = None, storage: Any = None, study_name: str | None = None
    ) -> Study:
        """Return a new Optuna study, for Optuna's importances, plots and dashboard.

        The study has one trial for each config of a search or of halving, and for each member of PBT. A trial
        has the last config and score, and the scores of its lineage as intermediate values. It is pruned if
        others trained for more rounds. Metrics become user attributes; constants and the race are omitted.

        Args:
            rounds: Export only the first this many rounds. Optuna's importances ignore pruned trials, so
                `rounds=1` lets them use every config of halving, and PBT's independent initial configs.
            storage: An Optuna storage or its URL, such as `"sqlite:///study.db"`. The default is in memory.
            study_name: The study's name, which must be new in `storage`. The default is a generated one.
        """
        round_limit = math.inf if rounds is None else check_integer("rounds", rounds, 1)
        with require_extra("optuna"):
            import optuna

        from .optuna_export import create_optuna_trials

        history = [record for record in self.history if record.round < round_limit]
        trials = create_optuna_trials(history, self.space)
        direction = optuna.study.StudyDirection[f"{self.mode.upper()}IMIZE"]
        study = optuna.create_study(storage=storage, study_name=study_name, direction=direction)
        study.add_trials(trials)
        return study


def create_result(
    records: Mapping[int, Record],
    winner: Record | None,
    race_scores: dict[int, list[float]],
    mode: Mode,
    seed: int,
    schema: SpaceSchema,
) -> Result:
    """Return a result without a state."""
    history = [records[trial] for trial in sorted(records)]
    if winner is None or winner.score is None:
        return Result(math.nan, {}, None, history, [], mode, seed, schema)
    lineage = list(iterate_ancestors(records, winner))[::-1]
    score = mean(race_scores[winner.trial]) if winner.trial in race_scores else winner.score
    race = dict(race_scores) or None
    return Result(score, dict(winner.config), None, history, lineage, mode, seed, schema, race=race)
