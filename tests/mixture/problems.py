"""Data, models, and EM written with SciPy as the oracle."""

import numpy as np
from scipy import stats
from scipy.special import logsumexp, softmax

from gpustats import mixture
from tests.accuracy import assert_close

TYPES = ["full", "tied", "diag", "spherical"]


def two_clusters(rng):
    return rng.standard_normal((2000, 2)) + 8 * np.repeat([0, 1], 1000)[:, None]


def random_problem(rng, n_rows, n_dims, n_components, dtype=np.float64, shift=0.0, kind="full"):
    """Overlapping clusters, and a model near them."""
    means = shift + rng.standard_normal((n_components, n_dims)) * 2 / np.sqrt(n_dims)
    x = means[rng.integers(n_components, size=n_rows)] + rng.standard_normal((n_rows, n_dims))
    roots = np.eye(n_dims) + rng.standard_normal((n_components, n_dims, n_dims)) * 0.2 / n_dims**0.5
    weights = rng.dirichlet(np.full(n_components, 10))
    return x.astype(dtype), of_type(kind, weights, means, roots @ roots.mT)


def with_gaps(rng, x, fraction=0.2):
    """Some rows stay complete, and the second has no entry left."""
    x = np.where(rng.random(x.shape) < fraction, np.nan, x).astype(x.dtype)
    x[..., 1, :] = np.nan
    return x


def of_type(kind, weights, means, matrices):
    """The model of that type which an M-step makes of full covariances."""
    variances = np.diagonal(matrices, axis1=-2, axis2=-1)
    tied = np.einsum("k,kij->ij", weights, matrices)
    covariances = {
        "full": matrices,
        "tied": tied,
        "diag": variances,
        "spherical": variances.mean(1),
    }
    return mixture.Model(weights, means, covariances[kind], kind)


def full_covariances(model):
    covariances, eye = model.covariances, np.eye(model.n_dims)
    if model.covariance_type == "tied":
        covariances = covariances[..., None, :, :]
    elif model.covariance_type != "full":
        covariances = covariances.reshape(*model.weights.shape, -1, 1) * eye
    return np.broadcast_to(covariances, (*model.means.shape, model.n_dims))


def patterns(x):
    """Each set of observed columns, with the rows that have it."""
    seen = ~np.isnan(x)
    return [(own, (seen == own).all(axis=1)) for own in np.unique(seen, axis=0)]


def scipy_log_joint(x, model):
    log_joint = np.zeros((len(x), model.n_components))
    for seen, rows in patterns(x):
        for k, covariance in enumerate(full_covariances(model) if seen.any() else []):
            lower = stats.Covariance.from_cholesky(np.linalg.cholesky(covariance[seen][:, seen]))
            marginal = stats.multivariate_normal(model.means[k, seen], lower)
            log_joint[rows, k] = marginal.logpdf(x[rows][:, seen].astype(float))
    return log_joint + model.log_weights


def completed(x, mean, covariance):
    """Each row's conditional mean and covariance under one Gaussian, by the textbook's formulas."""
    filled, spread = x.astype(float), np.zeros((len(x), *covariance.shape))
    for seen, rows in patterns(x):
        slope = np.linalg.solve(covariance[seen][:, seen], covariance[seen])
        filled[np.ix_(rows, ~seen)] = (mean + (filled[rows][:, seen] - mean[seen]) @ slope)[
            :, ~seen
        ]
        spread[rows] = (covariance - covariance[:, seen] @ slope) * np.outer(~seen, ~seen)
    return filled, spread


def scipy_em_step(x, model, reg_covar=0, weights=None):
    weights = np.ones(len(x)) if weights is None else weights
    log_joint = scipy_log_joint(x, model)
    shares, means, matrices = softmax(log_joint, axis=1).T * weights, [], []
    for r, mean, covariance in zip(shares, model.means, full_covariances(model), strict=True):
        filled, spread = (
            completed(x, mean, covariance) if np.isnan(x).any() else (x.astype(float), None)
        )
        means.append(np.average(filled, axis=0, weights=r))
        scatter = np.atleast_2d(np.cov(filled.T, aweights=r, ddof=0))
        scatter += 0 if spread is None else np.average(spread, axis=0, weights=r)
        matrices.append(scatter + reg_covar * np.eye(x.shape[1]))
    new = of_type(
        model.covariance_type, shares.sum(axis=1) / weights.sum(), means, np.array(matrices)
    )
    return new, logsumexp(log_joint, axis=1) @ weights


def assert_same_model(found, expected, dtype=np.float64):
    assert found.covariance_type == expected.covariance_type
    if expected.covariance_type in ("diag", "spherical"):
        variances = expected.covariances
        assert_close(found.weights, expected.weights, dtype)
        assert_close(
            found.means, expected.means, dtype, variances.reshape(*found.weights.shape, -1) ** 0.5
        )
        assert_close(found.covariances, variances, dtype, variances)
        return
    deviations = np.sqrt(np.diagonal(full_covariances(expected), axis1=-2, axis2=-1))
    assert_close(found.weights, expected.weights, dtype)
    assert_close(found.means, expected.means, dtype, deviations)
    scale = deviations[..., None] * deviations[..., None, :]
    assert_close(full_covariances(found), full_covariances(expected), dtype, scale)
