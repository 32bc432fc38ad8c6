"""The compiled kernels, and the selection of their SIMD level."""

import os
from functools import cache
from importlib import import_module
from types import ModuleType

from fastopt._kernels.common.cpu import supported_levels


def _select_level() -> str:
    levels = supported_levels()
    requested = os.environ.get("FASTOPT_SIMD", "").strip().lower() or levels[-1]
    if requested not in levels:
        raise ValueError(f"FASTOPT_SIMD is {requested!r}, but this machine can run only {', '.join(levels)}")
    return requested


level = _select_level()


def load(family: str, simd_level: str | None = None) -> ModuleType:
    """Import a kernel family's module for a SIMD level. A wider level's module may crash on import."""
    return _import(f"{__name__}.{family}.{family}_{simd_level or level}")


_import = cache(import_module)
