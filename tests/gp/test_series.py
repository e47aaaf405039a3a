"""The solver for one column, against whole matrices, celerite2 and mpmath."""

import math

import mpmath
import numpy as np
import pytest

import gpustats
from gpustats import gp
from gpustats.gp import _solvers
from gpustats.gp._series.posterior import SeriesGP
from tests.gp.problems import Oracle, assert_near, flat, matrix

COVARIANCES = {
    "matern3": gp.Matern(1.3, 0.7),
    "sum": gp.Matern(2, 0.5, nu=2.5) + gp.Oscillator(1.7, 0.8, quality=4) + gp.White(0.05),
    "product": (gp.Matern(9, 2, nu=0.5) + gp.Linear(20, 0.3)) * gp.Oscillator(3, quality=0.3) + 0.4,
}
DENSE = {"solver": "cusolver", "device": "cpu"}


@pytest.fixture(params=COVARIANCES)
def covariance(request):
    return COVARIANCES[request.param]


def survey(rng, lengths):
    """Unsorted and repeated times, gaps and error bars."""
    x = rng.uniform(0, 30, sum(lengths)).round(1)
    y = np.where(rng.random(len(x)) < 0.1, np.nan, 2 + np.sin(x) + 0.3 * rng.normal(size=len(x)))
    options = {"noise": 0.02, "point_noise": rng.uniform(0, 0.1, len(x)), "mean": 1.5}
    return x, y, options | {"lengths": lengths}


@pytest.mark.parametrize("lengths", [[40, 0, 1, 25], [700, 3]], ids=["whole", "cut"])
def test_the_likelihood_and_its_gradient_are_the_dense_ones(device, rng, covariance, lengths):
    x, y, options = survey(rng, lengths)
    expected = gp.log_marginal_likelihood_and_gradient(x, y, covariance, **options, **DENSE)
    options |= {"solver": "series", "device": device}
    assert_near(
        flat(gp.log_marginal_likelihood_and_gradient(x, y, covariance, **options)), flat(expected)
    )
    assert_near(gp.log_marginal_likelihood(x, y, covariance, **options), expected.value)


def test_answers_are_the_oracles(device, rng, covariance):
    x, y, options = survey(rng, [45])
    del options["lengths"]
    x_new = np.r_[-3, x[:3], rng.uniform(0, 35, 9)]
    posterior = gp.condition(x, y, covariance, **options, solver="series", device=device)
    oracle, dense = (
        Oracle(x, y, covariance, **options),
        gp.condition(x, y, covariance, **options, **DENSE),
    )
    assert_near(posterior.log_marginal_likelihood, oracle.total)
    assert_near(posterior.predict(x_new), oracle.predict(x_new))
    assert_near(posterior.predict_mean(x_new), oracle.predict(x_new)[0])
    assert_near(
        posterior.leave_one_out(include_noise=True), dense.leave_one_out(include_noise=True)
    )
    for term in range(len(covariance.terms)):
        assert_near(posterior.predict(x_new, term=term), dense.predict(x_new, term=term))


def test_batches_outputs_and_sets_of_new_points(device, rng):
    x, y = rng.uniform(0, 9, (1, 30, 2)), rng.normal(size=(3, 30, 2))
    x_new, covariance = rng.uniform(0, 9, (4, 1, 5, 2)), gp.Matern([[1], [2], [3]], columns=1)
    for values in (y, np.where(y > 1.5, np.nan, y)):
        found = gp.condition(x, values, covariance, solver="series", device=device)
        expected = gp.condition(x, values, covariance, **DENSE)
        for ask in (
            lambda p: p.predict(x_new),
            lambda p: p.leave_one_out(),
            lambda p: p.predict_gradient(x_new),
        ):
            assert_near(ask(found), ask(expected))
        total = gp.log_marginal_likelihood(x, values, covariance, solver="series", device=device)
        assert_near(total, expected.log_marginal_likelihood)


@pytest.mark.parametrize("name", ["sum", "product"])
def test_draws_have_the_joint_posterior(device, rng, name):
    (x, y, options), x_new = survey(rng, [12]), np.array([31, 4.0, 4.3, -1])
    del options["lengths"]
    posterior = gp.condition(x, y, COVARIANCES[name], **options, solver="series", device=device)
    mean, spread = Oracle(x, y, COVARIANCES[name], **options).joint(x_new)
    draws, deviations = (
        posterior.sample([x_new[:, None]] * 2, 2000, rng=1),
        spread.diagonal() ** 0.5,
    )
    assert (abs(draws.mean(axis=(0, 1)) - mean) < 0.07 * deviations).all()
    found = np.cov(draws.reshape(2000, -1).T) - np.kron(np.eye(2), spread)
    assert (abs(found) < 0.13 * np.outer(*[np.tile(deviations, 2)] * 2)).all()
    assert_near(posterior.sample([x_new[:, None]] * 2, 3, rng=1), draws[:3])


@pytest.mark.parametrize("quality", [1e-3, 0.3, 0.499, 0.501, 2, 300])
def test_the_oscillator_is_celerites(device, rng, quality):
    celerite2 = pytest.importorskip("celerite2")
    x, y = np.sort(rng.uniform(0, 200, 300)), rng.normal(size=300)
    theirs = celerite2.GaussianProcess(celerite2.terms.SHOTerm(sigma=1.5, rho=3.0, Q=quality))
    theirs.compute(x, diag=0.2)
    for solver in ("series", "cusolver"):
        covariance = gp.Oscillator(3.0, 2.25, quality=quality)
        found = gp.log_marginal_likelihood(
            x, y, covariance, noise=0.2, solver=solver, device=device
        )
        assert_near(found, theirs.log_likelihood(y))


def test_a_critical_oscillator_is_a_matern_and_has_a_gradient(device, rng):
    x, y = rng.uniform(0, 20, 60), rng.normal(size=60)
    options = {"noise": 0.1, "solver": "series", "device": device}
    qualities = 0.5 * np.exp([-1e-4, 0, 1e-4])
    value, gradient = gp.log_marginal_likelihood_and_gradient(
        x, y, gp.Oscillator(2.0, quality=qualities), **options
    )
    assert_near(value[1], Oracle(x, y, gp.Matern(3**0.5 / np.pi), 0.1).total)
    assert_near(gradient["quality"][1], (value[2] - value[0]) / 2e-4, 1e-7)


def exactly(x, y, correlation, noise):
    with mpmath.workdps(60):
        rows = [[correlation(abs(mpmath.mpf(a) - b)) for b in x] for a in x]
        factor = mpmath.cholesky(mpmath.matrix(rows) + noise * mpmath.eye(len(x)))
        whitened = mpmath.lu_solve(factor, mpmath.matrix(y.tolist()))
        terms = (whitened[i] ** 2 / 2 + mpmath.log(factor[i, i]) for i in range(len(x)))
        return float(-sum(terms) - len(x) * mpmath.log(2 * mpmath.pi) / 2)


def _ringing(time, damping):
    rate = mpmath.sqrt(mpmath.mpc(1 - mpmath.mpf(damping) ** 2))
    waves = mpmath.cos(rate * time) + damping * mpmath.sin(rate * time) / rate
    return (mpmath.exp(-damping * time) * waves).real


@pytest.mark.parametrize("scale", [1, 1e3, 1e7])
@pytest.mark.parametrize("kind", ["matern", 1e-5, 0.4, 1e5])
def test_close_times_and_long_scales_keep_their_digits(device, rng, kind, scale):
    x = 2.46e6 + np.r_[0, 10 ** rng.uniform(-9, 0, 39)].cumsum()
    if kind == "matern":
        covariance = gp.Matern(5**0.5 * scale, nu=2.5)
        correlation = lambda t: (1 + t / scale + (t / scale) ** 2 / 3) * mpmath.exp(-t / scale)  # noqa: E731
    else:
        covariance = gp.Oscillator(2 * np.pi * scale, quality=kind)
        correlation = lambda t: _ringing(t / scale, 0.5 / kind)  # noqa: E731
    y = np.linalg.cholesky(matrix(covariance, x[:, None] - x[0]) + 1e-6 * np.eye(40)) @ rng.normal(
        size=40
    )
    found = gp.log_marginal_likelihood(x, y, covariance, noise=1e-6, solver="series", device=device)
    assert_near(found, exactly(x, y, correlation, 1e-6))


def test_a_phase_of_many_cycles_keeps_its_digits(device, rng):
    """A matrix, whose entries each round their own phase, is off by about 1e-6 here."""
    x, covariance = (
        np.tile(rng.uniform(0, 5000, 25), 2) + 1e-3 * (np.arange(50) < 25),
        gp.Oscillator(2 * np.pi, quality=1e6),
    )
    y = np.linalg.cholesky(covariance(x) + 1e-7 * np.eye(50)) @ rng.normal(size=50)
    found = gp.log_marginal_likelihood(x, y, covariance, noise=1e-7, solver="series", device=device)
    assert_near(found, exactly(x, y, lambda t: _ringing(t, 5e-7), 1e-7))


def test_without_noise_a_repeated_time_takes_jitter(device, rng):
    x = np.sort(rng.uniform(0, 400, (2, 300, 1)), axis=1)
    x[1, 100] = x[1, 99]
    options = {"noise": 0.0, "solver": "series", "device": device}
    with pytest.warns(
        gpustats.NumericalWarning, match="singular in float64 for member 1.* Rows 99, 100"
    ):
        posterior = gp.condition(x, np.sin(x[..., 0]), gp.Matern(), **options)
    assert posterior.jitter.tolist() == [0, 1e-10]
    assert_near(
        posterior.log_marginal_likelihood[0],
        Oracle(x[0], np.sin(x[0, :, 0]), gp.Matern(), 0).total,
        1e-8,
    )
    assert_near(posterior.predict_mean(x), np.sin(x[..., 0]), 1e-6)
    with pytest.warns(gpustats.NumericalWarning, match="cannot be factored"):
        posterior = gp.condition(x, np.sin(x[..., 0]), gp.Matern(), **options, jitter=False)
    assert np.isnan(posterior.predict(x[:, :1])).tolist() == [[[False], [True]]] * 2


@pytest.mark.parametrize("unit", [1e-9, 1e12])
def test_a_fit_is_the_dense_one_in_any_units(device, rng, unit):
    x, y, options = survey(rng, [80, 120])
    own = {"lengths": options["lengths"], "progress": False}
    expected = gp.fit(x, y, gp.Matern(), **own, **DENSE)
    found = gp.fit(x * unit, y / unit, gp.Matern(), **own, solver="series", device=device)
    assert found.converged.all()
    assert np.allclose(
        found.covariance.lengthscale, unit * expected.covariance.lengthscale, 1e-3, 0
    )
    assert np.allclose(found.noise, expected.noise / unit**2, 1e-3, 0)


def test_by_default_a_long_series_takes_linear_time(device, rng):
    x = rng.permutation(rng.exponential(0.3, 30_000).cumsum())
    y = np.sin(x) + 0.1 * rng.normal(size=len(x))
    posterior = gp.condition(x, y, gp.Matern(3.0), noise=0.01, device=device)
    with posterior._call() as call:
        assert isinstance(posterior._state(call), SeriesGP)
        structure, counts = posterior._rows().structure, np.array([len(x)])
        assert _solvers.for_likelihoods(call, "auto", structure, 1, counts) == "series"
    near, x_new = abs(x - 4000) < 60, np.array([3999.5, 4000.2])
    expected = Oracle(x[near], y[near], gp.Matern(3.0)).predict(x_new)
    assert_near(posterior.predict(x_new), expected)
    assert_near(gp.predict(x, y, x_new, gp.Matern(3.0), noise=0.01, device=device), expected)


@pytest.mark.parametrize(
    ("covariance", "message"),
    [
        (gp.RBF(columns=0), "RBF is none of Matern, Oscillator"),
        (gp.Matern(), "sees 2 columns"),
        (math.prod([gp.Matern(nu=2.5, columns=0)] * 3), "more than 16 states"),
    ],
)
def test_other_covariances_are_refused(covariance, message):
    with pytest.raises(ValueError, match=message):
        gp.log_marginal_likelihood(np.eye(2), [1, 2], covariance, solver="series", device="cpu")


def test_bad_values_are_named(device):
    options = {"solver": "series", "device": device}
    with pytest.raises(ValueError, match=r"x\[1, 0\] is nan"):
        gp.log_marginal_likelihood([0, np.nan, 2], [1, 2, 3], gp.Matern(), **options)
    with pytest.raises(ValueError, match=r"x_new\[1, 0\] is inf"):
        gp.predict([0, 1, 2], [1, 2, 3], [0, np.inf], gp.Matern(), **options)
