"""Regimes and components that a race's sample lacks. The best known fit is from the truth."""

import dask.array as da
import numpy as np
import pytest

from gpustats import distributions as dist
from gpustats import hmm, mixture
from gpustats._fitting import probing
from gpustats._fitting.racing import Schedule
from gpustats._latent import search
from tests.interruption import fit_so_far

MEANS = np.array([[0, 0], [9, 1], [4, -6], [-5, 7]])
RATES = np.array([[20, 5], [4, 40], [60, 60], [1, 0.2]])


def regimes(n_rows=60_000):
    """Two common states, and two that each come in one burst. Also their counted chain."""
    rng = np.random.default_rng(0)
    states = rng.integers(2, size=n_rows // 50).repeat(50)
    for i, share in enumerate([0.21, 0.93]):
        states[int(share * n_rows) :][:30] = 2 + i
    moves = np.full((4, 4), 1e-9)
    np.add.at(moves, (states[:-1], states[1:]), 1)
    x, counts = MEANS[states] + rng.standard_normal((n_rows, 2)), rng.poisson(RATES[states])
    return x, counts, (np.bincount(states) / n_rows, moves / moves.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("form", ["diag", "full", "odd units and gaps", "poisson"])
def test_an_hmm_finds_rare_regimes(real_device, rng, form):
    x, counts, chain = regimes()
    units, options = np.array([1e-7, 1e5] if "odd" in form else [1, 1]), {"device": real_device}
    x, truth = x * units, hmm.Gaussian(MEANS * units, np.tile(units**2, (4, 1)))
    if "gaps" in form:
        x[rng.random(x.shape) < 0.05] = np.nan
    elif form == "full":
        truth, options["covariance_type"] = hmm.Gaussian(MEANS, [np.eye(2)] * 4, "full"), "full"
    elif form == "poisson":
        x, truth, options["emission"] = counts, hmm.Poisson(RATES), hmm.Poisson
    best = hmm.fit(x, 4, init=hmm.Model(*chain, truth), **options).log_likelihood
    assert hmm.fit(x, 4, rng=0, **options).log_likelihood > best - 1


def test_chunks_and_members_find_them_too(real_device):
    x, _, chain = regimes(30_000)
    truth = hmm.Model(*chain, hmm.Gaussian(MEANS, np.ones((4, 2))))
    best, options = hmm.fit(x, 4, init=truth, device="cpu").log_likelihood, {"device": real_device}
    assert hmm.fit(da.from_array(x, (17_000, 2)), 4, rng=0, **options).log_likelihood > best - 1
    both = hmm.fit(np.r_[x[:300], x], 4, lengths=[300, len(x)], shared=False, rng=0, **options)
    assert both.log_likelihood[1] > best - 1


@pytest.mark.parametrize("form", ["poisson", "EEV", "chain"])
def test_a_general_model_finds_rare_classes(real_device, monkeypatch, form):
    monkeypatch.setattr(search, "_SAMPLE_ROWS", 512)
    monkeypatch.setattr(
        Schedule, "with_rematch", lambda plan, *_: plan
    )  # Only probes may find them.
    x, counts, (weights, moves) = regimes(20_000)
    if form == "poisson":
        family, x, options = mixture, counts, {"component": dist.Poisson}
        truth = mixture.GeneralModel(weights, tuple(map(dist.Poisson, RATES.T)))
    elif form == "EEV":
        family, options = mixture, {"covariance_type": "EEV"}
        truth = mixture.Model(weights, MEANS, [np.eye(2)] * 4)
    else:
        family, options = hmm, {"emission": dist.Normal}
        truth = hmm.GeneralModel(weights, moves, tuple(dist.Normal(own, 1) for own in MEANS.T))
    options |= {"device": real_device, "max_iter": 50}
    best = family.fit(x, 4, init=truth, **options).log_likelihood
    assert family.fit(x, 4, rng=0, **options).log_likelihood > best - 1


@pytest.mark.parametrize(("n_states", "max_iter"), [(2, None), (4, 10)])
def test_there_is_no_trial_without_a_spare_state_or_in_a_quick_fit(monkeypatch, n_states, max_iter):
    monkeypatch.setattr(probing, "_trial", lambda *_: pytest.fail("a probe was tried"))
    fit = hmm.fit(regimes()[0], n_states, max_iter=max_iter, tol=1e-3, rng=0, device="cpu")
    assert fit.converged


def test_ctrl_c_among_the_probes_keeps_the_leader(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(probing, "opened", interrupt)
    found = fit_so_far(hmm.fit, regimes()[0], 4, rng=0, device="cpu")
    assert found.stop_reason == "interrupted" and np.isfinite(found.log_likelihood)


def heavy_tailed(seed):
    """Some t clusters of thousands of rows, and one or two of a few dozen. Also their mixture."""
    rng = np.random.default_rng(seed)
    d, common, rare = rng.integers(2, 6), rng.integers(2, 4), rng.integers(1, 3)
    sizes = np.r_[(rng.dirichlet([5] * common) * 60_000).astype(int), rng.integers(12, 40, rare)]
    k, df = len(sizes), [4.0, 8.0, 30.0][seed % 3]
    labels = rng.permutation(np.arange(k).repeat(sizes))
    means = rng.standard_normal((k, d)) * 14 / d**0.5
    roots = np.eye(d) * np.exp(0.3 * rng.standard_normal((k, 1, d)))
    roots += 0.3 * rng.standard_normal((k, d, d))
    z = np.einsum("nij,nj->ni", roots[labels], rng.standard_normal((len(labels), d)))
    x = means[labels] + z / np.sqrt(rng.chisquare(df, (len(labels), 1)) / df)
    return x, sizes / sizes.sum(), (np.full(k, df), means, roots @ roots.mT)


@pytest.mark.long
@pytest.mark.parametrize(
    "form", ["in a tail", "two in one", "slow to part", "odd units", "weights", "chunks"]
)
def test_t_components_find_rare_clusters(real_device, rng, form):
    x, weights, (df, means, scales) = heavy_tailed(
        {"two in one": 4, "slow to part": 127}.get(form, 3)
    )
    options = {"device": real_device}
    if form == "odd units":
        units, origin = np.logspace(-7, 5, 5), np.array([0, 0, 1e6, 0, -1e9])
        x, means, scales = (
            x * units + origin,
            means * units + origin,
            scales * np.outer(units, units),
        )
    elif form == "weights":
        x = np.r_[x, 100 * rng.standard_normal((1000, 5))]
        options["sample_weight"] = np.r_[np.ones(len(x) - 1000), np.zeros(1000)]
    truth = mixture.GeneralModel(weights, dist.MultivariateT(df=df, loc=means, scale=scales))
    best = mixture.fit(x, len(df), init=truth, **options).log_likelihood
    x = da.from_array(x, (25_000, -1)) if form == "chunks" else x
    found = mixture.fit(x, len(df), component=dist.MultivariateT, rng=0, **options)
    assert found.log_likelihood > best - 1
