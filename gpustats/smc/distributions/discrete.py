"""Distributions of counts."""

import functools
import operator
from typing import Any

import numpy as np

from gpustats._core import checks
from gpustats._core.arrays import ArrayLike
from gpustats.smc.distributions.base import (
    NOT_NEGATIVE,
    POSITIVE,
    PROBABILITY,
    WHOLE,
    Distribution,
    Source,
    log_binomial,
    log_poisson,
    numbers,
    standard_gamma,
    where,
    within,
)


class _Count(Distribution):
    is_discrete = True

    @property
    def support(self) -> tuple[Any, Any]:
        return 0.0, np.inf

    def _log_density(self, x: Any) -> Any:
        return within(WHOLE.holds(x) & (x <= self.support[1]), x, self._log_mass(x))

    def _log_mass(self, k: Any) -> Any:
        raise NotImplementedError


class Bernoulli(_Count):
    """1 with probability `p`, and else 0."""

    p: Any

    def __init__(self, p: ArrayLike) -> None:
        self._settle(p=(p, PROBABILITY))

    @property
    def support(self) -> tuple[Any, Any]:
        return 0.0, 1.0

    def _log_mass(self, k: Any) -> Any:
        return where(k == 1, np.log(self.p), np.log1p(-self.p))

    def _variate(self, source: Source) -> Any:
        return where(source.standard("uniform") < self.p, 1.0, 0.0)


class Categorical(_Count):
    """0, ..., K - 1, by the probabilities along the last axis."""

    probabilities: Any

    def __init__(self, probabilities: ArrayLike) -> None:
        self.probabilities = numbers(probabilities, "probabilities")
        self._names, self._conditions = ("probabilities",), []
        checks.require_axes(np.asarray(self.probabilities), "probabilities", "K")
        self.batch_shape = self.probabilities.shape[:-1]
        self._each = [self.probabilities[..., k][()] for k in range(self.probabilities.shape[-1])]
        for k, p in enumerate(self._each):
            self._require(p >= 0, p, f"probability {k}", "it cannot be negative.")
        self._total = total = functools.reduce(operator.add, self._each)
        sums_to_one = abs(total - 1) <= checks.ROUNDING_TOLERANCE
        self._require(sums_to_one, total, "sum", "divide the probabilities by it.")

    @property
    def support(self) -> tuple[Any, Any]:
        return 0.0, len(self._each) - 1.0

    def _log_mass(self, k: Any) -> Any:
        mass = self._each[0]
        for i, p in enumerate(self._each[1:], 1):
            mass = where(k == i, p, mass)
        return np.log(mass / self._total)

    def _variate(self, source: Source) -> Any:
        place, before, drawn = source.standard("uniform") * self._total, 0, 0.0
        for i, p in enumerate(self._each):
            drawn, before = where((place >= before) & (p > 0), float(i), drawn), before + p
        return drawn


class Binomial(_Count):
    """The successes in `n` trials of probability `p`."""

    n: Any
    p: Any

    def __init__(self, n: ArrayLike, p: ArrayLike) -> None:
        self._settle(n=(n, WHOLE), p=(p, PROBABILITY))

    @property
    def support(self) -> tuple[Any, Any]:
        return 0.0, self.n

    def _log_mass(self, k: Any) -> Any:
        others, q = self.n - k, 1 - self.p
        return log_binomial(k, others, self.p, q, k * q - others * self.p)

    def _draw(self, source: Source) -> Any:
        """The sampler checks its own parameters."""
        return source.sample("binomial", self.n, self.p)


class Poisson(_Count):
    """With that `mean`.

    Examples
    --------
    >>> print(Poisson(1e7).logpdf(1e7).round(6))
    -8.977986
    """

    mean: Any

    def __init__(self, mean: ArrayLike) -> None:
        self._settle(mean=(mean, NOT_NEGATIVE))

    def _log_mass(self, k: Any) -> Any:
        return log_poisson(k, self.mean)

    def _draw(self, source: Source) -> Any:
        """The sampler checks its own parameter."""
        return source.sample("poisson", self.mean)


class NegativeBinomial(_Count):
    """With that `mean`, and variance ``mean + mean**2 / size``."""

    mean: Any
    size: Any

    def __init__(self, mean: ArrayLike, size: ArrayLike) -> None:
        self._settle(mean=(mean, NOT_NEGATIVE), size=(size, POSITIVE))

    def _log_mass(self, k: Any) -> Any:
        mean, size = self.mean, self.size
        p, q = mean / (size + mean), size / (size + mean)
        return log_binomial(k, size, p, q, (k - mean) * q) - np.log1p(k / size)

    def _variate(self, source: Source) -> Any:
        return source.sample("poisson", self.mean * (standard_gamma(source, self.size) / self.size))
