"""Any distribution of one number, with extra zeros."""

from typing import Any

import numpy as np

from gpustats._runtime import checks
from gpustats._runtime.batch import broadcast_batches
from gpustats.distributions._draws import Draws
from gpustats.distributions._formulas import numbers, where
from gpustats.distributions._ranges import Probability
from gpustats.distributions.base import Distribution


class ZeroInflated(Distribution):
    """Exactly 0 with probability `zero`, and else a draw from `distribution`.

    Counts can be 0 in both ways. Otherwise `logpdf` is a log probability at 0, and a log density
    elsewhere.

    Examples
    --------
    >>> from gpustats.distributions import Gamma
    >>> ZeroInflated(Gamma(2, 1), zero=0.25).cdf([0, 1]).round(3)
    array([0.25 , 0.448])
    """

    distribution: Distribution
    zero: Probability

    def __post_init__(self) -> None:
        rest = self.distribution
        checks.require_type(rest, "distribution", Distribution, "one such as Poisson(3)")
        if rest.event_shape:
            raise ValueError(f"Only a distribution of one number can have extra zeros, not {rest}.")
        self.zero = numbers(self.zero, "zero")
        self.is_discrete, self._conditions = rest.is_discrete, [*rest._conditions]
        self.batch_shape = broadcast_batches(
            distribution=rest.batch_shape, zero=np.shape(self.zero)
        )
        is_valid = (self.zero >= 0) & (self.zero <= 1)
        self._require(is_valid, self.zero, "zero", "it must be from 0 to 1.")

    @property
    def support(self) -> tuple[Any, Any]:
        low, high = self.distribution.support
        return np.minimum(low, 0.0), np.maximum(high, 0.0)

    def _is_possible(self, x: Any) -> Any:
        return (x == 0) | self.distribution._is_possible(x)

    def _logpdf(self, x: Any) -> Any:
        rest, extra = np.log1p(-self.zero) + self.distribution._checked_logpdf(x), np.log(self.zero)
        return where(x == 0, np.logaddexp(extra, rest) if self.is_discrete else extra, rest)

    def _checked_logpdf(self, x: Any) -> Any:
        return self._if_valid(self._logpdf(x))

    def _checked_log_tails(self, x: Any) -> tuple[Any, Any]:
        below, above = (np.log1p(-self.zero) + t for t in self.distribution._checked_log_tails(x))
        extra = np.log(self.zero)
        below = where(x >= 0, np.logaddexp(extra, below), below)
        above = where(x < 0, np.logaddexp(extra, above), above)
        return self._if_valid(below), self._if_valid(above)

    def _draw(self, rng: Draws) -> Any:
        return where(rng.random() < self.zero, 0.0, rng.draw(self.distribution))
