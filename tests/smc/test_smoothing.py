import numpy as np
import pytest
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

from gpustats import NumericalError, NumericalWarning, smc
from tests.accuracy import assert_close
from tests.smc.problems import (
    IN_A_BLOCK,
    IN_TILES,
    LEVEL,
    RANDOM_WALK,
    dry,
    exact_level,
    gappy_observations,
    random_model,
)

each_method = pytest.mark.parametrize("method", ["backward", "ancestral"])


def kalman_smoother(series, model):
    moving, size = model.transition_matrix, model.state_size
    smoother = KalmanSmoother(model.observation_size, size)
    smoother.bind(series.copy())
    smoother["transition"], smoother["selection"] = moving, np.eye(size)
    smoother["state_cov"], smoother["design"] = model.process_covariance, model.observation_matrix
    smoother["obs_cov"] = model.observation_covariance
    first = moving @ model.initial_covariance @ moving.T + model.process_covariance
    smoother.initialize_known(moving @ model.initial_mean, first)
    return smoother.smooth()


@pytest.mark.long
@each_method
def test_paths_agree_with_the_kalman_smoother(device, dtype, rng, method):
    model, series = random_model(rng, 4, 2), 2 * gappy_observations(rng, (), 2)
    model = smc.LinearGaussian(**model._fields() | {"process_covariance": 0.5 * np.eye(4) + 0.2})
    options = {"method": method, "n_particles": 300, "n_paths": 100, "rng": 0, "device": device}
    found = smc.smooth(np.array([series] * 50, dtype), model, **options)
    exact, paths = kalman_smoother(series, model), np.concatenate(found.paths, axis=1)
    variance = np.diagonal(exact.smoothed_state_cov)
    assert (abs(found.mean.mean(axis=0) - exact.smoothed_state.T) < 0.08 * variance**0.5).all()
    np.testing.assert_allclose(paths.var(axis=1), variance, rtol=0.1)
    assert_close(found.variance, found.paths.var(axis=2, dtype=float), dtype)
    lagged = np.cov(paths[3].T, paths[2].T)[:4, 4:]
    np.testing.assert_allclose(lagged, exact.smoothed_state_autocov[..., 2], atol=0.1)


@pytest.mark.long
def test_backward_sampling_uses_each_steps_own_covariates_and_time(device, dtype):
    series, rain = np.array([1.5, np.nan, -1, np.nan, 4]), np.array([0.3, -1, 0, 1, 0])
    model = LEVEL.replace(memory=0.9, push=2, trend=0.3, process=0.7)
    options = {"n_particles": 300, "n_paths": 100, "rng": 0, "dtype": dtype, "device": device}
    found = smc.smooth(
        np.tile(series[:, None], (30, 1, 1)), model, covariates={"rain": rain}, **options
    )
    _, mean, variance = exact_level(series, rain, model)
    np.testing.assert_allclose(found["level"].mean.mean(axis=0), mean, atol=0.06)
    np.testing.assert_allclose(found["level"].paths.var(axis=(0, 2)), variance, rtol=0.12)


@each_method
@pytest.mark.parametrize("n_particles", [IN_A_BLOCK, IN_TILES])
def test_the_back_ends_agree_on_a_ragged_batch(cupy, rng, small_pieces, method, n_particles):
    series, model = rng.standard_normal(7), LEVEL.replace(push=[1, 2, 3], trend=0.1)
    options = {"method": method, "n_particles": n_particles, "n_paths": 9, "lengths": [2, 0, 5]}
    options |= {"covariates": {"rain": rng.random(7) / 3}, "rng": 1}
    found = smc.smooth(series, model, device="cuda", **options)
    assert_close(found.paths, smc.smooth(series, model, device="cpu", **options).paths)
    assert found[2].paths.shape == (5, 9, 1)
    small_pieces()
    assert_close(found.paths, smc.smooth(series, model, device="cpu", **options).paths)


def test_ancestral_paths_of_an_epidemic_are_possible_ones(device):
    options = {"n_particles": 128, "dtype": np.float32, "rng": 0, "device": device}
    found = smc.smooth([3, 9, 14], smc.sir(30), **options)
    assert (np.diff(found["susceptible"].paths, axis=0) <= 0).all()
    assert (np.diff(found.paths.sum(axis=-1), axis=0) <= 0).all()
    with pytest.raises(ValueError, match="needs the transition's density"):
        smc.smooth([3], smc.sir(30), method="backward")


def test_paths_that_have_merged_are_said_aloud(device, rng):
    series, options = rng.standard_normal(150), {"n_particles": 100, "rng": 0, "device": device}
    with pytest.warns(NumericalWarning, match="descend from fewer than 4 particles"):
        smc.smooth(series, RANDOM_WALK, method="ancestral", n_paths=64, **options)
    assert len(np.unique(smc.smooth(series[:40], RANDOM_WALK, n_paths=64, **options).paths[0])) > 20


def test_an_impossible_series_has_no_paths(device):
    series = np.array([[0, 1e200], [0, 1]])[..., None]
    with pytest.warns(NumericalWarning, match="-inf from step 1 for member 0"):
        found = smc.smooth(series, RANDOM_WALK, n_particles=300, n_paths=5, device=device)
    assert np.isnan(found.paths[0]).all() and np.isfinite(found.paths[1]).all()


def test_a_density_that_is_nan(device):
    with pytest.raises(NumericalError, match="Check that transition_logpdf"):
        smc.smooth(
            [0, 0], LEVEL.replace(process=0), n_particles=300, covariates=dry(2), device=device
        )
