"""A hidden Markov model's likelihood, as the driver climbs it."""

from typing import NamedTuple

import numpy as np

from gpustats._fitting import coordinates, driver
from gpustats._fitting.acceleration import Step, accelerate
from gpustats._fitting.conjugate import Update
from gpustats._fitting.stopping import Goal, Stop
from gpustats._fitting.surface import Ascent
from gpustats._runtime.progress import Progress
from gpustats._runtime.reductions import across
from gpustats.hmm import _bursts, _em, _points, _update, _variations
from gpustats.hmm._counter import Count, Counter
from gpustats.hmm._records import Counts
from gpustats.hmm.model import Model

_FEW_PLAIN = 4  # steps before the accelerated ones
_RACE_GAIN = 1e-3  # A runner rests once a step gains fewer nats.


class _Counted(NamedTuple):
    points: np.ndarray
    owners: np.ndarray
    models: Model
    rows: np.ndarray  # of their `Counts`


class Chains:
    """The driver's `Surface`. By owner, `first` is the start whose zeros must stay, and `n_rows`
    is the length of the data. `single` says whether the passes work in float32."""

    def __init__(
        self,
        count: Count,
        first: Model,
        n_rows: np.ndarray,
        single: bool,
        update: Update,
        bar: Progress,
    ) -> None:
        self._count, self._first, self._update, self._bar = count, first, update, bar
        self._slack = (1e-6 if single else 1e-13) * n_rows
        # Under a prior or on a floor, EM's goal is not where the likelihood is highest.
        if update.least_variance or any(np.any(own) for own in vars(update.prior).values()):
            self._slack = np.full(len(n_rows), np.inf)
        self._last = _Counted(np.empty(0), np.empty(0), first, np.empty(0))
        self.goal = Goal.of(n_rows, n_rows, first.n_parameters)

    def models(self, points: np.ndarray) -> Model:
        return _points.unpack(self._first, points)

    def counted(self, points: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """Their rows of `Counts`. The latest are kept, since an ascent's end is often asked for."""
        last = self._last
        if not (np.array_equal(last.points, points) and np.array_equal(last.owners, owners)):
            models = self.models(points)
            self._last = _Counted(points.copy(), owners, models, self._count(models, owners))
        return self._last.rows

    def _expected(self, points: np.ndarray, owners: np.ndarray) -> tuple[Model, Counts]:
        rows, models = self.counted(points, owners), self._last.models
        return models, Counts.of(rows, models, _update.counted_matrices(models))

    def _iterated(
        self, points: np.ndarray, owners: np.ndarray, thresholds: np.ndarray, max_iter: int
    ) -> Ascent:
        model, rows, *ascent = _em.iterate(
            self._count, self.models(points), owners, thresholds, self._update, max_iter, self._bar
        )
        self._last = _Counted(_points.pack(model), owners, model, rows)
        return Ascent(self._last.points.copy(), _values(rows), *ascent)

    def run(
        self, points: np.ndarray, owners: np.ndarray, n_steps: int
    ) -> tuple[np.ndarray, np.ndarray]:
        found = self._iterated(points, owners, np.full(len(owners), _RACE_GAIN), n_steps)
        return found.points, self.scores(found.points, owners, found.value)

    def iterate(self, points: np.ndarray, owners: np.ndarray, max_iter: int) -> Ascent:
        thresholds = self.goal.step[owners] / 20
        return self._iterated(points, owners, thresholds, min(max_iter, _FEW_PLAIN))

    def accelerate(self, start: Ascent, owners: np.ndarray, max_iter: int) -> Ascent:
        """On the GPU if that can be done. The host takes on the runs that it leaves."""
        found, bar = None, self._bar
        if isinstance(self._count, Counter):
            self._count.use(self.models(start.points), owners)
            aims = self.goal.at(owners), self._slack[owners], self._update
            found = _bursts.accelerate(self._count, owners, start.value, *aims, max_iter, bar)
        if found is None:
            return self._on_host(start, owners, max_iter)
        declined = found.stop == Stop.RUNNING
        return driver.carried_on(found, declined, self._on_host, owners, max_iter, bar)

    def _on_host(self, start: Ascent, owners: np.ndarray, max_iter: int) -> Ascent:
        return accelerate(self, start.points, owners, max_iter, self._bar)

    def _maximised(
        self, points: np.ndarray, owners: np.ndarray
    ) -> tuple[Model, Counts, Model, _update.Marks]:
        old, counts = self._expected(points, owners)
        return old, counts, *_update.maximise(old, counts, self._update)

    def is_collapsed(self, points: np.ndarray, owners: np.ndarray) -> np.ndarray:
        return np.logical_or.reduce(self._maximised(points, owners)[3].collapsed, axis=1)

    def step(self, points: np.ndarray, owners: np.ndarray) -> Step:
        old, counts, new, marks = self._maximised(points, owners)
        n_starts = across(np.add, counts.initial, True)
        parts = [coordinates.rate_step(old.initial, new.initial, n_starts)]
        if isinstance(old.transition, np.ndarray):
            departures = across(np.add, counts.transition[:, 0], True)
            parts.append(
                coordinates.rate_step(old.transition, np.asarray(new.transition), departures)
            )
        parts += old.emission._step(new.emission, counts.emission, self._update)
        value = np.where(new.failed, np.nan, counts.log_likelihood)
        slack = self._slack[owners] + 1e-14 * abs(value)
        slack[marks.collapsed.any(axis=1)] = np.inf
        return Step(value, *coordinates.joined(parts), _points.pack(new), slack)

    def move(self, points: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return _points.pack(_variations.moved(self.models(points), steps, self._update))

    def scores(self, points: np.ndarray, owners: np.ndarray, value: np.ndarray) -> np.ndarray:
        old, counts = self._expected(points, owners)
        return value - old.emission._discount(counts.emission, self._update)

    def kicks(self, points: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For twin states, and for probabilities that have sunk out of sight but would grow."""
        model, first = self.models(points), self._first[owners]
        suspects = _variations.has_twins(model, self._update)
        probe, dormant = _variations.revived(model, first, self._update)
        if len(own := np.flatnonzero(dormant)):
            before, _, after, _ = self._maximised(_points.pack(probe)[own], owners[own])
            suspects[own] |= _variations.would_grow(before, after)
        own = np.flatnonzero(suspects)
        return own, _variations.kicks(model[own], first[own], self._update)


def _values(rows: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(rows[:, 0]), rows[:, 0], np.nan)
