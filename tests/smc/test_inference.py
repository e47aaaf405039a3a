"""PMMH against posteriors on a grid, and IF2 against the exact maximum."""

import numpy as np
import pytest
from scipy import optimize, stats
from statsmodels.datasets import nile

from gpustats import ConvergenceWarning, NumericalError, NumericalWarning, smc
from gpustats._runtime.progress import Progress
from tests.interruption import fit_so_far
from tests.smc.problems import LEVEL, RANDOM_WALK, dry, exact_level

pytestmark = pytest.mark.filterwarnings("ignore:The chains have not mixed", "ignore:IF2 reached no")

SERIES = np.array([1.9, 2.6, 0.4, np.nan, -1.2, -0.3])
QUICK = {"n_chains": 8, "n_draws": 30, "n_warmup": 30, "n_particles": 32, "rng": 0}
WITHOUT_DATA = {"covariates": dry(1), "n_particles": 1, "rng": 0, "device": "cpu"}


@pytest.mark.long
def test_pmmh_agrees_with_a_grid(device):
    prior = {"memory": smc.Uniform(-1, 1), "process": smc.LogNormal(0, 0.7)}
    memory, process = np.meshgrid(np.linspace(-0.99, 0.99, 100), np.linspace(0.02, 8, 200))
    models = smc.LinearGaussian(memory[..., None, None], process[..., None, None] ** 2, 1, 1, 0, 0)
    exact = np.exp(smc.kalman_filter(SERIES, models).log_likelihood) * stats.lognorm(0.7).pdf(
        process
    )
    chains = smc.pmmh(
        SERIES.astype(np.float32),
        LEVEL.replace(memory=0),
        prior,
        **{"n_chains": 32, "n_draws": 300, "n_warmup": 100, "n_particles": 32, "rng": 0},
        covariates=dry(6),
        device=device,
    )
    for name, grid in ("memory", memory), ("process", process):
        mean = np.average(grid, weights=exact)
        deviation = np.average((grid - mean) ** 2, weights=exact) ** 0.5
        assert chains.draws[name].shape == (32, 300)
        assert chains.draws[name].mean() == pytest.approx(mean, abs=0.1 * deviation)
        assert chains.draws[name].std() == pytest.approx(deviation, rel=0.1)
    assert 0.12 < chains.acceptance_rate.mean() < 0.4


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (smc.Normal(1e4, 1e-3), stats.norm(1e4, 1e-3)),
        (smc.Gamma(0.7, 2), stats.gamma(0.7, scale=2)),
        (smc.Beta(0.8, 3), stats.beta(0.8, 3)),
        (smc.VonMises(1, 0.5), stats.vonmises(0.5, 1)),
        (smc.Poisson(2), stats.poisson(2)),
        (smc.Bernoulli(0.2), stats.bernoulli(0.2)),
    ],
)
def test_without_data_the_posterior_is_the_prior(ours, theirs):
    options = {"n_chains": 256, "n_draws": 200, "n_warmup": 200, "init": "prior"} | WITHOUT_DATA
    draws = smc.pmmh([np.nan], LEVEL, {"origin": ours}, **options).draws["origin"]
    cuts = theirs.ppf([0.05, 0.3, 0.5, 0.7, 0.95])
    np.testing.assert_allclose(
        (draws[..., None] <= cuts).mean(axis=(0, 1)), theirs.cdf(cuts), atol=0.025
    )
    assert theirs.support()[0] <= draws.min() and (np.diff(draws) != 0).mean() > 0.02


def test_the_proposal_learns_scales_and_correlation():
    covariance = np.array([[100, 0.099], [0.099, 1e-4]])
    prior = {("origin", "push"): smc.MultivariateNormal([20, 0], covariance)}
    chains = smc.pmmh([np.nan], LEVEL, prior, **WITHOUT_DATA)
    draws = np.array([chains.draws["origin"], chains.draws["push"]])
    np.testing.assert_allclose(np.cov(draws.reshape(2, -1)), covariance, rtol=0.1)
    assert (draws.mean(axis=2).std(axis=1) < 0.2 * draws.std(axis=(1, 2))).all()


def test_each_series_has_its_own_posterior(device):
    model, prior = LEVEL.replace(memory=0, process=0.1), {"push": smc.Normal(0, 10)}
    options = QUICK | {"n_warmup": 100, "n_draws": 50, "device": device}
    ragged = smc.pmmh(
        [3, 3, -2, -2, -2], model, prior, lengths=[2, 3], covariates={"rain": [1] * 5}, **options
    )
    even = smc.pmmh([[[3]] * 2, [[-2]] * 2], model, prior, covariates={"rain": [1, 1]}, **options)
    for chains in ragged, even:
        assert chains.draws["push"].mean(axis=(1, 2)) == pytest.approx([3, -2], abs=0.4)
        assert chains[1].draws["push"].shape == chains[1].log_likelihood.shape == (8, 50)


def test_proposals_that_give_nan_are_rejected_and_counted(device):
    with pytest.warns(NumericalWarning, match=r"NaN for \d+ proposals") as caught:
        chains = smc.pmmh(
            [0.1], LEVEL, {"noise": smc.Normal(0, 1)}, covariates=dry(1), device=device, **QUICK
        )
    assert (chains.draws["noise"] > 0).all() and f" {chains.n_failed.sum()} " in str(
        caught[0].message
    )


@pytest.mark.parametrize("lengths", [None, [1, 1]])
def test_noise_that_float32_rounds_away_is_said_aloud(device, lengths):
    series, model = np.float32([1e6, 1e6]), LEVEL.replace(origin=1e6, spread=1, process=0.01)
    options = {"covariates": dry(2), "lengths": lengths, "device": device}
    with pytest.warns(NumericalWarning, match="rounding to float32 swamps"):
        smc.pmmh(series, model, {"noise": smc.LogNormal(0, 0.1)}, **options, **QUICK)
    with pytest.warns(NumericalWarning, match="rounding to float32 swamps"):
        smc.if2(series, model, {"noise": (0, 9)}, max_iter=1, **options)


def test_chains_that_never_find_a_likelihood():
    with pytest.raises(NumericalError, match="no parameters with a finite likelihood"):
        smc.pmmh(
            [0],
            LEVEL.replace(noise=-1),
            {"push": smc.Normal()},
            covariates=dry(1),
            device="cpu",
            **QUICK,
        )


def test_chains_that_stick_are_said_aloud(rng):
    model, series = LEVEL.replace(noise=0.01), rng.standard_normal(10)
    options = QUICK | {"n_draws": 200, "n_warmup": 200, "n_particles": 2, "device": "cpu"}
    with pytest.warns(ConvergenceWarning, match="chains accepted under 1%"):
        smc.pmmh(series, model, {"push": smc.Normal()}, covariates=dry(10), **options)


MEAN_AND_NOISE = smc.Model(
    lambda rng, p: 0.0,
    lambda x, rng, p, t: x,
    lambda x, p, t: smc.Normal(p.mu, p.e),
    {"mu": 0, "e": 1},
)


def posterior_in(unit, shift=0.0, width=5, **options):
    """The chains, and their draws of mu in the units of the numbers here."""
    series = unit * (np.array([9, 11, 12, 8, 10, 13, 7, 10]) + shift)
    prior = {
        "mu": smc.Normal(unit * (10 + shift), unit * width),
        "e": smc.LogNormal(np.log(2 * unit), 1),
    }
    model = MEAN_AND_NOISE.replace(mu=unit * (8 + shift), e=2 * unit)
    chains = smc.pmmh(
        series, model, prior, **{"n_particles": 1, "rng": 0, "device": "cpu"} | options
    )
    return chains, chains.draws["mu"] / unit - shift


@pytest.mark.parametrize(("unit", "shift"), [(1e8, 0), (1e-8, 0), (1, 1e6)])
def test_the_chains_are_the_same_in_any_units(unit, shift):
    short = {"n_chains": 8, "n_draws": 30, "n_warmup": 100}
    found, expected = posterior_in(unit, shift, **short)[1], posterior_in(1, **short)[1]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("width", [5, 1e8])
def test_a_parameter_in_millions_gets_its_posterior_however_vague_its_prior(width):
    chains, draws = posterior_in(1e6, width=width)
    assert (draws.mean(), draws.std()) == pytest.approx((10, 0.81), abs=0.04)
    assert chains.r_hat["mu"] < 1.02 and min(chains.ess_bulk["e"], chains.ess_tail["e"]) > 3000


def test_chains_that_have_not_mixed_are_said_aloud():
    """The second series has two modes, and no chain crosses between them."""
    model = smc.Model(
        lambda rng, p: 0.0,
        lambda x, rng, p, t: x,
        lambda x, p, t: smc.Normal(p.mu**2, 1),
        {"mu": 0},
    )
    options = {"init": "prior", "n_particles": 1, "n_draws": 400, "rng": 0, "device": "cpu"}
    with pytest.warns(ConvergenceWarning, match="not mixed well in mu for member 1: R-hat reaches"):
        chains = smc.pmmh([[[0]], [[100]]], model, {"mu": smc.Normal(0, 10)}, **options)
    assert chains.r_hat["mu"][0] < 1.05 < 1.5 < chains[1].r_hat["mu"]


@pytest.fixture
def interrupt_after(monkeypatch):
    def arrange(count):
        ticks = iter(range(count - 1))

        def advance(self):
            if next(ticks, None) is None:
                raise KeyboardInterrupt

        monkeypatch.setattr(Progress, "advance", advance)

    return arrange


def test_interruptions_lose_nothing(interrupt_after):
    arguments, options = (
        (SERIES, LEVEL, {"push": smc.Normal()}),
        {"covariates": dry(6), "device": "cpu"},
    )
    whole = smc.pmmh(*arguments, **options, **QUICK)
    interrupt_after(37)
    part = fit_so_far(smc.pmmh, *arguments, **options, **QUICK)
    np.testing.assert_array_equal(part.draws["push"], whole.draws["push"][:, :7])
    interrupt_after(3)
    assert fit_so_far(smc.if2, SERIES, LEVEL, {"noise": (0, 9)}, **options).trace[
        "noise"
    ].shape == (3,)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"prior": {"mu": smc.Normal()}}, ValueError, "prior names 'mu'"),
        ({"prior": {}}, ValueError, "at least one parameter"),
        ({"prior": {"push": stats.norm()}}, TypeError, "such as smc.Normal"),
        ({"prior": {"push": smc.Normal([0, 1])}}, ValueError, "one distribution of a number"),
        ({"prior": {"push": smc.Gamma(2)}}, ValueError, "push=0, which is not inside"),
        ({"model": RANDOM_WALK}, TypeError, "parameters have names"),
        ({"observations": [np.inf]}, ValueError, "is inf"),
    ],
)
def test_bad_arguments_of_pmmh(change, error, message):
    given = {"observations": [0], "model": LEVEL, "prior": {"push": smc.Normal()}}
    with pytest.raises(error, match=message):
        smc.pmmh(**given | change, **WITHOUT_DATA)


@pytest.mark.long
def test_if2_finds_the_maximum(device):
    """One parameter with two bounds, one with one, and one that only the initial state uses."""
    truth, rain = LEVEL.replace(memory=0.8, process=0.7, origin=6, noise=0.5), np.zeros(20)
    series = smc.simulate(truth, 20, covariates=dry(20), rng=0, device="cpu").observations[:, 0]
    bounds = {"memory": (-1, 1), "process": (0, np.inf), "origin": (-np.inf, np.inf)}

    def exact(values):
        return exact_level(series, rain, truth.replace(**dict(zip(bounds, values, strict=True))))[0]

    best = optimize.minimize(lambda values: -exact(values), [0.8, 0.7, 6], method="Nelder-Mead")
    starts = truth.replace(memory=[0, 0.95], process=[2, 0.4], origin=[4, 10])
    options = {"max_iter": 80, "n_particles": 1024, "rng": 0, "device": device}
    options["step_size"] = {"memory": 0.05, "process": 0.05, "origin": 0.2}
    found = smc.if2(series.astype(np.float32), starts, bounds, covariates=dry(20), **options)
    for member in found:
        reached = exact([member.model.parameters[name] for name in bounds])
        assert reached > -best.fun - 0.3 and member.log_likelihood == pytest.approx(
            reached, abs=0.6
        )
        assert member.converged
        assert exact([member.trace[name][-1] for name in bounds]) > -best.fun - 0.3
        assert member.model.parameters["noise"] == 0.5
        assert member.history[-10:].mean() == pytest.approx(reached, abs=1)


@pytest.mark.long
def test_if2_on_a_ragged_batch_of_epidemics():
    truth = smc.sir(2000, beta=[1.2, 2.5], initially_infected=20, size=200)
    counts = smc.simulate(truth, 8, rng=0, device="cpu").observations
    options = {"max_iter": 15, "n_particles": 200, "step_size": 0.1, "rng": 0, "device": "cpu"}
    series = np.concatenate([counts[0], counts[1, :5]])
    found = smc.if2(
        series, truth.replace(beta=1.8), {"beta": (0, np.inf)}, lengths=[8, 5], **options
    )
    assert found.model.parameters["beta"] == pytest.approx([1.2, 2.5], rel=0.15)


NILE = smc.Model(
    lambda rng, p: rng.normal(0, p.process / np.sqrt(1 - p.memory**2)),
    lambda x, rng, p, t: rng.normal(p.memory * x, p.process),
    lambda x, p, t: smc.Normal(p.mu + x, p.noise),
    {"mu": 0, "memory": 0.5, "process": 1, "noise": 1},
)


def search_of_the_nile(unit=1, shift=0, **options):
    """The result from two starts, and each estimate's exact log-likelihood, at most -637.04."""
    flows = nile.load().data["volume"].to_numpy()
    starts = NILE.replace(
        mu=unit * (np.array([700, 1100]) + shift), process=100 * unit, noise=100 * unit
    )
    bounds = {
        "mu": (-np.inf, np.inf),
        "memory": (-1, 1),
        "process": (0, np.inf),
        "noise": (0, np.inf),
    }
    found = smc.if2(unit * (flows + shift), starts, bounds, rng=0, **options)
    p = {name: value[:, None, None] for name, value in found.model.parameters.items()}
    process, noise = (p["process"] / unit) ** 2, (p["noise"] / unit) ** 2
    models = smc.LinearGaussian(p["memory"], process, 1, noise, 0, process / (1 - p["memory"] ** 2))
    return found, smc.kalman_filter(
        flows[:, None] - (p["mu"] / unit - shift), models
    ).log_likelihood


@pytest.mark.gpu
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("unit", "shift"), [(1, 0), (1e8, 0), (1e-8, 0), (1, 1e8), (1, -900)])
def test_if2_fits_the_nile_by_default(unit, shift):
    found, reached = search_of_the_nile(unit, shift)
    assert found.converged.all() and (reached > -638.04).all()


@pytest.mark.long
@pytest.mark.parametrize(("unit", "shift"), [(1e8, 0), (1e-8, 1e6)])
def test_the_walk_of_an_unbounded_parameter_follows_its_units(unit, shift):
    found, reached = search_of_the_nile(unit, shift, max_iter=20, n_particles=256, device="cpu")
    assert found.trace["mu"][:, -1] / unit - shift == pytest.approx([921, 921], abs=70)
    assert (reached > -638.04).all()


@pytest.mark.long
def test_steps_that_are_far_too_short_are_made_up_for_or_said_aloud():
    options = {"max_iter": 2, "step_size": 0.02, "device": "cpu"}
    found, reached = search_of_the_nile(n_particles=256, **options)
    assert found.trace["mu"][:, -1] == pytest.approx([700, 1100], abs=5)
    assert found.converged.all() and (reached > -638.04).all()
    with pytest.warns(ConvergenceWarning, match="IF2 reached no maximum .* for members 0, 1"):
        assert not search_of_the_nile(n_particles=4, **options)[0].converged.any()


def test_a_parameter_whose_step_is_zero_stays(device):
    bounds, steps = {"mu": (-np.inf, np.inf), "e": (0, np.inf)}, {"mu": 0.1, "e": 0}
    options = {"max_iter": 2, "n_particles": 32, "rng": 0, "device": device}
    found = smc.if2([3, 5, 10], MEAN_AND_NOISE, bounds, step_size=steps, **options)
    assert found.converged and found.model.parameters == pytest.approx({"mu": 6, "e": 1})


def test_a_member_of_if2_that_fails_keeps_its_start():
    options = {"covariates": dry(1), "max_iter": 2, "device": "cpu"}
    with pytest.warns(NumericalWarning, match="gave NaN.* for member 1"):
        found = smc.if2([0], LEVEL.replace(noise=[1, -1]), {"memory": (-np.inf, 2)}, **options)
    assert np.isnan(found.log_likelihood).tolist() == [False, True]
    assert found.model.parameters["memory"] == pytest.approx([1, 1], abs=0.05)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bounds": {"mu": (0, 1)}}, "bounds names 'mu'"),
        ({"bounds": {"noise": (0, None)}}, "np.inf for none"),
        ({"bounds": {"noise": (0, 1)}}, "noise is 1.0; the search must start strictly between"),
        ({"step_size": {"push": 1}}, "step_size names"),
    ],
)
def test_bad_arguments_of_if2(change, message):
    with pytest.raises(ValueError, match=message):
        smc.if2([0], LEVEL, **{"bounds": {"noise": (0, 2)}} | change, **WITHOUT_DATA)
