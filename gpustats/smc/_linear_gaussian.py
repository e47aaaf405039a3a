"""LinearGaussian as the filters use it: in NumPy, and packed for linear_gaussian.cuh."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpustats._core.arrays import Array
from gpustats._gaussian import factors
from gpustats.smc.model import LinearGaussian

Normals = Callable[[int], np.ndarray]  # n -> the (B, P, n) standard normals of one step


class Dynamics(NamedTuple):
    """The model over (B, P, D) arrays of particles."""

    transition_matrix: np.ndarray
    process_factor: np.ndarray
    observation_matrix: np.ndarray
    observation_whitener: np.ndarray
    initial_factor: np.ndarray
    initial_mean: np.ndarray
    observation_covariance: np.ndarray

    def initial(self, normals: Normals) -> np.ndarray:
        noise = normals(self.initial_mean.shape[-1])
        return self.initial_mean[:, None] + noise @ self.initial_factor.mT

    def transition(self, particles: np.ndarray, normals: Normals) -> np.ndarray:
        noise = normals(particles.shape[-1])
        return particles @ self.transition_matrix.mT + noise @ self.process_factor.mT

    def log_weights(self, particles: np.ndarray, observation: np.ndarray) -> np.ndarray:
        """The log density of the channels of the (B, E) observation that are not missing."""
        seen, whitener = ~np.isnan(observation), self.observation_whitener
        if not seen.all():
            whitener = factors.whitener(
                factors.cholesky(isolate(self.observation_covariance, seen))
            )
        residuals = observation[:, None] - particles @ self.observation_matrix.mT
        whitened = np.where(seen[:, None], residuals, 0) @ whitener.mT
        constant = factors.log_normaliser(whitener) + 0.5 * factors.LOG_2PI * (~seen).sum(axis=1)
        return constant[:, None] - 0.5 * (whitened**2).sum(axis=-1)


def isolate(covariances: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Makes each missing channel independent of the others, with unit variance."""
    return np.where(seen[:, None] & seen[..., None], covariances, np.eye(seen.shape[-1]))


def dynamics_of(model: LinearGaussian) -> Dynamics:
    return Dynamics(
        model.transition_matrix,
        factors.semidefinite_factor(model.process_covariance),
        model.observation_matrix,
        factors.whitener(factors.cholesky(model.observation_covariance)),
        factors.semidefinite_factor(model.initial_covariance),
        model.initial_mean,
        model.observation_covariance,
    )


def resolvable(model: LinearGaussian, dtype: np.dtype) -> np.ndarray:
    """How large each entry of the state can be before rounding swamps its process noise."""
    deviations = np.sqrt(abs(factors.diagonal(model.process_covariance)))
    return np.where(deviations > 0, deviations / (2 * float(np.finfo(dtype).eps)), np.inf)


class Packed(NamedTuple):
    parameters: Array  # in the working dtype: the first six fields of Dynamics, then `resolvable`
    exact: Array  # in float64: the observation's log normaliser, then its covariance


def packed(model: LinearGaussian, dtype: np.dtype) -> Packed:
    dynamics, batch = model._derive(dynamics_of), model.batch_shape

    def join(*arrays: np.ndarray) -> np.ndarray:
        flat = [a.reshape(*batch, int(np.prod(a.shape[len(batch) :]))) for a in arrays]
        return np.concatenate(flat, axis=-1)

    constant = factors.log_normaliser(dynamics.observation_whitener)
    with np.errstate(over="ignore"):
        parameters = join(*dynamics[:6], resolvable(model, dtype)).astype(dtype)
    return Packed(parameters, join(constant, dynamics.observation_covariance))
