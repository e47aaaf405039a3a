"""The progress bar of a fit."""

import time
from typing import Any, Self

DELAY_SECONDS = 2.0


class Progress:
    """A context manager whose tqdm bar is made only once the work has taken a while."""

    def __init__(self, description: str, total: int, enabled: bool) -> None:
        self._description, self.total = description, total
        self._show_at = time.monotonic() + DELAY_SECONDS if enabled else float("inf")
        self._done = 0
        self._bar: Any = None

    def advance(self, steps: int = 1) -> None:
        self._done += steps
        if self._bar is not None:
            self._bar.update(steps)
        elif self._done < self.total and time.monotonic() >= self._show_at:
            from tqdm import tqdm

            self._bar = tqdm(desc=self._description, total=self.total, initial=self._done)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
