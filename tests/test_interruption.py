"""Ctrl-C in any fit stops the loop that the fit is in."""

import pickle

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV

from gpustats import Interrupted, gp, hmm, mixture
from gpustats._runtime.progress import Progress
from tests.interruption import fit_so_far

X = np.random.default_rng(0).normal(size=(90, 1)) + 4 * (np.arange(90) // 10 % 2)[:, None]


@pytest.fixture
def presses(monkeypatch):
    """Ctrl-C comes in the first iteration of every fit. The list grows with each."""
    monkeypatch.setenv("GPUSTATS_DEVICE", "cpu")
    bars = []

    def advance(bar, steps=1):
        if bar not in bars:
            bars.append(bar)
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "advance", advance)
    return bars


@pytest.mark.parametrize("kind", [mixture.GaussianMixture, hmm.GaussianHMM])
def test_a_grid_search_stops_and_the_estimator_is_kept(presses, kind):
    with pytest.raises(KeyboardInterrupt) as caught:
        GridSearchCV(kind(random_state=0), {"n_components": [2, 3]}, cv=3).fit(X)
    assert len(presses) == 1 and np.isfinite(caught.value.fit.score(X))


def test_a_fit_that_had_converged_is_interrupted_all_the_same(device, presses):
    start = mixture.Model([1], [[0]], [1], "spherical")
    assert fit_so_far(mixture.fit, X, 1, init=start, device=device).model.means == pytest.approx(
        X.mean()
    )


@pytest.mark.parametrize("family", [mixture, hmm])
def test_a_general_fit_hands_back_a_model_with_its_own_likelihood(device, presses, family):
    options = {"predictors": np.cos(np.arange(90.0)), "device": device}
    found = fit_so_far(family.fit, X, 2, rng=0, **options)
    score = mixture.logpdf if family is mixture else hmm.log_likelihood
    assert found.stop_reason == "interrupted"
    assert found.log_likelihood == pytest.approx(score(X, found.model, **options).sum())


def test_the_exception_crosses_processes_with_its_fit():
    found = pickle.loads(pickle.dumps(Interrupted(gp.White(2.0))))
    assert found.fit.variance == 2 and ".fit" in str(found)
