"""The state of a search. kernels/fitting/lbfgs.cu describes the method.

A run's parameters are a *row*. It begins with a scale, and its gradient has the same places, with
the value in place of the scale. A free variable is the logarithm of the parameter at some place,
which the row holds to a power; or if that power is 0, it is the parameter times the scale.
"""

import enum
from typing import NamedTuple

from gpustats._runtime.arrays import Array
from gpustats._runtime.records import record

SCALE = 0
LONGEST_STEP = 3.0  # of a logarithm
MOST_SETBACKS = 8
SMALL_PROMISE = 1e-2  # A search that gets nowhere has converged if it was promised less than this.
MEMORY = 10  # pairs of steps and changes of slope that L-BFGS keeps


class Search(NamedTuple):
    """The state of L-BFGS for some runs, each over P free variables."""

    vectors: Array  # (runs, 6 + 2 * MEMORY, P), in the order of Vectors, then steps, then changes
    scalars: Array  # (runs, 8), the fields of SCALARS
    stops: Array  # (runs,) in uint8
    rows: Array  # (runs, width), at the trial point
    free: Array  # (P, 2): the fields of VARIABLE
    history: Array  # (more than any n_iter, runs): the value after each step


class Vectors(enum.IntEnum):
    TRIAL = 0
    POINT = 1
    LOWER = 2
    UPPER = 3
    SLOPE = 4
    DIRECTION = 5


SCALARS = record(
    loss=float,  # at the point; NaN before the first evaluation
    n_iter=float,
    n_pairs=float,
    length=float,  # of the trial step, in directions
    setbacks=float,  # in this line search
    promise=float,  # the gain that the last direction from a memory promised
    n_points=float,
    stretch=float,  # the next first length
)
VARIABLE = record(place=int, power=int)


class StoppingRule(NamedTuple):
    max_iter: int
    tol: float
    resolution: float  # of a loss, for each point
    least_gain: float = 0.0  # in nats: a run ends if a step gains less, and the next promises less
