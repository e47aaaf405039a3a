"""Rescaling and shifting each column, by 1e-8 to 1e8, gives the same fit in the new units."""

import numpy as np
import pytest

from gpustats import gp, hmm, mixture

KINDS = ["full", "tied", "diag", "spherical"]
SEEDS = range(3)


def converted(x, seed, common=False):
    """The columns in other units, with their scales and shifts. A shift keeps nine digits."""
    rng, n_columns = np.random.default_rng([seed, 1]), x.shape[1]
    scales = 10 ** rng.uniform(-8, 8, 1 if common else n_columns) * np.ones(n_columns)
    shifts = scales * rng.choice([-1, 1], n_columns) * 10 ** rng.uniform(-8, 6, n_columns)
    return x * scales + shifts, scales, shifts


def regimes(seed):
    rng = np.random.default_rng(seed)
    states = (rng.random(300) < 0.1).cumsum() % 3
    return 2.5 * rng.normal(size=(3, 3))[states] + rng.normal(size=(300, 3)) @ np.tri(3) / 2


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", [mixture, hmm], ids=["mixture", "hmm"])
def test_gaussians(real_device, family, kind, seed):
    x = regimes(seed)
    other, scales, shifts = converted(x, seed, common=kind == "spherical")
    fit, same = (
        family.fit(a, 3, covariance_type=kind, rng=0, device=real_device) for a in (x, other)
    )
    jacobian = len(x) * np.log(scales).sum()
    assert same.log_likelihood + jacobian == pytest.approx(fit.log_likelihood, abs=1e-4)
    means = [getattr(own.model, "emission", own.model).means for own in (fit, same)]
    assert (means[1] - shifts) / scales == pytest.approx(means[0], abs=1e-3)


@pytest.mark.parametrize("seed", SEEDS)
def test_mixtures_in_each_state(real_device, seed):
    x = regimes(seed) + 6 * (np.arange(300) % 2)[:, None]
    other, scales, _ = converted(x, seed)
    fit, same = (hmm.fit(a, 2, emission=hmm.Mixture, rng=0, device=real_device) for a in (x, other))
    jacobian = len(x) * np.log(scales).sum()
    assert same.log_likelihood + jacobian == pytest.approx(fit.log_likelihood, abs=1e-4)


@pytest.mark.parametrize("emission", [hmm.Gaussian, hmm.Mixture])
def test_a_chains_start_is_the_same_in_any_units(device, emission):
    x = regimes(0)
    other, scales, shifts = converted(x, 0)
    options = {"emission": emission, "max_iter": 0, "rng": 0, "device": device}
    means = [hmm.fit(a, 7, **options).model.emission.means for a in (x, other)]
    assert (means[1] - shifts) / scales == pytest.approx(means[0], abs=1e-6)


@pytest.mark.parametrize("seed", SEEDS)
def test_select_and_the_drop_ins(real_device, monkeypatch, seed):
    monkeypatch.setenv("GPUSTATS_DEVICE", real_device)
    x = regimes(seed)
    other, scales, _ = converted(x, seed)
    tables = [
        mixture.select(a, range(1, 4), covariance_type=KINDS[:3], rng=0).table for a in (x, other)
    ]
    assert tables[1]["bic"] - 600 * np.log(scales).sum() == pytest.approx(
        tables[0]["bic"], abs=1e-3
    )
    for kind in (mixture.GaussianMixture, hmm.GaussianHMM):
        labels = [kind(3, random_state=0).fit(a).predict(a) for a in (x, other)]
        assert (labels[0] == labels[1]).all()


COVARIANCES = {
    "isotropic": gp.Matern(),
    "by column": gp.RBF([1, 1]),
    "periodic": gp.Periodic(columns=0) + gp.Matern(nu=2.5, columns=1),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", COVARIANCES)
def test_gaussian_processes(real_device, name, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, [12, 3], (60, 2))
    y = (np.sin(2 * x[:, :1]) + np.cos(x[:, 1:] ** 2 / 2)) + 0.1 * rng.normal(size=(60, 2))
    other_x, (other_y, scales, shifts) = (
        converted(x, seed, name == "isotropic")[0],
        converted(y, seed + 9),
    )
    fit, same = (
        gp.fit(*data, COVARIANCES[name], device=real_device)
        for data in ((x, y), (other_x, other_y))
    )
    total = same.log_marginal_likelihood + 60 * np.log(scales).sum()
    assert total == pytest.approx(fit.log_marginal_likelihood, abs=1e-3)
    found = (same.posterior.predict_mean(other_x[:5]) - shifts) / scales
    assert found == pytest.approx(fit.posterior.predict_mean(x[:5]), abs=2e-3)
