"""The caller's memory and traffic while two Dask workers on loopback train a population of large states."""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from distributed import Client
from distributed.comm import tcp

from fastopt import tune

sys.path.append(str(Path(__file__).parents[1] / "tests/tune"))
from dask_processes import Processes


def count_traffic():
    """Return a list that gets the size of each message that this process sends or receives."""
    sizes, to_frames, from_frames = [], tcp.to_frames, tcp.from_frames

    async def send_frames(*arguments, **options):
        frames = await to_frames(*arguments, **options)
        sizes.append(sum(memoryview(frame).nbytes for frame in frames))
        return frames

    async def receive_frames(frames, **options):
        sizes.append(sum(memoryview(frame).nbytes for frame in frames))
        return await from_frames(frames, **options)

    tcp.to_frames, tcp.from_frames = send_frames, receive_frames
    return sizes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--population", type=int, default=40)
    parser.add_argument("--megabytes", type=int, default=100, help="of a state; the workers hold two of each")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    sizes, elements, usage_reports = count_traffic(), args.megabytes * 250_000, []

    def train(weights, config, rng):
        weights += config["lr"]
        return weights, weights[0]

    def format_usage():
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return f"peak {peak / 1e6:.0f} MB, traffic {sum(sizes) / 1e6:.1f} MB"

    with (
        tempfile.TemporaryDirectory() as directory,
        Processes(directory) as cluster,
        Client(cluster.address) as client,
    ):
        for _ in range(2):
            cluster.add_worker()
        client.wait_for_workers(2)
        start = time.perf_counter()
        result = tune.pbt(
            lambda config, rng: np.zeros(elements, np.float32),
            train,
            {"lr": tune.uniform(0, 1)},
            population=args.population,
            rounds=args.rounds,
            mode="max",
            executor=client,
            callbacks=[lambda record: usage_reports.append(format_usage())],
        )
        seconds = time.perf_counter() - start
        print(f"{len(result.history)} trials in {seconds:.1f} s, {len(result.failures)} failed")
        print(
            f"The caller after the last trial: {usage_reports[-1]}\nWith the winner's state: {format_usage()}"
        )


if __name__ == "__main__":
    main()
