"""What the GP primitives take and return. The twin of kernels/gp/problem.cuh."""

import enum
from typing import NamedTuple

import numpy as np

from gpustats._runtime.arrays import FLOAT32, FLOAT64, Array
from gpustats.gp._correlation import Correlation

# What is added to the diagonal, as a share of it, until a matrix can be factored: nothing, then
# `first`, then `factor` times more, for JITTER_ATTEMPTS attempts in all.
JITTER_ATTEMPTS = 4
JITTER_STEPS = {FLOAT32: (1e-5, 10.0), FLOAT64: (1e-10, 100.0)}

MOST_PRODUCTS = 10**12  # of one launch, which then takes an H100 some tenths of a second

# Places in a row of priors. Targets are multiplied by the scale, and covariances by its square. A
# gradient has the same places, with the value in place of the scale.
SCALE, NOISE, MEAN, HYPERPARAMETERS = range(4)

# One matrix to factor, and where its inputs and results are. `index` is its row in the summary.
TASK = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("index", "prior", "first_point", "n_points", "first_target", "first_noise"),
            *("first_new", "n_new", "first_result"),
        )
    ]
)


def jitter_at(attempt: int, dtype: np.dtype) -> float:
    first, factor = JITTER_STEPS[dtype]
    return first * factor ** (attempt - 1) if attempt else 0.0


def products(size: int, n_new: int) -> int:
    """About how many one task takes. An entry of its covariances counts as 32."""
    return size * (size + 32) * (size + n_new)


class Leaf(NamedTuple):
    """The form of a covariance, without its values. These are at `places` in a row of priors: the
    variance, and then the correlation's hyperparameters."""

    kind: str  # its label
    columns: tuple[int, ...] | None
    places: tuple[range, ...]
    correlation: Correlation

    def places_of(self, name: str) -> range | None:
        names = self.correlation.names
        return self.places[1 + names.index(name)] if name in names else None


class Node(NamedTuple):
    kind: str  # "Plus" or "Times"
    left: "Leaf | Node"
    right: "Leaf | Node"


Form = Leaf | Node


class Problem(NamedTuple):
    """The arrays that tasks point into, on the back end."""

    x: Array  # rows of D
    y: Array | None  # rows of n_outputs; None for points of the prior, which have no noise
    point_noise: Array | None  # like y, in float64
    priors: Array  # (priors, width) in float64
    x_new: Array  # rows of D, of the same dtype as x and y; or None
    form: Form
    dtype: np.dtype  # to compute in
    n_outputs: int
    n_targets: int  # the outputs of one task: all of them, or 1
    attempts: int
    flag: int | None


class Group(NamedTuple):
    """Tasks of similar size that go through the primitives together."""

    tasks: np.ndarray
    table: Array  # the same on the back end
    size: int  # of their padded matrices
    longest: int
    most_new: int
    capacity: int = 0  # of the fused kernel that takes them, if any


class Factored(NamedTuple):
    group: Group
    factors: Array  # (tasks, size, size)
    whitened: Array  # (tasks, n_targets, size): L^-1 (y - mean), scaled


class Moments(NamedTuple):
    """Arrays to fill, with `n_outputs` entries for each new point."""

    mean: Array
    variance: Array  # or None


MEMORY = 10  # pairs of steps and changes of slope that L-BFGS keeps


class Search(NamedTuple):
    """The state of L-BFGS for some runs, each over P free variables; see kernels/gp/lbfgs.cu."""

    vectors: Array  # (runs, 6 + 2 * MEMORY, P), in the order of Vectors, then steps, then changes
    scalars: Array  # (runs, 8), in the order of Scalars
    stops: Array  # (runs,) in uint8
    priors: Array  # (runs, width), at the trial point
    free: Array  # (P, 2): each variable's place in a row of priors, and its power there
    history: Array  # (more than any n_iter, runs): the value after each step


class Vectors(enum.IntEnum):
    TRIAL = 0
    POINT = 1
    LOWER = 2
    UPPER = 3
    SLOPE = 4
    DIRECTION = 5


class Scalars(enum.IntEnum):
    LOSS = 0  # at the point; NaN before the first evaluation
    N_ITER = 1
    N_PAIRS = 2
    LENGTH = 3  # of the trial step, in directions
    SETBACKS = 4  # in this line search
    PROMISE = 5  # the gain that the last direction from a memory promised
    N_POINTS = 6
    STRETCH = 7  # the next first length


class Rule(NamedTuple):
    max_iter: int
    tol: float
    resolution: float  # of a loss, for each point
    least_gain: float = 0.0  # in nats: a run ends if a step gains less, and the next promises less
