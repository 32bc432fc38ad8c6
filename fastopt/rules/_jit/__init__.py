"""The Numba compiler behind `define_rule`. Importing this package imports Numba."""

from fastopt._runtime.extras import require_extra

with require_extra("jit"):
    from fastopt.rules._jit.block import compile_formula

__all__ = ["compile_formula"]
