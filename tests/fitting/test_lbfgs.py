"""The optimiser alone, on functions of the variables that are hard in known ways."""

import numpy as np
import pytest
from scipy import optimize

from gpustats._fitting.lbfgs import StoppingRule, maximise
from gpustats._fitting.stopping import Stop
from gpustats._runtime.call import Call
from gpustats._runtime.progress import Progress
from gpustats.gp._backend import BACKENDS


def valley(v):
    return optimize.rosen(v), optimize.rosen_der(v)


def well(v):
    """Nearly flat and concave, away from its middle."""
    depth = np.exp(-v @ v / 4)
    return -depth, depth * v / 2


def cliff(v):
    return valley(v) if v[0] < 1.2 else (np.nan, v * np.nan)


class Losses:
    """An objective whose variables are the logs of all but the first place in a row."""

    def __init__(self, call, function, count):
        self._call, self._function, self.n_points, self.trials = call, function, np.ones(count), []

    def narrow(self, running):
        pass

    def with_gradients(self, priors):
        self.trials.append(np.log(self._call.fetch(priors)[:, 1:]))
        return self._call.send(-np.array([np.hstack(self._function(v)) for v in self.trials[-1]]))


def search(device, function, starts, bounds):
    def as_priors(variables):
        return np.exp(np.insert(variables, 0, 0, axis=-1))

    free = np.array([[1 + i, 1] for i in range(starts.shape[1])])
    with Call(BACKENDS, device, False) as call:
        losses, ends = Losses(call, function, len(starts)), np.add.outer(bounds, 0 * starts)
        rule, bar = StoppingRule(300, 1e-7, 1e-16), Progress("", 300, False)
        return maximise(call, losses, as_priors(starts), as_priors(ends), free, rule, bar)[
            0
        ], losses


CASES = [
    (valley, (-9, 9)),
    (valley, (-2, 0.7)),
    (well, (-9, 9)),
    (well, (0.5, 9)),
    (cliff, (-9, 9)),
]


@pytest.mark.parametrize(("function", "bounds"), CASES)
def test_it_ends_where_scipy_does_in_about_as_many_evaluations(device, rng, function, bounds):
    starts = rng.uniform(2, 4, (70, 3)) if function is well else rng.uniform(0, 0.6, (70, 3))
    outcome, losses = search(device, function, starts, bounds)
    smooth, options = valley if function is cliff else function, {"gtol": 1e-8, "ftol": 0}
    theirs = [
        optimize.minimize(smooth, start, jac=True, bounds=[bounds] * 3, options=options)
        for start in starts
    ]
    assert (outcome.stop == Stop.CONVERGED).all()
    np.testing.assert_allclose(np.log(outcome.points[:, 1:]), [own.x for own in theirs], atol=1e-5)
    for start, n_iter, value, history in zip(
        starts, outcome.n_iter, outcome.value, outcome.history, strict=True
    ):
        assert history[0] == pytest.approx(-function(start)[0]) and history[n_iter] == value
        assert (np.diff(history[: n_iter + 1]) >= 0).all() and np.isnan(history[n_iter + 1 :]).all()
    assert len(losses.trials) <= 2 * max(own.nfev for own in theirs)


@pytest.mark.parametrize(("function", "bounds"), CASES)
def test_the_back_ends_try_the_same_points(cupy, rng, function, bounds):
    starts = rng.uniform(2, 4, (20, 12)) / 2 if function is well else rng.uniform(-2, 0.6, (20, 12))
    trials = [search(d, function, starts, bounds)[1].trials[:15] for d in ("cuda", "cpu")]
    np.testing.assert_allclose(*trials, atol=1e-7)
