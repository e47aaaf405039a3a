"""What the primitives of `normal` are told besides their arrays.

A *row* is a member of the parameters' batch, and an *item* is one draw of one row. Points that
share a row's parameters count as its draws. Parameters arrive with a leading axis of rows or 1, and
all else with one of items or 1, the draws varying slowest. A primitive returns a dict of arrays:
for items, or for the rows once or several times over, in parts that are still to be summed.
"""

from typing import NamedTuple

import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.records import record


class Sizes(NamedTuple):
    n_components: int  # 1 for a single Gaussian
    n_dims: int
    full: bool  # whether there is a Cholesky factor


class DrawPiece(NamedTuple):
    """A run of rows, and a run of the draws of each."""

    first_row: int
    n_rows: int
    first_draw: int
    n_draws: int
    sizes: Sizes
    dtype: np.dtype
    flag: int | None = None  # the address at which kernels report a suspicious value


class Noise(NamedTuple):
    """How the draws are made. If stratified, a row's draws cycle through its components."""

    key: np.uint64
    n_samples: int | None = None
    antithetic: bool = False
    stratified: bool = False


class Ascent(NamedTuple):
    """The state of Adam on the ELBO, in float64, with a leading axis of members.

    A component's *coordinates* are its mean's D, its scale's D or D x D, and its logit.
    """

    mean: Array  # (B, K, D)
    scale: Array  # (B, K, D) log variances, or (B, K, D, D) Cholesky factors
    logits: Array  # (B, K), normalised
    memory: Array  # (B, MEMORIES, K, coordinates)


class Memory:
    """Places in `Ascent.memory`; see adam.cu."""

    FIRST, SECOND, SUM, SQUARES, BOOST, MOVE, MEMORIES = range(7)


class Control:
    """Places in what a step is told of each member."""

    RATE, AGE, CONTROLS = range(3)


class Report:
    """Places in what it tells of each."""

    ELBO, DRIFT, SPREAD, REPORTED = range(4)


ITEMS = record(
    n_rows=int,
    n_draws=int,
    n_parts=int,
    first_row=int,  # These two are of this piece, in the whole call.
    first_draw=int,
    n_strata=int,  # the components that the draws cycle through, or 0
    antithetic=int,
    spread=int,  # how many blocks that read the same parameters run side by side
)
