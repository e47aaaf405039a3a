"""k-means for small sets: the reference against scikit-learn, and the kernel against that."""

import numpy as np
import pytest
from sklearn.cluster import KMeans

from gpustats import hmm
from gpustats._fitting import kmeans
from gpustats._fitting.kmeans import _reference
from tests.accuracy import assert_close
from tests.results import assert_same


def problem(rng, count, n_points, n_dims, n_clusters):
    means = 3 * rng.standard_normal((count, n_clusters, n_dims))
    points = means[:, np.arange(n_points) % n_clusters] + rng.normal(size=(n_points, n_dims))
    weights = rng.random((count, n_points)) * (np.arange(n_points) % 7 != 6)
    return points, weights, rng.random((count, n_clusters, kmeans.TRIALS))


def test_lloyds_rounds_are_scikit_learns(rng, monkeypatch):
    points, weights, uniforms = problem(rng, 5, 200, 2, 4)
    found = _reference.cluster(points, weights, uniforms)[0]
    monkeypatch.setattr(_reference, "ROUNDS", 0)
    seeds = _reference.cluster(points, weights, uniforms)[0]
    for x, weight, start, centres in zip(points, weights, seeds, found, strict=True):
        peer = KMeans(4, init=start, n_init=1, max_iter=10, tol=0).fit(x, sample_weight=weight)
        assert_close(centres, peer.cluster_centers_)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (31, 1, 3), (256, 2, 5), (700, 35, 33)])
@pytest.mark.parametrize("repeats", [False, True])
def test_the_kernel(cupy, rng, sizes, repeats):
    from gpustats._fitting.kmeans import _cuda

    points, weights, uniforms = problem(rng, 3, *sizes)
    if repeats:  # Distances tie, and there may be fewer distinct points than clusters.
        points, weights = np.sqrt(0.5) * (points > 0), np.ceil(weights)
    found = _cuda.cluster(*(cupy.asarray(a.copy("C")) for a in (points, weights, uniforms)))
    centres, labels = _reference.cluster(points, weights, uniforms)
    assert (found[1].get() == labels).all()
    assert_close(found[0].get(), centres)


@pytest.mark.parametrize("emission", [hmm.Gaussian, hmm.Mixture, hmm.Categorical, hmm.Poisson])
def test_an_hmm_has_the_same_start_from_the_kernel(cupy, rng, monkeypatch, emission):
    monkeypatch.setattr(kmeans, "_WORTH_A_KERNEL", 0)
    x = rng.poisson(np.repeat([1, 6], 150)[:, None], (2, 300, 2))
    x = x[..., 0] if emission is hmm.Categorical else x
    options = {"emission": emission, "shared": False, "max_iter": 0, "rng": 0}
    assert_same(*(hmm.fit(x, 3, **options, device=device) for device in ("cuda", "cpu")))
