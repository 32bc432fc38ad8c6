"""Former names that stored pickles of `tune` objects refer to."""


def _map_names(module: str, *names: str) -> dict[str, str]:
    return {name: f"{module}:{name}" for name in names}


_DISTRIBUTIONS = _map_names(
    "fastopt.tune.space.distributions",
    *("Distribution", "Choice", "Constant", "LogRandInt", "LogUniform", "RandInt", "Uniform"),
    *("choice", "lograndint", "loguniform", "randint", "uniform"),
)

FORMER_NAMES: dict[str, dict[str, str]] = {
    "fastopt.tune.distributions": _DISTRIBUTIONS,
    "fastopt.tune.exploit": _map_names("fastopt.tune", "Ranking", "Tournament", "Truncation", "TTest"),
    "fastopt.tune.explore": _map_names("fastopt.tune", "Perturb"),
    "fastopt.tune.population": _map_names("fastopt.tune", "halving", "pbt", "replay"),
    "fastopt.tune.search": _map_names("fastopt.tune", "grid_search", "random_search"),
    "fastopt.tune._format": _map_names("fastopt.tune", "DirectoryError"),
    "fastopt.tune._run.execution": _map_names("fastopt.tune", "RunOptions"),
    "fastopt.tune._scores": {
        "BadReturn": "fastopt.tune.errors:InvalidReturnError",
        "NotFinite": "fastopt.tune.errors:NonFiniteScoreError",
    },
    "fastopt.tune._space.distributions": _DISTRIBUTIONS,
    "fastopt.tune._space.entries": _map_names("fastopt.tune", "fixed"),
    "fastopt.tune._store.format": _map_names("fastopt.tune", "DirectoryError"),
    "fastopt.tune._store.snapshot": {"StateLost": "fastopt.tune.errors:StateLostError"},
}
