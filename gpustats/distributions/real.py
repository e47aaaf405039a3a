"""Distributions on the whole line."""

from typing import Any

import numpy as np
from scipy import special

from gpustats._compiler.special import LOG_2PI
from gpustats._compiler.values import apply
from gpustats.distributions._draws import Draws
from gpustats.distributions._formulas import log_normal, normal_log_tails, normal_quantile, where
from gpustats.distributions._ranges import NotNegative, Positive, Real
from gpustats.distributions.base import Distribution


class Normal(Distribution):
    """With mean `loc` and standard deviation `scale`.

    Examples
    --------
    >>> Normal(0, 2).logpdf([0, 2]).round(4)
    array([-1.6121, -2.1121])
    """

    loc: Real = 0
    scale: NotNegative = 1

    _closed_form = "normal"

    def _logpdf(self, x: Any) -> Any:
        return log_normal(x, self.loc, self.scale)

    def _log_tails(self, x: Any) -> tuple[Any, Any]:
        return normal_log_tails((x - self.loc) / self.scale)

    def _quantile(self, log_below: Any, log_above: Any) -> Any:
        return self.loc + self.scale * normal_quantile(log_below, log_above)

    def _draw(self, rng: Draws) -> Any:
        return self.loc + where(self.scale < 0, np.nan, self.scale) * rng.standard_normal()

    # Those make NaN of a bad scale by themselves, and are most of the work of many a filter.
    def _checked_logpdf(self, x: Any) -> Any:
        return self._logpdf(x)

    def _checked_draw(self, rng: Draws) -> Any:
        return self._draw(rng)


class StudentT(Distribution):
    """With `df` degrees of freedom, shifted by `loc` and stretched by `scale`."""

    df: Positive
    loc: Real = 0
    scale: NotNegative = 1

    def _log_peak(self) -> Any:
        """The log density at the centre, for a scale of 1."""
        half = 0.5 * self.df
        peak = apply("stirling_rest", half + 0.5) - apply("stirling_rest", half)
        return peak + (half - 0.5) * np.log1p(1 / self.df) - 0.5 * (1 + LOG_2PI)

    def _logpdf(self, x: Any) -> Any:
        z = (x - self.loc) * (1 / (self.scale * np.sqrt(self.df)))
        return (self._log_peak() - np.log(self.scale)) - (0.5 * self.df + 0.5) * np.log1p(z * z)

    def _log_tails(self, x: Any) -> tuple[Any, Any]:
        z, df = (x - self.loc) / self.scale, self.df
        near = z * z < np.minimum(df, 20)
        shapes = where(near, 0.5, 0.5 * df), where(near, 0.5 * df, 0.5)
        small = apply("widen", np.minimum(z * z, df) / (df + z * z))
        integral = special.betainc(*shapes, where(near | (z * z > df), small, 1 - small))
        tail = 0.5 * where(near, 1 - integral, integral)
        # At the centre the integral has no slope to give.
        central, rise = abs(z) < 1e-8, z * np.exp(self._log_peak())
        below = where(central, 0.5 + rise, where(z < 0, tail, 1 - tail))
        above = where(central, 0.5 - rise, where(z < 0, 1 - tail, tail))
        return np.log(below), np.log(above)

    def _draw(self, rng: Draws) -> Any:
        larger, exponent = rng.gamma_parts(0.5 * self.df)
        stretch = np.sqrt(0.5 * self.df / larger) * np.exp(-0.5 * exponent)
        return self.loc + self.scale * stretch * rng.standard_normal()


class Cauchy(Distribution):
    """With median `loc`, and quartiles at a distance of `scale` from it."""

    loc: Real = 0
    scale: Positive = 1

    def _logpdf(self, x: Any) -> Any:
        return -np.log(np.pi * self.scale) - 2 * np.log(np.hypot(1, (x - self.loc) / self.scale))

    def _cdf(self, x: Any) -> Any:
        return np.arctan2(self.scale, self.loc - x) / np.pi

    def _sf(self, x: Any) -> Any:
        return np.arctan2(self.scale, x - self.loc) / np.pi

    def _quantile(self, log_below: Any, log_above: Any) -> Any:
        distance = self.scale / np.tan(np.pi * np.exp(np.minimum(log_below, log_above)))
        return self.loc + where(log_below < log_above, -distance, distance)


class Laplace(Distribution):
    """With median `loc`, and a mean distance of `scale` from it."""

    loc: Real = 0
    scale: Positive = 1

    def _logpdf(self, x: Any) -> Any:
        return -np.log(2 * self.scale) - abs(x - self.loc) * (1 / self.scale)

    def _bend(self, x: Any) -> Any:
        """In place of the curvature in `loc`, which is zero but for a kink: that of the parabola
        which touches the log density from below, as in iteratively reweighted least squares."""
        return 1 / (self.scale * np.maximum(abs(x - self.loc), 1e-9 * self.scale))

    def _log_tails(self, x: Any) -> tuple[Any, Any]:
        z = (x - self.loc) / self.scale
        below, above = (where(u < 0, u - np.log(2), np.log1p(-0.5 * np.exp(-u))) for u in (z, -z))
        return below, above

    def _quantile(self, log_below: Any, log_above: Any) -> Any:
        z = where(log_below < log_above, log_below + np.log(2), -log_above - np.log(2))
        return self.loc + self.scale * z
