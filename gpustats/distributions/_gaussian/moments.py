"""Weighted moments of whitened points.

A point x is whitened by the previous Gaussian, y = W (x - mean). Its moments are the lower triangle
of weight * (1, y) (1, y)^T, packed by rows; for a diagonal Gaussian, weight * (1, y, y^2). As EM
settles they approach those of a standard normal, so they lose no digits to the data's offset, units
or correlations.
"""

import functools

import numpy as np


def n_moments(n_dims: int, diagonal: bool) -> int:
    return 1 + 2 * n_dims if diagonal else (n_dims + 1) * (n_dims + 2) // 2


@functools.lru_cache(maxsize=8)
def _places(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each packed entry is in a flattened square, and where each entry of that is packed."""
    rows, columns = np.tril_indices(size)
    packed = np.empty((size, size), np.intp)
    packed[rows, columns] = packed[columns, rows] = np.arange(len(rows))
    return rows * size + columns, packed


def pack(counts: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Packed moments from the sums of the weights, of y, and of y y^T or y^2.

    Second moments that are pooled over the Gaussians already go to the first of them.
    """
    if second.ndim == first.ndim:
        return np.concatenate([counts[..., None], first, second], axis=-1)
    size = first.shape[-1] + 1
    full = np.zeros((*counts.shape, size, size))
    full[..., 0, 0], full[..., 1:, 0] = counts, first
    full[..., : second.shape[-3], 1:, 1:] = second
    return full.reshape(*counts.shape, -1).take(_places(size)[0], axis=-1)


def unpack(moments: np.ndarray, n_dims: int, diagonal: bool) -> tuple[np.ndarray, ...]:
    """The three sums that `pack` takes."""
    if diagonal:
        return moments[..., 0], moments[..., 1 : 1 + n_dims], moments[..., 1 + n_dims :]
    full = moments.take(_places(n_dims + 1)[1], axis=-1)
    return moments[..., 0], full[..., 1:, 0], full[..., 1:, 1:]
