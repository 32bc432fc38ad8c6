"""`show_config`: the versions and settings in use."""

import sys

import numpy as np

from fastopt import _kernels
from fastopt._kernels.common.cpu import supported_levels
from fastopt._runtime.threads import get_num_threads
from fastopt._runtime.version import VERSION


def show_config() -> None:
    """Print the versions, the SIMD level and the thread count, for example for a bug report."""
    import platform

    print(f"fastopt {VERSION}, NumPy {np.__version__}, Python {sys.version.split()[0]}")
    print(f"platform: {platform.platform()}")
    print(f"SIMD level: {_kernels.level} (this machine runs {', '.join(supported_levels())})")
    print(f"threads: {get_num_threads()}")
