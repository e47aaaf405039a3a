"""The M-step and the gradient of K Gaussians, from moments about their means."""

import math

import numpy as np

from gpustats._fitting.conjugate import UNVISITED, Update
from gpustats._runtime.arrays import Shape
from gpustats._runtime.reductions import across
from gpustats.distributions._gaussian import factors
from gpustats.distributions._gaussian.covariances import Covariances

# The default. It keeps a collapsed covariance regular.
VARIANCE_FLOOR = 1e-10
_DWARFED = 1e-6  # of the data's variance
_ENOUGH_ROWS = 8


def maximise(
    layout: Covariances,
    own_shape: Shape,
    means: np.ndarray,
    covariances: np.ndarray,
    moments: tuple[np.ndarray, ...],
    update: Update,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The means, the covariances, and which of those are on the floor. A singular one is NaN."""
    (counts, first, second), prior = moments, update.prior
    pull = prior._for("means_weight", own_shape)[..., None]
    towards = prior._for("means", (*own_shape, layout.n_dims)) - means
    shift, rows = np.zeros(means.shape), counts[..., None]
    if "means" not in update.fixed:
        shift = np.where(rows + pull < UNVISITED, 0, (first + pull * towards) / (rows + pull))
    if "covariances" in update.fixed:
        return means + shift, covariances, np.zeros(counts.shape, bool)

    def outer(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a * b if layout.diagonal else a[..., :, None] * b[..., None, :]

    scatter = second - outer(first, shift) + outer(shift, rows * shift - first)
    scatter += outer(pull * (towards - shift), towards - shift)
    if layout.covariance_type == "spherical":
        scatter = scatter.mean(axis=-1)
    elif layout.covariance_type == "tied":
        scatter, counts = scatter.sum(axis=-3), counts.sum(axis=-1)

    shape = own_shape[:-1] + layout.covariance_shape
    n_axes = covariances.ndim - counts.ndim
    extra = prior._for("scatter", shape)
    if extra.ndim == 0 and not layout.diagonal:
        extra = extra * np.eye(layout.n_dims)
    rows = counts + prior._for("scatter_weight", shape[: len(shape) - n_axes])
    rows = rows.reshape(rows.shape + (1,) * n_axes)
    found = np.where(rows < UNVISITED, covariances, (scatter + extra) / rows)
    scales = _data_variances(layout, len(own_shape), means, covariances, moments)
    if update.variance_floor is None:
        floors = VARIANCE_FLOOR * _default_scales(
            layout, scales, covariances, found, means, moments
        )
    else:
        floors = update.variance_floor * scales
    if layout.pooled:
        floors = floors.mean(axis=-1) if layout.diagonal else floors[..., 0, :]
    if update.least_variance:  # To lie on the user's own floor is no collapse.
        raise_to_floor(layout, found, np.array(update.least_variance))
    floored = raise_to_floor(layout, found, floors)
    if layout.covariance_type == "tied":
        floored = np.broadcast_to(floored[..., None], means.shape[:-1])
    return means + shift, found, floored


def _default_scales(
    layout: Covariances,
    scales: np.ndarray,
    old: np.ndarray,
    new: np.ndarray,
    means: np.ndarray,
    moments: tuple[np.ndarray, ...],
) -> np.ndarray:
    """The data's variances, or a Gaussian's own where a glitch or a gap makes those dwarf it.

    Its own must be those of distinct rows: they are clear of rounding, and are not plunging.
    """
    before, after = (layout.variances(layout.as_matrices(own)) for own in (old, new))
    if not (dwarfed := after < _DWARFED * scales).any():
        return scales
    rows, squares = moments[0][..., None], layout.variances(moments[2])
    rounding = 1e-4 * squares + rows * (1e-26 * means**2 + _leaked(layout, old))
    if layout.covariance_type == "tied":
        rows, rounding = (each.sum(axis=-2, keepdims=True) for each in (rows, rounding))
    steady = (after > 1e-3 * before) | (before < 2 * VARIANCE_FLOOR * scales)
    sound = steady & (rows >= _ENOUGH_ROWS) & (rows * after > rounding)
    return np.where(dwarfed & sound, after, scales)


def _leaked(layout: Covariances, covariances: np.ndarray) -> np.ndarray | float:
    """The variance that rounding can bring into each column from those correlated with it."""
    if layout.diagonal:
        return 0.0
    matrices = layout.as_matrices(covariances)
    explained = matrices**2 / factors.diagonal(matrices)[..., None, :]
    return 1e-12 * np.where(np.eye(layout.n_dims), 0, explained).max(axis=-1)


def _data_variances(
    layout: Covariances,
    n_axes: int,
    means: np.ndarray,
    old: np.ndarray,
    moments: tuple[np.ndarray, ...],
) -> np.ndarray:
    """Those of all the Gaussians' rows together. A constant column has only its size to go by."""
    counts, first, second = moments[0][..., None], moments[1], layout.variances(moments[2])

    n_gaussians = math.prod(counts.shape[-1 - n_axes :])

    def total(values: np.ndarray) -> np.ndarray:
        flat = values.reshape(*values.shape[: -1 - n_axes], n_gaussians, values.shape[-1])
        found = across(np.add, flat.mT)
        return np.expand_dims(found, tuple(range(-1 - n_axes, -1)))

    rows = total(counts)

    def average(values: np.ndarray) -> np.ndarray:
        return total(values) / rows

    centre = average(first + counts * means)
    away = means - centre
    variances = average(second + away * (2 * first + counts * away))
    before = layout.variances(layout.as_matrices(old))
    rounding = 1e-13 * second + counts * (_leaked(layout, old) + 1e-26 * before)
    varies = variances > average(rounding) + 1e-28 * centre**2
    sizes = np.where(centre**2 > 1e-12 * average(second + counts * before), centre**2, 1)
    if layout.covariance_type == "spherical":
        sizes = sizes * ~varies.any(axis=-1, keepdims=True)
    return np.where(varies, variances, sizes)


def raise_to_floor(layout: Covariances, covariances: np.ndarray, floors: np.ndarray) -> np.ndarray:
    """In place. Returns which of them it changed, and makes NaN of one that is singular."""
    if not layout.diagonal:
        return _clip_eigenvalues(covariances, floors)
    low = covariances < floors
    np.maximum(covariances, floors, out=covariances)
    covariances[~(covariances > 0)] = np.nan
    return low if layout.pooled else np.asarray(low.any(axis=-1))


def _clip_eigenvalues(matrices: np.ndarray, floors: np.ndarray) -> np.ndarray:
    """Clips, in place, the eigenvalues in units of the floor. Returns which it changed."""
    matrices[...] = matrices / 2 + matrices.mT / 2
    floors = np.broadcast_to(floors, matrices.shape[:-1])
    excess = matrices - floors[..., None] * np.eye(floors.shape[-1])
    low = np.isnan(factors.cholesky(excess)[..., 0, 0]) & np.isfinite(matrices).all(axis=(-2, -1))
    if low.any() and floors.all():
        units = np.sqrt(floors[low][:, :, None] * floors[low][:, None])
        values, vectors = np.linalg.eigh(matrices[low] / units)
        roots = vectors * np.sqrt(np.maximum(values, 1))[:, None]
        matrices[low] = roots @ roots.mT * units
    if low.any():
        matrices[np.isnan(factors.cholesky(matrices)[..., 0, 0])] = np.nan
    return np.asarray(low)


def gradient(
    layout: Covariances,
    covariances: np.ndarray,
    counts: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
) -> dict[str, np.ndarray]:
    matrices = layout.as_matrices(covariances)
    if layout.diagonal:
        each = (second / matrices - counts[..., None]) / (2 * matrices)
        return {"means": first / matrices, "covariances": each.sum(-1) if layout.pooled else each}
    whiteners = factors.whitener(factors.cholesky(matrices))
    precisions = whiteners.mT @ whiteners
    each = (precisions @ second @ precisions - counts[..., None, None] * precisions) / 2
    return {
        "means": (precisions @ first[..., None])[..., 0],
        "covariances": each.sum(-3) if layout.pooled else each,
    }
