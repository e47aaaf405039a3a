"""The parts of the driver, and what it promises of pieces and of Ctrl-C."""

import numpy as np
import pytest
from scipy import optimize, special, stats

from gpustats import hmm, mixture
from gpustats._fitting import acceleration, racing, scales
from gpustats._fitting.acceleration import Step
from gpustats._fitting.racing import Field, Schedule
from gpustats.hmm import _passes, _search
from gpustats.mixture import _surface
from tests.interruption import fit_so_far
from tests.results import assert_same


def test_the_aim_is_that_of_scipys_l_bfgs_after_its_memory_has_wrapped(rng):
    root = rng.normal(size=(12, 12))
    hessian, steps, zeros = root @ root.T + np.eye(12), rng.normal(size=(13, 12)), np.zeros((1, 12))
    runs = acceleration._Runs(zeros, np.zeros(1, int), Step(zeros[:, 0], *[zeros] * 3, zeros[:, 0]))
    for n_done, step in enumerate(steps):
        assert runs.remember(step[None], step[None] @ hessian, n_done)
    kept, gradient = steps[-acceleration.MEMORY :], rng.normal(size=12)
    assert runs.ratio == 1
    expected = optimize.LbfgsInvHessProduct(kept, kept @ hessian) @ gradient
    assert runs.aim(gradient[None])[0] == pytest.approx(expected)


def test_accelerated_em_ends_at_scipys_maximum_in_few_steps(device, rng):
    x = rng.normal(size=1000) + 2 * (rng.random(1000) < 0.3)
    start = mixture.Model([0.5, 0.5], [[-1], [1]], [1, 1], "spherical")

    def loss(p):
        each = stats.norm.logpdf(x[:, None], p[1:3], np.exp(p[3:]))
        return -special.logsumexp(each, 1, special.expit([p[0], -p[0]])).sum()

    best = -optimize.minimize(loss, [0.8, 0, 2, 0, 0]).fun
    fit = mixture.fit(x, 2, init=start, device=device)
    plain = mixture.fit(x, 2, init=start, tol=0, max_iter=100, device="cpu")
    assert fit.n_iter < 50 and fit.log_likelihood == pytest.approx(best, abs=1e-6)
    assert plain.log_likelihood < best - 1e-3 and (np.diff(fit.history) > -1e-9).all()


def test_a_field_keeps_distinct_runners_first():
    field = Field(np.arange(5.0).reshape(1, 5, 1), np.array([[3, 9, 9.001, -np.inf, 7]]))
    assert field.best(3).points.ravel().tolist() == [1, 4, 0]
    assert field.best(4).within(5).points.ravel().tolist() == [1, 4]


def test_a_schedule_follows_the_budget_unless_the_user_asks_for_more_or_for_one():
    asked = [(None, 1e9), (None, 10), (None, 0.1), (3, 1e9), (500, 0.1), (1, 1e9)]
    assert [Schedule.affordable(*own, least=4).n_starts for own in asked] == [32, 10, 4, 32, 500, 1]


def test_a_collapsed_gaussian_gains_nothing():
    rows, peaks, flags = np.array([[98, 2]]), np.array([[0, 12.0]]), np.array([[False, True]])
    assert racing.discount(rows, peaks, flags, flags & False) == 24
    assert racing.discount(rows, peaks, flags, flags) > 24


def test_a_robust_variance_ignores_a_glitch_and_ties(rng):
    sample = np.c_[rng.normal(size=64), np.r_[1e9, rng.normal(size=63)], np.arange(64) % 2][None]
    plain = sample.var(axis=1)
    found = scales.robust_variances(plain, sample)[0]
    assert (found[::2] == plain[0, ::2]).all() and 0.2 < found[1] < 5


def regimes(rng, *shape):
    return (rng.normal(size=shape) + 5 * (np.arange(shape[-1]) // 20 % 2))[..., None]


def test_a_batch_of_chains_is_the_same_in_pieces(device, rng, monkeypatch, small_races):
    x, options = regimes(rng, 3, 60), {"shared": False, "rng": 0, "device": device}
    whole = hmm.fit(x, 2, **options)
    monkeypatch.setattr(_search, "_PIECE_BYTES", 1)
    assert_same(hmm.fit(x, 2, **options).model.emission, whole.model.emission)
    x[2, 7] = np.inf
    with pytest.raises(ValueError, match=r"observations\[2, 7"):
        hmm.fit(x, 2, **options)


@pytest.mark.parametrize("family", [mixture, hmm], ids=["mixture", "hmm"])
def test_ctrl_c_at_any_pass_of_a_default_fit_leaves_a_model(rng, monkeypatch, small_races, family):
    owner, name = (_passes.Passes, "count") if family is hmm else (_surface.Mixtures, "_iterate")
    x, passes, run, at = (
        regimes(rng, 60) / [[2]] + rng.normal(size=(60, 1)),
        [],
        getattr(owner, name),
        0,
    )

    def counted(*arguments, **options):
        passes.append(1)
        if len(passes) == at:
            raise KeyboardInterrupt
        return run(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    family.fit(x, 2, rng=0, device="cpu")
    for at in np.unique(np.linspace(1, len(passes) - 1, 14).astype(int)):  # noqa: B007
        passes.clear()
        found = fit_so_far(family.fit, x, 2, rng=0, device="cpu")
        score = hmm.log_likelihood if family is hmm else mixture.logpdf
        assert found.stop_reason == "interrupted" and not found.converged
        assert found.log_likelihood == pytest.approx(score(x, found.model, device="cpu").sum())
