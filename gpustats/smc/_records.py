"""What the filtering primitives take and return. Each array starts with an axis of members."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpustats._compiler.variables import Variables
from gpustats._runtime.arrays import FLOAT64, Array
from gpustats._runtime.records import record
from gpustats.smc._angles import Angles

INITIAL_STEP = 2**32 - 1  # the Philox step of the initial draw; kInitialStep

# A move is one step of one particle. No model needs seconds for this many, on any card.
SURELY_SHORT = 2**20
BUSY = 2**17  # A step of fewer particles takes a GPU as long.


class Method:
    """Of resampling."""

    SYSTEMATIC, STRATIFIED, MULTINOMIAL, RESIDUAL = range(4)


METHODS = tuple(name.lower() for name in vars(Method) if name.isupper())

STEP_RANGE = record(first_step=int, n_steps=int)
# What a run asks of all its filters, after their common STEP_RANGE.
RULES = record(
    n_particles=int,
    first_member=int,
    method=int,
    resample_below=float,  # These two are effective sample sizes.
    collapsed_below=float,
    resolution=float,
)


class Structure:
    """What a model's code depends on, as opposed to its numbers."""

    state_size: int
    observation_size: int
    state_names: tuple[str, ...] | None = None
    counts: tuple[int, ...] = ()  # the entries of the state that are kept exact
    angles: Angles = ()
    covariates = Variables({})
    why_no_simulation = ""  # if its observations cannot be drawn

    def state_dtype(self, dtype: np.dtype) -> np.dtype:
        """Of the particles that go in and out."""
        return FLOAT64 if self.counts else dtype

    def data_dtype(self, dtype: np.dtype) -> np.dtype:
        return dtype

    def resolution(self, dtype: np.dtype) -> float:
        """Rounding swamps an entry whose mean is more deviations than this beyond the model's
        `_limits`."""
        return 0.0


@dataclass(slots=True)
class Settings:
    structure: Structure
    dtype: np.dtype
    n_particles: int
    resample_below: float  # an effective sample size
    method: int  # in METHODS
    key: np.uint64
    n_members: int  # of the whole batch, so that its pieces all take the same path
    first_step: int = 0  # unless there are step ranges
    normalised: bool = True  # whether given log weights are
    keep_steps: bool = True
    keep_particles: bool = True
    keep_history: bool = False

    @property
    def collapsed_below(self) -> float:
        """The effective sample size at which the weights count as collapsed."""
        return min(4.0, self.n_particles / 50)

    @property
    def history_bytes(self) -> int:
        """About what one step of one filter's history takes while it is made."""
        entries = self.structure.state_size * (3 if self.structure.counts else 1)
        return self.n_particles * 8 * (entries + 2)


class Run(NamedTuple):
    """What the settings do not keep is None. Steps beyond a member's step range hold anything."""

    log_likelihood: Array  # (), in float64
    step_log_likelihood: Array  # (T,), in float64
    mean: Array  # (T, D)
    variance: Array  # (T, D)
    ess: Array  # (T,)
    particles: Array  # (P, D) after the last step
    log_weights: Array  # (P,), normalised
    past_particles: Array  # (T, P, D) before resampling
    past_log_weights: Array  # (T, P)
    ancestors: Array  # (T, P)
    quantiles: Array = None  # (T, Q, D)

    def without_history(self) -> "Run":
        return self._replace(past_particles=None, past_log_weights=None, ancestors=None)


class Paths(NamedTuple):
    paths: Array  # (T, M, D)
    mean: Array  # (T, D)
    variance: Array  # (T, D)
    origins: Array  # (M,): each path's particle at the first step, or -1 if there is no path


PER_MEMBER = frozenset({"log_likelihood", "particles", "log_weights", "origins"})  # not per step
