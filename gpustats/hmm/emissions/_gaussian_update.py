"""The M-step and the gradient of K Gaussians, from moments about their means."""

import numpy as np

from gpustats._core.arrays import Shape
from gpustats._gaussian import factors
from gpustats._gaussian.covariances import Covariances
from gpustats.hmm.emissions.base import UNVISITED, Update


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
    floors = update.variance_floor * _data_variances(layout, len(own_shape), means, moments)
    if layout.covariance_type == "spherical":
        scatter, floors = scatter.mean(axis=-1), floors.mean(axis=-1)
    elif layout.covariance_type == "tied":
        scatter, floors, counts = scatter.sum(axis=-3), floors[..., 0, :], counts.sum(axis=-1)

    shape = own_shape[:-1] + layout.covariance_shape
    n_axes = covariances.ndim - counts.ndim
    extra = prior._for("scatter", shape)
    if extra.ndim == 0 and not layout.diagonal:
        extra = extra * np.eye(layout.n_dims)
    rows = counts + prior._for("scatter_weight", shape[: len(shape) - n_axes])
    rows = rows.reshape(rows.shape + (1,) * n_axes)
    found = np.where(rows < UNVISITED, covariances, (scatter + extra) / rows)
    if layout.diagonal:
        floored = (found < floors).any(axis=tuple(range(-n_axes, 0)))
        found = np.maximum(found, floors)
        found[~(found > 0)] = np.nan
    else:
        floored = _raise_to_floor(found, floors)
    if layout.covariance_type == "tied":
        floored = np.broadcast_to(floored[..., None], means.shape[:-1])
    return means + shift, found, floored


def _data_variances(
    layout: Covariances, n_axes: int, means: np.ndarray, moments: tuple[np.ndarray, ...]
) -> np.ndarray:
    """Those of all the Gaussians' rows together; 1 for a constant column."""
    counts, first, second = moments[0][..., None], moments[1], layout.variances(moments[2])

    def average(values: np.ndarray) -> np.ndarray:
        axes = tuple(range(-1 - n_axes, -1))
        return values.sum(axis=axes, keepdims=True) / counts.sum(axis=axes, keepdims=True)

    centre = average(first + counts * means)
    away = means - centre
    variances = average(second + away * (2 * first + counts * away))
    return np.where(variances > 1e-13 * average(second) + 1e-28 * centre**2, variances, 1)


def _raise_to_floor(matrices: np.ndarray, floors: np.ndarray) -> np.ndarray:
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
