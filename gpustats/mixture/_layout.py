"""A mixture's sizes, and its parameters as one float64 row, with all that is derived from them."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpustats._runtime.arrays import ArrayLike, Shape
from gpustats.distributions._gaussian import factors, moments
from gpustats.distributions._gaussian.covariances import Covariances
from gpustats.mixture._records import TRUSTED_GROWTH, TRUSTED_REACH, PrecisionPath, Unpacked


class Components(NamedTuple):
    """Views of packed parameters, in their order. Each starts with an axis of members.

    The matrices are (K, D, D), (1, D, D) if tied, or their diagonals (K, D).
    """

    log_weights: np.ndarray  # (K,)
    means: np.ndarray  # (K, D)
    covariances: np.ndarray
    factors: np.ndarray  # lower Cholesky factors
    whiteners: np.ndarray  # their inverses
    offsets: np.ndarray  # (K,), the log of weight times density at the mean, less the shift
    shift: np.ndarray  # (1,), which keeps the offsets small enough for float32
    # The frame in which diagonal Gaussians are expanded: (x - centre) * scale.
    centre: np.ndarray  # (D,), float32 numbers
    scale: np.ndarray  # (D,), powers of two


class ParameterLayout(Covariances):
    __slots__ = ()

    @property
    def fields(self) -> tuple[int, ...]:
        """The values of its LAYOUT."""
        return self.n_components, self.n_dims, self.diagonal, self.pooled

    @property
    def size(self) -> int:
        return _sections(self)[-1][0].stop

    @property
    def unpacked_size(self) -> int:
        return _unpacked_sections(self)[-1][0].stop

    @property
    def sums_shape(self) -> Shape:
        return self.n_components, 1 + moments.n_moments(self.n_dims, self.diagonal)

    @property
    def n_parameters(self) -> int:
        return self.n_covariance_parameters + self.n_components * (self.n_dims + 1) - 1

    @property
    def n_coordinates(self) -> int:
        """Those of accelerated EM, which has one for every weight."""
        return self.n_parameters + 1

    def split(self, parameters: np.ndarray) -> Components:
        count = len(parameters)
        return Components(
            *[parameters[:, section].reshape(count, *shape) for section, shape in _sections(self)]
        )

    def split_unpacked(self, flat: np.ndarray) -> Unpacked:
        """Views of what the primitive `unpack` returns."""
        count = len(flat) // self.unpacked_size
        suspects, *parameters = [
            flat[count * section.start : count * section.stop].reshape(count, *shape)
            for section, shape in _unpacked_sections(self)
        ]
        return Unpacked._make([*parameters, suspects])

    def pack(self, log_weights: ArrayLike, means: np.ndarray, matrices: np.ndarray) -> np.ndarray:
        """(B, size) parameters. The matrices may be shared by the components, or be variances.

        A covariance that cannot be factored gives NaN offsets.
        """
        parameters = np.zeros((len(means), self.size))
        parts = self.split(parameters)
        parts.log_weights[...], parts.means[...] = log_weights, means
        targets = parts.covariances, parts.factors, parts.whiteners
        for target, values in zip(targets, (matrices, *_factored(matrices)), strict=True):
            (np.einsum("bkii->bki", target) if target.ndim > values.ndim else target)[...] = values
        self.complete(parts)
        return parameters

    def refactor(self, parts: Components, changed: tuple[np.ndarray | slice, ...]) -> None:
        """Factors the covariances at that index again. `complete` must follow."""
        parts.factors[changed], parts.whiteners[changed] = _factored(parts.covariances[changed])

    @np.errstate(all="ignore")
    def complete(self, parts: Components) -> None:
        """Fills in all that follows the matrices."""
        peaks = (
            np.log(self.variances(parts.whiteners)).sum(axis=-1)
            - 0.5 * self.n_dims * factors.LOG_2PI
        )
        offsets, weights = parts.log_weights + peaks, np.exp(parts.log_weights)
        parts.shift[:, 0] = np.vecdot(weights, np.where(weights > 0, offsets, 0))
        parts.offsets[...] = offsets - parts.shift
        if self.diagonal:
            centre = (weights[:, None] @ parts.means)[:, 0]
            rounded = centre.astype(np.float32)
            parts.centre[...] = np.where(np.isfinite(rounded), rounded, centre)
            usual = (weights[:, None] @ parts.covariances)[:, 0]
            parts.scale[...] = np.exp2(np.floor(-0.5 * np.log2(usual)))

    def squares(self, away: np.ndarray) -> np.ndarray:
        """The outer products of (..., D) vectors, shaped like its matrices."""
        return away**2 if self.diagonal else away[..., None] * away[..., None, :]

    def whole_covariance(
        self, weights: np.ndarray, means: np.ndarray, matrices: np.ndarray
    ) -> np.ndarray:
        """That of all the components together, shaped like one of their matrices."""
        away = means - weights[:, None] @ means
        weighted = away * weights[..., None]
        between = (weighted * away).sum(axis=1) if self.diagonal else weighted.mT @ away
        return (np.einsum("bk,bk...->b...", weights, matrices) + between)[:, None]

    def paths(self, parameters: np.ndarray) -> np.ndarray:
        """The fastest precision path that can be trusted with each member."""
        parts = self.split(parameters)
        with np.errstate(all="ignore"):
            if not self.diagonal:
                growth = factors.amplification(parts.whiteners, parts.covariances).max(axis=1) / 2
                return np.where(growth <= TRUSTED_GROWTH, PrecisionPath.SPLIT, PrecisionPath.EXACT)
            away = (parts.means - parts.centre[:, None]) * parts.whiteners
            widths = parts.covariances * parts.scale[:, None] ** 2
            reach = np.maximum(np.vecdot(away, away), np.maximum(widths, 1 / widths).max(axis=2))
        return np.where(
            reach.max(axis=1) <= TRUSTED_REACH, PrecisionPath.SPLIT, PrecisionPath.PLAIN
        )


@np.errstate(all="ignore")
def _factored(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The factors of covariances (B, K, D, D) or of variances (B, K, D), and their inverses."""
    if matrices.ndim == 4:
        lower = factors.cholesky(matrices)
        return lower, factors.whitener(lower)
    lower = np.sqrt(np.where((matrices > 0) & (matrices < np.inf), matrices, np.nan))
    return lower, 1 / lower


@functools.lru_cache(maxsize=256)
def _sections(layout: ParameterLayout) -> list[tuple[slice, Shape]]:
    k, d = layout[:2]
    matrices = (k, d) if layout.diagonal else (1 if layout.pooled else k, d, d)
    shapes = [(k,), (k, d), matrices, matrices, matrices, (k,), (1,), (d,), (d,)]
    return _end_to_end(shapes)


@functools.lru_cache(maxsize=256)
def _unpacked_sections(layout: ParameterLayout) -> list[tuple[slice, Shape]]:
    """Of the suspects, log weights, means and covariances."""
    return _end_to_end([layout[:1], layout[:1], layout[:2], layout.covariance_shape])


def _end_to_end(shapes: Sequence[Shape]) -> list[tuple[slice, Shape]]:
    ends = [0, *itertools.accumulate(map(math.prod, shapes))]
    return [(slice(*bounds), s) for bounds, s in zip(itertools.pairwise(ends), shapes, strict=True)]
