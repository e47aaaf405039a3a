"""Data, models, and EM written with SciPy as the oracle."""

import numpy as np
from scipy import stats
from scipy.special import logsumexp, softmax

from gpustats import mixture
from tests.accuracy import assert_close


def two_clusters(rng):
    return rng.standard_normal((2000, 2)) + 8 * np.repeat([0, 1], 1000)[:, None]


def random_problem(rng, n_rows, n_dims, n_components, dtype=np.float64, shift=0.0):
    """Overlapping clusters, and a model near them."""
    means = shift + rng.standard_normal((n_components, n_dims)) * 2 / np.sqrt(n_dims)
    x = means[rng.integers(n_components, size=n_rows)] + rng.standard_normal((n_rows, n_dims))
    roots = np.eye(n_dims) + rng.standard_normal((n_components, n_dims, n_dims)) * 0.2 / n_dims**0.5
    weights = rng.dirichlet(np.full(n_components, 10))
    return x.astype(dtype), mixture.Model(weights, means, roots @ roots.mT)


def scipy_log_joint(x, model):
    parts = zip(model.means, model.covariances, strict=True)
    each = [stats.multivariate_normal(*part).logpdf(x.astype(float)) for part in parts]
    return np.column_stack(each) + model.log_weights


def scipy_em_step(x, model, reg_covar=1e-6):
    log_joint, x = scipy_log_joint(x, model), x.astype(float)
    shares = softmax(log_joint, axis=1).T
    means = [np.average(x, axis=0, weights=r) for r in shares]
    covariances = np.array([np.atleast_2d(np.cov(x.T, aweights=r, ddof=0)) for r in shares])
    new = mixture.Model(shares.mean(axis=1), means, covariances + reg_covar * np.eye(x.shape[1]))
    return new, logsumexp(log_joint, axis=1).sum()


def assert_same_model(found, expected, dtype=np.float64):
    deviations = np.sqrt(np.diagonal(expected.covariances, axis1=-2, axis2=-1))
    assert_close(found.weights, expected.weights, dtype)
    assert_close(found.means, expected.means, dtype, deviations)
    scale = deviations[..., None] * deviations[..., None, :]
    assert_close(found.covariances, expected.covariances, dtype, scale)
