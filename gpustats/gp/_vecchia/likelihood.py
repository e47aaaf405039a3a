"""The approximate likelihood. A point's term is that of its set, less that of its neighbours alone,
so the solvers for small GPs do all the work."""

import copy

import numpy as np

from gpustats._runtime.arrays import FLOAT64, Array
from gpustats._runtime.totals import totals
from gpustats.gp import _dense
from gpustats.gp._backend import Call
from gpustats.gp._plans import SortedTasks
from gpustats.gp._records import NOISE, SCALE, Priors, Structure, jitter_at, leaves_of, magnitude
from gpustats.gp._vecchia.sets import OnCard, Sets, tasks_of


def with_jitter(priors: Priors, jitters: np.ndarray) -> np.ndarray:
    """Rows in which the jitter is more noise. All of a field's sets must have the same."""
    rows = priors.rows.copy()
    rows[:, NOISE] += jitters * magnitude(rows, priors.structure)
    return rows


class VecchiaObjective:
    """An `Objective` for some owners. `owners` has that of each field, in order."""

    def __init__(
        self,
        call: Call,
        data: OnCard,
        sets: Sets,
        structure: Structure,
        owners: np.ndarray,
        attempts: int,
    ) -> None:
        self._call, self._owners, self._copies, self._attempts = call, owners, 1, attempts
        self._firsts, fields = np.flatnonzero(np.diff(owners, prepend=-1)), sets.fields
        width = max(leaf.places[-1].stop for leaf in leaves_of(structure))
        priors = call.blank((len(owners), width))
        self._problem = data.gathered(call, sets.rows, sets.outputs[fields], structure, priors)
        wholes = tasks_of(sets.sizes, sets.rows.shape[1], fields)
        parts = wholes.copy()
        parts["n_points"] -= 1
        parts["n_points"][sets.edges[:-1]] = 0
        self._groups = [
            SortedTasks(own).groups(call, self._problem, "auto", gradient=True)
            for own in (wholes, parts)
        ]
        self._edges, self._running = call.send(sets.edges), np.ones(1, bool)
        self._scratch = call.xp.empty((len(fields), 2)), call.xp.empty((len(fields), width))
        self.n_points = np.bincount(owners[fields])
        self.summary = np.empty((0, 2))

    def times(self, copies: int) -> "VecchiaObjective":
        """For so many runs of each owner, which take turns with the same sets."""
        found = copy.copy(self)
        found._copies, found._running = copies, np.ones(copies, bool)
        found.n_points = self.n_points.repeat(copies)
        return found

    def narrow(self, running: np.ndarray) -> None:
        self._running = np.asarray(running.reshape(-1, self._copies).any(axis=0))

    def values(self, priors: np.ndarray) -> np.ndarray:
        return self._evaluated(priors)[:, SCALE]

    def with_gradients(self, priors: Array) -> Array:
        return self._call.send(self._evaluated(self._call.fetch(priors)))

    def _evaluated(self, priors: np.ndarray) -> np.ndarray:
        found = np.full(priors.shape, np.nan)
        for number in np.flatnonzero(self._running) if len(priors) else ():
            own = slice(number, None, self._copies)
            found[own] = np.add.reduceat(self._by_field(priors[own][self._owners]), self._firsts)
        return found

    def _by_field(self, rows: np.ndarray) -> np.ndarray:
        priors, jitters = Priors(rows, self._problem.structure), np.zeros(len(rows))
        found = self._once(rows)
        for attempt in range(1, self._attempts):
            if not (failed := np.isnan(found[:, SCALE]) & np.isfinite(rows).all(axis=1)).any():
                break
            jitters[failed] = jitter_at(attempt, FLOAT64)
            found = self._once(with_jitter(priors, jitters))
        self.summary = np.column_stack([found[:, SCALE], jitters])
        if jitters.any():  # It grows with the variances, and not with the noise.
            by_noise = np.nan_to_num(found[:, NOISE] / with_jitter(priors, jitters)[:, NOISE])
            found[:, NOISE], size = by_noise * rows[:, NOISE], magnitude(rows, priors.structure)
            for place in (leaf.places[0].start for leaf in leaves_of(priors.structure)):
                doubled = rows * (1 + (np.arange(rows.shape[1]) == place))
                found[:, place] += (
                    by_noise * jitters * (magnitude(doubled, priors.structure) - size)
                )
        return found

    def _once(self, rows: np.ndarray) -> np.ndarray:
        call, problem, sums = self._call, self._problem._replace(priors=self._call.send(rows)), []
        for groups in self._groups:
            for group in groups:
                _dense.differentiate(call, problem, group, *self._scratch)
            sums.append(totals(self._scratch[1], self._edges))
        return call.fetch(sums[0]) - call.fetch(sums[1])
