"""Fused gradient-descent optimizers for NumPy arrays on a CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastopt._compat import former_names as _former_names
from fastopt._core.containers import Attributes, Group
from fastopt._core.gradients import RowGrad
from fastopt._core.options import Options
from fastopt._core.products import ProductGrad
from fastopt._optimizer.groups import ParamGroup
from fastopt._optimizer.optimizer import Optimizer
from fastopt._runtime.config import show_config
from fastopt._runtime.threads import get_num_threads, set_num_threads
from fastopt._runtime.version import VERSION
from fastopt.rules import (
    ASGD,
    LAMB,
    LARS,
    RULES,
    SGD,
    SOAP,
    AdaBelief,
    AdaBound,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    AMSBound,
    AMSGrad,
    Lion,
    Momentum,
    Muon,
    NAdam,
    Nesterov,
    Prodigy,
    RAdam,
    RMSprop,
    Rprop,
    ScheduleFreeAdamW,
    ScheduleFreeSGD,
    define_rule,
)

if TYPE_CHECKING:
    from fastopt import dense as dense
    from fastopt import losses as losses
    from fastopt import nn as nn
    from fastopt._serialization.copying import clone, dumps, loads
    from fastopt._serialization.sharing import to_shared
    from fastopt.training import History, Split, fit, split

__version__ = VERSION

__all__ = [
    "ASGD",
    "LAMB",
    "LARS",
    "RULES",
    "SGD",
    "SOAP",
    "AMSBound",
    "AMSGrad",
    "AdaBelief",
    "AdaBound",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Attributes",
    "Group",
    "History",
    "Lion",
    "Momentum",
    "Muon",
    "NAdam",
    "Nesterov",
    "Optimizer",
    "Options",
    "ParamGroup",
    "Prodigy",
    "ProductGrad",
    "RAdam",
    "RMSprop",
    "RowGrad",
    "Rprop",
    "ScheduleFreeAdamW",
    "ScheduleFreeSGD",
    "Split",
    "clone",
    "define_rule",
    "dumps",
    "fit",
    "get_num_threads",
    "loads",
    "set_num_threads",
    "show_config",
    "split",
    "to_shared",
]

_LAZY_SUBMODULES = "dense", "losses", "nn", "schedules", "scipy", "sklearn", "torch", "tune"
_LAZY_NAMES = {
    "fastopt.training": ("History", "Split", "fit", "split"),
    "fastopt._serialization.copying": ("clone", "dumps", "loads"),
    "fastopt._serialization.sharing": ("to_shared",),
}
"""The public names that are imported on first use, to keep `import fastopt` fast."""


def _set_public_module() -> None:
    """Make pickles refer to `fastopt.<name>`, so that they stay valid when a definition moves."""
    for name in __all__:
        if callable(definition := globals().get(name)):
            definition.__module__ = __name__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _LAZY_SUBMODULES:
            return import_module(f"fastopt.{name}")
        for module_name, names in _LAZY_NAMES.items():
            if name in names:
                globals()[name] = definition = getattr(import_module(module_name), name)
                _set_public_module()
                return definition
        raise AttributeError(f"module 'fastopt' has no attribute {name!r}")


_set_public_module()
_former_names.register_former_modules()
