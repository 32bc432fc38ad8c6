"""Converts the history of a run to the trials of an Optuna study."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from .record import Record, iterate_ancestors
from .space.configs import SpaceSchema, get_config_value
from .space.descriptions import describe, escape_unprintable

_RANGE_CLASSES: dict[str, type[FloatDistribution | IntDistribution]] = {
    "uniform": FloatDistribution,
    "loguniform": FloatDistribution,
    "randint": IntDistribution,
    "lograndint": IntDistribution,
}


def create_optuna_trials(history: Sequence[Record], schema: SpaceSchema) -> list[FrozenTrial]:
    """Return a trial for the last record of each member. `history` is ordered by trial number."""
    records = {record.trial: record for record in history}
    last_records = list({record.member: record for record in history}.values())
    last_round = max((record.round for record in history if record.score is not None), default=0)
    columns = {
        escape_unprintable(name): _convert_column(
            entry, [get_config_value(record.config, name, schema) for record in last_records]
        )
        for name, entry in schema.items()
        if entry["kind"] != "choice" or len(entry["options"]) > 1
    }
    trials = []
    for index, record in enumerate(last_records):
        params = {name: values[index] for name, (_, values) in columns.items() if index in values}
        lineage = list(iterate_ancestors(records, record))[::-1]
        state = TrialState.COMPLETE if record.round == last_round else TrialState.PRUNED
        attributes = record.metrics | {"trial": record.trial, "member": record.member, "round": record.round}
        trial = create_trial(
            state=TrialState.FAIL if record.score is None else state,
            value=record.score,
            params=params,
            distributions={name: columns[name][0] for name in params},
            intermediate_values={item.round: item.score for item in lineage if item.score is not None},
            user_attrs=attributes if record.error is None else attributes | {"error": record.error},
        )
        if lineage[0].started is not None and record.ended is not None:
            trial.datetime_start = datetime.fromtimestamp(lineage[0].started)  # Optuna uses local time.
            trial.datetime_complete = datetime.fromtimestamp(record.ended)
        trials.append(trial)
    return trials


def _convert_column(entry: Mapping[str, Any], column: list[Any]) -> tuple[BaseDistribution, dict[int, Any]]:
    """Return the Optuna distribution for a schema entry, and its parameter by index in `column`.

    None in `column` is an inactive hyperparameter, which is omitted, unless None is one of the options.
    """
    options = entry["options"] if entry["kind"] == "choice" else []
    values = {index: value for index, value in enumerate(column) if value is not None or None in options}
    if (range_class := _RANGE_CLASSES.get(entry["kind"])) is not None:
        return range_class(entry["low"], entry["high"], log=entry["kind"].startswith("log")), values
    # A loaded run has descriptions already, and describing a truncated one again would change it.
    values = {
        index: value if isinstance(value, str) and value in options else describe(value)
        for index, value in values.items()
    }
    if not options and values and all(type(value) in (int, float) for value in values.values()):
        # This is a custom distribution, or the options of a conditional have different ones.
        return FloatDistribution(min(values.values()), max(values.values())), values
    choices = list({repr(choice): choice for choice in [*options, *values.values()]}.values()) or [None]
    # Optuna stores only scalars, and would confuse 1, 1.0 and True.
    if any(isinstance(choice, list | dict) for choice in choices) or len(set(choices)) < len(choices):
        return CategoricalDistribution(list(map(repr, choices))), {
            index: repr(value) for index, value in values.items()
        }
    return CategoricalDistribution(choices), values
