"""What a fit needs to know of the columns: their scales, their correlations, and their floors."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpustats._fitting import scales
from gpustats._runtime import checks
from gpustats._runtime.arrays import FLOAT32, Array
from gpustats._runtime.tables import pick
from gpustats.mixture._data import Data, groups
from gpustats.mixture._em import Runs, iterate, spans
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._records import EMPTY_COUNT, IterationRule, PrecisionPath
from gpustats.mixture.model import Model

# The default floor, as a share of a column's variance. Clusters a hundred thousand times narrower
# than the data keep their variances to 1%.
FLOOR = 1e-12
# If columns are collinear, every component lies on the floor, which must then be clear of rounding.
# By the data's precision: the least eigenvalue of the correlations that counts, and the floor.
_COLLINEAR = {False: (1e-12, 1e-9), True: (1e-10, 1e-7)}
_RIDGE = 1e-6  # keeps the correlations regular
_ROUNDING = 1e-13


class Floor(NamedTuple):
    """What each M-step adds to the variances."""

    reg_covar: float | None  # None for the default
    relative: bool = False

    @classmethod
    def checked(cls, reg_covar: Any, relative: Any = False) -> "Floor":
        if reg_covar is None:
            return cls(None)
        return cls(checks.as_number(reg_covar, "reg_covar", 0), bool(relative))

    @property
    def share(self) -> float:
        return FLOOR if self.reg_covar is None else self.reg_covar

    def units(self, data: Data, layout: ParameterLayout) -> np.ndarray | None:
        """What it is a share of, (B, D), unless it is a plain number."""
        if self.reg_covar is not None:
            return data.columns.variances if self.relative else None
        columns, tangled = data.columns, not layout.diagonal and layout.n_dims > 1
        least = data.derive(_least_eigenvalues) if tangled else None
        variances = np.where(columns.constant, 0, data.derive(robust_variances))
        return _default_units(
            layout, columns.means, variances, least, data.sample.x.dtype == FLOAT32
        )


def _default_units(
    layout: ParameterLayout,
    means: np.ndarray,
    variances: np.ndarray,
    least: np.ndarray | None,
    single: bool,
) -> np.ndarray:
    """A constant column has only its size to go by, which a spherical model must not hear of."""
    sizes = np.where((means**2 > 1e-250) & (means**2 < np.inf), means**2, 1)
    if layout.covariance_type == "spherical":
        sizes[variances.any(axis=1)] = 0
    units, (limit, floor) = np.where(variances > 0, variances, sizes), _COLLINEAR[single]
    return units if least is None else units * np.where(least < limit, floor / FLOOR, 1)[:, None]


@np.errstate(all="ignore")
def with_default_floor(
    old: Model, log_weights: np.ndarray, means: np.ndarray, matrices: np.ndarray, single: bool
) -> np.ndarray:
    """The flat `matrices` of an M-step from `old` that had no floor, with the default one added.

    The new components' moments are those of the data, so this takes no pass over it.
    """
    layout, weights = old._layout, np.exp(log_weights)
    centre, whole = (
        (weights[:, None] @ means)[:, 0],
        layout.whole_covariance(weights, means, matrices),
    )
    reach = abs(old.means) + np.sqrt(layout.variances(layout.as_matrices(old.covariances)))
    reach = reach.reshape(means.shape)
    rounding = _ROUNDING * np.maximum((weights[:, None] @ reach)[:, 0], abs(centre))
    variances = layout.variances(whole)[:, 0]
    variances = np.where(variances > rounding**2, variances, 0)
    least = None
    if not layout.diagonal:
        scale = np.where(variances > 0, variances**-0.5, 0)
        least = _least(whole[:, 0] * scale[:, :, None] * scale[:, None])
    own = np.broadcast_to(layout.variances(matrices), means.shape)
    variances = scales.the_smaller(variances, scales.typical(own, weights))
    centre[abs(centre) < rounding] = 0
    floors = FLOOR * _default_units(layout, centre, variances, least, single)[:, None]
    if layout.covariance_type == "spherical":
        floors = floors.mean(axis=2, keepdims=True)
    if layout.covariance_type != "tied":  # An empty component keeps its covariance.
        floors = floors * (weights > EMPTY_COUNT)[..., None]
    floors = floors if layout.diagonal else floors[..., None] * np.eye(layout.n_dims)
    return matrices + floors


def drawn_rows(
    data: Data, members: np.ndarray, size: int, key: np.uint64, frames: np.ndarray | None = None
) -> Iterator[tuple[np.ndarray | slice, Array, Array]]:
    """For each group of the members: which they are, and up to `size` rows of each with weights.

    With `frames` of means and inverse deviations, rows far from the mean are favoured.
    """
    members = pick(members)
    members["path"] = np.where(members["n_rows"] > 0, PrecisionPath.EXACT, PrecisionPath.DONE)
    frames = np.zeros((len(members), 2, data.n_dims)) if frames is None else frames
    for chosen, group in groups(data.call, members):
        own, count = data.call.send(frames[chosen]), min(group.longest, size)
        x, weights = data.call.backend.sketch(data.rows, group, own, None, count, key, raw=True)
        yield chosen, x, weights


def some_rows(data: Data, members: np.ndarray, size: int, key: np.uint64) -> np.ndarray:
    """(B, size, D) on the host, drawn by weight. NaN fills the places that no row takes."""
    found = np.full((len(members), size, data.n_dims), np.nan)
    for chosen, points, weights in drawn_rows(data, members, size, key):
        taken = data.call.fetch(weights)[..., None] > 0
        found[chosen, : points.shape[1]] = np.where(taken, data.call.fetch(points), np.nan)
    return found


def robust_variances(data: Data) -> np.ndarray:
    """(B, D), and 1 for a constant column. Ask for it through `derive`."""
    variances = data.columns.variances.copy()
    for span in data.each(data.spans(8 * scales.SAMPLE_ROWS * (data.n_dims + 1))):
        members = pick(data.members, span)
        members["identity"] = 0  # A member has the same scales in any batch.
        sample = some_rows(data, members, scales.SAMPLE_ROWS, np.uint64(0))
        variances[span] = scales.robust_variances(variances[span], sample)
    return variances


def correlations(data: Data) -> np.ndarray:
    """(B, D, D), kept clear of singular. Ask for it through `derive`."""
    layout, (means, variances, _) = ParameterLayout(1, data.n_dims, "full"), data.columns
    found = np.empty((len(means), data.n_dims, data.n_dims))
    for span in data.each(spans(data, layout)):
        runs = Runs.of(
            data, pick(data.members, span), layout, 0, means[span, None], variances[span, None]
        )
        runs.members["path"] = np.maximum(runs.members["path"], PrecisionPath.EXACT)
        runs.fail(np.isnan(means[span]).any(axis=1))
        rule, units = IterationRule(_RIDGE, 0.0, 1), data.call.send(variances[span])
        iterate(data, runs, rule, variances=units, score=False)
        found[span] = layout.split(data.call.fetch(runs.parameters)).covariances[:, 0]
    deviations = np.sqrt(variances)
    return found / deviations[:, :, None] / deviations[:, None]


def _least_eigenvalues(data: Data) -> np.ndarray:
    return _least(data.derive(correlations) - _RIDGE * np.eye(data.n_dims))


def _least(matrices: np.ndarray) -> np.ndarray:
    """The least eigenvalue of some correlations, whose constant columns are left out."""
    matrices = np.nan_to_num(matrices, posinf=0, neginf=0)
    np.einsum("bii->bi", matrices)[...] += np.einsum("bii->bi", matrices) < _ROUNDING
    return np.linalg.eigvalsh(matrices)[:, 0]
