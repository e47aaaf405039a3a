"""The parameters of a Gaussian mixture."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from gpustats._core import checks, probabilities
from gpustats._core.arrays import ArrayLike, Shape
from gpustats._core.batch import Parameters
from gpustats._gaussian.factors import as_covariances


@dataclass(frozen=True, eq=False, init=False)
class Model(Parameters):
    """A mixture of K Gaussians in D dimensions, or a batch of them.

    The parameters are copied, checked, broadcast to one batch shape, and kept as read-only float64
    NumPy arrays.

    Parameters
    ----------
    weights : (..., K) array
        Non-negative, and summing to one.
    means : (..., K, D) array
        One axis means D = 1.
    covariances : (..., K, D, D) array
        Symmetric and positive definite.
    covariance_type : "full"

    Examples
    --------
    >>> model = Model([0.3, 0.7], [[0, 0], [4, 4]], [np.eye(2), np.eye(2)])
    >>> model.n_components, model.n_dims, model.batch_shape
    (2, 2, ())
    """

    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray
    covariance_type: str
    log_weights: np.ndarray = field(init=False, repr=False)

    def __init__(
        self,
        weights: ArrayLike,
        means: ArrayLike,
        covariances: ArrayLike,
        covariance_type: str = "full",
    ) -> None:
        both = probabilities.from_probabilities(weights, "weights", "K")
        self._build(*both, means, covariances, covariance_type)

    @classmethod
    def from_logits(
        cls,
        logits: ArrayLike,
        means: ArrayLike,
        covariances: ArrayLike,
        covariance_type: str = "full",
    ) -> Self:
        """The mixture whose weights are ``softmax(logits)``."""
        model = cls._unchecked()
        both = probabilities.from_logits(logits, "logits", "K")
        model._build(*both, means, covariances, covariance_type)
        return model

    def _build(
        self,
        weights: np.ndarray,
        log_weights: np.ndarray,
        means: ArrayLike,
        covariances: ArrayLike,
        covariance_type: str,
    ) -> None:
        checks.require_choice(covariance_type, "covariance_type", "full")
        means = checks.finite_parameter(means, "means", "D")
        means = means[:, None] if means.ndim == 1 else means
        n_components, n_dims = weights.shape[-1], means.shape[-1]
        reason = f"for {n_components} weights and means of {n_dims} dimensions"
        checks.require_trailing(means, "means", (n_components, n_dims), "to match the weights")
        covariances = as_covariances(covariances, "covariances", n_dims, reason)
        checks.require_trailing(covariances, "covariances", (n_components, n_dims, n_dims), reason)
        self._settle(
            weights=(weights, 1),
            means=(means, 2),
            covariances=(covariances, 3),
            log_weights=(log_weights, 1),
        )
        vars(self)["covariance_type"] = covariance_type

    @property
    def batch_shape(self) -> Shape:
        return self.weights.shape[:-1]

    @property
    def n_components(self) -> int:
        return self.means.shape[-2]

    @property
    def n_dims(self) -> int:
        return self.means.shape[-1]

    @property
    def failed(self) -> np.ndarray:
        """Which members a fit failed for. Their parameters, and all results from them, are NaN."""
        return np.isnan(self.weights[..., 0])
