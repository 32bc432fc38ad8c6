"""Runs the kernels on torch's OpenMP threads, which would otherwise spin against a second thread pool."""

import ctypes

import torch

from fastopt._kernels.pool import fastopt_pool


def register_openmp_runtime() -> None:
    """Give the thread pool torch's OpenMP runtime, if that has the GNU interface."""
    # A symbol lookup through torch's extension module finds the runtime that torch is linked against.
    library = ctypes.CDLL(torch._C.__file__)
    if hasattr(library, "GOMP_parallel"):
        functions = library.GOMP_parallel, library.omp_get_thread_num
        fastopt_pool.set_openmp_runtime(
            *(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
        )
