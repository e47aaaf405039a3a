"""What default fits find: published values, the truth's likelihood, and the same in any units."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats
from scipy.spatial.transform import Rotation
from sklearn.datasets import load_iris

from gpustats import distributions as dist
from gpustats import hmm, mixture
from gpustats._latent import eigenmodels
from gpustats._runtime.errors import NumericalWarning
from tests.fitting.data import federal_funds
from tests.latent import problems
from tests.latent.problems import CASES, chained, mixed


def test_iris_under_vev_is_mclusts(device):
    fit = mixture.fit(load_iris().data, 2, covariance_type="VEV", rng=0, device=device)
    assert fit.converged and fit.model.n_parameters == 26
    assert_allclose(fit.log_likelihood, -215.726, atol=1e-3)
    assert fit.model.means[0, 0] < fit.model.means[1, 0]


def test_latent_classes_are_polcas(device):
    counts = [42, 23, 6, 25, 6, 24, 7, 38, 1, 4, 1, 6, 2, 9, 2, 20]
    patterns = np.arange(16)[:, None] >> np.arange(4)[::-1] & 1
    for x, weights in (patterns.repeat(counts, 0), None), (patterns, counts):
        fit = mixture.fit(
            x, 2, component=dist.Bernoulli, sample_weight=weights, rng=0, device=device
        )
        assert_allclose(fit.log_likelihood, -504.4677, atol=1e-4)
    assert fit.model.parameters["p"].shape == (2, 4)


def test_stack_loss_under_a_t_is_that_of_mass(device):
    x = sm.datasets.stackloss.load_pandas().data.to_numpy()[:, [1, 2, 3, 0]]
    fit = mixture.fit(x, 1, component=dist.MultivariateT.given(df=5), device=device)
    assert_allclose(fit.model.component.loc, [[58.952, 20.788, 86.053, 16.070]], atol=1e-3)
    assert fit.model.component.df == 5 and fit.model.n_parameters == 14


def test_the_federal_funds_switching_regression_is_statas(device):
    y = federal_funds()
    fit = hmm.fit(
        y[1:],
        2,
        covariance_type="tied",
        predictors=y[:-1],
        initial="stationary",
        rng=0,
        device=device,
    )
    assert_allclose(fit.log_likelihood, -264.71069, atol=1e-4)
    assert_allclose(fit.model.initial, hmm.stationary_distribution(fit.model))
    assert fit.model.n_parameters == 7


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [name for name in CASES if name != "symbol glm"]
)  # That one separates.
def test_a_default_mixture_is_no_worse_than_the_truth(name, real_device, rng):
    model, x, own = mixed(name, rng, 900, name in ("tracks", "lines"), gaps=0.03)
    fit = mixture.fit(x, 3, component=CASES[name].family, **own, rng=0, device=real_device)
    from_truth = mixture.fit(x, 3, init=model, **own, device=real_device)
    assert (
        fit.converged and fit.log_likelihood > mixture.logpdf(x, model, **own, device="cpu").sum()
    )
    assert fit.log_likelihood > from_truth.log_likelihood - 0.1
    assert_allclose(mixture.logpdf(x, fit.model, **own, device="cpu").sum(), fit.log_likelihood)
    assert (np.diff(from_truth.history) > -1e-8).all()


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["tracks", "lines", "binomial glm", "heavy", "items", "symbol glm"]
)
def test_a_default_chain_is_no_worse_than_the_truth(name, real_device, rng):
    model, x, own = chained(name, rng, 250, name == "tracks", gaps=0.03, size=(3,))
    fit = hmm.fit(x, 3, emission=CASES[name].family, **own, rng=0, device=real_device)
    assert fit.converged
    assert (
        fit.log_likelihood
        > hmm.fit(x, 3, init=model, **own, device=real_device).log_likelihood - 0.1
    )
    assert_allclose(hmm.log_likelihood(x, fit.model, **own, device="cpu").sum(), fit.log_likelihood)


@pytest.mark.parametrize("name", ["gamma", "t", "gumbel", "lines", "heavy planes"])
@pytest.mark.parametrize("unit", [1e-9, 1e12])
def test_units_do_not_matter(name, unit, rng, small_races):
    _, x, own = mixed(name, rng, 500, True, gaps=0)
    options = {"component": CASES[name].family, "rng": 0, "device": "cpu"}
    expected = mixture.fit(x, 3, **own, **options)
    shift = 0 if name == "gamma" else 1e5 * unit
    found = mixture.fit(
        x * unit + shift, 3, **{k: 1.7e9 + 1e3 * v for k, v in own.items()}, **options
    )
    assert found.converged and not found.collinear
    assert_allclose(
        found.log_likelihood + x.size * np.log(unit), expected.log_likelihood, atol=1e-3
    )


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("poisson glm", sm.families.Poisson()),
        ("binomial glm", sm.families.Binomial()),
        ("gamma glm", sm.families.Gamma(sm.families.links.Log())),
    ],
    ids=["poisson", "binomial", "gamma"],
)
def test_one_component_is_a_glm(name, family, device, rng):
    _, x, own = mixed(name, rng, 200, gaps=0)
    fit = mixture.fit(x, 1, component=CASES[name].family, **own, device=device)
    y = np.c_[x, own["trials"] - x[:, 0]] if "trials" in own else x
    expected = sm.GLM(y, sm.add_constant(own["predictors"]), family, offset=own.get("offset")).fit()
    assert_allclose(fit.model.component.coefficients[0], expected.params, atol=1e-4)
    if name != "gamma glm":
        assert_allclose(fit.standard_errors()["coefficients"][0], expected.bse, 1e-4)


def constrained(name, free, n_classes, n_dims):
    """Covariances of that model, from any numbers."""
    take = iter(free).__next__

    def copies(letter, make, identity):
        first = identity if letter == "I" else make()
        return [first] + [make() if letter == "V" else first for _ in range(n_classes - 1)]

    def shape():
        logs = np.array([take() for _ in range(n_dims - 1)])
        return np.exp(np.append(logs, -logs.sum()))

    def turn():
        return (
            stats.special_ortho_group.rvs(3, random_state=0)
            @ Rotation.from_rotvec([take() for _ in range(3)]).as_matrix()
        )

    each = zip(
        copies(name[0], lambda: np.exp(take()), 1),
        copies(name[1], shape, np.ones(n_dims)),
        copies(name[2], turn, np.eye(n_dims)),
        strict=True,
    )
    return np.array([volume * (axes * own) @ axes.T for volume, own, axes in each])


@pytest.mark.parametrize("name", [*eigenmodels.USUAL, *eigenmodels.OTHERS])
def test_each_covariance_model_is_a_general_optimisers(name, rng):
    """The clusters are so far apart that the labels are known."""
    roots = np.diag([3, 1, 0.4]) + 0.4 * rng.normal(size=(2, 3, 3))
    parts = [
        rng.normal(size=(n, 3)) @ own * (1 + k) + 1000 * k
        for k, (n, own) in enumerate(zip((40, 70), roots, strict=True))
    ]
    fit = mixture.fit(np.vstack(parts), 2, covariance_type=name, n_init=1, rng=0, device="cpu")

    def loss(free):
        each = zip(parts, constrained(name, free, 2, 3), strict=True)
        return -sum(
            (stats.multivariate_normal.logpdf(x, x.mean(0), own, True) + np.log(len(x) / 110)).sum()
            for x, own in each
        )

    count = eigenmodels.n_parameters(name, 2, 3)
    best = min(
        optimize.minimize(loss, 0.3 * rng.normal(size=count)).fun
        for _ in range(1 + 2 * (name[2] != "I"))
    )
    assert fit.model.n_parameters == 7 + count
    assert_allclose(fit.log_likelihood, -best, atol=1e-4)


@pytest.mark.parametrize(("name", "best"), [("EVV", -205.5359), ("VEE", -237.5602)])
def test_a_model_that_no_units_can_change_has_one_maximum(real_device, name, best):
    """Those are the maxima in centimetres."""
    units = np.array([1e4, 1e-7, 1, 1e8])
    fit = mixture.fit(load_iris().data * units, 3, covariance_type=name, rng=0, device=real_device)
    assert fit.converged
    assert_allclose(fit.log_likelihood + 150 * np.log(units).sum(), best, atol=1e-4)


@pytest.mark.long
def test_heavy_tails_keep_a_small_population_and_bic_finds_the_count(real_device, rng):
    centres = np.array([[0, 0, 0], [9, 0, 2], [0, 10, -3], [8, 9, 7], [-7, -6, 9]])
    model = mixture.Model([0.4, 0.3, 0.19, 0.1, 0.01], dist.MultivariateT(4, centres, np.eye(3)))
    x = mixture.sample(model, 12_000, rng=rng).x
    found = mixture.select(
        x,
        [4, 5, 6],
        component=dist.MultivariateT,
        covariance_type="full",
        rng=0,
        device=real_device,
    )
    assert found.best.model.n_components == 5
    assert_allclose(found.best.model.component.loc[0], centres[-1], atol=0.4)


def test_a_background_takes_the_outliers(device, rng):
    x = np.vstack(
        [rng.normal(size=(150, 2)), rng.normal(6, 1, (100, 2)), rng.uniform(-30, 30, (30, 2))]
    )
    fit = mixture.fit(x, 2, background=True, rng=0, device=device)
    assert_allclose(fit.model.means, [[0, 0], [6, 6]], atol=0.3)
    assert_allclose(fit.model.weights, [150 / 280, 100 / 280, 30 / 280], atol=0.02)
    assert_array_equal([fit.model.background.low, fit.model.background.high], [x.min(0), x.max(0)])


def test_deconvolution_finds_the_true_spread(device, rng):
    noise = rng.uniform(0.2, 2, (1500, 1))
    x = rng.normal(8 * rng.integers(0, 2, (1500, 1)), np.sqrt(0.5 + noise))
    fit = mixture.fit(x, 2, point_noise=noise, n_init=1, rng=0, device=device)
    errors = fit.standard_errors()["covariances"]
    assert type(fit.model) is mixture.Model
    assert (abs(fit.model.covariances - 0.5) < 3 * errors).all() and (errors < 0.1).all()


@pytest.mark.parametrize("kind", ["diag", "full", "tied", "spherical"])
def test_adapting_a_background_model(kind, device, rng):
    """The means move as in Reynolds, Quatieri and Dunn (2000)."""
    x = mixture.sample(
        mixture.Model(problems.WEIGHTS, problems.CENTRES, problems.MATRICES),
        300,
        rng=rng,
        device="cpu",
    ).x
    world = mixture.fit(x, 3, covariance_type=kind, n_init=1, rng=0, device="cpu").model
    speakers = x.reshape(3, 100, 3) + 0.5
    options = {
        "prior": mixture.Prior(means=world.means, means_weight=16),
        "fixed": ["weights", "covariances"],
    }
    shares = mixture.responsibilities(speakers, world, device="cpu")
    expected = (shares.mT @ speakers + 16 * world.means) / (shares.sum(axis=1)[..., None] + 16)
    steps = (
        mixture.em_step(speakers, world, **options, device=device).model,
        mixture.update(mixture.statistics(speakers, world, device=device), **options),
        mixture.fit(speakers, 3, init=world, max_iter=1, tol=0, **options, device=device).model,
    )
    for found in steps:
        assert_allclose(found.means, expected)
        assert_allclose(found.covariances[1], world.covariances)
        assert_allclose(found.weights[1], world.weights)
    prior = mixture.Prior(weights=3, scatter=2, scatter_weight=5, means=1, means_weight=0.5)
    fit = mixture.fit(x, 3, init=world, prior=prior, device=device)
    again = mixture.em_step(x, fit.model, prior=prior, device="cpu").model
    assert_allclose(again.covariances, fit.model.covariances, 1e-3, 1e-4)


def test_weights_can_be_held_equal(rng, small_races):
    _, x, _ = mixed("poisson", rng, 300)
    fit = mixture.fit(x, 3, component=dist.Poisson, fixed="weights", rng=0, device="cpu")
    assert_allclose(fit.model.weights, 1 / 3)


def test_members_are_fitted_alone_and_fail_alone(device, rng):
    _, x, _ = mixed("gamma", rng, 400, gaps=0)
    x[300:320] = np.nan
    options = {"component": dist.Gamma, "rng": 0, "device": device}
    with pytest.warns(NumericalWarning, match="too few rows.*members 1, 3, 4"):
        fits = mixture.fit(x, 2, lengths=[150, 1, 149, 20, 0, 80], **options)
    assert_array_equal(fits.model.failed, [0, 1, 0, 1, 1, 0])
    assert_allclose(
        fits.log_likelihood[2], mixture.fit(x[151:300], 2, **options).log_likelihood, atol=1e-4
    )
    found = mixture.logpdf(x[:5], fits.model, device=device)
    assert_array_equal(np.isnan(found).all(axis=1), fits.model.failed)
    assert_array_equal(fits.standard_errors().reasons["shape"][:, 0] == "failed", fits.model.failed)


def test_collinear_and_separating_predictors_are_reported_for_their_member(device, rng):
    z = rng.normal(size=(4, 120, 2))
    y = 1.0 * (rng.random((4, 120, 1)) < special.expit(z[..., :1]))
    z[1, :, 1], z[2, :, 1], y[3] = 3 * z[1, :, 0] - 1, 2020, z[3, :, :1] > 0.2
    with pytest.warns(NumericalWarning) as caught:
        fits = mixture.fit(y, 1, component=dist.Bernoulli, predictors=z, device=device)
    assert [
        "collinear for members 1, 2" in str(w.message) or "perfectly for member 3" in str(w.message)
        for w in caught
    ] == [True] * 2
    assert_array_equal([fits.collinear, fits.separated], [[0, 1, 1, 0], [0, 0, 0, 1]])
    alone = sm.Logit(y[1], sm.add_constant(z[1, :, 0])).fit(disp=0)
    assert_allclose(fits.model.component.coefficients[1, 0], [*alone.params, 0], atol=1e-4)
    with pytest.warns(NumericalWarning, match="cannot identify"):
        reasons = fits.standard_errors().reasons["coefficients"][:, 0]
    lost = "not identified"
    assert reasons[:3].tolist() == [[""] * 3, [lost] * 3, [lost, "", lost]]
    assert (reasons[3] != "").all()


@pytest.mark.parametrize("deviation", [1e-3, 1e-7, 0])
def test_a_narrow_gamma_is_reached_or_said_to_collapse(deviation, device, rng):
    x = 5 + deviation * rng.normal(size=100)
    if not deviation:
        with pytest.warns(NumericalWarning, match="have collapsed"):
            mixture.fit(x, 1, component=dist.Gamma, device=device)
        return
    fit = mixture.fit(x, 1, component=dist.Gamma, device=device)
    assert_allclose(fit.log_likelihood, stats.norm.logpdf(x, x.mean(), x.std()).sum(), atol=0.02)


@pytest.mark.parametrize("weight", [1e-200, 1e100])
def test_the_scale_of_the_weights_does_not_matter(weight, rng, small_races):
    _, x, _ = mixed("gamma", rng, 200)
    options = {"component": dist.Gamma, "rng": 0, "device": "cpu"}
    found = mixture.fit(x, 2, sample_weight=np.full(200, weight), **options)
    assert_allclose(found.log_likelihood / weight, mixture.fit(x, 2, **options).log_likelihood)


def test_a_component_on_repeated_values_is_reported_and_never_wins(rng, small_races):
    x = np.r_[rng.gamma(3, 1, 200), rng.gamma(40, 0.5, 200), [7.0] * 4]
    options = {"component": dist.Normal, "device": "cpu"}
    start = mixture.Model([0.49, 0.02, 0.49], dist.Normal([3, 7, 20], [2, 1e-3, 3]))
    with pytest.warns(NumericalWarning, match=r"components \[1\] have collapsed"):
        fit = mixture.fit(x, 3, init=start, **options)
    assert np.isfinite(fit.log_likelihood)
    assert not mixture.fit(x, 3, rng=0, **options).degenerate


@pytest.mark.long
def test_a_long_chain_races_on_windows(real_device, rng):
    model, x, own = chained("tracks", rng, 12_000, True)
    fit = hmm.fit(x, 3, emission=CASES["tracks"].family, **own, rng=0, device=real_device)
    assert fit.converged and fit.log_likelihood > hmm.log_likelihood(x, model, **own, device="cpu")


def test_selecting_states_for_each_sequence(rng, small_races):
    rates = np.array([[3, 3], [2, 20], [1, 30]])[..., None]
    x = hmm.simulate(
        hmm.Model([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], hmm.Poisson(rates)), 150, rng=rng
    ).observations
    found = [
        hmm.select(x, [1, 2, 3], emission=kind, shared=False, rng=0, device="cpu")
        for kind in (hmm.Poisson, dist.Poisson)
    ]
    assert_allclose(found[0].bic[:, :2].min(axis=1), found[1].bic[:, :2].min(axis=1), atol=1e-3)
    for own in found:
        assert_array_equal(own.winners["n_states"], [1, 2, 2])
        assert_allclose(
            hmm.log_likelihood(x, own.best.model, device="cpu"), own.winners["log_likelihood"]
        )


def test_selecting_among_usual_and_mclusts_types(rng, small_races):
    x = rng.normal(size=(2, 200, 2)) * [[[1, 1]], [[3, 0.3]]] + [[[0]], [[20]]] * rng.integers(
        0, 2, (2, 200, 1)
    )
    found = mixture.select(x, [1, 2], covariance_type=["VII", "EEI", "full"], rng=0, device="cpu")
    assert found.winners["covariance_type"].tolist() == ["spherical", "EEI"]
    assert_allclose(
        mixture.logpdf(x, found.best.model, device="cpu").sum(axis=1),
        found.winners["log_likelihood"],
    )
