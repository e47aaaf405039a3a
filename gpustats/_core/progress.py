"""The progress bar of a fit."""

from typing import Any

DELAY_SECONDS = 2.0


def progress_bar(description: str, total: int, enabled: bool) -> Any:
    """A tqdm bar, to be used as a context manager, that appears only if the work takes a while."""
    from tqdm import tqdm

    return tqdm(desc=description, total=total, delay=DELAY_SECONDS, disable=not enabled)
