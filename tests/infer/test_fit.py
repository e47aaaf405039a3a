"""Fits against published values, statsmodels and SciPy, and on hard inputs."""

import functools

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize
from scipy.special import expit, ndtr
from statsmodels.tools.numdiff import approx_hess3

from gpustats import ConvergenceWarning, NumericalError, NumericalWarning, infer
from gpustats import distributions as dist
from gpustats._runtime.arrays import is_on_gpu
from gpustats._runtime.progress import Progress
from tests.infer.problems import (
    CASES,
    data_of,
    grouped,
    line,
    linear,
    logistic,
    puromycin,
    saturating,
)
from tests.interruption import fit_so_far

pytestmark = pytest.mark.filterwarnings("error")

allclose = np.testing.assert_allclose


def estimates(fit):
    return np.concatenate([np.ravel(own) for own in fit.parameters.values()])


def errors(fit):
    return np.concatenate([np.ravel(own) for own in fit.standard_errors().values()])


def noisy_line(rng, *shape):
    x = rng.uniform(size=shape)
    return 1 + 2 * x + 0.3 * rng.normal(size=shape), {"x": x}


def test_puromycin_has_the_values_of_r(device):
    table = puromycin().query("state == 'treated'")
    fit = infer.fit(table["rate"], saturating(), covariates=table, device=device)
    allclose(estimates(fit), [212.684, 0.064121, 9.9810], rtol=1e-5)
    allclose(errors(fit), [6.537, 0.007952, 2.037], rtol=2e-4)
    assert fit.log_likelihood == pytest.approx(-44.63548, abs=1e-5) and fit.converged
    assert fit.n_iter < 8 and fit.labels == ("top", "half", "sigma")
    allclose([fit.aic, fit.bic], 89.27097 + 3 * np.array([2, np.log(12)]), rtol=1e-6)


@pytest.mark.parametrize("y_unit, x_unit", [(1e-12, 1e9), (1e12, 1e-9)])
def test_units_never_matter_even_if_sigma_starts_at_one(device, y_unit, x_unit):
    table = puromycin().query("state == 'treated'")
    model, dose = saturating(200 * y_unit, 0.05 * x_unit, 1), table["dose"] * x_unit
    fit = infer.fit(
        table["rate"] * y_unit, model, covariates={"dose": dose}, n_init=1, device=device
    )
    units = np.array([y_unit, x_unit, y_unit])
    allclose(estimates(fit) / units, [212.684, 0.064121, 9.9810], rtol=1e-4)
    allclose(errors(fit) / units, [6.537, 0.007952, 2.037], rtol=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_row_has_scipys_maximum_and_curvature(name, device):
    case, (y, covariates) = CASES[name], data_of(name)
    fit = infer.fit(y, case.model(1, 1), covariates=covariates, n_init=2, device=device)

    def loss(point):
        with np.errstate(all="ignore"):
            return -case.theirs(y, *point, covariates["x"]).sum()

    best = optimize.minimize(loss, [0.7, 1.6], method="Nelder-Mead", tol=1e-9)
    assert fit.converged and fit.log_likelihood == pytest.approx(-best.fun, abs=1e-8)
    allclose(estimates(fit), best.x, rtol=1e-4)
    allclose(fit.covariance, np.linalg.inv(approx_hess3(best.x, loss)), rtol=1e-3, atol=1e-7)


GLMS = {
    "logistic": (lambda eta, p: dist.Bernoulli(expit(eta)), sm.Logit),
    "probit": (lambda eta, p: dist.Bernoulli(ndtr(eta)), sm.Probit),
    "poisson": (lambda eta, p: dist.Poisson(np.exp(eta)), sm.Poisson),
}


@pytest.mark.parametrize(
    "name, size", [*((name, 4) for name in GLMS), ("poisson", 16), ("logistic", 17)]
)
def test_glms_agree_with_statsmodels(name, size, device, rng):
    (family, theirs), x = GLMS[name], sm.add_constant(rng.normal(size=(300, size - 1)))
    y = family(x @ rng.normal(0, 0.2, size), None).sample(rng=0)
    fit = infer.fit(y, linear(family, size), covariates={"x": x}, n_init=1, device=device)
    expected = theirs(y, x).fit(disp=False)
    allclose(fit.parameters["w"], expected.params, atol=1e-5)
    allclose(fit.covariance, expected.cov_params(), rtol=1e-4, atol=1e-7)
    allclose([fit.log_likelihood, fit.aic, fit.bic], [expected.llf, expected.aic, expected.bic])


def test_a_regression_on_calendar_years_has_its_errors(device, rng):
    years = np.arange(1990.0, 2020)
    y = 0.02 * years + rng.normal(size=30)
    fit, expected = (
        infer.fit(y, line(), covariates={"x": years}, device=device),
        sm.OLS(y, sm.add_constant(years)).fit(),
    )
    allclose(estimates(fit)[:2], expected.params, rtol=1e-6)
    allclose(errors(fit)[:2], expected.bse * np.sqrt(28 / 30), rtol=1e-6)


@pytest.mark.parametrize("n_groups", [9, 40, pytest.param(300, marks=pytest.mark.long)])
def test_rows_look_up_their_groups(n_groups, device, rng):
    group = rng.permutation(np.arange(4 * n_groups) % n_groups)
    y = np.sin(group) + 0.5 * rng.normal(size=len(group))
    options = {"fixed": ["mu", "tau"], "n_init": 1, "device": device}
    fit = infer.fit(y, grouped(n_groups), covariates={"group": group}, **options)
    means = np.bincount(group, y) / 4
    sigma = np.std(y - means[group])
    allclose(fit.parameters["effect"], means, atol=1e-5)
    allclose(fit.standard_errors()["effect"], sigma / 2, rtol=1e-4)
    assert fit.standard_errors().reasons["mu"] == "held" and fit.parameters["tau"] == 1


@pytest.mark.quick
def test_every_way_of_sharing_the_rows_takes_the_references_steps(plan, rng):
    lengths = np.array([31, 0, 33, 70, 2, 5])
    dose = rng.uniform(0, 1, lengths.sum())
    y = 200 * dose / (0.1 + dose) + 5 * rng.normal(size=len(dose))
    y[::7] = np.nan
    options = {"covariates": {"dose": dose}, "lengths": lengths, "n_init": 4}
    options |= {"weights": rng.integers(1, 4, len(y)), "bounds": {"top": (0, 199)}}
    with pytest.warns(NumericalWarning, match="too few rows.* for members 1, 4,"):
        found, expected = (
            infer.fit(y, saturating(50, 1, 1), **options, device=d) for d in ("cuda", "cpu")
        )
    assert found.stop_reason.tolist() == expected.stop_reason.tolist()
    allclose(found.log_likelihood, expected.log_likelihood, rtol=1e-10)
    allclose(estimates(found), estimates(expected), rtol=1e-6)
    allclose(found.covariance, expected.covariance, rtol=1e-5, atol=1e-12)
    assert abs(found.n_iter - expected.n_iter).max() <= 1 and found.converged.sum() == 4


@pytest.mark.parametrize("n_groups", [17, 70, pytest.param(200, marks=pytest.mark.long)])
def test_wide_searches_take_the_references_steps(n_groups, cupy, rng):
    group = np.arange(3 * n_groups) % n_groups
    y = 50 * np.sin(group) + rng.normal(size=(3, len(group)))
    y[1], y[2, group == 2] = np.nan, np.nan
    options = {"covariates": {"group": group}, "fixed": ["mu", "tau"], "n_init": 3}
    options["bounds"] = {"effect": (-49, np.inf)}
    with pytest.warns(NumericalWarning, match="too few rows.* for member 1,"):
        found, expected = (
            infer.fit(y, grouped(n_groups), **options, device=d) for d in ("cuda", "cpu")
        )
    assert found.stop_reason.tolist() == ["converged", "failed", "converged"]
    allclose(found.log_likelihood, expected.log_likelihood, rtol=1e-10)
    allclose(found.parameters["effect"], expected.parameters["effect"], atol=1e-5)
    with pytest.warns(NumericalWarning, match="Standard errors are NaN"):
        reasons = [own.standard_errors().reasons["effect"] for own in (found, expected)]
    assert (reasons[0] == reasons[1]).all() and len(
        {*reasons[0][2]}
    ) == 3  # one on a bound, one unseen
    allclose(found.covariance, expected.covariance, rtol=1e-5, atol=1e-9)
    assert abs(found.n_iter - expected.n_iter).max() <= 1


def test_a_member_does_not_depend_on_its_batch_or_its_piece(device, rng, small_pieces):
    y, covariates = noisy_line(rng, 2, 1, 9)
    y, model = y + rng.normal(size=(3, 9)), line(a=[0, 1, 2])
    whole = infer.fit(y, model, covariates=covariates, device=device)
    alone = infer.fit(y[1, 2], model[2], covariates={"x": covariates["x"][1, 0]}, device=device)
    small_pieces()
    cut = infer.fit(y, model, covariates=covariates, device=device)
    assert whole.batch_shape == (2, 3) and whole.covariance.shape == (2, 3, 3, 3)
    allclose(estimates(whole[1, 2]), estimates(alone), rtol=1e-12)
    allclose(estimates(cut), estimates(whole), rtol=1e-12)


def test_gpu_data_gives_gpu_results(cupy, rng):
    y, covariates = noisy_line(rng, 3, 9)
    fit = infer.fit(cupy.asarray(y), line(), covariates=covariates, fixed="sigma")
    assert all(map(is_on_gpu, (fit.parameters["a"], fit.log_likelihood, fit.converged)))
    allclose(
        infer.log_likelihood(y, fit.model, covariates=covariates, device="cpu"),
        fit.log_likelihood.get(),
    )


def test_weights_repeat_rows_and_gaps_drop_them(device, rng):
    y, covariates = noisy_line(rng, 12)
    x, weights = covariates["x"], np.arange(12) % 4
    expected = infer.fit(
        y.repeat(weights), line(), covariates={"x": x.repeat(weights)}, device=device
    )
    y[0], x[0], x[4] = np.nan, np.inf, np.nan
    found = infer.fit(
        y, line(), covariates={"x": x}, weights=weights + (np.arange(12) == 0), device=device
    )
    allclose([*errors(found), found.bic], [*errors(expected), expected.bic], rtol=1e-4)
    light = infer.fit(y, line(), covariates={"x": x}, weights=1e-15 * weights, device=device)
    allclose(estimates(light), estimates(expected), rtol=1e-4)


@pytest.mark.parametrize("name", ["tuple", "vector"])
def test_a_missing_channel_is_integrated_out(name, device):
    (y, covariates), model = data_of(name, 40), CASES[name].model()
    y[:, 1] = np.nan
    scale = (lambda b: b) if name == "tuple" else np.sqrt
    first = infer.Model(lambda p: dist.Normal(p.a * p.x, scale(p.b)), {"a": 1, "b": 1}, ["x"])
    found = infer.fit(y, model, covariates=covariates, device=device)
    expected = infer.fit(y[:, 0], first, covariates=covariates, device=device)
    allclose(
        [*errors(found), found.log_likelihood],
        [*errors(expected), expected.log_likelihood],
        rtol=1e-4,
    )


@pytest.mark.parametrize("start", [-5.0, 1.5])
def test_a_fit_may_start_and_end_on_a_bound(start, device, rng):
    y, covariates = noisy_line(rng, 30)
    fit = infer.fit(
        y, line(b=start), bounds={"b": (None, 1.5)}, covariates=covariates, device=device
    )
    held = infer.fit(y, line(b=1.5), fixed="b", covariates=covariates, device=device)
    assert fit.converged and fit.parameters["b"] <= 1.5
    allclose(estimates(fit), estimates(held), rtol=1e-5)
    allclose(errors(fit), errors(held), rtol=1e-4)
    assert fit.standard_errors().reasons["b"] == "on a boundary"


def test_a_fit_leaves_a_bound_that_it_starts_on(device, rng):
    y, covariates = noisy_line(rng, 30)
    options = {"covariates": covariates, "n_init": 1, "device": device}
    fit = infer.fit(y, line(), bounds={"a": (0, 9), "b": (0, np.inf)}, **options)
    allclose(errors(fit), errors(infer.fit(y, line(), **options)), rtol=1e-4)


def test_a_normal_prior_gives_ridge_regression(device, rng):
    x, y = rng.normal(size=(3, 5)), rng.normal(size=3)
    model = linear(lambda eta, p: dist.Normal(eta, 1), 5)
    fit = infer.fit(y, model, prior={"w": dist.Normal(0, 2)}, covariates={"x": x}, device=device)
    covariance = np.linalg.inv(x.T @ x + np.eye(5) / 4)
    allclose(fit.parameters["w"], mode := covariance @ x.T @ y, atol=1e-7)
    allclose(fit.covariance, covariance, atol=1e-9)
    assert fit.log_likelihood == pytest.approx(dist.Normal(x @ mode).logpdf(y).sum())
    assert fit.log_posterior - fit.log_likelihood == pytest.approx(
        dist.Normal(0, 2).logpdf(mode).sum()
    )


def test_a_prior_is_read_afresh_at_each_call(device):
    model, centres = infer.Model(lambda p: dist.Normal(p.mu, 1), {"mu": 0}), [0]
    prior = {"mu": lambda p: dist.Normal(centres[0], 1)}
    for centres[0] in 2, 6:
        fit = infer.fit([0], model, prior=prior, device=device)
        assert fit.parameters["mu"] == pytest.approx(centres[0] / 2)


def test_other_starts_find_a_peak_that_the_first_misses(device, rng):
    x, centres = np.linspace(0, 10, 40), np.linspace(2, 8, 12)[:, None]
    y = 10 * np.exp(-0.5 * (x - centres) ** 2) + 0.3 * rng.normal(size=(12, 40))
    model = infer.Model(
        lambda p: dist.Normal(p.top * np.exp(-0.5 * ((p.x - p.centre) / p.width) ** 2), p.sigma),
        {"top": 1, "centre": 4, "width": 0.5, "sigma": 1},
        ["x"],
    )
    fit = infer.fit(y, model, covariates={"x": x}, device=device)
    allclose(fit.parameters["centre"], centres[:, 0], atol=0.1)


@pytest.mark.parametrize("n_init", [2, 5, 6, 13])
def test_the_best_start_wins_whichever_it_is(cupy, rng, n_init):
    """A frequency has many maxima, so each member's starts end at different ones."""
    model = infer.Model(lambda p: dist.Normal(np.sin(p.speed * p.x), 0.3), {"speed": 3}, ["x"])
    x = np.linspace(0, 4, 30)
    y = np.sin(rng.uniform(0.3, 9, (60, 1)) * x) + 0.3 * rng.normal(size=(60, 30))
    call = functools.partial(infer.fit, y, model, covariates={"x": x})
    found, expected = (call(n_init=n_init, device=own) for own in ("cuda", "cpu"))
    allclose(found.log_likelihood, expected.log_likelihood, rtol=1e-9)
    gains = found.log_likelihood - call(n_init=1, device="cuda").log_likelihood
    assert gains.min() > -1e-6 and gains.max() > 1


def test_a_start_that_fails_leaves_the_others_to_win(device):
    """The last start's risk is negative."""
    counties = sm.datasets.cancer.load_pandas().data
    model = infer.Model(lambda p: dist.Poisson(p.risk * p.population), {"risk": 0.01}, "population")
    fit = infer.fit(counties["cancer"], model, covariates=counties, device=device)
    allclose(fit.parameters["risk"], counties["cancer"].sum() / counties["population"].sum())


def test_separated_classes_are_not_called_converged(device):
    x = np.c_[np.ones(6), np.arange(6) - 2.5]
    y = np.array([[0, 0, 0, 1, 1, 1], [0, 1, 0, 1, 0, 1]])
    with pytest.warns(ConvergenceWarning, match="no maximum for member 0"):
        fit = infer.fit(y, logistic(2), covariates={"x": x}, device=device)
    with pytest.warns(NumericalWarning, match="not at a maximum"):
        assert np.isnan(fit.standard_errors()["w"]).tolist() == [[True, True], [False, False]]


def test_what_the_data_cannot_identify_has_no_error(device, rng):
    y, covariates = noisy_line(rng, 30)
    values = {"a": 0, "b": 1, "c": 3, "unused": 1, "sigma": 1}
    model = infer.Model(lambda p: dist.Normal(p.a + p.b * p.c * p.x, p.sigma), values, ["x"])
    fit, plain = (
        infer.fit(y, own, covariates=covariates, device=device) for own in (model, line())
    )
    with pytest.warns(NumericalWarning, match="cannot identify"):
        found = errors(fit)
    allclose(found, [errors(plain)[0], np.nan, np.nan, np.nan, errors(plain)[2]], rtol=1e-4)
    assert fit.log_likelihood == pytest.approx(plain.log_likelihood)


def test_a_step_out_of_the_models_range_is_rejected(device, rng):
    y = rng.exponential(1e-3, 50)
    model = infer.Model(lambda p: dist.Exponential(np.sqrt(p.square)), {"square": 100})
    assert infer.fit(y, model, device=device).parameters["square"] == pytest.approx(
        y.mean() ** 2, 1e-4
    )


def test_a_long_table_gives_a_table(device):
    table = puromycin().sample(frac=1, random_state=0)
    fit = infer.fit(table["rate"], saturating(), by=table["state"], covariates=table, device=device)
    found = pd.DataFrame(fit.table).set_index("state")
    allclose(found["top"], [212.684, 160.280], rtol=1e-5)
    assert (
        found.loc["treated", "half_se"] == pytest.approx(0.007952, 1e-3)
        and found["converged"].all()
    )
    assert fit.member("untreated").n_observations == 11


def test_a_bad_start_shows_the_member_the_row_and_the_values(device):
    table = pd.DataFrame({"well": list("baab"), "dose": [1, 2, -0.05, 4], "y": [1.0, 2, 3, 4]})
    message = "for member 'a', top=200, half=0.05, sigma=10, .* row 2 is -inf. .* dose=-0.05, y=3"
    with pytest.raises(ValueError, match=message):
        infer.fit(table["y"], saturating(), by=table["well"], covariates=table, device=device)
    with pytest.raises(ValueError, match=r"for member 1, .* row 0 is -inf\. That row has y=0\.5"):
        infer.fit(
            [[1, 2], [0.5, 1]], infer.Model(lambda p: dist.Poisson(p.m), {"m": 1}), device=device
        )


def test_a_missing_covariate_is_refused_though_a_comparison_would_hide_it(device):
    model = infer.Model(lambda p: dist.Normal(np.where(p.x > 0, p.a, 0), 1), {"a": 0}, ["x"])
    with pytest.raises(ValueError, match=r"row 1 is nan\. That row has x=nan"):
        infer.fit([1, 2], model, covariates={"x": [1, np.nan]}, device=device)
    with pytest.raises(ValueError, match="weight=-1"):
        infer.fit([1, 2], model, covariates={"x": [1, 1]}, weights=[1, -1], device=device)


REFUSED = {
    "sigma starts at -1": {"model": line(sigma=-1)},
    "bounds names 'c'": {"bounds": {"c": (0, 1)}},
    r"pass \(lower, upper\)": {"bounds": {"a": (1, 0)}},
    "no room": {"bounds": {"sigma": (-2, -1)}},
    "fixed holds every": {"fixed": ["a", "b", "sigma"]},
    "cannot have another or be in fixed": {"fixed": "a", "prior": {"a": dist.Normal()}},
    "is discrete": {"prior": {"a": dist.Poisson(1)}},
    "log prior is not finite": {"prior": {"a": dist.Gamma(2)}},
    r"pass y\[..., 0\]": {"y": np.ones((4, 1))},
    "a value for each row": {"y": np.ones(5)},
    "needs covariates": {"covariates": None},
    "no values": {"y": np.full(4, np.nan)},
    "n_init is 1000000000": {"n_init": 10**9},
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments_are_named(message):
    arguments = {"y": [1.0, 3, 2, 5], "model": line(), "covariates": {"x": np.arange(4)}}
    with pytest.raises(ValueError, match=message):
        infer.fit(**arguments | REFUSED[message], device="cpu")


def test_too_few_rows_for_every_member_is_an_error(device):
    with pytest.raises(NumericalError, match="too few rows"):
        infer.fit([1, 2], line(), covariates={"x": [0, 1]}, device=device)


def test_an_empty_batch_has_an_empty_fit(device):
    fit = infer.fit(np.zeros((0, 4)), line(), covariates={"x": np.arange(4)}, device=device)
    assert fit.covariance.shape == (0, 3, 3) and not len(fit.table["a_se"])


def test_running_out_of_steps_is_reported(device, rng):
    y, covariates = noisy_line(rng, 30)
    with pytest.warns(ConvergenceWarning, match="did not converge in 1 iterations"):
        fit = infer.fit(y, line(), covariates=covariates, max_iter=1, device=device)
    assert fit.log_likelihood == pytest.approx(
        infer.log_likelihood(y, fit.model, covariates=covariates)
    )
    still = infer.fit(y, line(), covariates=covariates, max_iter=0, device=device)
    assert estimates(still).tolist() == [0, 0, 1]


def test_ctrl_c_hands_back_the_pieces_so_far(device, rng, monkeypatch, small_pieces):
    def advance(bar, steps=1):
        if steps:
            raise KeyboardInterrupt

    y, covariates = noisy_line(rng, 4, 30)
    small_pieces(10**6, members=2)
    monkeypatch.setattr(Progress, "advance", advance)
    fit = fit_so_far(infer.fit, y, line(), covariates=covariates, device=device)
    assert fit.stop_reason.tolist() == ["converged"] * 2 + ["interrupted"] * 2
    assert np.isnan(fit.parameters["a"]).tolist() == [False, False, True, True]


def test_the_columns_of_a_vector_go_by_name(device, rng):
    table = pd.DataFrame(rng.normal(size=(30, 3)), columns=["a.b", "c", "y"])
    model = linear(lambda eta, p: dist.Normal(eta, 1), 2)
    fit = infer.fit(table["y"], model, covariates={"x": table[["a.b", "c"]]}, device=device)
    found = infer.predict(fit.model, covariates={"x": table[["c", "y", "a.b"]]}, device=device)
    allclose(found.loc, table[["a.b", "c"]] @ fit.parameters["w"])


def test_an_exact_fit_has_its_curve_but_no_maximum(device):
    with pytest.warns(ConvergenceWarning, match="no maximum for members 0, 1"):
        fit = infer.fit([[1] * 4, [1, 3, 5, 7]], line(), covariates={"x": range(4)}, device=device)
    allclose([fit.parameters["a"], fit.parameters["b"]], [[1, 1], [0, 2]], atol=1e-12)


def test_a_fit_that_rounding_stops_has_converged(device, rng):
    """The mean's last bit is a thousandth of its standard error."""
    y = 1e9 + 1e-3 * rng.normal(size=100)
    fit = infer.fit(y, line(), covariates={"x": 0 * y}, fixed="b", device=device)
    assert fit.converged and fit.parameters["sigma"] == pytest.approx((y - 1e9).std(), 1e-4)


@pytest.mark.parametrize("n_groups", [10, 40])
def test_a_prior_on_each_effect_shrinks_it_to_a_fitted_mean(n_groups, device, rng):
    """Two effects beside them are too few for a table, and so are picked by comparisons."""
    values = {"mu": 0, "tau": 2, "effect": np.zeros(n_groups), "spare": np.zeros(2)}
    shapes = {"effect": n_groups, "spare": 2}
    model = infer.Model(lambda p: dist.Normal(p.effect[p.group], 1), values, "group", shapes=shapes)
    prior = {"effect": lambda p: dist.Normal(p.mu, p.tau), "spare": dist.Normal(3, 5)}
    y, covariates = rng.normal(size=n_groups), {"group": np.arange(n_groups)}
    fit = infer.fit(y, model, prior=prior, fixed="tau", covariates=covariates, device=device)
    allclose(fit.parameters["effect"], effects := 0.8 * y + 0.2 * y.mean(), atol=1e-6)
    allclose(errors(fit)[[0, 2, -1]] ** 2, [5 / n_groups, 0.8 + 0.2 / n_groups, 25])
    expected = dist.Normal(y.mean(), 2).logpdf(effects).sum() + 2 * dist.Normal(0, 5).logpdf(0)
    assert fit.log_posterior - fit.log_likelihood == pytest.approx(expected)


@pytest.mark.parametrize("n_groups", [3, 30])
def test_a_change_point_is_refused_unless_it_is_held(n_groups):
    def row(p):
        return dist.Normal(p.effect[p.group] + np.where(p.x > p.edge, p.jump, 0), 1)

    values = {"effect": np.zeros(n_groups), "jump": 0, "edge": np.arange(1, 6) * 10 - 0.5}
    model = infer.Model(row, values, ["x", "group"], shapes={"effect": n_groups})
    x = np.arange(60)
    options = {"covariates": {"x": x, "group": x % n_groups}, "device": "cpu"}
    with pytest.raises(ValueError, match="changes with edge only in jumps"):
        infer.fit(5 * (x >= 20), model, **options)
    assert infer.fit(5 * (x >= 20), model, fixed="edge", **options).log_likelihood.argmax() == 1


def test_a_frame_of_one_column_is_one_data_set(device):
    table = puromycin()
    options = {"covariates": table, "device": device}
    assert infer.fit(table[["rate"]], saturating(), **options).batch_shape == ()
    assert infer.fit(table[["rate"]], saturating(), by=table["state"], **options).converged.all()
    with pytest.raises(ValueError, match="Pass one column"):
        infer.fit(table[["rate", "dose"]], saturating(), **options)
