"""Maps between an interval and the whole line, on which parameters take their random walks."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit


class Interval(NamedTuple):
    """Either end may be infinite. `constrain` takes traced values too."""

    low: float
    high: float

    def constrain(self, free: Any) -> Any:
        low, high = self
        if np.isfinite(self).all():
            return low + (high - low) * expit(free)
        if np.isfinite(low):
            return low + np.exp(free)
        return high - np.exp(-free) if np.isfinite(high) else free

    def release(self, value: np.ndarray) -> np.ndarray:
        """The inverse of `constrain`. It is not finite at the ends or beyond them."""
        low, high = self
        if np.isfinite(self).all():
            return logit((value - low) / (high - low))
        if np.isfinite(low):
            return np.log(value - low)
        return -np.log(high - value) if np.isfinite(high) else value

    def log_slope(self, free: np.ndarray) -> np.ndarray:
        """Of `constrain`, up to a constant."""
        if np.isfinite(self).all():
            return -np.logaddexp(0, free) - np.logaddexp(0, -free)
        return free * (int(np.isfinite(self.low)) - int(np.isfinite(self.high)))


def constrain(intervals: Iterable[Interval], free: np.ndarray) -> np.ndarray:
    """With an interval for each entry of the last axis."""
    return np.stack([each.constrain(free[..., k]) for k, each in enumerate(intervals)], axis=-1)


def release(intervals: Iterable[Interval], values: np.ndarray) -> np.ndarray:
    return np.stack([each.release(values[..., k]) for k, each in enumerate(intervals)], axis=-1)
