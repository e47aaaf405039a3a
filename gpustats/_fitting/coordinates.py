"""Local coordinates about a model, in which EM's step is the gradient over a diagonal information.

Each is relative, so none has units. A `*_step` function gives EM's direction and the information
of the complete data; a `moved_*` function goes to the model at some coordinates.
"""

import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from gpustats._runtime.arrays import Shape
from gpustats._runtime.reductions import across
from gpustats.distributions._gaussian.covariances import Covariances

Part = tuple[np.ndarray, np.ndarray]  # a direction, and information that broadcasts to it


def joined(parts: Iterable[Part]) -> Part:
    """Both as (runs, P)."""
    listed = list(parts)
    directions = np.concatenate([own.reshape(len(own), -1) for own, _ in listed], axis=1)
    informations = np.empty(directions.shape)
    places = Reader(informations)
    for own, information in listed:
        places.take(own.shape)[...] = information
    return directions, informations


class Reader:
    """Hands out the parts of (runs, P) coordinates, in the order in which they were joined."""

    def __init__(self, steps: np.ndarray) -> None:
        self._rest = steps

    def take(self, shape: Shape) -> np.ndarray:
        size = math.prod(shape[1:])
        part, self._rest = self._rest[:, :size], self._rest[:, size:]
        return part.reshape(shape)


def rate_step(old: np.ndarray, new: np.ndarray, exposure: np.ndarray) -> Part:
    """For probabilities or rates. They move by their square roots, so that a maximum at zero is
    as easy to reach as any other."""
    return np.where(old > 1e-300, new / old - 1, 0), exposure * old


def moved_rates(old: np.ndarray, steps: Reader) -> np.ndarray:
    return old * (1 + steps.take(old.shape) / 2) ** 2


def moved_log_probabilities(old: np.ndarray, steps: Reader) -> np.ndarray:
    logs = old + 2 * np.log1p(steps.take(old.shape) / 2)
    return logs - np.log(across(np.add, np.exp(logs), True))


def gaussian_step(
    layout: Covariances,
    counts: np.ndarray,
    whiteners: np.ndarray,
    shifts: np.ndarray,
    matrices: np.ndarray,
) -> Iterator[Part]:
    """For the means, then the covariances, from EM's `shifts` of the means and its new `matrices`.

    A mean moves in deviations. A Cholesky factor is multiplied by a triangle, whose diagonal holds
    the exponentials of half its coordinates.
    """
    counts = counts[..., None]
    if layout.diagonal:
        yield shifts * whiteners, counts
        spread = (matrices + shifts**2) * whiteners**2 - 1
        if layout.pooled:
            spread, counts = spread.mean(axis=-1, keepdims=True), counts * layout.n_dims
        yield spread, counts / 2
        return
    shifts = whiteners @ shifts[..., None]
    yield shifts[..., 0], counts
    between = shifts * shifts.mT
    if layout.pooled:
        between, counts = counts[..., None] * between, counts.sum(axis=-2, keepdims=True)
        between = between.sum(axis=-3, keepdims=True) / counts[..., None].clip(1e-300)
    lower, on_diagonal = _triangle(layout.n_dims)
    spread = (whiteners @ matrices @ whiteners.mT + between)[..., lower]
    yield spread - on_diagonal, counts * (1 - on_diagonal / 2)


@functools.cache
def _triangle(n_dims: int) -> tuple[np.ndarray, np.ndarray]:
    """The mask of a lower triangle, and a 1 for each of its entries that is on the diagonal."""
    lower = np.tri(n_dims, dtype=bool)
    return lower, np.eye(n_dims)[lower]


def moved_gaussians(
    layout: Covariances, means: np.ndarray, factors: np.ndarray, steps: Reader
) -> tuple[np.ndarray, np.ndarray]:
    """The means and the matrices, from the Cholesky factors or the deviations."""
    shifts, n = steps.take(means.shape), layout.n_dims
    if layout.diagonal:
        growth = steps.take((*means.shape[:-1], 1 if layout.pooled else n))
        return means + factors * shifts, factors**2 * np.exp(growth)
    triangles = np.zeros(factors.shape)
    triangles[..., _triangle(n)[0]] = steps.take((*factors.shape[:-2], n * (n + 1) // 2))
    diagonals = np.einsum("...ii->...i", triangles)
    diagonals[...] = np.exp(diagonals / 2)
    moved = factors @ triangles
    return means + (factors @ shifts[..., None])[..., 0], moved @ moved.mT
