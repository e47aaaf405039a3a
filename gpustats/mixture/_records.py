"""What the mixture primitives take and return. Each array starts with an axis of members."""

from typing import NamedTuple

import numpy as np

from gpustats._core.arrays import Array, Shape, to_host
from gpustats._gaussian import factors
from gpustats.mixture.model import Model

# A component with less weight than this many rows keeps its mean and covariance. Float32 has
# lost the responsibilities not far below.
EMPTY_COUNT = 1e-25
# Float32 is trusted while it magnifies its rounding error, about 2e-7, by no more than this.
TRUSTED_GROWTH = 32.0


class Components(NamedTuple):
    """A mixture in float64, with what is derived from it."""

    log_weights: Array  # (K,)
    means: Array  # (K, D)
    covariances: Array  # (K, D, D)
    factors: Array  # (K, D, D), lower Cholesky factors
    whiteners: Array  # (K, D, D), their inverses
    offsets: Array  # (K,), the log of weight times density at the mean

    @classmethod
    def build(
        cls, log_weights: np.ndarray, means: np.ndarray, covariances: np.ndarray
    ) -> "Components":
        lower = factors.cholesky(covariances)
        whiteners = factors.whitener(lower)
        offsets = log_weights + factors.log_normaliser(whiteners)
        return cls(log_weights, means, covariances, lower, whiteners, offsets)


def components_of(model: Model) -> Components:
    return Components.build(model.log_weights, model.means, model.covariances)


def model_of(components: Components, batch_shape: Shape) -> Model:
    log_weights, means, covariances = (
        to_host(array).reshape(batch_shape + array.shape[1:]) for array in components[:3]
    )
    return Model._unchecked(
        weights=np.exp(log_weights),
        means=means,
        covariances=covariances,
        covariance_type="full",
        log_weights=log_weights,
    )


def whitening_growth(components: Components) -> np.ndarray:
    """The growth of rounding error in whitening a row, for each component on the host."""
    return factors.amplification(components.whiteners, components.covariances) / 2


class Statistics(NamedTuple):
    """What some rows tell EM about one model. Those of different rows add up."""

    # (K, 1 + M): a share of the log-likelihood, then the M moments of _gaussian.moments.
    sums: Array

    def merge(self, other: "Statistics") -> "Statistics":
        return Statistics(self.sums + other.sums)


class Scores(NamedTuple):
    log_density: Array  # (N,)
    labels: Array | None  # (N,)
    responsibilities: Array | None  # (N, K)
