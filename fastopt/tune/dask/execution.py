"""A run whose main loop is in the caller's process and whose trials are on a Dask cluster."""

import sys

from ..execution import Execution
from ..runners.base import Runner
from ..storage.memory import TrialStorage
from .cluster import Cluster


def is_dask_client(executor: object) -> bool:
    return isinstance(executor, getattr(sys.modules.get("distributed"), "Client", ()))


class DaskExecution(Execution):
    def _check_executor(self) -> None:
        """A Dask client supports every option."""

    def _connect_cluster(self) -> Cluster:
        return Cluster(self._options.executor)

    def _create_runner(self, storage: TrialStorage) -> Runner:
        from .runner import DaskRunner

        return DaskRunner(self._function, storage, self._connect_cluster())
