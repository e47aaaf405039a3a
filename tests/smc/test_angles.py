"""Entries of the state that a model wraps have circular moments."""

import numpy as np
import pytest
from scipy import stats

from gpustats import smc

WRAPS = {
    "vonmises": (lambda heading, rng: rng.vonmises(heading, 200), -np.pi),
    "remainder": (lambda heading, rng: rng.normal(heading, 0.07) % (2 * np.pi), 0),
    "arctan2": (lambda h, rng: np.arctan2(rng.normal(np.sin(h), 0.07), np.cos(h)), -np.pi),
}


def compass(name):
    """A heading at the seam of its turn, beside a count and a plain number."""
    turn, low = WRAPS[name]
    return smc.Model(
        lambda rng, p: (rng.poisson(5), low, rng.normal()),
        lambda s, rng, p, t: (s[0] + rng.poisson(1), turn(s[1], rng), rng.normal(s[2])),
        lambda s, p, t: smc.VonMises(s[1], 50),
    ), low


@pytest.mark.parametrize("n_particles", [200, 5000])
@pytest.mark.parametrize("name", WRAPS)
def test_a_filter_has_the_circular_moments_of_its_particles(device, dtype, name, n_particles):
    model, low = compass(name)
    seen, options = np.full(3, low, dtype), {"rng": 0, "device": device, "ess_threshold": 0}
    found = smc.filter(seen, model, n_particles=n_particles, quantiles=[0.1, 0.9], **options)
    weights = np.exp(found.log_weights.astype(float))
    resultant = weights @ np.exp(1j * found.particles[:, 1]) / weights.sum()
    assert np.exp(1j * found.mean[-1, 1]) == pytest.approx(resultant / abs(resultant), abs=1e-4)
    assert found.variance[-1, 1] == pytest.approx(-2 * np.log(abs(resultant)), rel=1e-3)
    assert low - 1e-6 <= found.mean[:, 1].min() <= found.mean[:, 1].max() <= low + 2 * np.pi + 1e-6
    assert found.variance[:, 1].max() < 0.02 and 0 < np.diff(found.quantiles[-1, :, 1]) < 0.4
    assert found.mean[-1, ::2] == pytest.approx(weights @ found.particles[:, ::2], abs=1e-3)
    later = smc.step(found.particles, found.log_weights, seen[:1], model, t=3, **options)
    assert later.particles.shape == (n_particles, 3)


def test_smoothed_paths_have_theirs(device):
    model, low = compass("vonmises")
    found = smc.smooth(np.full(3, low), model, n_particles=256, n_paths=64, rng=0, device=device)
    turn = {"low": -np.pi, "high": np.pi, "axis": 1}
    assert found.mean[:, 1] == pytest.approx(stats.circmean(found.paths[..., 1], **turn))
    assert found.variance[:, 1] == pytest.approx(stats.circstd(found.paths[..., 1], **turn) ** 2)


def test_a_heading_that_is_drawn_once_is_an_angle_and_one_that_drifts_freely_is_not(device):
    model = smc.Model(
        lambda rng, p: (rng.vonmises(np.pi, 20), rng.vonmises(0, 20)),
        lambda s, rng, p, t: (s[0], rng.normal(s[1] + 4, 0.1)),
        lambda s, p, t: smc.VonMises(s[0], 1),
    )
    mean = smc.filter([np.pi] * 2, model, n_particles=256, rng=0, device=device).mean[-1]
    assert abs(mean) == pytest.approx([np.pi, 8], abs=0.1)
