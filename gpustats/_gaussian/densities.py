"""Rows under K Gaussians, in NumPy: their distances, moments and conditional means.

Arrays start with an axis of members. `distances` takes rows (B, N, D), and the other methods then
speak of those rows, weighted by `shares` (B, K, N). With `gaps`, NaN in a row is marginalised: its
distance is such that the log density of its observed entries is still log_peak - distance / 2.
"""

import numpy as np

from gpustats._gaussian.factors import LOG_2PI

# Expanding a square magnifies float64's rounding by the squared distance from mean to centre.
_EXPANDED_REACH = 1e4

Moments = tuple[np.ndarray, np.ndarray]  # the weighted sums of y, and of y y^T or y^2


class Correlated:
    """Full covariances: means (B, K, D), and factors and whiteners (B, K or 1, D, D)."""

    def __init__(
        self, means: np.ndarray, factors: np.ndarray, whiteners: np.ndarray, gaps: bool
    ) -> None:
        self._means, self._factors, self._whiteners, self._gaps = means, factors, whiteners, gaps

    def distances(self, x: np.ndarray) -> np.ndarray:
        columns = np.ascontiguousarray(x.swapaxes(1, 2))
        differences = columns[:, None] - self._means[..., None]
        self._basis: list[np.ndarray] = []
        if not self._gaps:
            self._y = self._whiteners @ differences
            return _dot(self._y, self._y)
        missing = np.isnan(columns)
        self._y = self._whiteners @ np.where(missing[:, None], 0, differences)
        correction = self._project_out(missing)
        return _dot(self._y, self._y) + correction

    def _project_out(self, missing: np.ndarray) -> np.ndarray:
        """Gram-Schmidt on the whitener's missing columns; kernels/mixture/gaps.cuh says why."""
        rank = np.where(missing, missing.cumsum(axis=1), 0)
        correction = np.zeros(1)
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
        first = (self._y @ shares[..., None])[..., 0]
        outer = ((points * shares[:, :, None]) @ points.mT for points in (self._y, *self._basis))
        return first, sum(outer, np.zeros(1))

    def expected_rows(self, shares: np.ndarray) -> np.ndarray:
        """Right for the missing entries."""
        each = self._means[..., None] + self._factors @ self._y
        return np.einsum("bkn,bkdn->bnd", shares, each)


class Uncorrelated:
    """Diagonal covariances: means and whiteners (B, K, D), and a centre (B, D).

    The squares are expanded about the centre, which makes matrix products of the work. Entries of
    the means that are too far from it for that are subtracted first, one by one.
    """

    def __init__(
        self, means: np.ndarray, whiteners: np.ndarray, centre: np.ndarray, gaps: bool
    ) -> None:
        self._means, self._centre, self._gaps = means, centre[:, None], gaps
        away = (means - self._centre) * whiteners
        far = away**2 > _EXPANDED_REACH
        self._far = np.nonzero(far)
        self._far_whiteners = whiteners[far][:, None]
        self._away, self._whiteners = np.where(far, 0, away), np.where(far, 0, whiteners)
        # Of z and z^2, with z = x - centre; then of 1 for a missing entry.
        parts = [-2 * self._away * self._whiteners, self._whiteners**2]
        if gaps:
            parts.append(2 * np.log(whiteners) - LOG_2PI - self._away**2)
        self._coefficients = np.concatenate(parts, axis=2)
        self._constants = (self._away**2).sum(axis=2, keepdims=True)

    def distances(self, x: np.ndarray) -> np.ndarray:
        self._features = np.empty((*x.shape[:2], self._coefficients.shape[2]))
        z, squares, *missing = np.split(self._features, 2 + self._gaps, axis=2)
        np.subtract(x, self._centre, out=z)
        member, component, column = self._far
        self._y = (x[member, :, column] - self._means[self._far][:, None]) * self._far_whiteners
        if self._gaps:
            missing[0][...] = absent = np.isnan(x)
            z[absent] = self._y[np.isnan(self._y)] = 0
        np.square(z, out=squares)
        distances = self._coefficients @ self._features.mT
        distances += self._constants
        if len(member):
            _, starts = np.unique(member * distances.shape[1] + component, return_index=True)
            distances[member[starts], component[starts]] += np.add.reduceat(self._y**2, starts)
        return distances

    def moments(self, shares: np.ndarray) -> Moments:
        z, squares, *rest = np.split(shares @ self._features, 2 + self._gaps, axis=2)
        missing = rest[0] if self._gaps else 0
        observed = shares.sum(axis=2, keepdims=True) - missing
        scaled = z * self._whiteners
        first = scaled - self._away * observed
        second = squares * self._whiteners**2 - self._away * (scaled + first)
        weighted = shares[self._far[:2]] * self._y
        first[self._far], second[self._far] = weighted.sum(axis=1), np.vecdot(weighted, self._y)
        return first, second + missing

    def expected_rows(self, shares: np.ndarray) -> np.ndarray:
        """Right for the missing entries."""
        return shares.mT @ self._means


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("bkdn,bkdn->bkn", a, b)
