"""Distributions of a positive number."""

from typing import Any

import numpy as np
from scipy import special

from gpustats._compiler.values import apply
from gpustats.distributions._draws import Draws
from gpustats.distributions._formulas import (
    at_an_end,
    log_normal,
    normal_log_tails,
    normal_quantile,
    where,
)
from gpustats.distributions._ranges import NotNegative, Positive, Real
from gpustats.distributions.base import Distribution


class _FromZero(Distribution):
    @property
    def support(self) -> tuple[Any, Any]:
        return 0.0, np.inf


class LogNormal(_FromZero):
    """Of a number whose logarithm has mean `mu` and standard deviation `sigma`."""

    mu: Real = 0
    sigma: NotNegative = 1

    _closed_form = "normal"

    def _logpdf(self, x: Any) -> Any:
        return log_normal(np.log(x), self.mu, self.sigma) - np.log(x)

    def _contains(self, x: Any) -> Any:
        return x > 0

    def _log_tails(self, x: Any) -> tuple[Any, Any]:
        return normal_log_tails((np.log(x) - self.mu) / self.sigma)

    def _quantile(self, log_below: Any, log_above: Any) -> Any:
        return np.exp(self.mu + self.sigma * normal_quantile(log_below, log_above))

    def _draw(self, rng: Draws) -> Any:
        return np.exp(self.mu + self.sigma * rng.standard_normal())


def _cumulative_hazard(log_below: Any, log_above: Any) -> Any:
    return -where(log_below < log_above, np.log1p(-np.exp(log_below)), log_above)


class Exponential(_FromZero):
    """With mean `scale`."""

    scale: NotNegative = 1

    _closed_form = "mean"

    def _logpdf(self, x: Any) -> Any:
        return -np.log(self.scale) - x * (1 / self.scale)

    def _log_tails(self, x: Any) -> tuple[Any, Any]:
        return np.log(-np.expm1(-x / self.scale)), -x / self.scale

    def _quantile(self, log_below: Any, log_above: Any) -> Any:
        return self.scale * _cumulative_hazard(log_below, log_above)

    def _draw(self, rng: Draws) -> Any:
        return self.scale * rng.standard_exponential()


class Weibull(_FromZero):
    """Of a lifetime that exceeds x with probability ``exp(-(x / scale)**shape)``."""

    shape: Positive
    scale: Positive = 1

    _linked = "scale"

    def _is_possible(self, x: Any) -> Any:
        return (x > 0) & (x < np.inf)

    def _logpdf(self, x: Any) -> Any:
        log_hazard = self.shape * np.log(x / self.scale)
        inside = (np.log(self.shape) - np.log(x)) + log_hazard - np.exp(log_hazard)
        return where(x == 0, at_an_end(self.shape, -np.log(self.scale)), inside)

    def _log_tails(self, x: Any) -> tuple[Any, Any]:
        hazard = (x / self.scale) ** self.shape
        return np.log(-np.expm1(-hazard)), -hazard

    def _quantile(self, log_below: Any, log_above: Any) -> Any:
        return self.scale * _cumulative_hazard(log_below, log_above) ** (1 / self.shape)

    def _draw(self, rng: Draws) -> Any:
        return self.scale * rng.standard_exponential() ** (1 / self.shape)


class Gamma(_FromZero):
    """With mean ``shape * scale`` and variance ``shape * scale**2``."""

    shape: Positive
    scale: NotNegative = 1

    _linked = "scale"

    @classmethod
    def _by_mean(cls, mean: Positive, shape: Positive) -> dict[str, Any]:
        return {"shape": shape, "scale": mean / shape}

    def _is_possible(self, x: Any) -> Any:
        return (x > 0) & (x < np.inf)

    def _logpdf(self, x: Any) -> Any:
        """Near the mean it goes by x's relative distance, which keeps large shapes accurate."""
        shape, log_scale = self.shape, np.log(self.scale)
        excess, log_mean = x * (1 / (shape * self.scale)) - 1, np.log(shape) + log_scale
        near = shape * (excess - np.log1p(excess))
        far = (x * (1 / self.scale) - shape) - shape * (np.log(x) - log_mean)
        deviance = where((excess > -0.9) & (excess < 1e30), near, far)
        inside = (np.log(shape) - apply("stirling_rest", shape)) - np.log(x) - deviance
        return where(x == 0, at_an_end(shape, -log_scale), inside)

    def _cdf(self, x: Any) -> Any:
        return special.gammainc(self.shape, x / self.scale)

    def _sf(self, x: Any) -> Any:
        return special.gammaincc(self.shape, x / self.scale)

    def _draw(self, rng: Draws) -> Any:
        return self.scale * rng.standard_gamma(self.shape)


class HalfNormal(_FromZero):
    """Of the absolute value of a normal with mean zero and standard deviation `scale`."""

    scale: Positive = 1

    _closed_form = "deviation"

    def _logpdf(self, x: Any) -> Any:
        return np.log(2) + log_normal(x, 0, self.scale)

    def _log_tails(self, x: Any) -> tuple[Any, Any]:
        z = x / self.scale
        return np.log(special.erf(np.sqrt(0.5) * z)), np.log(2) + special.log_ndtr(-z)

    def _draw(self, rng: Draws) -> Any:
        return self.scale * abs(rng.standard_normal())


class HalfCauchy(_FromZero):
    """Of the absolute value of a Cauchy centred on zero. Its median is `scale`."""

    scale: Positive = 1

    def _logpdf(self, x: Any) -> Any:
        return -np.log(0.5 * np.pi * self.scale) - 2 * np.log(np.hypot(1, x / self.scale))

    def _cdf(self, x: Any) -> Any:
        return np.arctan2(x, self.scale) * (2 / np.pi)

    def _sf(self, x: Any) -> Any:
        return np.arctan2(self.scale, x) * (2 / np.pi)

    def _quantile(self, log_below: Any, log_above: Any) -> Any:
        ratio = np.tan(0.5 * np.pi * np.exp(np.minimum(log_below, log_above)))
        return self.scale * where(log_below < log_above, ratio, 1 / ratio)
