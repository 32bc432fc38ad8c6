"""A cheap checksum by which a resumed run recognizes the parameters that the previous run ended with."""

import zlib

from fastopt._optimizer.interface import get_state
from fastopt._optimizer.optimizer import Optimizer

# Pickled histories contain checksums, so the sampling and the hash must not change.
_MAX_SAMPLES_PER_ARRAY = 61


def compute_params_checksum(optimizer: Optimizer) -> int:
    """Return the sum of the CRC-32s of evenly spaced elements of each parameter."""
    state = get_state(optimizer)
    with state.lock:
        state.sync_replaced_params()
        samples = (param.flat[:: param.size // _MAX_SAMPLES_PER_ARRAY + 1] for param in state.tree.arrays)
        return sum(zlib.crc32(sample.tobytes()) for sample in samples)
