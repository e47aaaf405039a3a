"""Models of three classes, each with the log densities that SciPy gives it, and data from them."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from gpustats import distributions as dist
from gpustats import hmm, mixture

A, B = np.array([0.7, 2.5, 6.0]), np.array([1.5, 0.8, 3.0])
LOC, P = np.array([-3.0, 0.5, 4.0]), np.array([0.15, 0.5, 0.9])
WEIGHTS = np.array([0.25, 0.45, 0.3])
MOVES = np.array([[0.8, 0.15, 0.05], [0.1, 0.7, 0.2], [0.2, 0.05, 0.75]])
LINES = np.array([[-1.0, 0.5, -0.3], [0.3, -0.6, 0.2], [1.5, 0.2, 0.4]])
CENTRES = np.array([[0.0, 0, 1], [4, 1, -2], [-2, 5, 0]])
MATRICES = np.array(
    [np.eye(3) * s + c * np.ones((3, 3)) for s, c in [(1, 0.5), (2, -0.4), (0.5, 1)]]
)
PLANES = np.stack([CENTRES, 0.3 * CENTRES[::-1], -0.2 * CENTRES[:, ::-1]], axis=1)
SHARES = np.array([[0.6, 0.2, 0.1, 0.1], [0.1, 0.5, 0.3, 0.1], [0.05, 0.05, 0.2, 0.7]])
WEIGHT_LOGITS = np.array([[0, 0.4, -0.2], [0, 1.0, -0.7]])
MOVE_LOGITS = np.stack([np.log(MOVES / np.diag(MOVES)[:, None]), 0.6 * (MOVES.T - MOVES) / 0.1])


class Gumbel(dist.Distribution):
    """A user's own."""

    mode: dist.Real
    spread: dist.Positive

    def _logpdf(self, x):
        z = (x - self.mode) / self.spread
        return -z - np.exp(-z) - np.log(self.spread)

    def _cdf(self, x):
        return np.exp(-np.exp(-(x - self.mode) / self.spread))


class Round(dist.Distribution):
    """A user's own, of a whole row."""

    centre: dist.Vector
    radius: dist.Positive

    def __post_init__(self):
        super().__post_init__()
        self.event_shape = np.shape(self.centre)[-1:]

    def _logpdf(self, x):
        squares = np.sum((x - self.centre) ** 2, axis=-1) / self.radius**2
        return -squares / 2 - self.event_shape[0] * np.log(np.sqrt(2 * np.pi) * self.radius)

    def _draw(self, rng):
        entries = np.moveaxis(self.centre, -1, 0)
        return np.stack([own + self.radius * rng.standard_normal() for own in entries], axis=-1)


class Case(NamedTuple):
    part: Any
    family: Any
    oracle: Callable  # from x (N, D) and what goes with it, to (N, 3)
    beside: tuple[str, ...] = ()


def _linear(own):
    return LINES[:, 0] + own["predictors"] @ LINES[:, 1:].T


def _rows(logpdf, centres):
    """Of each row's entries that are not missing."""

    def oracle(x, own):
        found = np.zeros((len(x), 3))
        for (i, row), k in itertools.product(enumerate(x), range(3)):
            if (seen := ~np.isnan(row)).any():
                found[i, k] = logpdf(
                    k, row[seen], centres(own, i, k)[seen], MATRICES[k][seen][:, seen]
                )
        return found

    return oracle


def _normal(k, x, mean, matrix):
    return stats.multivariate_normal.logpdf(x, mean, matrix)


def _heavy(k, x, loc, matrix):
    return stats.multivariate_t.logpdf(x, loc, matrix, 2 + A[k])


def _centres(own, i, k):
    return CENTRES[k]


def _planes(own, i, k):
    return PLANES[k, 0] + own["predictors"][i] @ PLANES[k, 1:]


def _each(*oracles):
    def oracle(x, own):
        columns = (x[:, d, None] for d in range(x.shape[1]))
        each = zip(itertools.cycle(oracles), columns)
        return sum(np.where(np.isnan(c), 0, f(np.nan_to_num(c, nan=1), own)) for f, c in each)

    return oracle


def _of(frozen):
    return lambda x, own: frozen.logpmf(x) if hasattr(frozen, "logpmf") else frozen.logpdf(x)


def _plain(kind, frozen, *parameters):
    return Case(kind(*parameters), kind, _each(_of(frozen)))


def _inflated(logs):
    return lambda x, own: np.log(P / 3 * (x == 0) + (1 - P / 3) * np.exp(logs(x, own)))


SYMBOL_LOGITS = np.concatenate([np.log(SHARES)[:, None], LINES[:, 1:, None] * np.arange(4) / 2], 1)


def _symbols(x, own):
    logits = SYMBOL_LOGITS[:, 0] + np.einsum("np,kpv->nkv", own["predictors"], SYMBOL_LOGITS[:, 1:])
    return special.log_softmax(logits, axis=-1)[np.arange(len(x)), :, x[:, 0].astype(int)]


Z = ("predictors",)
CASES = {
    "normal": _plain(dist.Normal, stats.norm(LOC, B), LOC, B),
    "t": _plain(dist.StudentT, stats.t(2 + A, 2 * LOC, B), 2 + A, 2 * LOC, B),
    "cauchy": _plain(dist.Cauchy, stats.cauchy(3 * LOC, B), 3 * LOC, B),
    "laplace": _plain(dist.Laplace, stats.laplace(2 * LOC, B), 2 * LOC, B),
    "lognormal": _plain(dist.LogNormal, stats.lognorm(B / 3, scale=np.exp(LOC)), LOC, B / 3),
    "exponential": _plain(dist.Exponential, stats.expon(scale=A**3), A**3),
    "weibull": _plain(dist.Weibull, stats.weibull_min(1 + B, scale=A**2), 1 + B, A**2),
    "gamma": _plain(dist.Gamma, stats.gamma(2 * A, scale=B), 2 * A, B),
    "halfnormal": _plain(dist.HalfNormal, stats.halfnorm(scale=A**3), A**3),
    "halfcauchy": _plain(dist.HalfCauchy, stats.halfcauchy(scale=A**4), A**4),
    "beta": _plain(dist.Beta, stats.beta(20 * P, 20 * (1 - P)), 20 * P, 20 * (1 - P)),
    "vonmises": _plain(dist.VonMises, stats.vonmises(3 + A, LOC / 2), LOC / 2, 3 + A),
    "poisson": _plain(dist.Poisson, stats.poisson(A**2), A**2),
    "negativebinomial": _plain(
        dist.NegativeBinomial, stats.nbinom(4 * B, 4 * B / (4 * B + A**3)), A**3, 4 * B
    ),
    "gumbel": _plain(Gumbel, stats.gumbel_r(3 * LOC, B), 3 * LOC, B),
    "items": Case((dist.Bernoulli(P),) * 5, dist.Bernoulli, _each(_of(stats.bernoulli(P)))),
    "binomial": Case(
        dist.Binomial(1, P),
        dist.Binomial,
        _each(lambda x, own: stats.binom.logpmf(x, own["trials"][:, None], P)),
        ("trials",),
    ),
    "betabinomial": Case(
        dist.BetaBinomial(30, 20 * P, 20 * (1 - P)),
        dist.BetaBinomial.given(n=30),
        _each(_of(stats.betabinom(30, 20 * P, 20 * (1 - P)))),
    ),
    "answers": Case(
        (dist.Categorical(SHARES),) * 4,
        dist.Categorical,
        _each(lambda x, own: np.log(SHARES.T[x[:, 0].astype(int)])),
    ),
    "truncated": Case(
        dist.Truncated(dist.Normal(A**2, B), low=0),
        dist.Truncated.given(dist.Normal, low=0),
        _each(_of(stats.truncnorm(-(A**2) / B, np.inf, A**2, B))),
    ),
    "extra zeros": Case(
        dist.ZeroInflated(dist.Poisson(2 + A**2), P / 3),
        dist.ZeroInflated.given(dist.Poisson),
        _each(_inflated(_of(stats.poisson(2 + A**2)))),
    ),
    "tracks": Case(
        (dist.ZeroInflated(dist.Gamma(2 + A, B), P / 3), dist.VonMises(LOC / 2, A)),
        (dist.ZeroInflated.given(dist.Gamma), dist.VonMises),
        _each(_inflated(_of(stats.gamma(2 + A, scale=B))), _of(stats.vonmises(A, LOC / 2))),
    ),
    "exposures": Case(
        dist.Poisson(A**2),
        dist.Poisson,
        _each(lambda x, own: stats.poisson.logpmf(x, A**2 * np.exp(own["offset"])[:, None])),
        ("offset",),
    ),
    "lines": Case(
        dist.Regression(dist.Normal, LINES, scale=B / 8),
        dist.Normal,
        _each(lambda x, own: stats.norm.logpdf(x, _linear(own), B / 8)),
        Z,
    ),
    "poisson glm": Case(
        dist.Regression(dist.Poisson, LINES),
        dist.Poisson,
        _each(
            lambda x, own: stats.poisson.logpmf(x, np.exp(_linear(own) + own["offset"][:, None]))
        ),
        (*Z, "offset"),
    ),
    "binomial glm": Case(
        dist.Regression(dist.Binomial, LINES, n=1),
        dist.Binomial,
        _each(
            lambda x, own: stats.binom.logpmf(
                x, own["trials"][:, None], special.expit(_linear(own))
            )
        ),
        (*Z, "trials"),
    ),
    "gamma glm": Case(
        dist.Regression(dist.Gamma, LINES, shape=9 * B),
        dist.Gamma,
        _each(lambda x, own: stats.gamma.logpdf(x, 9 * B, scale=np.exp(_linear(own)) / (9 * B))),
        Z,
    ),
    "symbol glm": Case(
        (dist.Regression(dist.Categorical, SYMBOL_LOGITS),) * 3,
        dist.Categorical,
        _each(_symbols),
        Z,
    ),
    "round": Case(
        Round(CENTRES, B),
        Round,
        lambda x, own: stats.norm.logpdf(x[:, None], CENTRES, B[:, None]).sum(axis=2),
    ),
    "gaussians": Case(
        dist.MultivariateNormal(CENTRES, MATRICES),
        dist.MultivariateNormal,
        _rows(_normal, _centres),
    ),
    "heavy": Case(
        dist.MultivariateT(2 + A, CENTRES, MATRICES), dist.MultivariateT, _rows(_heavy, _centres)
    ),
    "heavy planes": Case(
        dist.Regression(dist.MultivariateT, PLANES, df=2 + A, scale=MATRICES),
        dist.MultivariateT,
        _rows(_heavy, _planes),
        Z,
    ),
}
# One of each form and solver, for the tests that compile kernels for every case.
FEW = [
    "tracks",
    "lines",
    "items",
    "exposures",
    "exponential",
    "symbol glm",
    "answers",
    "heavy planes",
    "heavy",
]


def beside(case, rng, shape, gate=None):
    every = {
        "predictors": rng.normal(size=(*shape, 2)),
        "trials": rng.integers(5, 40, shape),
        "offset": rng.normal(2, 0.5, shape),
    }
    own = {name: every[name] for name in case.beside}
    return own | ({gate: rng.normal(size=(*shape, 1))} if gate else {})


def with_gaps(case, x, rng, share=0.1):
    x = x.astype(float)
    if not isinstance(case.part, Round):
        x[rng.random(x.shape) < share] = np.nan
    return x


def mixed(name, rng, n_rows, logistic=False, gaps=0.1):
    """A mixture, its rows, and what goes with them."""
    case = CASES[name]
    model = mixture.Model(mixture.Logistic(WEIGHT_LOGITS) if logistic else WEIGHTS, case.part)
    own = beside(case, rng, (n_rows,), logistic and "weight_predictors")
    return model, with_gaps(case, mixture.sample(model, n_rows, **own, rng=rng).x, rng, gaps), own


def chained(name, rng, n_steps, logistic=False, gaps=0.1, size=()):
    case = CASES[name]
    model = hmm.Model(WEIGHTS, hmm.Logistic(MOVE_LOGITS) if logistic else MOVES, case.part)
    own = beside(case, rng, (*size, n_steps), logistic and "transition_predictors")
    x = hmm.simulate(model, n_steps, size=size, **own, rng=rng).observations
    return model, with_gaps(case, x, rng, gaps), own


def with_parameters(model, **changes):
    return model._of(model.outline, model.parameters | changes)


def assert_same_model(found, expected, tolerance=1e-9):
    assert found.parameters.keys() == expected.parameters.keys()
    for name, own in expected.parameters.items():
        np.testing.assert_allclose(found.parameters[name], own, tolerance, tolerance, False, name)
