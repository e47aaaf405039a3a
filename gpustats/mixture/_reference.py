"""The primitives of `mixture` in NumPy."""

import numpy as np

from gpustats._core import philox
from gpustats._core.pieces import Piece
from gpustats._gaussian import moments
from gpustats.mixture._records import (
    EMPTY_COUNT,
    Components,
    Scores,
    Statistics,
    whitening_growth,
)


def scratch_bytes(n_components: int, n_dims: int) -> tuple[int, int]:
    """Temporary memory for each row, and for each member."""
    return 32 * n_components * (n_dims + 2), 24 * n_components * (n_dims + 1) ** 2


def score(piece: Piece, x: np.ndarray, components: Components, wanted: str) -> Scores:
    """The log densities, and at least the field of Scores that is `wanted`."""
    _, log_density, shares = _expect(x, components)
    labels = np.where(np.isnan(shares[:, 0]), -1, shares.argmax(axis=1))
    return Scores(log_density.astype(x.dtype), labels, shares.swapaxes(1, 2).astype(x.dtype, "C"))


def accumulate(
    piece: Piece, x: np.ndarray, components: Components, active: np.ndarray | None
) -> Statistics:
    """The E-step. Members that are not `active` get zeros."""
    n_components, n_dims = components.means.shape[1:]
    chosen = slice(None) if active is None else active
    x = np.broadcast_to(x, (piece.count, *x.shape[1:]))[chosen]
    whitened, log_density, shares = _expect(x, Components._make(a[chosen] for a in components))
    sums = np.zeros((piece.count, n_components, 1 + moments.n_moments(n_dims)))
    sums[chosen, 0, 0] = log_density.sum(axis=1)
    sums[chosen, :, 1:] = moments.weighted_moments(whitened, shares)
    return Statistics(sums)


def update(
    statistics: Statistics, old: Components, active: np.ndarray | None, reg_covar: float
) -> tuple[Components, np.ndarray]:
    """The M-step, and a (B, K, 2) report on each component. Members that are not `active` stay.

    The report holds its share of the log-likelihood, and the factor by which rounding errors in
    its statistics grow, which is NaN if the new covariance cannot be factored.
    """
    n_dims = old.means.shape[-1]
    counts, first, second = moments.unpack(statistics.sums[..., 1:], n_dims)
    means, covariances = moments.implied_gaussian(first, second, old.means, old.factors)
    still = False if active is None else ~active[:, None]
    empty = still | (counts < EMPTY_COUNT)
    new = Components.build(
        np.where(still, old.log_weights, np.log(counts / counts.sum(axis=1, keepdims=True))),
        np.where(empty[..., None], old.means, means),
        np.where(empty[..., None, None], old.covariances, covariances + reg_covar * np.eye(n_dims)),
    )
    lost = moments.cancellation(second, old.whiteners, new.factors)
    growth = np.where(empty, 0, np.maximum(lost, whitening_growth(old)))
    return new, np.stack([statistics.sums[..., 0], growth], axis=-1)


def seeding_round(
    piece: Piece,
    x: np.ndarray,
    first_row: int,
    newest: np.ndarray | None,
    distances: np.ndarray | None,
    key: np.uint64,
    turn: int,
) -> tuple[np.ndarray, np.ndarray]:
    """One round of k-means++; the first has no `newest` centre.

    Returns each row's squared distance from its nearest centre, and the finalists of the race as
    (B, any number, 2 + D) records of score, squared distance and row.
    """
    x = np.broadcast_to(x, (piece.count, *x.shape[1:]))
    if newest is None or distances is None:
        nearest, weights = np.full(x.shape[:2], np.inf), np.ones(x.shape[:2])
    else:
        nearest = weights = np.fmin(distances, ((x - newest[:, None]) ** 2).sum(axis=-1))
    rows = np.arange(first_row, first_row + x.shape[1])
    words = philox.draw_words(key, piece, rows, turn, philox.Site.SEEDING)
    scores = weights / philox.exponential(words[..., 0])
    best = np.arange(piece.count), scores.argmax(axis=1)
    return nearest, np.column_stack([scores[best], weights[best], x[best]])[:, None]


def _expect(x: np.ndarray, components: Components) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Whitened rows (B, K, D, N), log densities (B, N) and responsibilities (B, K, N)."""
    whitened = moments.whiten(x, components.means, components.whiteners)
    distances = np.einsum("bkdn,bkdn->bkn", whitened, whitened)
    log_joint = components.offsets[..., None] - 0.5 * distances
    largest = np.maximum(log_joint.max(axis=1), -np.finfo(float).max)
    shares = np.exp(log_joint - largest[:, None])
    totals = shares.sum(axis=1)
    return whitened, largest + np.log(totals), shares / totals[:, None]
