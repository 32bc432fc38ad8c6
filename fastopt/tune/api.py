"""The four tuning methods, and the replay of a winner."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

from .dask.execution import DaskExecution, is_dask_client
from .dask.host import HostedExecution, RunHost
from .execution import Execution, TestFunction
from .options import RunOptions, ValidatedOptions
from .result import Result
from .runners.trial_functions import (
    Evaluate,
    Init,
    Objective,
    OnCopy,
    SearchTrial,
    Train,
    TrainingTrial,
    TrialFunction,
)
from .schedulers.base import Scheduler
from .schedulers.halving import HalvingScheduler
from .schedulers.pbt import ExploitOption, ExploreOption, PBTScheduler
from .schedulers.race import Race
from .schedulers.search import GridScheduler, RandomScheduler
from .space.configs import copy_config
from .space.search_space import SearchSpace
from .storage.snapshots import deserialize_state, serialize_state
from .threads import ThreadLimit
from .validation import Mode, check_callable

Spaces = Mapping[str, Any] | Sequence[Mapping[str, Any]]

_DEFAULT_RACE = Race()


def grid_search(
    objective: Objective,
    space: Spaces,
    *,
    mode: Mode,
    test: Callable[..., Any] | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Try every combination of hyperparameters, up to 10 million.

    `space` holds lists of options, `choice`, integer ranges and constants. It may be a list of such grids. On
    a `directory`, a wider grid runs only its new points. The other arguments, the result and the errors are
    those of [`random_search`][fastopt.tune.random_search].
    """
    scheduler = GridScheduler(SearchSpace(space), mode)
    return _run(scheduler, SearchTrial(objective), 0, None, _adapt_search_test(test), options)


def random_search(
    objective: Objective,
    space: Spaces,
    *,
    trials: int,
    mode: Mode,
    seed: int | None = 0,
    sampler: Any = None,
    initial_configs: Iterable[Mapping[str, Any]] | None = None,
    test: Callable[..., Any] | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Try configs that are sampled from `space` without replacement.

    Args:
        objective: `objective(config)` returns the score, or the pair `(model, score)`. The best trial's model
            is the result's `best_state`.
        space: A distribution, a list of options, a nested space or a constant for each hyperparameter.
        trials: The number of configs to try, up to 10 million. A smaller space is tried completely. With the
            same seed, a longer search starts with the configs of a shorter one.
        mode: "min" to minimize the score, or "max" to maximize it.
        seed: Determines every random draw. None generates a seed, or uses the one in `directory`.
        sampler: An Optuna sampler, which proposes configs based on earlier scores. It has its own seed.
        initial_configs: Configs to try first, which count towards `trials`. Missing values are sampled from
            the space. A `sampler` learns from their scores too.
        test: `test(config)` or `test(model, config)` is called once, on the winner, and returns
            `result.test_score`.
        **options: Workers, storage, time limits and more: see [`RunOptions`][fastopt.tune.RunOptions].

    Returns:
        The best trial, or the earliest of several that tie, with the whole history.

    Raises:
        DirectoryError: `directory` is in use, is damaged, or holds a different experiment.
        Exception: The first trial's error, if every trial failed. Any exception that ends a run, including
            `KeyboardInterrupt`, has the finished trials as its `result`.
    """
    scheduler = RandomScheduler(SearchSpace(space), mode, trials, sampler, initial_configs)
    return _run(scheduler, SearchTrial(objective), seed, None, _adapt_search_test(test), options)


def pbt(
    init: Init,
    train: Train,
    space: Mapping[str, Any],
    *,
    population: int = 20,
    rounds: int,
    mode: Mode,
    seed: int | None = 0,
    evaluate: Evaluate | None = None,
    race: Race | None = _DEFAULT_RACE,
    initial_configs: Iterable[Mapping[str, Any]] | None = None,
    exploit: ExploitOption = "truncation",
    explore: ExploreOption = "perturb",
    copy_config: bool = True,
    on_copy: OnCopy | None = None,
    asynchronous: bool = False,
    test: TestFunction | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Train a population of models while tuning their hyperparameters (Jaderberg et al. 2017).

    After each round, the worst members copy the state and hyperparameters of the best (exploit), and then
    change those hyperparameters (explore). A member whose trial fails copies one of the best.

    Args:
        init: `init(config, rng)` returns a new state: anything picklable, such as a model and its optimizer.
        train: `train(state, config, rng)` trains for one round and returns `(state, score)`. It must apply
            `config` on every call, and should take all its randomness from `rng`.
        space: A distribution, a list of options, a nested space or a constant for each hyperparameter.
        population: The number of members, up to 100,000.
        rounds: The number of times that each member trains.
        mode: "min" to minimize the score, or "max" to maximize it.
        seed: Determines every random draw. None generates a seed, or uses the one in `directory`.
        evaluate: `evaluate(state, config, rng)` returns the score that ranks the members after each round.
            The score of `train` may then be None. Changes that `evaluate` makes to the state are discarded.
        race: With `evaluate`, how the leaders are scored again before the winner is chosen. None skips that.
        initial_configs: Configs for the first members. Missing values are sampled from the space.
        exploit: `Truncation`, `Tournament`, `TTest` or `MultiFrequency`, as an object or by its name in lower
            case; or a function `(record, ranking, rng)` that returns the record to copy, or None. With None,
            members train independently.
        explore: `Perturb` or `PB2`, likewise; or a function `(config, space, rng)` that returns the values to
            change, where nested names are dotted. With None, a copied config is not changed.
        copy_config: If False, a member copies only the state and explores from its own hyperparameters.
        on_copy: `on_copy(state, config)` returns the state to train instead of one that was just copied. Use
            it to keep the weights but start a new optimizer.
        asynchronous: Let each member continue without waiting for the rest of its round. Results then depend
            on timing, but `replay` stays exact.
        test: `test(state, config)` is called once, on a copy of the winner, and returns `result.test_score`.
        **options: Workers, storage, time limits and more: see [`RunOptions`][fastopt.tune.RunOptions].

    Returns:
        The best member after the last round, with the whole history.

    Raises:
        DirectoryError: `directory` is in use, is damaged, or holds a different experiment.
        Exception: The first error, if every member fails its first round or keeps failing. Any exception that
            ends a run, including `KeyboardInterrupt`, has the finished trials as its `result`.
    """
    scheduler = PBTScheduler(
        SearchSpace(space),
        mode,
        population,
        rounds,
        initial_configs,
        exploit,
        explore,
        copy_config,
        asynchronous,
    )
    function = TrainingTrial(init, train, on_copy, evaluate)
    if exploit is not None and explore is not None and rounds > 1:
        function.explored_names = scheduler.space.get_explorable_names()
    return _run(scheduler, function, seed, race, test, options)


def halving(
    init: Init,
    train: Train,
    space: Mapping[str, Any],
    *,
    trials: int,
    rounds: int,
    mode: Mode,
    seed: int | None = 0,
    reduction: int = 3,
    min_rounds: int = 1,
    sampler: Any = None,
    initial_configs: Iterable[Mapping[str, Any]] | None = None,
    evaluate: Evaluate | None = None,
    race: Race | None = _DEFAULT_RACE,
    test: TestFunction | None = None,
    **options: Unpack[RunOptions],
) -> Result:
    """Train many configs briefly, and only the best ones for long: ASHA (Li et al. 2020).

    Configs pause at rungs, by default after 1, 3, 9, ... rounds. A config is promoted to the next rung once
    it is in the best third of those that have reached its rung. No worker waits for a rung to fill, yet a
    seed gives the same result on any number of workers. The other arguments are those of
    [`pbt`][fastopt.tune.pbt].

    Args:
        trials: The number of configs to try. The history has one record for each round of each config.
        rounds: The number of rounds that the best configs train.
        reduction: One in this many configs is promoted from a rung, and trains this many times as long.
        min_rounds: The number of rounds before the first rung. Raise it if early scores are uninformative.
        sampler: An Optuna sampler, which learns from the score at which each config first pauses. It has its
            own seed, and on several workers its draws depend on timing.
        initial_configs: Configs to try first, as in [`random_search`][fastopt.tune.random_search].

    Returns:
        The best of the configs that trained for all rounds, with the whole history.
    """
    scheduler = HalvingScheduler(
        SearchSpace(space), mode, trials, rounds, reduction, min_rounds, sampler, initial_configs
    )
    return _run(scheduler, TrainingTrial(init, train, None, evaluate), seed, race, test, options)


def replay(init: Init, train: Train, result: Result) -> Any:
    """Train one model from scratch along the winner's schedule, with the same random streams.

    Args:
        init: As passed to `pbt`.
        train: As passed to `pbt`, or a variant, for example one that trains on more data.
        result: What `pbt`, `halving`, `load` or `Controller.result` returned.

    Returns:
        The final state. With the same functions and machine, it equals `result.best_state` bit for bit.
    """
    if not result.replayable:
        raise ValueError(
            "this result was loaded without the objects in its space or its on_copy. Repeat the call that "
            "created the run, which opens its directory, and replay that result."
        )
    function, state = TrainingTrial(init, train, result.on_copy, None), None
    for record in result.lineage:
        config = copy_config(record.config, result.space)
        with ThreadLimit(result.threads):
            state = deserialize_state(
                serialize_state(function.run_round(state, config, result.seed, record)[0])
            )
    return state


def _run(
    scheduler: Scheduler,
    function: TrialFunction,
    seed: int | None,
    race: Race | None,
    test: TestFunction | None,
    options: RunOptions,
) -> Result:
    if test is not None:
        check_callable("test", test, "state", "config")
    if not isinstance(race, Race | None):
        raise TypeError(f"race must be a tune.Race or None, not {race!r}")
    if function.user_functions.get("evaluate") is None:
        race = None
    execution_class = Execution
    if isinstance(options.get("executor"), RunHost):
        execution_class = HostedExecution
    elif is_dask_client(options.get("executor")):
        execution_class = DaskExecution
    return execution_class(ValidatedOptions(options), scheduler, function).run(seed, race, test)


def _adapt_search_test(test: Callable[..., Any] | None) -> TestFunction | None:
    """Convert `test(config)` to the form `test(model, config)`."""
    if test is None:
        return None
    try:
        check_callable("test", test, "config")
    except TypeError:
        check_callable("test", test, "model", "config")
        return test
    return lambda model, config: test(config)
