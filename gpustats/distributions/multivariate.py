"""The multivariate normal and t distributions, entry by entry, so that they can be traced."""

from typing import Any

import numpy as np

from gpustats._compiler.values import apply, as_traced_array, is_traced
from gpustats._runtime import checks
from gpustats._runtime.batch import broadcast_batches
from gpustats.distributions._draws import Draws
from gpustats.distributions._formulas import numbers, where
from gpustats.distributions._gaussian import factors
from gpustats.distributions._ranges import Positive
from gpustats.distributions.base import Distribution

Rows = list[list[Any]]  # a lower triangle


class MultivariateNormal(Distribution):
    """With a (..., D) `mean` and a (..., D, D) `covariance`.

    Draws allow a covariance that is only semidefinite. Where it is an observation's distribution,
    missing channels are integrated out.
    """

    mean: Any
    covariance: Any

    _is_elliptical = True

    def __post_init__(self) -> None:
        self.mean, self._conditions = numbers(self.mean, "mean"), []
        self.covariance = numbers(self.covariance, "covariance")
        checks.require_axes(np.asarray(self.mean), "mean", "D")
        self.event_shape = (size,) = self.mean.shape[-1:]
        checks.require_trailing(
            np.asarray(self.covariance), "covariance", (size, size), "to match mean"
        )
        self.batch_shape = broadcast_batches(
            mean=self.mean.shape[:-1], covariance=self.covariance.shape[:-2]
        )
        if self._is_checked and not is_traced(self.mean):
            checks.require_finite(self.mean, "mean")
        if self._is_checked and not is_traced(self.covariance):
            checks.require_finite(self.covariance, "covariance")
            factors.as_covariances(self.covariance, "covariance", size, "", semidefinite=True)
        self._rows = [[self.covariance[..., i, j][()] for j in range(i + 1)] for i in range(size)]
        for i, j in zip(*np.tril_indices(size * is_traced(self.covariance), -1), strict=True):
            skew = self._rows[i][j] - self.covariance[..., j, i][()]
            allowed = checks.ROUNDING_TOLERANCE**2 * self._rows[i][i] * self._rows[j][j]
            self._require(skew * skew <= allowed, skew, "asymmetry", "it must be symmetric.")

    def _logpdf(self, x: Any) -> Any:
        return _log_density(_entries(x - self.mean), self._rows)

    def _logpdf_of_seen(self, x: Any) -> Any:
        """A missing channel becomes independent of the others, with a density of 1 at its mean."""
        return self._if_valid(_log_density(*self._without_gaps(x)))

    def _without_gaps(self, x: Any) -> tuple[list[Any], Rows]:
        gaps = _entries(np.isnan(x))
        rows = [
            [where(gaps[i] | gaps[j], (i == j) / (2 * np.pi), entry) for j, entry in enumerate(row)]
            for i, row in enumerate(self._rows)
        ]
        return _entries(where(np.isnan(x), 0, x - self.mean)), rows

    def _draw(self, rng: Draws) -> Any:
        return self._stretched_draw(rng, 1)

    def _stretched_draw(self, rng: Draws, stretch: Any) -> Any:
        noise = [stretch * rng.standard_normal() for _ in self._rows]
        entries = [
            mean + sum(entry * z for entry, z in zip(row, noise, strict=False))
            for mean, row in zip(_entries(self.mean), _cholesky(self._rows), strict=True)
        ]
        return np.moveaxis((as_traced_array if is_traced(entries) else np.array)(entries), 0, -1)


class MultivariateT(Distribution):
    """With `df` degrees of freedom, a (..., D) centre `loc` and a (..., D, D) matrix `scale`.

    Its covariance is ``scale * df / (df - 2)``. Where it is an observation's distribution, missing
    channels are integrated out.

    Examples
    --------
    >>> print(MultivariateT(3, [0, 0], np.eye(2)).logpdf([1, 2]).round(4))
    -4.29
    """

    df: Positive
    loc: Any
    scale: Any

    _is_elliptical = True

    def __post_init__(self) -> None:
        make = MultivariateNormal if self._is_checked else MultivariateNormal._unchecked
        try:
            self._normal = normal = make(mean=self.loc, covariance=self.scale)
        except ValueError as error:
            message = str(error).replace("mean", "loc").replace("covariance", "scale")
            raise ValueError(message) from None
        self.df, self.loc, self.scale = numbers(self.df, "df"), normal.mean, normal.covariance
        self.event_shape, self._conditions = normal.event_shape, [*normal._conditions]
        self.batch_shape = broadcast_batches(df=np.shape(self.df), others=normal.batch_shape)
        self._require((self.df > 0) & (self.df < np.inf), self.df, "df", "it must be positive.")

    def _logpdf(self, x: Any) -> Any:
        return self._of(_entries(x - self.loc), self._normal._rows, self.event_shape[0])

    def _logpdf_of_seen(self, x: Any) -> Any:
        n_seen = sum(where(gap, 0, 1) for gap in _entries(np.isnan(x)))
        return self._if_valid(self._of(*self._normal._without_gaps(x), n_seen))

    def _of(self, residuals: list[Any], rows: Rows, n_seen: Any) -> Any:
        peak, distance = _peak_and_distance(residuals, rows)
        half, more = 0.5 * self.df, 0.5 * n_seen
        rise = apply("stirling_rest", half + more) - apply("stirling_rest", half)
        rise = rise + ((half + more - 1) * np.log1p(more / half) - more)
        return (peak + rise) - (half + more) * np.log1p(distance / self.df)

    def _draw(self, rng: Draws) -> Any:
        larger, exponent = rng.gamma_parts(0.5 * self.df)
        stretch = np.sqrt(0.5 * self.df / larger) * np.exp(-0.5 * exponent)
        return self._normal._stretched_draw(rng, stretch)


def _entries(vectors: Any) -> list[Any]:
    return [vectors[..., i][()] for i in range(vectors.shape[-1])]


def _cholesky(rows: Rows) -> Rows:
    """A pivot that is lost to rounding gives a column of zeros, and a negative one NaN."""
    factor: Rows = []
    for i, row in enumerate(rows):
        factor.append([])
        for j, entry in enumerate(row):
            rest = entry - sum(factor[i][k] * factor[j][k] for k in range(j))
            if i == j:
                lost = (rest <= 2.0**-48 * entry) & (rest >= -checks.ROUNDING_TOLERANCE * entry)
                factor[i].append(np.sqrt(where(lost, 0.0, rest)))
            else:
                factor[i].append(where(factor[j][j] == 0, 0.0, np.divide(rest, factor[j][j])))
    return factor


def _log_density(residuals: list[Any], rows: Rows) -> Any:
    peak, distance = _peak_and_distance(residuals, rows)
    return peak - 0.5 * distance


def _peak_and_distance(residuals: list[Any], rows: Rows) -> tuple[Any, Any]:
    """A normal's log density at its mean, and the squared Mahalanobis distance."""
    whitened: list[Any] = []
    factor = _cholesky(rows)
    for residual, row in zip(residuals, factor, strict=True):
        explained = sum(entry * z for entry, z in zip(row, whitened, strict=False))
        whitened.append((residual - explained) * np.divide(1, row[-1]))
    peak = -0.5 * len(rows) * factors.LOG_2PI - sum(np.log(row[-1]) for row in factor)
    return peak, sum(z * z for z in whitened)
