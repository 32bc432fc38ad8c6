"""Reads the `define_rule` classes that release bc01ceb pickled by value, as in tuning directories.

Such a class has that release's constructor, and has its validators under a name that is no longer read.
"""

VALIDATORS_ATTRIBUTE = "_checks"


def get_former_defaults(rule: type) -> dict[str, float] | None:
    """Return the hyperparameter defaults of a class that needs to be declared again, and otherwise None."""
    attributes = vars(rule)
    if VALIDATORS_ATTRIBUTE not in attributes:
        return None
    return {
        name: default for name, default in attributes["_defaults"].items() if name in attributes["_inputs"]
    }
