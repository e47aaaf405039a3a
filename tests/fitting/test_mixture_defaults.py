"""What default options find. A best known value is the highest of 768 starts."""

import numpy as np
import pytest
from sklearn.datasets import load_iris

from gpustats import mixture
from tests.fitting.data import r_data

BEST_KNOWN = {
    "SP500": (lambda: r_data("MASS", "SP500", ["dat"]), 2, -3619.830),
    "geyser": (lambda: r_data("MASS", "geyser", ["waiting", "duration"]), 3, -1363.989),
    "crabs": (lambda: r_data("MASS", "crabs", ["FL", "RW", "CL", "CW", "BD"]), 4, -1223.693),
    "iris": (lambda: load_iris().data, 3, -180.185),
}


def faithful():
    return r_data("datasets", "faithful", ["eruptions", "waiting"]) * [1e-3, 1]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", BEST_KNOWN)
def test_the_best_known_maximum(real_device, name, seed):
    load, n_components, best = BEST_KNOWN[name]
    fit = mixture.fit(load(), n_components, rng=seed, device=real_device)
    assert fit.converged and fit.log_likelihood == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize("name", BEST_KNOWN)
def test_the_drop_in_finds_it_too(real_device, monkeypatch, name):
    monkeypatch.setenv("GPUSTATS_DEVICE", real_device)
    load, n_components, best = BEST_KNOWN[name]
    x = load()
    fitted = mixture.GaussianMixture(n_components, random_state=0).fit(x)
    assert fitted.converged_ and fitted.score(x) * len(x) == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize("n_rows", [20_000, pytest.param(400_000, marks=pytest.mark.long)])
def test_overlapping_components_are_climbed_to_the_top(real_device, dtype, rng, n_rows):
    x = (rng.normal(size=n_rows) + 2.5 * (rng.random(n_rows) < 0.2)).astype(dtype)
    fit = mixture.fit(x, 2, rng=0, device=real_device)
    assert fit.converged and fit.model.weights == pytest.approx([0.8, 0.2], abs=0.02)
    exact = {"dtype": np.float64, "device": real_device}
    top = mixture.fit(x, 2, init=fit.model, tol=0, max_iter=400, **exact).log_likelihood
    assert top - mixture.logpdf(x, fit.model, **exact).sum() < 0.01


def test_a_bootstrap_from_the_fit_has_the_whole_error(real_device, rng):
    x = BEST_KNOWN["SP500"][0]()
    fit = mixture.fit(x, 2, rng=0, device=real_device)
    weights = rng.poisson(1, (60, len(x)))
    again = mixture.fit(x, 2, init=fit.model, sample_weight=weights, device=real_device)
    assert again.model.weights[:, 0].std() == pytest.approx(0.07, abs=0.025)


@pytest.mark.long
def test_select_tells_a_scale_mixture(real_device):
    rng = np.random.default_rng(0)
    x = rng.normal(size=50_000) * np.where(rng.random(50_000) < 0.2, 2, 1)
    fewer = {"n_components": range(1, 5), "covariance_type": "full"} if real_device == "cpu" else {}
    assert mixture.select(x, **fewer, rng=0, device=real_device).best.model.n_components == 2


def test_a_tight_cluster_of_distinct_rows_has_not_collapsed(real_device, rng):
    x = np.r_[rng.normal(size=1000), rng.normal(5, 5e-4, 1000)]
    best = mixture.select(x, range(1, 5), rng=0, device=real_device).best
    assert np.sqrt(best.model.covariances.ravel()) == pytest.approx([1, 5e-4], rel=0.1)


def test_a_small_dense_cluster_is_found(real_device, rng):
    x = np.r_[rng.normal([2, -1.5], 0.15, (150, 2)), rng.normal(0, 2, (2850, 2))]
    truth = mixture.Model([0.05, 0.95], [[2, -1.5], [0, 0]], [0.15**2, 4], "spherical")
    fit = mixture.fit(x, 2, rng=0, device=real_device)
    assert fit.log_likelihood >= mixture.logpdf(x, truth, device="cpu").sum()


def test_a_saddle_is_not_convergence(device, rng):
    x = rng.normal(size=(400, 2)) + 8 * (np.arange(400) % 2)[:, None]
    twins = mixture.Model([0.5, 0.5], [x.mean(axis=0)] * 2, [np.cov(x.T, ddof=0)] * 2)
    for init in ("random", twins):
        fit = mixture.fit(x, 2, init=init, rng=0, device=device)
        assert np.sort(fit.model.means[:, 0]) == pytest.approx([0, 8], abs=0.3)


def test_a_column_in_small_units_keeps_its_variances(real_device):
    x, options = faithful(), {"device": real_device}
    model = mixture.fit(x, 2, rng=0, **options).model
    stepped = mixture.em_step(x, model, **options).model
    for found in (model, stepped, mixture.update(mixture.statistics(x, model, **options))):
        assert found.covariances[:, 0, 0] == pytest.approx([0.0692e-6, 0.170e-6], rel=2e-3)


@pytest.mark.filterwarnings("ignore:The fit is degenerate")
def test_a_glitch_does_not_set_the_floor(real_device, rng):
    x = np.r_[rng.normal(size=1000), rng.normal(5, 1, 999), 1e9]
    model = mixture.fit(x, 3, rng=0, device=real_device).model
    assert model.covariances[:2].ravel() == pytest.approx([1, 1], rel=0.15)


def test_our_starts_give_one_order_and_the_users_keep_theirs(device, rng):
    x = rng.normal(size=(4, 90, 1)) + 9 * (np.arange(90) % 3)[:, None]
    assert (np.diff(mixture.fit(x, 3, rng=0, device=device).model.means[..., 0]) > 5).all()
    given = mixture.Model(np.ones(3) / 3, [[18], [0], [9]], np.ones((3, 1, 1)))
    for start in ({"init": given}, {"means_init": given.means}):
        means = mixture.fit(x, 3, device=device, **start).model.means
        assert abs(means - given.means).max() < 1


def test_asking_for_a_few_starts_never_gives_fewer_than_the_default():
    x = BEST_KNOWN["geyser"][0]()
    default, asked = (mixture.fit(x, 3, n_init=n, rng=0, device="cpu") for n in (None, 3))
    assert asked.log_likelihood == default.log_likelihood
