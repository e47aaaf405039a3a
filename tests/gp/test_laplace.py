"""Counts and classes, against scikit-learn's classifier and against Laplace's method in SciPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, special, stats
from sklearn.gaussian_process import GaussianProcessClassifier, kernels

from gpustats import distributions as dist
from gpustats import gp
from gpustats.gp._laplace import likelihoods
from gpustats.gp._laplace.objective import LaplaceObjective
from gpustats.gp._records import powers_of
from tests.fitting.data import r_data
from tests.gp.problems import assert_near, matrix, slope

COVARIANCE = gp.Matern(1.5, 2.0) + gp.White(0.1)


def counts(rng, name, count=20):
    """Points, values, options, and the log density of the values given the function."""
    x, offset = rng.uniform(0, 9, count), rng.normal(0, 0.3, count)
    trials, options = (
        rng.integers(0, 9, count),
        {"likelihood": getattr(dist, name), "offset": offset},
    )
    law = {
        "Bernoulli": lambda f, noise: stats.bernoulli(special.expit(f + offset)),
        "Binomial": lambda f, noise: stats.binom(trials, special.expit(f + offset)),
        "Poisson": lambda f, noise: stats.poisson(np.exp(f + offset)),
        "NegativeBinomial": lambda f, noise: stats.nbinom(
            1 / noise, 1 / (1 + noise * np.exp(f + offset))
        ),
    }[name]
    y = law(1 + 1.5 * np.sin(x), 0.3).rvs(random_state=rng)
    options |= {"Binomial": {"trials": trials}, "NegativeBinomial": {"noise": 0.3}}.get(name, {})
    return x, y, options, lambda f: law(f, 0.3).logpmf(y)


def by_scipy(x, x_new, log_density, mean):
    """The log marginal likelihood, and the function's mean and variance at the new points."""
    square, cross = matrix(COVARIANCE, x[:, None]), matrix(COVARIANCE, x[:, None], x_new[:, None])

    def first(f):
        return slope(lambda h: log_density(f + h))

    f = optimize.root(
        lambda f: f - mean - square @ first(f), np.zeros(len(x)), method="lm", tol=1e-14
    ).x
    roots = np.sqrt(abs(slope(lambda h: first(f + h), 1e-2)))
    inner = np.eye(len(x)) + roots[:, None] * square * roots
    total = log_density(f).sum() - ((f - mean) @ first(f) + np.linalg.slogdet(inner)[1]) / 2
    lost = (roots[:, None] * cross * np.linalg.solve(inner, roots[:, None] * cross)).sum(axis=0)
    return total, [mean + first(f) @ cross, 2.1 - lost]


@pytest.mark.parametrize("name", likelihoods.NAMES)
def test_the_posterior_is_laplaces(device, rng, name):
    (x, y, options, log_density), x_new = counts(rng, name), np.linspace(-1, 10, 5)
    posterior = gp.condition(x, y, COVARIANCE, mean=0.4, **options, device=device)
    total, moments = by_scipy(x, x_new, log_density, 0.4)
    assert_near(posterior.log_marginal_likelihood, total, 1e-7)
    assert_near(posterior.predict(x_new), moments, 1e-7)
    link = special.expit if likelihoods.has_odds(name) else np.exp
    expected = [
        integrate.quad(lambda z, m=m, v=v: link(m + z * v**0.5) * stats.norm.pdf(z), -12, 12)[0]
        for m, v in zip(*moments, strict=True)
    ]
    assert_near(posterior.predict_response(x_new), expected, 1e-6)


@pytest.mark.parametrize("name", likelihoods.NAMES)
def test_the_gradient_allows_for_the_modes_moving(device, rng, name):
    x, y, options, _ = counts(rng, name)
    y = np.where(np.arange(len(y)) == 3, np.nan, y)
    posterior = gp.condition(x, y, COVARIANCE, mean=0.4, **options, device=device)
    (rows, structure), one = posterior._rows(), np.zeros(1, int)
    with posterior._call() as call:
        objective = LaplaceObjective(call, posterior._data, structure, name, one, 1, True)
        found = call.fetch(objective.with_gradients(call.send(rows)))[0, 1:]
        moves = np.diag(rows[0] * powers_of(structure) + (np.arange(6) == 2))[1:]
        expected = [slope(lambda h, own=own: objective.values(rows + h * own)[0]) for own in moves]
    assert_near(found, expected, 1e-7)


def test_a_classifier_of_real_data_is_scikit_learns(device):
    x = r_data("datasets", "iris", ["Sepal.Length", "Petal.Width"])[50::2]
    labels = np.arange(50) >= 25
    theirs = GaussianProcessClassifier(
        1.0 * kernels.RBF(), n_restarts_optimizer=3, random_state=0
    ).fit(x, labels)
    fit = gp.fit(
        1e3 * x, labels, gp.RBF(), likelihood=dist.Bernoulli, mean=0, progress=False, device=device
    )
    assert fit.converged and fit.free == ("variance", "lengthscale")
    assert_near(fit.log_marginal_likelihood, theirs.log_marginal_likelihood_value_, 1e-6)
    assert_near(fit.posterior.predict_response(1e3 * x), theirs.predict_proba(x)[:, 1], 2e-3)


@pytest.mark.parametrize("variance", [1e-4, 1e4])
def test_separated_classes_and_huge_counts_have_a_mode(device, variance):
    x = np.linspace(-3, 3, 40)
    kernel = kernels.ConstantKernel(variance) * kernels.RBF(2.0)
    theirs = GaussianProcessClassifier(kernel, optimizer=None).fit(x[:, None], x > 0)
    options = {"covariance": gp.RBF(2.0, variance), "mean": 0, "device": device}
    found = gp.condition(x, x > 0, likelihood=dist.Bernoulli, **options).log_marginal_likelihood
    assert_near(found, theirs.log_marginal_likelihood_value_, 1e-7)
    y = np.rint(np.exp(20 - 3 * x**2))
    latent = gp.condition(x, y, likelihood=dist.Poisson, **options).predict_mean([0])
    assert_near(latent, [20], 0.02)


def test_a_table_of_overdispersed_counts_is_fitted_group_by_group(rng):
    table = pd.DataFrame(
        {
            "day": rng.uniform(0, 20, 400),
            "trap": rng.choice([*"ab"], 400),
            "hours": rng.uniform(1, 9, 400),
        }
    )
    rates, sizes = (
        table["hours"] * np.exp(1 + np.sin(table["day"] / 2)),
        np.where(table["trap"] == "a", 2, 20),
    )
    table["caught"] = rng.poisson(rates * rng.gamma(sizes, 1 / sizes))
    options = {"likelihood": dist.NegativeBinomial, "progress": False, "device": "cpu", "n_init": 2}
    fit = gp.fit(
        table["day"],
        table["caught"],
        gp.RBF(),
        offset=np.log(table["hours"]),
        by=table["trap"],
        **options,
    )
    assert fit.converged.all()
    assert (abs(fit.noise - [0.5, 0.05]) < 3 * fit.standard_errors()["noise"]).all()
    found = fit.posterior.predict_response(table["day"], by_new=table["trap"]) * table["hours"]
    assert np.median(abs(np.log(found / rates))) < 0.15


@pytest.mark.parametrize("size", [0.1, 99, 101, 1e12])
def test_a_large_size_keeps_its_digits(size):
    y = np.arange(30.0)
    expected = [np.log1p(y / size).cumsum(), -(y / (y + size)).cumsum()]
    assert_near(likelihoods.size_terms(y + 1, np.float64(size)), expected, 1e-12)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([0, 2], {"likelihood": dist.Bernoulli}, r"y\[1\] is 2.0; a class is 0 or 1"),
        ([-1, 1], {"likelihood": dist.Bernoulli}, "a class is 0 or 1"),
        ([0.5, 2], {"likelihood": dist.Poisson}, "a whole number"),
        ([1, 4], {"likelihood": dist.Binomial, "trials": 3}, "more than its trials"),
        ([1, 4], {"likelihood": dist.Binomial}, "each needs the other"),
        ([1, 4], {"offset": [1, 1]}, "subtract it from y"),
        ([1, 4], {"likelihood": dist.Poisson, "noise": 0.1}, "add gp.White"),
        ([1, 4], {"likelihood": dist.Poisson, "predictors": [1, 2]}, "add a gp.Linear"),
        ([1, 4], {"likelihood": dist.Poisson, "solver": "series"}, "needs whole matrices"),
        ([1, 4], {"likelihood": dist.Gamma}, "Bernoulli, Binomial, Poisson"),
    ],
)
def test_what_a_likelihood_cannot_take_is_named(y, options, message):
    for call in (gp.fit, gp.condition):
        with pytest.raises((ValueError, TypeError), match=message):
            call([0, 1], y, gp.Matern(), **options)
