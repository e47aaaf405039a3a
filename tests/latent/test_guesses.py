"""The first rough fit is near the data in any units, whichever parameter carries them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpustats import distributions as dist
from gpustats import mixture
from tests.latent.problems import CASES, mixed


class ByVariance(dist.Distribution):
    """A user's own, whose parameter has the square of the data's units."""

    centre: dist.Real
    variance: dist.Positive

    def _logpdf(self, x):
        return -(np.log(2 * np.pi * self.variance) + (x - self.centre) ** 2 / self.variance) / 2


class ByRate(dist.Distribution):
    """A log-logistic, whose parameter has their inverse."""

    rate: dist.Positive
    shape: dist.Positive

    def _logpdf(self, x):
        z = self.shape * np.log(self.rate * x)
        return np.log(self.shape / x) + z - 2 * np.logaddexp(0, z)


UNITS = 1e-30, 1e-12, 1e-4, 1, 1e4, 1e12, 1e30
FAMILIES = {name: CASES[name].family for name in ("weibull", "gamma", "t", "truncated")}
FAMILIES |= {"variance": ByVariance, "rate": ByRate}


def score(x, unit, n_classes, **options):
    found = mixture.fit(x * unit, n_classes, rng=0, device="cpu", **options)
    return found.log_likelihood + x.size * np.log(unit)


@pytest.mark.filterwarnings("ignore:EM did not converge")
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("width", [0.05, 1, 3])
def test_one_step_from_the_guess_is_near_the_maximum(name, width, rng):
    x, family = rng.lognormal(0, width, 200), FAMILIES[name]
    best = score(x, 1, 1, component=family)
    for unit in UNITS:
        assert abs(best - score(x, unit, 1, component=family, max_iter=1)) < 0.5 * len(x)


@pytest.mark.parametrize("name", ["weibull", "truncated", "variance"])
def test_a_mixture_is_the_same_in_extreme_units(name, rng, small_races):
    x = mixed("weibull", rng, 400, gaps=0)[1]
    found = [score(x, unit, 3, component=FAMILIES[name]) for unit in (1e-20, 1, 1e12)]
    assert_allclose(found, found[1], atol=1e-3)


def test_a_variance_in_large_units_is_the_samples(rng):
    x = rng.normal(5e12, 1e12, 100)
    found = mixture.fit(x, 1, component=ByVariance, device="cpu").model.parameters
    assert_allclose([found["centre"].item(), found["variance"].item()], [x.mean(), x.var()], 1e-5)


@pytest.mark.parametrize(
    "part",
    [
        dist.Gamma(2, [1e-12, 1, 1e12]),
        dist.Weibull(0.2, [1e-12, 1, 1e12]),
        dist.LogNormal([-300, 0, 300], 10),
        dist.Beta(0.3, [1e12, 1e4, 1]),
    ],
    ids=lambda part: type(part).__name__,
)
def test_classes_many_powers_of_ten_apart_are_found(part, small_races):
    truth = mixture.Model([1 / 3] * 3, part)
    x = mixture.sample(truth, 600, rng=0, device="cpu").x
    assert score(x, 1, 3, component=type(part)) > mixture.logpdf(x, truth, device="cpu").sum()
