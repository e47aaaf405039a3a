"""k-means for many small sets of standardised points at once."""

from typing import Protocol

import numpy as np

from gpustats._fitting.kmeans import _reference
from gpustats._fitting.kmeans._reference import TRIALS, shares_of
from gpustats._runtime.arrays import Array
from gpustats._runtime.call import Backends, Call

__all__ = ["TRIALS", "cluster", "shares_of"]

# With fewer products in a round, the host is done in a few milliseconds, and compiles nothing.
_WORTH_A_KERNEL = 2**17


class _Backend(Protocol):
    def cluster(self, points: Array, weights: Array, uniforms: Array) -> tuple[Array, Array]: ...


_BACKENDS = Backends[_Backend](_reference)


def cluster(
    call: Call, points: np.ndarray, weights: np.ndarray, uniforms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The centres (B, K, D), and each point's weight for each of them (B, K, N).

    It takes points (B, N, D), weights (B, N) and uniforms (B, K, TRIALS). All are on the host.
    """
    n_clusters, arrays = uniforms.shape[1], (points, weights, uniforms)
    if points.size * n_clusters < _WORTH_A_KERNEL:
        centres, labels = _reference.cluster(*arrays)
    else:
        centres, labels = map(call.fetch, _BACKENDS.of(call).cluster(*map(call.send, arrays)))
    return centres, shares_of(labels, weights, n_clusters)
