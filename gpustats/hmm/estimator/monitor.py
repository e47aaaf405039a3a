"""The record of a fit's progress that hmmlearn's users know as `monitor_`."""

import collections
import sys
from dataclasses import dataclass, field


@dataclass
class ConvergenceMonitor:
    """`history` has the log-likelihood before each of the `iter` updates so far."""

    tol: float
    n_iter: int
    verbose: bool
    history: collections.deque[float] = field(default_factory=collections.deque)
    iter: int = 0
    settled: bool | None = None  # after a fit without a `tol`, whether it reached its maximum

    def _reset(self) -> None:
        self.history.clear()
        self.iter, self.settled = 0, None

    def report(self, log_prob: float) -> None:
        self.history.append(log_prob)
        self.iter += 1
        if self.verbose:
            print(f"{self.iter:10} {log_prob:16.8f} {self._gain:+16.8f}", file=sys.stderr)

    @property
    def _gain(self) -> float:
        return self.history[-1] - self.history[-2] if len(self.history) > 1 else float("nan")

    @property
    def converged(self) -> bool:
        """Whether the last gain was below `tol` or, as in hmmlearn, the iterations are used up."""
        done = self._gain < self.tol if self.settled is None else self.settled
        return done or self.iter == self.n_iter
