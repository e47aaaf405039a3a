"""Standard errors, against statsmodels, formulas, a numerical Hessian and a bootstrap."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.datasets import load_iris
from statsmodels.tools.numdiff import approx_fprime, approx_hess

from gpustats import distributions as dist
from gpustats import hmm, mixture
from gpustats._runtime.errors import NumericalWarning
from tests.fitting.data import federal_funds
from tests.latent import problems
from tests.latent.problems import chained, mixed


def test_a_switching_regressions_are_those_of_statsmodels(device):
    y = federal_funds()
    model = sm.tsa.MarkovRegression(y[1:], 2, exog=y[:-1])
    expected = model.fit(cov_type="approx")
    stay, leave, *lines, variance = expected.params
    emission = dist.Regression(
        dist.MultivariateNormal, np.reshape(lines, (2, 2)).T[..., None], covariance=[[variance]]
    )
    start = hmm.Model("stationary", [[stay, 1 - stay], [leave, 1 - leave]], emission)
    found = hmm.fit(
        y[1:], 2, init=start, covariance_type="tied", predictors=y[:-1], device=device
    ).standard_errors()
    ours = [
        *found["transition"][:, 0],
        *found["coefficients"][..., 0].T.ravel(),
        found["covariance"][0, 0, 0],
    ]
    assert_allclose(ours, expected.bse, 1e-3)


def test_logistic_transitions_are_those_of_statsmodels(device, rng):
    logits = np.array([[[0, -2], [-1.5, 0]], [[0, 0.8], [-0.6, 0]]])
    start = hmm.Model([0.5, 0.5], hmm.Logistic(logits), dist.Normal([0, 3], [1, 0.6]))
    z = rng.normal(size=(400, 1))
    y = hmm.simulate(start, 400, transition_predictors=z, rng=rng).observations
    fit = hmm.fit(y, 2, init=start, transition_predictors=z, fixed="initial", device=device)
    own, found = fit.model.parameters, fit.standard_errors()
    model = sm.tsa.MarkovRegression(y, 2, exog_tvtp=sm.add_constant(z), switching_variance=True)
    model.initialize_known(
        np.linalg.solve(np.linalg.matrix_power(fit.model.transition.at(z[0]), 2).T, [0.5, 0.5])
    )
    point = np.r_[
        np.c_[-own["transition"][:, 0, 1], own["transition"][:, 1, 0]].ravel(),
        own["loc"],
        own["scale"] ** 2,
    ]
    assert_allclose(model.loglike(point), fit.log_likelihood, 1e-9)
    model.initialize_known([0.5, 0.5])
    expected = np.sqrt(np.diag(np.linalg.inv(-approx_hess(point, model.loglike))))
    ours = np.r_[
        np.c_[found["transition"][:, 0, 1], found["transition"][:, 1, 0]].ravel(),
        found["loc"],
        2 * own["scale"] * found["scale"],
    ]
    assert_allclose(ours, expected, 0.02)
    assert_array_equal(found.reasons["transition"][0], [["held", ""], ["", "held"]])
    assert (found.reasons["initial"] == "held").all()


def test_one_gaussians_are_the_textbooks(device, rng):
    x = rng.normal(size=(200, 2)) @ [[1, 0.5], [0, 1e-6]] * [1, 1e9]
    x[:, 1] += rng.normal(size=200) * 1e9
    fit = mixture.fit(x, 1, device=device)
    found, (own,) = fit.standard_errors(), fit.model.covariances
    assert_allclose(found["means"][0], np.sqrt(np.diag(own) / 200), 1e-5)
    assert_allclose(
        found["covariances"][0], np.sqrt((own**2 + np.outer(*[np.diag(own)] * 2)) / 200), 1e-5
    )


def by_hessian(log_likelihood, estimates, point):
    jacobian = approx_fprime(point, estimates, centered=True)
    return np.sqrt(
        np.diag(jacobian @ np.linalg.solve(-approx_hess(point, log_likelihood), jacobian.T))
    )


def test_a_mixture_of_ts_are_a_numerical_hessians(device, rng):
    x = np.r_[
        stats.t.rvs(3, size=300, random_state=rng),
        stats.t.rvs(2, 7, 0.7, size=200, random_state=rng),
    ]
    start = mixture.Model([0.6, 0.4], dist.MultivariateT([3, 5], [[0], [7]], np.ones((2, 1, 1))))
    fit = mixture.fit(x, 2, init=start, device=device)
    point = np.concatenate([own.ravel() for own in fit.model.parameters.values()])[1:]

    def total(p):
        return np.log(
            stats.t.pdf(x[:, None], p[3:5], p[1:3], np.sqrt(p[5:])) @ [1 - p[0], p[0]]
        ).sum()

    found = np.concatenate([own.ravel() for own in fit.standard_errors().values()])[1:]
    assert_allclose(found, by_hessian(total, lambda p: p, point), 1e-3)


def test_a_constrained_covariances_are_a_numerical_hessians(device):
    x = load_iris().data[:100, :2]
    fit = mixture.fit(x, 2, covariance_type="VEV", rng=0, n_init=1, device=device)
    variances, axes = np.linalg.eigh(fit.model.covariances)
    logs = np.log(variances)
    point = np.r_[
        fit.model.weights[1],
        fit.model.means.ravel(),
        logs.mean(1),
        np.ptp(logs[0]) / 2,
        np.arctan2(axes[:, 1, 0], axes[:, 0, 0]),
    ]

    def covariances(p):
        turns = np.array(
            [[np.cos(p[8:]), -np.sin(p[8:])], [np.sin(p[8:]), np.cos(p[8:])]]
        ).transpose(2, 0, 1)
        return turns * np.exp(p[5:7, None, None] + [-p[7], p[7]]) @ turns.mT

    def total(p):
        each = [
            stats.multivariate_normal.pdf(x, *own)
            for own in zip(p[1:5].reshape(2, 2), covariances(p), strict=True)
        ]
        return np.log(np.dot([1 - p[0], p[0]], each)).sum()

    expected = by_hessian(total, lambda p: np.r_[p[1:5], covariances(p).ravel()], point)
    found = fit.standard_errors()
    assert_allclose(np.r_[found["mean"].ravel(), found["covariance"].ravel()], expected, 5e-3)


@pytest.mark.parametrize(
    "emission",
    [
        hmm.Gaussian(problems.CENTRES, problems.MATRICES, "full"),
        hmm.Gaussian(problems.CENTRES, problems.B, "spherical"),
        hmm.Poisson(problems.A[:, None] ** [1, 2]),
        hmm.Categorical(np.eye(3, 4) * 0.8 + 0.05),
    ],
    ids=["full", "spherical", "poisson", "symbols"],
)
def test_hmms_own_emissions_agree_with_the_general_way(emission, device, rng):
    start = hmm.Model(problems.WEIGHTS, problems.MOVES, emission)
    x = hmm.simulate(start, 30, size=25, rng=rng).observations
    fit = hmm.fit(x, 3, init=start, device="cpu")
    found = hmm.standard_errors(x, fit.model, device=device)
    general = hmm.standard_errors(x, fit.model, sample_weight=np.full(25, 4), device="cpu")
    assert found.keys() == general.keys() and np.isfinite(found["initial"]).all()
    for name, own in found.items():
        assert_allclose(own, 2 * general[name], 5e-3, strict=True)


@pytest.mark.long
@pytest.mark.parametrize("family", ["mixture", "hmm"])
def test_they_are_the_spread_of_a_bootstrap(family, real_device, rng):
    """The replicates are one batch. With 120 of them a deviation is known to 6.5%."""
    if family == "mixture":
        start, x, own = mixed("poisson glm", rng, 600, True, gaps=0)
        fit = mixture.fit(x, 3, init=start, **own, device=real_device)
        weights = rng.multinomial(600, np.full(600, 1 / 600), 120)
        again = mixture.fit(x, 3, init=fit.model, sample_weight=weights, **own, device=real_device)
    else:
        start = hmm.Model(
            "stationary",
            [[0.9, 0.1], [0.2, 0.8]],
            (dist.Gamma([2, 6], [0.3, 1]), dist.VonMises([3, 0], [1, 4])),
        )
        fit = hmm.fit(
            hmm.simulate(start, 700, rng=rng).observations, 2, init=start, device=real_device
        )
        x = hmm.simulate(fit.model, 700, size=120, rng=rng).observations
        again = hmm.fit(x, 2, init=fit.model, shared=False, device=real_device)
    found = fit.standard_errors()
    ratios = np.concatenate(
        [(again.model.parameters[name].std(axis=0) / own).ravel() for name, own in found.items()]
    )
    assert_allclose(ratios[~np.isnan(ratios)], 1, atol=0.3)
    assert abs(np.nanmean(ratios) - 1) < 0.08 and np.isnan(ratios).sum() <= 2


def test_a_boundary_has_no_error_and_the_rest_do(device, rng):
    start = hmm.Model(
        [0.5, 0.3, 0.2],
        [[0.9, 0.09, 0.01], [0.01, 0.9, 0.09], [0.09, 0.01, 0.9]],
        hmm.Gaussian([0, 10, 20], np.ones((3, 1))),
    )
    x = 10 * (np.arange(300) // 20 % 3) + rng.normal(size=300)
    found = hmm.fit(x, 3, init=start, device=device).standard_errors()
    never = np.roll(np.eye(3, dtype=bool), -1, axis=1)
    assert (found.reasons["initial"] == "on a boundary").all()
    assert_array_equal(found.reasons["transition"] == "on a boundary", never)
    assert_allclose(found["transition"][0, :2], np.sqrt(0.05 * 0.95 / 100), 1e-3)

    answers = np.c_[rng.random((300, 3)) < np.repeat([[0.1], [0.9]], 150, 0), np.zeros(300)]
    start = mixture.Model([0.5, 0.5], (dist.Bernoulli([0.2, 0.8]),) * 4)
    found = mixture.fit(answers, 2, init=start, device=device).standard_errors()
    assert found.reasons["p"].tolist() == [["", "", "", "on a boundary"]] * 2

    found = mixture.fit(
        rng.random(200), 1, component=dist.StudentT, device=device
    ).standard_errors()
    assert (found.reasons["df"][0], found.reasons["loc"][0]) == ("on a boundary", "")


def test_what_the_data_cannot_identify_has_no_error(device, rng):
    """Two classes on two yes/no items have five parameters, for three frequencies."""
    x = rng.random((500, 2)) < np.repeat([[0.2], [0.8]], 250, 0)
    fit = mixture.fit(
        x, 2, init=mixture.Model([0.5, 0.5], (dist.Bernoulli([0.3, 0.7]),) * 2), device=device
    )
    with pytest.warns(NumericalWarning, match="cannot identify"):
        found = fit.standard_errors()
    assert all((own == "not identified").all() for own in found.reasons.values())


def test_they_need_a_maximum_and_a_curvature(rng):
    model, x, _ = mixed("normal", rng, 500)
    with pytest.warns(NumericalWarning, match="not at a maximum"):
        assert np.isnan(mixture.standard_errors(x, model, device="cpu")["loc"]).all()
    with pytest.warns(NumericalWarning, match="no curvature"):
        mixture.fit(x, 1, component=dist.Laplace, device="cpu").standard_errors()
    with pytest.raises(ValueError, match="posterior's mode"):
        mixture.fit(x, 1, prior=mixture.Prior(means_weight=5), device="cpu").standard_errors()


def test_a_fit_finds_its_own_table_again(device, rng):
    model, x, own = chained("lines", rng, 80, size=(4,))
    table = pd.DataFrame(
        np.c_[x.reshape(-1, 1), own["predictors"].reshape(-1, 2)], columns=["y", "u", "v"]
    )
    table["track"], table["animal"] = np.arange(4).repeat(80), np.repeat(["b", "a"], 160)
    table = table.iloc[np.arange(320).reshape(4, 80).T.ravel()]
    fits = hmm.fit(
        table[["y"]],
        3,
        init=model,
        predictors=table[["u", "v"]],
        by=table["track"],
        shared=table["animal"],
        device=device,
    )
    alone = hmm.fit(
        x[2:], 3, init=model, predictors=own["predictors"][2:], device="cpu"
    ).standard_errors()
    assert_allclose(
        fits.standard_errors()["coefficients"][0], alone["coefficients"], 1e-3, equal_nan=False
    )
    assert_allclose(
        fits.member("a").standard_errors()["scale"], alone["scale"], 1e-3, equal_nan=False
    )
    with pytest.raises(ValueError, match="does not hold its data"):
        pickle.loads(pickle.dumps(fits)).standard_errors()


def test_data_that_has_changed_is_noticed(rng):
    x = rng.normal(size=100)
    fit = mixture.fit(x, 1, device="cpu")
    x *= 2
    with pytest.raises(ValueError, match="data has changed"), pytest.warns(NumericalWarning):
        fit.standard_errors()
