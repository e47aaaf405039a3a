"""A state of a fitted model, taken out of the chain or put back as one of `_fitting.probing`."""

import itertools
from collections.abc import Callable

import numpy as np

from gpustats._fitting import probing
from gpustats._fitting.conjugate import Update
from gpustats.hmm import _points, _variations
from gpustats.hmm._surface import Chains
from gpustats.hmm.model import Model

_APART = 1.5  # deviations, between a probe and the state that it is a copy of
_SLIGHT = 0.01  # a step in local coordinates, by which to measure that


class States:
    """The `Probes` of an HMM whose members have `n_rows`, and whose race was `on_sample`."""

    n_placed = 0

    def __init__(self, on_sample: Chains, like: Model, n_rows: np.ndarray, update: Update) -> None:
        self._course, self._n_rows, self._update = on_sample, n_rows, update
        self.n_classes, self.n_parameters = like.n_states, like.n_parameters

    def without(self, points: np.ndarray, absent: np.ndarray) -> np.ndarray:
        return _points.pack(self._rewired(points, lambda rows: probing.closed(rows, absent)))

    def probes(
        self, points: np.ndarray, owners: np.ndarray, spare: np.ndarray, turns: np.ndarray
    ) -> np.ndarray:
        """One is fitted to the whole sample. The others are on two sides of each other state."""
        n, count, course = self.n_classes, len(points), self._course
        model = self._rewired(
            points, lambda rows: probing.opened(rows, spare, self._n_rows[owners])
        )
        order = np.tile(np.arange(n), (count, 1))
        alike = _variations.regathered(model.emission, model.emission, 0 * order)
        even = self._rewired(points, np.ones_like)._replace(emission=alike)
        donors = [(course.models(course.run(_points.pack(even), owners, 1)[0]), spare)]
        away = self._shaken(model, np.full(count, _SLIGHT), turns).emission._profiles()
        away = np.linalg.norm((away - model.emission._profiles()).reshape(count, n, -1), axis=2)
        for host, side in itertools.product(range(1, n), (_APART, -_APART)):
            states = (spare + host) % n
            sizes = side * _SLIGHT / away[np.arange(count), states]
            donors.append((self._shaken(model, sizes, turns), states))
        found = []
        for donor, states in donors:
            order[np.arange(count), spare] = n + states
            emission = _variations.regathered(model.emission, donor.emission, order)
            found.append(_points.pack(model._replace(emission=emission)))
        return np.stack(found, axis=1)

    def _shaken(self, model: Model, sizes: np.ndarray, turns: np.ndarray) -> Model:
        """Each turn has one direction."""
        return self._course.models(
            _variations.shaken(model, sizes, turns, np.uint64(0), self._update)
        )

    def _rewired(self, points: np.ndarray, change: Callable[[np.ndarray], np.ndarray]) -> Model:
        model = self._course.models(points)
        tables = {name: change(getattr(model, name)) for name in ("initial", "transition")}
        return _variations.with_tables(model, tables)
