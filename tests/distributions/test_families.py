"""Each distribution against SciPy or mpmath: on the host, and inside a model on both back ends."""

import mpmath
import numpy as np
import pytest
from scipy import stats

from gpustats import distributions as dist
from gpustats import smc
from gpustats._runtime import philox
from tests.accuracy import assert_close, assert_log_close

# name: (ours, SciPy's), each of up to three parameters
FAMILIES = {
    "normal": (lambda a, b, c: dist.Normal(a, b), stats.norm),
    "lognormal": (
        lambda a, b, c: dist.LogNormal(a, b),
        lambda a, b: stats.lognorm(b, scale=np.exp(a)),
    ),
    "uniform": (lambda a, b, c: dist.Uniform(a, b), lambda a, b: stats.uniform(a, b - a)),
    "t": (dist.StudentT, stats.t),
    "exponential": (lambda a, b, c: dist.Exponential(a), lambda a: stats.expon(scale=a)),
    "gamma": (lambda a, b, c: dist.Gamma(a, b), lambda a, b: stats.gamma(a, scale=b)),
    "beta": (lambda a, b, c: dist.Beta(a, b), stats.beta),
    "vonmises": (lambda a, b, c: dist.VonMises(a, b), lambda a, b: stats.vonmises(b, a)),
    "bernoulli": (lambda a, b, c: dist.Bernoulli(a), stats.bernoulli),
    "categorical": (
        lambda a, b, c: dist.Categorical([a, b, c]),
        lambda *p: stats.rv_discrete(values=(range(3), p))(),
    ),
    "binomial": (lambda a, b, c: dist.Binomial(a, b), stats.binom),
    "poisson": (lambda a, b, c: dist.Poisson(a), stats.poisson),
    "nbinom": (
        lambda a, b, c: dist.NegativeBinomial(a, b),
        lambda a, b: stats.nbinom(b, b / (a + b)),
    ),
    "cauchy": (lambda a, b, c: dist.Cauchy(a, b), stats.cauchy),
    "laplace": (lambda a, b, c: dist.Laplace(a, b), stats.laplace),
    "halfnormal": (lambda a, b, c: dist.HalfNormal(a), lambda a: stats.halfnorm(scale=a)),
    "halfcauchy": (lambda a, b, c: dist.HalfCauchy(a), lambda a: stats.halfcauchy(scale=a)),
    "weibull": (lambda a, b, c: dist.Weibull(a, b), lambda a, b: stats.weibull_min(a, scale=b)),
    "betabinomial": (dist.BetaBinomial, stats.betabinom),
}
PARAMETERS = {
    "normal": [(1, 2), (-(2.0**60), 2.0**58), (0, 2.0**-60)],
    "lognormal": [(0.5, 0.75), (-20, 5)],
    "uniform": [(-1, 3), (0, 2.0**-40)],
    "t": [(3, 1, 2), (0.5, 0, 1), (1e6, -2, 0.5)],
    "exponential": [(2,), (2.0**-70,)],
    "gamma": [(2.5, 2), (1, 1), (0.125, 3), (1e4, 2.0**-10)],
    "beta": [(2, 5), (1, 1), (0.5, 0.75), (1e4, 3e4), (0.25, 300)],
    "vonmises": [(3, 2), (0, 2.0**-20), (-1, 24), (1, 26), (0, 1e8)],
    "bernoulli": [(0.25,), (0,), (1,)],
    "categorical": [(0.25, 0.125, 0.625), (0, 1, 0), (0.5, 0.5, 0)],
    "binomial": [
        (20, 0.484375),
        (1, 0.5),
        (0, 0.5),
        (9, 1),
        (9, 0),
        (50, 0.5),
        (1000, 0.875),
        (2**22, 2.0**-20),
    ],
    "poisson": [(0,), (2.0**-10,), (3,), (23.5,), (24,), (1000.5,)],
    "nbinom": [(5, 2), (300, 0.25), (0.125, 20), (40, 1e4)],
    "cauchy": [(1, 2), (0, 2.0**-60)],
    "laplace": [(1, 2), (-(2.0**40), 2.0**38)],
    "halfnormal": [(2,), (2.0**-50,)],
    "halfcauchy": [(2,), (2.0**50,)],
    "weibull": [(2.5, 2), (1, 3), (0.5, 2.0**-30)],
    "betabinomial": [(20, 2, 5), (1, 0.5, 0.5), (0, 1, 1), (300, 0.25, 0.75), (50, 1e4, 3e4)],
}
CASES = [(name, values) for name in FAMILIES for values in PARAMETERS[name]]
each_case = pytest.mark.parametrize(("name", "values"), CASES, ids=str)
INVALID = {
    "normal": (0, -1),
    "lognormal": (0, -1),
    "uniform": (1, 0),
    "t": (0, 0, 1),
    "exponential": (-1,),
    "gamma": (-0.5, 1),
    "beta": (1, 0),
    "vonmises": (0, -1),
    "bernoulli": (1.5,),
    "categorical": (0.5, 0.25, 0.125),
    "binomial": (2.5, 0.5),
    "poisson": (-1,),
    "nbinom": (1, 0),
    "cauchy": (0, 0),
    "laplace": (0, -1),
    "halfnormal": (-1,),
    "halfcauchy": (0,),
    "weibull": (-1, 1),
    "betabinomial": (2.5, 1, 1),
}


def padded(values):
    return (*values, 0, 0)[:3]


def ours(name, values):
    return FAMILIES[name][0](*padded(values))


def points(name, values):
    """From the far tails to the middle, and beyond the support. Float32 holds them."""
    theirs = FAMILIES[name][1](*values)
    inner = theirs.ppf([1e-4, 0.01, 0.3, 0.5, 0.8, 0.999])
    return np.float32([*inner, *[-1, 0, 0.5, 1, 2] * bool(abs(inner).max() > 1e-6)]).astype(float)


def their_logpdf(name, values, x):
    theirs = FAMILIES[name][1](*values)
    with np.errstate(all="ignore"):
        if name == "binomial":  # SciPy's logpmf cancels at large n, and its pmf does not.
            return np.where(theirs.pmf(x) > 1e-300, np.log(theirs.pmf(x)), theirs.logpmf(x))
        return theirs.logpmf(x) if hasattr(theirs.dist, "pmf") else theirs.logpdf(x)


def assert_distributed(draws, name, values):
    """Kolmogorov's distance at SciPy's quantiles, which suits counts too."""
    theirs = FAMILIES[name][1](*values)
    cuts = theirs.ppf(np.linspace(0.002, 0.998, 60))
    shares = np.searchsorted(np.sort(draws), cuts, "right") / len(draws)
    assert np.isfinite(draws).all()
    assert abs(shares - theirs.cdf(cuts)).max() < 2.1 / np.sqrt(len(draws))


# The parameters are the state, so that a particle's own arithmetic is what gets tested.
EVERY_FAMILY = smc.Model(
    lambda rng, p: tuple(
        np.where(rng.random() < 2, value, rng.random()) for value in (p.a, p.b, p.c)
    ),
    lambda state, rng, p, t: state,
    lambda state, p, t: [family(*state) for family, _ in FAMILIES.values()],
    dict.fromkeys("abc", 0),
)


def with_values(values):
    return EVERY_FAMILY.replace(**dict(zip("abc", padded(values), strict=True)))


def traced_logpdf(name, values, x, dtype, device):
    series = np.full((len(x), 1, len(FAMILIES)), np.nan)
    series[:, 0, list(FAMILIES).index(name)] = x
    options = {"n_particles": 1, "dtype": dtype, "device": device, "check": False}
    return smc.filter(series, with_values(values), **options).log_likelihood


@pytest.fixture
def traced_draws(device, dtype):
    """The other families get parameters that do not suit them, and give NaN."""

    def draw(name, values, count):
        with pytest.warns(RuntimeWarning, match="not finite"):
            drawn = smc.simulate(
                with_values(values), 10, size=count // 10, rng=2, dtype=dtype, device=device
            )
            smc.simulate(with_values((-1,)), 1, device="cpu")
        return drawn.observations[..., list(FAMILIES).index(name)].ravel()

    return draw


@each_case
def test_densities(name, values):
    x = points(name, values)
    assert_log_close(ours(name, values).logpdf(x), their_logpdf(name, values, x))
    assert np.isnan(ours(name, values).logpdf(np.nan))


@each_case
def test_densities_in_a_model(device, dtype, name, values):
    x = points(name, values)
    expected = their_logpdf(name, values, x)
    held = (expected < np.inf) & ((expected > -1e30) | np.isinf(expected))
    assert_log_close(traced_logpdf(name, values, x[held], dtype, device), expected[held], dtype)


def _log_choose(n, k):
    return mpmath.loggamma(n + 1) - mpmath.loggamma(k + 1) - mpmath.loggamma(n - k + 1)


EXACT = {
    "poisson": lambda k, m: k * mpmath.log(m) - m - mpmath.loggamma(k + 1),
    "binomial": lambda k, n, p: _log_choose(n, k) + k * mpmath.log(p) + (n - k) * mpmath.log1p(-p),
    "nbinom": lambda k, m, r: (
        _log_choose(k + r - 1, k) + k * mpmath.log(m / (m + r)) - r * mpmath.log1p(m / r)
    ),
    "gamma": lambda x, a, s: (
        (a - 1) * mpmath.log(x / s) - x / s - mpmath.loggamma(a) - mpmath.log(s)
    ),
    "beta": lambda x, a, b: (
        (a - 1) * mpmath.log(x) + (b - 1) * mpmath.log1p(-x) - mpmath.log(mpmath.beta(a, b))
    ),
    "betabinomial": lambda k, n, a, b: (
        _log_choose(n, k) + mpmath.log(mpmath.beta(k + a, n - k + b) / mpmath.beta(a, b))
    ),
    "t": lambda x, n, loc, s: (
        -mpmath.log(mpmath.beta(n / 2, 0.5) * mpmath.sqrt(n))
        - (n + 1) / 2 * mpmath.log1p(x * x / n)
    ),
}


@pytest.mark.parametrize(
    ("name", "values", "x"),
    [
        ("poisson", (1e7,), 1e7),
        ("poisson", (1e7,), 1e7 + 9000),
        ("poisson", (2.0**-120,), 1e6),
        ("binomial", (2**23, 0.25), 2**21 + 3000),
        ("binomial", (2**40, 2.0**-38), 7),
        ("nbinom", (7, 2.0**60), 12),
        ("nbinom", (1e7, 2.0**-20), 0),
        ("nbinom", (1e7, 1e7), 1e7 - 8000),
        ("gamma", (2**24, 1), 2**24 + 5000),
        ("gamma", (2.0**-30, 1), 2.0**-100),
        ("beta", (2**22, 2**22), 0.5 + 2.0**-12),
        ("beta", (2.0**-20, 2.0**-20), 0.25),
        ("betabinomial", (2**23, 2**22, 2**22), 2**22 + 3000),
        ("betabinomial", (20, 2.0**40, 2.0**41), 7),
        ("t", (2.0**50, 0, 1), 2),
        ("t", (2.0**-20, 0, 1), 1e6),
    ],
)
def test_densities_where_the_textbook_form_cancels(device, dtype, name, values, x):
    with mpmath.workdps(60):
        expected = float(EXACT[name](*map(mpmath.mpf, (x, *values))))
    assert_log_close(ours(name, values).logpdf(x), expected)
    assert_log_close(traced_logpdf(name, values, [x], dtype, device), [expected], dtype)


def test_a_large_poisson_in_float32(device):
    assert traced_logpdf("poisson", (1e7,), [1e7], np.float32, device) == pytest.approx(
        -8.977986, abs=2e-6
    )


@each_case
def test_draws(name, values):
    draws = ours(name, values).sample(100_000, rng=1)
    assert_distributed(draws, name, values)
    low, high = ours(name, values).support
    assert low <= draws.min() and draws.max() <= high


@pytest.mark.long
@each_case
def test_draws_in_a_model(traced_draws, name, values):
    assert_distributed(traced_draws(name, values, 10_000), name, values)


@pytest.mark.parametrize(
    ("name", "values", "mean", "variance"),
    [
        ("poisson", (2.0**40,), 2.0**40, 2.0**40),
        ("binomial", (2**40, 0.75), 3 * 2.0**38, 3 * 2.0**36),
        ("gamma", (2**24, 1), 2.0**24, 2.0**24),
    ],
)
def test_draws_at_huge_parameters(traced_draws, name, values, mean, variance):
    draws = traced_draws(name, values, 10_000)
    assert stats.kstest((draws - mean) / np.sqrt(variance), "norm").pvalue > 1e-3
    if name != "gamma":
        assert (draws % 2).mean() == pytest.approx(0.5, abs=0.03)


def test_a_beta_of_tiny_parameters_is_a_coin(traced_draws):
    draws = traced_draws("beta", (2.0**-20, 3 * 2.0**-20), 5000)
    assert draws.mean() == pytest.approx(0.25, abs=0.025) and np.isin(draws, [0, 1]).mean() > 0.99


@pytest.mark.filterwarnings("ignore:The simulation is not finite")
@pytest.mark.parametrize("values", [(0.25, 0.5, 0.25), (7, 0.375, 1), (300, 0.625, 2), (40, 30, 1)])
def test_the_back_ends_draw_alike(cupy, values):
    found, expected = (
        smc.simulate(with_values(values), 5, size=200, rng=4, device=device).observations
        for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)
    assert np.isfinite(expected).all(axis=(0, 1)).sum() >= 9


def test_counts_at_the_largest_uniform(device, dtype):
    """Float32's masses may sum to less than that uniform."""
    model = smc.Model(
        lambda rng, p: 0,
        lambda x, rng, p, t: rng.binomial(p.n, p.mean / p.n),
        lambda x, p, t: dist.Normal(x),
        {"n": 20, "mean": 9.6},
    )
    t = 3512908
    assert (
        philox.words_at(np.uint64(0), np.array(0), 0, t, philox.Site.PARTICLE)[0] >> 9 == 2**23 - 1
    )
    for n, mean in [(20, 9.6), *((1000, mean) for mean in range(1, 24))]:
        options = {"t": t, "rng": 0, "dtype": dtype, "device": device}
        found = smc.step([[0]], [0], np.nan, model.replace(n=n, mean=mean), **options)
        assert 0 <= found.particles[0, 0] <= stats.binom(n, mean / n).isf(1e-10)


@pytest.mark.parametrize("name", FAMILIES)
def test_parameters_out_of_range(device, dtype, traced_draws, name):
    with pytest.raises(ValueError, match=r"\w+'s [\w ]+ is -?\d"):
        ours(name, INVALID[name])
    assert np.isnan(traced_logpdf(name, INVALID[name], [1], dtype, device)).all()
    assert np.isnan(traced_draws(name, INVALID[name], 10)).all()


def test_parameters_broadcast():
    distribution = dist.Normal([[0], [100]], [1, 2, 3])
    draws = distribution.sample((4000, 2, 3), rng=0)
    assert_close(distribution.logpdf(draws), stats.norm([[0], [100]], [1, 2, 3]).logpdf(draws))
    np.testing.assert_allclose(draws.std(axis=0), [[1, 2, 3]] * 2, rtol=0.05)
    assert repr(dist.Gamma(2, [1, 3])) == "Gamma(shape=2.0, scale=[1.0, 3.0])"
    with pytest.raises(ValueError, match="size is 3, but the parameters have shape"):
        distribution.sample(3)


def test_the_multivariate_normal(rng):
    root = rng.standard_normal((3, 3)) * [[1e-6], [1], [1e6]]
    mean, covariance = root @ rng.standard_normal(3), root @ root.T
    distribution = dist.MultivariateNormal(mean, covariance)
    draws = distribution.sample(20_000, rng=0)
    whitened = np.linalg.solve(root, (draws - mean).T)
    np.testing.assert_allclose(np.cov(whitened), np.eye(3), atol=0.04)
    expected = stats.norm.logpdf(whitened).sum(axis=0) - np.linalg.slogdet(root)[1]
    assert_log_close(distribution.logpdf(draws), expected)

    twins = dist.MultivariateNormal([0, 0, 0], [[1, 2, 0], [2, 4, 0], [0, 0, 1]]).sample(9, rng=0)
    assert_close(twins[:, 1], 2 * twins[:, 0])
    with pytest.raises(ValueError, match="not positive semidefinite"):
        dist.MultivariateNormal([0, 0], [[1, 2], [2, 1]])
