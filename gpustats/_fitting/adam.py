"""Adam's step, for coordinates in which the curvature near the maximum is about 1.

Its epsilon is therefore 1: steps shrink with the gradient, and can reach an exact fit. It is the
reference for kernels/fitting/adam.cuh, which a family's own kernel calls for each coordinate.
"""

from typing import NamedTuple

import numpy as np

# Short memories, since the first gradients may be millions of times the last.
FIRST_DECAY, SECOND_DECAY = 0.8, 0.9
# A location that keeps its direction speeds up, so it can cross any number of deviations.
BOOST_GAIN, BOOST_LOSS = 1.2, 0.25


class Moments(NamedTuple):
    """What Adam remembers of each coordinate. All begin at 0."""

    first: np.ndarray
    second: np.ndarray
    boost: np.ndarray


def advance(
    moments: Moments, gradient: np.ndarray, step: int, is_location: np.ndarray
) -> tuple[Moments, np.ndarray]:
    """The new moments, and the move uphill at a rate of 1. Steps count from 1."""
    first, second, boost = moments
    keeps_on = is_location & (gradient * first > 0)
    boost = np.where(keeps_on, BOOST_GAIN * boost, np.maximum(BOOST_LOSS * boost, 1))
    first = FIRST_DECAY * first + (1 - FIRST_DECAY) * gradient
    second = SECOND_DECAY * second + (1 - SECOND_DECAY) * gradient**2
    size = np.sqrt(second / (1 - SECOND_DECAY**step))
    return Moments(first, second, boost), boost * first / (1 - FIRST_DECAY**step) / (1 + size)
