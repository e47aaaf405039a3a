"""CDFs and truncation against SciPy: on the host, and inside a model on both back ends."""

import functools

import mpmath
import numpy as np
import pytest
from scipy import stats

from gpustats import distributions as dist
from gpustats import smc
from tests.compiler.running import computing, run
from tests.distributions.test_families import FAMILIES, each_case, ours, padded, points


def their_tails(name, values, x):
    theirs = FAMILIES[name][1](*values)
    below, above = theirs.cdf(x), theirs.sf(x)
    return (below.clip(0, 1), above.clip(0, 1))  # SciPy's von Mises goes on to further turns.


@each_case
def test_tails(name, values):
    x, own = points(name, values), ours(name, values)
    # SciPy's von Mises is an approximation, and its beta-binomial subtracts from 1.
    rough = {"vonmises": 1e-7, "betabinomial": 1e-10}.get(name, 0)
    for found, expected in zip((own.cdf(x), own.sf(x)), their_tails(name, values, x), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=rough, equal_nan=False)
    assert own.cdf([-np.inf, np.inf]).tolist() == own.sf([np.inf, -np.inf]).tolist() == [0, 1]
    assert np.isnan([own.cdf(np.nan), own.sf(np.nan)]).all()


def _every_tail(x, *values):
    each = [family(*values) for family, _ in FAMILIES.values()]
    return [tail for own in each for tail in (own.cdf(x), own.sf(x))]


EVERY_TAIL = computing(_every_tail, 4)


@each_case
def test_tails_in_a_model(device, dtype, name, values):
    x, at = points(name, values), 2 * list(FAMILIES).index(name)
    found = run(EVERY_TAIL, x, *padded(values), dtype=dtype, device=device)[:, at : at + 2]
    expected = np.stack([ours(name, values).cdf(x), ours(name, values).sf(x)], axis=1)
    tolerance = {"rtol": 2e-3, "atol": 1e-30} if dtype == np.float32 else {"rtol": 1e-9}
    np.testing.assert_allclose(found, expected, equal_nan=False, **tolerance)


@pytest.mark.parametrize(("concentration", "x"), [(0, -1), (2, 0), (30, -0.3), (500, -1), (9, -3)])
def test_the_von_mises_cdf(concentration, x):
    with mpmath.workdps(30):
        area = mpmath.quad(
            lambda t: mpmath.exp(concentration * (mpmath.cos(t) - mpmath.cos(x))),
            mpmath.linspace(-mpmath.pi, x, 200),
        )
        total = 2 * mpmath.pi * mpmath.besseli(0, concentration)
        expected = mpmath.log(area / total) + concentration * mpmath.cos(x)
    assert dist.VonMises(0, concentration).logcdf(x) == pytest.approx(float(expected), abs=1e-10)


# name: (from three parameters and the two ends, SciPy's whole distribution, the five numbers)
TRUNCATED = {
    "normal": (lambda a, b: dist.Normal(a, b), stats.norm, (1, 2, 0, np.inf)),
    "lognormal": (dist.LogNormal, lambda a, b: stats.lognorm(b, scale=np.exp(a)), (0, 1, 0.5, 3)),
    "gamma": (dist.Gamma, lambda a, b: stats.gamma(a, scale=b), (2.5, 2, 40, 50)),
    "t": (lambda a, b: dist.StudentT(a, b), stats.t, (3, 1, -np.inf, -2)),
    "weibull": (dist.Weibull, lambda a, b: stats.weibull_min(a, scale=b), (2, 3, 1, 4)),
    "cauchy": (dist.Cauchy, stats.cauchy, (1, 2, -5, 100)),
    "poisson": (lambda a, b: dist.Poisson(a), lambda a, b: stats.poisson(a), (0.5, 0, 1, np.inf)),
    "binomial": (dist.Binomial, stats.binom, (30, 0.25, 4.5, 12)),
}
each_truncated = pytest.mark.parametrize("name", TRUNCATED)


def truncated(name, a, b, low, high):
    return dist.Truncated(TRUNCATED[name][0](a, b), low, high)


def expectations(name):
    """Points, and the log density and CDF at each."""
    _, family, (a, b, low, high) = TRUNCATED[name]
    theirs, discrete = family(a, b), name in ("poisson", "binomial")
    first, last = theirs.sf([np.ceil(low) - 1 if discrete else low, high])
    x = np.float32(theirs.isf(last + (first - last) * np.linspace(0.01, 0.99, 25))).astype(float)
    density = theirs.logpmf(x) if discrete else theirs.logpdf(x)
    return x, density - np.log(first - last), (first - theirs.sf(x)) / (first - last)


@each_truncated
def test_a_truncated_distribution(name):
    own, (x, density, below) = truncated(name, *TRUNCATED[name][2]), expectations(name)
    np.testing.assert_allclose(
        [own.logpdf(x), own.cdf(x), own.sf(x)], [density, below, 1 - below], atol=1e-9
    )
    low, high = own.support
    assert np.isneginf(own.logpdf([low - 1, high + 1])).all()
    draws = own.sample(4000, rng=0)
    assert low <= draws.min() and draws.max() <= high
    assert abs((draws[:, None] <= x).mean(axis=0) - below).max() < 0.03


@functools.cache
def truncated_model(name):
    _, _, (a, b, low, high) = TRUNCATED[name]
    return smc.Model(
        lambda rng, p: tuple(np.where(rng.random() < 2, v, rng.random()) for v in (p.a, p.b)),
        lambda state, rng, p, t: state,
        lambda state, p, t: truncated(name, *state, low, high),
        {"a": a, "b": b},
    )


@each_truncated
def test_a_truncated_distribution_in_a_model(device, dtype, name):
    (x, density, below), options = expectations(name), {"dtype": dtype, "device": device}
    found = smc.filter(x[:, None, None], truncated_model(name), n_particles=1, **options)
    np.testing.assert_allclose(
        found.log_likelihood, density, atol=1e-4 if dtype == np.float32 else 1e-9
    )
    draws = smc.simulate(truncated_model(name), 1, size=1500, rng=1, **options).observations
    assert abs((draws[:, 0] <= x).mean(axis=0) - below).max() < 0.05


def test_a_normal_truncated_far_in_its_tail(device, dtype):
    model = smc.Model(
        lambda rng, p: np.where(rng.random() < 2, -60, rng.random()),
        lambda x, rng, p, t: x,
        lambda x, p, t: dist.Truncated(dist.Normal(x, 1), 0),
    )
    theirs, options = stats.truncnorm(60, np.inf, loc=-60), {"dtype": dtype, "device": device}
    found = smc.filter([2**-6], model, n_particles=1, **options).log_likelihood
    assert found == pytest.approx(theirs.logpdf(2**-6), abs=1e-3 if dtype == np.float32 else 1e-9)
    draws = smc.simulate(model, 2000, rng=0, **options).observations[:, 0]
    assert stats.kstest(draws, theirs.cdf).pvalue > 1e-3


def test_what_cannot_be_truncated():
    with pytest.raises(ValueError, match=r"high is 0\.0; it cannot be below low"):
        dist.Truncated(dist.Normal(), 1, 0)
    with pytest.raises(ValueError, match=r"probability is 0\.0; move low and high"):
        dist.Truncated(dist.Poisson(3), 1.25, 1.75)
    with pytest.raises(ValueError, match="Only a distribution of one number"):
        dist.Truncated(dist.MultivariateNormal([0, 0], np.eye(2)), 0)
    with pytest.raises(TypeError, match="distribution is of type"):
        dist.Truncated(stats.norm(), 0)
