"""Protection of multi-step updates against exceptions from signal handlers, such as `KeyboardInterrupt`."""

from collections.abc import Callable


def run_to_completion(action: Callable[[], None]) -> None:
    """Call the idempotent `action`. If it is interrupted, call it again and then re-raise the exception."""
    try:
        action()
    except BaseException:
        action()
        raise
