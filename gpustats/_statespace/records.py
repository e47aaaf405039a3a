"""What the primitives take and return, and the constants that they share with the kernels.

A *place* is one step of one series in the results, whereas a *row* is in the data, which series may
share. A *state* is one row of numbers: the mean, the plain covariance, and then the wide part's
weights, the sightings that each column still needs to settle, and the columns.
"""

from typing import NamedTuple

import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.records import record

MOST_STATES, MOST_CHANNELS = 128, 128

# A diffuse state starts with this variance, beside which any other is lost in rounding.
DIFFUSE = 2.0**500
INFINITE_FROM = 2.0**300
LOST_IN_ROUNDING = 2.0**-30  # a sum over the size of its terms, in the wide part
LEAST_VARIANCE = 1e-13  # of a channel given a step's earlier ones, over its variance without them
MILD_SHRINKAGE = 1e3  # of a variance by one observation; the plain update loses as many roundings
# A wide column has settled once it has added a fair but mild share to so many variances in a row.
NOTICED_SHARE, SIGHTINGS = 1e-3, 2
SEAM_TOLERANCE = 1e-11  # deviations
MOST_DOUBLINGS, VANISHED = 48, 1e-24  # for a stationary start: a power of A, and its entries

# A task is a series, or a segment of a long one. It filters from its step 0, and is responsible for
# the steps from `start` to `stop`. Those before and after only let it find its bearings.
TASK = record(
    first_row=int,
    first_place=int,
    start=int,
    stop=int,
    n_steps=int,
    series=int,
    model=int,
    state=int,  # the earlier one that it starts from, or -1 for the model's initial state
    patience=int,  # the step until which the wide part is kept, even if it has settled
    is_first=int,
    is_last=int,
)


class Total:
    """The first columns of a task's results. Any derivatives follow."""

    VALUE, COUNT, MISMATCHES, END = range(4)


class ShockSlots(NamedTuple):
    """Where a fixed row has a process covariance that is v v', its stationary part, and v."""

    width: int
    size: int
    n: int  # of the stationary states
    process: int
    block: int
    shock: int


class Inputs(NamedTuple):
    tasks: Array  # (tasks, the fields of TASK)
    observations: Array  # (rows, E)
    fixed: Array  # (models, n_fixed)
    varying: Array | None  # (places, n_varying)
    earlier: Array | None  # (any, width): states to go on from
    later: Array | None = (
        None  # (tasks, moments_width): the score and information after the last step
    )


class Outputs(NamedTuple):
    """Arrays to fill, of which any may be None. Smoothing fills only the first two."""

    mean: Array = None  # (places, D)
    variance: Array = None
    covariance: Array = None  # (places, D, D)
    innovations: Array = None  # (places, E)
    expected: Array = None  # (places, E): a channel's mean, given all that came before it
    spread: Array = None  # and its variance
    state: Array = None  # (series, width), after the last step


def fields_of(tasks: np.ndarray) -> np.recarray:
    return tasks.view(TASK)[:, 0].view(np.recarray)
