"""k-means: the reference against scikit-learn, and the kernels against that."""

from collections import namedtuple

import numpy as np
import pytest
from sklearn.cluster import KMeans

from gpustats._fitting import kmeans
from gpustats._fitting.kmeans import Method, _reference
from gpustats._runtime.call import Call
from tests.accuracy import assert_close

Clusters = namedtuple("Clusters", "centres potentials labels")


def problem(rng, count, n_points, n_dims, n_clusters):
    means = 3 * rng.standard_normal((count, n_clusters, n_dims))
    points = means[:, np.arange(n_points) % n_clusters] + rng.normal(size=(n_points, n_dims))
    return points, rng.random((count, n_points)) * (np.arange(n_points) % 7 != 6)


def cluster(device, points, weights, n_clusters, method):
    """The centres, their potentials, and the labels of the first try."""
    with Call(kmeans._BACKENDS, device, False) as call:
        sent = call.put(points), call.put(weights)
        arguments = call, *sent, np.arange(len(points)), n_clusters, np.uint64(3)
        labels = call.fetch(kmeans.labels(*arguments, method.rounds))
        return Clusters(*kmeans.cluster(*arguments, method), labels)


def test_lloyds_rounds_are_scikit_learns(rng, monkeypatch):
    monkeypatch.setattr(_reference, "TOLERANCE", 0)
    points, weights = problem(rng, 5, 200, 2, 4)
    seeds = cluster("cpu", points + 1e6, weights, 4, Method(0)).centres - 1e6
    found = cluster("cpu", points + 1e6, weights, 4, Method(10))
    for x, weight, start, *own in zip(points, weights, seeds, *found, strict=True):
        peer = KMeans(4, init=start, n_init=1, max_iter=10, tol=0).fit(x, sample_weight=weight)
        assert own[0] - 1e6 == pytest.approx(peer.cluster_centers_, abs=1e-8)
        assert own[1] == pytest.approx(peer.inertia_) and (own[2] == peer.labels_).all()


def test_more_tries_are_never_worse(rng):
    points, weights = problem(rng, 20, 100, 2, 9)
    one, several = (cluster("cpu", points, weights, 9, Method(tries=n)).potentials for n in (1, 4))
    assert (several <= one).all() and (several < 0.95 * one).any()


@pytest.mark.parametrize("sizes", [(1, 1, 1), (31, 1, 3), (601, 5, 7), (530, 35, 67)])
@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("split", [False, True])
def test_the_kernels(cupy, rng, monkeypatch, sizes, repeats, split):
    for name in ("_VALUES_FOR_ONE_BLOCK", "_PRODUCTS_FOR_ONE_BLOCK"):
        monkeypatch.setattr(f"gpustats._fitting.kmeans._cuda.{name}", 0 if split else 2**62)
    small = sizes[0] < 100
    points, weights = problem(rng, 1 + 2 * small, *sizes)
    if repeats:  # Distances tie, and there may be fewer distinct points than clusters.
        points, weights = np.sqrt(0.5) * (points > 0), np.ceil(weights)
    method = Method(4, tries=1 + small)
    found, expected = (cluster(d, points, weights, sizes[2], method) for d in ("cuda", "cpu"))
    assert (found.labels == expected.labels).all()
    assert_close(found.centres, expected.centres)
    assert found.potentials == pytest.approx(expected.potentials)
