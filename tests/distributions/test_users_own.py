"""A subclass of the user's is treated as ours are."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import gammaln

from gpustats import distributions as dist
from gpustats import smc
from tests.accuracy import assert_log_close


class Gumbel(dist.Distribution):
    loc: dist.Real = 0
    scale: dist.Positive = 1

    def _logpdf(self, x):
        z = (x - self.loc) / self.scale
        return -z - np.exp(-z) - np.log(self.scale)


class DrawnGumbel(Gumbel):
    def _cdf(self, x):
        return np.exp(-np.exp((self.loc - x) / self.scale))


class Shares(dist.Distribution):
    """Dirichlet's."""

    weights: dist.Vector

    @property
    def event_shape(self):
        return self.weights.shape[-1:]

    def _logpdf(self, x):
        own = (self.weights - 1) * np.log(x) - gammaln(self.weights)
        return gammaln(self.weights.sum(axis=-1)) + own.sum(axis=-1)


def observing(distribution):
    return smc.Model(
        lambda rng, p: np.where(rng.random() < 2, 1.5, rng.random()),
        lambda x, rng, p, t: x,
        lambda x, p, t: distribution(x),
    )


def test_a_density_of_the_users_is_all_that_a_filter_needs(device, dtype):
    model = observing(lambda x: (Gumbel(x, 2), Shares(np.stack([x, 2, 3]))))
    y = [[0.5, 0.25, 0.25, 0.5], [np.nan, 0.5, 0.125, 0.375], [7, *[np.nan] * 3]]
    found = smc.filter(y, model, n_particles=4, dtype=dtype, device=device).step_log_likelihood
    expected = stats.gumbel_r(1.5, 2).logpdf([0.5, 0, 7]) * [1, 0, 1]
    expected[:2] += stats.dirichlet([1.5, 2, 3]).logpdf(np.array(y)[:2, 1:].T)
    assert_log_close(found, expected, dtype)
    with pytest.raises(ValueError, match="cannot be drawn: Gumbel defines no _draw or _cdf"):
        smc.simulate(model, 3, device=device)


def test_a_cdf_of_the_users_gives_draws_and_truncation(device):
    theirs = stats.gumbel_r(1.5, 2)
    drawn = smc.simulate(observing(lambda x: DrawnGumbel(x, 2)), 1000, rng=0, device=device)
    for draws in drawn.observations[:, 0], DrawnGumbel(1.5, 2).sample(1000, rng=0):
        assert stats.kstest(draws, theirs.cdf).pvalue > 1e-3
    found = dist.Truncated(DrawnGumbel(1.5, 2), 0).logpdf(1)
    assert found == pytest.approx(theirs.logpdf(1) - theirs.logsf(0))
    with pytest.raises(ValueError, match="DrawnGumbel's scale is -1"):
        DrawnGumbel(0, -1)


def test_a_density_that_cannot_be_traced_shows_its_line():
    class Branching(dist.Distribution):
        loc: dist.Real

        def _logpdf(self, x):
            return 0 if x > self.loc else -1

    with pytest.raises(TypeError, match="return 0 if x > self"):
        observing(Branching)
