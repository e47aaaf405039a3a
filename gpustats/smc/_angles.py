"""The entries of a state that wrap around, and their circular moments.

`angles` has the position of each, and the lower end of its turn. The variance is -2 log R, where R
is the length of the mean of the unit vectors: for a wrapped normal, that of the normal.
"""

import numpy as np

from gpustats._runtime.arrays import Array, namespace

Angles = tuple[tuple[int, float], ...]


def unit_vectors(states: Array, angles: Angles) -> Array:
    """(..., 2 angles): each one's cosine and sine, from states (..., D)."""
    xp = namespace(states)
    return xp.stack([part(states[..., d]) for d, _ in angles for part in (xp.cos, xp.sin)], axis=-1)


def set_moments(
    mean: Array, variance: Array, angles: Angles, unit_mean: Array, unit_variance: Array
) -> None:
    """In place, from the moments of the `unit_vectors`. Their variances add up to 1 - R^2."""
    xp = namespace(mean)
    for i, (d, low) in enumerate(angles):
        cosine, sine = unit_mean[..., 2 * i], unit_mean[..., 2 * i + 1]
        mean[..., d] = (xp.arctan2(sine, cosine) - low) % (2 * np.pi) + low
        spread = unit_variance[..., 2 * i] + unit_variance[..., 2 * i + 1]
        variance[..., d] = -xp.log1p(-xp.minimum(spread, 1 - 1e-7))


def set_moments_of_paths(mean: Array, variance: Array, angles: Angles, paths: Array) -> None:
    """In place, from equally likely paths (..., M, D)."""
    xp, units = namespace(paths), unit_vectors(paths, angles)
    shares = xp.asarray(np.full((1, paths.shape[-2]), 1 / paths.shape[-2], paths.dtype))
    centre = xp.matmul(shares, units)
    spread = xp.matmul(shares, (units - centre) ** 2)
    set_moments(mean, variance, angles, centre[..., 0, :], spread[..., 0, :])


def about_means(states: Array, mean: Array, angles: Angles) -> Array:
    """A copy of (..., P, D) states in which each angle lies within half a turn of its mean."""
    states = states.copy()
    for d, _ in angles:
        low = mean[..., d, None] - np.pi
        states[..., d] = (states[..., d] - low) % (2 * np.pi) + low
    return states
