import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, signal, stats
from statsmodels.tsa.statespace.sarimax import SARIMAX
from statsmodels.tsa.stattools import kpss

import gpustats
from gpustats import ConvergenceWarning, NumericalWarning, kalman
from gpustats.kalman import _differencing
from gpustats.kalman._summary import Rows
from tests.fitting.data import r_data

CPU = {"device": "cpu", "progress": False}
AIRLINE = kalman.arima((0, 1, 1), (0, 1, 1, 12))


def series(name):
    return r_data("datasets", name, ["value"])[:, 0]


def arma(rng, n_steps, ar=(), ma=(), size=()):
    shocks = rng.normal(size=(*size, n_steps + 100))
    return signal.lfilter(np.r_[1, ma], np.r_[1, -np.array(ar)], shocks)[..., 100:]


def noisy_ar(p):
    return kalman.System(p.memory, p.shock, 1, p.noise, observation_intercept=p.mu)


NOISY_AR = kalman.Model(noisy_ar, {"memory": 0.5, "shock": 1, "noise": 1, "mu": 0})


def test_the_nile_has_its_published_local_level(device):
    fit = kalman.fit(series("Nile"), kalman.structural(), device=device)
    assert fit.converged and fit.log_likelihood == pytest.approx(-632.5456, abs=1e-4)
    assert fit.parameters == pytest.approx({"noise": 15098.5, "level": 1469.18}, rel=3e-4)
    assert fit.history[fit.n_iter] == fit.log_likelihood and fit.n_observations == 99


@pytest.mark.long
def test_the_airline_model_has_its_published_values(device):
    fit = kalman.fit(np.log(series("AirPassengers")), AIRLINE, device=device)
    found, errors = fit.parameters, fit.standard_errors()
    assert np.r_[found["ma"], found["seasonal_ma"]] == pytest.approx([-0.4018, -0.5569], abs=1e-4)
    assert np.r_[errors["ma"], errors["seasonal_ma"]] == pytest.approx([0.0896, 0.0731], abs=1e-4)
    assert found["variance"] == pytest.approx(0.001348, abs=1e-6)
    assert fit.log_likelihood == pytest.approx(244.6965, abs=1e-4)
    assert fit.bic == pytest.approx(3 * np.log(131) - 2 * 244.6965, abs=1e-3)


@pytest.mark.parametrize(
    ("order", "seasonal", "drift"),
    [
        ((2, 0, 1), (0, 0, 0, 0), None),
        ((1, 1, 2), (0, 0, 0, 0), True),
        ((0, 2, 1), (1, 0, 0, 3), None),
        ((3, 0, 0), (1, 1, 1, 4), None),
        ((0, 0, 4), (0, 1, 0, 2), None),
    ],
)
def test_arima_is_statsmodels_model_of_the_differences(rng, order, seasonal, drift):
    model, y = kalman.arima(order, seasonal, mean=drift), rng.normal(size=60).cumsum()
    values = {n: rng.uniform(-0.3, 0.3, np.shape(own)) for n, own in model.parameters.items()}
    model, changes = model.replace(**values | {"variance": 0.7}), np.diff(y, order[1])
    changes = changes[seasonal[3] :] - changes[: -seasonal[3]] if seasonal[1] else changes
    theirs = SARIMAX(
        changes - values.get("mean", 0),
        order=(order[0], 0, order[2]),
        seasonal_order=(seasonal[0], 0, *seasonal[2:]) if seasonal[0] + seasonal[2] else (0,) * 4,
        tolerance=0,
    )
    point = np.hstack([*(values[n] for n in ("ar", "ma", "seasonal_ar", "seasonal_ma")), 0.7])
    assert kalman.log_likelihood(y, model, device="cpu") == pytest.approx(
        theirs.loglike(point), 1e-10
    )


@pytest.mark.long
def test_a_weekly_season_of_a_hundred_states(device, rng):
    model = kalman.arima((1, 1, 0), (1, 1, 0, 52)).replace(ar=0.3, seasonal_ar=-0.4)
    y = rng.normal(size=110)
    theirs = SARIMAX(
        np.diff(y[52:] - y[:-52]), order=(1, 0, 0), seasonal_order=(1, 0, 0, 52), tolerance=0
    )
    value, gradient = kalman.log_likelihood_and_gradient(y, model, device=device)
    assert model.state_size == 106 and value == pytest.approx(theirs.loglike([0.3, -0.4, 1]), 1e-9)
    assert np.hstack([*gradient.values()]) == pytest.approx(theirs.score([0.3, -0.4, 1.0]), 1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_regression_on_raw_years_has_statsmodels_estimates_and_errors(device, rng):
    years = 1950 + np.arange(90.0)
    x = np.c_[years, rng.normal(size=90)]
    y = x @ [0.05, 2] + arma(rng, 90, [0.6], [0.3])
    y[[3, 40, 41]] = np.nan
    fit = kalman.fit(y, kalman.arima((1, 0, 1)), predictors=x, n_init=1, device=device)
    theirs = SARIMAX(y, np.c_[np.ones(90), x - [1995, 0]], order=(1, 0, 1), tolerance=0)
    theirs = theirs.fit(disp=False, method="bfgs", gtol=1e-9, cov_type="approx")
    names, errors = ("coefficients", "ar", "ma", "variance"), fit.standard_errors()
    assert fit.log_likelihood == pytest.approx(theirs.llf, abs=1e-6)
    assert np.hstack([fit.parameters[n] for n in names]) == pytest.approx(theirs.params[1:], 1e-3)
    assert np.hstack([errors[n] for n in names]) == pytest.approx(theirs.bse[1:], 2e-3)
    uncentred = np.r_[1, -1995, 0, 0, 0, 0]
    assert errors["mean"] == pytest.approx(
        (uncentred @ theirs.cov_params() @ uncentred) ** 0.5, 2e-3
    )


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("order", [(1, 0, 1), (2, 0, 2), (0, 1, 2)])
def test_no_fit_ends_below_statsmodels(real_device, rng, order):
    y = arma(rng, 70, [0.5], [-0.4], (12,))
    fit = kalman.fit(
        y[..., None], kalman.arima(order, mean=False), device=real_device, progress=False
    )
    theirs = [
        SARIMAX(np.diff(own, order[1]), order=(order[0], 0, order[2])).fit(disp=False).llf
        for own in y
    ]
    assert fit.converged.all() and (fit.log_likelihood > np.array(theirs) - 1e-4).all()


@pytest.mark.parametrize(("unit", "origin"), [(1e-9, 0), (1e9, 0), (1, 1e9)])
@pytest.mark.parametrize("model", [NOISY_AR, kalman.arima((1, 0, 1))], ids=["own", "arima"])
def test_units_and_origins_change_nothing(model, unit, origin):
    fit = kalman.fit(unit * series("Nile") + origin, model, **CPU)
    errors, name = fit.standard_errors(), "mu" if model is NOISY_AR else "mean"
    assert fit.converged and fit.log_likelihood + 100 * np.log(unit) == pytest.approx(
        -637.0388, abs=1e-4
    )
    assert (fit.parameters[name] - origin) / unit == pytest.approx(920.69, abs=0.1)
    assert errors[name] / unit == pytest.approx(46.66, rel=5e-3)


@pytest.mark.parametrize("unit", [1e-5, 1, 1e9])
@pytest.mark.parametrize(("variance", "start"), [(np.exp, 0), (np.square, 1)])
def test_variances_may_be_written_in_any_way(variance, start, unit):
    def level(p):
        return kalman.System(1, variance(p.level), 1, variance(p.noise), diffuse=True)

    fit = kalman.fit(
        unit * series("Nile"), kalman.Model(level, {"level": start, "noise": start}), **CPU
    )
    assert fit.converged and fit.log_likelihood + 99 * np.log(unit) == pytest.approx(
        -632.5456, abs=1e-4
    )


@pytest.mark.long
def test_channels_may_have_very_different_units():
    def levels(p):
        factors = (np.array([[own[0], 0], [own[1], own[2]]]) for own in (p.level, p.noise))
        shocks, noise = (factor @ factor.T for factor in factors)
        return kalman.System(np.eye(2), shocks, np.eye(2), noise, diffuse=True)

    model = kalman.Model(
        levels, {"level": [1, 0, 1], "noise": [1, 0, 1]}, shapes={"level": 3, "noise": 3}
    )
    y = np.log(r_data("datasets", "Seatbelts", ["front", "rear"]))[:60]
    fits = kalman.fit(y * np.array([[1, 1], [1e4, 1e4], [1e-4, 1e5]])[:, None], model, **CPU)
    values = fits.log_likelihood + 59 * np.log([1, 1e8, 10])
    assert fits.converged.all() and values == pytest.approx([values[0]] * 3, abs=1e-4)
    errors = fits.standard_errors()["level"]
    assert errors[2] == pytest.approx(errors[0] * [1e-4, 1e5, 1e5], rel=0.01)


def test_a_maximum_on_a_bound_is_reached_and_has_no_error(rng):
    noise = rng.normal(size=80)
    level = kalman.fit(noise, kalman.structural(), **CPU)
    assert level.converged and level.parameters["level"] < 1e-8
    assert level.parameters["noise"] == pytest.approx(noise.var(ddof=1), rel=1e-4)
    errors = level.standard_errors()
    assert errors.reasons == {"noise": "", "level": "on a boundary"} and np.isnan(errors["level"])
    assert errors["noise"] == pytest.approx(noise.var(ddof=1) * (2 / 79) ** 0.5, rel=1e-3)
    overdifferenced = kalman.fit(noise, kalman.arima((0, 1, 1)), **CPU)
    assert overdifferenced.log_likelihood == pytest.approx(level.log_likelihood, abs=1e-5)
    assert overdifferenced.standard_errors().reasons["ma"] == "on a boundary"


def test_a_start_on_a_bound_leaves_it():
    def level(p):
        return kalman.System(1, 2 * p.half, 1, 15098.5, diffuse=True)

    model = kalman.Model(level, {"half": 0}, bounds={"half": (0, 1e4)})
    assert kalman.fit(series("Nile"), model, **CPU).parameters["half"] == pytest.approx(734.6, 1e-3)


def test_parameters_that_the_data_cannot_tell_apart_have_no_errors(rng):
    y, x = arma(rng, 80, [0.5]), rng.normal(size=(80, 2))
    fit = kalman.fit(
        y, kalman.arima((1, 0, 0)), predictors=np.c_[x, 2 * x[:, 0], np.ones(80)], **CPU
    )
    alone = kalman.fit(y, kalman.arima((1, 0, 0)), predictors=x, **CPU)
    with pytest.warns(NumericalWarning, match="cannot identify"):
        errors = fit.standard_errors()
    assert fit.log_likelihood == pytest.approx(alone.log_likelihood, abs=1e-6)
    assert np.isnan(errors["coefficients"]).tolist() == [True, False, True, True]
    assert errors.reasons["mean"] == "not identified"
    assert errors["coefficients"][1] == pytest.approx(
        alone.standard_errors()["coefficients"][1], 1e-3
    )


def test_held_parameters_keep_their_values(rng):
    y, model = arma(rng, 60, [0.5]), kalman.arima((1, 0, 0)).replace(ar=[[0.2], [0.7]], mean=0.1)
    fit = kalman.fit(y, model, fixed=["ar", "mean"], **CPU)
    for own, ar in zip(fit, (0.2, 0.7), strict=True):
        shocks = np.r_[(y[0] - 0.1) * (1 - ar**2) ** 0.5, y[1:] - 0.1 - ar * (y[:-1] - 0.1)]
        assert own.parameters["variance"] == pytest.approx((shocks**2).mean(), 1e-4)
        assert own.parameters["ar"] == ar and own.standard_errors().reasons["mean"] == "held"
    assert fit.n_parameters == 1
    nothing = kalman.fit(y, model, fixed=model.parameters, **CPU)
    assert np.allclose(nothing.log_likelihood, kalman.log_likelihood(y, model, device="cpu"))


def test_series_share_their_parameters(device, rng):
    y, model = arma(rng, 25, [0.6], size=(4,))[..., None], kalman.arima((1, 0, 0), mean=False)

    def best(members):
        def loss(point):
            own = model.replace(ar=np.tanh(point[:1]), variance=np.exp(point[1]))
            return -kalman.log_likelihood(y[members], own, device="cpu").sum()

        return -optimize.minimize(loss, [0.5, 0]).fun

    together = kalman.fit(y, model, shared=True, device=device)
    assert together.batch_shape == () and together.log_likelihood == pytest.approx(best(slice(4)))
    pools = kalman.fit(y, model, shared=["b", "a", "b", "b"], device=device)
    assert pools.keys.tolist() == ["a", "b"]
    assert pools.log_likelihood == pytest.approx([best([1]), best([0, 2, 3])])
    each = kalman.log_likelihood(y, pools.model, device=device)
    assert [each[1], each.sum() - each[1]] == pytest.approx(pools.log_likelihood)


def test_a_series_that_cannot_be_fitted_fails_alone(device, rng, small_pieces):
    good, model = rng.normal(size=20).cumsum(), kalman.arima((0, 1, 1), mean=True)
    y, lengths = gpustats.pack(
        [[0.1] * 20, good, [1, 2, 4, 3], [np.nan] * 9, 0.1 * np.arange(20), []]
    )
    small_pieces(6000, members=2**28)
    with pytest.warns(NumericalWarning) as caught:
        fit = kalman.fit(y, model, lengths=lengths, device=device)
    assert fit.failure.tolist() == ["constant", "", "too short", "no data", "constant", "no data"]
    assert len(caught) == 3 and "too few values for this model for member 2" in str(
        caught[1].message
    )
    assert fit.log_likelihood[1] == pytest.approx(kalman.fit(good, model, **CPU).log_likelihood)
    mean, _ = kalman.forecast(y, fit.model, 2, lengths=lengths, device=device)
    assert np.isnan(mean).all(axis=(1, 2)).tolist() == fit.model.failed.tolist()
    assert fit.standard_errors().reasons["mean"].tolist() == ["failed", "", *["failed"] * 4]
    with pytest.raises(ValueError, match="y is constant"):
        kalman.fit([3.0] * 20, model, device=device)


def test_every_other_value_may_be_missing(rng):
    y = 100 * rng.normal(size=200).cumsum()
    y[1::2] = np.nan
    fit = kalman.fit(y, kalman.arima((0, 1, 0)), **CPU)
    assert fit.parameters["variance"] == pytest.approx((np.diff(y[::2]) ** 2).mean() / 2, 1e-4)


def test_a_fit_that_breaks_a_covariance_fails(rng):
    model = kalman.Model(lambda p: kalman.System(1, 1, 1, 2 * p.half, diffuse=True), {"half": 1})
    with pytest.raises(gpustats.NumericalError, match="not positive semidefinite"):
        kalman.fit(arma(rng, 200, [], [0.5]).cumsum() * 0.8, model, **CPU)


def test_a_cycle_finds_the_lynx():
    fit = kalman.fit(np.log10(series("lynx")), kalman.structural(cycle=True), **CPU)
    assert fit.converged and 9.3 < fit.parameters["period"] < 10.3


def test_too_few_iterations_are_said_aloud():
    with pytest.warns(ConvergenceWarning, match="did not converge in 1 iterations"):
        fit = kalman.fit(series("Nile"), kalman.arima((1, 0, 1)), max_iter=1, **CPU)
    assert fit.stop_reason == "max_iter" and fit.n_iter == 1


def test_ctrl_c_leaves_the_fit_so_far(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(gpustats._runtime.progress.Progress, "advance", interrupt)
    with pytest.raises(gpustats.Interrupted) as caught:
        kalman.fit(series("Nile"), kalman.structural(), **CPU)
    assert caught.value.fit.stop_reason == "interrupted" and caught.value.fit.log_likelihood < -632


@pytest.fixture
def shops(rng):
    """A long table in order of date, in which the shops' rows are mixed and one opened late."""
    table = pd.DataFrame({"week": np.arange(180) // 3, "shop": ["west", "east", "north"] * 60})
    table[["price", "advert"]] = rng.normal(size=(180, 2))
    table["sales"] = (
        arma(rng, 60, [0.6], size=(3,)).T.ravel() - 2 * table["price"] + table["advert"]
    )
    return table[(table["shop"] != "east") | (table["week"] > 14)]


def test_a_table_is_fitted_filtered_and_forecast_by_key(shops):
    model, columns = kalman.arima((1, 0, 0)), ["price", "advert"]
    fit = kalman.fit(shops["sales"], model, predictors=shops[columns], by=shops["shop"], **CPU)
    own = shops[shops["shop"] == "east"]
    alone = kalman.fit(own["sales"].to_numpy(), model, predictors=own[columns].to_numpy(), **CPU)
    row = pd.DataFrame(fit.table).set_index("shop").loc["east"]
    assert row["coefficients[price]"] == pytest.approx(alone.parameters["coefficients"][0], 1e-5)
    options = {"predictors": shops[columns[::-1]], "by": shops["shop"], "device": "cpu"}
    single = {"predictors": own[columns].to_numpy(), "device": "cpu"}
    found = kalman.filter(shops["sales"], fit.model, **options).innovations[shops["shop"] == "east"]
    assert np.allclose(
        found, kalman.filter(own["sales"], alone.model, **single).innovations, atol=1e-4
    )
    plan = pd.DataFrame({"advert": [0, 1], "price": [2, 0]})
    ahead = kalman.forecast(shops["sales"], fit.model, 2, predictors_new=plan, **options)
    expected = kalman.forecast(
        own["sales"], alone.model, 2, predictors_new=[[2, 0], [0, 1]], **single
    )
    rows = pd.DataFrame(ahead.table).query("shop == 'east'")
    assert rows["step"].tolist() == [1, 2] and np.allclose(
        rows["mean"], expected.mean[:, 0], atol=1e-4
    )


def test_a_table_goes_on_by_key(shops):
    model, (early, late) = (
        kalman.structural(),
        (own for _, own in shops.groupby(shops["week"] >= 40)),
    )
    first = kalman.filter(early["sales"], model, by=early["shop"], device="cpu")
    late = late[late["shop"] != "north"]
    rest = kalman.log_likelihood(late["sales"], model, after=first, by=late["shop"], device="cpu")
    whole = kalman.log_likelihood(shops["sales"], model, by=shops["shop"], device="cpu")
    assert first.log_likelihood[[0, 2]] + rest == pytest.approx(whole[[0, 2]])


@pytest.mark.long
def test_each_series_gets_its_own_orders(real_device, rng):
    parts = [arma(rng, 150, [0.5, -0.6]), arma(rng, 120, [], [0.7]).cumsum(), [1.0] * 30]
    parts += [(1 + rng.normal(size=90)).cumsum(), rng.normal(size=100).cumsum().cumsum()]
    y, lengths = gpustats.pack(parts)
    options = {"lengths": lengths, "device": real_device}
    with pytest.warns(NumericalWarning, match="constant.* for member 2"):
        selection = kalman.select(y, q=(0, 1), criterion="bic", **options, progress=False)
    winners = pd.DataFrame(selection.winners)[~selection.failed]
    # In the second sample statsmodels too finds an autoregression worth 3 points of BIC.
    expected = [[2, 0, 0, 1], [1, 1, 1, 0], [0, 1, 0, 1], [0, 2, 0, 0]]
    assert winners[["p", "d", "q", "has_mean"]].to_numpy().tolist() == expected
    mean, variance = kalman.forecast(y, selection, 3, **options)
    for i in (0, 1, 3, 4):
        fit = kalman.fit(parts[i], selection[i].best, **CPU)
        assert fit.bic == pytest.approx(selection.winners["bic"][i])
        alone = kalman.forecast(parts[i], selection[i].best, 3, device="cpu")
        assert np.allclose([mean[i], variance[i]], alone)
    assert np.isnan(mean[2]).all()


@pytest.mark.long
def test_the_airline_model_is_chosen_for_the_airline(real_device):
    y = np.log(series("AirPassengers"))
    selection = kalman.select(
        y, season=12, p=(0, 1), q=(0, 1), seasonal_p=0, device=real_device, progress=False
    )
    assert selection.best._outline == AIRLINE._outline


@pytest.mark.filterwarnings("ignore:The test statistic is outside", "ignore::FutureWarning")
def test_kpss_is_statsmodels(rng):
    parts = [rng.normal(size=200).cumsum(), 1e9 + rng.normal(size=15), series("Nile")]
    y, lengths = gpustats.pack(parts)
    found = _differencing.kpss(Rows(lengths, lengths), y)
    expected = [kpss(own, nlags=int(3 * len(own) ** 0.5 / 13))[0] for own in parts]
    assert found == pytest.approx(expected, 1e-6)


def test_only_a_strong_season_is_differenced(rng):
    parts = [
        series("nottem"),
        series("AirPassengers"),
        rng.normal(size=30).cumsum(),
        series("lynx"),
    ]
    y, lengths = gpustats.pack([*parts, series("nottem")[:20]])
    y[5] = np.nan
    with np.errstate(all="ignore"):
        found = _differencing.has_strong_season(Rows(lengths, lengths), y, 12)
    assert found.tolist() == [True, True, False, False, False]


def test_the_seasonal_test_is_an_analysis_of_variance_about_a_moving_average(rng):
    y = rng.normal(size=41) + 0.5 * (np.arange(41) % 4 == 0)
    rest = y[3:-2] - np.convolve(y[1:], np.array([1, 2, 2, 2, 1]) / 8, "valid")
    lengths = np.array([41])
    p_value, _ = _differencing.stable_season(Rows(lengths, lengths), y, 4)
    assert p_value == pytest.approx(stats.f_oneway(*(rest[k::4] for k in range(4))).pvalue)


def test_short_noise_is_seldom_differenced_by_season(rng):
    lengths = np.full(4000, 30)
    found = _differencing.has_strong_season(Rows(lengths, lengths), rng.normal(size=120_000), 12)
    assert found.mean() < 0.07  # The strength alone would take 9%.


def test_a_model_of_ones_own_is_saved_without_its_function(tmp_path):
    fit = kalman.fit(series("Nile"), NOISY_AR, predictors=np.arange(100) > 27, n_init=1, **CPU)
    gpustats.save(path := tmp_path / "fit.npz", fit)
    for found in gpustats.load(path, model=NOISY_AR), pickle.loads(pickle.dumps(fit)):
        np.testing.assert_equal(dict(found.standard_errors()), dict(fit.standard_errors()))
        np.testing.assert_equal(found.parameters, fit.parameters)
    with pytest.raises(ValueError, match=r"a kalman\.Model of your own"):
        gpustats.load(path)
    with pytest.raises(ValueError, match="holds a model with"):
        gpustats.load(
            path, model=kalman.Model(noisy_ar, NOISY_AR.parameters, bounds={"mu": (-1, 1)})
        )


def _model(function, **options):
    return kalman.Model(lambda p: kalman.System(**function(p)), {"a": 0.5}, **options)


def _system(**changes):
    names = (
        "transition_matrix",
        "process_covariance",
        "observation_matrix",
        "observation_covariance",
    )
    return dict.fromkeys(names, 1) | {"diffuse": True} | changes


PAIR = {"transition_matrix": [[0.5, 1], [0, 1]], "observation_matrix": [1, 0]}
Y = np.sin(np.arange(20.0))
REFUSALS = {
    "must be 3 whole numbers": lambda: kalman.arima((1, 1)),
    "season must be of at least 2": lambda: kalman.arima((0, 0, 0), (1, 0, 0, 1)),
    "367 states, and the limit is 128": lambda: kalman.arima((0, 1, 1), (0, 1, 1, 365)),
    "not stationary": lambda: kalman.arima((2, 0, 0)).replace(ar=[0.5, 0.5]),
    r"variance\[1\] is -1.0; it must be from 0": lambda: AIRLINE.replace(variance=[1, -1]),
    "replace names 'sigma2'": lambda: AIRLINE.replace(sigma2=1),
    "fixed names 'ma1'": lambda: kalman.fit(Y, AIRLINE, fixed="ma1"),
    r"batch of scalar series is \(B, T, 1\)": lambda: kalman.fit(np.ones((3, 20)), AIRLINE),
    "the model has no coefficients": lambda: kalman.filter(Y, AIRLINE, predictors=Y),
    "pass predictors_new": lambda: kalman.forecast(
        Y, AIRLINE.replace(coefficients=[1]), 2, predictors=Y
    ),
    r"predictors\[0, 0\] is nan": lambda: kalman.fit(Y, AIRLINE, predictors=np.r_[np.nan, Y[1:]]),
    "The forecast needs": lambda: kalman.forecast(Y, AIRLINE, 10**12),
    "after must be": lambda: kalman.filter(
        Y, AIRLINE, after=kalman.filter(Y, NOISY_AR, device="cpu")
    ),
    "exactly what its differences": lambda: kalman.select(np.arange(30), p=0, q=(0, 1), **CPU),
    "seasonal_d needs season": lambda: kalman.select(Y, seasonal_d=1),
    "driven by one that is": lambda: _model(lambda p: _system(**PAIR, diffuse=[1])),
    r"observation_matrix has shape \(1, 2\)": lambda: _model(
        lambda p: _system(observation_matrix=[1, 1])
    ),
    "process_covariance is not symmetric": lambda: _model(
        lambda p: _system(**PAIR, process_covariance=[[1, p.a], [0, 1]])
    ),
    "initial state depends on a covariate": lambda: _model(
        lambda p: _system(transition_matrix=p.x, diffuse=False), covariates="x"
    ),
    "At some step, observation_covariance is not": lambda: kalman.log_likelihood(
        Y,
        _model(lambda p: _system(observation_covariance=p.a * p.x), covariates="x"),
        covariates={"x": Y},
        device="cpu",
    ),
    "Cannot trace": lambda: _model(lambda p: _system(process_covariance=1 if p.a > 0 else 2)),
    "with lower < upper": lambda: _model(lambda p: _system(), bounds={"a": (1, 0)}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_input_is_named(message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        REFUSALS[message]()


def test_an_empty_batch_gives_empty_results(device):
    y, model = np.zeros((0, 5, 1)), kalman.structural()
    fit = kalman.fit(y, model, device=device)
    assert fit.batch_shape == fit.standard_errors()["noise"].shape == (0,)
    assert kalman.smooth(y, fit.model, device=device).mean.shape == (0, 5, 1)
    assert kalman.forecast(y, model, 2, device=device).mean.shape == (0, 2, 1)
    assert kalman.sample_states(y, model, 2, device=device).shape == (2, 0, 5, 1)
    assert kalman.select(y, device=device).batch_shape == (0,)
    assert kalman.log_likelihood_and_gradient(np.zeros(0), NOISY_AR, device=device).value == 0
