"""The limit: how fast this machine can move the bytes of a step."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyximport

_build_directory = tempfile.TemporaryDirectory()
pyximport.install(build_dir=_build_directory.name)
from touch import touch  # noqa: E402

_pool = ThreadPoolExecutor()


def create_memory_pass(read_bytes, written_arrays, threads):
    """Return a function that reads one array, and reads and writes `written_arrays` more of that size."""
    arrays = [np.ones(read_bytes // 8, np.uint64) for _ in range(1 + written_arrays)]
    shares = list(zip(*(np.array_split(array, threads) for array in arrays), strict=True))

    def run():
        others = [_pool.submit(touch, share[0], share[1:]) for share in shares[1:]]
        touch(shares[0][0], shares[0][1:])
        for other in others:
            other.result()

    return run
