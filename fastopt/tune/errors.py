"""The exceptions of the tuning package."""

from pathlib import Path
from typing import Any


class DirectoryError(ValueError):
    """A run's directory is damaged, in use, from a newer release, or holds a different experiment."""


class InvalidReturnError(TypeError):
    """A user's function returned the wrong type, so every other trial will probably fail too."""


class NonFiniteScoreError(FloatingPointError):
    """The score is NaN or infinite. `metrics` has the trial's other values."""

    metrics: dict[str, Any]


class StateLostError(RuntimeError):
    """A cluster has lost every copy of a state and could not recompute it."""


def create_damage_error(path: Path, reason: str) -> DirectoryError:
    return DirectoryError(f"{path} is damaged: {reason}. Nothing was changed; restore it from a backup.")
