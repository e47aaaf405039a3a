"""Where a fit's search starts, and its default bounds: both follow the scales of the data.

An owner has one set of hyperparameters. It is a member, or a whole batch that shares them.
"""

from typing import NamedTuple

import numpy as np

from gpustats.gp._data import Data
from gpustats.gp._priors import Layout, scale_for
from gpustats.gp._records import MEAN, NOISE, SCALE, Form, Leaf, Node

CANDIDATES = 4  # for each start from the data, of which the likeliest is taken
_NOISE_SHARES = 0.3, 0.01
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly around a circle.
# How far a hyperparameter may go, either way, from what the data suggests.
_VARIANCE_RANGE, _OTHER_RANGE = 1e10, 1e6


class Scales(NamedTuple):
    """Of each owner's data."""

    n_points: np.ndarray
    centre: np.ndarray  # of y
    variance: np.ndarray  # of y about that; positive
    spans: np.ndarray  # (owners, D); positive
    reaches: np.ndarray  # (owners, D): the largest size of each column; positive

    @classmethod
    def of(cls, data: Data, mean: np.ndarray | None, shared: bool) -> "Scales":
        """`data` has rows for each member. `mean` (members,) is the centre if it is held."""
        first, counts = data.member_rows()
        filled = counts > 0

        def by_member(operation: np.ufunc, rows: np.ndarray) -> np.ndarray:
            found = np.zeros((len(first), rows.shape[1]))
            found[filled] = operation.reduceat(rows, first[filled], dtype=float)
            return np.nan_to_num(found)

        def by_owner(rows: np.ndarray) -> np.ndarray:
            totals = by_member(np.add, rows).sum(axis=1)
            return np.full_like(totals, totals.sum()) if shared else totals

        y = data.y.reshape(len(data.x), data.n_outputs)
        seen = ~np.isnan(y)
        n_seen = np.maximum(by_owner(seen), 1)
        centre = by_owner(np.where(seen, y, 0)) / n_seen if mean is None else mean
        variance = by_owner(np.where(seen, y - centre.repeat(counts)[:, None], 0) ** 2) / n_seen
        variance = np.where(
            variance > (1e-14 * centre) ** 2, variance, np.where(centre, centre**2, 1)
        )
        x = data.x if seen.all() else np.where(seen.any(axis=1, keepdims=True), data.x, np.nan)
        low, high = by_member(np.fmin, x), by_member(np.fmax, x)
        sizes = high - low, np.maximum(high, -low)
        if shared:
            counts, centre, variance = counts.mean(keepdims=True), centre[:1], variance[:1]
            sizes = sizes[0].max(axis=0, keepdims=True), sizes[1].max(axis=0, keepdims=True)
        return cls(np.maximum(counts, 1), centre, variance, *(np.where(s > 0, s, 1) for s in sizes))


class Starter:
    """Rows of priors (owners, width) for a piece of the owners."""

    def __init__(self, layout: Layout, given: np.ndarray, free: np.ndarray, scales: Scales) -> None:
        self._layout, self._free, self._scales = layout, free, scales
        self.given = given.copy()
        self.given[:, SCALE] = scale_for(scales.variance) + 0 * given[:, SCALE]
        for place, value in ((NOISE, 0.1 * scales.variance), (MEAN, scales.centre)):
            if free[place]:
                self.given[:, place] = value

    def candidates(self, n_starts: int) -> np.ndarray:
        """(owners, n_starts, CANDIDATES, width). The starts share out the length scales."""
        count = n_starts * CANDIDATES
        rows = [
            self._suggested((i + 0.5) / count, _NOISE_SHARES[i % 2], i >= CANDIDATES)
            for i in range(count)
        ]
        return np.stack(rows, axis=1).reshape(len(self.given), n_starts, CANDIDATES, -1)

    def bounds(self, least_noise: float) -> np.ndarray:
        """(2, owners, width). They hold the given values, whatever those are."""
        usual, powers = self._suggested(0.5, 0.5, True), self._layout.powers
        ranges = np.full(len(powers), _OTHER_RANGE)
        for name, places in self._layout.places.items():
            if name.endswith(("variance", "noise")):
                ranges[places] = _VARIANCE_RANGE
        low, high = np.minimum(usual / ranges, self.given), np.maximum(usual * ranges, self.given)
        low[:, NOISE] = least_noise * self._scales.variance
        low[:, MEAN], high[:, MEAN] = -np.inf, np.inf
        return np.stack([low, high])

    def _suggested(self, detail: float, noise_share: float, seeks_periods: bool) -> np.ndarray:
        """`detail` runs from 0, for length scales near the data's span, to 1, for its spacing."""
        rows = self.given.copy()
        self._put(rows, range(NOISE, NOISE + 1), noise_share * self._scales.variance[:, None])
        self._share(rows, self._layout.form, (1 - noise_share) * self._scales.variance)
        leaves, lever = _leaves(self._layout.form), np.ones((len(rows), 1))
        for i, (kind, columns, places) in enumerate(leaf for leaf in leaves if leaf.places[1:]):
            own, count = (detail + i * _GOLDEN) % 1, len(places[1])
            if kind == "linear":
                spans, reaches = (_norms(a, columns, count) for a in self._scales[-2:])
                self._put(rows, places[1], 1 / spans)
                lever = np.maximum(lever, (reaches / spans).max(axis=1, keepdims=True))
            elif kind != "periodic":
                self._put(rows, places[1], 1 / self._lengths(columns, count, own))
            elif seeks_periods:
                self._put(rows, places[2], 0.5 / self._lengths(columns, len(places[2]), own))
        for leaf in leaves:  # A line through data far from zero has a large intercept.
            if leaf.kind == "constant":
                self._put(rows, leaf.places[0], rows[:, leaf.places[0]] * lever**2)
        return rows

    def _lengths(self, columns: tuple[int, ...] | None, count: int, detail: float) -> np.ndarray:
        spans = self._scales.spans
        steps = np.maximum(self._scales.n_points ** (1 / len(columns or spans.T)), 2)[:, None]
        return _norms(spans, columns, count) * steps ** (-1.2 * detail) / 2

    def _put(self, rows: np.ndarray, places: range, values: np.ndarray) -> None:
        if self._free[places.start]:
            rows[:, places] = values

    def _share(self, rows: np.ndarray, form: Form, variance: np.ndarray) -> np.ndarray:
        """Gives a covariance that variance, as far as it is free. Returns what it then has."""
        if not isinstance(form, Node):
            self._put(rows, form.places[0], variance[:, None])
            return rows[:, form.places[0].start]
        if form.kind == "Plus":
            return self._share(rows, form.left, variance / 2) + self._share(
                rows, form.right, variance / 2
            )
        right = self._share(rows, form.right, np.ones(len(rows))).copy()
        left = self._share(rows, form.left, variance / right)
        return left * self._share(rows, form.right, variance / left)


def _leaves(form: Form) -> list[Leaf]:
    return _leaves(form.left) + _leaves(form.right) if isinstance(form, Node) else [form]


def _norms(sizes: np.ndarray, columns: tuple[int, ...] | None, count: int) -> np.ndarray:
    """One length for the columns together, or one for each that adds up to the same."""
    sizes = sizes if columns is None else sizes[:, columns]
    return np.linalg.norm(sizes, axis=1, keepdims=True) if count == 1 else sizes * count**0.5
