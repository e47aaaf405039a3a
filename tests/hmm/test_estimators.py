"""The drop-ins beside hmmlearn's classes."""

import inspect
import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from gpustats import hmm
from tests.accuracy import assert_close, assert_log_close
from tests.hmm.problems import TYPES, random_model, random_rows

theirs = pytest.importorskip("hmmlearn.hmm")

NAMES = {"categorical": "CategoricalHMM", "multinomial": "MultinomialHMM", "poisson": "PoissonHMM"}
LENGTHS = [120, 1, 79]


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("GPUSTATS_DEVICE", "cpu")


def pair(rng, kind, **options):
    """Ours and theirs with the same random parameters, and some rows."""
    model, found = random_model(rng, 3, kind), []
    name = NAMES.get(kind, "GMMHMM" if kind.startswith("mixture") else "GaussianHMM")
    if kind not in NAMES:
        own = {"n_mix": 2} if name == "GMMHMM" else {"covars_prior": 1e-2}
        options = {"covariance_type": kind.split()[-1]} | own | options
    attributes = {"probabilities": "emissionprob_", "rates": "lambdas_", "covariances": "covars_"}
    for module in (hmm, theirs):
        estimator = getattr(module, name)(3, init_params="", tol=-np.inf, **options)
        estimator.startprob_, estimator.transmat_ = model.initial.copy(), model.transition.copy()
        for own in model.emission._NAMES:
            setattr(estimator, attributes.get(own, f"{own}_"), getattr(model.emission, own).copy())
        found.append(estimator)
    names = [
        "startprob_",
        "transmat_",
        *(attributes.get(own, f"{own}_") for own in model.emission._NAMES),
    ]
    return *found, random_rows(rng, model, 200).reshape(200, -1), names


@pytest.mark.parametrize("name", [*NAMES.values(), "GaussianHMM", "GMMHMM"])
def test_the_same_parameters_and_the_defaults_that_have_no_units(name):
    ours = "n_iter", "tol", "min_covar", "covars_prior"

    def listed(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(own.name, own.name in ours or own.default, own.kind) for own in parameters]

    assert listed(hmm) == listed(theirs)
    public = {own for own in dir(getattr(theirs, name)) if not own.startswith("_")}
    assert public <= set(dir(getattr(hmm, name)))


@pytest.mark.parametrize("kind", [*NAMES, *TYPES])
def test_the_same_steps_and_answers(device, monkeypatch, rng, kind):
    monkeypatch.setenv("GPUSTATS_DEVICE", device)
    priors = {"startprob_prior": np.array([2, 1, 3]), "transmat_prior": 1 + np.eye(3)}
    if kind in TYPES:
        priors |= {"means_prior": np.arange(3), "means_weight": 0.5, "covars_weight": 7}
    ours, peer, x, names = pair(rng, kind, n_iter=4, **priors)
    ours.fit(x, LENGTHS), peer.fit(x, LENGTHS)
    for name in names:
        expected = getattr(peer, name)  # hmmlearn repeats a spherical covariance for every column.
        assert_close(
            getattr(ours, name),
            expected[::3] if (kind, name) == ("spherical", "covars_") else expected,
        )
    assert_log_close(list(ours.monitor_.history), list(peer.monitor_.history))
    assert (ours.monitor_.iter, ours.monitor_.converged, ours.n_features) == (
        4,
        True,
        peer.n_features,
    )
    for method in ("score", "aic", "bic", "predict_proba"):
        assert_close(getattr(ours, method)(x, LENGTHS), getattr(peer, method)(x, LENGTHS))
    assert_close(ours.get_stationary_distribution(), peer.get_stationary_distribution())
    monkeypatch.setenv("GPUSTATS_DEVICE", "cpu")
    for algorithm in ("viterbi", "map"):
        assert_close(ours.decode(x, LENGTHS, algorithm)[0], peer.decode(x, LENGTHS, algorithm)[0])
    assert (ours.decode(x, LENGTHS, "map")[1] == peer.decode(x, LENGTHS, "map")[1]).all()


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("params", ["stmw", "stcw"])
def test_mixtures_take_the_same_steps_in_means_or_in_covariances(rng, kind, params):
    """With both at once, hmmlearn takes the covariances about the previous means."""
    priors = (
        {"covars_prior": np.eye(3), "covars_weight": 2}
        if kind in ("full", "tied")
        else {"covars_prior": 1, "covars_weight": 2}
    )
    ours, peer, x, names = pair(
        rng, f"mixture {kind}", n_iter=3, params=params, weights_prior=2, means_weight=0.5, **priors
    )
    ours.fit(x, LENGTHS), peer.fit(x, LENGTHS)
    for name in names:
        assert_close(getattr(ours, name), getattr(peer, name))


def test_it_stops_where_hmmlearn_does(rng):
    ours, peer, x, _ = pair(rng, "poisson", n_iter=200)
    ours.tol = peer.monitor_.tol = 0.01
    assert 2 < ours.fit(x).monitor_.iter == peer.fit(x).monitor_.iter < 200


def test_clone_pickle_gaps_and_sampling(rng):
    ours, _, x, _ = pair(rng, "full", random_state=0)
    with pytest.raises(NotFittedError):
        clone(ours).score(x)
    x[5, 1] = np.nan
    assert pickle.loads(pickle.dumps(ours.fit(x))).score(x) == hmm.log_likelihood(x, ours.model_)
    rows, states = ours.sample(4, currstate=2)
    assert (
        rows.shape == (4, 3) and states[0] == 2 and (ours.sample(4, currstate=2)[0] == rows).all()
    )
    with pytest.raises(ValueError, match=r"pass \(n_samples, n_features\)"):
        ours.score(x[0])


@pytest.mark.parametrize("lengths", [200, np.int64(200), [[120], [80]]], ids=str)
def test_lengths_in_any_shape(rng, lengths):
    ours, peer, x, _ = pair(rng, "diag", n_iter=2)
    assert_close(ours.fit(x, lengths).means_, peer.fit(x, lengths).means_)
    assert_close(ours.score(x, lengths), peer.score(x, lengths))
    with pytest.raises(ValueError, match="lengths"):
        ours.fit(x, 100)


@pytest.mark.filterwarnings("ignore:Inputs of shape other than")
def test_one_row_of_symbols_is_one_sequence(rng):
    ours, peer, x, _ = pair(rng, "categorical", n_iter=2)
    row = x.astype(int).T
    assert_close(ours.fit(row).emissionprob_, peer.fit(row).emissionprob_)
    assert_close(ours.predict_proba(row), peer.predict_proba(row))
    assert ours.bic(row) == ours.bic(x)
    with pytest.raises(ValueError, match="a symbol in each row"):
        ours.score(row.reshape(4, 50))


@pytest.mark.parametrize("kind", TYPES)
def test_covariances_can_be_read_before_the_means_are_set(rng, kind):
    ours, peer, _, _ = pair(rng, kind)
    del ours.means_, peer.means_
    peer.n_features = 3
    if kind == "spherical":
        assert not hasattr(ours, "covars_")
        ours.n_features = 3
    assert_close(ours.covars_, peer.covars_)


@pytest.mark.parametrize("kind", TYPES)
def test_covariances_can_be_assigned_as_they_read(rng, kind):
    ours, _, x, _ = pair(rng, kind)
    expected, ours.covars_ = ours.score(x), ours.covars_
    assert ours.score(x) == expected
    if kind != "full":
        ours.covars_ = random_model(rng, 3, "full").emission.covariances
        with pytest.raises(ValueError, match=f"not those of covariance_type '{kind}'"):
            ours.score(x)
