import dataclasses

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

from gpustats import NumericalWarning, smc
from gpustats._runtime.device import current_card
from tests.accuracy import assert_close, assert_log_close
from tests.smc.problems import (
    IN_A_BLOCK,
    IN_TILES,
    RANDOM_WALK,
    TWO_RANDOM_WALKS,
    assert_same_result,
    assert_unbiased,
    gappy_observations,
    nile_problem,
    random_model,
)

either_path = pytest.mark.parametrize("n_particles", [IN_A_BLOCK, IN_TILES])
each_size = pytest.mark.parametrize(
    ("n_particles", "n_states", "n_observed"),
    [
        (1, 1, 1),
        (1024, 4, 2),
        (1100, 1, 1),
        (257, 7, 9),
        (70, 16, 3),
        (4500, 4, 2),
        (130, 21, 18),
        (1100, 24, 1),
        (130, 40, 3),
        (130, 3, 40),
    ],
)


@pytest.mark.parametrize(("n_states", "n_observed"), [(1, 1), (4, 2), (7, 3)])
def test_a_batch_that_fills_the_card_agrees_too(cupy, dtype, rng, n_states, n_observed):
    """Such a batch gives each thread more particles. In float32 only resampling would part them."""
    count = 4 * current_card().multiprocessors + 1
    model = random_model(rng, n_states, n_observed)
    series = gappy_observations(rng, (count,), n_observed).astype(dtype)
    options = {"n_particles": 600, "ess_threshold": float(dtype == np.float64), "rng": 5}
    found = smc.filter(series, model, device="cuda", **options)
    assert_same_result(found, smc.filter(series, model, device="cpu", **options), dtype)


@each_size
@pytest.mark.parametrize("threshold", [0, 0.7, 1])
def test_the_back_ends_agree_in_float64(cupy, rng, n_particles, n_states, n_observed, threshold):
    model = random_model(rng, n_states, n_observed, (2,))
    observations = gappy_observations(rng, (2,), n_observed)
    options = {"n_particles": n_particles, "ess_threshold": threshold, "rng": 5}
    assert_same_result(
        smc.filter(observations, model, device="cuda", **options),
        smc.filter(observations, model, device="cpu", **options),
    )


@pytest.mark.parametrize("resampling", ["systematic", "residual"])
@pytest.mark.parametrize(("n_particles", "n_states"), [(4100, 2), (130, 40)])
def test_steps_that_are_replayed_from_a_graph_agree(cupy, rng, n_particles, n_states, resampling):
    """After the first step come 16 replays of four, and three steps more."""
    model, series = random_model(rng, n_states, 2), rng.normal(size=(68, 2))
    options = {"n_particles": n_particles, "resampling": resampling, "rng": 5}
    for function in (smc.filter, smc.smooth)[: 1 + (n_states == 2)]:
        found, expected = (function(series, model, device=d, **options) for d in ("cuda", "cpu"))
        assert_log_close(found.log_likelihood, expected.log_likelihood)
        assert_close(found.mean, expected.mean)


@each_size
def test_a_step_weighs_as_scipy_does(device, dtype, rng, n_particles, n_states, n_observed):
    model = random_model(rng, n_states, n_observed)
    particles = rng.standard_normal((n_particles, n_states)).astype(dtype)
    log_weights = (1e4 + 0.5 * rng.standard_normal(n_particles)).astype(dtype)
    observation, seen = rng.standard_normal(n_observed).astype(dtype), np.arange(n_observed) != 1
    observation[~seen] = np.nan
    arguments, options = (particles, log_weights, observation, model), {"t": 3, "rng": 5}
    found = smc.step(*arguments, ess_threshold=0, device=device, **options)
    assert found.particles.dtype == found.log_weights.dtype == dtype

    noise = stats.multivariate_normal(cov=model.observation_covariance[seen][:, seen])
    expected = log_weights - logsumexp(log_weights.astype(float))
    expected += noise.logpdf((observation - found.particles @ model.observation_matrix.T)[:, seen])
    assert_log_close(found.log_likelihood, logsumexp(expected), dtype)
    assert_log_close(found.log_weights, expected - logsumexp(expected), dtype)
    reference = smc.step(*arguments, ess_threshold=0, dtype=float, device="cpu", **options)
    assert_close(found.particles, reference.particles, dtype)


@either_path
def test_a_step_resamples_systematically(device, dtype, rng, n_particles):
    still = smc.LinearGaussian(1, 0, 1, 1, 0, 0)
    log_weights = np.where(rng.random(n_particles) < 0.3, -np.inf, rng.standard_normal(n_particles))
    particles = np.arange(n_particles, dtype=dtype)
    found = smc.step(particles, log_weights, np.nan, still, t=0, ess_threshold=1, device=device)
    counts = np.bincount(found.particles[:, 0].astype(int), minlength=n_particles)
    expected = n_particles * np.exp(log_weights - logsumexp(log_weights))
    assert ((counts == np.floor(expected)) | (counts == np.ceil(expected))).all()
    assert_log_close(found.log_weights, np.full(n_particles, -np.log(n_particles)), dtype)


@either_path
def test_steps_make_the_draws_of_the_filter(device, rng, n_particles):
    model, observations = random_model(rng, 4, 2, (2,)), gappy_observations(rng, (), 2)
    options = {"rng": 8, "device": device}
    cloud, total = (smc.initial_particles(model, n_particles, **options), np.zeros(n_particles)), 0
    for t, observation in enumerate(observations):
        *cloud, log_likelihood = smc.step(*cloud, observation, model, t=t, **options)
        total += log_likelihood
    whole = smc.filter(observations, model, n_particles=n_particles, **options)
    assert_log_close(total, whole.log_likelihood)


@pytest.mark.parametrize("threshold", [0, 0.5, 1])
@pytest.mark.parametrize(
    ("series", "model", "exact"),
    [
        ([[0.5], [-0.3], [1], [2]], RANDOM_WALK, -6.169229),
        ([[0.5], [np.nan], [1]], RANDOM_WALK, -2.953689),
        ([[0.5, np.nan]], TWO_RANDOM_WALKS, -1.328012),
    ],
)
@pytest.mark.long
def test_the_likelihood_is_unbiased(device, dtype, series, model, exact, threshold):
    batch = np.array([series] * 300, dtype)
    found = smc.filter(batch, model, n_particles=256, ess_threshold=threshold, rng=1, device=device)
    assert_unbiased(found.log_likelihood, exact)


@pytest.mark.parametrize(("n_filters", "n_particles"), [(40, 1024), (10, IN_TILES)])
def test_moments_approach_the_kalman_filters(device, dtype, rng, n_filters, n_particles):
    model, series = random_model(rng, 4, 2), gappy_observations(rng, (), 2)
    exact, batch = smc.kalman_filter(series, model), np.array([series] * n_filters, dtype)
    found = smc.filter(batch, model, n_particles=n_particles, ess_threshold=1, rng=1, device=device)
    assert abs(found.log_likelihood.mean() - exact.log_likelihood) < 0.03
    assert (abs(found.mean.mean(axis=0) - exact.mean) < 0.04 * np.sqrt(exact.variance)).all()
    np.testing.assert_allclose(found.variance.mean(axis=0), exact.variance, rtol=0.05)
    np.testing.assert_allclose(found.ess[:, 1], n_particles, rtol=1e-5)


@pytest.mark.parametrize("n_particles", [1024, IN_TILES])
def test_the_nile_and_an_outlier_in_it(device, dtype, n_particles):
    flows, model = nile_problem()
    series = np.array([flows, flows], dtype)[..., None]
    series[1, 40] = 5000
    with pytest.warns(NumericalWarning, match="collapsed at step 40 for member 1:"):
        found = smc.filter(series, model, n_particles=n_particles, rng=0, device=device)
    assert found[0].log_likelihood == pytest.approx(-632.545625, abs=30 / np.sqrt(n_particles))


@either_path
def test_the_variance_of_a_cloud_far_from_zero_in_float32(device, n_particles):
    model = smc.LinearGaussian(1, 0, 1, 1, 1e4, 2 / 3)
    options = {"n_particles": n_particles, "rng": 0, "dtype": np.float32, "device": device}
    cloud = smc.initial_particles(model, **options).astype(float)
    assert_close(smc.filter([np.nan], model, **options).variance, [[cloud.var()]], np.float32)
    assert cloud.var() == pytest.approx(2 / 3, rel=0.25)


@either_path
def test_process_noise_that_float32_rounds_away_is_said_aloud(device, n_particles):
    levels = np.float32([[1e2], [1e6]])
    model, series = smc.LinearGaussian(1, 1e-4, 1, 1, levels, 1), levels[:, None]
    with pytest.warns(NumericalWarning, match="step 0 for member 1 .* dtype=float64"):
        smc.filter(series, model, n_particles=n_particles, device=device)
    smc.filter(series, model, n_particles=n_particles, dtype=float, device=device)


@either_path
def test_pieces_change_nothing(device, rng, small_pieces, n_particles):
    model, observations = random_model(rng, 4, 2, (2,)), gappy_observations(rng, (2, 1), 2)
    whole = smc.filter(observations, model, n_particles=n_particles, rng=2, device=device)
    small_pieces()
    found = smc.filter(observations, model, n_particles=n_particles, rng=2, device=device)
    assert_same_result(found, whole)


@either_path
def test_an_observation_that_no_particle_can_explain(device, n_particles):
    series = np.array([[0, 1, 0], [0, 1e200, 0]])[..., None]
    with pytest.warns(NumericalWarning, match="collapsed at step 1 for member 1:"):
        found = smc.filter(series, RANDOM_WALK, n_particles=n_particles, device=device)
    assert np.isfinite(found.log_likelihood[0]) and found.log_likelihood[1] == -np.inf


@either_path
def test_a_filter_whose_state_overflows_fails_alone(device, n_particles):
    model = dataclasses.replace(RANDOM_WALK, transition_matrix=[[[1]], [[1e200]]])
    with pytest.warns(NumericalWarning, match="NaN at step 2 for member 1,"):
        found = smc.filter([0, np.nan, np.nan], model, n_particles=n_particles, device=device)
    assert np.isnan(found.log_likelihood).tolist() == [False, True]


@either_path
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("particles", np.nan),
        ("particles", np.inf),
        ("log_weights", np.nan),
        ("observation", np.inf),
    ],
)
def test_a_bad_value_in_a_step_is_named(device, n_particles, name, value):
    given = {"particles": np.zeros((n_particles, 1)), "log_weights": np.zeros(n_particles)}
    given["observation"] = np.zeros(1)
    given[name][0] = value
    with pytest.raises(ValueError, match=rf"{name}\[0(, 0)?\] is {value}"):
        smc.step(**given, model=RANDOM_WALK, t=0, device=device)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": [0, np.inf]}, r"observations\[1, 0\] is inf"),
        ({"observations": np.zeros((3, 4))}, r"scalar series is \(B, T, 1\)"),
        ({"n_particles": 0}, "n_particles is 0"),
        ({"ess_threshold": 2}, "ess_threshold is 2"),
    ],
)
def test_bad_arguments(device, change, message):
    with pytest.raises(ValueError, match=message):
        smc.filter(**{"observations": [0.0], "model": RANDOM_WALK, "device": device} | change)


@either_path
def test_no_filters_and_no_steps(device, n_particles):
    options = {"n_particles": n_particles, "device": device}
    assert smc.filter(np.zeros((0, 3, 1)), RANDOM_WALK, **options).mean.shape == (0, 3, 1)
    assert smc.filter(np.zeros((2, 0, 1)), RANDOM_WALK, **options).log_likelihood.tolist() == [0, 0]
