"""What the GP primitives take and return. Each array starts with an axis of members."""

from typing import NamedTuple

import numpy as np

from gpustats._core.arrays import FLOAT32, FLOAT64, Array

# What is added to the diagonal, as a share of the prior variance, until a member can be factored:
# nothing, then `first`, then `factor` times more, for JITTER_ATTEMPTS attempts in all.
JITTER_ATTEMPTS = 4
JITTER_STEPS = {FLOAT32: (1e-5, 10.0), FLOAT64: (1e-10, 100.0)}


def jitter_at(attempt: int, dtype: np.dtype) -> float:
    first, factor = JITTER_STEPS[dtype]
    return first * factor ** (attempt - 1) if attempt else 0.0


class Prior(NamedTuple):
    """The hyperparameters in one float64 array, so that one upload takes them all."""

    values: Array  # (3 + D,): variance, noise, mean, then the inverse length scales


class Problem(NamedTuple):
    x: Array  # (N, D)
    y: Array  # (N,); NaN drops the point
    prior: Prior
    x_new: Array | None  # (M, D)
    point_noise: Array | None  # (N,), in float64


class Solution(NamedTuple):
    """A member that could not be factored has NaN throughout."""

    mean: Array | None  # (M,)
    variance: Array | None  # (M,)
    summary: Array  # (2,) in float64: the log marginal likelihood and the relative jitter
