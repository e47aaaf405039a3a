"""The sizes of each owner's data, on which a fit's starts and default bounds rest.

An owner has one set of hyperparameters. It is a member, or a pool of members that share them.
"""

import math
from typing import NamedTuple

import numpy as np

from gpustats._fitting import scales
from gpustats._runtime.arrays import Shape
from gpustats._runtime.slices import row_numbers
from gpustats.gp._data import Data


class Owners(NamedTuple):
    """Of a flat batch of members. Every owner has some."""

    shape: Shape  # of the fit
    of_members: np.ndarray
    members: np.ndarray  # each owner's in turn
    counts: np.ndarray

    @classmethod
    def of(cls, batch_shape: Shape, shared: bool | np.ndarray) -> "Owners":
        """`shared` is true for one pool, or is each member's pool."""
        each = np.arange(math.prod(batch_shape))
        if not isinstance(shared, np.ndarray):
            counts = np.array([len(each)]) if shared else np.ones_like(each)
            return cls(() if shared else batch_shape, each * (not shared), each, counts)
        counts = np.bincount(shared)
        return cls(counts.shape, shared, shared.argsort(kind="stable"), counts)

    @property
    def firsts(self) -> np.ndarray:
        """Each owner's first member."""
        return self.members[self.counts.cumsum() - self.counts]

    def members_of(self, owners: np.ndarray) -> np.ndarray:
        starts = (self.counts.cumsum() - self.counts)[owners]
        return self.members[row_numbers(starts, self.counts[owners])]

    def pooled(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        """The members' values, reduced for each owner."""
        if len(self.counts) == len(self.members):
            return values[self.members]
        return operation.reduceat(values[self.members], self.counts.cumsum() - self.counts)


class Scales(NamedTuple):
    """Of each owner's data."""

    n_points: np.ndarray
    centre: np.ndarray  # of y
    variance: np.ndarray  # of y about that; positive
    varies: np.ndarray  # whether y does; if not, the variance is made up
    spans: np.ndarray  # (owners, D); positive
    cores: np.ndarray  # (owners, D): the same, less what far points and wide gaps add
    reaches: np.ndarray  # (owners, D): the largest size of each column; positive

    @classmethod
    def of(cls, data: Data, mean: np.ndarray | None, owners: Owners) -> "Scales":
        """`data` has rows for each member. `mean` (members,) is the centre if it is held."""
        first, counts = data.member_rows()
        y = data.y.reshape(len(data.x), data.n_outputs)
        of_y = [a[owners.firsts, 0] for a in moments(data, y, mean, owners, pool_outputs=True)]
        x, extremes = data.x, [np.minimum, np.maximum]  # These take a third of the time of `fmin`.
        if (is_missing := np.isnan(y)).any():
            x, extremes = (
                np.where(is_missing.all(axis=1, keepdims=True), np.nan, x),
                [np.fmin, np.fmax],
            )
        low, high = (_by_member(data, own, x) for own in extremes)
        places = np.arange(scales.SAMPLE_ROWS // 2) * 2 / scales.SAMPLE_ROWS
        cores = high - low
        if len(x):
            sample = x[
                (first[:, None] + (counts[:, None] * places).astype(int)).clip(max=len(x) - 1)
            ]
            cores = np.sqrt(12 * scales.robust_variances(cores**2 / 12, sample))
        sizes = [owners.pooled(np.maximum, a) for a in (high - low, cores, np.maximum(high, -low))]
        counts = owners.pooled(np.add, counts) / owners.counts
        return cls._make([np.maximum(counts, 1), *of_y, *(np.where(s > 0, s, 1) for s in sizes)])


def moments(
    data: Data, y: np.ndarray, mean: np.ndarray | None, owners: Owners, pool_outputs: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The centre of y, its positive variance about that, and whether it varies at all.

    Each is (members, outputs or 1).
    """

    def pooled(found: np.ndarray) -> np.ndarray:
        found = found.sum(axis=1, keepdims=True) if pool_outputs else found
        return owners.pooled(np.add, found)[owners.of_members]

    def totals(rows: np.ndarray) -> np.ndarray:
        return pooled(_by_member(data, np.add, np.where(is_missing, 0, rows) if has_gaps else rows))

    is_missing, counts = np.isnan(y), data.member_rows()[1]
    has_gaps, each = is_missing.any(), np.ones((len(counts), y.shape[1]))
    n_seen = np.maximum(totals(~is_missing) if has_gaps else pooled(counts[:, None] * each), 1)
    centre = totals(y) / n_seen if mean is None else mean[:, None] + 0 * n_seen
    squares = (centre * each).repeat(counts, axis=0)
    squares -= y
    variance = totals(np.square(squares, out=squares)) / n_seen
    varies = variance > (1e-14 * centre) ** 2
    return centre, np.where(varies, variance, np.where(centre, centre**2, 1)), varies


def _by_member(data: Data, operation: np.ufunc, rows: np.ndarray) -> np.ndarray:
    first, counts = data.member_rows()
    found = np.zeros((len(first), rows.shape[1]))
    found[counts > 0] = operation.reduceat(rows, first[counts > 0], dtype=float)
    return np.nan_to_num(found)
