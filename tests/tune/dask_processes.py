"""A real `dask scheduler` and `dask worker` processes, on loopback alone."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

import fastopt

# With a host for each listener, Dask seeks no outward route.
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Processes:
    def __init__(self, directory, **variables):
        self.directory, self.started, self.workers = Path(directory), [], []
        test_directory = Path(__file__).parent
        paths = os.pathsep.join(
            map(str, [Path(fastopt.__file__).parents[1], test_directory, test_directory.parent])
        )
        self.variables = (
            os.environ | {"PYTHONPATH": paths, "DASK_TEMPORARY_DIRECTORY": str(directory)} | variables
        )

    def __enter__(self):
        file = self.directory / "scheduler.json"
        self.scheduler = self._start_process("scheduler", "--port", "0", "--scheduler-file", file)
        while self.scheduler.poll() is None:
            with suppress(FileNotFoundError, ValueError):
                self.address = json.loads(file.read_text())["address"]
                return self
            time.sleep(0.05)
        raise RuntimeError((self.directory / "log").read_text())

    def add_worker(self, nanny=False):
        options = ["--nthreads", "1", "--memory-limit", "0", "--nanny" if nanny else "--no-nanny"]
        self.workers.append(self._start_process("worker", self.address, *options))

    def kill_worker(self, index):
        self._kill_process_tree(self.workers.pop(index))

    def _start_process(self, *arguments):
        command = [sys.executable, "-m", "dask", *map(str, arguments), *LOOPBACK]
        with open(self.directory / "log", "ab") as log:
            self.started.append(subprocess.Popen(command, env=self.variables, stdout=log, stderr=log))
        return self.started[-1]

    def _kill_process_tree(self, process):
        children = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        for target in [process, *children]:
            with suppress(psutil.NoSuchProcess):
                target.kill()
        process.wait()

    def __exit__(self, *_):
        for process in reversed(self.started):
            self._kill_process_tree(process)
