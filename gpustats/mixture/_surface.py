"""A mixture's likelihood, as the driver climbs it. A point is a row of packed parameters."""

from typing import Any

import numpy as np

from gpustats._fitting import coordinates, racing
from gpustats._fitting.acceleration import Climbs, Step, accelerate
from gpustats._fitting.stopping import Goal
from gpustats._fitting.surface import Ascent
from gpustats._runtime.arrays import FLOAT32, Array
from gpustats._runtime.progress import Progress
from gpustats._runtime.reductions import across
from gpustats._runtime.tables import largest, pick
from gpustats.mixture import _variations
from gpustats.mixture._data import Data
from gpustats.mixture._em import Runs, iterate
from gpustats.mixture._layout import Components, ParameterLayout
from gpustats.mixture._records import IterationRule

# Plain steps before the accelerated ones. They need no host, which matters in a large batch.
_FEW_PLAIN, _MANY_PLAIN, _LARGE_BATCH = 8, 250, 256
RACE_GAIN = 1e-4
_MOST_ROWS = 1e9  # that weights may stand for


class Mixtures:
    """The driver's `Surface`. Owners are members of the data, and `units` (B, D) the floors'.

    A runner in a race rests once a step gains fewer nats than `least_gain`. Scores count the
    weight of each member as so many `rows`.
    """

    def __init__(
        self,
        data: Data,
        layout: ParameterLayout,
        share: float,
        units: np.ndarray | None,
        bar: Progress,
        least_gain: float = RACE_GAIN,
    ) -> None:
        self._data, self._layout, self._bar, self._least_gain = data, layout, bar, least_gain
        self._share, self._units, self._weight = share, units, data.total_weight
        rounding = 1e-6 if data.dtype == FLOAT32 else 1e-13
        self._rounding = rounding * self._weight * layout.n_dims
        self.goal = Goal.of(data.n_counted, self._weight, layout.n_parameters)
        self.rows = np.maximum(data.n_counted, np.minimum(self._weight, _MOST_ROWS))
        if data.sampled is not None:
            self.rows = np.where(data.n_counted > data.sampled, data.sampled, self.rows)

    def _runs(self, points: np.ndarray, owners: np.ndarray) -> Runs:
        return Runs.packed(self._data, pick(self._data.members, owners), self._layout, points)

    def _iterate(
        self, runs: Runs, owners: np.ndarray, tol: float, max_iter: int, **options: Any
    ) -> Array:
        units = None if self._units is None else self._data.call.send(self._units[owners])
        rule = IterationRule(self._share, tol, max_iter)
        return iterate(self._data, runs, rule, variances=units, **options)

    def _ends(self, runs: Runs) -> tuple[np.ndarray, np.ndarray]:
        value = np.where(runs.failed, np.nan, runs.members["log_likelihood"])
        return self._data.call.fetch(runs.parameters), value

    def run(
        self, points: np.ndarray, owners: np.ndarray, n_steps: int
    ) -> tuple[np.ndarray, np.ndarray]:
        tol = self._least_gain / max(self.rows.max(), self._data.longest)
        self._iterate(runs := self._runs(points, owners), owners, tol, n_steps, bar=self._bar)
        ends, value = self._ends(runs)
        return ends, self.scores(ends, owners, value)

    def iterate(self, points: np.ndarray, owners: np.ndarray, max_iter: int) -> Ascent:
        most = _MANY_PLAIN if self._data.n_in_batch >= _LARGE_BATCH else _FEW_PLAIN
        tol = float(np.fmin.reduce(self.goal.step / self._weight) / 20)
        runs = self._runs(points, owners)
        history = self._iterate(runs, owners, tol, min(max_iter, most), bar=self._bar)
        n_iter, stop = runs.members["n_iter"].copy(), runs.members["stop"].copy()
        history = self._data.call.fetch(history)[:, : 1 + largest(n_iter)]
        return Ascent(*self._ends(runs), n_iter, stop, history)

    def accelerate(self, start: Ascent, owners: np.ndarray, max_iter: int) -> Ascent:
        call = self._data.call
        if not call.on_gpu:
            return accelerate(self, start.points, owners, max_iter, self._bar)
        runs, goal = self._runs(start.points, owners), self.goal.at(owners)
        fields = {"weight": self._weight[owners], "rounding": self._rounding[owners]}
        width = self._layout.n_coordinates
        climbs = Climbs.begin(call, runs.parameters, start.value, width, goal, **fields)
        options = {"bar": self._bar, "score": False, "climbs": climbs}
        return climbs.ascent(call, self._iterate(runs, owners, 0.0, max_iter + 1, **options))

    def step(self, points: np.ndarray, owners: np.ndarray) -> Step:
        self._iterate(runs := self._runs(points, owners), owners, 0.0, 1, score=False)
        following, value = self._ends(runs)
        layout, weight = self._layout, self._weight[owners, None]
        old, new = layout.split(points), layout.split(following)
        weights = np.exp(new.log_weights)
        shifts, counts = new.means - old.means, weights * weight
        direction, information = coordinates.joined(
            [
                coordinates.rate_step(np.exp(old.log_weights), weights, weight),
                *coordinates.gaussian_step(layout, counts, old.whiteners, shifts, new.covariances),
            ]
        )
        slack = self._rounding[owners] + 1e-14 * abs(value)
        slack += (counts * self._floor_shares(old, owners)).sum(axis=1)
        return Step(value, direction, information, following, slack)

    def move(self, points: np.ndarray, steps: np.ndarray) -> np.ndarray:
        parts, reader = self._layout.split(points), coordinates.Reader(steps)
        log_weights = coordinates.moved_log_probabilities(parts.log_weights, reader)
        moved = coordinates.moved_gaussians(self._layout, parts.means, parts.factors, reader)
        return self._layout.pack(log_weights, *moved)

    def _floor_shares(self, parts: Components, owners: np.ndarray) -> np.ndarray:
        """For each covariance, about how many directions owe their variance to the floor."""
        units = np.ones((1, self._layout.n_dims)) if self._units is None else self._units[owners]
        squares = (parts.whiteners**2).reshape(*parts.whiteners.shape[:2], -1)
        units = np.tile(units, squares.shape[2] // units.shape[1])
        return self._share * np.einsum("bke,be->bk", squares, units)

    def _flaws(self, parts: Components, owners: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each component's rows, whether those are too few, and whether it has collapsed."""
        layout, rows = self._layout, np.exp(parts.log_weights) * self.rows[owners, None]
        floored = np.rint(self._floor_shares(parts, owners))
        # Constant or collinear columns put every component on the floor, and so tell against none.
        inherent = across(np.minimum, floored, True).clip(max=layout.n_dims - 1)
        thin = rows < (4 if layout.diagonal or layout.pooled else 2 * (layout.n_dims + 1))
        return rows, thin, np.broadcast_to(floored > inherent, rows.shape)

    def flawed(self, points: np.ndarray, owners: np.ndarray) -> np.ndarray:
        _, thin, collapsed = self._flaws(self._layout.split(points), owners)
        return thin | collapsed

    def scores(self, points: np.ndarray, owners: np.ndarray, value: np.ndarray) -> np.ndarray:
        layout, parts = self._layout, self._layout.split(points)
        rows, thin, collapsed = self._flaws(parts, owners)
        scores = value * (self.rows / self._weight)[owners]
        if len(own := np.flatnonzero(across(np.logical_or, thin | collapsed))):
            whiteners = layout.variances(parts.whiteners[own])
            peaks = np.broadcast_to(np.log(whiteners).sum(axis=2), rows[own].shape)
            scores[own] -= racing.discount(rows[own], peaks, thin[own], collapsed[own])
        return scores

    def kicks(self, points: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _variations.kicks(self._layout, points)
