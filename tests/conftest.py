import gc

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import fastopt
from fastopt import _kernels
from fastopt._kernels.common.cpu import supported_levels

# The same examples on every run, and no deadline that a busy machine could miss.
REPEATABLE = settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.register_profile("repeatable", REPEATABLE)
settings.register_profile("thorough", REPEATABLE, derandomize=False, max_examples=2000)
settings.load_profile("repeatable")


@pytest.fixture(params=supported_levels())
def simd_level(request, monkeypatch):
    """Run the test once for each SIMD level that this machine has."""
    monkeypatch.setattr(_kernels, "level", request.param)
    return request.param


@pytest.fixture
def set_threads():
    """`fastopt.set_num_threads`, undone after the test."""
    before = fastopt.get_num_threads()
    yield fastopt.set_num_threads
    fastopt.set_num_threads(before)


@pytest.fixture
def no_collection():
    """For tests that raise in every call: the collector's callbacks run at any time and swallow errors."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def rng():
    return np.random.default_rng(0)
