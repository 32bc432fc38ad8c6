"""Former names that stored pickles of `rules` objects refer to."""

from fastopt._compat.former_names import core

FORMER_NAMES: dict[str, dict[str, str]] = {
    # A `define_rule` class that was pickled by value includes its descriptors and validators.
    "fastopt._core.optimizer": {
        **core.FORMER_NAMES["fastopt._core.optimizer"],
        "_Hyperparameter": "fastopt._optimizer.groups:HyperparameterDescriptor",
    },
    "fastopt._core.checks": {
        "number": "fastopt._core.validation:check_number",
        "flag": "fastopt._core.validation:check_bool",
        "interval": "fastopt._core.validation:check_bounds",
        "factors": "fastopt._core.validation:check_lr_scale",
        "learning_rate": "fastopt._core.validation:check_lr",
    },
}
