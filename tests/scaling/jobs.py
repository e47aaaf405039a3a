"""Work on host data whose size is free to choose: every call that the manual says is streamed.

Each job takes about how many bytes its data and results are to have, and returns the call.
"""

import functools
from functools import partial

import numpy as np

from gpustats import gp, hmm, mixture, normal, smc
from tests import hardware
from tests.hmm.problems import left_to_right, random_model
from tests.mixture.problems import random_problem
from tests.smc import problems as filters

EM = {"max_iter": 1, "tol": 0, "rng": 1, "progress": False}
MANY = 16 if hardware.REAL_GPU else 3  # states. The emulator is slow with more.
PARTICLES = {"n_particles": 32, "rng": 1}


def _rng():
    return np.random.default_rng(5)


def values(n_bytes, *shape, beside=0):
    """Members of that shape, each of which comes with `beside` more numbers."""
    count = max(n_bytes // (8 * (int(np.prod(shape)) + beside)), 1)
    return np.resize(_rng().standard_normal(100_003), (count, *shape))


def symbols(n_bytes, *shape, beside=0):
    count = max(n_bytes // (int(np.prod(shape)) + 8 * beside), 1)
    return np.resize(_rng().integers(4, size=100_003, dtype=np.uint8), (count, *shape))


def ragged(call, rows, mean):
    """With lengths from half of the mean to half as much again."""
    ends = np.cumsum(_rng().integers(mean // 2, 3 * mean // 2, 2 * len(rows) // mean + 1))
    lengths = np.diff([0, *ends[ends < len(rows) - mean // 2], len(rows)])
    return partial(call, rows, lengths=lengths)


def with_gaps(x):
    x[::7, 0] = np.nan
    return x


@functools.cache
def clusters(n_dims, n_components, kind="full"):
    return random_problem(_rng(), 1, n_dims, n_components, kind=kind)[1]


@functools.cache
def chain(n_states, kind="categorical"):
    options = {} if kind == "categorical" else {"n_dims": 1}
    return random_model(_rng(), n_states, kind, **options)


def _bowl(z):
    return -0.5 * (z * z).sum(axis=-1), -z


NORMAL = {
    "sample": lambda n: partial(normal.sample, values(n, 32, beside=33), 0.0, rng=1),
    "sample, many draws": lambda n: partial(
        normal.sample, np.zeros(4), cholesky=np.tri(4), n_samples=n // 40, rng=1
    ),
    "sample_backward": lambda n: partial(
        normal.sample_backward, x := values(n, 32, beside=96), 1, x, x, rng=1
    ),
    "mixture_logpdf_backward": lambda n: partial(
        normal.mixture_logpdf_backward, 1, values(n, 32, beside=32), np.eye(3, 32), 0.0, np.ones(3)
    ),
    "kl_divergence_backward": lambda n: partial(
        normal.kl_divergence_backward, 1, values(n, 8, beside=8), cholesky=np.tri(8)
    ),
    "fit_variational": lambda n: partial(
        normal.fit_variational, _bowl, values(n, 8, beside=9000), scale=2, max_iter=2, rng=1
    ),
}

MIXTURE = {
    "responsibilities": lambda n: partial(
        mixture.responsibilities, values(n, 8, beside=5), clusters(8, 5)
    ),
    "impute": lambda n: partial(mixture.impute, with_gaps(values(n, 6, beside=6)), clusters(6, 2)),
    "logpdf, small members": lambda n: partial(mixture.logpdf, values(n, 64, 8), clusters(8, 2)),
    "sample": lambda n: partial(mixture.sample, clusters(8, 5), n // 72, rng=1),
    "em_step, many components": lambda n: partial(
        mixture.em_step, values(n, 16), clusters(16, 24, "diag")
    ),
    "statistics, gaps": lambda n: partial(
        mixture.statistics, with_gaps(values(n, 6)), clusters(6, 2)
    ),
    "fit": lambda n: partial(mixture.fit, values(n, 4), 2, **EM),
    "fit, ragged": lambda n: ragged(partial(mixture.fit, n_components=2, **EM), values(n, 4), 500),
}

HMM = {
    "statistics": lambda n: partial(hmm.statistics, values(n, 512, 1), chain(MANY, "diag")),
    "statistics, one sequence": lambda n: partial(hmm.statistics, values(n, 1), chain(4, "diag")),
    "statistics, left to right": lambda n: partial(
        hmm.statistics, values(n, 512, 1), left_to_right(chain(4, "diag"))
    ),
    "log_likelihood, short": lambda n: partial(
        hmm.log_likelihood, symbols(n, 32, beside=1), chain(3)
    ),
    "forecast, short": lambda n: partial(hmm.forecast, symbols(n, 8, beside=8), chain(4)),
    "filter": lambda n: partial(hmm.filter, symbols(n, 100, beside=400), chain(4)),
    "smooth, one sequence": lambda n: partial(hmm.smooth, symbols(n, beside=4), chain(4)),
    "smooth": lambda n: partial(hmm.smooth, symbols(n, 50, beside=200 * MANY), chain(4 * MANY)),
    "viterbi, ragged": lambda n: ragged(
        partial(hmm.viterbi, model=chain(MANY)), symbols(n, beside=1), 200
    ),
    "viterbi, one sequence": lambda n: partial(hmm.viterbi, symbols(n, beside=1), chain(4)),
    "sample_paths": lambda n: partial(
        hmm.sample_paths, symbols(n, 100, beside=400), chain(4), n_paths=4, rng=1
    ),
    "fit": lambda n: partial(hmm.fit, values(n, 256, 4), 2, n_init=2, **EM),
}


def _regression(call, x, *rest, **options):
    return partial(call, x, np.sin(x[..., 0]), *rest, gp.RBF(3), noise=0.1, **options)


def _asking(method, n_members, *arguments, **options):
    condition = _regression(gp.condition, values(n_members * 8 * 16, 16, 1))
    return lambda: getattr(condition(), method)(*arguments, **options)


GP = {
    "predict": lambda n: _regression(gp.predict, x := values(n, 16, 4, beside=112), -x),
    "log_marginal_likelihood, tiny": lambda n: _regression(
        gp.log_marginal_likelihood, values(n, 4, 1, beside=5)
    ),
    "gradient": lambda n: _regression(
        gp.log_marginal_likelihood_and_gradient, values(n, 16, 8, beside=16)
    ),
    "gradient, matrices": lambda n: _regression(  # Here the bytes are those of the matrices.
        gp.log_marginal_likelihood_and_gradient, values(n, 32, 1, beside=1024), solver="cusolver"
    ),
    "fit": lambda n: _regression(gp.fit, values(n, 16, 32), max_iter=1, tol=0, n_init=1),
    "fit, shared": lambda n: _regression(
        gp.fit, values(n, 16, 32), shared=True, max_iter=1, tol=0, n_init=1
    ),
    "Posterior.predict": lambda n: _asking("predict", 1, values(n, 1, beside=2)),
    "Posterior.predict_covariance": lambda n: _asking(
        "predict_covariance", 1, values(n, 32, 1, beside=1024)
    ),
    "Posterior.sample": lambda n: _asking("sample", 2, values(256, 1), n // 512, rng=1),
}

WIDE = filters.random_model(_rng(), 2, 8)
SMC = {
    "filter": lambda n: partial(smc.filter, values(n, 20, 8, beside=250), WIDE, **PARTICLES),
    "filter, ragged": lambda n: ragged(
        partial(smc.filter, model=WIDE, **PARTICLES), values(n, 8, beside=12), 20
    ),
    "filter, one history": lambda n: partial(
        smc.filter, values(n, 1, beside=2560), filters.RANDOM_WALK, keep="all", rng=1
    ),
    "filter, quantiles": lambda n: partial(  # Here the bytes are those of the history.
        smc.filter, values(n, 20, 1, beside=1600), filters.RANDOM_WALK, quantiles=0.5, **PARTICLES
    ),
    "smooth": lambda n: partial(
        smc.smooth, values(n, 20, 1, beside=1600), filters.RANDOM_WALK, n_paths=4, **PARTICLES
    ),
    "resample": lambda n: partial(smc.resample, values(n, 512, beside=512), rng=1),
    "simulate": lambda n: partial(smc.simulate, WIDE, 50, size=n // 4000, rng=1),
}

JOBS = {
    f"{family.__name__.removeprefix('gpustats.')}.{name}": job
    for family, jobs in [(normal, NORMAL), (mixture, MIXTURE), (hmm, HMM), (gp, GP), (smc, SMC)]
    for name, job in jobs.items()
}
