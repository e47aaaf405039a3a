"""The interval of each free entry, and the map onto it from the whole line."""

from typing import Any, NamedTuple

import numpy as np

from gpustats._runtime.arrays import Array, namespace


class Bounds(NamedTuple):
    """Each is (F,), on the host or on the back end. The twin of kernels/infer/bounds.cuh."""

    low: Array
    high: Array

    def constrain(self, free: Array) -> tuple[Array, Array, Array]:
        """The values, their slopes, and the slopes of the logarithms of those."""
        xp = namespace(free)
        (low, high), has_low, has_high = self, xp.isfinite(self.low), xp.isfinite(self.high)
        rise, fall = xp.exp(free), xp.exp(-free)
        below, above, width = 1 / (1 + fall), 1 / (1 + rise), high - low

        def by_kind(both: Any, lower: Any, upper: Any, neither: Any) -> Array:
            return xp.where(
                has_low, xp.where(has_high, both, lower), xp.where(has_high, upper, neither)
            )

        between = xp.where(free < 0, low + width * below, high - width * above)
        return (
            by_kind(between, low + rise, high - fall, free),
            by_kind(width * below * above, rise, fall, 1.0),
            by_kind(above - below, 1.0, -1.0, 0.0),
        )

    def release(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `constrain`, on the host. It is not finite at the ends."""
        has_low, has_high = np.isfinite(self)
        free = np.where(has_low, np.log(values - self.low), 0)
        free -= np.where(has_high, np.log(self.high - values), 0)
        return np.where(has_low | has_high, free, values)
