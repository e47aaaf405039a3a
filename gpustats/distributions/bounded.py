"""Distributions on an interval, or on the circle."""

from typing import Any

import numpy as np
from scipy import special

from gpustats._compiler.special import LOG_2PI
from gpustats._compiler.values import apply
from gpustats.distributions._draws import Draws
from gpustats.distributions._formulas import at_an_end, log_binomial, where
from gpustats.distributions._ranges import NotNegative, Positive, Probability, Real
from gpustats.distributions.base import Distribution

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(24)
_NEGLIGIBLE = 36  # A density that has fallen by so many nats adds nothing to an integral.


class Uniform(Distribution):
    """From `low` to `high`."""

    low: Real = 0
    high: Real = 1

    _never_fitted = "low", "high"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.high >= self.low, self.high, "high", "it cannot be below low.")

    @property
    def support(self) -> tuple[Any, Any]:
        return self.low, self.high

    def _logpdf(self, x: Any) -> Any:
        return -np.log(self.high - self.low)

    def _cdf(self, x: Any) -> Any:
        return (x - self.low) / (self.high - self.low)

    def _sf(self, x: Any) -> Any:
        return (self.high - x) / (self.high - self.low)

    def _draw(self, rng: Draws) -> Any:
        return self.low + (self.high - self.low) * rng.random()


class Beta(Distribution):
    """From 0 to 1, with mean ``a / (a + b)``."""

    a: Positive
    b: Positive

    @property
    def support(self) -> tuple[Any, Any]:
        return 0.0, 1.0

    @classmethod
    def _by_mean(cls, mean: Probability, precision: Positive) -> dict[str, Any]:
        return {"a": mean * precision, "b": (1 - mean) * precision}

    def _is_possible(self, x: Any) -> Any:
        return (x > 0) & (x < 1)

    def _logpdf(self, x: Any) -> Any:
        a, b, rest = self.a, self.b, 1 - x
        inside = log_binomial(a, b, x, rest, a * rest - b * x)
        inside = inside + (np.log(a / (a + b) * b) - np.log(x * rest))
        at_ends = where(x == 0, at_an_end(a, np.log(b)), at_an_end(b, np.log(a)))
        return where((x == 0) | (x == 1), at_ends, inside)

    def _cdf(self, x: Any) -> Any:
        return special.betainc(self.a, self.b, x)

    def _sf(self, x: Any) -> Any:
        below = self._cdf(x)  # Near zero, 1 - x would round.
        return where(below < 0.99, 1 - below, special.betainc(self.b, self.a, 1 - x))

    def _draw(self, rng: Draws) -> Any:
        (a, log_a), (b, log_b) = rng.gamma_parts(self.a), rng.gamma_parts(self.b)
        return special.expit(np.log(a / b) + (log_a - log_b))


class VonMises(Distribution):
    """Of an angle in radians about `loc`. Its density has period 2 pi.

    Draws lie within pi of `loc`, and the CDF rises over that turn. When `concentration` is large,
    the variance is its reciprocal.
    """

    loc: Real
    concentration: NotNegative

    @property
    def support(self) -> tuple[Any, Any]:
        return self.loc - np.pi, self.loc + np.pi

    def _contains(self, x: Any) -> Any:
        return True

    def _logpdf(self, x: Any) -> Any:
        return self._log_density_at(x - self.loc)

    def _log_density_at(self, offset: Any) -> Any:
        peak = -LOG_2PI - apply("log_scaled_bessel", self.concentration)
        return peak - (2 * self.concentration) * np.sin(0.5 * offset) ** 2

    def _log_tails(self, x: Any) -> tuple[Any, Any]:
        """The far tail is a Gauss-Legendre sum, from x to where the density is negligible."""
        offset = x - self.loc
        start = where(offset < 0, -offset, offset)
        level = np.sin(0.5 * start) ** 2 + 0.5 * _NEGLIGIBLE / self.concentration
        half = 0.5 * (where(level < 1, 2 * np.arcsin(np.sqrt(level)), np.pi) - start)
        height = self._log_density_at(start)
        total = sum(
            weight * np.exp(self._log_density_at(start + half * (1 + node)) - height)
            for node, weight in zip(_NODES, _WEIGHTS, strict=True)
        )
        far = height + np.log(half * total)
        near = np.log1p(-np.exp(far))
        return where(offset < 0, far, near), where(offset < 0, near, far)

    def _draw(self, rng: Draws) -> Any:
        return rng.vonmises(self.loc, self.concentration)
