"""Distributions of one real number. Their parameters are those of NumPy's samplers."""

from typing import Any

import numpy as np
from scipy.special import expit

from gpustats._core.arrays import ArrayLike
from gpustats._gaussian.factors import LOG_2PI
from gpustats.smc._tracing.values import apply
from gpustats.smc.distributions.base import (
    FINITE,
    NOT_NEGATIVE,
    POSITIVE,
    Distribution,
    Source,
    gamma_parts,
    log_binomial,
    log_poisson,
    standard_gamma,
    where,
    within,
)


class _Positive(Distribution):
    @property
    def support(self) -> tuple[Any, Any]:
        return 0.0, np.inf


def _log_normal(x: Any, loc: Any, scale: Any) -> Any:
    z = (x - loc) * (np.sqrt(0.5) * (1 / scale))
    return (-0.5 * LOG_2PI - np.log(scale)) - z * z


class Normal(Distribution):
    """With mean `loc` and standard deviation `scale`.

    Examples
    --------
    >>> Normal(0, 2).logpdf([0, 2]).round(4)
    array([-1.6121, -2.1121])
    """

    loc: Any
    scale: Any

    def __init__(self, loc: ArrayLike = 0, scale: ArrayLike = 1) -> None:
        self._settle(loc=(loc, FINITE), scale=(scale, NOT_NEGATIVE))

    def _logpdf(self, x: Any) -> Any:
        """The logarithm already makes NaN of a bad scale."""
        return _log_normal(x, self.loc, self.scale)

    def _draw(self, source: Source) -> Any:
        return self.loc + where(self.scale < 0, np.nan, self.scale) * source.standard("normal")


class LogNormal(_Positive):
    """Of a number whose logarithm has mean `mu` and standard deviation `sigma`."""

    mu: Any
    sigma: Any

    def __init__(self, mu: ArrayLike = 0, sigma: ArrayLike = 1) -> None:
        self._settle(mu=(mu, FINITE), sigma=(sigma, NOT_NEGATIVE))

    def _log_density(self, x: Any) -> Any:
        return within(x > 0, x, _log_normal(np.log(x), self.mu, self.sigma) - np.log(x))

    def _variate(self, source: Source) -> Any:
        return np.exp(self.mu + self.sigma * source.standard("normal"))


class Uniform(Distribution):
    """From `low` to `high`."""

    low: Any
    high: Any

    def __init__(self, low: ArrayLike = 0, high: ArrayLike = 1) -> None:
        self._settle(low=(low, FINITE), high=(high, FINITE))
        self._require(self.high >= self.low, self.high, "high", "it cannot be below low.")

    @property
    def support(self) -> tuple[Any, Any]:
        return self.low, self.high

    def _log_density(self, x: Any) -> Any:
        return within((x >= self.low) & (x <= self.high), x, -np.log(self.high - self.low))

    def _variate(self, source: Source) -> Any:
        return self.low + (self.high - self.low) * source.standard("uniform")


class StudentT(Distribution):
    """With `df` degrees of freedom, shifted by `loc` and stretched by `scale`."""

    df: Any
    loc: Any
    scale: Any

    def __init__(self, df: ArrayLike, loc: ArrayLike = 0, scale: ArrayLike = 1) -> None:
        self._settle(df=(df, POSITIVE), loc=(loc, FINITE), scale=(scale, NOT_NEGATIVE))

    def _log_density(self, x: Any) -> Any:
        half = 0.5 * self.df
        peak = apply("stirling_rest", half + 0.5) - apply("stirling_rest", half)
        peak = peak + (half - 0.5) * np.log1p(1 / self.df) - 0.5 * (1 + LOG_2PI)
        z = (x - self.loc) * (1 / (self.scale * np.sqrt(self.df)))
        return (peak - np.log(self.scale)) - (half + 0.5) * np.log1p(z * z)

    def _variate(self, source: Source) -> Any:
        larger, exponent = gamma_parts(source, 0.5 * self.df)
        stretch = np.sqrt(0.5 * self.df / larger) * np.exp(-0.5 * exponent)
        return self.loc + self.scale * stretch * source.standard("normal")


class Exponential(_Positive):
    """With mean `scale`."""

    scale: Any

    def __init__(self, scale: ArrayLike = 1) -> None:
        self._settle(scale=(scale, NOT_NEGATIVE))

    def _log_density(self, x: Any) -> Any:
        return within(x >= 0, x, -np.log(self.scale) - x * (1 / self.scale))

    def _variate(self, source: Source) -> Any:
        return self.scale * source.standard("exponential")


def _at_an_end(power: Any, log_height: Any) -> Any:
    """The log density at 0 of one that goes as ``x^(power - 1)``."""
    return where(power == 1, log_height, where(power < 1, np.inf, -np.inf))


class Gamma(_Positive):
    """With mean ``shape * scale`` and variance ``shape * scale**2``."""

    shape: Any
    scale: Any

    def __init__(self, shape: ArrayLike, scale: ArrayLike = 1) -> None:
        self._settle(shape=(shape, POSITIVE), scale=(scale, NOT_NEGATIVE))

    def _log_density(self, x: Any) -> Any:
        inside = log_poisson(self.shape, x / self.scale) + (np.log(self.shape) - np.log(x))
        value = where(x == 0, _at_an_end(self.shape, -np.log(self.scale)), inside)
        return within(NOT_NEGATIVE.holds(x), x, value)

    def _variate(self, source: Source) -> Any:
        return self.scale * standard_gamma(source, self.shape)


class Beta(Distribution):
    """From 0 to 1, with mean ``a / (a + b)``."""

    a: Any
    b: Any

    def __init__(self, a: ArrayLike, b: ArrayLike) -> None:
        self._settle(a=(a, POSITIVE), b=(b, POSITIVE))

    @property
    def support(self) -> tuple[Any, Any]:
        return 0.0, 1.0

    def _log_density(self, x: Any) -> Any:
        a, b, rest = self.a, self.b, 1 - x
        inside = log_binomial(a, b, x, rest, a * rest - b * x)
        inside = inside + (np.log(a / (a + b) * b) - np.log(x * rest))
        at_ends = where(x == 0, _at_an_end(a, np.log(b)), _at_an_end(b, np.log(a)))
        return within((x >= 0) & (x <= 1), x, where((x == 0) | (x == 1), at_ends, inside))

    def _variate(self, source: Source) -> Any:
        (a, log_a), (b, log_b) = gamma_parts(source, self.a), gamma_parts(source, self.b)
        return expit(np.log(a / b) + (log_a - log_b))


class VonMises(Distribution):
    """Of an angle in radians about `loc`. Its density has period 2 pi.

    Draws lie within pi of `loc`. When `concentration` is large, their variance is its reciprocal.
    """

    loc: Any
    concentration: Any

    def __init__(self, loc: ArrayLike, concentration: ArrayLike) -> None:
        self._settle(loc=(loc, FINITE), concentration=(concentration, NOT_NEGATIVE))

    @property
    def support(self) -> tuple[Any, Any]:
        return self.loc - np.pi, self.loc + np.pi

    def _log_density(self, x: Any) -> Any:
        peak = -LOG_2PI - apply("log_scaled_bessel", self.concentration)
        return peak - (2 * self.concentration) * np.sin(0.5 * (x - self.loc)) ** 2

    def _variate(self, source: Source) -> Any:
        return self.loc + source.sample("von_mises", self.concentration)
