"""The values that a parameter may take, as a function of free numbers that a search moves.

A bound is a fold, as zero is for a square. So a maximum on the bound, which is common for variances
and moving averages, is an ordinary one in the free numbers, and is reached in a few steps.
`constrain` takes a list of entries, which may be traced, or arrays that are real or complex.
"""

from typing import Any, NamedTuple

import numpy as np


class Between(NamedTuple):
    """Either end may be infinite."""

    low: float = -np.inf
    high: float = np.inf

    def constrain(self, free: list[Any]) -> list[Any]:
        low, high = self
        if np.isfinite(self).all():
            return [low + (high - low) * np.sin(u) ** 2 for u in free]
        if np.isfinite(self).any():
            return [low + u * u if np.isfinite(low) else high - u * u for u in free]
        return free

    def release(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `constrain`, along the last axis. NaN for values out of range."""
        low, high = self
        if np.isfinite(self).all():
            return np.arcsin(np.sqrt((values - low) / (high - low)))
        if np.isfinite(self).any():
            return np.sqrt(values - low if np.isfinite(low) else high - values)
        return values

    def to_fold(self, free: np.ndarray) -> np.ndarray:
        """About how far each free number is from putting its entry on a bound."""
        if np.isfinite(self).all():
            return abs(np.sin(2 * free)) / 2
        return abs(free) if np.isfinite(self).any() else np.full(free.shape, np.inf)

    @property
    def has_units(self) -> bool:
        return not np.isfinite(self).all()


class Polynomial(NamedTuple):
    """The coefficients of a stationary autoregression, or of a moving average with no root inside
    the unit circle. Each has a partial autocorrelation between -1 and 1."""

    is_moving_average: bool

    @property
    def has_units(self) -> bool:
        return False

    def constrain(self, free: list[Any]) -> list[Any]:
        return self.of_partials([np.sin(u) if self.is_moving_average else np.tanh(u) for u in free])

    def of_partials(self, partials: list[Any]) -> list[Any]:
        """The recursion of Durbin and Levinson."""
        found: list[Any] = []
        for partial in partials:
            turn = partial if self.is_moving_average else -partial
            found = [a + turn * b for a, b in zip(found, found[::-1], strict=True)] + [partial]
        return found

    def release(self, values: np.ndarray) -> np.ndarray:
        partials, sign = values.copy(), 1 if self.is_moving_average else -1
        for order in range(values.shape[-1] - 1, 0, -1):
            last, lower = partials[..., order, None], partials[..., :order]
            partials[..., :order] = (lower - sign * last * lower[..., ::-1]) / (1 - last**2)
        return np.arcsin(partials) if self.is_moving_average else np.arctanh(partials)

    def to_fold(self, free: np.ndarray) -> np.ndarray:
        return abs(np.cos(free)) if self.is_moving_average else np.full(free.shape, np.inf)


Range = Between | Polynomial
ANY, VARIANCE = Between(), Between(0.0)
