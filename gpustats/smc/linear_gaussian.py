"""The linear-Gaussian state-space model, and what the back ends derive from it."""

import functools
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpustats._runtime import checks
from gpustats._runtime.arrays import ArrayLike, Shape, as_parameter
from gpustats._runtime.batch import Parameters
from gpustats.distributions._gaussian import factors
from gpustats.distributions._gaussian.factors import as_covariances, diagonal
from gpustats.smc._records import Structure


@dataclass(frozen=True, eq=False, init=False)
class LinearGaussian(Parameters):
    """``x[t] = A x[t - 1] + N(0, Q)``, observed as ``y[t] = C x[t] + N(0, R)``; or a batch of such.

    The initial state precedes the first observation, t = 0, by one transition. The parameters are
    copied, checked, broadcast to one batch shape, and kept as read-only float64 NumPy arrays.
    A plain number stands for a 1 x 1 matrix or a mean of one entry.

    Parameters
    ----------
    transition_matrix : (..., D, D) array
    process_covariance : (..., D, D) array
        Positive semidefinite.
    observation_matrix : (..., E, D) array
    observation_covariance : (..., E, E) array
        Positive definite.
    initial_mean : (..., D) array
    initial_covariance : (..., D, D) array
        Positive semidefinite.

    Examples
    --------
    >>> random_walk = LinearGaussian(1, 1, 1, 1, initial_mean=0, initial_covariance=0)
    >>> random_walk.state_size, random_walk.observation_size
    (1, 1)
    """

    transition_matrix: np.ndarray
    process_covariance: np.ndarray
    observation_matrix: np.ndarray
    observation_covariance: np.ndarray
    initial_mean: np.ndarray
    initial_covariance: np.ndarray

    state_names = None

    def __init__(
        self,
        transition_matrix: ArrayLike,
        process_covariance: ArrayLike,
        observation_matrix: ArrayLike,
        observation_covariance: ArrayLike,
        initial_mean: ArrayLike,
        initial_covariance: ArrayLike,
    ) -> None:
        observing = _parameter(observation_matrix, "observation_matrix", "E", "D")
        n_observed, n_states = observing.shape[-2:]
        reason = f"to match observation_matrix, which is {n_observed} x {n_states}"
        moving = _parameter(transition_matrix, "transition_matrix", "D", "D")
        checks.require_trailing(moving, "transition_matrix", (n_states, n_states), reason)
        mean = _parameter(initial_mean, "initial_mean", "D")
        checks.require_trailing(mean, "initial_mean", (n_states,), reason)

        def covariance(
            value: ArrayLike, name: str, size: int, semi: bool
        ) -> tuple[np.ndarray, int]:
            matrices = _parameter(value, name, str(size), str(size))
            return as_covariances(matrices, name, size, reason, semidefinite=semi), 2

        self._settle(
            transition_matrix=(moving, 2),
            process_covariance=covariance(process_covariance, "process_covariance", n_states, True),
            observation_matrix=(observing, 2),
            observation_covariance=covariance(
                observation_covariance, "observation_covariance", n_observed, False
            ),
            initial_mean=(mean, 1),
            initial_covariance=covariance(initial_covariance, "initial_covariance", n_states, True),
        )

    @cached_property
    def batch_shape(self) -> Shape:
        return self.initial_mean.shape[:-1]

    @cached_property
    def state_size(self) -> int:
        return self.observation_matrix.shape[-1]

    @cached_property
    def observation_size(self) -> int:
        return self.observation_matrix.shape[-2]

    @cached_property
    def _structure(self) -> Structure:
        return linear_structure(self.state_size, self.observation_size)

    @property
    def _has_density(self) -> bool:
        return not np.isnan(self._derive(density).process_whitener).any()

    def _limits(self, dtype: np.dtype) -> np.ndarray:
        """How large each entry of the state can be before rounding swamps its process noise."""
        deviations = np.sqrt(abs(diagonal(self.process_covariance)))
        return np.where(deviations > 0, deviations / (2 * float(np.finfo(dtype).eps)), np.inf)


def _parameter(value: ArrayLike, name: str, *axes: str) -> np.ndarray:
    array = as_parameter(value, name)
    return checks.finite_parameter(
        array if array.ndim else array.reshape([1] * len(axes)), name, *axes
    )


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


def density(model: LinearGaussian) -> Density:
    whitener = factors.whitener(factors.cholesky(model.process_covariance))
    return Density(model.transition_matrix, whitener)


def isolate(covariances: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Makes each missing channel independent of the others, with unit variance."""
    return np.where(seen[:, None] & seen[..., None], covariances, np.eye(seen.shape[-1]))
