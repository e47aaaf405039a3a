"""The complete rows that each run's mixture explains worst, worst first, on the host.

Whether a row with gaps has a lower density than one without depends on the units, so none counts.
"""

from typing import NamedTuple

import numpy as np

from gpustats._fitting.spots import MOST_WORST
from gpustats._latent._backend import Call
from gpustats._latent.outline import Outline
from gpustats._latent.records import Table
from gpustats._runtime import slices
from gpustats._runtime.arrays import Array, to_host


class Worst(NamedTuple):
    """Each field starts with the axes (runs, MOST_WORST)."""

    log_densities: np.ndarray  # inf without a row
    weights: np.ndarray  # 0 without a row
    values: np.ndarray  # all the columns of the table

    @classmethod
    def none(cls, n_runs: int, n_columns: int) -> "Worst":
        shape = n_runs, MOST_WORST
        return cls(np.full(shape, np.inf), np.zeros(shape), np.zeros((*shape, n_columns)))

    @classmethod
    def of(
        cls, call: Call, table: Table, spans: np.ndarray, logs: Array, outline: Outline
    ) -> "Worst":
        """From the weighted log densities of the spans' rows. Their runs count from zero."""
        lengths, found = spans["n_rows"], to_host(logs).copy()
        rows, weights = slices.row_numbers(spans["first_row"], lengths), np.ones(len(found))
        if table.weights is not None:
            weights = to_host(table.weights[slices.index_of(spans["first_weight"], lengths)])
            found /= weights
        found[np.isnan(found) | (weights == 0)] = np.inf
        if table.is_incomplete or not outline.columns[0].is_elliptical:
            index, firsts = slices.covering(spans["first_row"], lengths)
            x = table.values[: outline.n_dims].T[index]
            found[np.isnan(to_host(x.max(axis=1)))[slices.row_numbers(firsts, lengths)]] = np.inf
        sizes = np.bincount(spans["run"], lengths).astype(np.int64)
        worst = cls.none(len(sizes), len(table.values))
        for run, (first, size) in enumerate(zip(sizes.cumsum() - sizes, sizes, strict=True)):
            own = first + _least(found[first : first + size])
            places = run, slice(len(own))
            worst.log_densities[places], worst.weights[places] = found[own], weights[own]
            worst.values[places] = to_host(table.values[:, call.xp.asarray(rows[own])]).T
        return worst

    def outweigh(self, weight: np.ndarray, n_dims: int) -> np.ndarray:
        """For which runs these rows add more to the variance of the log densities than Gaussian
        rows of that total `weight` would have in all. No even sample stands for such data."""
        deficits = np.where(self.weights > 0, self._bounds() - self.log_densities, 0)
        return np.vecdot(self.weights, deficits**2) > weight * n_dims / 2

    def without_ties(self) -> "Worst":
        """Only the rows all of whose copies are among them."""
        return self._replace(weights=self.weights * (self.log_densities < self._bounds()))

    def _bounds(self) -> np.ndarray:
        return self.log_densities.max(
            axis=1, where=self.weights > 0, initial=-np.inf, keepdims=True
        )

    def merged(self, other: "Worst") -> "Worst":
        both = Worst._make(np.concatenate(pair, axis=1) for pair in zip(self, other, strict=True))
        order = both.log_densities.argsort(axis=1, kind="stable")[:, :MOST_WORST]
        return Worst._make(own[np.arange(len(own))[:, None], order] for own in both)


def _least(values: np.ndarray) -> np.ndarray:
    """The places of the least that are below inf, in order. Ties go to the earlier."""
    bound = np.partition(values, MOST_WORST)[MOST_WORST] if len(values) > MOST_WORST else np.inf
    places = np.flatnonzero((values <= bound) & (values < np.inf))
    return places[values[places].argsort(kind="stable")[:MOST_WORST]]
