"""Random models, and an oracle that takes one sequence a step at a time, on SciPy's densities."""

from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import logsumexp, softmax

from gpustats import hmm, unpack
from tests.accuracy import assert_close, assert_log_close

TYPES = ["diag", "full", "tied", "spherical"]
KINDS = [
    "categorical",
    "poisson",
    "multinomial",
    "precomputed",
    *TYPES,
    "mixture diag",
    "mixture tied",
]
STICKY, LEFT_TO_RIGHT = [[0.9, 0.1], [0.1, 0.9]], [[0.9, 0.1], [0, 1]]


def random_emission(rng, kind, n_states, batch=(), n_dims=3, offset=0):
    shape = (*batch, n_states)
    if kind in ("categorical", "multinomial"):
        rows = rng.dirichlet(np.ones(5 if kind == "categorical" else n_dims), shape)
        return hmm.Categorical(rows) if kind == "categorical" else hmm.Multinomial(rows)
    if kind == "poisson":
        return hmm.Poisson(rng.uniform(0.5, 6, (*shape, n_dims)))
    if kind == "precomputed":
        return hmm.Precomputed()
    *mixed, kind = kind.split()
    shape += (2,) * len(mixed)
    roots = rng.standard_normal((*shape, n_dims, n_dims + 4)) / np.sqrt(n_dims + 4)
    full = roots @ roots.mT + 0.3 * np.eye(n_dims)
    forms = full.diagonal(0, -2, -1), full, full[..., 0, :, :], full[..., 0, 0]
    means = offset + rng.standard_normal((*shape, n_dims)) / np.sqrt(n_dims)
    parts = means, forms[TYPES.index(kind)], kind
    return hmm.Mixture(rng.dirichlet([3, 3], shape[:-1]), *parts) if mixed else hmm.Gaussian(*parts)


def random_model(rng, n_states, kind="categorical", batch=(), n_matrices=None, **options):
    shape = (*batch, n_states) if n_matrices is None else (*batch, n_matrices, n_states)
    transition = 0.5 * np.eye(n_states) + 0.5 * rng.dirichlet(np.ones(n_states), shape)
    return hmm.Model(
        rng.dirichlet(np.ones(n_states), batch),
        transition if n_matrices is None else hmm.TimeVarying(transition),
        random_emission(rng, kind, n_states, batch, **options),
    )


def left_to_right(model):
    n = model.n_states
    transition = 0.5 * (np.eye(n) + np.eye(n, k=1))
    transition[-1, -1] = 1
    return hmm.Model(np.eye(n)[0], transition, model.emission)


def random_rows(rng, model, n_rows, dtype=float, gaps=0.0):
    """With gaps, some rows are missing, and where they may be, as many single entries."""
    emission = model.emission
    if isinstance(emission, hmm.Precomputed):
        rows = 100 + 2 * rng.standard_normal((n_rows, model.n_states))
    else:
        trials = rng.integers(9, size=n_rows) if isinstance(emission, hmm.Multinomial) else None
        single = model[(0,) * len(model.batch_shape)].emission
        uniform = np.full((model.n_states,) * 2, 1 / model.n_states)
        rows = hmm.simulate(
            hmm.Model(uniform[0], uniform, single), n_rows, n_trials=trials, rng=rng, device="cpu"
        )[0]
    if not gaps:
        return rows.astype(dtype) if rows.dtype.kind == "f" else rows
    rows = rows.astype(dtype)
    rows[rng.random(n_rows) < gaps] = np.nan
    if hasattr(emission, "n_dims"):
        rows[rng.random(rows.shape) < gaps] = np.nan
    return rows


def full_covariances(emission):
    kind, covariances, n_dims = emission.covariance_type, emission.covariances, emission.n_dims
    if kind in ("diag", "spherical"):
        covariances = (covariances if kind == "diag" else covariances[..., None])[
            ..., None
        ] * np.eye(n_dims)
    elif kind == "tied":
        covariances = covariances[..., None, :, :]
    return np.broadcast_to(covariances, (*emission.means.shape, n_dims))


def _gaussian_log_densities(row, emission):
    seen = ~np.isnan(row)
    covariances = full_covariances(emission)[..., seen, :][..., seen]
    return np.reshape(
        [
            stats.multivariate_normal.logpdf(row[seen], emission.means[at][seen], covariances[at])
            for at in np.ndindex(emission.means.shape[:-1])
        ],
        emission.means.shape[:-1],
    )


def _log_densities(row, emission):
    if isinstance(emission, hmm.Categorical):
        return emission.log_probabilities[:, int(row)]
    if isinstance(emission, hmm.Poisson):
        return np.nansum(stats.poisson.logpmf(row, emission.rates), axis=1)
    if isinstance(emission, hmm.Multinomial):
        return stats.multinomial.logpmf(row, row.sum(), emission.probabilities) if row.sum() else 0
    if isinstance(emission, hmm.Mixture):
        return logsumexp(emission.log_weights + _gaussian_log_densities(row, emission), axis=1)
    return _gaussian_log_densities(row, emission) if isinstance(emission, hmm.Gaussian) else row


def log_table(rows, model):
    table = np.zeros((len(rows), model.n_states))
    for t, row in enumerate(np.asarray(rows, float)):
        if not np.isnan(row).all():
            table[t] = _log_densities(row, model.emission)
    return table


def log_matrices(model, n_steps):
    logs = model.log_transition
    return logs[:n_steps] if logs.ndim == 3 else np.broadcast_to(logs, (n_steps, *logs.shape))


def path_score(path, table, model):
    if not len(path):
        return 0
    steps = np.arange(len(path))
    moves = log_matrices(model, len(path) - 1)[steps[:-1], path[:-1], path[1:]]
    return model.log_initial[path[0]] + moves.sum() + table[steps, path].sum()


class Answers(NamedTuple):
    table: np.ndarray
    log_likelihood: float
    filtered: np.ndarray
    smoothed: np.ndarray
    pairs: np.ndarray  # (T - 1, S, S)
    best: float


def oracle(rows, model):
    table = log_table(rows, model)
    if not len(table):
        return Answers(table, 0, table, table, np.zeros((0, *[model.n_states] * 2)), 0)
    logs = log_matrices(model, len(table) - 1)
    alpha, beta = np.zeros((2, *table.shape))
    alpha[0] = best = model.log_initial + table[0]
    for t, matrix in enumerate(logs):
        alpha[t + 1] = np.logaddexp.reduce(alpha[t, :, None] + matrix, axis=0) + table[t + 1]
        best = (best[:, None] + matrix).max(axis=0) + table[t + 1]
    for t in reversed(range(len(logs))):
        beta[t] = np.logaddexp.reduce(logs[t] + table[t + 1] + beta[t + 1], axis=1)
    total = logsumexp(alpha[-1])
    pairs = np.exp(alpha[:-1, :, None] + logs + (table + beta)[1:, None] - total)
    return Answers(table, total, softmax(alpha, 1), softmax(alpha + beta, 1), pairs, best.max())


ALL = ("log_likelihood", "filter", "smooth", "viterbi", "gradient")


def assert_matches_oracle(rows, lengths, model, device, dtype, functions=ALL):
    """For a ragged batch under one model, or one for each sequence."""
    models = list(model) if model.batch_shape else [model] * len(lengths)
    answers = list(map(oracle, unpack(rows, lengths), models))
    expected = Answers(*zip(*answers, strict=True))
    options = {"lengths": lengths, "dtype": dtype, "device": device}
    if "log_likelihood" in functions:
        found = hmm.log_likelihood(rows, model, **options)
        assert found.dtype == np.float64
        assert_log_close(found, expected.log_likelihood, dtype)
    for name, probabilities in (("filter", expected.filtered), ("smooth", expected.smoothed)):
        if name in functions:
            found = getattr(hmm, name)(rows, model, **options)
            assert found.probabilities.dtype == dtype
            assert_close(found.probabilities, np.concatenate(probabilities), dtype)
            assert_log_close(found.log_likelihood, expected.log_likelihood, dtype)
    if "viterbi" in functions:
        paths, scores = hmm.viterbi(rows, model, **options)
        assert_log_close(scores, expected.best, dtype)
        scores = list(map(path_score, unpack(paths, lengths), expected.table, models))
        assert_log_close(scores, expected.best, dtype)
    if "gradient" in functions:
        _assert_counts(
            hmm.log_likelihood_and_gradient(rows, model, **options), answers, model, dtype
        )


def _assert_counts(found, answers, model, dtype):
    own_shape = model.log_transition.shape[len(model.batch_shape) :]
    initial, pairs = np.zeros((len(answers), model.n_states)), np.zeros((len(answers), *own_shape))
    for i, own in enumerate(answers):
        initial[i] = own.smoothed[:1].sum(axis=0)
        if pairs.ndim == 4:
            pairs[i, : len(own.pairs)] = own.pairs
        else:
            pairs[i] = own.pairs.sum(axis=0)
    totals = np.array([own.log_likelihood for own in answers])
    assert_log_close(found.value, totals if model.batch_shape else totals.sum(), dtype)
    for name, counts in (("initial", initial), ("transition", pairs)):
        counts = counts if model.batch_shape else counts.sum(axis=0)
        expected = counts - counts.sum(axis=-1, keepdims=True) * np.exp(
            getattr(model, f"log_{name}")
        )
        assert_close(found.gradient[name], expected, dtype, scale=max(counts.max(), 1))
