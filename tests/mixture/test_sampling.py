import numpy as np
import pytest
from scipy import stats

from gpustats import mixture
from tests.accuracy import assert_close
from tests.mixture.problems import full_covariances, random_problem


def test_draws_follow_the_model(rng, kind):
    model = random_problem(rng, 1, 5, 3, kind=kind)[1]
    x, component = mixture.sample(model, 100_000, rng=0, device="cpu")
    assert stats.chisquare(np.bincount(component), 100_000 * model.weights).pvalue > 1e-3
    for k, covariance in enumerate(full_covariances(model)):
        own = x[component == k]
        np.testing.assert_allclose(own.mean(axis=0), model.means[k], atol=0.03)
        np.testing.assert_allclose(np.cov(own.T), covariance, atol=0.04)


def test_both_back_ends_and_all_pieces_draw_the_same(device, dtype, rng, small_pieces, kind):
    model = random_problem(rng, 1, 6, 3, kind=kind)[1]
    models = mixture.Model(rng.dirichlet([1, 1, 1], (2, 2)), model.means, model.covariances, kind)
    expected = mixture.sample(models, 130, rng=3, device="cpu")
    small_pieces()
    found = mixture.sample(models, 130, rng=3, dtype=dtype, device=device)
    assert found.x.dtype == dtype and (found.component == expected.component).all()
    assert_close(found.x, expected.x, dtype)


def test_no_draw_from_a_weight_of_zero(device):
    model = mixture.Model([0, 0.3, 0, 0.7, 0], np.arange(5), np.ones(5), "spherical")
    assert set(mixture.sample(model, 500, rng=0, device=device).component) == {1, 3}
    assert mixture.sample(model, 0, device=device).x.shape == (0, 1)
    with pytest.raises(ValueError, match="n_samples is -1"):
        mixture.sample(model, -1, device=device)
