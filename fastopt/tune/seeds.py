"""Random streams that depend only on the seed and an index, never on the order in which trials run."""

from enum import IntEnum

import numpy as np

MAX_SEED = 2**128  # Stored runs may have the 128-bit entropy of a `SeedSequence` as their seed.


class Stream(IntEnum):
    """The purpose of a random stream. Stored runs depend on these values."""

    DECISION = 0
    """Selects a trial's config and parent. The index is the trial."""
    TRAINING = 1
    """Is passed to `init` and `train`. The index is the trial."""
    EVALUATION = 2
    """Is passed to `evaluate`. The index is the round, so that all members get the same random numbers."""
    RACE = 3
    """Is passed to `evaluate` in the final race. The index is the heat."""


def create_rng(seed: int, stream: Stream, index: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(int(stream), index))))


def generate_seed() -> int:
    return int(np.random.default_rng().integers(2**53))  # Every JSON reader represents these exactly.
