"""Baum-Welch for a flat batch of models, each of which stops on its own and then costs nothing."""

from functools import partial
from typing import NamedTuple

import numpy as np

from gpustats._fitting.conjugate import Update
from gpustats._fitting.stopping import Stop
from gpustats._runtime.progress import Progress
from gpustats._runtime.tables import largest, smallest
from gpustats.hmm import _bursts, _update
from gpustats.hmm._counter import Count, Counter
from gpustats.hmm._records import Counts
from gpustats.hmm.model import Model

_FIRST_HISTORY = 32  # steps; it doubles when it is full


class Ran(NamedTuple):
    """Where some runs ended."""

    model: Model
    rows: np.ndarray  # of `Counts`, under that model
    n_iter: np.ndarray
    stop: np.ndarray
    history: np.ndarray


class _Scored(NamedTuple):
    """Some runs whose models have been scored. Those that are to go on are marked interrupted."""

    runs: np.ndarray
    model: Model
    rows: np.ndarray
    stop: np.ndarray
    n_iter: np.ndarray

    def only(self, chosen: np.ndarray) -> "_Scored":
        own = partial(np.take, indices=np.flatnonzero(chosen), axis=0)
        return _Scored(own(self.runs), self.model._map(own), *map(own, self[2:]))


class _Climb:
    """Takes some runs from one score to the next, and keeps their log-likelihoods on the way."""

    def __init__(
        self,
        count: Count,
        owners: np.ndarray,
        thresholds: np.ndarray,
        update: Update,
        max_iter: int,
    ) -> None:
        self._count, self._owners, self._thresholds = count, owners, thresholds
        self._update, self._max_iter = update, max_iter
        self._may_burst, self._held = True, False
        self.history = np.full((min(max_iter + 1, _FIRST_HISTORY), len(owners)), np.nan)  # by step
        if isinstance(count, Counter) and max_iter >= _bursts.LEAST_STEPS:
            _bursts.prepare(count)

    def _judged(self, runs: np.ndarray, n_iter: np.ndarray, totals: np.ndarray) -> np.ndarray:
        """Why each would stop."""
        if len(self.history) <= largest(n_iter):
            self.history = np.concatenate([self.history, np.full(self.history.shape, np.nan)])
        history, places = self.history.reshape(-1), n_iter * len(self._owners) + runs
        with np.errstate(invalid="ignore"):
            changes = abs(totals - history.take(places - len(self._owners)))
        history[places] = totals
        stop = np.where(n_iter == self._max_iter, Stop.MAX_ITER, Stop.INTERRUPTED)
        stop[changes < self._thresholds[runs]] = Stop.CONVERGED
        stop[~np.isfinite(totals)] = Stop.FAILED
        return stop

    def score(self, runs: np.ndarray, model: Model, n_iter: np.ndarray) -> _Scored:
        rows = self._count(model, self._owners[runs])
        return _Scored(runs, model, rows, self._judged(runs, n_iter, rows[:, 0]), n_iter)

    def advance(self, scored: _Scored) -> _Scored:
        """By a burst of steps on the device if that can be done, or else by one on the host."""
        runs, model, rows, _, n_iter = scored
        held, self._held = self._held, False
        if self._may_burst and not held and isinstance(self._count, Counter):
            self._count.use(model, self._owners[runs])
            n_steps = min(_bursts.most_steps(self._count), self._max_iter - smallest(n_iter))
            if n_steps >= _bursts.LEAST_STEPS:
                scored, self._held = self._burst(self._count, scored, n_steps)
                # Runs that lie on a floor stay there, and need the host for every step.
                self._may_burst = bool((scored.n_iter > n_iter).any())
                return scored
        counts = Counts.of(rows, model, _update.counted_matrices(model))
        return self.score(runs, _update.maximise(model, counts, self._update)[0], n_iter + 1)

    def _burst(self, counter: Counter, scored: _Scored, n_steps: int) -> tuple[_Scored, bool]:
        """Also whether it left any run to the host."""
        runs, stop, n_iter = scored.runs, scored.stop.copy(), scored.n_iter.copy()
        burst = _bursts.Burst(counter, scored.rows, self._update)
        wanted = np.ones(len(runs), bool)
        for _ in range(n_steps):
            moved, totals = burst.step(wanted)
            n_iter[moved] += 1
            stop[moved] = self._judged(runs[moved], n_iter[moved], totals[moved])
            wanted = moved & (stop == Stop.INTERRUPTED)
            if np.count_nonzero(wanted) <= burst.fewest:
                break
        found = _Scored(runs, *burst.reached(), stop, n_iter)
        return found, bool(((stop == Stop.INTERRUPTED) & ~wanted).any())


def iterate(
    count: Count,
    model: Model,
    owners: np.ndarray,
    thresholds: np.ndarray,
    update: Update,
    max_iter: int,
    bar: Progress,
) -> Ran:
    """A run has converged when its log-likelihood changes by less than its threshold.

    After Ctrl-C, the runs keep their last scored models.
    """
    climb, shown = _Climb(count, owners, thresholds, update, max_iter), 0
    # The runs that have stopped, and then the others. Ctrl-C cannot leave it half changed.
    outcome: list[_Scored] = []
    with bar.until_interrupted():
        scored = climb.score(np.arange(len(model)), model, np.zeros(len(model), np.int64))
        while True:
            going = scored.stop == Stop.INTERRUPTED
            if going.all() or not going.any():
                outcome = [*outcome[:-1], scored]
            else:
                outcome = [*outcome[:-1], scored.only(~going), scored.only(going)]
            reached = max(largest(scored.n_iter), shown)
            bar.advance(reached - shown)
            if not going.any():
                break
            scored, shown = climb.advance(outcome[-1]), reached
    bar.require_a_result(outcome)
    return _assemble(outcome, climb.history)


def _assemble(parts: list[_Scored], history: np.ndarray) -> Ran:
    order = np.concatenate([part.runs for part in parts]).argsort()

    def joined(*arrays: np.ndarray) -> np.ndarray:
        return np.concatenate(arrays).take(order, axis=0)

    rows, stop, n_iter = map(joined, *(part[2:] for part in parts))
    history = history[: 1 + largest(n_iter)].T
    history[np.arange(history.shape[1]) > n_iter[:, None]] = np.nan
    model = parts[0].model._map(joined, *(part.model for part in parts[1:]))
    return Ran(model, rows, n_iter, stop, history)
