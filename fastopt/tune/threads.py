"""Limits the thread count of each trial, because BLAS rounds differently at each thread count."""

import sys
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

_VARIABLE_PREFIXES = ("FASTOPT", "OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR", "NUMBA")
_THREAD_LOCAL_APIS = {"openmp", "mkl"}

type _SavedLimits = list[tuple[Callable[[int], object], int]]  # Setters, and the counts to restore.

_lock = threading.Lock()
_saved_process_limits: list[_SavedLimits] = []


def get_thread_environment(threads: int | None) -> dict[str, str]:
    """Return the environment variables that limit a new process, including libraries that it loads later."""
    names = [*(f"{prefix}_NUM_THREADS" for prefix in _VARIABLE_PREFIXES), "VECLIB_MAXIMUM_THREADS"]
    return {} if threads is None else dict.fromkeys(names, str(threads))


class ThreadLimit:
    """A context manager that limits the loaded libraries to `threads` threads. None sets no limit."""

    def __init__(self, threads: int | None) -> None:
        self._threads = threads
        self._saved_thread_limits: _SavedLimits = []

    def __enter__(self) -> None:
        if self._threads is None:
            return
        with _lock:
            _saved_process_limits.append([])
            # Read every count first, because setting one library's count may set another's.
            counts = [(library, library.get_count()) for library in _find_libraries(len(sys.modules))]
            for library, count in counts:
                if count is not None and count != self._threads:
                    saved = (
                        self._saved_thread_limits if library.is_thread_local else _saved_process_limits[-1]
                    )
                    saved.append((library.set_count, count))
                    library.set_count(self._threads)

    def __exit__(self, *_: object) -> None:
        if self._threads is not None:
            # The last thread to exit restores the process-wide counts that the first thread saved.
            with _lock:
                for set_count, count in _saved_process_limits.pop() + self._saved_thread_limits:
                    set_count(count)


class _Library(NamedTuple):
    get_count: Callable[[], int | None]
    set_count: Callable[[int], object]
    is_thread_local: bool


@lru_cache(maxsize=1)
def _find_libraries(module_count: int) -> list[_Library]:
    """The search takes milliseconds, so it is repeated only when an import has changed `module_count`."""
    libraries = []
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "set_num_threads"):  # threadpoolctl does not find torch's MKL.
        libraries.append(_Library(torch.get_num_threads, torch.set_num_threads, False))
    if find_spec("threadpoolctl"):  # A run in one process requires only NumPy.
        from threadpoolctl import ThreadpoolController

        for controller in ThreadpoolController().lib_controllers:
            apis = {controller.internal_api, getattr(controller, "threading_layer", None)}
            set_count = partial(_set_thread_count, controller)
            libraries.append(_Library(controller.get_num_threads, set_count, bool(apis & _THREAD_LOCAL_APIS)))
    return libraries


def _set_thread_count(controller: Any, threads: int) -> None:
    # threadpoolctl 3.8 lets only the thread that first limited OpenBLAS change it, until that is cleared.
    clear_owner = getattr(controller, "clear_controlling_thread", lambda force: None)
    clear_owner(force=True)
    controller.set_num_threads(threads)
    clear_owner(force=True)
