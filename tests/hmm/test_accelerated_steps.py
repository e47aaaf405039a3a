"""Accelerated EM takes the same steps on the device as on the host."""

import numpy as np
import pytest

from gpustats import hmm
from gpustats._fitting import acceleration
from gpustats.hmm import _bursts, _surface
from tests.fitting.steps import runs_on_the_host
from tests.hmm.problems import KINDS, left_to_right, random_model, random_rows
from tests.hmm.test_bursts import MIXED, PRIOR
from tests.interruption import fit_so_far

pytestmark = pytest.mark.filterwarnings("ignore:EM did not converge")


@pytest.fixture(autouse=True)
def on_the_host(cupy, monkeypatch):
    monkeypatch.setattr(_surface, "_FEW_PLAIN", 1)
    return runs_on_the_host(monkeypatch, _surface)


@pytest.fixture
def both(on_the_host):
    def fits(x, start, **options):
        expected = hmm.fit(x, start.n_states, init=start, device="cpu", **options)
        on_the_host.clear()
        return hmm.fit(x, start.n_states, init=start, device="cuda", **options), expected

    return fits


def parameter(model, name):
    return getattr(model if hasattr(model, name) else model.emission, name)


def assert_same_steps(found, expected, tolerance=1e-8):
    assert np.array_equal(found.n_iter, expected.n_iter)
    assert np.array_equal(found.stop_reason, expected.stop_reason)
    np.testing.assert_allclose(found.history, expected.history, rtol=tolerance)
    for name in ("initial", "transition", *found.model.emission._NAMES):
        own, right = (parameter(fit.model, name) for fit in (found, expected))
        assert own == pytest.approx(right, abs=1e3 * tolerance)


@pytest.mark.parametrize("kind", KINDS + MIXED)
def test_the_steps_are_the_hosts(both, on_the_host, rng, kind):
    start = random_model(rng, 3, kind, (2,), offset=100)
    x = random_rows(rng, start, 600, gaps=0.05)
    assert_same_steps(*both(x, start, lengths=[250, 350], shared=False, max_iter=14))
    assert not on_the_host


@pytest.mark.parametrize("kind", ["categorical", "poisson", "full", "mixture diag"])
def test_the_steps_are_the_hosts_under_a_prior(both, on_the_host, rng, kind):
    start = random_model(rng, 3, kind)
    x = random_rows(rng, start, 200)
    assert_same_steps(*both(x, start, prior=hmm.Prior(**PRIOR), max_iter=12))
    assert not on_the_host


@pytest.mark.parametrize("kind", ["categorical", "poisson", "diag", "mixture tied"])
def test_fixed_parameters_keep_their_bits(both, rng, kind):
    start = random_model(rng, 2, kind)
    x = random_rows(rng, start, 200)
    for name in ("initial", "transition", *start.emission._NAMES):
        found, expected = both(x, start, fixed=name, max_iter=8)
        assert_same_steps(found, expected)
        assert (parameter(found.model, name) == parameter(start, name)).all()


def test_zeros_stay_zero(both, rng):
    start = left_to_right(random_model(rng, 3, "poisson"))
    rates = start.emission.rates * (1 - np.eye(3))
    start = hmm.Model(start.initial, start.transition, hmm.Poisson(rates))
    x = hmm.simulate(start._broadcast_to((12,)), 20, rng=0)[0]
    found, expected = both(x, start, max_iter=8)
    assert_same_steps(found, expected)
    assert np.array_equal(found.model.transition == 0, start.transition == 0)
    assert np.array_equal(found.model.emission.rates == 0, rates == 0)


@pytest.mark.parametrize(("kind", "n_states", "n_dims"), [("categorical", 33, 1), ("full", 2, 33)])
def test_more_states_or_channels_than_a_warp(both, on_the_host, rng, kind, n_states, n_dims):
    start = random_model(rng, n_states, kind, n_dims=n_dims)
    x = random_rows(rng, start, 600)
    assert_same_steps(*both(x, start, lengths=[100] * 6, max_iter=7))
    assert not on_the_host


def regimes(count=5):
    model = hmm.Model([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], hmm.Gaussian([0, 2], [1, 1]))
    return hmm.simulate(model, 120, size=count, rng=0, device="cpu").observations, model


@pytest.mark.parametrize("short", [0, 10**8], ids=["in smaller and smaller passes", "in one plan"])
def test_each_member_stops_when_it_would_on_the_host(both, monkeypatch, short):
    monkeypatch.setattr(_bursts, "_SHORT_PRODUCTS", short)
    monkeypatch.setattr(acceleration, "_FIRST_HISTORY", 3)  # The history must grow.
    found, expected = both(*regimes(), shared=False)
    assert found.converged.all() and len(set(found.n_iter)) > 2
    assert_same_steps(found, expected, 1e-7)


def test_float32_reaches_the_same_maxima(both):
    x, model = regimes()
    found, expected = both(x.astype(np.float32), model, shared=False)
    assert found.converged.all()
    assert found.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-3)


@pytest.mark.filterwarnings("ignore:The model is degenerate")
def test_a_run_that_meets_a_floor_goes_on_on_the_host(both, on_the_host):
    x, model = regimes(3)
    x[1] = np.where(x[1] > 1.5, 2.5, x[1])
    found, expected = both(x, model, shared=False)
    assert on_the_host[0] == 1
    assert found.converged.all() and found.collapsed.any(axis=1).tolist() == [False, True, False]
    assert found.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-5)
    ends = found.history[np.arange(3), found.n_iter]
    assert ends == pytest.approx(found.log_likelihood)


@pytest.mark.parametrize("n_launches", [0, 1, 5])
def test_ctrl_c_leaves_the_best_point_so_far(monkeypatch, n_launches):
    from gpustats.hmm._cuda import Stepper

    (x, model), launch, done = regimes(), Stepper.accelerate, []

    def interrupting(*arguments):
        done.append(1)
        if len(done) == n_launches + 1:
            raise KeyboardInterrupt
        launch(*arguments)

    monkeypatch.setattr(Stepper, "accelerate", interrupting)
    found = fit_so_far(hmm.fit, x, 2, init=model, device="cuda")
    assert found.stop_reason == "interrupted" and found.n_iter == max(n_launches, 1)
    score = hmm.log_likelihood(x, found.model, device="cpu").sum()
    assert found.log_likelihood == pytest.approx(score) == found.history[-1]
