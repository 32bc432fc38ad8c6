"""Former names that stored pickles of `sklearn` objects refer to."""

FORMER_NAMES: dict[str, dict[str, str]] = {
    "fastopt._adapters.sklearn.solver": {"Solver": "fastopt.sklearn._solver:Solver"}
}
