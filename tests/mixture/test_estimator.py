import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn.mixture
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from gpustats import mixture
from gpustats.mixture import GaussianMixture
from tests.accuracy import assert_close
from tests.mixture.problems import random_problem, two_clusters
from tests.processes import ROOT, output_of

ATTRIBUTES = ["weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_"]


@pytest.fixture
def on(device, monkeypatch):
    monkeypatch.setenv("GPUSTATS_DEVICE", device)


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setenv("GPUSTATS_DEVICE", "cpu")


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_check_estimator(monkeypatch, where):
    monkeypatch.setenv("GPUSTATS_DEVICE", where)
    results = check_estimator(GaussianMixture())
    assert sum(result["status"] == "passed" for result in results) > 40


def test_the_parameters_are_scikit_learns_and_so_are_the_other_defaults():
    ours = GaussianMixture(tol=1e-3, reg_covar=1e-6, max_iter=100, n_init=1, init_params="kmeans")
    assert ours.get_params() == sklearn.mixture.GaussianMixture().get_params()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_attributes_methods_and_warm_starts_are_scikit_learns(on, rng, kind):
    x, start = random_problem(rng, 300, 2, 3, kind=kind)
    diagonal = kind in ("diag", "spherical")
    precisions = 1 / start.covariances if diagonal else np.linalg.inv(start.covariances)
    options = {
        "weights_init": start.weights,
        "means_init": start.means,
        "precisions_init": precisions,
    }
    options |= {"covariance_type": kind, "max_iter": 2, "warm_start": True, "tol": 2e-3}
    options |= {"reg_covar": 1e-6}
    ours, theirs = GaussianMixture(3, **options), sklearn.mixture.GaussianMixture(3, **options)
    for _ in range(6):
        assert (ours.fit_predict(x) == theirs.fit_predict(x)).all()
        for name in (*ATTRIBUTES, "lower_bound_", "lower_bounds_", "n_iter_", "converged_"):
            assert_close(np.float64(getattr(ours, name)), getattr(theirs, name))
    assert ours.converged_ and ours.n_iter_ == 1
    for name in ("predict_proba", "score_samples", "score", "bic", "aic"):
        assert_close(getattr(ours, name)(x), getattr(theirs, name)(x))


@pytest.mark.parametrize("given", ["weights_init", "means_init", "precisions_init"])
def test_a_partial_start_keeps_what_was_given(on, rng, given):
    values = {
        "weights_init": [0.1, 0.9],
        "means_init": [[1, 0], [7, 8]],
        "precisions_init": [[2, 1], [1, 3]],
    }
    start = GaussianMixture(
        2, covariance_type="tied", max_iter=0, n_init=2, **{given: values[given]}
    )
    start.fit(two_clusters(rng)[::10])
    assert_close(getattr(start, given.removesuffix("init")), values[given])
    np.testing.assert_allclose(np.sort(start.means_[:, 1]), [0, 8], atol=0.4)


def test_in_a_pipeline_in_a_search_and_pickled(on_cpu, rng):
    frame = pd.DataFrame(two_clusters(rng), columns=["a", "b"])
    pipeline = make_pipeline(
        StandardScaler().set_output(transform="pandas"), GaussianMixture(random_state=0)
    )
    grid = {"gaussianmixture__n_components": [1, 2]}
    best = (
        GridSearchCV(pipeline, grid, cv=KFold(3, shuffle=True, random_state=0))
        .fit(frame)
        .best_estimator_
    )
    assert best[-1].n_components == 2 and best[-1].feature_names_in_.tolist() == ["a", "b"]
    assert not hasattr(clone(best)[-1], "means_")
    assert pickle.loads(pickle.dumps(best)).score(frame) == best.score(frame)


def test_weights_gaps_and_gpu_arrays(cupy, rng, monkeypatch):
    monkeypatch.setenv("GPUSTATS_DEVICE", "cuda")
    x, weights = two_clusters(rng)[::10], rng.integers(1, 4, size=200)
    x[5, 0] = np.nan
    options = {"means_init": [[0, 0], [8, 8]], "tol": 1e-12}
    expected = GaussianMixture(2, **options).fit(np.ma.masked_invalid(x.repeat(weights, axis=0)))
    found = GaussianMixture(2, **options).fit(cupy.asarray(x), sample_weight=cupy.asarray(weights))
    assert_close(found.covariances_, expected.covariances_)
    assert_close(
        found.score(cupy.asarray(x), sample_weight=weights),
        expected.score(x.repeat(weights, axis=0)),
    )
    assert (found.predict(cupy.asarray(x)).get() == np.arange(200) // 100).all()


def test_from_parameters_and_attributes_set_by_hand(on_cpu, rng, kind):
    (x, model), (_, other) = (random_problem(rng, 50, 3, 2, kind=kind) for _ in range(2))
    built = GaussianMixture.from_parameters(model.weights, model.means, model.covariances, kind)
    assert_close(built.score_samples(x), mixture.logpdf(x, model))
    by_hand = GaussianMixture.from_parameters(other.weights, other.means, other.covariances, kind)
    for target in (by_hand, GaussianMixture(2, covariance_type=kind)):
        for name in ("weights_", "means_", "precisions_cholesky_"):
            setattr(target, name, getattr(built, name))
        assert_close(target.score_samples(x), mixture.logpdf(x, model))
    built.means_ += 1
    assert_close(built.score_samples(x + 1), mixture.logpdf(x, model))


def test_float32_attributes_do_not_spoil_the_model(on_cpu, rng):
    x = (two_clusters(rng)[:, :1] * [1, 2, 3]).astype(np.float32)
    fitted = GaussianMixture(2, random_state=0, tol=1e-6).fit(x)
    assert {getattr(fitted, name).dtype for name in ATTRIBUTES} == {np.dtype(np.float32)}
    assert fitted.score(x) == pytest.approx(fitted.lower_bound_, abs=1e-5)


def test_scikit_learn_is_imported_only_when_the_class_is_named():
    code = (
        "import sys, gpustats; print('sklearn' in sys.modules, gpustats.mixture.GaussianMixture())"
    )
    assert output_of("-c", code, cwd=ROOT).split() == ["False", "GaussianMixture()"]


@pytest.mark.parametrize("third", ["covariances_", "precisions_cholesky_"])
def test_attributes_that_are_set_by_hand_score(rng, kind, third):
    x = rng.standard_normal((60, 2)) + 5 * (np.arange(60) % 2)[:, None]
    fitted, by_hand = (mixture.GaussianMixture(2, covariance_type=kind) for _ in range(2))
    by_hand.weights_, by_hand.means_ = fitted.fit(x).weights_, fitted.means_
    with pytest.raises(NotFittedError):
        by_hand.score(x)
    setattr(by_hand, third, getattr(fitted, third))
    assert_close(by_hand.score_samples(x), fitted.score_samples(x))
