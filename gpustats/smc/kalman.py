"""The exact filter of a linear-Gaussian model."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpustats._runtime import checks, executor
from gpustats._runtime.arrays import FLOAT64, Array, ArrayLike, Shape
from gpustats._runtime.batch import Batched, broadcast_batches
from gpustats._runtime.pieces import Piece, operand
from gpustats._runtime.tabular import tabular
from gpustats.distributions._gaussian import factors
from gpustats.smc._arguments import SERIES, as_observations, work_of
from gpustats.smc._backend import BACKENDS, Call
from gpustats.smc.linear_gaussian import LinearGaussian, isolate


@dataclass(frozen=True, eq=False)
class KalmanResult(Batched):
    """The result of `kalman_filter`, in float64. It indexes like an array of its batch shape.

    Attributes
    ----------
    log_likelihood : (...) array
    mean, variance : (..., T, D) arrays
        Of the state at each step, given the observations up to that step.
    covariance : (..., T, D, D) array
    """

    log_likelihood: Array
    mean: Array
    variance: Array
    covariance: Array

    @property
    def batch_shape(self) -> Shape:
        return self.log_likelihood.shape


@tabular(SERIES, work_of)
def kalman_filter(observations: ArrayLike, model: LinearGaussian) -> KalmanResult:
    """The exact answer that `filter` estimates, computed by NumPy in float64.

    Parameters
    ----------
    observations : (..., T, E) array
        NaN marks a missing channel.
    model : LinearGaussian

    Returns
    -------
    KalmanResult

    Examples
    --------
    >>> random_walk = LinearGaussian(1, 1, 1, 1, 0, 0)
    >>> print(kalman_filter([0.5, np.nan, 1.0], random_walk).log_likelihood.round(6))
    -2.953689
    """
    checks.require_type(model, "model", LinearGaussian, "an smc.LinearGaussian")
    observations = as_observations(observations, model)
    batch = broadcast_batches(observations=observations.shape[:-2], model=model.batch_shape)
    with Call(BACKENDS, "cpu", True, observations) as call:
        checks.require_finite(observations, "observations", missing=True)
        operands = operand(observations, 2, FLOAT64), call.derive(model, _matrices_of)
        scratch_bytes = 64 * (model.state_size + model.observation_size) ** 2
        results = executor.map_members(call, _filter, batch, operands, scratch_bytes=scratch_bytes)
        checks.report_failures(
            np.isnan(results[0]).reshape(batch),
            "The Kalman filter failed",
            "A covariance overflowed or became singular: is the model explosive, or its "
            "initial_covariance needlessly large?",
        )
        return KalmanResult(*[call.give(array, batch) for array in results])


class _Matrices(NamedTuple):
    transition_matrix: np.ndarray
    process_covariance: np.ndarray
    observation_matrix: np.ndarray
    observation_covariance: np.ndarray
    initial_mean: np.ndarray
    initial_covariance: np.ndarray


def _matrices_of(model: LinearGaussian) -> _Matrices:
    return _Matrices(**model._fields())


def _filter(piece: Piece, observations: np.ndarray, model: _Matrices) -> tuple[np.ndarray, ...]:
    n_steps, size = observations.shape[1], model.initial_mean.shape[1]
    means = np.empty((piece.count, n_steps, size))
    covariances = np.empty((piece.count, n_steps, size, size))
    log_likelihood = np.zeros(piece.count)
    mean, covariance = model.initial_mean[..., None], model.initial_covariance
    moving = model.transition_matrix
    for t in range(n_steps):
        mean, covariance = moving @ mean, moving @ covariance @ moving.mT + model.process_covariance

        seen = ~np.isnan(observations[:, t])
        observing = model.observation_matrix * seen[..., None]
        noise = isolate(model.observation_covariance, seen)
        residual = np.where(seen, observations[:, t], 0)[..., None] - observing @ mean
        whitener = factors.whitener(factors.cholesky(observing @ covariance @ observing.mT + noise))
        whitened = (whitener @ residual)[..., 0]
        log_likelihood += factors.log_normaliser(whitener)
        log_likelihood += 0.5 * (factors.LOG_2PI * ~seen - whitened**2).sum(axis=1)

        # Joseph's form, which stays positive semidefinite under a vague prior.
        gain = (whitener @ observing @ covariance).mT @ whitener
        kept = np.eye(size) - gain @ observing
        mean = mean + gain @ residual
        covariance = kept @ covariance @ kept.mT + gain @ noise @ gain.mT
        means[:, t], covariances[:, t] = mean[..., 0], covariance
    return log_likelihood, means, factors.diagonal(covariances).copy(), covariances
