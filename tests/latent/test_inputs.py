"""General models on tables, Dask arrays and bad input, and in files and pictures."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import gpustats
from gpustats import distributions as dist
from gpustats import hmm, mixture, plot
from gpustats._runtime.errors import NumericalWarning
from tests.latent import problems
from tests.latent.problems import CASES, assert_same_model, chained, mixed

STEPS = {"max_iter": 2, "tol": 0}


def test_predictors_and_trials_go_by_name(rng):
    z = pd.DataFrame(rng.normal(size=(200, 2)), columns=["dose", "age"])
    trials = rng.integers(5, 30, (200, 2))
    x = pd.DataFrame(rng.binomial(trials, [0.2, 0.6]), columns=["left", "right"])
    fit = mixture.fit(x, 1, component=dist.Binomial, predictors=z, trials=trials, device="cpu")
    expected = mixture.logpdf(
        x.to_numpy(), fit.model, predictors=z.to_numpy(), trials=trials, device="cpu"
    )
    named = pd.DataFrame(trials, columns=x.columns)
    for rows, counts in (
        (x, named[["right", "left"]]),
        (x[["right", "left"]], trials[:, ::-1]),
        (x.to_numpy(), trials),
    ):
        found = mixture.logpdf(
            rows, fit.model, predictors=z[["age", "dose"]], trials=counts, device="cpu"
        )
        assert_array_equal(found, expected)
    assert fit.table["coefficients[0, right, age]"] == fit.model.component[1].coefficients[0, 2]
    draws = [
        mixture.sample(fit.model, 200, predictors=own, trials=trials, rng=0).x
        for own in (z, z[["age", "dose"]])
    ]
    assert_array_equal(*draws)
    with pytest.raises(ValueError, match="dose"):
        mixture.logpdf(x, fit.model, predictors=z[["age"]], trials=trials)


def test_a_shuffled_table_gives_each_row_its_own_result(device, rng):
    model, x, own = chained("poisson glm", rng, 40, True, size=(3,))
    order = np.arange(120).reshape(3, 40).T.ravel()
    flat = {name: array.reshape(120, *array.shape[2:])[order] for name, array in own.items()}
    flat |= {"by": np.repeat(["a", "b", "c"], 40)[order], "device": device}
    for function in (
        lambda *a, **o: hmm.viterbi(*a, **o).path,
        lambda *a, **o: hmm.residuals(*a, **o, rng=0),
    ):
        expected = function(x, model, **own, device="cpu")
        assert_allclose(
            function(x.reshape(120, 1)[order], model, **flat),
            expected.reshape(120, *expected.shape[2:])[order],
        )
    flat["offset"] = 2.0
    fits = hmm.fit(x.reshape(120, 1)[order], 3, init=model, shared=False, **STEPS, **flat)
    assert fits.keys.tolist() == ["a", "b", "c"] and "transition[intercept, 0, 1]" in fits.table


def test_text_symbols_with_transition_predictors(rng, small_races):
    z = rng.normal(size=(400, 1))
    logits = [[[0, -2], [-2, 0]], [[0, 1], [-1, 0]]]
    model = hmm.Model(
        [0.5, 0.5],
        hmm.Logistic(logits),
        hmm.Categorical([[0.8, 0.1, 0.1], [0.1, 0.2, 0.7]], symbols=list("abc")),
    )
    text = pd.Series(hmm.simulate(model, 400, transition_predictors=z, rng=rng).observations)
    fit = hmm.fit(text, 2, transition_predictors=z, rng=0, device="cpu")
    assert fit.model.symbols.tolist() == list("abc") and type(fit.model.emission) is hmm.Categorical
    assert fit.log_likelihood > hmm.log_likelihood(
        text, model, transition_predictors=z, device="cpu"
    )
    assert hmm.residuals(text, fit.model, transition_predictors=z, device="cpu").shape == (400,)


def test_one_data_set_in_dasks_chunks(device, rng):
    model, x, own = mixed("heavy planes", rng, 500, True)
    own["sample_weight"] = rng.random(500)
    lazy = own | {"predictors": da.from_array(own["predictors"], (170, 1))}
    found = mixture.fit(da.from_array(x, (120, 3)), 3, init=model, **STEPS, **lazy, device=device)
    assert_same_model(
        found.model, mixture.fit(x, 3, init=model, **STEPS, **own, device="cpu").model, 1e-7
    )
    model, x, own = chained("tracks", rng, 300, True)
    own["lengths"] = [100, 30, 0, 170]
    found = hmm.em_step(da.from_array(x, (70, 2)), model, **own, device=device)
    assert_same_model(found.model, hmm.em_step(x, model, **own, device="cpu").model, 1e-7)


def test_default_fits_and_errors_from_dask(rng, small_races):
    _, x, _ = mixed("answers", rng, 800, gaps=0)
    x[:400] = x[:400].clip(max=2)  # The first members lack a category.
    options = {"component": dist.Categorical, "rng": 0, "device": "cpu"}
    for whole, chunks in (x, (300, 4)), (x.reshape(4, 200, 4), (2, 200, 4)):
        found, expected = (
            mixture.fit(own, 2, **options) for own in (da.from_array(whole, chunks), whole)
        )
        assert_allclose(found.log_likelihood, expected.log_likelihood)
        assert_allclose(
            found.standard_errors()["weights"],
            expected.standard_errors()["weights"],
            1e-3,
            equal_nan=False,
        )
    model, x, own = chained("lines", rng, 60, True, size=(4,))
    lazy = da.from_array(x, (2, 60, 1))
    assert_array_equal(
        hmm.viterbi(lazy, model, **own, device="cpu").path,
        hmm.viterbi(x, model, **own, device="cpu").path,
    )
    for function in (
        hmm.log_likelihood,
        lambda *a, **o: hmm.log_likelihood_and_gradient(
            *a, **o, sample_weight=np.arange(4)
        ).gradient["scale"],
    ):
        assert_allclose(
            function(lazy, model, **own, device="cpu"), function(x, model, **own, device="cpu")
        )


@pytest.mark.parametrize("name", ["tracks", "gumbel", "heavy planes", "answers"])
def test_what_is_saved_scores_the_same(name, rng, tmp_path):
    model, x, own = chained(name, rng, 50, True)
    fit, classes = hmm.fit(x, 3, init=model, **STEPS, **own, device="cpu"), [problems.Gumbel]
    gpustats.save(tmp_path / "fit", fit)
    found = gpustats.load(tmp_path / "fit", classes=classes).model
    assert found.outline == model.outline
    assert_allclose(hmm.log_likelihood(x, found, **own, device="cpu"), fit.log_likelihood)
    if name == "gumbel":
        with pytest.raises(
            ValueError, match=r"distribution of your own class Gumbel.*classes=\[Gumbel\]"
        ):
            gpustats.load(tmp_path / "fit")


@pytest.mark.parametrize(
    ("family", "value", "remedy"),
    [
        (dist.Gamma, 0, r"x\[57, 1\] is 0; no parameters of Gamma.*ZeroInflated.given\(Gamma\)"),
        (dist.Weibull, -1, r"x\[57, 1\] is -1; no parameters of Weibull"),
        (dist.Poisson, 2.5, r"x\[57, 1\] is 2.5.*whole numbers"),
        (dist.Binomial.given(n=9), 10, r"x\[57, 1\] is 10.*no more than any trials"),
        (dist.Categorical, -1, r"x\[57, 1\] is -1"),
        (dist.Truncated.given(dist.Normal, low=1), 0.5, r"x\[57, 1\] is 0.5"),
        (dist.Normal, np.inf, r"x\[57, 1\] is inf; it must be finite"),
        (dist.MultivariateT, -np.inf, r"x\[57, 1\] is -inf; it must be finite"),
    ],
)
def test_a_fit_refuses_an_impossible_value(family, value, remedy, device, rng):
    x = rng.integers(1, 9, (100, 2)).astype(float)
    model = mixture.fit(x, 1, component=family, device="cpu").model
    x[57, 1] = value
    for options in {"component": family, "rng": 0}, {"init": model}:
        with pytest.raises(ValueError, match=remedy):
            mixture.fit(x, 1, **options, device=device)
    if np.isfinite(value):
        assert_array_equal(mixture.logpdf(x, model, device=device) == -np.inf, np.arange(100) == 57)


def test_the_row_is_named_as_in_the_table(rng):
    steps = pd.DataFrame({"step": rng.gamma(2, 1, 90), "turn": rng.normal(size=90) * 50})
    steps.loc[31, "step"] = 0
    with pytest.raises(ValueError, match=r"observations\[31, 0\] is 0"):
        hmm.fit(steps, 2, emission=(dist.Gamma, dist.VonMises), by=np.arange(90) % 4, device="cpu")


def test_any_real_number_is_an_angle(device, rng):
    model, x, _ = mixed("vonmises", rng, 200)
    turned = x + 2 * np.pi * rng.integers(-50, 50, x.shape)
    assert_allclose(
        mixture.logpdf(turned, model, device=device),
        mixture.logpdf(x, model, device="cpu"),
        1e-9,
        1e-11,
    )
    fits = [
        mixture.fit(own, 1, component=dist.VonMises, device=device).model.component
        for own in (x, turned)
    ]
    assert_allclose(fits[1].concentration, fits[0].concentration, 1e-3)
    assert_allclose(fits[1].loc, fits[0].loc, atol=1e-3)


class Pareto(dist.Distribution):
    least: dist.Positive
    power: dist.Positive

    @property
    def support(self):
        return self.least, np.inf

    def _logpdf(self, x):
        return np.log(self.power / x) - self.power * np.log(x / self.least)


X, Z = np.arange(1.0, 41).reshape(20, 2), np.sin(np.arange(20.0))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"component": "gamma"}, TypeError, "pass a class of gpustats.distributions"),
        ({"component": dist.Gamma(2, 1)}, TypeError, "goes in a model, which init takes"),
        ({"component": (dist.Gamma,)}, ValueError, "1 distributions, but the data has 2 columns"),
        ({"component": (dist.Gamma, dist.MultivariateT)}, ValueError, "for a whole row"),
        (
            {"component": dist.Gamma, "covariance_type": "tied"},
            ValueError,
            "multivariate normal and t",
        ),
        ({"component": dist.Binomial}, ValueError, "trials=, or give it as Binomial.given"),
        ({"component": dist.Gamma, "trials": 3}, ValueError, "which no distribution"),
        ({"component": dist.Binomial, "trials": 50.5}, ValueError, "trials.*must be a count"),
        ({"component": dist.StudentT.given(df=-1)}, ValueError, "df is -1.0; it must be positive"),
        ({"component": dist.StudentT.given(df=[3, 4])}, ValueError, "fixed='df'"),
        ({"component": dist.StudentT, "fixed": "df"}, ValueError, "no value yet"),
        ({"component": Pareto}, TypeError, r"support of Pareto depends on least.*given\(least="),
        ({"component": dist.Poisson, "background": True}, ValueError, "needs continuous columns"),
        ({"component": (dist.Poisson, dist.Normal), "offset": Z}, ValueError, "a column for each"),
        ({"component": dist.Uniform, "predictors": Z}, ValueError, "predictors could act"),
        (
            {"component": dist.Gamma, "prior": mixture.Prior(scatter=1)},
            ValueError,
            "prior.scatter does not apply",
        ),
        ({"covariance_type": "XYZ"}, ValueError, "'VEV'"),
        ({"covariance_type": "VEV", "init": "kmeans"}, ValueError, "only start that can be given"),
        ({"predictors": Z[1:]}, ValueError, "predictors has 19 rows"),
        (
            {"predictors": np.where(np.arange(20) == 4, np.nan, Z)},
            ValueError,
            r"predictors\[4\] is nan.*Drop that row",
        ),
        (
            {"weight_predictors": np.where(np.arange(20) == 4, np.nan, Z)},
            ValueError,
            r"weight_predictors\[4\] is nan",
        ),
        ({"predictors": np.ones((20, 65))}, ValueError, "65 predictors.*most is 64"),
        ({"offset": Z}, ValueError, "an offset could act"),
        ({"point_noise": -X}, ValueError, r"point_noise\[0\] must be variances"),
        (
            {"point_noise": np.broadcast_to([[1, 2], [2, 1]], (20, 2, 2))},
            ValueError,
            "positive semidefinite",
        ),
        ({"point_noise": Z}, ValueError, r"must be \(..., 20, 2\)"),
        ({"point_noise": X, "predictors": Z}, ValueError, "point_noise is for Gaussian"),
        ({"background": (3, 1)}, ValueError, "low < high"),
        ({"background": True, "sample_weight": -Z}, ValueError, r"sample_weight\[1\]"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        mixture.fit(X, 2, **options, rng=0, device="cpu")


def test_a_model_says_what_it_needs(rng):
    model, x, own = chained("poisson glm", rng, 30, True)
    fitted = hmm.em_step(x, model, **own, device="cpu").model
    for name, message in {
        "predictors": "for 2 predictors",
        "transition_predictors": "for 1 transition_",
        "offset": "fitted with offset",
    }.items():
        with pytest.raises(ValueError, match=message):
            hmm.viterbi(x, fitted, **own | {name: None})
    with pytest.raises(ValueError, match="future_predictors must be given"):
        hmm.forecast(x, model, **own)
    with pytest.raises(ValueError, match="no stationary distribution"):
        hmm.fit(x, 2, transition_predictors=x, initial="stationary")
    with pytest.raises(ValueError, match="there is one sequence"):
        hmm.fit(x, 2, sample_weight=np.ones(30))
    with pytest.raises(ValueError, match="last axis must be that of the 3 classes"):
        hmm.Model(problems.WEIGHTS, problems.MOVES, dist.Poisson(np.ones((3, 2))))
    with pytest.raises(TypeError, match="impute is for mixtures of Gaussians"):
        mixture.impute(x, mixture.Model([1], dist.Poisson(2)))


def test_a_held_support_can_be_fitted(rng):
    x = 2 * rng.pareto(3, 500) + 2
    fit = mixture.fit(x, 1, component=Pareto.given(least=2), device="cpu")
    assert_allclose(fit.model.component.power, 1 / np.log(x / 2).mean(), 1e-4)


def test_a_step_says_that_it_cannot_move_a_slope(rng):
    model, x, own = mixed("lines", rng, 100)
    with pytest.warns(NumericalWarning, match="slopes were left as they were"):
        mixture.em_step(x, model, predictors=own["predictors"][:, [0, 0]], device="cpu")


def test_mclusts_models_impute_and_condition(rng):
    _, x, _ = mixed("gaussians", rng, 200)
    model = mixture.fit(x, 3, covariance_type="EVE", n_init=1, rng=0, device="cpu").model
    full = mixture.Model(model.weights, model.means, model.covariances)
    assert_allclose(mixture.impute(x, model, device="cpu"), mixture.impute(x, full, device="cpu"))
    assert_allclose(
        mixture.condition([1.0], model, [0]).means, mixture.condition([1.0], full, [0]).means
    )


@pytest.mark.parametrize("name", ["gamma", "poisson", "lines", "heavy", "tracks"])
def test_pictures_of_components(name, rng):
    model, x, own = mixed(name, rng, 300, True)
    ax = plot.components(x, model, **own, ax=plt.subplots()[1])
    if name in ("gamma", "poisson"):
        grid, heights = ax.lines[0].get_data()
        joint = np.exp(CASES[name].oracle(grid[:, None], own)) * model.weights.at(
            own["weight_predictors"][::2]
        ).mean(axis=0)
        assert_allclose(heights, joint.sum(axis=1))
    elif name == "lines":
        assert_allclose(
            [np.polyfit(*line.get_data(), 1)[0] for line in ax.lines], problems.LINES[:, 1]
        )
    else:
        assert len(ax.patches) == 3 * (name == "heavy") and len(ax.collections) == 1
    plt.close("all")


def test_pictures_of_residuals_and_selections(rng, small_races):
    model, x, _ = chained("poisson", rng, 200)
    values = hmm.residuals(x, model, rng=0, device="cpu")
    seen = np.sort(values[~np.isnan(values)])
    expected = stats.norm.ppf((np.arange(len(seen)) + 0.5) / len(seen))
    assert_allclose(
        plot.residuals(values, ax=plt.subplots()[1]).lines[0].get_data(), [expected, seen]
    )
    found = hmm.select(x, [1, 2], emission=dist.Poisson, rng=0, device="cpu")
    ax = plot.selection(found, ax=plt.subplots()[1])
    assert ax.get_xlabel() == "States"
    assert_allclose(ax.lines[0].get_ydata(), found.bic)
    assert_allclose(
        plot.convergence(found.best, ax=plt.subplots()[1]).lines[0].get_ydata(), found.best.history
    )
    plt.close("all")
