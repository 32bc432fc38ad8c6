"""Wraps the user's functions as one picklable callable that runs a trial in any process."""

import logging
import numbers
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import numpy as np

from ..errors import InvalidReturnError
from ..record import Record
from ..schedulers.base import Proposal
from ..scores import Metrics, convert_metrics, parse_score
from ..seeds import Stream, create_rng
from ..space.configs import Config, copy_config
from ..space.search_space import SearchSpace
from ..storage.snapshots import (
    NO_DEFINITIONS,
    Snapshot,
    SplitPickle,
    deserialize_state,
    serialize_in_chunks,
    serialize_state,
)
from ..storage.state_buffers import BufferRecycler
from ..storage.state_files import StateFile, write_temporary_state
from ..validation import check_callable
from .outcome import Outcome

Objective = Callable[[Config], Any]
Init = Callable[[Config, np.random.Generator], Any]
Train = Callable[[Any, Config, np.random.Generator], tuple[Any, Any]]
Evaluate = Callable[[Any, Config, np.random.Generator], Any]
OnCopy = Callable[[Any, Config], Any]

_UNUSED_VALUE_WARNING = (
    "init reads config[%r] and train does not, so PBT's changes to it have no effect. Apply it in train, "
    "or mark it with tune.fixed."
)


class Task(NamedTuple):
    """The input of one call of a `TrialFunction`."""

    proposal: Proposal
    snapshot: Snapshot | None = None  # The parent's state.
    lineage: tuple[Proposal, ...] = ()  # The trials that recompute the parent's state, if it has no snapshot.
    owns_snapshot: bool = False  # Whether the trial may modify the snapshot's buffers.
    heats: int = 0  # If positive, evaluate the parent's state this many times instead of training.
    score_only: bool = False  # Whether to discard the new state.
    state_directory: Path | None = None  # Where to write the new state. With None, it is returned in memory.


class RunContext(NamedTuple):
    """What all trials of a run share. It includes the space, so that options are sent to a worker once."""

    space: SearchSpace
    seed: int
    metric: str | None
    threads: int | None
    trial_timeout: float


class TrialFunction(ABC):
    user_functions: dict[str, Any]
    """By parameter name. An optional function that was not passed is None."""
    context: RunContext
    definitions = NO_DEFINITIONS
    splits_buffers = False
    """Whether a snapshot keeps large arrays outside its pickle, which avoids a copy."""

    @abstractmethod
    def __call__(self, task: Task) -> Outcome: ...

    def _create_config(self, proposal: Proposal) -> Config:
        space = self.context.space
        return copy_config(space.decode(proposal.codes), space.schema)

    def _create_snapshot(self, holder: list[Any], recycler: BufferRecycler, task: Task) -> Snapshot | None:
        """Remove the state from the one-element list `holder`, and serialize it."""
        if task.score_only:
            return None
        if self.splits_buffers:
            return recycler.serialize_state(holder)
        chunks, _ = serialize_in_chunks(holder.pop(), self.definitions)
        if task.state_directory is not None:
            with suppress(OSError):  # A full disk must stop the run in its storage, not fail the trial.
                return write_temporary_state(task.state_directory, chunks)
        return b"".join(chunks)


class SearchTrial(TrialFunction):
    """Calls the objective of a grid search or a random search."""

    def __init__(self, objective: Objective) -> None:
        check_callable("objective", objective, "config")
        self.user_functions = {"objective": objective}

    def __call__(self, task: Task) -> Outcome:
        returned = self.user_functions["objective"](self._create_config(task.proposal))
        has_model = (
            isinstance(returned, tuple) and len(returned) == 2 and not isinstance(returned[0], numbers.Number)
        )
        score, metrics = parse_score(returned[1] if has_model else returned, self.context.metric)
        if not has_model:
            return Outcome(score, None, metrics)
        return Outcome(
            score, self._create_snapshot([returned[0]], BufferRecycler(self.definitions), task), metrics
        )


class TrainingTrial(TrialFunction):
    """Runs one round of PBT or halving."""

    def __init__(self, init: Init, train: Train, on_copy: OnCopy | None, evaluate: Evaluate | None) -> None:
        check_callable("init", init, "config", "rng")
        check_callable("train", train, "state", "config", "rng")
        if on_copy is not None:
            check_callable("on_copy", on_copy, "state", "config")
        if evaluate is not None:
            check_callable("evaluate", evaluate, "state", "config", "rng")
        self.user_functions = {"init": init, "train": train, "on_copy": on_copy, "evaluate": evaluate}
        self.explored_names: set[object] = set()  # The keys of a config that may change between rounds.

    def __call__(self, task: Task) -> Outcome:
        snapshot, proposal, seed = task.snapshot, task.proposal, self.context.seed
        for ancestor in task.lineage:
            returned = self.run_round(
                self._load_state(snapshot), self._create_config(ancestor), seed, ancestor
            )
            snapshot = serialize_state(returned.pop(0), self.definitions)
        if task.heats:
            rngs = (create_rng(seed, Stream.RACE, heat) for heat in range(task.heats))
            scores = [self._evaluate_state(self._load_state(snapshot), proposal, rng)[0] for rng in rngs]
            return Outcome(mean(scores), None, {"scores": scores})
        # No variable may refer to the state, or the recycler would copy its buffers.
        recycler = BufferRecycler(self.definitions)
        if isinstance(snapshot, SplitPickle):
            holder = [recycler.deserialize_state(snapshot, task.owns_snapshot)]
        else:
            holder = [self._load_state(snapshot)]
        holder = self.run_round(holder.pop(), self._create_config(proposal), seed, proposal)
        if self.user_functions["evaluate"] is None:
            score, metrics = parse_score(holder.pop(), self.context.metric)
            return Outcome(score, self._create_snapshot(holder, recycler, task), metrics)
        state, train_score = holder
        snapshot = self._create_snapshot([state], recycler, task)  # `evaluate` may modify the state.
        try:
            rng = create_rng(seed, Stream.EVALUATION, proposal.round)
            score, metrics = self._evaluate_state(state, proposal, rng)
        except BaseException:
            if isinstance(snapshot, StateFile):
                snapshot.path.unlink()
            raise
        return Outcome(score, snapshot, _merge_metrics(train_score, metrics))

    def run_round(self, state: Any, config: Config, seed: int, trial: Proposal | Record) -> list[Any]:
        """Call `init` or `on_copy` if `trial` requires it, then `train`, and return `[state, score]`."""
        rng, on_copy = create_rng(seed, Stream.TRAINING, trial.trial), self.user_functions["on_copy"]
        config_class = (
            _TrackedConfig if trial.trial == 0 and self.explored_names and on_copy is None else dict
        )
        init_config, train_config = config_class(config), config_class(config)
        if trial.parent is None:
            state = self.user_functions["init"](init_config, rng)
        if trial.copied_from is not None and on_copy is not None:
            state = on_copy(state, dict(config))
            if state is None:
                raise InvalidReturnError("on_copy must return the state")
        returned = self.user_functions["train"](state, train_config, rng)
        if isinstance(init_config, _TrackedConfig) and isinstance(train_config, _TrackedConfig):
            for name in sorted((init_config.read_keys - train_config.read_keys) & self.explored_names):
                logging.getLogger("fastopt.tune").warning(_UNUSED_VALUE_WARNING, name)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise InvalidReturnError(
                f"train must return the pair (state, score), not {reprlib.repr(returned)}"
            )
        return list(returned)

    def _load_state(self, snapshot: Snapshot | None) -> Any:
        return None if snapshot is None else deserialize_state(snapshot, self.definitions)

    def _evaluate_state(
        self, state: Any, proposal: Proposal, rng: np.random.Generator
    ) -> tuple[float, Metrics]:
        returned = self.user_functions["evaluate"](state, self._create_config(proposal), rng)
        return parse_score(returned, self.context.metric)


def _merge_metrics(train_score: object, metrics: Metrics) -> Metrics:
    """Add what `train` returned to the metrics of `evaluate`. Duplicate keys get the prefix "train_"."""
    if not isinstance(train_score, Mapping):
        train_score = {} if train_score is None else {"train": train_score}
    train_items = convert_metrics(train_score).items()
    return {f"train_{name}" if name in metrics else name: value for name, value in train_items} | metrics


class _TrackedConfig(dict[str, Any]):
    """A config that records which keys are read."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.read_keys: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read_keys.add(name)
        return super().__getitem__(name)

    def __getattribute__(self, name: str) -> Any:
        if name in ("get", "pop", "items", "values", "copy"):
            self.read_keys.update(self)
        return super().__getattribute__(name)

    def __iter__(self) -> Iterator[str]:
        # With this override, `**config` and `dict(config)` call `__getitem__`.
        return super().__iter__()

    def __reduce__(self) -> tuple[type, tuple[Config]]:
        return dict, (dict(self),)
