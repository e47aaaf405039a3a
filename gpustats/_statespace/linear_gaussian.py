"""The linear-Gaussian state-space model."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpustats._runtime import checks
from gpustats._runtime.arrays import ArrayLike, Shape, as_parameter
from gpustats._runtime.batch import Parameters
from gpustats.distributions._gaussian import factors
from gpustats.distributions._gaussian.factors import as_covariances, diagonal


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
        Positive semidefinite. A particle filter needs it to be definite.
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

        def covariance(value: ArrayLike, name: str, size: int) -> tuple[np.ndarray, int]:
            matrices = _parameter(value, name, str(size), str(size))
            return as_covariances(matrices, name, size, reason, semidefinite=True), 2

        self._settle(
            transition_matrix=(moving, 2),
            process_covariance=covariance(process_covariance, "process_covariance", n_states),
            observation_matrix=(observing, 2),
            observation_covariance=covariance(
                observation_covariance, "observation_covariance", n_observed
            ),
            initial_mean=(mean, 1),
            initial_covariance=covariance(initial_covariance, "initial_covariance", n_states),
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

    @property
    def _has_density(self) -> bool:
        return not np.isnan(self._derive(_process_factor)).any()

    def _limits(self, dtype: np.dtype) -> np.ndarray:
        """How large each entry of the state can be before rounding swamps its process noise."""
        deviations = np.sqrt(abs(diagonal(self.process_covariance)))
        return np.where(deviations > 0, deviations / (2 * float(np.finfo(dtype).eps)), np.inf)


def _parameter(value: ArrayLike, name: str, *axes: str) -> np.ndarray:
    array = as_parameter(value, name)
    return checks.finite_parameter(
        array if array.ndim else array.reshape([1] * len(axes)), name, *axes
    )


def _process_factor(model: LinearGaussian) -> np.ndarray:
    return factors.cholesky(model.process_covariance)
