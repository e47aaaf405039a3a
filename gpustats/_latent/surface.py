"""A latent model's likelihood, as the driver climbs it."""

import functools
from collections.abc import Callable

import numpy as np

from gpustats._fitting.acceleration import Step, accelerate
from gpustats._fitting.stopping import Goal, Stop
from gpustats._fitting.surface import Ascent
from gpustats._latent import _reference, charts, marks, repairs, stepping
from gpustats._latent.source import Pass, Source
from gpustats._latent.spans import spans_of
from gpustats._latent.stepping import Maximiser
from gpustats._latent.worst import Worst
from gpustats._runtime.arrays import Array
from gpustats._runtime.progress import Progress

_PLAIN_STEPS = 6  # before the accelerated ones
_RACE_GAIN = 1e-3  # A runner rests once a step gains fewer nats.


class Likelihood:
    """The driver's `Surface`. The spans are in order of their members' `point`.

    By member, `first` is a start that is clear of every boundary that may be left, and `totals` are
    the number of rows and their weight.
    """

    def __init__(
        self,
        source: Source,
        spans: np.ndarray,
        maximiser: Maximiser,
        first: np.ndarray,
        totals: tuple[np.ndarray, np.ndarray],
        bar: Progress,
    ) -> None:
        self._source, self._spans, self._maximiser, self._bar = source, spans, maximiser, bar
        self.structure, self._first = maximiser.structure, first
        self.n_rows, self.weight = np.maximum(totals[0], 1), np.where(totals[1] > 0, totals[1], 1)
        self.goal = Goal.of(self.n_rows, self.weight, self.structure.outline.n_parameters)
        self._last = np.empty(0), np.empty(0), np.empty(0)  # points, owners and their sums
        self._pass = functools.lru_cache(maxsize=1)(
            functools.partial(_pass, source, maximiser, spans)
        )

    def sums(self, points: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """The latest are kept, since an ascent's end is often asked for."""
        same = functools.partial(np.array_equal, equal_nan=True)
        if not all(map(same, self._last, (points, owners))):
            call = self._source.call
            found = call.fetch(self._pass(owners.tobytes())(call.send(points)))
            self._last = points.copy(), owners, found.copy()
        return self._last[2]

    def worst(self, points: np.ndarray, owners: np.ndarray) -> Worst:
        own = Pass(self._source, self.structure, spans_of(self._spans, owners), len(owners))
        return own.worst(self._source.call.send(points))

    def _sums_for(self, owners: np.ndarray) -> Callable[[np.ndarray], Callable[[Array], Array]]:
        return lambda runs: self._pass(owners[runs].tobytes())

    def plain(
        self, points: np.ndarray, owners: np.ndarray, thresholds: np.ndarray, max_iter: int
    ) -> Ascent:
        found, sums = stepping.iterate(
            self._source.call,
            self._maximiser,
            self._sums_for(owners),
            *(points, self.weight[owners], thresholds, max_iter, self._bar),
        )
        if sums is not None:
            self._last = found.points.copy(), owners, sums
        return found

    def run(
        self, points: np.ndarray, owners: np.ndarray, n_steps: int
    ) -> tuple[np.ndarray, np.ndarray]:
        found = self.plain(points, owners, _RACE_GAIN * self.goal.row[owners], n_steps)
        return found.points, self.scores(found.points, owners, found.value)

    def iterate(self, points: np.ndarray, owners: np.ndarray, max_iter: int) -> Ascent:
        """A damped step can gain little far from the maximum, so only `accelerate` judges that."""
        found = self.plain(points, owners, self.goal.step[owners] / 20, min(max_iter, _PLAIN_STEPS))
        if not self.structure.is_exact:
            found.stop[np.isin(found.stop, (Stop.CONVERGED, Stop.STALLED))] = Stop.MAX_ITER
        return found

    def accelerate(self, start: Ascent, owners: np.ndarray, max_iter: int) -> Ascent:
        found = stepping.accelerate(
            *(self._source.call, self._maximiser, self._sums_for(owners), start),
            *(self.weight[owners], self.goal.at(owners), max_iter, self._bar),
        )
        return found or accelerate(self, start.points, owners, max_iter, self._bar)

    def step(self, points: np.ndarray, owners: np.ndarray) -> Step:
        sums = self._maximiser.completed(points, self.sums(points, owners))
        value = np.where(np.isfinite(sums[:, 0]), sums[:, 0], np.nan)
        return Step(
            value,
            *charts.directions(self.structure, points, sums),
            _reference.maximise(self.structure, points, sums),
            self._maximiser.slack(np.nan_to_num(value), self.weight[owners]),
            np.hstack([points, sums]),
        )

    def move(self, points: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """From the anchors of `step`."""
        size = self.structure.size
        return charts.moved(self.structure, points[:, :size], points[:, size:], steps)

    def scores(self, points: np.ndarray, owners: np.ndarray, value: np.ndarray) -> np.ndarray:
        row = self.goal.row[owners]
        return value / row - marks.discount(self.structure, points, self.sums(points, owners), row)

    def woken(self, points: np.ndarray, owners: np.ndarray) -> np.ndarray:
        return repairs.woken(self.structure, points, self.sums(points, owners), self._first[owners])

    def kicks(self, points: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        own = (
            points,
            self._maximiser.completed(points, self.sums(points, owners)),
            self._first[owners],
        )
        suspects = np.flatnonzero(repairs.would_wake(self.structure, *own))
        return suspects, self.woken(points, owners)[suspects, None]


def _pass(
    source: Source, maximiser: Maximiser, spans: np.ndarray, key: bytes
) -> Callable[[Array], Array]:
    owners = np.frombuffer(key, np.int64)
    return Pass(source, maximiser.structure, spans_of(spans, owners), len(owners)).sums
