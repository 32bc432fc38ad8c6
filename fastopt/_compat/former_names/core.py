"""Former names that stored pickles of `core` objects refer to."""

FORMER_NAMES: dict[str, dict[str, str]] = {
    "fastopt.gradients": {"RowGrad": "fastopt:RowGrad"},
    "fastopt.optimizer": {"ParamGroup": "fastopt:ParamGroup"},
    "fastopt.tree": {"Group": "fastopt:Group"},
    "fastopt._core.optimizer": {
        "Optimizer": "fastopt:Optimizer",
        "ParamGroup": "fastopt:ParamGroup",
        "ParamGroups": "fastopt._optimizer.groups:ParamGroups",
    },
    "fastopt._persist.loading": {"Unmatched": "fastopt._serialization.matching:Unmatched"},
    "fastopt._persist.views": {"Overlap": "fastopt._compat.pickle_format_2:Overlap"},
    "fastopt._persist.sharing": {"copied": "fastopt._compat.pickle_format_2:load_shared_snapshot"},
}
