"""Rows under K Gaussians, in NumPy: their distances, moments and conditional means.

Arrays start with an axis of members. `distances` takes rows (B, N, D), and the other methods then
speak of those rows, weighted by `shares` (B, K, N). With `gaps`, NaN in a row is marginalised: its
distance is such that the log density of its observed entries is still log_peak - distance / 2.

Each class works about a centre (B, D), which makes matrix products of the work, and subtracts first
wherever that would cost digits.
"""

import functools
import itertools
from collections.abc import Iterable

import numpy as np

from gpustats.distributions._gaussian.factors import LOG_2PI

# Expanding a square magnifies float64's rounding by the squared distance from mean to centre.
EXPANDED_REACH = 1e4
# Products with a triangle go by blocks of this many rows, to skip most of its zeros.
_BLOCK = 32

Moments = tuple[np.ndarray, np.ndarray]  # the weighted sums of y, and of y y^T or y^2


class Correlated:
    """Full covariances: means (B, K, D), and factors and whiteners (B, K or 1, D, D)."""

    def __init__(
        self,
        means: np.ndarray,
        factors: np.ndarray,
        whiteners: np.ndarray,
        centre: np.ndarray,
        gaps: bool,
    ) -> None:
        self._means, self._factors, self._whiteners, self._gaps = means, factors, whiteners, gaps
        self._centre, away = centre[..., None], (means - centre[:, None])[..., None]
        # y = [-W away, W] (1, x - centre). Nothing is squared, so it reaches much further.
        self._affine = None
        if not gaps and (abs(whiteners) @ abs(away) < EXPANDED_REACH).all():
            each = np.broadcast_to(whiteners, (*means.shape, means.shape[2]))
            self._affine = np.concatenate([-(whiteners @ away), each], axis=3)
        self._basis: list[np.ndarray] = []

    def distances(self, x: np.ndarray) -> np.ndarray:
        if self._affine is not None:
            self._y = _whiten(self._affine, _points(x, self._centre)[:, None])
            return _dot(self._y, self._y)
        columns = np.ascontiguousarray(x.mT)
        differences, missing = columns[:, None] - self._means[..., None], np.isnan(columns)
        self._y = self._whiteners @ (
            np.where(missing[:, None], 0, differences) if self._gaps else differences
        )
        correction = self._project_out(missing) if self._gaps else 0
        return _dot(self._y, self._y) + correction

    def _project_out(self, missing: np.ndarray) -> np.ndarray:
        """Gram-Schmidt on the whitener's missing columns; kernels/mixture/gaps.cuh says why."""
        rank = np.where(missing, missing.cumsum(axis=1), 0)
        correction, self._basis = np.zeros(1), []
        for turn in range(1, rank.max(initial=0) + 1):
            picked = rank == turn
            q = self._whiteners @ picked[:, None].astype(float)
            for earlier in self._basis:
                q -= _dot(earlier, q)[:, :, None] * earlier
            has_gap = picked.any(axis=1)[:, None]
            squared_length = np.where(has_gap, _dot(q, q), 1)
            q /= np.sqrt(squared_length)[:, :, None]
            self._y -= _dot(q, self._y)[:, :, None] * q
            self._basis.append(q)
            correction = correction + np.log(squared_length) - LOG_2PI * has_gap
        return correction

    def moments(self, shares: np.ndarray) -> Moments:
        """This uses the rows up."""
        roots = np.sqrt(shares)
        self._y *= roots[:, :, None]
        scaled = itertools.chain([self._y], (q * roots[:, :, None] for q in self._basis))
        second = functools.reduce(np.add, (points @ points.mT for points in scaled))
        return (self._y @ roots[..., None])[..., 0], second

    def expected_rows(self, shares: np.ndarray) -> np.ndarray:
        """Right for the missing entries."""
        each = self._means[..., None] + self._factors @ self._y
        return np.einsum("bkn,bkdn->bnd", shares, each)


class Tied:
    """One whitener (B, 1, D, D) for complete rows, which are whitened once.

    The second moments come pooled, as (B, 1, D, D).
    """

    def __init__(self, means: np.ndarray, whiteners: np.ndarray, centre: np.ndarray) -> None:
        self._centre, whitener = centre[..., None], whiteners[:, 0]
        self._affine = np.concatenate([np.zeros(self._centre.shape), whitener], axis=2)
        self._away = (means - centre[:, None]) @ whitener.mT
        self._constants = np.vecdot(self._away, self._away)[..., None]
        self.in_reach = bool((self._constants < EXPANDED_REACH).all())

    def distances(self, x: np.ndarray) -> np.ndarray:
        self._z = _whiten(self._affine, _points(x, self._centre))
        lengths = np.einsum("bdn,bdn->bn", self._z, self._z)[:, None]
        return (-2 * self._away) @ self._z + self._constants + lengths

    def moments(self, shares: np.ndarray) -> Moments:
        """This uses the rows up."""
        linear = shares @ self._z.mT
        first = linear - shares.sum(axis=2, keepdims=True) * self._away
        self._z *= np.sqrt(shares.sum(axis=1, keepdims=True))
        second = self._z @ self._z.mT - self._away.mT @ linear - first.mT @ self._away
        return first, second[:, None]

    def expected_rows(self, shares: np.ndarray) -> np.ndarray:
        """There are no missing entries to be right for."""
        return np.full(self._z.mT.shape, np.nan)


class Uncorrelated:
    """Diagonal covariances: means and whiteners (B, K, D).

    Only the entries of the means that are too far from the centre are subtracted first.
    """

    def __init__(
        self, means: np.ndarray, whiteners: np.ndarray, centre: np.ndarray, gaps: bool
    ) -> None:
        self._centres = ((means * whiteners) ** 2 > EXPANDED_REACH).any()  # else zero will do
        self._means, self._centre, self._gaps = means, centre[:, None] * self._centres, gaps
        away = (means - self._centre) * whiteners
        far = away**2 > EXPANDED_REACH
        self._far = np.nonzero(far)
        self._far_whiteners = whiteners[far][:, None]
        self._away, self._whiteners = np.where(far, 0, away), np.where(far, 0, whiteners)
        # Of z and z^2, with z = x - centre; then of 1 for a missing entry.
        self._coefficients = [-2 * self._away * self._whiteners, self._whiteners**2]
        if gaps:
            self._coefficients.append(2 * np.log(whiteners) - LOG_2PI - self._away**2)
        self._constants = (self._away**2).sum(axis=2, keepdims=True)
        self._features = np.empty(0)

    def distances(self, x: np.ndarray) -> np.ndarray:
        if self._features.shape[1:] != x.shape:  # Fresh memory would be most of the cost.
            self._features = np.empty((len(self._coefficients), *x.shape))
        z = self._features[0]
        z[...] = x
        if self._centres:
            z -= self._centre
        member, component, column = self._far
        self._y = (x[member, :, column] - self._means[self._far][:, None]) * self._far_whiteners
        if self._gaps:
            absent = np.isnan(x)
            z[absent] = self._y[np.isnan(self._y)] = 0
            self._features[2] = absent
        np.square(z, out=self._features[1])
        distances = _products(self._features, self._coefficients, self._constants)
        if len(member):
            _, starts = np.unique(member * distances.shape[1] + component, return_index=True)
            distances[member[starts], component[starts]] += np.add.reduceat(self._y**2, starts)
        return distances

    def moments(self, shares: np.ndarray) -> Moments:
        z, squares, *rest = (shares @ feature for feature in self._features)
        missing = rest[0] if self._gaps else 0
        observed = shares.sum(axis=2, keepdims=True) - missing
        scaled = z * self._whiteners
        first = scaled - self._away * observed
        second = squares * self._coefficients[1] - self._away * (scaled + first)
        weighted = shares[self._far[:2]] * self._y
        first[self._far], second[self._far] = weighted.sum(axis=1), np.vecdot(weighted, self._y)
        return first, second + missing

    def expected_rows(self, shares: np.ndarray) -> np.ndarray:
        """Right for the missing entries."""
        return shares.mT @ self._means


class Spherical:
    """Means (B, K, D) and one whitener each (B, K, 1), for complete rows, of which only the lengths
    are squared. The second moments are right in their sum over the columns.
    """

    def __init__(self, means: np.ndarray, whiteners: np.ndarray, centre: np.ndarray) -> None:
        self._centres = (np.vecdot(means, means) * whiteners[..., 0] ** 2 > EXPANDED_REACH).any()
        self._whiteners, self._centre = whiteners, centre[:, None] * self._centres
        self._away = (means - self._centre) * whiteners
        self._slopes = -2 * self._away * whiteners
        self._constants = np.vecdot(self._away, self._away)[..., None]
        self.in_reach = bool((self._constants < EXPANDED_REACH).all())
        self._z: np.ndarray = np.empty(0)

    def distances(self, x: np.ndarray) -> np.ndarray:
        if self._z.shape != x.shape:
            self._z = np.empty(x.shape)
        self._z[...] = x
        if self._centres:
            self._z -= self._centre
        self._squares = self._whiteners**2 * np.vecdot(self._z, self._z)[:, None]
        return _products([self._z], [self._slopes], self._constants + self._squares)

    def moments(self, shares: np.ndarray) -> Moments:
        counts, scaled = shares.sum(axis=2, keepdims=True), shares @ self._z * self._whiteners
        first = scaled - counts * self._away
        total = np.vecdot(shares, self._squares) - np.vecdot(self._away, scaled + first)
        # Each column gets what its own mean accounts for, and an equal part of the rest.
        own = first * (first / np.where(counts > 0, counts, 1))
        rest = (total - own.sum(axis=2))[..., None]
        rest[rest < 1e-14 * (total[..., None] + counts * self._constants)] = 0  # only rounding
        return first, own + rest / first.shape[2]

    def expected_rows(self, shares: np.ndarray) -> np.ndarray:
        """There are no missing entries to be right for."""
        return np.full(self._z.shape, np.nan)


def _products(
    features: Iterable[np.ndarray], coefficients: list[np.ndarray], start: np.ndarray
) -> np.ndarray:
    """start + the sum of coefficients @ features.mT. BLAS is quickest with the rows in front."""
    terms = (f @ np.ascontiguousarray(c.mT) for f, c in zip(features, coefficients, strict=True))
    return np.add(functools.reduce(np.add, terms).mT, start, order="C")


def _points(x: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """(B, 1 + D, N): ones, then x - centre."""
    points = np.empty((len(x), x.shape[2] + 1, x.shape[1]))
    points[:, 0], points[:, 1:] = 1, x.mT
    points[:, 1:] -= centre
    return points


def _whiten(affine: np.ndarray, points: np.ndarray) -> np.ndarray:
    y = np.empty((*affine.shape[:-1], points.shape[-1]))
    for top in range(0, affine.shape[-2], _BLOCK):
        end = top + _BLOCK
        np.matmul(
            affine[..., top:end, : end + 1], points[..., : end + 1, :], out=y[..., top:end, :]
        )
    return y


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("bkdn,bkdn->bkn", a, b)
