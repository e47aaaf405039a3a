"""The order of a member's points, and each one's nearest, on the host."""

import numpy as np
from scipy.spatial import KDTree

from gpustats.gp._data import Data
from gpustats.gp._priors import angle_of
from gpustats.gp._records import Priors, leaves_of
from gpustats.gp.covariances import HALF_TURN, Linear, Periodic

_GROWTH = 1.5  # of the points in one tree over those in the last
_QUERIES_AT_ONCE = 2**17
_ANGLE_STEP, _OCTAVE_STEP = 15, 0.5  # of degrees, and of length scales


def metrics(priors: Priors, n_dims: int, ranges: np.ndarray | None = None) -> np.ndarray:
    """(members, D, D): points times these are as far apart as they are in length scales.

    Given the `ranges` of each member's columns they are rounded coarsely, so that hyperparameters
    which are nearly equal share neighbours. Measuring in ranges keeps the columns' units out of it.
    """
    rows = np.nan_to_num(priors.rows, nan=1.0)
    scales, turns = np.zeros((len(rows), n_dims)), np.tile(np.eye(n_dims), (len(rows), 1, 1))
    units = np.ones(scales.shape) if ranges is None else ranges.copy()
    for leaf in leaves_of(priors.structure):
        kind, columns = leaf.correlation.kind, list(leaf.columns or range(n_dims))
        places = leaf.places_of("period" if issubclass(kind, Periodic) else "lengthscale")
        if not (places := places or leaf.places_of("period")) or issubclass(kind, Linear):
            continue
        scales[:, columns] = np.maximum(scales[:, columns], rows[:, places])
        if (angle := angle_of(leaf)) or len(places) == 1:  # These columns share a unit.
            units[:, columns] = units[:, columns].max(axis=1, keepdims=True)
        if angle:
            degrees = rows[:, angle.start] % HALF_TURN
            angles = np.radians(degrees if ranges is None else _rounded(degrees, _ANGLE_STEP))
            (i, j), cosine, sine = columns, np.cos(angles), np.sin(angles)
            turns[:, [i, i, j, j], [i, j, i, j]] = np.column_stack([cosine, -sine, sine, cosine])
    units[units == 0] = 1
    scales = scales * units if scales.any() else scales + 1
    scales = scales / scales.max(axis=1, keepdims=True)
    if ranges is not None:
        scales = np.exp2(_rounded(np.log2(scales), _OCTAVE_STEP))
    return turns * (scales / units * units.max(axis=1, keepdims=True))[:, None]


def _rounded(values: np.ndarray, step: float) -> np.ndarray:
    return np.rint(values / step) * step


def ranges_of(data: Data) -> np.ndarray:
    """(members, D), of the points that have an observation."""
    firsts, counts = data.member_rows()
    is_seen = ~np.isnan(data.y.reshape(len(data.x), data.n_outputs)).all(axis=1)
    x, found = np.where(is_seen[:, None], data.x, np.nan), np.zeros((len(counts), data.x.shape[1]))
    starts = firsts[counts > 0]
    found[counts > 0] = np.fmax.reduceat(x, starts) - np.fmin.reduceat(x, starts)
    return np.nan_to_num(found)


def shuffled(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A scattered order of the points, which does not depend on the order that they came in."""
    order = np.lexsort([y, *x.T[::-1]])
    return order[np.random.RandomState(0).permutation(len(order))]


def tree_of(points: np.ndarray) -> KDTree:
    return KDTree(points, leafsize=24, balanced_tree=False, compact_nodes=False)


def nearest(tree: KDTree, points: np.ndarray, count: int) -> np.ndarray:
    """(points, count), nearest first."""
    if not count:
        return np.zeros((len(points), 0), np.int64)
    workers = -1 if len(points) > 512 else 1
    return tree.query(points, count, workers=workers)[1].reshape(len(points), count)


def earlier(points: np.ndarray, count: int) -> np.ndarray:
    """For each point after the first `count` + 1, the `count` nearest of those before it."""
    start = first = count + 1
    found = np.empty((max(len(points) - first, 0), count), np.int32)
    while start < len(points):
        stop = min(max(int(start * _GROWTH), start + 64), len(points))
        tree = tree_of(points[:stop])
        # In the tree's own order, one search finds what the last left in the cache.
        block = tree.indices[tree.indices >= start]
        for left in np.array_split(block, -(-len(block) // _QUERIES_AT_ONCE)):
            wanted = int(1.4 * count) + 4
            while len(left):
                near = nearest(tree, points[left], min(wanted, stop))
                is_kept = near < left[:, None]
                ranks = is_kept.cumsum(axis=1, dtype=np.int32)
                is_done = ranks[:, -1] >= count
                is_kept &= (ranks <= count) & is_done[:, None]
                found[left[is_done] - first] = near[is_kept].reshape(-1, count)
                left, wanted = left[~is_done], 2 * wanted
        start = stop
    return found
