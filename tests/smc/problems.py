from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from scipy import stats
from statsmodels.datasets import nile

from gpustats import smc
from tests.accuracy import assert_close, assert_log_close

RANDOM_WALK = smc.LinearGaussian(1, 1, 1, 1, 0, 0)
TWO_RANDOM_WALKS = smc.LinearGaussian(*[np.eye(2)] * 4, np.zeros(2), np.zeros((2, 2)))


def nile_problem():
    """The local level model of the flows from the second on, given the first."""
    flows = np.array(nile.load_pandas().data["volume"], dtype=float)
    return flows[1:], smc.LinearGaussian(1, 1469.1, 1, 15099, flows[0], 15099)


def random_model(rng, n_states, n_observed, batch=()):
    """Dense matrices, a singular process covariance, and observations that say little."""

    def covariance(size, rank):
        root = rng.standard_normal((*batch, size, rank)) / np.sqrt(rank)
        return root @ root.mT

    return smc.LinearGaussian(
        0.7 * np.linalg.qr(rng.standard_normal((*batch, n_states, n_states)))[0],
        0.3 * covariance(n_states, max(n_states - 1, 1)),
        rng.standard_normal((*batch, n_observed, n_states)) / np.sqrt(n_states * n_observed),
        np.eye(n_observed) + covariance(n_observed, n_observed),
        rng.standard_normal((*batch, n_states)),
        covariance(n_states, n_states),
    )


def gappy_observations(rng, batch, n_observed):
    """Five steps, of which one is missing and two lack a channel."""
    observations = rng.standard_normal((*batch, 5, n_observed))
    observations[..., 1, :] = observations[..., 2, 0] = observations[..., 3, -1] = np.nan
    return observations


IN_A_BLOCK, IN_TILES = 300, 8300


def assert_unbiased(estimates, exact, within=0.01):
    """The log of the estimate is biased low, so it is the likelihood that must average right."""
    ratios = np.exp(estimates - exact)
    error = ratios.std() / np.sqrt(len(ratios))
    assert abs(ratios.mean() - 1) < 4 * error and error < within


def assert_same_result(found, expected, dtype=np.float64):
    assert_log_close(found.log_likelihood, expected.log_likelihood, dtype)
    for name in ("step_log_likelihood", "mean", "variance", "ess", "particles", "log_weights"):
        assert_close(getattr(found, name), getattr(expected, name), dtype)


class Level(NamedTuple):
    level: float


def _next_level(state, p, t):
    return smc.Normal(p.memory * state.level + p.push * p.rain + p.trend * t, p.process)


def _optimal_proposal(state, y, p, t):
    prior = _next_level(state, p, t)
    gain = prior.scale**2 / (prior.scale**2 + p.noise**2)
    return smc.Normal(prior.loc + gain * (y - prior.loc), p.noise * np.sqrt(gain))


def level_model(guided=False):
    """An autoregression with a covariate and a trend. As it stands it is RANDOM_WALK."""
    return smc.Model(
        lambda rng, p: Level(rng.normal(p.origin, p.spread)),
        lambda state, rng, p, t: Level(rng.draw(_next_level(state, p, t))),
        lambda state, p, t: smc.Normal(state.level, p.noise),
        {"memory": 1, "push": 0, "trend": 0, "process": 1, "noise": 1, "origin": 0, "spread": 0},
        covariates=["rain"],
        transition_logpdf=lambda new, state, p, t: _next_level(state, p, t).logpdf(new.level),
        proposal=_optimal_proposal if guided else None,
    )


LEVEL = level_model()


def dry(n_steps):
    return {"rain": np.zeros(n_steps)}


def exact_level(series, rain, model):
    """The log-likelihood of a level_model, and the mean and variance of its smoothed states."""
    p, n = SimpleNamespace(**model.parameters), len(series)
    steps = np.arange(n)
    carried = np.tril(p.memory ** abs(steps[:, None] - steps))
    first = p.memory ** (steps + 1)
    mean = first * p.origin + carried @ (p.push * rain + p.trend * steps)
    states = p.spread**2 * np.outer(first, first) + p.process**2 * carried @ carried.T
    seen = ~np.isnan(series)
    observed = states[seen][:, seen] + p.noise**2 * np.eye(seen.sum())
    gain = np.linalg.solve(observed, states[seen]).T
    return (
        stats.multivariate_normal(mean[seen], observed).logpdf(series[seen]),
        mean + gain @ (series - mean)[seen],
        np.diag(states - gain @ states[seen]),
    )


def exact_sir(counts, population, beta, gamma, first_infected=1, size=20, n_substeps=4):
    """The log-likelihood of smc.sir, by summing over all states."""
    n, h = np.arange(population + 1), 1 / n_substeps
    staying = stats.binom.pmf(n, n[:, None], np.exp(-h * gamma))
    chances, total = np.zeros((len(n), len(n))), 0
    chances[population - first_infected, first_infected] = 1
    for count in counts:
        for _ in range(n_substeps):
            moved = np.zeros((len(n), 2 * len(n)))
            for infected in np.flatnonzero(chances.any(axis=0)):
                escape = np.exp(-h * beta * infected / population)
                left = stats.binom.pmf(n, n[:, None], escape) * chances[:, infected, None]
                for before in np.flatnonzero(chances[:, infected]):
                    after = n[: before + 1, None]
                    moved[after, before - after + n] += left[before, after] * staying[infected]
            chances = moved[:, : len(n)]
        if not np.isnan(count):
            chances = chances * stats.nbinom.pmf(count, size, size / (size + n + 1e-6))
        total += np.log(chances.sum())
        chances /= chances.sum()
    return total
