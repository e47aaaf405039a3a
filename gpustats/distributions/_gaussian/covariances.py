"""The four covariance types, in scikit-learn's shapes."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpustats._runtime import checks, summaries
from gpustats._runtime.arrays import ArrayLike, Shape
from gpustats._runtime.batch import Batched
from gpustats.distributions._gaussian import factors

COVARIANCE_AXES = {"full": "KDD", "tied": "DD", "diag": "KD", "spherical": "K"}


class Covariances(NamedTuple):
    """How the covariances of K Gaussians are stored."""

    n_components: int
    n_dims: int
    covariance_type: str

    @property
    def diagonal(self) -> bool:
        return self.covariance_type in ("diag", "spherical")

    @property
    def pooled(self) -> bool:
        """Whether the M-step averages: tied covariances over components, spherical over columns."""
        return self.covariance_type in ("tied", "spherical")

    @property
    def covariance_shape(self) -> Shape:
        """As users see it."""
        sizes = {"K": self.n_components, "D": self.n_dims}
        return tuple(sizes[axis] for axis in COVARIANCE_AXES[self.covariance_type])

    @property
    def n_covariance_parameters(self) -> int:
        entries = math.prod(self.covariance_shape)
        return entries if self.diagonal else entries // self.n_dims * (self.n_dims + 1) // 2

    def as_matrices(self, covariances: np.ndarray) -> np.ndarray:
        """With any batch axes: (K, D, D), (1, D, D) if tied, or their diagonals (K, D)."""
        if self.covariance_type == "spherical":
            return np.broadcast_to(covariances[..., None], (*covariances.shape, self.n_dims))
        return covariances[..., None, :, :] if self.pooled else covariances

    def as_covariances(self, matrices: np.ndarray) -> np.ndarray:
        if not self.pooled:
            return matrices
        return matrices[..., 0] if self.diagonal else matrices[..., 0, :, :]

    def variances(self, matrices: np.ndarray) -> np.ndarray:
        return matrices if self.diagonal else factors.diagonal(matrices)

    def checked(self, covariances: ArrayLike, name: str = "covariances") -> np.ndarray:
        reason = (
            f"for covariance_type={self.covariance_type!r} and {self.n_components} means of "
            f"{self.n_dims} dimensions"
        )
        values = checks.finite_parameter(covariances, name)
        checks.require_trailing(values, name, self.covariance_shape, reason)
        if not self.diagonal:
            return factors.as_covariances(values, name, self.n_dims, reason)
        checks.reject(values <= 0, values, name, "it must be positive.")
        return values


def parameter_columns(record: Batched, gaussians: Any) -> summaries.Table:
    """For a record's table: any weights, the means, and a triangle of each covariance."""
    names, n_axes = record.column_names, COVARIANCE_AXES[gaussians.covariance_type].count("D")
    columns = {}
    if hasattr(gaussians, "weights"):
        columns = summaries.entries(record, "weights", gaussians.weights)
    columns |= summaries.entries(record, "means", gaussians.means, names)
    return columns | summaries.entries(
        record, "covariances", gaussians.covariances, *[names] * n_axes, symmetric=n_axes == 2
    )
