"""Fixtures for the tests of `fuse_linear` and `optimize_model`."""

import pytest


@pytest.fixture
def no_size_thresholds(monkeypatch):
    """Fuse layers of any size, and convert 16-bit weights in several blocks."""
    for name in (
        "embedding.MIN_WEIGHT_COUNT",
        "linear.MIN_WEIGHT_COUNT",
        "attention.MIN_SCORE_COUNT",
        "dropout.MIN_ELEMENT_COUNT",
    ):
        monkeypatch.setattr(f"fastopt.torch._fusion.{name}", 0)
    monkeypatch.setattr("fastopt.torch._matmul.CONVERSION_BLOCK_SIZE", 3000)
