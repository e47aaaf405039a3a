"""What the mixture primitives take and return."""

from typing import NamedTuple

import numpy as np

from gpustats._fitting.acceleration import Climbs
from gpustats._runtime.arrays import Array, namespace, to_host
from gpustats._runtime.records import record

# A component with less weight than this many rows keeps its mean and covariance. Float32 has
# lost the responsibilities not far below.
EMPTY_COUNT = 1e-25
# So a share below this adds to a count, but is lost among any other moment's terms.
NEGLIGIBLE_SHARE = 1e-60
# A variance below this part of the second moment it came from is only rounding, and counts as zero.
LOST_VARIANCE = 4e-15
# Log joint densities this close share a row equally, when each row goes to its best component.
TIED_LOG_JOINTS = 1e-10
# Float32 is trusted while it magnifies its rounding error, about 2e-7, by no more than this.
TRUSTED_GROWTH = 32.0
# Diagonal Gaussians are expanded into products while their squared distance from the centre, and
# the ratios of their variances to the usual ones, are within this.
TRUSTED_REACH = 64.0
NARROW_WARPS = 4  # in a block of kernels/mixture/narrow.cuh


# These two are plain numbers, since NumPy takes microseconds over each enum member it meets.
class PrecisionPath:
    """How a pass over a member's rows is made, from the fastest to the most careful."""

    SPLIT = 0  # float32, on tensor cores
    PLAIN = 1  # float32
    EXACT = 2  # float64
    GAPS = 3  # float64, marginalising NaN
    DONE = 4  # No pass is wanted.


class Mode:
    SOFT = 0  # EM
    HARD = 1  # Each row belongs to its best component.


# One mixture at work on one run of rows. Members that broadcast, or restart, share their rows.
MEMBER = record(
    first_row=int,  # in x
    n_rows=int,
    first_entry=int,  # in the weights and labels, or in the results of scoring
    slot=int,  # of its parameters, history and variances
    identity=int,  # which counts its draws
    path=int,  # of its next pass
    launched=int,  # the precision path of the passes under way
    least=int,  # the fastest precision path that it may take
    stop=int,  # One that has stopped, and has not failed, gets a last pass to score.
    n_iter=int,
    setbacks=int,  # passes that could not be trusted
    log_likelihood=float,  # from its latest pass
    weight_unit=float,  # its largest sample weight; statistics are in this unit
)


LAYOUT = record(n_components=int, n_dims=int, diagonal=int, pooled=int)
# One launch over a window of each member's rows; see kernels/mixture/window.cuh.
WINDOW = record(first=int, width=int, groups=int, splits=int)


def as_members(table: np.ndarray) -> np.ndarray:
    """A view of a group's table, once it is on the host."""
    return table.view(MEMBER)[:, 0]


class Rows(NamedTuple):
    """The rows of all members, on the back end."""

    x: Array  # (rows, D)
    weights: Array | None  # (entries,), float64
    most_missing: int = 0  # from one row, as far as is known
    specialise: bool = True  # whether it pays to compile a kernel for the model's sizes
    first_number: int = 0  # of a chunk's first row, which counts its draws


class Group(NamedTuple):
    """Members of about one length that take the same precision path."""

    members: np.ndarray  # (B,) of MEMBER, on the host
    table: Array  # (B, fields): the same on the back end, where primitives update them
    path: int
    longest: int


class IterationRule(NamedTuple):
    reg_covar: float
    tol: float
    max_iter: int
    mode: int = Mode.SOFT


class Assignment(NamedTuple):
    """Shares that replace the E-step's: from labels, or else drawn."""

    labels: Array | None  # (entries,), int32
    key: np.uint64


class State(NamedTuple):
    """What EM updates in place, and what it needs beside. Arrays start with an axis of slots."""

    parameters: Array  # (ParameterLayout.size,)
    history: Array  # the log-likelihood after each number of iterations
    variances: Array | None  # (D,), if reg_covar is relative to them
    assignment: Assignment | None
    climbs: Climbs | None = None  # if a GPU is to accelerate the steps


class Statistics(NamedTuple):
    """What some rows tell EM about one model. Those of different rows add up."""

    # (B, K, 1 + M): a share of the log-likelihood, then the M moments of _gaussian.moments.
    sums: Array
    whitened: bool = True  # else they are moments of x - mean; all rows of one pass have the same

    def merge(self, other: "Statistics") -> "Statistics":
        return self._replace(sums=self.sums + other.sums)


class Race(NamedTuple):
    """For each place in the sketches: the row that leads the race for it, and the field's total."""

    scores: np.ndarray
    importances: np.ndarray
    points: np.ndarray
    totals: np.ndarray

    def merge(self, later: "Race") -> "Race":
        wins = later.scores > self.scores
        return Race(
            np.where(wins, later.scores, self.scores),
            np.where(wins, later.importances, self.importances),
            np.where(wins[..., None], later.points, self.points),
            self.totals + later.totals,
        )

    def sketch(
        self, whiteners: np.ndarray | None, dtype: np.dtype
    ) -> tuple[np.ndarray, np.ndarray]:
        points = self.points if whiteners is None else self.points @ whiteners.mT
        return points.astype(dtype), self.totals / self.importances


class Worst(NamedTuple):
    """For each of some places, the row that a mixture explains worst. They are on the host."""

    surprises: np.ndarray  # minus the log densities, to float32's precision; -inf without a row
    points: np.ndarray
    weights: np.ndarray  # 0 without a row

    @classmethod
    def of(cls, rows: Rows, group: Group, surprises: np.ndarray, turns: np.ndarray) -> "Worst":
        """Place i has the member's row i + turns * size, if it has a surprise."""
        taken, size, xp = surprises > -np.inf, turns.shape[1], namespace(rows.x)
        numbers = np.where(taken, turns * size + np.arange(size), 0)

        def read(array: Array, first: str) -> np.ndarray:
            return to_host(array[xp.asarray(group.members[first][:, None] + numbers)])

        found = (
            np.where(taken, surprises, -np.inf).astype(float),
            np.where(taken[..., None], read(rows.x, "first_row"), 0).astype(float),
            taken * (1.0 if rows.weights is None else read(rows.weights, "first_entry")),
        )
        return cls._make(np.roll(array, rows.first_number % size, axis=1) for array in found)

    def merge(self, later: "Worst") -> "Worst":
        wins = later.surprises > self.surprises
        return Worst._make(np.where(wins.T, b.T, a.T).T for a, b in zip(self, later, strict=True))


class Unpacked(NamedTuple):
    """Parameters as users see them, on the host. Each starts with an axis of members."""

    log_weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray
    suspects: np.ndarray  # (K,), not zero for the components that may be degenerate


class Columns(NamedTuple):
    """Each member's, weighted: (B, D) on the host."""

    means: np.ndarray
    variances: np.ndarray  # 1 for a constant
    constant: np.ndarray


class Survey(NamedTuple):
    """What each member's rows hold, on the host."""

    weight: np.ndarray  # the total
    n_counted: np.ndarray  # rows of positive weight
    heaviest: np.ndarray
    most_missing: np.ndarray  # from one row
    n_bad: np.ndarray  # rows with an infinite entry, or a weight that is not allowed


# The fields of a survey for which its parts give their largest, and not their sum.
SURVEY_MAXIMA = [name in ("heaviest", "most_missing") for name in Survey._fields]


def merge_surveys(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(SURVEY_MAXIMA, np.maximum(a, b), a + b)
