"""Weighted k-means for many sets of points at once: greedy k-means++, then Lloyd's rounds."""

from typing import NamedTuple, Protocol

import numpy as np

from gpustats._fitting.kmeans import _reference
from gpustats._fitting.kmeans._reference import MOST_TRIALS, TIE, shares_of
from gpustats._runtime.arrays import Array
from gpustats._runtime.call import Backends, Call

__all__ = ["MOST_TRIES", "Clusters", "Method", "cluster", "prepare", "shares_of"]

MOST_TRIES = 8


class Method(NamedTuple):
    rounds: int = 20  # of Lloyd's, at most
    greedy: bool = True  # else the seeds are any distinct points
    tries: int = 1  # clusterings that compete


class Clusters(NamedTuple):
    """On the host. Each starts with an axis of sets."""

    centres: np.ndarray  # (K, D)
    potentials: np.ndarray  # the weighted sums of the squared distances to the nearest centres
    labels: np.ndarray | None  # (N,), if they were asked for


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
    labelled: bool = False,
) -> Clusters:
    """Each set's best try.

    The points (B, N, D) and their float64 weights (B, N) are on the back end. A set with fewer
    points is padded with finite ones of no weight. Its identity counts its draws.
    """
    backend, (rounds, greedy, tries), labels = _BACKENDS.of(call), method, None
    runs = call.send(MOST_TRIES * identities[:, None] + np.arange(tries))
    n_trials = min(2 + (n_clusters - 1).bit_length(), MOST_TRIALS) if greedy else 0
    centres, potentials = backend.seed(points, weights, runs, n_clusters, n_trials, key)
    if rounds or labelled:
        potentials, labels = backend.lloyd(points, weights, centres, rounds)
    potentials = call.fetch(potentials)
    first = (potentials <= TIE * potentials.min(axis=1, keepdims=True)).argmax(axis=1)
    best = np.arange(len(first)), first
    labels = call.fetch(labels)[best] if labelled else None
    return Clusters(call.fetch(centres)[best], potentials[best], labels)
