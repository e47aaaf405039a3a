import numpy as np
import pytest
from scipy.special import softmax

from gpustats import smc


@pytest.mark.parametrize("n_particles", [1, 33, 2048, 2049, 2**20])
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


def test_mean_counts_follow_the_weights(device):
    log_weights = np.broadcast_to(np.log([0.1, 0.2, 0.3, 0.4]), (1000, 4))
    ancestors = smc.resample(log_weights, rng=0, device=device)
    assert np.bincount(ancestors.ravel()) / 1000 == pytest.approx([0.4, 0.8, 1.2, 1.6], abs=0.06)


@pytest.mark.parametrize("only", [0, 2500, 4999])
def test_one_particle_with_all_the_weight(device, dtype, only):
    log_weights = np.where(np.arange(5000) == only, -1e30, -np.inf).astype(dtype)
    assert (smc.resample(log_weights, device=device) == only).all()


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
