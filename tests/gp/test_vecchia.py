"""Vecchia's approximation, against its definition and against the exact GP."""

import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import cdist

import gpustats
from gpustats import gp
from gpustats.gp._vecchia import neighbours
from tests.gp.problems import Oracle, assert_near, flat, matrix, slope

COVARIANCE = gp.Matern(0.3, 1.5)


def field(rng, count, covariance=COVARIANCE, noise=0.02):
    x = rng.uniform(size=(count, 2))
    return x, np.linalg.cholesky(matrix(covariance, x) + noise * np.eye(count)) @ rng.normal(
        size=count
    )


@pytest.mark.parametrize("kind", ["scattered", "clustered", "repeated"])
def test_each_point_has_the_nearest_of_those_before_it(rng, kind):
    x = rng.normal(size=(900, 2))
    x = {
        "scattered": x,
        "clustered": x * np.geomspace(1, 1e-6, 900)[:, None],
        "repeated": x.round(),
    }[kind]
    found, distances = neighbours.earlier(x, 7), cdist(x, x)[8:]
    assert (found < np.arange(8, 900)[:, None]).all() and (np.diff(np.sort(found)) > 0).all()
    distances[np.arange(900) >= np.arange(8, 900)[:, None]] = np.inf
    assert np.allclose(np.take_along_axis(distances, found, 1), np.sort(distances)[:, :7], 1e-12, 0)


def test_the_likelihood_is_a_product_of_conditionals(device, rng):
    x, y = field(rng, 60)
    order, total = neighbours.shuffled(x, y), 0
    for count, point in enumerate(order):
        near = order[:count][cdist(x[[point]], x[order[:count]])[0].argsort()[:4]]
        mean, variance = (
            Oracle(x[near], y[near], COVARIANCE, 0.02).predict(x[[point]])
            if count
            else ([0], [1.5])
        )
        total += stats.norm.logpdf(y[point], mean[0], (variance[0] + 0.02) ** 0.5)
    options = {"noise": 0.02, "solver": "vecchia", "n_neighbours": 4, "device": device}
    value, gradient = gp.log_marginal_likelihood_and_gradient(x, y, COVARIANCE, **options)
    assert_near(value, total)
    by_scale = slope(
        lambda h: gp.log_marginal_likelihood(x, y, gp.Matern(0.3 * np.exp(h), 1.5), **options)
    )
    assert_near(gradient["lengthscale"], [by_scale], 1e-7)
    turn = rng.permutation(60)
    assert_near(gp.log_marginal_likelihood(x[turn], y[turn], COVARIANCE, **options), total)


def test_with_every_neighbour_it_is_exact(device, rng):
    x, y, lengths = rng.uniform(size=(45, 2)), rng.normal(size=(45, 2)), [25, 0, 1, 19]
    y[rng.random(y.shape) < 0.1] = np.nan
    options = {
        "noise": 0.1,
        "point_noise": rng.uniform(0, 0.1, y.shape),
        "mean": 0.2,
        "lengths": lengths,
    }
    own, x_new = options | {"solver": "vecchia", "n_neighbours": 25, "device": device}, x[:6] + 0.1
    found, expected = (
        gp.condition(x, y, COVARIANCE, **each) for each in (own, options | {"device": "cpu"})
    )
    assert_near(found.predict(x_new), expected.predict(x_new))
    assert_near(found.leave_one_out(), expected.leave_one_out())
    found, expected = (
        gp.log_marginal_likelihood_and_gradient(x, y, COVARIANCE, **each)
        for each in (own, options | {"device": "cpu"})
    )
    assert_near(flat(found), flat(expected))


def test_predictions_are_from_the_nearest_in_length_scales(device, rng):
    covariance, (x, y), x_new = gp.Matern([0.1, 0.67]), field(rng, 80), rng.uniform(size=(3, 2))
    found = gp.predict(
        x, y, x_new, covariance, noise=0.02, solver="vecchia", n_neighbours=6, device=device
    )
    for i, near in enumerate(cdist(x_new * [6.7, 1], x * [6.7, 1]).argsort()[:, :6]):
        assert_near(
            np.array(found)[:, [i]], Oracle(x[near], y[near], covariance, 0.02).predict(x_new[[i]])
        )


@pytest.mark.parametrize(
    "covariance_in",
    [
        lambda units: gp.Matern([0.1, 0.5] * units),
        lambda units: gp.Matern(0.1 * units[0], columns=0) * gp.RBF(0.5 * units[1], columns=1),
    ],
)
def test_the_columns_units_change_no_neighbour(rng, covariance_in):
    (x, y), x_new = field(rng, 300), rng.uniform(size=(20, 2))

    def answers(*units):
        options = {"noise": 0.02, "solver": "vecchia", "n_neighbours": 5, "device": "cpu"}
        posterior = gp.condition(x * units, y, covariance_in(np.array(units)), **options)
        return np.r_[posterior.log_marginal_likelihood, *posterior.predict(x_new * units)]

    for units in (1, 1.2), (3e-7, 1609.344):
        assert_near(answers(*units), answers(1, 1))


@pytest.mark.long
def test_a_fit_is_near_the_exact_one_whatever_the_columns_units(rng):
    (x, y), options = field(rng, 800, gp.Matern([0.1, 0.5])), {"progress": False, "device": "cpu"}
    x, covariance = x * [1e-3, 1e4] + [0, 5e6], gp.Matern([1.0, 1.0])
    fit = gp.fit(x, y, covariance, solver="vecchia", n_neighbours=15, **options)
    at_ours = gp.log_marginal_likelihood(
        x, y, fit.covariance, noise=fit.noise, mean=fit.mean, device="cpu"
    )
    assert (
        fit.converged
        and at_ours > gp.fit(x, y, covariance, **options).log_marginal_likelihood - 0.5
    )
    assert_near(fit.posterior.log_marginal_likelihood, fit.log_marginal_likelihood)


def test_a_batch_is_fitted_member_by_member(device, rng):
    x, y = map(np.stack, zip(field(rng, 40), field(rng, 40), strict=True))
    options = {"solver": "vecchia", "n_neighbours": 5, "n_init": 2, "progress": False}
    fit = gp.fit(x, y, gp.Matern(), **options, device=device)
    alone = gp.fit(x[1], y[1], gp.Matern(), **options, device="cpu")
    assert fit.converged.all()
    assert_near(fit.log_marginal_likelihood[1], alone.log_marginal_likelihood, 1e-6)


def test_all_of_a_members_sets_take_the_same_jitter(rng):
    x, y = field(rng, 30)
    x[7], y[7], options = x[3], y[3], {"solver": "vecchia", "n_neighbours": 5, "device": "cpu"}
    with pytest.warns(gpustats.NumericalWarning, match="jitter of up to 1e-10.*Rows 3, 7"):
        value, gradient = gp.log_marginal_likelihood_and_gradient(
            x, y, COVARIANCE, noise=0, **options
        )
    same = gp.log_marginal_likelihood_and_gradient(x, y, COVARIANCE, noise=1.5e-10, **options)
    assert_near(value, same.value)
    assert_near(gradient["variance"], same.gradient["variance"] + same.gradient["noise"])


def test_with_no_points_it_gives_the_prior(device):
    found = gp.predict(np.zeros((0, 2)), [], [[0, 1]], COVARIANCE, solver="vecchia", device=device)
    assert_near(found, [[0], [1.5]])


@pytest.mark.long
def test_starts_race_on_some_of_a_large_maps_sets(rng):
    x = rng.uniform(size=(2500, 2))
    y, options = np.sin(9 * x).sum(axis=1) + 0.1 * rng.normal(size=2500), {"progress": False}
    fit = gp.fit(x, y, gp.Matern(), solver="vecchia", n_neighbours=6, device="cpu", **options)
    assert fit.converged and fit.noise == pytest.approx(0.01, rel=0.15)


def test_it_is_named_where_a_matrix_cannot_fit_and_never_chosen():
    x = np.broadcast_to([0.0, 1.0], (10**6, 2))
    with pytest.raises(MemoryError, match="solver='vecchia'"):
        gp.log_marginal_likelihood(x, x[:, 0], COVARIANCE, device="cpu")
    with pytest.raises(ValueError, match="n_neighbours is for solver='vecchia'"):
        gp.condition(x[:2], [0, 1], COVARIANCE, n_neighbours=3)
    with pytest.raises(ValueError, match="gives no functions"):
        gp.condition(x[:2], [0, 1], COVARIANCE, solver="vecchia", device="cpu").sample(x[:2])
