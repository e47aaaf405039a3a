"""NUTS and variational fits against exact posteriors, and against each other's back ends."""

import arviz_stats.base
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from gpustats import ConvergenceWarning, NumericalError, infer
from gpustats import distributions as dist
from gpustats._runtime.progress import Progress
from gpustats.infer import _reference
from tests.infer.problems import EFFECTS, HYPERPRIORS, SCHOOLS, grouped, line, linear, schools
from tests.interruption import fit_so_far
from tests.results import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::gpustats.ConvergenceWarning")

allclose = np.testing.assert_allclose
BRIEF = {"n_chains": 2, "n_warmup": 20, "n_draws": 6, "rng": 0}
MANY = {"n_chains": 32, "n_warmup": 150, "n_draws": 150, "rng": 0}  # A CPU steps them together.
WIDE = {"a": dist.Normal(0, 10), "b": dist.Uniform(-5, 5), "sigma": dist.HalfNormal(2)}


def assert_near(chains, name, mean, sd):
    """Within four standard errors, for chains that are worth a fifth of their draws."""
    ess = chains.ess_bulk[name]
    assert np.all(ess > 0.2 * chains.diverging.size) and np.all(chains.r_hat[name] < 1.05)
    assert np.all(abs(chains.mean[name] - mean) < 4 * sd / np.sqrt(ess))
    allclose(chains.sd[name], sd, rtol=0.1)


@pytest.mark.long
def test_the_eight_schools_have_the_means_of_quadrature(device):
    """One run in a hundred sticks far out in tau's tail, and diverges. So it takes the median."""
    y, options = np.tile(EFFECTS, (5, 1)), {"covariates": SCHOOLS, "rng": 0, "device": device}
    chains = infer.nuts(y, *schools(centred=False), **options)
    for name, mean, sd in ("mu", 4.397, 3.32), ("tau", 3.598, 3.22):
        assert (chains.ess_bulk[name] > 800).all() and (chains.r_hat[name] < 1.05).all()
        assert (
            abs(np.median(chains.mean[name]) - mean) < 5 * sd / chains.ess_bulk[name].sum() ** 0.5
        )
        assert np.median(chains.sd[name]) == pytest.approx(sd, rel=0.05)
    assert chains.draws["z"].shape == (5, 4, 1000, 8) and np.median(chains.divergences) < 20
    theirs = arviz_stats.base.array_stats
    allclose(chains.r_hat["tau"], theirs.rhat(chains.draws["tau"]), rtol=1e-6)
    allclose(chains.ess_bulk["tau"], theirs.ess(chains.draws["tau"], method="bulk"), rtol=1e-2)


@pytest.mark.long
def test_the_centred_funnel_is_reported(real_device):
    options = {"n_chains": 64, "n_warmup": 100, "n_draws": 100, "rng": 0, "device": real_device}
    with pytest.warns(ConvergenceWarning, match="trajectories diverged"):
        chains = infer.nuts(EFFECTS, *schools(centred=True), covariates=SCHOOLS, **options)
    assert chains.divergences == chains.diverging.sum() > 0
    assert np.median(chains.draws["tau"][chains.diverging]) < np.median(chains.draws["tau"])


@pytest.mark.long
@pytest.mark.parametrize("metric", ["dense", "diag"])
def test_simulation_based_calibration(metric, real_device):
    """If the truth is from the prior, its rank among the draws is uniform (Talts et al.)."""
    prior = {"mu": dist.Normal(1, 2), "tau": dist.Gamma(4, 0.3), "p": dist.Beta(2, 3)}
    truth = {name: own.sample(1000, rng=i) for i, (name, own) in enumerate(prior.items())}
    model = infer.Model(
        lambda p: (dist.StudentT(5, p.mu * p.x, p.tau), dist.Binomial(3, p.p * p.x)),
        {"mu": 0, "tau": 1, "p": 0.5},
        ["x"],
    )
    options = {"covariates": {"x": np.linspace(0.2, 1, 5)}, "device": real_device}
    y = infer.simulate(model.replace(**truth), rng=4, **options)
    settings = {"n_chains": 1, "n_warmup": 100, "n_draws": 76, "metric": metric, "rng": 5}
    chains = infer.nuts(y, model, prior, **settings, **options)
    pairs = [(chains.draws[name][:, 0], truth[name]) for name in prior]
    at_truth = infer.log_likelihood(y, model.replace(**truth), **options)
    at_truth += sum(own.logpdf(truth[name]) for name, own in prior.items())
    for draws, true in (*pairs, (chains.log_density[:, 0], at_truth)):
        ranks = (draws[:, ::4] < true[:, None]).sum(axis=1)
        assert stats.chisquare(np.bincount(ranks, minlength=20)).pvalue > 1e-3


def regression(unit):
    """On calendar years, so its two coefficients have a correlation of -0.99999."""
    x = np.c_[np.ones(20), np.arange(2000.0, 2020)]
    y = unit * (0.1 * x[:, 1] + np.random.default_rng(0).normal(size=20))
    model, scales = linear(lambda eta, p: dist.Normal(eta, unit), 2), unit * np.array([1e4, 10])
    covariance = np.linalg.inv(x.T @ x / unit**2 + np.diag(scales**-2))
    arguments = {
        "y": y,
        "model": model,
        "prior": {"w": dist.Normal(0, scales)},
        "covariates": {"x": x},
    }
    return arguments, covariance @ x.T @ y / unit**2, covariance


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_collinear_posterior_in_any_units_is_drawn_by_default(unit, real_device):
    arguments, mean, covariance = regression(unit)
    chains = infer.nuts(**arguments, **MANY, device=real_device)
    assert_near(chains, "w", mean, covariance.diagonal() ** 0.5)
    assert chains.n_steps.mean() < 8 * 150 and not chains.divergences
    allclose(chains.acceptance_rate.mean(), 0.85, atol=0.1)


def test_a_member_with_no_data_has_its_prior(real_device):
    prior = {
        ("a", "b"): dist.MultivariateNormal([1, 2], [[4, 1], [1, 1]]),
        "sigma": dist.Normal(0, 2),
    }
    chains = infer.nuts([np.nan], line(), prior, covariates={"x": [0]}, **MANY, device=real_device)
    assert_near(chains, "a", 1, 2)
    assert_near(chains, "sigma", stats.halfnorm.mean(scale=2), stats.halfnorm.std(scale=2))
    allclose([chains.lower["b"], chains.upper["b"]], [0.04, 3.96], atol=0.2)


@pytest.mark.quick
@pytest.mark.parametrize("metric", ["dense", "diag"])
def test_every_way_of_sharing_the_rows_makes_the_references_draws(plan, metric, rng):
    y, options = rng.normal(size=47), {"lengths": [7, 35, 5], "metric": metric, **BRIEF}
    options |= {
        "covariates": {"x": rng.normal(size=47)},
        "bounds": {"a": (None, 3)},
        "max_depth": 4,
    }
    found, expected = (infer.nuts(y, line(), WIDE, **options, device=d) for d in ("cuda", "cpu"))
    for name in "n_steps", "n_deepest", "diverging":
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))
    allclose(found.log_density, expected.log_density, rtol=1e-5)
    allclose(found.draws["sigma"], expected.draws["sigma"], rtol=1e-5)


@pytest.mark.parametrize("metric", ["dense", "diag"])
def test_more_entries_than_lanes_make_the_references_draws(cupy, metric, rng):
    group = rng.integers(37, size=90)
    prior = HYPERPRIORS | {"effect": lambda p: dist.Normal(p.mu, p.tau)}
    options = {"covariates": {"group": group}, "fixed": "sigma", "metric": metric, "max_depth": 3}
    y, options = np.sin(group) + rng.normal(size=90), options | BRIEF
    found, expected = (
        infer.nuts(y, grouped(37), prior, **options, device=d) for d in ("cuda", "cpu")
    )
    allclose(found.draws["effect"], expected.draws["effect"], rtol=1e-4, atol=1e-5)


@pytest.mark.quick
@pytest.mark.parametrize(
    "n_chains, n_draws", [(1, 1), (2, 3), (1, 4), (3, 33), (4, 100), (1, 3601)]
)
def test_the_gpus_summaries_are_the_references(cupy, n_chains, n_draws, rng):
    from gpustats.infer import _cuda

    draws = rng.normal(size=(2, n_chains, n_draws, 5))
    draws[..., 1] = 1e6 + draws[..., 1].round()
    draws[0, ..., 2], draws[1, 0, 0, 2] = 7, np.nan
    draws[..., 3] += (n_draws < 1000) * draws[..., 3].cumsum(axis=-1)
    draws = draws[: 1 + (n_draws < 1000)]
    with np.errstate(all="ignore"):
        expected = _reference.summarise(draws, 4)
    allclose(_cuda.summarise(cupy.asarray(draws), 4).get(), expected, rtol=1e-8, atol=1e-12)


def test_summaries_alone_and_pieces_change_nothing(device, rng, small_pieces):
    y, options = (
        rng.normal(size=(3, 6)),
        {"covariates": {"x": np.arange(6)}, "device": device, **BRIEF},
    )
    whole = infer.nuts(y, line(), WIDE, **options)
    small_pieces(members=2)
    brief = infer.nuts(y, line(), WIDE, keep_draws=False, **options)
    assert_same(brief.table, whole.table)
    assert brief.draws is None and (whole.draws["a"][0] != whole.draws["a"][1]).all()
    with pytest.raises(ValueError, match="kept no draws"):
        infer.simulate(brief, covariates=options["covariates"])


def test_poor_chains_are_named_by_key():
    table = pd.DataFrame({"y": [1.0, 2, 3], "x": 0, "well": ["b", "a", "b"]})
    with pytest.warns(ConvergenceWarning, match="mixed well in a, b, sigma for members 'a', 'b'"):
        chains = infer.nuts(
            table["y"], line(), WIDE, by=table["well"], covariates=table, **BRIEF, device="cpu"
        )
    assert [*chains.table][:4] == ["well", "divergences", "a", "a_sd"]


def test_posterior_predictions_have_a_row_for_each_draw(device, rng):
    table = pd.DataFrame(
        {"y": rng.normal(size=9), "x": rng.normal(size=9), "well": list("babbaabab")}
    )
    options = {"by": table["well"], "covariates": table, "device": device}
    prior = {"a": WIDE["a"], "sigma": WIDE["sigma"]}
    chains = infer.nuts(table["y"], line(b=2), prior, fixed="b", **options, **BRIEF)
    a, sigma = (
        np.moveaxis(own[1 * (table["well"] == "b")], 0, -1) for own in chains.draws.values()
    )
    curves = infer.predict(chains, **options).loc
    allclose(curves, a + 2 * table["x"].to_numpy())
    z = (infer.simulate(chains, rng=0, **options) - curves) / sigma
    assert z.shape == (2, 6, 9) and len(np.unique(z.round(9))) == z.size and 0.7 < z.std() < 1.3
    one = infer.predict(chains[0], covariates={"x": np.zeros((3, 4))}, device=device)
    assert one.loc.shape == (2, 6, 3, 4)


def test_chains_retreat_from_starts_that_are_not_finite(device):
    model = infer.Model(lambda p: dist.Normal(0, np.sqrt(p.v)), {"v": 1e-3})
    chains = infer.nuts(
        [np.nan, 1e-2], model, {"v": dist.Normal()}, **BRIEF | {"n_chains": 16}, device=device
    )
    assert (chains.draws["v"] > 0).all()


def test_ctrl_c_keeps_the_draws_so_far(device, monkeypatch):
    def advance(bar, steps=1):
        raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "advance", advance)
    model = infer.Model(lambda p: dist.Normal(p.mu, 1), {"mu": 0})
    options = BRIEF | {"n_draws": 10**5, "n_chains": 1, "device": device}
    draws = fit_so_far(infer.nuts, [1.0], model, {"mu": dist.Normal()}, **options).draws["mu"]
    assert np.isfinite(draws[0, 0]) and np.isnan(draws[0, -1])


REFUSED = {
    "prior has nothing for b, sigma": {"prior": {"a": dist.Normal()}},
    "strictly between -5 and 5": {"model": line(b=5)},
    "p has no 'x'": {"prior": WIDE | {"a": lambda p: dist.Normal(p.x)}},
    "or a function of p": {"prior": WIDE | {"a": dist.Normal}},
    "metric is 'full'": {"metric": "full"},
    "Unless keep_draws is False": {"y": np.ones((10**5, 2)), "n_draws": 10**7},
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments_are_named(message):
    arguments = {"y": [1.0, 3], "model": line(), "prior": WIDE, "covariates": {"x": [0, 1]}}
    with pytest.raises((ValueError, TypeError, AttributeError, MemoryError), match=message):
        infer.nuts(**arguments | REFUSED[message], device="cpu")


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_variational_fit_of_a_gaussian_posterior_is_exact(unit, device):
    arguments, mean, covariance = regression(unit)
    found = infer.variational(**arguments, n_samples=8, rng=0, device=device)
    x, scales = arguments["covariates"]["x"], arguments["prior"]["w"].scale
    evidence = stats.norm.logpdf(arguments["y"], x @ mean, unit).sum()
    evidence += (
        stats.norm.logpdf(mean, 0, scales).sum() + np.linalg.slogdet(2 * np.pi * covariance)[1] / 2
    )
    assert found.converged and found.elbo == pytest.approx(evidence, abs=1e-4)
    assert (abs(found.mean["w"] - mean) < 0.15 * found.sd["w"]).all()
    allclose(found.sd["w"], covariance.diagonal() ** 0.5, rtol=0.1)


@pytest.mark.filterwarnings("ignore:Pareto k")  # The logarithm of a gamma has a heavy left tail.
@pytest.mark.parametrize("options", [{}, {"covariance_type": "diag"}, {"n_components": 2}], ids=str)
def test_a_variational_fit_counts_the_bounds_jacobian(options, real_device):
    model = infer.Model(
        lambda p: (dist.Poisson(p.rate), dist.Binomial(50, p.p)), {"rate": 1, "p": 0.5}
    )
    y, prior = (
        np.array([[30, 10], [9, 40], [11, 30]]),
        {"rate": dist.Gamma(2), "p": dist.Beta(1, 1)},
    )
    found = infer.variational(y, model, prior, lengths=[1, 2], rng=0, device=real_device, **options)
    allclose(found.mean["rate"], [32 / 2, 22 / 3], rtol=0.03)
    allclose(found.mean["p"], [11 / 52, 71 / 102], rtol=0.03)
    assert found.elbo[0] == pytest.approx(stats.nbinom.logpmf(30, 2, 0.5) - np.log(51), abs=0.03)
    assert infer.simulate(found, n_rows=3, device=real_device).shape == (1000, 2, 3, 2)


@pytest.mark.filterwarnings("ignore:Pareto k")
@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_a_variational_fit_rejects_steps_beyond_the_models_edge(covariance_type, device):
    """The posterior is a normal about y, cut off at zero."""
    model = infer.Model(lambda p: dist.Normal(np.sqrt(p.v) ** 2, 1), {"v": 1})
    y, prior = np.array([2.0, 9.0]), {"v": dist.Normal(0, 1e4)}
    options = {"covariance_type": covariance_type, "n_samples": 16, "rng": 0, "device": device}
    found = infer.variational(y, model, prior, lengths=[1, 1], **options)
    exact = stats.truncnorm(-y, np.inf, y)
    assert found.converged.all() and found.draws["v"].min() > 0
    assert np.isnan(found.history[0, : found.n_iter[0]]).sum() > 10
    allclose(found.mean["v"], exact.mean(), atol=0.1)
    allclose(found.sd["v"], exact.std(), rtol=0.06)
    allclose(found.elbo, stats.norm.logcdf(y) + stats.norm.logpdf(0, 0, 1e4), atol=0.012)


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_a_variational_fit_backs_away_from_a_start_at_the_edge(covariance_type, device):
    model = infer.Model(lambda p: dist.Normal(np.sqrt(p.v) ** 2, 1), {"v": 1e-3})
    options = {"covariance_type": covariance_type, "n_samples": 8, "rng": 0, "device": device}
    found = infer.variational([8, 10], model, {"v": dist.Normal(0, 1e4)}, **options)
    assert found.converged and np.isnan(found.history[:20]).all()
    allclose([found.mean["v"], found.sd["v"]], [9, 0.5**0.5], atol=0.05)


@pytest.mark.parametrize(
    ("when", "y", "options"),
    [("After", [0.0] * 4, {"max_iter": 30}), pytest.param("In", [1.0], {}, marks=pytest.mark.long)],
    ids=["last draws", "steps"],
)
def test_a_variational_fit_says_where_it_left_the_models_range(device, when, y, options):
    model = infer.Model(lambda p: dist.Normal(0, np.sqrt(p.v)), {"v": 1})
    with pytest.raises(NumericalError, match=when + r" step .* not finite, as at \{'v': -"):
        infer.variational(y, model, {"v": dist.Normal()}, rng=0, device=device, **options)
