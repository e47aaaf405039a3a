"""The likelihood that a fit climbs, for runs that each see the series of one member."""

from typing import Any

import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.slices import row_numbers
from gpustats._runtime.totals import totals
from gpustats._statespace._backend import Call
from gpustats._statespace.passes import Passes
from gpustats._statespace.plans import Runs
from gpustats._statespace.program import Program
from gpustats._statespace.records import Total

_WORTH_NARROWING = 0.7  # the share of the runs that are left


class Surface:
    """`counts` has how many of the series, in order, belong to each member."""

    def __init__(
        self, call: Call, program: Program, data: tuple[Runs, Array, Array], counts: np.ndarray
    ) -> None:
        self.call, self._program, self._data, self._counts = call, program, data, counts
        self._firsts, self._passes = counts.cumsum() - counts, Passes(call, program, *data)
        self._owners: Any = None

    def look_at(self, owners: np.ndarray) -> None:
        """Later points are one for each of these members."""
        if np.array_equal(owners, self._owners):
            return
        self._owners = owners
        (series, *rows), counts = self._data, self._counts[owners]
        runs = series.at(row_numbers(self._firsts[owners], counts))
        runs = runs._replace(model=np.arange(len(owners)).repeat(counts))
        earlier, self._passes = self._passes, Passes(self.call, self._program, runs, *rows)
        self._passes.cuts = earlier.cuts
        self._edges = self.call.send(np.r_[0, counts.cumsum()]) if (counts != 1).any() else None

    def totals(self, points: Array, with_gradients: bool) -> Array:
        """A row for each point, on the back end."""
        passes = self._passes
        found = passes.differentiate(points) if with_gradients else passes.filter(points)
        return found if self._edges is None else totals(found, self._edges)

    def on_host(self, points: np.ndarray, with_gradients: bool) -> np.ndarray:
        return np.array(self.call.fetch(self.totals(self.call.send(points), with_gradients)))


class Whitened:
    """The objective of L-BFGS, by v, where a run's point is its origin + basis @ v."""

    def __init__(
        self,
        surface: Surface,
        owners: np.ndarray,
        origins: np.ndarray,
        basis: np.ndarray,
        n_points: np.ndarray,
    ) -> None:
        self._surface, self._owners, self.n_points = surface, owners, n_points
        call = surface.call
        parts = call.send(origins)[..., None], call.send(basis)
        self._maps = call.xp.concatenate(parts, axis=2)  # of a row, which is 1, v
        self._found = call.blank((len(owners), 1 + basis.shape[2]))
        self._count = np.inf

    def narrow(self, running: np.ndarray) -> None:
        if len(own := np.flatnonzero(running)) < _WORTH_NARROWING * self._count:
            self._count, self._runs = len(own), self._surface.call.send(own)
            self._own_maps = self._maps[self._runs]
            self._surface.look_at(self._owners[own])

    def with_gradients(self, rows: Array) -> Array:
        call, maps = self._surface.call, self._own_maps
        points = call.put(call.xp.matmul(maps, rows[self._runs][..., None])[..., 0])
        found = self._surface.totals(points, True)
        slopes = call.xp.matmul(found[:, None, Total.END :], maps)[:, 0]
        slopes[:, 0] = found[:, Total.VALUE]
        self._found[self._runs] = slopes
        return self._found
