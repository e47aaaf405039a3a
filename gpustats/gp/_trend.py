"""A mean that is linear in some predictors, with coefficients by generalised least squares.

The predictors are the last columns of x. A member's *basis* is an intercept and its predictors,
made orthonormal, so that raw years or map coordinates lose no digits.
"""

from typing import NamedTuple

import numpy as np

from gpustats._runtime.arrays import Array, is_on_gpu, to_host
from gpustats._runtime.slices import row_numbers
from gpustats.gp._backend import Call
from gpustats.gp._data import Data, Queries
from gpustats.gp._joint import host_normals
from gpustats.gp._records import MEAN, Moments, Priors
from gpustats.gp._solved import Solve, Solved

COLLINEAR = (
    "The predictors are collinear, or the points too few for them",
    "An intercept is always added, so leave out any constant column.",
)
_OTHER_DRAWS = np.uint64(0x9E3779B97F4A7C15)  # It turns the function's key into the trend's.
_LEAST_LEFT = 1e-11  # of a column, once the earlier ones are taken out of it


def _orthonormalised(
    columns: np.ndarray, owners: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """(K, rows) orthonormal for each owner, and the (count, K, K) matrices that the columns were
    multiplied by, which are NaN if they were collinear. This is Gram and Schmidt's, done twice."""
    columns, turns = columns.copy(), np.tile(np.eye(len(columns)), (count, 1, 1))
    for j, column in enumerate(columns):
        before = np.sqrt(np.bincount(owners, column**2, count))
        for i in [*range(j)] * 2:
            shares = np.bincount(owners, column * columns[i], count)
            column -= shares[owners] * columns[i]
            turns[..., j] -= shares[:, None] * turns[..., i]
        size = np.sqrt(np.bincount(owners, column**2, count))
        size = np.where(size > _LEAST_LEFT * before, size, np.nan)
        column /= size[owners]
        turns[..., j] /= size[:, None]
    return columns, turns + 0 * turns.sum(axis=(1, 2), keepdims=True)


class Step(NamedTuple):
    """From some residuals to the best coefficients of the basis."""

    change: np.ndarray  # (members, K)
    root: np.ndarray  # (members, K, K), of their covariance
    gain: np.ndarray  # in nats
    columns: Solved  # whose outputs are the residuals, and then the basis


class Basis:
    """`plain` is the data without predictors, and with the residuals of ordinary least squares."""

    def __init__(self, data: Data, n_predictors: int) -> None:
        counts, is_seen = data.member_rows()[1], ~np.isnan(data.y)
        self._owners, count = np.arange(len(counts)).repeat(counts), len(counts)
        owners, given = self._owners[is_seen], data.x[is_seen, -n_predictors:]
        self._centres = np.zeros((count, n_predictors))
        self._centres[owners] = given  # Any one point will do, and subtracting it rounds little.
        raw = np.vstack([np.ones(len(owners)), (given - self._centres[owners]).T])
        columns, self._turns = _orthonormalised(raw, owners, count)
        self.is_collinear = np.isnan(self._turns[:, 0, 0])
        self.values = self.at(data.x[:, -n_predictors:], self._owners)
        self.start = self._projected(columns, data.y[is_seen], owners)
        self.plain = data._replace(x=np.ascontiguousarray(data.x[:, :-n_predictors]))
        self.plain = self.less(self.plain, self.start)

    def _projected(self, columns: np.ndarray, y: np.ndarray, owners: np.ndarray) -> np.ndarray:
        return np.column_stack([np.bincount(owners, own * y, len(self._turns)) for own in columns])

    def at(self, predictors: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """(rows, K) for those members."""
        found = self._turns[owners, 0]
        for i, column in enumerate((predictors - self._centres[owners]).T, 1):
            found += column[:, None] * self._turns[owners, i]
        return found

    def less(self, data: Data, coefficients: np.ndarray) -> Data:
        """A member whose coefficients are NaN keeps its y."""
        trend = np.vecdot(self.values, coefficients[self._owners])
        return data._replace(y=data.y - np.nan_to_num(trend))

    def in_own_units(self, columns: np.ndarray) -> np.ndarray:
        """(members, K, any) coefficients of the basis, as those of an intercept and predictors."""
        found = self._turns @ columns
        found[:, :1] -= self._centres[:, None] @ found[:, 1:]
        return found

    def step(self, plain: Data, priors: Priors, solve: Solve, call: Call) -> Step:
        is_seen, size = ~np.isnan(plain.y), 1 + self.values.shape[1]
        y = np.column_stack(
            [plain.y, np.where(is_seen[:, None], np.nan_to_num(self.values), np.nan)]
        )
        noise = plain.point_noise
        noise = noise if noise is None else noise[:, None].repeat(size, axis=1)
        rows = priors.rows.copy()
        rows[:, MEAN] = 0
        columns = solve(Data(plain.x, y, noise, plain.lengths, (size,)), priors._replace(rows=rows))
        residuals, *others = columns.whitened(call).T
        units, root = _orthonormalised(np.array(others), self._owners, len(rows))
        pulls = self._projected(units, residuals, self._owners)
        return Step(np.vecdot(root, pulls[:, None]), root, (pulls**2).sum(axis=1) / 2, columns)


class TrendGP:
    """It is `Solved`. The coefficients' uncertainty reaches a point through its *leverage*: what
    kriging cannot tell of its basis, in units of their errors."""

    def __init__(self, call: Call, basis: Basis, priors: Priors, solve: Solve) -> None:
        self.place, self.basis, self._n_dims = call.place, basis, basis.plain.x.shape[1]
        self._step = step = basis.step(basis.plain, priors, solve, call)
        self._weights, self.residuals = (
            basis.start + step.change,
            basis.less(basis.plain, step.change),
        )
        rows = priors.rows.copy()
        rows[:, MEAN] = 0 * step.gain
        self.plain = solve(self.residuals, priors._replace(rows=rows))

    @property
    def coefficients(self) -> np.ndarray:
        return self.basis.in_own_units(self._weights[..., None])[..., 0]

    @property
    def covariance(self) -> np.ndarray:
        """Of the coefficients."""
        root = self.basis.in_own_units(self._step.root)
        return root @ root.mT

    def summarised(self, call: Call) -> Array:
        return self.plain.summarised(call)

    def whitened(self, call: Call) -> np.ndarray:
        return self.plain.whitened(call)

    def slopes(self, call: Call, queries: Queries) -> Moments:
        raise ValueError("How the predictors change with x is unknown, so there is no gradient.")

    def _asked(self, call: Call, queries: Queries) -> tuple[Queries, np.ndarray, np.ndarray]:
        """Without their predictors; and the basis and the member of each result."""
        first, counts = queries.extent.locate(self.residuals.extents()[0].batch_shape)
        owners, x_new = np.arange(len(counts)).repeat(counts), queries.x_new
        predictors = to_host(x_new).reshape(-1, x_new.shape[-1])[:, self._n_dims :]
        values = np.zeros((len(owners), self._weights.shape[1]))
        if predictors.shape[1]:
            values = self.basis.at(predictors[row_numbers(first, counts)], owners)
        return queries._replace(x_new=x_new[..., : self._n_dims]), values, owners

    def _leverage(self, unexplained: np.ndarray, owners: np.ndarray) -> Array:
        roots = self._step.root.swapaxes(0, 1)
        return sum(
            own[:, None] * root[owners] for own, root in zip(unexplained.T, roots, strict=True)
        )

    def _leverage_at(self, call: Call, queries: Queries, term: int | None) -> np.ndarray:
        plain, values, owners = self._asked(call, queries)
        kriged = to_host(self._step.columns.predict(call, plain, term, False).mean)
        return self._leverage(values - kriged.reshape(-1, kriged.shape[-1])[:, 1:], owners)

    def predict(self, call: Call, queries: Queries, term: int | None, spreads: bool) -> Moments:
        """A term has no trend, and its new points no predictors."""
        plain, values, owners = self._asked(call, queries)
        mean, variance = self.plain.predict(call, plain, term, spreads)
        mean = mean + call.put(np.vecdot(values, self._weights[owners]).reshape(mean.shape))
        if not spreads:
            return Moments(mean, None)
        added = (self._leverage_at(call, queries, term) ** 2).sum(axis=1)
        return Moments(mean, variance + call.put(added.reshape(mean.shape)))

    def covariances(self, call: Call, queries: Queries, noise: np.ndarray) -> Array:
        found = self.plain.covariances(call, self._asked(call, queries)[0], noise)
        leverage = self._leverage_at(call, queries, None)
        leverage = leverage.reshape(*found.shape[:3], leverage.shape[1])
        added = (leverage @ leverage.mT)[..., None]
        return found + (call.put(added) if is_on_gpu(found) else added)

    def deviations(self, call: Call, queries: Queries, n_samples: int, key: np.uint64) -> Array:
        plain, values, owners = self._asked(call, queries)
        found = to_host(self.plain.deviations(call, plain, n_samples, key))
        leverage, copies = self._leverage_at(call, queries, None), max(queries.copies, 1)
        sets = np.arange(len(owners)) // queries.shape[-1] if queries.folded else owners
        numbers, key = np.arange(len(self._weights) * copies), key ^ _OTHER_DRAWS
        draws = host_normals(call, numbers, slice(0, n_samples), values.shape[1], key)
        for own, draw in zip(leverage.T, draws.T, strict=True):
            found[..., 0] += own * draw[:, sets]
        return found

    def held_out(self, call: Call, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients too are found without the point."""
        y, values, size = self.residuals.y, self.basis.values, 1 + self._weights.shape[1]
        counts = self.residuals.member_rows()[1]
        owners, (mean, variance) = (
            np.arange(len(counts)).repeat(counts),
            self.plain.held_out(call, noise),
        )
        kriged = self._step.columns.held_out(call, noise.repeat(size))[0].reshape(-1, size)[:, 1:]
        added = (self._leverage(values - kriged, owners) ** 2).sum(axis=1)
        share = np.where(np.isnan(y), 0, added / (variance + noise))
        stretch = np.where(share < 1 - 1e-9, 1 / (1 - share), np.nan)
        mean = mean - np.where(np.isnan(y), 0, (y - mean) * (stretch - 1))
        return mean + np.vecdot(values, self._weights[owners]), variance + added * stretch
