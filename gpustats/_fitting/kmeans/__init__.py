"""Weighted k-means for many sets of points at once: greedy k-means++, then Lloyd's rounds."""

from typing import NamedTuple, Protocol

import numpy as np

from gpustats._fitting.kmeans import _reference
from gpustats._fitting.kmeans._reference import MOST_TRIALS, first_least, shares_of
from gpustats._runtime.arrays import Array
from gpustats._runtime.call import Backends, Call

__all__ = ["MOST_TRIES", "Method", "cluster", "labels", "prepare", "shares_of"]

MOST_TRIES = 8


class Method(NamedTuple):
    rounds: int = 20  # of Lloyd's, at most
    greedy: bool = True  # else the seeds are any distinct points
    tries: int = 1  # clusterings that compete


class _Backend(Protocol):
    def prepare(self, dtype: np.dtype) -> None: ...

    def seed(
        self,
        points: Array,
        weights: Array,
        identities: Array,
        n_clusters: int,
        n_trials: int,
        key: np.uint64,
    ) -> tuple[Array, Array]: ...

    def lloyd(
        self, points: Array, weights: Array, centres: Array, rounds: int
    ) -> tuple[Array, Array]: ...


_BACKENDS = Backends[_Backend](_reference)


def prepare(call: Call, dtype: np.dtype) -> None:
    """Hears that points of this dtype are coming. A GPU begins to compile."""
    _BACKENDS.of(call).prepare(dtype)


def cluster(
    call: Call,
    points: Array,
    weights: Array,
    identities: np.ndarray,
    n_clusters: int,
    key: np.uint64,
    method: Method,
) -> tuple[np.ndarray, np.ndarray]:
    """Each set's best centres (B, K, D) on the host, and their *potential*: the weighted sum of the
    squared distances to the nearest of them.

    The points (B, N, D) and their float64 weights (B, N) are on the back end. A set with fewer
    points is padded with finite ones of no weight. Its identity counts its draws.
    """
    centres, potentials = _seeds(call, points, weights, identities, n_clusters, key, method)
    if method.rounds:
        potentials = _BACKENDS.of(call).lloyd(points, weights, centres, method.rounds)[0]
    potentials = call.fetch(potentials)
    best = np.arange(len(potentials)), first_least(potentials)
    return call.fetch(centres)[best], potentials[best]


def labels(
    call: Call,
    points: Array,
    weights: Array,
    identities: np.ndarray,
    n_clusters: int,
    key: np.uint64,
    rounds: int,
) -> Array:
    """The points' clusters (B, N) from one try, on the back end. The rest is as for `cluster`."""
    centres = _seeds(call, points, weights, identities, n_clusters, key, Method())[0]
    return _BACKENDS.of(call).lloyd(points, weights, centres, rounds)[1].reshape(weights.shape)


def _seeds(
    call: Call,
    points: Array,
    weights: Array,
    identities: np.ndarray,
    n_clusters: int,
    key: np.uint64,
    method: Method,
) -> tuple[Array, Array]:
    runs = call.send(MOST_TRIES * identities[:, None] + np.arange(method.tries))
    n_trials = min(2 + (n_clusters - 1).bit_length(), MOST_TRIALS) if method.greedy else 0
    return _BACKENDS.of(call).seed(points, weights, runs, n_clusters, n_trials, key)
