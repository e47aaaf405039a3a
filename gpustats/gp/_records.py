"""What the GP primitives take and return."""

import enum
from typing import NamedTuple

import numpy as np

from gpustats._runtime.arrays import FLOAT32, FLOAT64, Array
from gpustats._runtime.records import record
from gpustats.gp._correlation import PER_COLUMN, Correlation

# What is added to the diagonal, as a share of it, until a matrix can be factored: nothing, then
# `first`, then `factor` times more, for JITTER_ATTEMPTS attempts in all.
JITTER_ATTEMPTS = 4
JITTER_STEPS = {FLOAT32: (1e-5, 10.0), FLOAT64: (1e-10, 100.0)}

MOST_PRODUCTS = 10**12  # of one launch, which then takes an H100 some tenths of a second
MOST_SWEPT = 208  # points of a GP whose gradient is taken on the chip

# So many first points are screened for rounding. Neighbours within a few steps have nearly merged.
POINTS_SCREENED, FEW_STEPS = 256, 8

# Places in a row of priors. Targets are multiplied by the scale, and covariances by its square. A
# gradient has the same places, with the value in place of the scale.
SCALE, NOISE, MEAN, HYPERPARAMETERS = range(4)

# One matrix to factor, and where its inputs and results are. `index` is its row in the summary.
TASK = record(
    index=int,
    prior=int,
    first_point=int,
    n_points=int,
    first_target=int,
    first_noise=int,
    first_new=int,
    n_new=int,
    first_result=int,
)
JITTER = record(attempts=int, first=float, factor=float)
# What kernels/gp/products.cu multiplies.
EXTENT = record(
    a_rows=int,
    b_rows=int,
    size=int,
    n_rows=int,
    first_column=int,
    last_column=int,
    first=int,
    last=int,
    subtracts=int,
    triangular=int,  # whether a is an upper triangle
    symmetric=int,  # whether only the lower triangle of those columns of out is needed
)


def jitter_at(attempt: int, dtype: np.dtype) -> float:
    first, factor = JITTER_STEPS[dtype]
    return first * factor ** (attempt - 1) if attempt else 0.0


def products(size: int, n_new: int) -> int:
    """About how many one task takes. An entry of its covariances counts as 32."""
    return size * (size + 32) * (size + n_new)


class Screening(NamedTuple):
    """What is screened: the first points of x, and the first members, rows and outputs of y."""

    n_points: int = 0
    n_members: int = 0
    n_rows: int = 0
    n_outputs: int = 1
    limit: float = 0.0  # of y's level


NO_SCREENING = Screening()


class Leaf(NamedTuple):
    """The structure of a covariance that is no sum or product.

    Its values are at `places` in a row of priors: the variance, then the other hyperparameters.
    """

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


Structure = Leaf | Node


def leaves_of(structure: Structure) -> list[Leaf]:
    if not isinstance(structure, Node):
        return [structure]
    return leaves_of(structure.left) + leaves_of(structure.right)


def summands(structure: Structure) -> list[Structure]:
    if not isinstance(structure, Node) or structure.kind != "Plus":
        return [structure]
    return summands(structure.left) + summands(structure.right)


def magnitude(rows: np.ndarray, structure: Structure) -> np.ndarray:
    """The prior variance of some rows of priors."""
    if not isinstance(structure, Node):
        return rows[:, structure.places[0].start]
    combine = np.add if structure.kind == "Plus" else np.multiply
    return combine(magnitude(rows, structure.left), magnitude(rows, structure.right))


def powers_of(structure: Structure) -> np.ndarray:
    """(width,): a row of priors holds each hyperparameter to this power; 0 for the mean."""
    powers = [0, 1, 0]
    for leaf in leaves_of(structure):
        for name, places in zip(("variance", *leaf.correlation.names), leaf.places, strict=True):
            powers += [-1 if name in PER_COLUMN else 1] * len(places)
    return np.array(powers)


class Priors(NamedTuple):
    rows: np.ndarray  # (members, width), on the host
    structure: Structure

    def of_term(self, number: int) -> np.ndarray:
        """Rows in which the other summands, and the mean, are zero."""
        rows, muted = self.rows.copy(), summands(self.structure)
        rows[:, MEAN] = 0
        del muted[number]
        while muted:
            if not isinstance(part := muted.pop(), Node):
                rows[:, part.places[0].start] = 0
            else:  # The kernels divide by a product's left side.
                muted += [part.right, part.left] if part.kind == "Plus" else [part.right]
        return rows


class Outcome(enum.Enum):
    """Of a pass over some series."""

    SOUND = enum.auto()
    FAILED = enum.auto()  # for some of them
    UNSORTED = enum.auto()


class Problem(NamedTuple):
    """The arrays that tasks point into, on the back end."""

    x: Array  # rows of D
    y: Array | None  # rows of n_outputs; None for points of the prior, which have no noise
    point_noise: Array | None  # like y, in float64
    priors: Array  # (priors, width) in float64
    x_new: Array  # rows of D, of the same dtype as x and y; or None
    structure: Structure
    dtype: np.dtype  # to compute in
    n_outputs: int
    n_targets: int  # the outputs of one task: all of them, or 1
    attempts: int
    flag: int | None
    by_cusolver: bool = False  # whether the user has asked for its factors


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
