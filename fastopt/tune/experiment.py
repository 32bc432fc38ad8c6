"""Connects a scheduler to its storage, behind an ask/tell interface that runs no trial itself."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fastopt._core.validation import check_integer

from .errors import DirectoryError
from .options import ValidatedOptions
from .record import Record, iterate_ancestors
from .result import Result, create_result
from .runners.outcome import Outcome
from .runners.trial_functions import Task
from .schedulers.base import Proposal, Scheduler
from .schedulers.race import find_leaders
from .seeds import MAX_SEED
from .storage.directory import DirectoryStorage
from .storage.memory import TrialStorage
from .storage.run_file import RunFile
from .storage.snapshots import deserialize_state
from .storage.source_checksums import compute_source_checksums


def open_storage(
    scheduler: Scheduler, seed: int | None, functions: Mapping[str, object], options: ValidatedOptions
) -> TrialStorage:
    """Return the storage for a run. `functions` has the user's functions by parameter name."""
    seed = None if seed is None else check_integer("seed", seed, 0, MAX_SEED)
    if options.directory is None:
        return TrialStorage(seed)
    space, settings = scheduler.space, scheduler.settings | {"metric": options.metric}
    if scheduler.method in ("pbt", "halving"):
        settings["evaluate"] = functions.get("evaluate") is not None
    is_replayable = space.has_json_configs and functions.get("on_copy") is None
    metadata = {"space": space.schema, "threads": options.threads, "replayable": is_replayable}
    run = RunFile(settings, compute_source_checksums({**functions, **scheduler.functions}, space), metadata)
    return DirectoryStorage(Path(options.directory), space, run, seed, options.allow_changed_code)


class RunningTrial(NamedTuple):
    proposal: Proposal
    start_time: float


class Experiment:
    """The state of a run: its finished trials, its running trials, and what the scheduler proposes next."""

    def __init__(self, scheduler: Scheduler, storage: TrialStorage) -> None:
        self.scheduler, self.storage = scheduler, storage
        self.running: dict[int, RunningTrial] = {}
        self._first_error: tuple[int, BaseException] | None = None  # Of the trials since the last success.
        try:
            try:
                self._resume()
            except DirectoryError:
                if not storage.roll_back():
                    raise
                self._resume()
        except BaseException:
            storage.close()
            raise

    def _resume(self) -> None:
        """Replace the descriptions in stored configs with the space's objects, and start the scheduler."""
        scheduler, storage = self.scheduler, self.storage
        codes = scheduler.get_stored_codes(storage)
        for trial in scheduler.get_trials_to_retry(storage):
            del storage.records[trial]
        for trial, record in storage.records.items():
            try:
                config = scheduler.space.decode(codes[trial])
            except LookupError, TypeError:
                raise DirectoryError(f"the history is damaged: trial {trial} is not in the space") from None
            storage.records[trial], storage.codes[trial] = replace(record, config=config), codes[trial]
        scheduler.start(storage)
        scheduler.released_states.clear()
        storage.keep_states(scheduler.state_reference_counts)

    def ask(self) -> Proposal | None:
        """Return a trial that can start now, and mark it as running."""
        if (proposal := self.scheduler.propose()) is not None:
            self.running[proposal.trial] = RunningTrial(proposal, time.time())
            if self.storage.is_persistent:
                self.storage.mark_started(self._create_running_record(proposal.trial), proposal.codes)
        return proposal

    def tell(self, trial: int, outcome: Outcome) -> Record:
        """Store the outcome of a running trial, and delete the states that are no longer needed."""
        scheduler, (proposal, start_time) = self.scheduler, self.running[trial]
        if outcome.started is None:  # No worker measured the trial.
            outcome.started, outcome.seconds = start_time, time.time() - start_time
        record = self._create_record(proposal, outcome)
        self.storage.add_trial(record, proposal.codes, outcome.snapshot)
        del self.running[trial]  # Only now, so that `tell` can be repeated after a full disk.
        if outcome.error is None:
            self._first_error = None
        elif self._first_error is None or trial < self._first_error[0]:
            self._first_error = trial, outcome.error
        scheduler.observe(record)
        for released in [trial, *scheduler.released_states]:
            if released not in scheduler.state_reference_counts:
                self.storage.release_state(released)
        scheduler.released_states.clear()
        self.storage.delete_released_states()
        return record

    def create_task(self, proposal: Proposal, in_place: bool = False) -> Task:
        """Attach the parent's state to `proposal`, or the lineage that recomputes a state that is gone.

        With `in_place`, the last trial to read a state takes it from the storage instead of copying it.
        """
        parent, storage = proposal.parent, self.storage
        if parent is None:
            return Task(proposal)
        if not storage.has_state(parent):
            ancestors = list(iterate_ancestors(storage.records, storage.records[parent]))
            return Task(proposal, lineage=tuple(map(self.recreate_proposal, reversed(ancestors))))
        # One state always stays, as the result of a run that is interrupted.
        if in_place and proposal.is_last_use and len(storage.snapshots) > 1:
            return Task(proposal, storage.snapshots.pop(parent), owns_snapshot=True)
        return Task(proposal, storage.get_snapshot(parent))

    def recreate_proposal(self, record: Record) -> Proposal:
        codes = self.storage.codes[record.trial]
        return Proposal(record.trial, record.member, record.round, codes, record.parent, record.copied_from)

    def get_leaders(self, count: int = 1) -> list[Record]:
        """Return up to `count` trials that could win now, best first."""
        scheduler, storage, records = self.scheduler, self.storage, self._get_records()
        if scheduler.method != "pbt":
            return find_leaders(scheduler.method, scheduler.sign, records, storage.race_scores, count)
        # A trial cannot win after an unfinished trial has taken its state.
        leaders = find_leaders(scheduler.method, scheduler.sign, records, storage.race_scores, len(records))
        return ([record for record in leaders if record.trial in storage.snapshots] or leaders)[:count]

    def raise_if_all_failed(self) -> None:
        """Raise the first error if every member's latest trial failed and the scheduler has no winner."""
        if self.scheduler.can_recover():
            return
        latest = {record.member: record for _, record in sorted(self._get_records().items())}
        if latest and all(record.score is None for record in latest.values()):
            _, error = self._first_error or (0, RuntimeError(next(iter(latest.values())).error))
            noun = "member" if self.scheduler.method == "pbt" else "trial"
            error.add_note(f"Every {noun} failed; this is the first error.")
            raise error

    def get_result(self, with_state: bool = True) -> Result:
        scheduler, storage = self.scheduler, self.storage
        winner, schema = next(iter(self.get_leaders()), None), scheduler.space.schema
        result = create_result(
            self._get_records(), winner, storage.race_scores, scheduler.mode, storage.seed, schema
        )
        result.method = scheduler.method
        result.running = list(map(self._create_running_record, self.running))
        if with_state and winner is not None and winner.trial in storage.snapshots:
            result.best_state = deserialize_state(storage.get_snapshot(winner.trial))
        return result

    def _get_records(self) -> dict[int, Record]:
        records, limit = self.storage.records, self.scheduler.trial_limit
        return records if limit is None else {trial: records[trial] for trial in records if trial < limit}

    def _create_running_record(self, trial: int) -> Record:
        proposal, start_time = self.running[trial]
        return self._create_record(proposal, Outcome(started=start_time))

    def _create_record(self, proposal: Proposal, outcome: Outcome) -> Record:
        return Record(
            trial=proposal.trial,
            member=proposal.member,
            round=proposal.round,
            config=self.scheduler.space.decode(proposal.codes),
            parent=proposal.parent,
            copied_from=proposal.copied_from,
            score=outcome.score,
            error=outcome.traceback,
            seconds=outcome.seconds,
            metrics=outcome.metrics,
            started=outcome.started,
        )
