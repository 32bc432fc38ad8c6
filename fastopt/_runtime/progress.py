"""The progress bar of `fit` and of the tuning runs."""

from typing import TYPE_CHECKING, Never

from fastopt._runtime.extras import require_extra

if TYPE_CHECKING:
    from tqdm import tqdm


def create_progress_bar(
    total: int | None, *, unit: str, initial: int = 0, description: str | None = None
) -> tqdm[Never]:
    """Return a tqdm bar, which the caller must close. Requires the `progress` extra."""
    with require_extra("progress"):
        from tqdm.auto import tqdm

    return tqdm(desc=description, total=total, initial=initial, unit=unit, dynamic_ncols=True)
