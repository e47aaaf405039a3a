"""What the primitives of `hmm` take and return.

A recursion starts from the logs of the predicted probabilities of its first step, its *entry*, and
gives its total and its *end*: the same for the step after its last.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.records import record
from gpustats.hmm.model import Model

# Only models with at most this many states have their segments joined by transfer matrices.
MOST_STATES_CUT = 32
LONGEST_SEGMENT = 2048  # steps, on a GPU


class PathRule:
    """Over the paths."""

    SUM = 0
    BEST = 1


class Keep:
    """What a forward pass leaves in the table, of each step's filtered probabilities."""

    NOTHING = 0
    PROBABILITIES = 1
    LOGS = 2


# A run of steps under one model: a whole sequence, or a segment of one.
TASK = record(
    first_row=int,  # in the observations
    n_steps=int,
    model=int,
    entry=int,
    slot=int,  # of its total and its end
    table_row=int,
    result_row=int,
    step=int,  # of its first row, which numbers its matrices and its draws
    member=int,  # which counts its draws
    first=int,  # whether it begins the sequence
    last=int,  # whether it ends it
)


# Consecutive tasks, matrices or rows of sums. The last two are of a run that spans a sequence.
RUN = record(first=int, count=int, entry=int, slot=int)
SIZES = record(
    n_states=int,
    n_matrices=int,  # of one model: 1, or one for each step
    n_columns=int,  # symbols, or channels
    marker=int,  # the symbol that means missing, unless it is a valid one
)

# A table of probabilities or rates, and where its entries' counts are in a row of `Counts`.
PLACES = record(n_rows=int, n_columns=int, first=int, row_step=int, column_step=int, fixed=int)
GAUSSIAN_RULE = record(
    n_states=int,
    n_mixed=int,  # Gaussians in each state
    n_dims=int,
    diagonal=int,
    spherical=int,
    sharing=int,  # Gaussians in a row that have the same covariance
    fixed_means=int,
    fixed_covariances=int,
    floor_share=float,  # of the data's variance
    least_variance=float,
)

DRAWING = record(  # some steps of some members
    first_member=int, n_members=int, first_step=int, n_steps=int, n_states=int, model_step=int
)


class RowKind:
    SYMBOLS = 0
    RATES = 1
    SHARES = 2
    GAUSSIANS = 3


class Sharing:
    """How a start shares windows of rows among its *classes*: the states, or their Gaussians."""

    CLUSTERS = 0  # by k-means
    SPREADS = 1  # by rank of the variance
    STAGES = 2  # by the time in the sequence
    SEEDS = 3  # one window each, at random


FEW_WINDOWS = 8
START = record(first_row=int, n_rows=int, identity=int)


class WindowPlan(NamedTuple):
    kind: int
    sharing: int
    n_dims: int  # of a row
    diagonal: int
    n_states: int
    n_classes: int
    n_entries: int  # of a class's statistics
    n_windows: int
    width: int
    n_features: int


class Windows(NamedTuple):
    """Those of some starts, on the back end. Each array begins with an axis of starts."""

    places: Array  # (windows, width): the rows, or -1 for one that has no values
    frames: Array  # (3, D): each column's mean, deviation and number of values
    features: Array  # (windows, features)
    seen: Array  # (windows,): the share of its values that are not missing


def runs_of(counts: np.ndarray) -> np.ndarray:
    """The fields of a RUN for each count. Its entry and its slot are its own number."""
    numbers = np.arange(len(counts))
    return np.stack([counts.cumsum() - counts, counts, numbers, numbers], axis=1)


def run_lengths(values: np.ndarray) -> np.ndarray:
    """Of the runs of equal values, none of which is negative."""
    return np.diff(np.flatnonzero(np.diff(values, prepend=-1, append=-1)))


def split_counts(counts: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Each count in that many nearly equal parts."""
    owner = np.arange(len(counts)).repeat(parts)
    place = np.arange(len(owner)) - (parts.cumsum() - parts)[owner]
    return (counts // parts)[owner] + (place < (counts % parts)[owner])


def tree_of(counts: np.ndarray, fan_in: int) -> list[np.ndarray]:
    """The runs of each level of a forest with that many leaves to a tree, up to the roots."""
    levels = []
    while counts.max() > fan_in:
        parts = -(-counts // fan_in)
        levels.append(runs_of(split_counts(counts, parts)))
        counts = parts
    return [*levels, runs_of(counts)]


@dataclass
class PiecePlan:
    """A piece of a batch. Each model's tasks are together, and so are a sequence's segments."""

    tasks: np.ndarray
    table: Array  # the same, on the back end
    n_rows: int
    levels: list[Array]  # the runs by which its segments' transfer matrices are joined, if they are
    sequences: np.ndarray  # the tasks before any cutting
    seams: "Seams | None" = None  # if its segments overlap instead
    kept: dict[Hashable, Any] = field(default_factory=dict)  # what the back end derives from it

    @cached_property
    def models(self) -> np.ndarray:
        """Those that its tasks have, in order."""
        own = self.tasks["model"]
        return own[np.diff(own, prepend=-1) != 0]

    @cached_property
    def longest(self) -> int:
        return int(self.tasks["n_steps"].max())

    @cached_property
    def n_slots(self) -> int:
        return int(self.tasks["slot"].max()) + 1

    @cached_property
    def table_rows(self) -> int:
        """More than its own rows, if its table is a result that other plans share."""
        return int((self.tasks["table_row"] + self.tasks["n_steps"]).max())


class Seams(NamedTuple):
    """Where a plan's segments meet, by their numbers. The arrays are on the back end."""

    overlap: int  # steps
    before: PiecePlan  # so many steps before each seam, with the slot of the segment on its right
    after: PiecePlan  # and after it
    left: Array  # each seam's segments
    right: Array
    right_rows: Array  # in the table
    right_results: Array
    edges: Array  # of each sequence's segments
    firsts: Array
    lasts: Array
    entries: Array  # each sequence's own
    slots: Array
    instead: Callable[[], list[PiecePlan]]  # for a chain that remembers for longer


class Job(NamedTuple):
    model: Model
    observations: Array  # (rows,) or (rows, D), on the back end
    dtype: np.dtype
    flag: int | None
    place: Hashable
    tables: Any = None  # the back end's own, if it has taken the model further
    reader: Any = None  # and if it has worked out the emissions for a pass


class Pace(NamedTuple):
    """What a back end's recursions cost, in the time of one step."""

    width: float  # how many go side by side in that time
    transfer: float  # how many of them a transfer matrix costs
    overhead: float  # of joining segments
    longest_segment: int


class Borders(NamedTuple):
    """Of each matrix in some runs, (matrices, S). Those that were not asked for are None."""

    entries: Array | None
    messages: Array | None  # the logs of the probabilities of what follows it, given its end
    exits: Array | None  # the smoothed probabilities of the step after it


class Counts(NamedTuple):
    """What some sequences tell EM about each model. Those of different sequences add up."""

    log_likelihood: np.ndarray
    initial: np.ndarray  # (S,)
    transition: np.ndarray  # (N, S, S), where N may be 0
    emission: np.ndarray  # (S, entries)

    @staticmethod
    def width(model: Model, n_matrices: int) -> int:
        return 1 + model.n_states * (1 + n_matrices * model.n_states + model.emission._n_entries)

    @classmethod
    def of(cls, rows: np.ndarray, model: Model, n_matrices: int) -> "Counts":
        """Views of rows of that width, which may have any batch axes."""
        batch, n = rows.shape[:-1], model.n_states
        end = 1 + n + n_matrices * n * n
        return cls(
            rows[..., 0],
            rows[..., 1 : 1 + n],
            rows[..., 1 + n : end].reshape(*batch, n_matrices, n, n),
            rows[..., end:].reshape(*batch, model.emission._n_entries, n).mT,
        )
