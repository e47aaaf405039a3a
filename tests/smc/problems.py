import numpy as np
from statsmodels.datasets import nile

from gpustats import smc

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
