"""Distributions of counts."""

import functools
import operator
from typing import Annotated, Any

import numpy as np
from scipy import special

from gpustats._compiler.values import apply
from gpustats._runtime import checks
from gpustats.distributions._draws import Draws
from gpustats.distributions._formulas import log_binomial, log_poisson, where
from gpustats.distributions._ranges import NotNegative, Positive, Probability, Range, Whole
from gpustats.distributions.base import Distribution
from gpustats.distributions.bounded import Beta


class _Count(Distribution):
    is_discrete = True


class Bernoulli(_Count):
    """1 with probability `p`, and else 0."""

    p: Probability

    _closed_form = "share"

    @property
    def support(self) -> tuple[Any, Any]:
        return 0.0, 1.0

    def _logpdf(self, k: Any) -> Any:
        return where(k == 1, np.log(self.p), np.log1p(-self.p))

    def _log_tails(self, k: Any) -> tuple[Any, Any]:
        return np.log1p(-self.p), np.log(self.p)

    def _draw(self, rng: Draws) -> Any:
        return where(rng.random() < self.p, 1.0, 0.0)


class Categorical(_Count):
    """0, ..., K - 1, by the probabilities along the last axis."""

    probabilities: Annotated[Any, Range(lambda p: p >= 0, "0 or more", axes=("K",))]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._each = [self.probabilities[..., k][()] for k in range(self.probabilities.shape[-1])]
        self._total = total = functools.reduce(operator.add, self._each)
        sums_to_one = abs(total - 1) <= checks.ROUNDING_TOLERANCE
        self._require(sums_to_one, total, "sum", "divide the probabilities by it.")

    @property
    def support(self) -> tuple[Any, Any]:
        return 0.0, len(self._each) - 1.0

    def _logpdf(self, k: Any) -> Any:
        mass = self._each[0]
        for i, p in enumerate(self._each[1:], 1):
            mass = where(k == i, p, mass)
        return np.log(mass / self._total)

    def _cdf(self, k: Any) -> Any:
        return sum(where(k >= i, p, 0) for i, p in enumerate(self._each)) / self._total

    def _sf(self, k: Any) -> Any:
        return sum(where(k < i, p, 0) for i, p in enumerate(self._each)) / self._total

    def _draw(self, rng: Draws) -> Any:
        place, before, drawn = rng.random() * self._total, 0, 0.0
        for i, p in enumerate(self._each):
            drawn, before = where((place >= before) & (p > 0), float(i), drawn), before + p
        return drawn


class Binomial(_Count):
    """The successes in `n` trials of probability `p`."""

    n: Whole
    p: Probability

    _closed_form = "share"

    @property
    def support(self) -> tuple[Any, Any]:
        return 0.0, self.n

    def _logpdf(self, k: Any) -> Any:
        others, q = self.n - k, 1 - self.p
        return log_binomial(k, others, self.p, q, k * q - others * self.p)

    def _cdf(self, k: Any) -> Any:
        above = self._sf(k)  # If p is tiny, 1 - p rounds.
        return where(above < 0.999, 1 - above, special.betainc(self.n - k, k + 1, 1 - self.p))

    def _sf(self, k: Any) -> Any:
        return special.betainc(k + 1, self.n - k, self.p)

    def _checked_draw(self, rng: Draws) -> Any:
        """The sampler checks its own parameters."""
        return rng.binomial(self.n, self.p)


class BetaBinomial(_Count):
    """The successes in `n` trials whose one probability is a draw from ``Beta(a, b)``."""

    n: Whole
    a: Positive
    b: Positive

    @classmethod
    def _by_mean(cls, n: Whole, mean: Probability, precision: Positive) -> dict[str, Any]:
        return {"n": n} | Beta._by_mean(mean, precision)

    @property
    def support(self) -> tuple[Any, Any]:
        return 0.0, self.n

    def _logpdf(self, k: Any) -> Any:
        """The likelihood times the prior over the posterior, all at the posterior's mean."""
        a, b, others = self.a, self.b, self.n - k
        total = (a + b) + self.n
        p, q, gap = (a + k) / total, (b + others) / total, (k * b - others * a) / total
        prior = log_binomial(a, b, p, q, -gap) + np.log(a / (a + b) * b)
        posterior = log_binomial(a + k, b + others, p, q, 0.0) + np.log(p * (b + others))
        return log_binomial(k, others, p, q, gap) + prior - posterior

    def _cdf(self, k: Any) -> Any:
        return apply("beta_binomial_cdf", k, self.n, self.a, self.b)

    def _sf(self, k: Any) -> Any:
        return apply("beta_binomial_cdf", self.n - k - 1, self.n, self.b, self.a)

    def _draw(self, rng: Draws) -> Any:
        return rng.binomial(self.n, rng.draw(Beta(self.a, self.b)))


class Poisson(_Count):
    """With that `mean`.

    Examples
    --------
    >>> print(Poisson(1e7).logpdf(1e7).round(6))
    -8.977986
    """

    mean: NotNegative

    _closed_form = "rate"

    def _logpdf(self, k: Any) -> Any:
        return log_poisson(k, self.mean)

    def _cdf(self, k: Any) -> Any:
        return special.gammaincc(k + 1, self.mean)

    def _sf(self, k: Any) -> Any:
        return special.gammainc(k + 1, self.mean)

    def _checked_draw(self, rng: Draws) -> Any:
        """The sampler checks its own parameter."""
        return rng.poisson(self.mean)


class NegativeBinomial(_Count):
    """With that `mean`, and variance ``mean + mean**2 / size``."""

    mean: NotNegative
    size: Positive

    def _shares(self) -> tuple[Any, Any]:
        return self.mean / (self.size + self.mean), self.size / (self.size + self.mean)

    def _logpdf(self, k: Any) -> Any:
        p, q = self._shares()
        return log_binomial(k, self.size, p, q, (k - self.mean) * q) - np.log1p(k / self.size)

    def _log_tails(self, k: Any) -> tuple[Any, Any]:
        """The integral up to the smaller share is the accurate one, unless it is close to 1."""
        p, q = self._shares()
        below, above = special.betainc(self.size, k + 1, q), special.betainc(k + 1, self.size, p)
        return (
            np.log(where((p < q) & (above < 0.999), 1 - above, below)),
            np.log(where((q < p) & (below < 0.999), 1 - below, above)),
        )

    def _draw(self, rng: Draws) -> Any:
        return rng.poisson(self.mean * (rng.standard_gamma(self.size) / self.size))
