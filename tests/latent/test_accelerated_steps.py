"""A general model's accelerated steps are the same on the device as on the host."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpustats import distributions as dist
from gpustats import hmm, mixture
from gpustats._fitting import acceleration
from gpustats._latent import charts, eigenmodels, surface
from gpustats._latent.structure import structure_of
from gpustats._runtime import pieces
from gpustats._runtime.errors import NumericalWarning
from tests.fitting.steps import runs_on_the_host
from tests.interruption import fit_so_far
from tests.latent.problems import CASES, FEW, MOVES, WEIGHTS, assert_same_model, chained, mixed

pytestmark = pytest.mark.filterwarnings("ignore:EM did not converge")


@pytest.fixture(autouse=True)
def on_the_host(cupy, monkeypatch):
    monkeypatch.setattr(surface, "_PLAIN_STEPS", 1)
    return runs_on_the_host(monkeypatch, surface)


@pytest.fixture
def compare(on_the_host):
    def compared(fit, x, start, tolerance=1e-8, n_classes=3, **options):
        expected = fit(x, n_classes, init=start, device="cpu", **options)
        assert on_the_host
        on_the_host.clear()
        found = fit(x, n_classes, init=start, device="cuda", **options)
        assert not on_the_host
        assert_array_equal(found.n_iter, expected.n_iter)
        assert_array_equal(found.stop_reason, expected.stop_reason)
        assert_allclose(found.history, expected.history, rtol=tolerance)
        assert_same_model(found.model, expected.model, 1e3 * tolerance)
        return found

    return compared


@pytest.mark.parametrize("name", [*FEW, "gamma glm"])
def test_a_mixtures_steps_are_the_hosts(compare, rng, name):
    start, x, own = mixed(name, rng, 400, logistic=name in ("tracks", "lines"))
    compare(mixture.fit, x, start, **own, max_iter=9)


@pytest.mark.parametrize(("name", "logistic"), [("tracks", True), ("heavy", False)])
def test_a_chains_steps_are_the_hosts(compare, rng, name, logistic):
    start, x, own = chained(name, rng, 200, logistic, size=(2,))
    compare(hmm.fit, x, start, **own, max_iter=9)


@pytest.mark.parametrize("covariance_type", ["tied", "diag", "spherical"])
def test_covariances_stay_of_their_type(compare, rng, covariance_type):
    _, x, own = mixed("heavy planes", rng, 400)
    options = {"component": dist.MultivariateT, "covariance_type": covariance_type}
    start = mixture.fit(x, 3, **options, **own, n_init=1, max_iter=1, rng=0, device="cpu").model
    compare(mixture.fit, x, start, **own, max_iter=9)


@pytest.mark.parametrize("covariance_type", eigenmodels.OTHERS)
@pytest.mark.parametrize("name", ["gaussians", "heavy planes"])
def test_mclusts_constraints(compare, rng, name, covariance_type):
    _, x, own = mixed(name, rng, 400)
    options = {"component": CASES[name].family, "covariance_type": covariance_type}
    start = mixture.fit(x, 3, **options, **own, n_init=1, max_iter=1, rng=0, device="cpu").model
    compare(mixture.fit, x, start, **own, max_iter=6)


@pytest.mark.parametrize("fixed", [(), "transition"])
@pytest.mark.parametrize("moves", [MOVES, [[0.8, 0.2, 0], [0, 0.7, 0.3], [0.4, 0, 0.6]]])
def test_a_stationary_start(compare, rng, moves, fixed):
    model, x, _ = chained("tracks", rng, 12, size=(30,))
    start = hmm.Model("stationary", moves, model.emission)
    found = compare(hmm.fit, x, start, fixed=fixed, max_iter=8).model
    assert_allclose(found.initial, hmm.stationary_distribution(found), rtol=1e-10)


@pytest.mark.parametrize(
    ("name", "prior"),
    [
        ("heavy", {"means": [[1], [2], [-3]], "means_weight": [4, 0, 9], "scatter": 3}),
        ("heavy planes", {"scatter": 2, "scatter_weight": [5, 1, 0]}),
        ("exposures", {"events": [[3], [40], [0]], "exposure": 7}),
        ("answers", {"probabilities": 2.5}),
    ],
)
def test_a_prior(compare, rng, name, prior):
    start, x, own = chained(name, rng, 100, size=(2,))
    prior = hmm.Prior(initial=[1, 2, 0], transition=1 + 5 * np.eye(3), **prior)
    found = compare(hmm.fit, x, start, **own, prior=prior, max_iter=7)
    plain = hmm.fit(x, 3, init=start, **own, max_iter=7, device="cpu")
    assert found.log_likelihood < plain.log_likelihood - 0.1


@pytest.mark.parametrize("name", ["heavy", "tracks"])
def test_fixed_parameters_stay(compare, rng, name):
    start, x, _ = chained(name, rng, 300)
    for held in start.parameters:
        found = compare(hmm.fit, x, start, fixed=held, max_iter=6)
        assert_allclose(found.model.parameters[held], start.parameters[held], rtol=1e-13)


def test_a_predictor_that_repeats_another_is_left_alone(compare, rng):
    for name in "heavy planes", "lines":
        start, x, own = mixed(name, rng, 300)
        with pytest.warns(NumericalWarning, match="collinear"):
            compare(mixture.fit, x, start, predictors=own["predictors"][:, [0, 0]], max_iter=7)


def test_more_coordinates_than_a_block_has_threads(compare, rng):
    centres = rng.normal(size=(3, 13))
    start = mixture.Model(WEIGHTS, dist.MultivariateT(6, centres, np.eye(13)))
    assert structure_of(start.outline).n_directions > 256
    compare(mixture.fit, mixture.sample(start, 500, rng=0, device="cpu").x, start, max_iter=6)


def test_a_step_that_loses_is_cut(compare, monkeypatch):
    shares, advance = [], acceleration._Runs.advance

    def noted(runs, *arguments):
        shares.append(runs.share.min())
        advance(runs, *arguments)

    monkeypatch.setattr(acceleration._Runs, "advance", noted)
    x = np.random.default_rng(0).standard_cauchy((8, 60, 1))
    start = mixture.Model([0.5, 0.5], dist.Cauchy([-30.0, 20.0], [0.05, 0.1]))
    compare(mixture.fit, x, start, 1e-6, 2, max_iter=12)
    assert min(shares) < 1


def sizes(count=6):
    model = mixture.Model([0.4, 0.6], dist.Gamma([2.0, 30.0], [1.0, 0.5]))
    return mixture.sample(model, count * 150, rng=0, device="cpu").x.reshape(count, -1, 1), model


def test_each_member_stops_when_it_would_on_the_host(compare, monkeypatch):
    monkeypatch.setattr(acceleration, "_FIRST_HISTORY", 3)
    found = compare(mixture.fit, *sizes(), 1e-7, 2)
    assert found.converged.all() and len(set(found.n_iter)) > 2


def test_runs_that_would_crowd_the_card_go_to_the_host(on_the_host, monkeypatch):
    x, model = sizes()
    expected = mixture.fit(x, 2, init=model, device="cuda")
    monkeypatch.setattr(pieces, "MAX_PIECE_MEMBERS", 2)
    found = mixture.fit(x, 2, init=model, device="cuda")
    assert on_the_host == [6]
    assert_allclose(found.log_likelihood, expected.log_likelihood, atol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_the_device_has_as_many_coordinates_as_the_host(name):
    structure = structure_of(mixture.Model(WEIGHTS, CASES[name].part).outline)
    with np.errstate(all="ignore"):
        found = charts.directions(
            structure, np.ones((1, structure.size)), np.ones((1, structure.n_sums))
        )
    assert found[0].shape == (1, structure.n_directions)


@pytest.mark.parametrize("n_launches", [0, 1, 3])
def test_ctrl_c_leaves_the_best_point_so_far(monkeypatch, n_launches):
    from gpustats._latent._cuda import Climber

    (x, model), launch, done = sizes(1), Climber.step, []

    def interrupting(*arguments):
        done.append(1)
        if len(done) == n_launches + 1:
            raise KeyboardInterrupt
        launch(*arguments)

    monkeypatch.setattr(Climber, "step", interrupting)
    found = fit_so_far(mixture.fit, x[0], 2, init=model, device="cuda")
    assert found.stop_reason == "interrupted" and found.n_iter == max(n_launches, 1)
    score = mixture.logpdf(x[0], found.model, device="cpu").sum()
    assert found.log_likelihood == pytest.approx(score) == found.history[-1]
