"""Any distribution of one number, kept to an interval."""

from typing import Any

import numpy as np

from gpustats._runtime import checks
from gpustats._runtime.batch import broadcast_batches
from gpustats.distributions._formulas import log_difference, numbers, where
from gpustats.distributions.base import Distribution


class Truncated(Distribution):
    """A `distribution` given that its value is from `low` to `high`, both included.

    Examples
    --------
    >>> from gpustats.distributions import Poisson
    >>> Truncated(Poisson(2), low=1).cdf([0, 1]).round(3)
    array([0.   , 0.313])
    """

    distribution: Distribution
    low: Any = -np.inf
    high: Any = np.inf

    _never_fitted = "low", "high"

    def __post_init__(self) -> None:
        whole = self.distribution
        checks.require_type(whole, "distribution", Distribution, "one such as Normal(0, 1)")
        if whole.event_shape:
            raise ValueError(f"Only a distribution of one number can be truncated, not {whole}.")
        self.low, self.high = numbers(self.low, "low"), numbers(self.high, "high")
        self.is_discrete, self._conditions = whole.is_discrete, [*whole._conditions]
        self.batch_shape = broadcast_batches(
            distribution=whole.batch_shape, low=np.shape(self.low), high=np.shape(self.high)
        )
        self._require(self.high >= self.low, self.high, "high", "it cannot be below low.")
        with np.errstate(all="ignore"):
            before = np.ceil(self.low) - 1 if self.is_discrete else self.low
            self._start, self._end = map(whole._checked_log_tails, (before, self.high))
            self._log_mass = _between(self._start, self._end)
            mass, remedy = np.exp(self._log_mass), "move low and high to where the values are."
        self._require(self._log_mass > -np.inf, mass, "probability", remedy)

    @property
    def support(self) -> tuple[Any, Any]:
        low, high = self.distribution.support
        low, high = np.maximum(low, self.low), np.minimum(high, self.high)
        return (np.ceil(low), np.floor(high)) if self.is_discrete else (low, high)

    def _is_possible(self, x: Any) -> Any:
        return (x >= self.low) & (x <= self.high) & self.distribution._is_possible(x)

    def _logpdf(self, x: Any) -> Any:
        return self.distribution._checked_logpdf(x) - self._log_mass

    def _log_tails(self, x: Any) -> tuple[Any, Any]:
        tails = self.distribution._checked_log_tails(x)
        below, above = _between(self._start, tails), _between(tails, self._end)
        return below - self._log_mass, above - self._log_mass

    def _quantile(self, log_below: Any, log_above: Any) -> Any:
        value = self.distribution._quantile(
            np.logaddexp(self._start[0], log_below + self._log_mass),
            np.logaddexp(self._end[1], log_above + self._log_mass),
        )
        low, high = self.support
        return np.minimum(np.maximum(value, low), high)


def _between(start: tuple[Any, Any], end: tuple[Any, Any]) -> Any:
    """The log probability between two values, from whichever of their log tails are smaller."""
    from_below = end[0] < start[1]
    return log_difference(where(from_below, end[0], start[1]), where(from_below, start[0], end[1]))
