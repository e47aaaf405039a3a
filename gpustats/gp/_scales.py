"""The sizes of each owner's data, on which a fit's starts and default bounds rest.

An owner has one set of hyperparameters. It is a member, or a whole batch that shares them.
"""

from typing import NamedTuple

import numpy as np

from gpustats._fitting import scales
from gpustats.gp._data import Data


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
    def of(cls, data: Data, mean: np.ndarray | None, shared: bool) -> "Scales":
        """`data` has rows for each member. `mean` (members,) is the centre if it is held."""
        first, counts = data.member_rows()
        y = data.y.reshape(len(data.x), data.n_outputs)
        of_y = [a[:, 0] for a in moments(data, y, mean, shared, pool_outputs=True)]
        seen = ~np.isnan(y).all(axis=1, keepdims=True)
        x = data.x if seen.all() else np.where(seen, data.x, np.nan)
        low, high = _by_member(data, np.fmin, x), _by_member(data, np.fmax, x)
        places = np.arange(scales.SAMPLE_ROWS // 2) * 2 / scales.SAMPLE_ROWS
        cores = high - low
        if len(x):
            sample = x[
                (first[:, None] + (counts[:, None] * places).astype(int)).clip(max=len(x) - 1)
            ]
            cores = np.sqrt(12 * scales.robust_variances(cores**2 / 12, sample))
        sizes = [high - low, cores, np.maximum(high, -low)]
        if shared:
            counts, of_y = counts.mean(keepdims=True), [a[:1] for a in of_y]
            sizes = [size.max(axis=0, keepdims=True) for size in sizes]
        return cls._make([np.maximum(counts, 1), *of_y, *(np.where(s > 0, s, 1) for s in sizes)])


def moments(
    data: Data, y: np.ndarray, mean: np.ndarray | None, shared: bool, pool_outputs: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The centre of y, its positive variance about that, and whether it varies at all.

    Each is (members, outputs or 1).
    """

    def totals(rows: np.ndarray) -> np.ndarray:
        found = _by_member(data, np.add, rows)
        found = found.sum(axis=1, keepdims=True) if pool_outputs else found
        return found.sum(axis=0) + 0 * found if shared else found

    seen, counts = ~np.isnan(y), data.member_rows()[1]
    n_seen = np.maximum(totals(seen), 1)
    centre = totals(np.where(seen, y, 0)) / n_seen if mean is None else mean[:, None] + 0 * n_seen
    variance = totals(np.where(seen, y - centre.repeat(counts, axis=0), 0) ** 2) / n_seen
    varies = variance > (1e-14 * centre) ** 2
    return centre, np.where(varies, variance, np.where(centre, centre**2, 1)), varies


def _by_member(data: Data, operation: np.ufunc, rows: np.ndarray) -> np.ndarray:
    first, counts = data.member_rows()
    found = np.zeros((len(first), rows.shape[1]))
    found[counts > 0] = operation.reduceat(rows, first[counts > 0], dtype=float)
    return np.nan_to_num(found)
