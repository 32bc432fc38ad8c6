"""Resolves the module paths in stored pickles whose modules no longer exist.

Pickle looks a module up in `sys.modules` first, so each former module gets a placeholder there.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from fastopt._compat.former_names import core, rules, sklearn, torch, tune

FORMER_NAMES = (
    core.FORMER_NAMES | rules.FORMER_NAMES | sklearn.FORMER_NAMES | torch.FORMER_NAMES | tune.FORMER_NAMES
)
"""Maps a former module and a name in it to the current `"module:name"`."""


class FormerModule(ModuleType):
    """Imports the current definition of each name on first access."""

    def __getattr__(self, name: str) -> Any:
        if name not in FORMER_NAMES[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, current_name = FORMER_NAMES[self.__name__][name].partition(":")
        return getattr(import_module(module), current_name)


def register_former_modules() -> None:
    sys.modules.update({name: FormerModule(name) for name in FORMER_NAMES})
