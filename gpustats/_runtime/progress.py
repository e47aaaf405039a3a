"""The progress of a fit: its bar, and whether Ctrl-C has cut it short."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sized
from typing import Any, Self, TypeVar

from gpustats._runtime.errors import Interrupted

DELAY_SECONDS = 2.0

_Result = TypeVar("_Result")


class Progress:
    """A context manager whose tqdm bar is made only once the work has taken a while.

    Work that can be saved runs under `until_interrupted`. The public function then makes its
    result, and passes it to `raise_if_interrupted`. A `total` of 0 is not known in advance.
    """

    def __init__(self, description: str, total: int, enabled: bool) -> None:
        self._description, self.total = description, total
        self._show_at = time.monotonic() + DELAY_SECONDS if enabled else float("inf")
        self._done, self.interrupted = 0, False
        self._bar: Any = None

    def advance(self, steps: int = 1) -> None:
        self._done += steps
        if self._bar is not None:
            self._bar.update(steps)
        elif not 0 < self.total <= self._done and time.monotonic() >= self._show_at:
            from tqdm import tqdm

            self._bar = tqdm(desc=self._description, total=self.total or None, initial=self._done)

    @contextlib.contextmanager
    def until_interrupted(self) -> Iterator[None]:
        """Ctrl-C ends the block, and sets `interrupted`."""
        try:
            yield
        except KeyboardInterrupt:
            self.interrupted = True

    def see_through(self, work: Callable[[], _Result]) -> _Result:
        """For what a result cannot do without: Ctrl-C sets `interrupted`, and it is done again."""
        with self.until_interrupted():
            return work()
        return work()

    def require_a_result(self, results: Sized) -> None:
        """If Ctrl-C came before there were any results, it goes on as it is."""
        if self.interrupted and not len(results):
            raise KeyboardInterrupt

    def raise_if_interrupted(self, fit: Any) -> None:
        if self.interrupted:
            raise Interrupted(fit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
