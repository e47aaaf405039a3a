"""Weighted moments of whitened points, and the Gaussian that they imply.

A point x is whitened by the previous Gaussian, y = W (x - mean). Its moments are the lower triangle
of weight * (1, y) (1, y)^T, packed by rows. As EM settles they approach the identity matrix, so
they lose no digits to the data's offset, units or correlations.
"""

import numpy as np

from gpustats._gaussian.factors import diagonal


def n_moments(n_dims: int) -> int:
    return (n_dims + 1) * (n_dims + 2) // 2


def whiten(x: np.ndarray, means: np.ndarray, whiteners: np.ndarray) -> np.ndarray:
    """(B, K, D, N) whitened points, from x (B, N, D), means (B, K, D), whiteners (B, K, D, D)."""
    columns = np.ascontiguousarray(x.swapaxes(1, 2))
    return whiteners @ (columns[:, None] - means[..., None])


def weighted_moments(whitened: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Packed moments from whitened points (..., D, N) and their weights (..., N)."""
    size = whitened.shape[-2] + 1
    weighted = whitened * weights[..., None, :]
    full = np.empty((*weights.shape[:-1], size, size))
    full[..., 0, 0] = weights.sum(axis=-1)
    full[..., 1:, 0] = weighted.sum(axis=-1)
    full[..., 1:, 1:] = weighted @ whitened.swapaxes(-1, -2)
    return full[..., *np.tril_indices(size)]


def unpack(moments: np.ndarray, n_dims: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The total weight, and the weighted means of y and of y y^T."""
    rows, columns = np.tril_indices(n_dims + 1)
    full = np.empty((*moments.shape[:-1], n_dims + 1, n_dims + 1))
    full[..., rows, columns] = full[..., columns, rows] = moments / moments[..., :1]
    return moments[..., 0], full[..., 1:, 0], full[..., 1:, 1:]


def implied_gaussian(
    first: np.ndarray, second: np.ndarray, means: np.ndarray, factors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance of x, from those of y and the Gaussian that whitened it."""
    central = second - first[..., :, None] * first[..., None, :]
    covariances = factors @ central @ factors.swapaxes(-1, -2)
    means = means + (factors @ first[..., None])[..., 0]
    return means, (covariances + covariances.swapaxes(-1, -2)) / 2


def cancellation(second: np.ndarray, whiteners: np.ndarray, new_factors: np.ndarray) -> np.ndarray:
    """How many times larger the second moments are than the pivots that are left of them."""
    return (diagonal(second) / (diagonal(new_factors) * diagonal(whiteners)) ** 2).max(axis=-1)
