import numpy as np
import pytest
from scipy.special import softmax

from gpustats import smc
from tests.smc.problems import (
    IN_A_BLOCK,
    IN_TILES,
    RANDOM_WALK,
    assert_same_result,
    assert_unbiased,
)

METHODS = ["systematic", "stratified", "multinomial", "residual"]
each_method = pytest.mark.parametrize("method", METHODS)


@pytest.mark.parametrize("n_particles", [1, 33, 1024, 1025, 2**20])
def test_counts_are_the_floor_or_the_ceiling(device, dtype, rng, n_particles):
    log_weights = (1000 + rng.standard_normal(n_particles)).astype(dtype)
    log_weights[1:][rng.random(n_particles - 1) < 0.3] = -np.inf
    ancestors = smc.resample(log_weights, rng=1, device=device)
    counts = np.bincount(ancestors, minlength=n_particles)
    expected = n_particles * softmax(log_weights.astype(float))
    assert ((counts == np.floor(expected)) | (counts == np.ceil(expected))).all()
    assert len(ancestors) == n_particles and (np.diff(ancestors) >= 0).all()
    if dtype == np.float64:
        np.testing.assert_array_equal(ancestors, smc.resample(log_weights, rng=1, device="cpu"))


@pytest.mark.parametrize("spread", [2, 6])
def test_a_few_particles_have_thousands_of_offspring(cupy, rng, spread):
    log_weights = spread * rng.standard_normal((3, 9001)) + np.linspace(0, 4, 9001)
    found, expected = (smc.resample(log_weights, rng=1, device=own) for own in ("cuda", "cpu"))
    assert max(np.bincount(row // 1024).max() for row in expected) > 3000
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize("n_particles", [1, 1025, pytest.param(2**20, marks=pytest.mark.long)])
def test_no_ancestor_has_zero_weight(device, dtype, rng, method, n_particles):
    log_weights = (1000 + rng.standard_normal(n_particles)).astype(dtype)
    log_weights[1:][rng.random(n_particles - 1) < 0.3] = -np.inf
    ancestors = smc.resample(log_weights, method=method, rng=1, device=device)
    counts = np.bincount(ancestors, minlength=n_particles)
    expected = n_particles * softmax(log_weights.astype(float))
    assert not counts[expected == 0].any()
    if method == "residual":
        assert (counts >= np.floor(expected * (1 - 1e-6))).all()
    if method == "stratified":
        assert (abs(counts - expected) < 2).all() and (np.diff(ancestors) >= 0).all()
    if dtype == np.float64:
        reference = smc.resample(log_weights, method=method, rng=1, device="cpu")
        assert (ancestors != reference).sum() <= n_particles // 2**19


@pytest.mark.parametrize(
    ("method", "variances"),
    [
        ("systematic", [0.24, 0.16, 0.16, 0.24]),
        ("stratified", [0.24, 0.40, 0.40, 0.24]),
        ("multinomial", [0.36, 0.64, 0.84, 0.96]),
        ("residual", [0.32, 0.48, 0.18, 0.42]),
    ],
)
def test_counts_have_the_methods_mean_and_variance(device, method, variances):
    log_weights = np.broadcast_to(np.log([0.1, 0.2, 0.3, 0.4]), (2000, 4))
    ancestors = smc.resample(log_weights, method=method, rng=0, device=device)
    counts = (ancestors[..., None] == np.arange(4)).sum(axis=1)
    assert counts.mean(axis=0) == pytest.approx([0.4, 0.8, 1.2, 1.6], abs=0.06)
    assert counts.var(axis=0) == pytest.approx(variances, rel=0.15)


@pytest.mark.parametrize("method", ["systematic", "stratified", "residual"])
@pytest.mark.parametrize("n_particles", [49, 3001])
def test_equal_weights_keep_every_particle(device, dtype, method, n_particles):
    found = smc.resample(np.full(n_particles, 0.1, dtype), method=method, rng=0, device=device)
    np.testing.assert_array_equal(found, np.arange(n_particles))


@each_method
@pytest.mark.parametrize("only", [0, 2500, 4999])
def test_one_particle_with_all_the_weight(device, dtype, method, only):
    log_weights = np.where(np.arange(5000) == only, -1e30, -np.inf).astype(dtype)
    assert (smc.resample(log_weights, method=method, device=device) == only).all()


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize("n_particles", [IN_A_BLOCK, IN_TILES])
def test_the_back_ends_filter_alike(cupy, rng, method, n_particles):
    series = rng.standard_normal((3, 6, 1))
    options = {"n_particles": n_particles, "resampling": method, "rng": 3, "ess_threshold": 0.7}
    found = smc.filter(series, RANDOM_WALK, device="cuda", **options)
    assert_same_result(found, smc.filter(series, RANDOM_WALK, device="cpu", **options))
    usual = smc.filter(series, RANDOM_WALK, device="cuda", **options | {"resampling": "systematic"})
    assert (found.log_likelihood != usual.log_likelihood).all()


@pytest.mark.long
@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize("threshold", [0, 0.5, 1])
def test_the_likelihood_is_unbiased(device, dtype, method, threshold):
    series = np.array([[[0.5], [-0.3], [1], [2]]] * 300, dtype)
    options = {"n_particles": 256, "ess_threshold": threshold, "resampling": method, "rng": 1}
    found = smc.filter(series, RANDOM_WALK, device=device, **options)
    assert_unbiased(found.log_likelihood, -6.169229)


def test_an_unknown_method():
    with pytest.raises(ValueError, match="resampling is 'best'; it must be 'systematic' or"):
        smc.filter([0.0], RANDOM_WALK, resampling="best")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0, np.nan], r"\[1, 1\] is nan"),
        ([np.inf, 0], r"\[1, 0\] is inf"),
        ([-np.inf] * 2, "throughout"),
    ],
)
def test_bad_weights(device, row, message):
    with pytest.raises(ValueError, match=f"log_weights.*{message}"):
        smc.resample([[0, 0], row], device=device)
    assert smc.resample([[0, 0], row], device=device, check=False).tolist() == [[0, 1], [0, 1]]


def test_an_empty_batch(device):
    assert smc.resample(np.zeros((0, 5)), device=device).shape == (0, 5)
