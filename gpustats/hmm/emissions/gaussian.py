"""Gaussian emissions, and mixtures of them.

Both keep means (..., K, D) and covariances in scikit-learn's shapes: K is the states for one, and a
state's components for the other. A Gaussian's sufficient statistics are the moments of
_gaussian.moments, of the rows' differences from its mean.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from gpustats._fitting import coordinates, gaussians, racing
from gpustats._runtime import checks, philox
from gpustats._runtime.arrays import Array, ArrayLike, Shape
from gpustats._runtime.batch import Parameters
from gpustats._runtime.probabilities import from_probabilities
from gpustats._runtime.reductions import across
from gpustats.distributions._gaussian import factors, moments
from gpustats.distributions._gaussian.covariances import COVARIANCE_AXES, Covariances
from gpustats.hmm.emissions.base import (
    Emission,
    Update,
    Words,
    draw_index,
    estimate,
    logit_gradient,
    of_states,
    screen_rows,
)

MOST_GAPS = 24  # in one row, under full or tied covariances


class Components(NamedTuple):
    """All the states' Gaussians in a row, for a flattened batch: (B, S * M, ...)."""

    log_weights: np.ndarray
    means: np.ndarray
    factors: np.ndarray  # (D, D), or their diagonals
    whiteners: np.ndarray


class Gaussians(Emission, Parameters):
    """What `Gaussian` and `Mixture` share."""

    means: np.ndarray
    covariances: np.ndarray
    covariance_type: str

    @property
    def _own_shape(self) -> Shape:
        """(S,) or (S, M)."""
        return self.means.shape[len(self.batch_shape) : -1]

    @property
    def _layout(self) -> Covariances:
        return Covariances(self.means.shape[-2], self.n_dims, self.covariance_type)

    @property
    def n_states(self) -> int:
        return self._own_shape[0]

    @property
    def n_dims(self) -> int:
        return self.means.shape[-1]

    @property
    def _n_mixed(self) -> int:
        return math.prod(self._own_shape[1:])

    @property
    def _n_entries(self) -> int:
        return self._n_mixed * moments.n_moments(self.n_dims, self._layout.diagonal)

    def _row_shape(self, n_states: int) -> Shape:
        return (self.n_dims,)

    def _screen(self, observations: Array) -> None:
        checks.require_finite(observations, "observations", missing=True)
        if not self._layout.diagonal and self.n_dims > MOST_GAPS + 1:
            problem = f"with correlated channels at most {MOST_GAPS}, or all, may be missing."
            screen_rows(observations, lambda gaps: gaps > MOST_GAPS, problem)

    def _components(self) -> Components:
        return self._derive(_components)

    def _triangles(self) -> tuple[np.ndarray, np.ndarray]:
        """The Cholesky factors of the covariances' matrices, and their inverses."""
        return self._derive(_factors)

    def _moments(self, sums: np.ndarray) -> tuple[np.ndarray, ...]:
        diagonal = self._layout.diagonal
        each = sums.reshape(*self.means.shape[:-1], moments.n_moments(self.n_dims, diagonal))
        return moments.unpack(each, self.n_dims, diagonal)

    def _maximise(self, sums: np.ndarray, update: Update) -> tuple[Self, np.ndarray]:
        means, covariances, floored = gaussians.maximise(
            self._layout, self._own_shape, self.means, self.covariances, self._moments(sums), update
        )
        return self._replace(means=means, covariances=covariances), floored

    def _gradient(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        return gaussians.gradient(self._layout, self.covariances, *self._moments(sums))

    def _step(self, new: Self, sums: np.ndarray, update: Update) -> list[coordinates.Part]:
        layout, counts = self._layout, self._moments(sums)[0]
        means, (spread, information) = coordinates.gaussian_step(
            layout,
            counts,
            self._triangles()[1],
            new.means - self.means,
            layout.as_matrices(new.covariances),
        )
        return [means, (spread * ("covariances" not in update.fixed), information)]

    def _moved(self, steps: coordinates.Reader, update: Update) -> Self:
        layout, lower = self._layout, self._triangles()[0]
        means, matrices = coordinates.moved_gaussians(layout, self.means, lower, steps)
        covariances = layout.as_covariances(matrices)
        if update.least_variance:
            gaussians.raise_to_floor(layout, covariances, np.array(update.least_variance))
        return self._replace(means=means, covariances=covariances)

    def _discount(self, sums: np.ndarray, update: Update) -> np.ndarray | float:
        if "covariances" in update.fixed:
            return 0.0
        layout, flat = self._layout, (len(sums), -1)
        rows = self._moments(sums)[0].reshape(flat)
        collapsed = Gaussians._maximise(self, sums, update)[1].reshape(flat)
        # A constant or repeated column puts them all on the floor, and so tells against none.
        collapsed = collapsed & ~across(np.logical_and, collapsed | (rows < 1), True)
        thin = rows < (4 if layout.diagonal or layout.pooled else 2 * (layout.n_dims + 1))
        peaks = np.log(layout.variances(self._components().whiteners)).sum(axis=2)
        return racing.discount(rows, peaks, thin, collapsed)

    def _profiles(self) -> np.ndarray:
        _, means, lower, _ = self._components()
        logs = np.log(self._layout.variances(lower))
        return np.concatenate([means / np.exp(logs.mean(axis=1, keepdims=True)), logs], axis=2)

    def _draw(self, states: np.ndarray, words: Words, n_trials: np.ndarray | None) -> np.ndarray:
        _, means, lower, _ = self._components()
        noise = philox.normal(words(self.n_dims + self.n_dims % 2))[..., : self.n_dims]
        if self._layout.diagonal:
            return of_states(means, states) + of_states(lower, states) * noise
        columns = (
            of_states(lower[..., j], states) * noise[..., j, None] for j in range(self.n_dims)
        )
        return sum(columns, of_states(means, states))


def _factors(emission: Gaussians) -> tuple[np.ndarray, np.ndarray]:
    layout = emission._layout
    matrices = layout.as_matrices(emission.covariances)
    lower = np.sqrt(matrices) if layout.diagonal else factors.cholesky(matrices)
    return lower, 1 / lower if layout.diagonal else factors.whitener(lower)


def _components(emission: Gaussians) -> Components:
    layout, shape = emission._layout, emission.means.shape
    flat = math.prod(emission.batch_shape), math.prod(emission._own_shape)
    lower, whiteners = emission._triangles()
    own = shape[-1:] * (1 if layout.diagonal else 2)
    return Components(
        emission.log_weights.reshape(flat) if isinstance(emission, Mixture) else np.zeros(flat),
        emission.means.reshape(flat + shape[-1:]),
        *(np.broadcast_to(a, shape[:-1] + own).reshape(flat + own) for a in (lower, whiteners)),
    )


@dataclass(frozen=True, eq=False, init=False)
class Gaussian(Gaussians):
    """Emissions of D real values. Observations are (..., T, D); any entry may be NaN.

    Parameters
    ----------
    means : (..., S, D) array
        One axis means D = 1; `covariances` may then be S variances.
    covariances : array
        By `covariance_type`: "diag" (..., S, D), "full" (..., S, D, D), "tied" (..., D, D) or
        "spherical" (..., S).
    covariance_type : str
    """

    _NAMES = ("means", "covariances")
    means: np.ndarray
    covariances: np.ndarray
    covariance_type: str

    def __init__(
        self, means: ArrayLike, covariances: ArrayLike, covariance_type: str = "diag"
    ) -> None:
        checks.require_choice(covariance_type, "covariance_type", *COVARIANCE_AXES)
        means = checks.finite_parameter(means, "means", "D")
        means = means[:, None] if means.ndim == 1 else means
        layout = Covariances(means.shape[-2], means.shape[-1], covariance_type)
        covariances = checks.finite_parameter(covariances, "covariances")
        if layout.n_dims == 1 and covariances.shape == layout.covariance_shape[:1]:
            covariances = covariances.reshape(layout.covariance_shape)
        own_axes = len(layout.covariance_shape)
        self._settle(means=(means, 2), covariances=(layout.checked(covariances), own_axes))
        vars(self)["covariance_type"] = covariance_type

    @property
    def batch_shape(self) -> Shape:
        return self.means.shape[:-2]

    @property
    def n_parameters(self) -> int:
        return self.n_states * self.n_dims + self._layout.n_covariance_parameters

    def _first_means(self) -> np.ndarray:
        return self.means[..., 0]

    def _by_state(self, function: Callable[..., np.ndarray], *others: Self) -> Self:
        if self.covariance_type == "tied":
            return self._replace(means=function(self.means, *(other.means for other in others)))
        return super()._by_state(function, *others)


@dataclass(frozen=True, eq=False, init=False)
class Mixture(Gaussians):
    """Emissions from a mixture of M Gaussians in each state. Observations are as for `Gaussian`.

    Parameters
    ----------
    weights : (..., S, M) array
        Rows sum to one.
    means : (..., S, M, D) array
    covariances : array
        By `covariance_type`: "diag" (..., S, M, D), "full" (..., S, M, D, D), "tied"
        (..., S, D, D) or "spherical" (..., S, M).
    covariance_type : str
    """

    _NAMES = ("weights", "means", "covariances")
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
        covariance_type: str = "diag",
    ) -> None:
        checks.require_choice(covariance_type, "covariance_type", *COVARIANCE_AXES)
        weights, log_weights = from_probabilities(weights, "weights", "S", "M")
        means = checks.finite_parameter(means, "means", "S", "M", "D")
        layout = Covariances(weights.shape[-1], means.shape[-1], covariance_type)
        reason = "to match the weights"
        checks.require_trailing(means, "means", (*weights.shape[-2:], layout.n_dims), reason)
        covariances, own = (
            layout.checked(covariances),
            (weights.shape[-2], *layout.covariance_shape),
        )
        checks.require_trailing(covariances, "covariances", own, reason)
        self._settle(
            weights=(weights, 2),
            means=(means, 3),
            covariances=(covariances, len(own)),
            log_weights=(log_weights, 2),
        )
        vars(self)["covariance_type"] = covariance_type

    @property
    def batch_shape(self) -> Shape:
        return self.weights.shape[:-2]

    @property
    def n_components(self) -> int:
        return self.weights.shape[-1]

    @property
    def n_parameters(self) -> int:
        each = self.n_components * (self.n_dims + 1) - 1 + self._layout.n_covariance_parameters
        return self.n_states * each

    def _maximise(self, sums: np.ndarray, update: Update) -> tuple[Self, np.ndarray]:
        emission, floored = super()._maximise(sums, update)
        if "weights" not in update.fixed:
            counts = self._moments(sums)[0] + update.prior._for("weights", self._own_shape)
            weights, log_weights = estimate(counts, self.log_weights)
            emission = emission._replace(weights=weights, log_weights=log_weights)
        return emission, np.asarray(floored.any(axis=-1))

    def _gradient(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        weights = logit_gradient(self._moments(sums)[0], self.log_weights)
        return {"weights": weights} | super()._gradient(sums)

    def _step(self, new: Self, sums: np.ndarray, update: Update) -> list[coordinates.Part]:
        totals = self._moments(sums)[0].sum(axis=-1, keepdims=True)
        weights = coordinates.rate_step(self.weights, new.weights, totals)
        return [*super()._step(new, sums, update), weights]

    def _moved(self, steps: coordinates.Reader, update: Update) -> Self:
        emission = super()._moved(steps, update)
        logs = coordinates.moved_log_probabilities(self.log_weights, steps)
        return emission._replace(weights=np.exp(logs), log_weights=logs)

    def _draw(self, states: np.ndarray, words: Words, n_trials: np.ndarray | None) -> np.ndarray:
        uniforms = philox.uniform(words(self.n_dims + 2)[..., -1])  # past those of the noise
        chosen = states * self.n_components + draw_index(self.weights, states, uniforms)
        return super()._draw(chosen, words, n_trials)

    def _first_means(self) -> np.ndarray:
        return np.vecdot(self.weights, self.means[..., 0])
