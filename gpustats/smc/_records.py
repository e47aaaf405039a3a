"""What the filtering primitives take and return. Each array starts with an axis of members."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpustats._core.arrays import Array

INITIAL_STEP = 2**32 - 1  # the Philox step of the initial draw; kInitialStep


@dataclass(slots=True)
class Settings:
    n_particles: int
    state_size: int
    first_step: int
    resample_below: float  # an effective sample size
    key: np.uint64
    keep_particles: bool

    @property
    def collapsed_below(self) -> float:
        """The effective sample size at which the weights count as collapsed."""
        return min(4.0, self.n_particles / 50)


class Run(NamedTuple):
    log_likelihood: Array  # (), in float64
    mean: Array  # (T, D)
    variance: Array  # (T, D)
    ess: Array  # (T,)
    particles: Array | None  # (P, D) after the last step, if they are kept
    log_weights: Array | None  # (P,), normalised
