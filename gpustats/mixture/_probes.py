"""Clusters that are too rare for the race's sample to show.

Such a cluster is among the rows that the leader explains worst, or else shares a light component
with another. So variations of the leader give up a component that it hardly needs, and put it at
those rows or split a light one with it. All the rows then judge them.
"""

import numpy as np

from gpustats._fitting import racing, spots
from gpustats._fitting.racing import Field
from gpustats._runtime import pieces
from gpustats._runtime.progress import Progress
from gpustats._runtime.tables import pick
from gpustats.distributions._gaussian.factors import LOG_2PI
from gpustats.mixture import _variations
from gpustats.mixture._data import Data, groups
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._records import Worst
from gpustats.mixture._reference.expectation import density_of
from gpustats.mixture._surface import Mixtures

_ROWS_FOR_A_WORST, _N_SEEDS = 128, 16
_LEAST_GAIN = 10  # nats, beyond one for each parameter of a component
_LIGHT_ROWS, _MOST_SPLITS = 32, 3  # A light component has fewer rows than that in the sample.
_N_STEPS, _MOST_ROUNDS = 2, 16


class RareClusters:
    """The search in data whose race saw `n_sampled` rows of each member."""

    def __init__(
        self, data: Data, layout: ParameterLayout, surface: Mixtures, n_sampled: int
    ) -> None:
        self._data, self._layout, self._surface, self._n_sampled = data, layout, surface, n_sampled
        self._n_worst = min(max(data.longest // _ROWS_FOR_A_WORST, _N_SEEDS), spots.MOST_WORST)

    def improve(self, field: Field, owners: np.ndarray, margin: float, bar: Progress) -> None:
        """Changes finalists that have their scores on all the rows."""
        sampled = self._data.members["n_rows"][owners] > self._n_sampled
        racing.challenge(field, owners, self._rivals, _MOST_ROUNDS, margin, bar, sampled)

    def _rivals(self, leaders: np.ndarray, owners: np.ndarray, _: int) -> Field:
        """The variations that are worth a trial, after it. The others score -inf."""
        layout, rows = self._layout, self._surface.rows[owners, None]
        gains, shares, means = np.split(self._additions(leaders, owners), [1, 2], axis=1)
        weights = np.exp(layout.split(leaders).log_weights)
        can_split = weights * rows > 4 * (layout.n_dims + 1)
        light = can_split & (weights * self._n_sampled < _LIGHT_ROWS)
        worthwhile = gains > _LEAST_GAIN + layout.n_parameters / layout.n_components
        shares = np.where(worthwhile, shares, 0)[:, 0]
        points, tried = _variations.for_rare_clusters(
            layout, leaders, means, shares, light, _MOST_SPLITS
        )
        tried = tried[:, tried.any(axis=0)]
        rivals = Field(np.zeros((*tried.shape, layout.size)), np.full(tried.shape, -np.inf))
        if len(points):
            ends, scores = self._surface.run(points, owners[tried.nonzero()[0]], _N_STEPS)
            rivals.points[tried], rivals.scores[tried] = ends, np.fmax(scores, -np.inf)
        return rivals

    def _additions(self, leaders: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """Each leader's `_best_addition`."""
        data, layout, size = self._data, self._layout, self._n_worst
        members, parameters = pick(data.members, owners), data.call.send(leaders)
        members["slot"], blanks = np.arange(len(members)), _usual_surprises(layout, leaders)
        data.plan(members, layout, layout.paths(leaders), scoring=True)
        rows, weight = self._surface.rows[owners, None], data.total_weight[owners, None]
        found = np.empty((len(owners), 2 + layout.n_dims))
        at_once = pieces.CPU_PIECE_BYTES // (8 * size * (_N_SEEDS + layout.n_dims)) + 1
        for _, group in groups(data.call, members):
            slots = group.members["slot"]
            worst = data.call.backend.worst_rows(
                data.rows, group, layout, parameters, blanks[slots], size
            )
            worst = worst._replace(weights=worst.weights * (rows / weight)[slots])
            for span in pieces.spans(len(slots), at_once):
                own, part = slots[span], Worst._make(array[span] for array in worst)
                found[own] = _best_addition(layout, leaders[own], part, blanks[own], rows[own])
        return found


def _usual_surprises(layout: ParameterLayout, points: np.ndarray) -> np.ndarray:
    """(B, D). If a gap counts as such an entry, the rows' order does not depend on the units."""
    parts = layout.split(points)
    logs = np.log(np.broadcast_to(layout.variances(parts.whiteners), parts.means.shape))
    return (1 + LOG_2PI) / 2 - (np.exp(parts.log_weights)[:, None] @ logs)[:, 0]


def _best_addition(
    layout: ParameterLayout, leaders: np.ndarray, worst: Worst, blanks: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """`spots.best` for a component with the covariance of the heaviest."""
    parts, each, x = layout.split(leaders), np.arange(len(leaders))[:, None], worst.points
    heaviest, seen = parts.log_weights.argmax(axis=1)[:, None], ~np.isnan(x)
    ranks = spots.ranks(_N_SEEDS, x.shape[1])
    seeds = each, (-worst.surprises).argsort(axis=1, kind="stable")[:, ranks]
    means = np.where(seen[seeds], x[seeds], parts.means[each, heaviest])

    # The seeds' densities are those of a mixture whose components share one covariance.
    alike = ParameterLayout(_N_SEEDS, layout.n_dims, "diag" if layout.diagonal else "tied")
    own = heaviest * (layout.covariance_type != "tied")
    own = own.repeat(_N_SEEDS, axis=1) if layout.diagonal else own
    added = parts._replace(
        log_weights=np.full(means.shape[:2], np.log(1 / _N_SEEDS)),
        factors=parts.factors[each, own],
        whiteners=parts.whiteners[each, own],
    )
    peak = (parts.offsets + parts.shift - parts.log_weights)[each, heaviest]
    at_peak = peak + worst.surprises - (~seen @ blanks[..., None])[..., 0]

    def distances(means: np.ndarray) -> np.ndarray:
        return density_of(alike, added._replace(means=means), not seen.all()).distances(x)

    return spots.best(x, worst.weights, at_peak, means, distances, rows)
