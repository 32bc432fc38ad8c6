"""The main loop of every tuning method: run the trials, race the leaders, and test the winner."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import closing, suppress
from typing import Any

from fastopt._runtime.callbacks import is_stop_request

from .errors import InvalidReturnError, NonFiniteScoreError, StateLostError
from .experiment import Experiment, open_storage
from .options import ValidatedOptions
from .progress import logger, track_progress
from .result import Result
from .resume_check import check_stored_score
from .runners.base import Runner
from .runners.executor import ExecutorRunner
from .runners.in_process import InProcessRunner
from .runners.outcome import create_failure
from .runners.trial_functions import RunContext, TrialFunction
from .schedulers.base import Scheduler
from .schedulers.race import Race
from .space.configs import Config, copy_config
from .storage.memory import TrialStorage
from .storage.snapshots import deserialize_state, serialize_state
from .threads import ThreadLimit

TestFunction = Callable[[Any, Config], Any]


class Execution:
    """One call of a tuning method, in this process, on local workers or on an executor."""

    _fetches_best_state = True

    def __init__(self, options: ValidatedOptions, scheduler: Scheduler, function: TrialFunction) -> None:
        self._options, self._scheduler, self._function = options, scheduler, function
        self.stopped_by: str | None = None
        self._check_executor()

    def run(self, seed: int | None, race: Race | None, test: TestFunction | None) -> Result:
        options = self._options
        self._deadline = time.monotonic() + options.timeout
        self.experiment = experiment = Experiment(self._scheduler, self._open_storage(seed))
        self._function.context = RunContext(
            self._scheduler.space,
            experiment.storage.seed,
            options.metric,
            options.threads,
            options.trial_timeout,
        )
        with closing(experiment.storage):
            try:
                with self._create_runner(experiment.storage) as runner:
                    if not options.allow_changed_code:
                        check_stored_score(experiment, runner)
                    self._run_trials(runner)
                    experiment.raise_if_all_failed()
                    if race is not None:
                        self._run_race(runner, race)
                experiment.storage.commit()
                result = self.get_result(self._fetches_best_state)
                if test is not None and result.lineage:
                    result.test_score, result.test_error = self._run_test(test, result)
                    if result.test_error is not None:
                        logger.error(
                            "The test function failed, so test_score is None:\n%s", result.test_error
                        )
            except BaseException as error:
                self._attach_result(error)
                raise
        return result

    def get_result(self, with_state: bool) -> Result:
        result = self.experiment.get_result(with_state)
        result.threads, result.on_copy = self._options.threads, self._function.user_functions.get("on_copy")
        result.stopped_by = self.stopped_by
        return result

    def _check_executor(self) -> None:
        if not isinstance(executor := self._options.executor, Executor | None):
            actual = type(executor).__name__
            raise TypeError(f"executor must be a concurrent.futures.Executor or a Dask Client, not {actual}")
        if executor is not None and self._options.trial_timeout < math.inf:
            raise ValueError("an executor cannot stop a trial: trial_timeout needs workers= or a Dask Client")

    def _open_storage(self, seed: int | None) -> TrialStorage:
        return open_storage(self._scheduler, seed, self._function.user_functions, self._options)

    def _create_runner(self, storage: TrialStorage) -> Runner:
        options = self._options
        if options.executor is not None:
            return ExecutorRunner(self._function, options.executor)
        if options.workers is None and options.trial_timeout == math.inf:
            return InProcessRunner(self._function, storage)
        from .runners.local_workers import LocalWorkerRunner  # `multiprocessing` is slow to import.

        return LocalWorkerRunner(self._function, storage, options.workers or 1)

    def _run_trials(self, runner: Runner) -> None:
        experiment, scheduler, callbacks = self.experiment, self._scheduler, self._options.callbacks
        running = experiment.running
        # A worker can start its next trial while the last one is stored, unless that one affects the next.
        starts_early = not (scheduler.is_adaptive or callbacks or isinstance(runner, InProcessRunner))
        has_numeric_score = bool(experiment.storage.records)

        def start_trials(extra_count: int = 0) -> None:
            limit = extra_count + (runner.concurrency if scheduler.has_sampler else runner.capacity)
            while len(running) < limit and not self.stopped_by and (proposal := experiment.ask()):
                runner.submit(proposal.trial, experiment.create_task(proposal, runner.trains_in_place))

        with track_progress(scheduler, self._options.progress) as report_trial:
            start_trials()
            while running:
                trial, outcome = runner.wait_for_outcome()
                if time.monotonic() >= self._deadline:
                    self.stopped_by = self.stopped_by or "timeout"
                if outcome is not None and isinstance(outcome.error, StateLostError):
                    proposal = running[trial].proposal
                    if proposal.parent is not None:
                        experiment.storage.mark_state_lost(proposal.parent)
                    runner.submit(trial, experiment.create_task(proposal))
                elif outcome is not None:
                    if starts_early:
                        start_trials(extra_count=1)
                    record = experiment.tell(trial, outcome)
                    has_numeric_score |= isinstance(outcome.error, NonFiniteScoreError | None)
                    if isinstance(outcome.error, InvalidReturnError) and not has_numeric_score:
                        raise outcome.error
                    report_trial(record)
                    for callback in callbacks:
                        if is_stop_request(callback(record)):
                            self.stopped_by = self.stopped_by or "callback"
                del outcome  # The next trial may need this memory.
                for trial in runner.cancel_queued() if self.stopped_by else ():
                    del running[trial]
                start_trials()

    def _run_race(self, runner: Runner, race: Race) -> None:
        experiment, storage = self.experiment, self.experiment.storage
        finalists = experiment.get_leaders(race.finalists)
        if self._scheduler.method == "halving":
            finalists = [record for record in finalists if record.round == finalists[0].round]
        queue = [
            record for record in finalists if len(storage.race_scores.get(record.trial, ())) != race.heats
        ]
        running_count = 0
        while queue or running_count:
            while queue and running_count < runner.capacity:
                record = queue.pop(0)
                proposal = experiment.recreate_proposal(record)._replace(parent=record.trial)
                runner.submit(record.trial, experiment.create_task(proposal)._replace(heats=race.heats))
                running_count += 1
            trial, outcome = runner.wait_for_outcome()
            if outcome is None:
                continue
            running_count -= 1
            if isinstance(outcome.error, StateLostError):
                storage.mark_state_lost(trial)
                queue.append(storage.records[trial])
            elif outcome.error is None:
                storage.add_race_scores(trial, outcome.metrics["scores"])
            else:
                logger.warning(
                    "Trial %d failed in the final race and is excluded:\n%s", trial, outcome.traceback
                )

    def _run_test(self, test: TestFunction, result: Result) -> tuple[Any, str | None]:
        config = copy_config(result.best_config, result.space)
        return call_test(
            test, lambda: deserialize_state(serialize_state(result.best_state)), config, result.threads
        )

    def _attach_result(self, error: BaseException) -> None:
        """Put the finished trials on the exception that ends the run, with the best state if it loads."""
        self.stopped_by = "error" if isinstance(error, Exception) else "interrupt"
        with suppress(Exception):
            error.result = result = self.get_result(with_state=False)  # type: ignore[attr-defined]
            if result.lineage:
                error.add_note(
                    f"The leader so far has {result.best_score} with {result.best_config}. All finished "
                    "trials are in this exception's `result`, which is sys.last_value.result at a prompt."
                )
                error.result = self.get_result(self._fetches_best_state)  # type: ignore[attr-defined]
        if isinstance(error, KeyboardInterrupt) and self._options.directory is not None:
            error.add_note(
                f"Finished trials are saved in {self._options.directory}. Run the same call again to resume."
            )


def call_test(
    test: TestFunction, load_state: Callable[[], object], config: Config, threads: int | None
) -> tuple[Any, str | None]:
    """Return the test score and the traceback. An error in `test` must not discard the whole run."""
    try:
        with ThreadLimit(threads):
            return test(load_state(), config), None
    except Exception as error:
        return None, create_failure(error).traceback
