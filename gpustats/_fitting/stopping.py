"""Why a fit stops, and what "converged" promises."""

from typing import Any, NamedTuple

import numpy as np

from gpustats._runtime import checks
from gpustats._runtime.errors import ConvergenceWarning, warn

# A converged fit is within so many nats of its maximum, or so many for each parameter.
_PROMISE, _PROMISE_EACH = 0.1, 0.002
# Up to this many rows, a fit goes on until a step would gain less than FINE_GAIN.
SHORT_ROWS, FINE_GAIN = 10_000, 1e-7
PLAIN_MAX_ITER, _MAX_ITER = 100, 2000


class Stop:
    """Plain numbers, since NumPy takes microseconds over each enum member it meets."""

    RUNNING = 0
    CONVERGED = 1
    MAX_ITER = 2
    INTERRUPTED = 3
    FAILED = 4
    STALLED = 5
    BOUNDED = 6
    NAMES = np.array(
        ["running", "converged", "max_iter", "interrupted", "failed", "stalled", "bounded"]
    )


class Limits(NamedTuple):
    """The user's. With a `tol`, EM takes plain steps until a row gains less than that."""

    max_iter: int
    tol: float | None

    @classmethod
    def checked(cls, max_iter: Any, tol: Any) -> "Limits":
        if max_iter is None:
            max_iter = _MAX_ITER if tol is None else PLAIN_MAX_ITER
        return cls(
            checks.as_integer(max_iter, "max_iter", 0, 2**62),
            None if tol is None else checks.as_number(tol, "tol", 0),
        )

    def report(self, reasons: np.ndarray, method: str = "EM") -> None:
        """Warns once about the members that ran out of iterations."""
        if self.tol != 0 and self.max_iter and np.count_nonzero(reasons == "max_iter"):
            warn(
                f"{method} did not converge in {self.max_iter} iterations"
                f"{checks.for_members(reasons == 'max_iter')}. "
                f"Raise max_iter{' or tol' * (self.tol is not None)}.",
                ConvergenceWarning,
            )


class Goal(NamedTuple):
    """How near each member must come to its maximum. All are in nats."""

    row: np.ndarray  # what one row counts for
    promise: np.ndarray
    step: np.ndarray  # It has converged if the next step would gain less than this,
    stretch: np.ndarray  # or if some steps together gained less than this.

    @classmethod
    def of(cls, n_rows: np.ndarray, weight: np.ndarray, n_parameters: int) -> "Goal":
        """`weight` is the total of each member's rows. Light rows shrink the promise with them."""
        row, short = weight / n_rows, n_rows <= SHORT_ROWS
        unit = np.maximum(np.minimum(row, 1), 1e-12 * weight)
        promise = unit * max(_PROMISE, _PROMISE_EACH * n_parameters)
        step = np.where(short, FINE_GAIN * unit, 1e-4 * promise)
        return cls(row, promise, step, np.where(short, 1e-5 * unit, promise / 200))

    def at(self, members: np.ndarray) -> "Goal":
        return Goal._make(array[members] for array in self)
