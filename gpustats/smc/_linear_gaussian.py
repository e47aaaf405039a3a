"""What the back ends derive from a LinearGaussian."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpustats.distributions._gaussian import factors
from gpustats.smc._records import Form

if TYPE_CHECKING:
    from gpustats.smc.model import LinearGaussian


@functools.cache
def linear_form(state_size: int, observation_size: int) -> Form:
    form = Form()
    form.state_size, form.observation_size = state_size, observation_size
    return form


class Factored(NamedTuple):
    """The first six are in the order of linear_gaussian.cuh."""

    transition_matrix: np.ndarray
    process_factor: np.ndarray
    observation_matrix: np.ndarray
    observation_whitener: np.ndarray
    initial_factor: np.ndarray
    initial_mean: np.ndarray
    observation_covariance: np.ndarray


def factored(model: "LinearGaussian") -> Factored:
    return Factored(
        model.transition_matrix,
        factors.semidefinite_factor(model.process_covariance),
        model.observation_matrix,
        factors.whitener(factors.cholesky(model.observation_covariance)),
        factors.semidefinite_factor(model.initial_covariance),
        model.initial_mean,
        model.observation_covariance,
    )


class Density(NamedTuple):
    transition_matrix: np.ndarray
    process_whitener: np.ndarray  # NaN where the process covariance is singular


def density(model: "LinearGaussian") -> Density:
    whitener = factors.whitener(factors.cholesky(model.process_covariance))
    return Density(model.transition_matrix, whitener)


def isolate(covariances: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Makes each missing channel independent of the others, with unit variance."""
    return np.where(seen[:, None] & seen[..., None], covariances, np.eye(seen.shape[-1]))
