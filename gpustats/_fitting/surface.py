"""What a family gives the driver: a likelihood to climb, for each of some members.

A *point* is one model as a row of float64 on the host. Its *owner* is the member whose data it is
fitted to, and a member may own several points at once.
"""

from typing import NamedTuple, Protocol

import numpy as np

from gpustats._runtime import pieces


class Ascent(NamedTuple):
    """Where some runs ended, and how they got there."""

    points: np.ndarray
    value: np.ndarray  # the log-likelihood there; NaN if the run failed
    n_iter: np.ndarray
    stop: np.ndarray
    history: np.ndarray  # (runs, more than any n_iter)

    def at(self, runs: np.ndarray) -> "Ascent":
        return Ascent._make(array[runs] for array in self)

    def replaced(self, runs: np.ndarray, others: "Ascent") -> "Ascent":
        """With `others` in place of those runs. Its arrays are reused."""
        width = max(self.history.shape[1], others.history.shape[1])
        found = self._replace(history=pieces.widened(self.history, width))
        others = others._replace(history=pieces.widened(others.history, width))
        for array, new in zip(found, others, strict=True):
            array[runs] = new
        return found

    def continued(self, runs: np.ndarray, sequel: "Ascent") -> "Ascent":
        """Those runs followed by `sequel`, which begins where they ended. Its arrays are reused."""
        before = self.n_iter[runs]
        n_iter = before + sequel.n_iter
        history = pieces.widened(self.history[runs], 1 + int(n_iter.max(initial=0)))
        run, step = np.nonzero(np.arange(sequel.history.shape[1]) <= sequel.n_iter[:, None])
        history[run, before[run] + step] = sequel.history[run, step]
        return self.replaced(runs, sequel._replace(n_iter=n_iter, history=history))


class Course(Protocol):
    """All that a race needs."""

    def run(
        self, points: np.ndarray, owners: np.ndarray, n_steps: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The points after up to that many cheap steps, and their scores in rows' worth of nats."""


class Surface(Course, Protocol):
    """A likelihood that EM climbs."""

    def iterate(self, points: np.ndarray, owners: np.ndarray, max_iter: int) -> Ascent:
        """Plain EM, for as long as its steps are worth taking and at most `max_iter` of them."""

    def accelerate(self, start: Ascent, owners: np.ndarray, max_iter: int) -> Ascent:
        """Accelerated steps from where those runs ended, until they converge."""

    def scores(self, points: np.ndarray, owners: np.ndarray, value: np.ndarray) -> np.ndarray:
        """The values as `run` would score them."""

    def kicks(self, points: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which points may be saddles, and for each some others (suspects, kicks, size) to try."""
