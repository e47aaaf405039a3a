import numpy as np
import pytest
from scipy import stats

from gpustats import hmm
from gpustats._runtime import philox
from gpustats.hmm import simulation
from tests.accuracy import assert_close
from tests.hmm.problems import KINDS, full_covariances, random_model


def test_states_follow_the_initial_and_varying_transitions(rng):
    model = random_model(rng, 3, n_matrices=2)
    states = hmm.simulate(model, 3, size=100_000, rng=0).states
    expected = np.einsum("i,ij,jk->ijk", model.initial, *model.transition.matrices).ravel()
    assert (
        stats.chisquare(np.bincount(states @ [9, 3, 1], minlength=27), 1e5 * expected).pvalue > 1e-3
    )


@pytest.mark.parametrize("n_matrices", [None, 40])
def test_draws_do_not_depend_on_the_method_or_the_pieces(device, rng, monkeypatch, n_matrices):
    model = random_model(rng, 3, "mixture tied", (2,), n_matrices)
    expected = hmm.simulate(model, 41, size=(3, 1), rng=5, device=device)
    assert expected.observations.shape == (3, 2, 41, 3)
    monkeypatch.setattr(simulation, "_ROWS_AT_ONCE", 7)
    monkeypatch.setattr(simulation, "_MORE_ON_A_GPU", 1)
    monkeypatch.setattr("gpustats.hmm._reference.drawing._DRAWS_PER_STEP", 0)
    for found, own in zip(
        hmm.simulate(model, 41, size=(3, 1), rng=5, device=device), expected, strict=True
    ):
        assert (found == own).all()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "precomputed"])
@pytest.mark.parametrize(("n_states", "batch", "n_matrices"), [(3, (2,), 69), (37, (), None)])
def test_the_gpu_draws_the_references_sequences(cupy, rng, kind, n_states, batch, n_matrices):
    model = random_model(rng, n_states, kind, batch, n_matrices, n_dims=5)
    options = {"size": (3, 2), "rng": 5, "n_trials": 9 if kind == "multinomial" else None}
    found, expected = (hmm.simulate(model, 70, device=own, **options) for own in ("cuda", "cpu"))
    assert (found.states == expected.states).all()
    assert found.observations.dtype == expected.observations.dtype
    assert_close(found.observations, expected.observations)


@pytest.mark.parametrize("rate", [0, 1e-3, 0.99, 1, 30, 1e6, 1e12])
def test_counts_are_the_quantiles_of_their_uniforms(device, rate):
    model = hmm.Model([1], [[1]], hmm.Poisson([[rate]]))
    counts = hmm.simulate(model, 3000, rng=1, device=device).observations[:, 0]
    words = philox.words_of(np.uint64(1), np.arange(1), 0, np.arange(3000), philox.Site.EMISSION)
    shares = philox.uniform(words[0, :, 0])
    assert (stats.poisson.cdf(counts - 1, rate) < shares).all()
    assert (stats.poisson.cdf(counts, rate) >= shares).all()


@pytest.mark.parametrize(("size", "n_steps"), [(0, 4), (3, 0)])
def test_nothing_is_drawn_in_the_right_shape(device, rng, size, n_steps):
    found = hmm.simulate(random_model(rng, 3, "full"), n_steps, size=size, device=device)
    assert found.observations.shape == (size, n_steps, 3) and found.states.shape == (size, n_steps)


def moments(emission):
    """Each state's mean and covariance, with ten trials."""
    if isinstance(emission, hmm.Poisson):
        return emission.rates, emission.rates[..., None] * np.eye(3)
    if isinstance(emission, hmm.Gaussian):
        return emission.means, full_covariances(emission)
    if isinstance(emission, hmm.Mixture):
        means = np.einsum("sm,smd->sd", emission.weights, emission.means)
        away = emission.means - means[:, None]
        each = full_covariances(emission) + away[..., None] * away[..., None, :]
        return means, np.einsum("sm,smij->sij", emission.weights, each)
    oracle = stats.multinomial(
        10 if isinstance(emission, hmm.Multinomial) else 1, emission.probabilities
    )
    return oracle.mean(), oracle.cov()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "precomputed"])
def test_each_emission_has_its_moments(rng, kind):
    model = random_model(rng, 2, kind)
    rows, states = hmm.simulate(
        model, 60_000, n_trials=10 if kind == "multinomial" else None, rng=0
    )
    rows = np.eye(5)[rows] if kind == "categorical" else rows
    for state, (mean, covariance) in enumerate(zip(*moments(model.emission), strict=True)):
        own, deviations = rows[states == state], np.sqrt(covariance.diagonal())
        assert (abs(own.mean(axis=0) - mean) < 4 * deviations / np.sqrt(len(own))).all()
        assert abs(np.cov(own.T) - covariance).max() < 0.05 * covariance.max()


def test_what_cannot_be_simulated(rng):
    with pytest.raises(TypeError, match="Precomputed"):
        hmm.simulate(random_model(rng, 2, "precomputed"), 3)
    with pytest.raises(ValueError, match="n_trials must be given"):
        hmm.simulate(random_model(rng, 2, "multinomial"), 3)
    assert hmm.simulate(random_model(rng, 2, "diag"), 0, size=2).observations.shape == (2, 0, 3)
    assert hmm.simulate(random_model(rng, 2, "full"), 4, size=0).observations.shape == (0, 4, 3)


def test_the_stationary_distribution_is_the_long_run_average(rng):
    transition = rng.random((200, 6, 6)) * (rng.random((200, 6, 6)) < 0.25)
    transition += np.eye(6) * ~transition.any(axis=2, keepdims=True)
    transition /= transition.sum(axis=2, keepdims=True)
    model = hmm.Model(rng.dirichlet(np.ones(6), 200), transition, hmm.Precomputed())
    limit = (transition + np.eye(6)) / 2  # It has the same average, and no cycles.
    for _ in range(40):
        limit = limit @ limit
        limit /= limit.sum(axis=2, keepdims=True)
    assert_close(hmm.stationary_distribution(model), (model.initial[:, None] @ limit)[:, 0])


def test_a_chain_that_mixes_too_slowly_for_float64():
    model = hmm.Model.from_logits([0, 0], [[0, -1000], [-1001, 0]], hmm.Precomputed())
    assert_close(hmm.stationary_distribution(model), np.array([1, np.e]) / (1 + np.e))
