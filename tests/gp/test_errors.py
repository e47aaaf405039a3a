"""Standard errors of hyperparameters, against statsmodels' Hessian of an oracle's likelihood."""

import numpy as np
import pytest
import statsmodels.api as sm
from statsmodels.tools.numdiff import approx_hess3

import gpustats
from gpustats import gp
from tests.gp.problems import Oracle, assert_near, matrix

QUIET = {"progress": False, "device": "cpu"}


def curve(rng, count=60):
    x = rng.uniform(0, 30, count)
    return x, 2 + np.sin(x) + 0.3 * rng.normal(size=count)


def by_statsmodels(total, estimates):
    return np.sqrt(np.linalg.inv(-approx_hess3(np.array(estimates), total)).diagonal())


def in_a_row(errors):
    return np.concatenate([np.ravel(own) for own in errors.values()])


def estimates_of(fit):
    return [fit.covariance.variance, fit.covariance.lengthscale[0], fit.noise]


@pytest.mark.parametrize(
    "options",
    [{}, {"solver": "series"}, {"solver": "vecchia", "n_neighbours": 60}, {"dtype": np.float32}],
)
def test_errors_are_from_the_observed_information(device, rng, options):
    x, y = curve(rng)
    fit = gp.fit(x, y, gp.Matern(), **options, progress=False, device=device)
    expected = by_statsmodels(
        lambda p: Oracle(x, y, gp.Matern(p[1], p[0]), p[2], mean=p[3]).total,
        [*estimates_of(fit), fit.mean],
    )
    errors = fit.standard_errors()
    assert list(errors) == ["variance", "lengthscale", "noise", "mean"]
    assert_near(in_a_row(errors) / expected, np.ones(4), 1e-2 if "dtype" in options else 1e-3)


def test_errors_follow_the_units_and_shrink_in_a_pool(rng):
    x, y = curve(rng)
    alone = in_a_row(gp.fit(x, y, gp.Matern(), **QUIET).standard_errors())
    fit = gp.fit(
        1e6 * x[None, :, None], 1e-5 * np.stack([y] * 4), gp.Matern(), shared=True, **QUIET
    )
    assert_near(
        in_a_row(fit.standard_errors()) / [1e-10, 1e6, 1e-10, 1e-5] / alone, [0.5] * 4, 1e-3
    )


def test_a_sharp_period_has_its_error(rng):
    x = rng.uniform(0, 400, 80)
    y = np.sin(2 * np.pi * x / 1.3) + 0.1 * rng.normal(size=80)
    fit = gp.fit(x, y, gp.Periodic(2.0, period=1.3), n_init=1, **QUIET)
    expected = 1.3**2 / (2 * np.pi) * 0.1 / (x.std() * 40**0.5)  # That of a sine's frequency.
    assert 0.7 < fit.standard_errors()["period"][0] / expected < 1.4


def test_a_trends_errors(rng):
    x, y = curve(rng)
    fit = gp.fit(x, y + 0.2 * x, gp.Matern(), predictors=x, **QUIET)

    def total(p):
        return Oracle(x, y + (0.2 - p[4]) * x, gp.Matern(p[1], p[0]), p[2], mean=p[3]).total

    errors, square = (
        fit.standard_errors(),
        matrix(fit.covariance, x[:, None]) + fit.noise * np.eye(60),
    )
    expected = by_statsmodels(total, [*estimates_of(fit), *fit.coefficients])
    assert_near(in_a_row(errors)[:3] / expected[:3], np.ones(3), 1e-3)
    gls = sm.GLS(y, sm.add_constant(x), square).fit()
    assert_near(errors["coefficients"], gls.normalized_cov_params.diagonal() ** 0.5)


def test_an_error_that_does_not_exist_has_its_reason(rng):
    x, y = curve(rng)
    y = np.stack([y, np.sin(x), np.nan * x])
    with pytest.warns(gpustats.NumericalWarning, match="fewer than two values"):
        fit = gp.fit(
            x[None, :, None], y, gp.Matern(), mean=0, bounds={"lengthscale": (0.1, 1)}, **QUIET
        )
    reasons = fit.standard_errors().reasons
    assert reasons["noise"].tolist() == ["", "on a boundary", "failed"]
    assert reasons["lengthscale"][0, 0] == "on a boundary" and reasons["mean"][0] == "held"
    assert np.isfinite(fit[0].standard_errors()["variance"])
    with pytest.warns(gpustats.NumericalWarning, match="cannot identify"):
        errors = gp.fit(x, y[0], gp.Matern() * gp.Constant(), **QUIET).standard_errors()
    assert errors.reasons["constant.variance"] == "not identified" and errors["noise"] > 0
