"""Predictors, single terms and rotated axes."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import gpustats
from gpustats import gp
from tests.fitting.data import r_data
from tests.gp.problems import Oracle, assert_near, matrix

COVARIANCE = gp.Matern(2.0, 0.6) + gp.Oscillator(1.5, 0.4, quality=3)
SOLVERS = {"auto": {}, "series": {}, "vecchia": {"n_neighbours": 99}}


@pytest.fixture(params=SOLVERS)
def options(request, device):
    return {"solver": request.param, **SOLVERS[request.param], "device": device}


def problem(rng, count=30):
    x = rng.uniform(0, 12, count)
    predictors = np.column_stack([x, rng.normal(size=count)])
    y = 5 + predictors @ [0.5, -1] + np.sin(x) + 0.2 * rng.normal(size=count)
    return x, y, predictors


def kriged(x, y, predictors, x_new, predictors_new, noise):
    """The mean and covariance of universal kriging, from its equations with multipliers."""
    design, new = (
        np.column_stack([np.ones(len(own)), own]) for own in (predictors, predictors_new)
    )
    square = matrix(COVARIANCE, x[:, None]) + np.diag(noise + 0 * x)
    system = np.block([[square, design], [design.T, np.zeros((3, 3))]])
    right = np.vstack([matrix(COVARIANCE, x[:, None], x_new[:, None]), new.T])
    weights = np.linalg.solve(system, right)
    return y @ weights[: len(x)], matrix(COVARIANCE, x_new[:, None]) - right.T @ weights


def test_coefficients_and_predictions_are_those_of_universal_kriging(rng, options):
    (x, y, predictors), (x_new, _, predictors_new) = problem(rng), problem(rng, 5)
    errors, y[3] = rng.uniform(0.01, 0.1, len(x)), np.nan
    posterior = gp.condition(x, y, COVARIANCE, point_noise=errors, predictors=predictors, **options)
    x, y, predictors, errors = (np.delete(own, 3, 0) for own in (x, y, predictors, errors))
    square = matrix(COVARIANCE, x[:, None]) + np.diag(errors)
    gls = sm.GLS(y, sm.add_constant(predictors), square).fit()
    assert_near(posterior.coefficients, gls.params)
    assert_near(
        posterior.log_marginal_likelihood, Oracle(x, gls.resid, COVARIANCE, 0, errors).total
    )
    mean, spread = kriged(x, y, predictors, x_new, predictors_new, errors)
    assert_near(posterior.predict(x_new, predictors_new=predictors_new), [mean, spread.diagonal()])
    if options["solver"] != "vecchia":
        found = posterior.predict_covariance(x_new, predictors_new=predictors_new)
        assert_near(found.covariance, spread)


def test_leaving_one_out_finds_the_coefficients_without_it(rng, options):
    x, y, predictors = problem(rng, 12)
    y[5] = np.nan
    found = gp.condition(
        x, y, COVARIANCE, noise=0.05, predictors=predictors, **options
    ).leave_one_out()
    for i in (0, 5, 11):
        rest = (np.delete(own, [i, 5], 0) for own in (x, y, predictors))
        mean, spread = kriged(*rest, x[[i]], predictors[[i]], 0.05)
        assert_near([found.mean[i], found.variance[i]], [mean[0], spread[0, 0]])


@pytest.mark.parametrize("solver", ["auto", "series"])
def test_draws_carry_the_coefficients_uncertainty(device, rng, solver):
    x, y, predictors = problem(rng, 9)
    x_new, predictors_new = np.array([3.0, 30.0]), np.array([[3.0, 0], [30.0, 2]])
    posterior = gp.condition(
        x, y, COVARIANCE, noise=0.05, predictors=predictors, solver=solver, device=device
    )
    draws = posterior.sample(x_new, 4000, predictors_new=predictors_new, rng=0)
    mean, spread = kriged(x, y, predictors, x_new, predictors_new, 0.05)
    deviations = spread.diagonal() ** 0.5
    assert (abs(draws.mean(axis=0) - mean) < 0.06 * deviations).all()
    assert (abs(np.cov(draws.T) - spread) < 0.08 * np.outer(deviations, deviations)).all()


@pytest.mark.parametrize(("origin", "unit"), [(0, 1), (5e6, 15.24)], ids=["published", "metres"])
def test_topo_has_its_published_fits(device, origin, unit):
    table = r_data("MASS", "topo", ["x", "y", "z"])
    sites, heights = origin + unit * table[:, :2], table[:, 2]
    level = gp.fit(sites, heights, gp.Matern(), progress=False, device=device)
    assert level.log_marginal_likelihood == pytest.approx(-242.1016, abs=1e-4)
    fit = gp.fit(sites, heights, gp.Matern(), predictors=sites, progress=False, device=device)
    assert fit.converged and fit.log_marginal_likelihood == pytest.approx(-240.0805, abs=1e-4)
    intercept, *slopes = fit.coefficients
    found = [intercept + origin * sum(slopes), *np.multiply(unit, slopes)]
    assert found == pytest.approx([912.486, -4.990, -16.464], abs=5e-3)
    assert_near(fit.posterior.log_marginal_likelihood, fit.log_marginal_likelihood)


def test_powers_of_raw_years_lose_nothing(rng):
    years = np.linspace(1960, 2000, 50)
    y, found = np.sin(years / 3) + 0.1 * rng.normal(size=50), []
    for own in (years, (years - 1980) / 20):
        powers = own[:, None] ** [1, 2, 3]
        posterior = gp.condition(years, y, gp.Matern(4.0), predictors=powers, device="cpu")
        found.append(posterior.predict(years + 0.1, predictors_new=powers))
    assert_near(*found, 1e-7)


def test_a_table_of_groups_with_a_collinear_one(device, rng):
    parts = [problem(rng, 25) for _ in range(3)]
    x, y, predictors = map(np.concatenate, zip(*parts, strict=True))
    table = pd.DataFrame(
        {"t": x, "y": y, "site": np.repeat([*"abc"], 25), "time": x, "rain": predictors[:, 1]}
    )
    table.loc[table["site"] == "b", "rain"] = 2.0
    table = table.sample(frac=1, random_state=0)
    with pytest.warns(gpustats.NumericalWarning, match="collinear.*'b'"):
        fit = gp.fit(
            table["t"],
            table["y"],
            gp.Matern(),
            predictors=table[["time", "rain"]],
            by=table["site"],
            progress=False,
            device=device,
        )
    alone = gp.fit(*parts[2][:2], gp.Matern(), predictors=parts[2][2], progress=False, device="cpu")
    found = pd.DataFrame(fit.table)
    assert found["stop_reason"].tolist() == ["converged", "failed", "converged"]
    assert_near(found.filter(regex="intercept|coefficients").iloc[2], alone.coefficients, 1e-4)
    mean = fit.posterior.predict_mean(
        table["t"], predictors_new=table[["rain", "time"]], by_new=table["site"]
    )
    mean = pd.Series(mean, table.index).sort_index().to_numpy()
    assert np.isnan(mean[25:50]).all()
    assert_near(
        mean[50:], alone.posterior.predict_mean(x[50:], predictors_new=predictors[50:]), 1e-3
    )


def test_shared_hyperparameters_leave_each_member_its_trend(rng):
    x, y, predictors = problem(rng)
    y, options = np.stack([y, y + 40 - 3 * x]), {"progress": False, "device": "cpu"}
    fit = gp.fit(x[None, :, None], y, gp.Matern(), predictors=predictors, shared=True, **options)
    alone = gp.fit(x, y[0], gp.Matern(), predictors=predictors, **options)
    assert_near(fit.log_marginal_likelihood, 2 * alone.log_marginal_likelihood, 1e-6)
    assert_near(fit.coefficients, alone.coefficients + np.array([[0, 0, 0], [40, -3, 0]]), 1e-4)


def test_appending_is_conditioning_on_all(rng):
    x, y, predictors = problem(rng)
    whole = gp.condition(x, y, COVARIANCE, predictors=predictors, device="cpu")
    first = gp.condition(x[:9], y[:9], COVARIANCE, predictors=predictors[:9], device="cpu")
    assert_near(
        first.append(x[9:], y[9:], predictors=predictors[9:]).coefficients, whole.coefficients
    )


def test_predictors_that_are_missing_or_unwanted_are_named(rng):
    x, y, predictors = problem(rng)
    posterior = gp.condition(x, y, COVARIANCE, predictors=predictors, device="cpu")
    with pytest.raises(ValueError, match="trend in 2 predictors; pass predictors_new"):
        posterior.predict(x)
    with pytest.raises(ValueError, match="no gradient"):
        posterior.predict_gradient(x)
    with pytest.raises(ValueError, match="no trend for them"):
        gp.condition(x, y, COVARIANCE, mean=8, device="cpu").predict(x, predictors_new=predictors)
    with pytest.raises(ValueError, match="the mean is their intercept"):
        gp.fit(x, y, COVARIANCE, predictors=predictors, mean=0)
    with pytest.raises(gpustats.NumericalError, match="leave out any constant column"):
        gp.fit(x, y, COVARIANCE, predictors=sm.add_constant(predictors), device="cpu")


def test_a_term_is_predicted_alone(device, rng):
    x, y = rng.uniform(0, 9, (25, 1)), 3 + rng.normal(size=25)
    covariance = gp.RBF(5.0) * (gp.Periodic(period=2.0) + 0.3) + gp.Linear(4.0)
    posterior, x_new = gp.condition(x, y, covariance, noise=0.1, mean=3, device=device), x[:4] + 0.3
    inverse = np.linalg.inv(matrix(covariance, x) + 0.1 * np.eye(25))
    for number, term in enumerate(covariance.terms):
        cross = matrix(term, x_new, x)
        variance = (matrix(term, x_new) - cross @ inverse @ cross.T).diagonal()
        assert_near(posterior.predict(x_new, term=number), [cross @ inverse @ (y - 3), variance])
    with pytest.raises(ValueError, match="term is 2"):
        posterior.predict(x_new, term=2)


@pytest.mark.parametrize("angle", [-8, 3, 60])
def test_a_rotated_field_gives_back_its_axes(rng, angle):
    sites, truth = rng.uniform(0, 1000, (150, 2)), gp.RotatedMatern([600, 100], angle=angle)
    y = np.linalg.cholesky(matrix(truth, sites) + 1e-3 * np.eye(150)) @ rng.normal(size=150)
    fit = gp.fit(sites, y, gp.RotatedMatern(), progress=False, device="cpu")
    along, across = fit.covariance.lengthscale
    found = fit.covariance.angle + 90 * (along < across)
    assert 0 < fit.covariance.angle <= 180 and abs((found - angle + 90) % 180 - 90) < 3
    assert 4 < max(along / across, across / along) < 9 and fit.standard_errors()["angle"] < 2
    with pytest.raises(ValueError, match="sees two columns"):
        truth(np.eye(3))
