"""When each member of a variational fit slows down, and when it has converged.

Steps come in windows. A member has *settled* in a window if no gradient kept its direction by more
than chance, and their size has stopped falling. Its rate then halves and its window doubles, until
the noise that the steps leave in the parameters is below the tolerance.

A step whose draws are not all finite is *rejected*, and counts towards no window.
"""

import math

import numpy as np

from gpustats._reparameterised.records import Control, Report

_FIRST_WINDOW = 50
_LONGEST_WINDOW = 800
_EXACT = 1e-7  # Gradients as small as this need no more steps.
_PATIENCE = 12  # A longer run of rejected steps is not put down to chance.
_MOST_REJECTED = 500  # A fit that loses more steps is pressing on an edge of its density.


class Schedule:
    def __init__(self, count: int, n_coordinates: int, learning_rate: float, tol: float) -> None:
        self.controls = np.zeros((count, 2))
        self.controls[:, Control.RATE] = learning_rate
        self.reasons = np.full(count, "max_iter", "U11")
        self.n_iter = np.zeros(count, np.int64)
        self.negligible = tol / 10
        self._tol = tol
        self._chance = 4 + 2 * math.log(n_coordinates)  # about the largest of that many chi-squares
        self._windows = np.full(count, _FIRST_WINDOW)
        self._spreads = np.full(count, np.inf)
        self._n_rejected, self._n_in_a_row = np.zeros((2, count), np.int64)

    @property
    def running(self) -> np.ndarray:
        return self.controls[:, Control.RATE] > 0

    def stop(self, members: np.ndarray, reason: str) -> None:
        self.controls[members, Control.RATE], self.reasons[members] = 0, reason

    def interrupt(self) -> None:
        """Stops those that are running, or if none is, takes back the others' success."""
        self.stop(self.running if self.running.any() else self.reasons != "failed", "interrupted")

    def reject(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Says which of those must retreat and begin a new window, and which must give up."""
        self._n_rejected += members
        self._n_in_a_row = (self._n_in_a_row + 1) * members
        retreating = self._n_in_a_row > _PATIENCE
        self.controls[retreating, Control.AGE] = 0
        return retreating, members & (self._n_rejected > _MOST_REJECTED)

    def advance(self, report: np.ndarray) -> None:
        running, rates, ages = (
            self.running,
            self.controls[:, Control.RATE],
            self.controls[:, Control.AGE],
        )
        self.n_iter += running
        ages += running & np.isfinite(report[:, Report.ELBO])
        due = running & (ages >= self._windows)
        if not due.any():
            return
        spreads = report[:, Report.SPREAD]
        settled = due & (report[:, Report.DRIFT] < self._chance) & (spreads >= self._spreads / 2)
        # Plain steps would leave half this variance; the means' boost can add the rest.
        noise = spreads * np.sqrt(rates / (1 + spreads))
        done = (settled & (noise < self._tol)) | (due & (spreads < min(_EXACT, self._tol)))
        slower = settled & (self._windows < _LONGEST_WINDOW)
        rates[settled] /= 2
        self._windows[slower] *= 2
        ages[due], self._spreads[due] = 0, spreads[due]
        self.stop(done, "converged")
