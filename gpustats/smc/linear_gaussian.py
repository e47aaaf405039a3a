"""What particle filters derive from a linear-Gaussian model."""

import functools
from typing import Any, NamedTuple

import numpy as np

from gpustats._runtime import checks
from gpustats._statespace.linear_gaussian import LinearGaussian
from gpustats.distributions._gaussian import factors
from gpustats.smc._records import Structure


def _structure_of_linear(model: LinearGaussian) -> Structure:
    return linear_structure(model.state_size, model.observation_size)


def structure_of(model: Any) -> Structure:
    """Of a model of either kind."""
    if isinstance(model, LinearGaussian):
        return model._derive(_structure_of_linear)
    return model._structure


@functools.cache
def linear_structure(state_size: int, observation_size: int) -> Structure:
    structure = Structure()
    structure.state_size, structure.observation_size = state_size, observation_size
    return structure


class Factored(NamedTuple):
    """The first six are in the order of linear_gaussian.cuh."""

    transition_matrix: np.ndarray
    process_factor: np.ndarray
    observation_matrix: np.ndarray
    observation_whitener: np.ndarray
    initial_factor: np.ndarray
    initial_mean: np.ndarray
    observation_covariance: np.ndarray


def factored(model: LinearGaussian) -> Factored:
    noise_factor = factors.cholesky(model.observation_covariance)
    if (index := checks.first_index(np.isnan(noise_factor[..., 0, 0]))) is not None:
        raise ValueError(
            f"{checks.entry('observation_covariance', index)} is not positive definite, so no "
            "particle would fit the data. Add to its diagonal, or use gpustats.kalman."
        )
    return Factored(
        model.transition_matrix,
        factors.semidefinite_factor(model.process_covariance),
        model.observation_matrix,
        factors.whitener(noise_factor),
        factors.semidefinite_factor(model.initial_covariance),
        model.initial_mean,
        model.observation_covariance,
    )


class Density(NamedTuple):
    transition_matrix: np.ndarray
    process_whitener: np.ndarray  # NaN where the process covariance is singular


def density(model: LinearGaussian) -> Density:
    whitener = factors.whitener(factors.cholesky(model.process_covariance))
    return Density(model.transition_matrix, whitener)


def isolate(covariances: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Makes each missing channel independent of the others, with unit variance."""
    return np.where(seen[:, None] & seen[..., None], covariances, np.eye(seen.shape[-1]))
