"""Samples the configs of random search and halving, from their priors or with an Optuna sampler."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from fastopt._runtime.extras import require_extra

from ..seeds import Stream, create_rng
from ..space.distributions import ATOMIC_TYPES, Choice, Distribution, LogRandInt, LogUniform, RandInt, Uniform
from ..space.search_space import Codes, SearchSpace
from ..validation import Mode
from .initial_configs import InitialConfigs, describe_initial_configs, encode_initial_configs

_MAX_SUGGESTIONS = 8  # After this many duplicates from Optuna, a config is sampled from the priors.
_MAX_COMPLETIONS = 100  # After this many duplicate completions, an initial config is allowed to repeat.


def _check_sampler(sampler: object) -> str | None:
    """Check the argument `sampler`, and return the name that identifies it in a directory."""
    if sampler is None:
        return None
    with require_extra("optuna"):
        from optuna.samplers import BaseSampler

    if not isinstance(sampler, BaseSampler):
        raise TypeError(f"sampler must be an Optuna sampler, such as TPESampler(seed=0), not {sampler!r}")
    return type(sampler).__name__


class SamplerFactory:
    """Validates the arguments that determine the configs. Each start of a scheduler needs a new sampler."""

    def __init__(
        self, space: SearchSpace, mode: Mode, trials: int, sampler: object, initial_configs: InitialConfigs
    ) -> None:
        self._space, self._mode, self._optuna_sampler = space, mode, sampler
        self._initial_codes = encode_initial_configs(space, initial_configs, "trials", trials)
        self.settings: dict[str, object] = {"sampler": _check_sampler(sampler)}
        if self._initial_codes:  # Directories that predate this argument lack the key, and must still match.
            self.settings["initial_configs"] = describe_initial_configs(space, self._initial_codes)

    def create_sampler(self, seed: int) -> PriorSampler:
        if self._optuna_sampler is None:
            return PriorSampler(self._space, seed, self._initial_codes)
        return OptunaAdapter(self._space, seed, self._initial_codes, self._mode, self._optuna_sampler)


class PriorSampler:
    """Samples a config for each member in order, without replacement.

    The first members complete `initial_codes`, which may be partial.
    """

    def __init__(self, space: SearchSpace, seed: int, initial_codes: list[Codes]) -> None:
        self._space, self._seed, self._initial_codes = space, seed, initial_codes
        self._config_count = space.count_configs()
        self._can_repeat = space.count_configs(continuous_size=0) > 0
        self._continuous_names = {name for name, leaf in space.distributions.items() if leaf.size == math.inf}
        self._members_by_config: dict[frozenset[object], int] = {}

    def ask(self, member: int, stored_codes: Codes | None) -> Codes | None:
        """Return `stored_codes` from an earlier call, or else a new config, or None if none is left."""
        codes = stored_codes
        if codes is None and member < len(self._initial_codes):
            codes = self._complete_initial_codes(member)
        elif codes is None:
            if len(self._members_by_config) >= self._config_count:
                return None
            rng = create_rng(self._seed, Stream.DECISION, member)
            codes = self._space.sample_codes(rng)
            while self._get_config_key(codes) in self._members_by_config:
                codes = self._space.sample_codes(rng)
        if (key := self._get_config_key(codes)) is not None:
            self._members_by_config.setdefault(key, member)
        return codes

    def tell(self, member: int, score: float | None) -> None:
        """Report the score of a member's config, or None for a failure."""

    def _complete_initial_codes(self, member: int) -> Codes:
        rng = create_rng(self._seed, Stream.DECISION, member)
        for _ in range(_MAX_COMPLETIONS):
            codes = self._space.sample_codes(rng, self._initial_codes[member])
            if self._get_config_key(codes) not in self._members_by_config:
                break
        return codes

    def _get_config_key(self, codes: Codes) -> frozenset[object] | None:
        """Return None for a config with a continuous value, which is never sampled twice."""
        return (
            frozenset(codes.items())
            if self._can_repeat and self._continuous_names.isdisjoint(codes)
            else None
        )


class OptunaAdapter(PriorSampler):
    """Keeps an in-memory study for an Optuna sampler. A resumed run replays its trials into a new study."""

    def __init__(
        self, space: SearchSpace, seed: int, initial_codes: list[Codes], mode: Mode, sampler: Any
    ) -> None:
        super().__init__(space, seed, initial_codes)
        import optuna

        self._optuna, self._sampler = optuna, sampler
        self._optuna_distributions = {
            name: self._convert_distribution(name, distribution)
            for name, distribution in space.distributions.items()
            if not (isinstance(distribution, Choice) and distribution.size == 1)
        }
        storage = optuna.storages.InMemoryStorage()
        storage.create_new_study([optuna.study.StudyDirection[f"{mode.upper()}IMIZE"]], "fastopt")
        self._study = optuna.load_study(study_name="fastopt", storage=storage, sampler=sampler)
        # An exhausted sampler calls `Study.stop`, which raises outside `Study.optimize`.
        self._study.stop = self._mark_exhausted  # type: ignore[method-assign]
        self._pending: dict[int, optuna.Trial | Codes | None] = {}  # By member. Codes bypassed the study.
        self._scores: dict[int, float | None] = {}  # By member.
        self._is_exhausted, self._reproduces_stored_configs = False, True

    def ask(self, member: int, stored_codes: Codes | None) -> Codes | None:
        if member < len(self._initial_codes):
            self._pending[member] = initial_codes = super().ask(member, stored_codes)
            return initial_codes
        if stored_codes is None and (
            self._is_exhausted or len(self._members_by_config) >= self._config_count
        ):
            return None
        for _ in range(_MAX_SUGGESTIONS if stored_codes is None or self._reproduces_stored_configs else 0):
            trial = self._study.ask()
            codes = self._space.select_codes(partial(self._suggest_code, trial))
            if (key := self._get_config_key(codes)) is not None and key in self._members_by_config:
                self._finish_trial(trial, self._scores.get(self._members_by_config[key]))
            elif stored_codes in (None, codes):
                self._pending[member] = trial
                return super().ask(member, codes)
            else:
                # The sampler has no seed, or saw the scores in another order. A new seed keeps it from
                # suggesting the stored configs again.
                self._reproduces_stored_configs = False
                self._finish_trial(trial, None)
                self._sampler.reseed_rng()
                break
        self._pending[member] = fallback_codes = super().ask(member, stored_codes)
        return fallback_codes

    def tell(self, member: int, score: float | None) -> None:
        if (pending := self._pending.pop(member, None)) is None:
            return
        self._scores[member] = score
        if not isinstance(pending, dict):
            self._finish_trial(pending, score)
        elif score is not None:
            active = {name: value for name, value in self._optuna_distributions.items() if name in pending}
            params = {
                name: distribution.to_external_repr(pending[name]) for name, distribution in active.items()
            }
            self._study.add_trial(self._optuna.create_trial(params=params, distributions=active, value=score))

    def _finish_trial(self, trial: Any, score: float | None) -> None:
        self._study.tell(trial, score, self._optuna.trial.TrialState.FAIL if score is None else None)

    def _mark_exhausted(self) -> None:
        self._is_exhausted = True

    def _convert_distribution(self, name: str, distribution: Distribution) -> Any:
        """Return the Optuna distribution whose internal representation equals the codes."""
        module = self._optuna.distributions
        if isinstance(distribution, Choice):
            return module.CategoricalDistribution(_create_labels(distribution.options))
        is_log = isinstance(distribution, LogRandInt | LogUniform)
        if isinstance(distribution, RandInt):
            return module.IntDistribution(int(distribution.low), int(distribution.high), log=is_log)
        if isinstance(distribution, Uniform):
            return module.FloatDistribution(distribution.low, distribution.high, log=is_log)
        raise TypeError(f"an Optuna sampler cannot sample space[{name!r}] = {distribution!r}")

    def _suggest_code(self, trial: Any, name: str, distribution: Distribution) -> Any:
        if (converted := self._optuna_distributions.get(name)) is None:
            return 0  # The index of the only option.
        if isinstance(distribution, Choice):
            index = int(converted.to_internal_repr(trial.suggest_categorical(name, converted.choices)))
            return distribution.encode(name, distribution.options[index])
        suggest = trial.suggest_int if isinstance(distribution, RandInt) else trial.suggest_float
        return distribution.encode(name, suggest(name, converted.low, converted.high, log=converted.log))


class _OptionLabel(str):
    """The label of an option such as a tuple, which Optuna could not store or copy.

    It also equals the option, because `GridSampler` and `PartialFixedSampler` name options by value.
    """

    option: object

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str) and str.__eq__(self, other):
            return True
        try:
            return not isinstance(other, _OptionLabel) and bool(other is self.option or other == self.option)
        except ValueError, RuntimeError:  # An array or tensor of several elements has no truth value.
            return False

    __hash__ = str.__hash__

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _create_labels(options: Sequence[object]) -> Sequence[Any]:
    """Return the `choices` of the Optuna distribution that represents `options`."""
    if all(type(option) in ATOMIC_TYPES for option in options) and len(set(options)) == len(options):
        return options
    labels = [_OptionLabel(f"<option {index}>") for index in range(len(options))]
    for label, option in zip(labels, options, strict=True):
        label.option = option
    return labels
