"""Lets threadpoolctl limit fastopt's threads, as scikit-learn and joblib expect of a native library."""

from threadpoolctl import LibController, register

from fastopt._kernels.pool import fastopt_pool
from fastopt._runtime.version import VERSION


class FastoptController(LibController):  # type: ignore[misc]
    user_api = internal_api = "fastopt"
    filename_prefixes = ("fastopt_pool",)

    def get_num_threads(self) -> int:
        return fastopt_pool.get_thread_limit()

    def set_num_threads(self, num_threads: int) -> None:
        fastopt_pool.set_thread_limit(max(1, min(num_threads, fastopt_pool.MAX_THREADS)))

    def get_version(self) -> str:
        return VERSION


register(FastoptController)
