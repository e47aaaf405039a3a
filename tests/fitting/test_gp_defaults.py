"""What default options find."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.gaussian_process import kernels

from gpustats import ConvergenceWarning, NumericalWarning, gp
from tests.fitting.data import monthly_co2, r_data

GRID = np.linspace(0, 40, 120)


@pytest.mark.long
@pytest.mark.parametrize("start", [gp.RBF(0.295, 168), gp.RBF()], ids=str)
def test_the_short_scale_of_co2(real_device, start):
    fit = gp.fit(*monthly_co2(), start, device=real_device)
    assert fit.converged and fit.log_marginal_likelihood == pytest.approx(-710.606, abs=1e-3)


@pytest.mark.parametrize("evenly", [True, False])
@pytest.mark.parametrize("period", [4.1, 7, 12])
def test_the_period_is_found(real_device, rng, period, evenly):
    x = GRID if evenly else rng.uniform(0, 40, 120)
    y = np.sin(2 * np.pi * x / period) + 0.2 * rng.normal(size=120)
    fit = gp.fit(x, y, gp.Periodic(), device=real_device)
    assert fit.covariance.period == pytest.approx([period], rel=0.02)


def test_each_member_of_a_batch_has_its_own_period(real_device, rng):
    lengths, periods = [50, 0, 90, 70], np.array([3.3, 1, 5.9, 8.2])
    x = rng.uniform(0, 40, sum(lengths))
    y = np.sin(2 * np.pi * x / periods.repeat(lengths)) + 0.1 * rng.normal(size=len(x))
    with pytest.warns(NumericalWarning, match="member 1"):
        fit = gp.fit(x, y, gp.Periodic(), lengths=lengths, device=real_device)
    assert fit.covariance.period[[0, 2, 3], 0] == pytest.approx(periods[[0, 2, 3]], rel=0.02)


def test_the_given_variance_has_no_say_in_the_units(real_device, rng):
    y = np.sin(2 * np.pi * GRID / 6) + 0.2 * rng.normal(size=120)
    start, units = gp.RBF(10) * gp.Periodic(period=6.0), np.array([1e-3, 1, 1e3])
    fits = gp.fit(GRID[None, :, None], units[:, None] * y, start, device=real_device)
    assert np.ptp(fits.log_marginal_likelihood + 120 * np.log(units)) < 1e-4


def test_a_fit_is_never_worse_than_its_start_and_the_noise_can_have_one(device, rng):
    y, start = np.sin(GRID[:40] * 3) + 0.1 * rng.normal(size=40), gp.RBF(0.6, 0.9)
    given = gp.log_marginal_likelihood(
        GRID[:40], y, start, noise=0.011, mean=y.mean(), device="cpu"
    )
    fit = gp.fit(GRID[:40], y, start, noise_init=0.011, max_iter=0, device=device)
    assert fit.log_marginal_likelihood >= given - 1e-9
    with pytest.raises(ValueError, match="noise is held"):
        gp.fit(GRID[:40], y, start, noise=0.1, noise_init=0.1, device=device)


def test_a_far_point_does_not_hide_the_length_scale(real_device, rng):
    x, y = np.r_[0, 1.7e9 + GRID], np.r_[0, np.sin(GRID) + 0.1 * rng.normal(size=120)]
    fit = gp.fit(x, y, gp.RBF(1e8), device=real_device)
    assert fit.converged and fit.noise == pytest.approx(0.01, rel=0.4)


def test_a_noise_below_the_first_bound_is_reached(real_device, rng):
    y = np.sin(2 * np.pi * GRID / 5) + 4e-6 * rng.normal(size=120)
    start = gp.Periodic(2.0, period=5.0)
    fit = gp.fit(GRID, y, start, fixed=["period", "lengthscale", "variance"], device=real_device)
    assert fit.converged and fit.noise == pytest.approx(1.6e-11, rel=0.5)


def test_the_least_noise_does_not_excuse_another_bound(real_device):
    with pytest.warns(ConvergenceWarning, match="still rises at a default bound"):
        x, y = np.linspace(0, 1, 30), np.full(30, 3.0)
        fit = gp.fit(x, y, gp.Matern(nu=0.5), fixed="variance", mean=0, device=real_device)
    assert fit.stop_reason == "bounded"


def test_the_drop_in_says_when_its_race_stalled(rng, monkeypatch):
    real = gp.fitting.fit
    monkeypatch.setattr(
        gp.fitting, "fit", lambda **given: replace(real(**given), stop_reason=np.str_("stalled"))
    )
    x = rng.uniform(size=(12, 1))
    with pytest.warns(UserWarning, match="too rough"):
        gp.GaussianProcessRegressor(alpha=0.01, device="cpu").fit(x, np.sin(6 * x[:, 0]))


def test_a_bound_of_ours_that_holds_a_fit_back_is_reported(device):
    x = np.arange(4, dtype=np.float32)
    y, start = np.float32([1, -1, 1, -1]).repeat(2), gp.RBF(0.3, 0.25)
    with pytest.warns(ConvergenceWarning, match="still rises at a default bound"):
        fit = gp.fit(x.repeat(2), y, start, fixed=["variance", "lengthscale"], device=device)
    assert fit.stop_reason == "bounded" and not fit.converged
    own = {
        "fixed": ["variance", "lengthscale"],
        "bounds": {"noise": (1e-5, 1e-4)},
        "device": device,
    }
    assert gp.fit(x.repeat(2), y, start, **own).converged


@pytest.mark.long
def test_long_data_races_on_a_sample_and_finishes_on_all_of_it(real_device, rng):
    x = rng.uniform(0, 100, 900)
    y = 3 * np.sin(x / 15) + np.sin(4 * x) + 0.1 * rng.normal(size=900)
    fit = gp.fit(x[:-40], y[:-40], gp.RBF(30), lengths=[830, 30], device=real_device)[0]
    slopes = gp.log_marginal_likelihood_and_gradient(
        x[:830], y[:830], fit.covariance, noise=fit.noise, mean=fit.mean, device="cpu"
    ).gradient
    assert (
        fit.noise == pytest.approx(0.01, rel=0.3)
        and abs(np.hstack([*slopes.values()])).max() < 0.02
    )


def test_a_level_that_the_default_mean_cannot_explain_is_pointed_out(real_device):
    years, flow = r_data("datasets", "Nile", ["time", "value"]).T
    fit = gp.fit(years, flow, gp.RBF(), device=real_device)
    options = {"covariance": fit.covariance, "noise": fit.noise, "device": real_device}
    with pytest.warns(NumericalWarning, match="y lies around 919.*implausible"):
        gp.predict(years, flow, [1980], **options)
    with pytest.warns(NumericalWarning, match="implausible"):
        gp.condition(years, flow, **options)
    assert gp.predict(years, flow, [2100], mean=0, **options).mean == pytest.approx(0, abs=1)
    assert gp.predict(years, flow - 919, [2100], **options).mean == pytest.approx(0, abs=1)


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1, 1), (1e-8, 1e8), (1e8, 1e-8)])
def test_the_drop_ins_default_kernel_follows_the_data(real_device, x_unit, y_unit):
    x = 100.0 * np.arange(30)[:, None]
    fitted = gp.GaussianProcessRegressor(device=real_device).fit(
        x * x_unit, np.sin(x[:, 0] / 400) * y_unit
    )
    assert fitted.predict([[650 * x_unit]]) / y_unit == pytest.approx([0.9985], abs=1e-4)


@pytest.mark.filterwarnings("ignore:The optimal value found")
def test_the_drop_in_races_unless_restarts_are_asked_for(real_device, rng):
    x = 100.0 * np.arange(60)[:, None]
    y, kernel = (
        np.sin(x[:, 0] / 400) + 0.1 * rng.normal(size=60),
        kernels.RBF() + kernels.WhiteKernel(),
    )
    raced, single = (
        gp.GaussianProcessRegressor(kernel, n_restarts_optimizer=n, device=real_device).fit(x, y)
        for n in (None, 0)
    )
    assert raced.log_marginal_likelihood_value_ > single.log_marginal_likelihood_value_ + 50
