"""Outputs in units of their own: each is an offset plus a scale times a draw from the one prior."""

import numpy as np

from gpustats._runtime.arrays import Array, namespace
from gpustats.gp import _scales
from gpustats.gp._data import Data


def units_of(data: Data, mean: np.ndarray | None, owners: _scales.Owners) -> np.ndarray:
    """(members, 2, outputs): the offsets and scales that give each output the first one's centre
    and spread. `data` has rows for each member. `mean` (members,) is the centre if it is held."""
    centres, variances, _ = _scales.moments(data, data.y, mean, owners, pool_outputs=False)
    scales = np.sqrt(variances / variances[:, :1])
    return np.stack([centres - scales * centres[:, :1], scales], axis=1)


def in_first_units(data: Data, units: np.ndarray) -> Data:
    """Of data that has rows for each member."""
    offsets, scales = _by_row(units, data.member_rows()[1])
    noise = None if data.point_noise is None else data.point_noise / scales**2
    return data._replace(x=data.x.astype(float), y=(data.y - offsets) / scales, point_noise=noise)


def restored(
    results: Array, units: np.ndarray, counts: np.ndarray, power: int, shifted: bool
) -> Array:
    """Results in the outputs' own units. Their last axis is the outputs, and the others are
    `counts` rows for each member in turn. `power` is 2 for variances; values are `shifted`."""
    xp, rows = namespace(results), results.reshape(int(counts.sum()), -1, units.shape[-1])
    offsets, scales = _by_row(units, counts)
    found = rows * xp.asarray(scales[:, None] ** power) + xp.asarray(offsets[:, None] * shifted)
    return found.astype(results.dtype).reshape(results.shape)


def log_jacobian(data: Data, units: np.ndarray) -> np.ndarray:
    """(members,): what the scales add to the log marginal likelihood."""
    counts = data.member_rows()[1]
    logs = np.vecdot(np.log(_by_row(units, counts)[1]), ~np.isnan(data.y))
    return -np.bincount(np.arange(len(counts)).repeat(counts), logs, len(counts))


def _by_row(units: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return units.reshape(-1, *units.shape[-2:]).repeat(counts, axis=0).swapaxes(0, 1)
