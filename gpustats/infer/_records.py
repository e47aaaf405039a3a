"""What the primitives take and return. Kernels include these records by name."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpustats._compiler.tape import Tape
from gpustats._runtime.arrays import Array
from gpustats._runtime.records import record

MOST_NARROW = 16  # free entries, whose matrix of curvatures one thread can hold


class Term(NamedTuple):
    """A node that is added to total number `slot`, plus the value of any node `shift`."""

    slot: int
    shift: int | None
    node: int


@dataclass(frozen=True, eq=False)
class Stage:
    """`width` numbers, to which each row adds its terms if it is `seen`, and the prior its own."""

    tape: Tape
    array_widths: tuple[int, ...]
    n_parameters: int
    free: tuple[int, ...]
    width: int
    seen: int
    of_row: tuple[Term, ...]
    of_prior: tuple[tuple[int, tuple[Term, ...]], ...]  # each is added for so many "elements"
    has_slopes: bool = False  # If so, total 0 is a log density, and the rest are its derivatives.

    @functools.cached_property
    def tables(self) -> dict[int, slice]:
        """The nodes that are tables of parameters, and where those are."""
        nodes, found = self.tape.nodes, {}
        for index, (operation, entries, stride, *_) in enumerate(nodes):
            if operation == "table" and nodes[entries[0]].operation == "parameter" and stride > 0:
                found[index] = slice(
                    nodes[entries[0]].detail, nodes[entries[-1]].detail + 1, stride
                )
        return found

    @property
    def row_nodes(self) -> tuple[int, ...]:
        """The nodes that a row must work out: whether it is seen, and its terms."""
        return self.seen, *nodes_of(self.of_row)

    @functools.cached_property
    def size(self) -> int:
        """About how many operations a row takes."""
        return len(self.tape.needed_for(self.row_nodes))


def nodes_of(terms: tuple[Term, ...]) -> tuple[int, ...]:
    return tuple(node for term in terms for node in term[1:] if node is not None)


@dataclass(frozen=True, eq=False)
class Rows:
    """Some members on the back end. An array whose first axis is 1 serves them all."""

    arrays: tuple[Array | None, ...]  # (members, N, width); if they are ragged, (1, rows, width)
    spans: Array | None  # if they are: (members, 2), each one's first row and its number of rows
    values: Array  # (members, K)
    numbers: Array | None  # (members,): those that count their draws, if not from `first` on
    first: int
    count: int
    longest: int
    n_peers: int  # the members of about this length in the whole batch, which choose the kernel


MEMBERS = record(  # A `Rows` as kernels take it, with addresses for its arrays.
    sources=int, spans=int, values=int, values_step=int, numbers=int, first=int, longest=int
)
SOURCE = record(address=int, step=int, width=int)  # `step` is from one member's rows to the next


class Survey:
    """The totals of the stage of that name."""

    LIKELIHOOD, WEIGHT, N_ROWS, PRIOR, COUNT = range(5)


class Run:
    """A search is a row of these, its point, its trial point, and a lower triangle.

    While it runs, the triangle begins with the diagonal that scaled the last step. Once it has
    converged, the triangle is the estimates' covariance, and each entry of the trial is 0
    or the `Reason` for which that estimate has no standard error.
    """

    VALUE = 0  # at the point, short of some constant terms
    GAIN = 1  # that the trial is predicted to make. It is 0 if the trial is the point.
    LENGTH = 2  # of the step to the trial, in the curvature's own units
    RADIUS = 3  # of the trust region
    FULL_GAIN = 4  # the last step's, if that was a whole step of Newton's
    N_SLOW = 5  # steps of scoring that fell well short
    N_ITER = 6
    PHASE = 7
    STOP = 8
    POINT = 9


class Phase:
    NEW, KICKED, SCORING, NEWTON = range(4)


class Rules:
    """The constants of a search. Gains are in nats."""

    HAND_OVER = 0.1  # Scoring gives way to Newton's steps below this gain,
    MOST_SLOW = 6  # or after this many slow steps.
    CONVERGED, POLISHED = 1e-9, 1e-22  # the gains that end it; the second if it is ill conditioned
    WELL_CONDITIONED = 1e-4  # the least pivot, once the diagonal is 1
    FADING = 1e-7  # Below this, a gain that has stopped falling fast ends it too.
    PROMISE = 0.01  # If rounding stops it within this gain of the top, it has converged.
    RIDGE = 1e-13  # on that diagonal
    MOST_INFLATION = 1e10  # of a variance, over what it would be with all the others held
    FIRST_RADIUS = 3.0  # in lengths of the gradient
    MEMORY = 0.25  # Scoring lets a diagonal fall by no more, so no parameter runs off where flat.
    MOST_DAMPINGS = 64
    SAME = 1e-4  # A later start must win by this much.
    ON_A_BOUND = 1e-100  # With less than this left to gain, an entry stays where it is.
    OVERFLOW = 1e290  # Totals beyond this count as infinite, which leaves room to add to them.
    REACH = 0.995  # the most that a step takes of the way to a bound


class Search(NamedTuple):
    n_starts: int
    max_iter: int


STEERING = record(  # what a step that has a launch of its own is told
    size=int,  # the free entries
    n_runs=int,
    values_step=int,
    n_channels=int,
    has_prior=int,
    is_narrow=int,  # whether the totals have a lower triangle, and not a column each
    is_exact=int,  # whether they are Newton's
)

CHAIN = record(
    phase=int,  # a ChainPhase
    iteration=int,
    n_points=int,  # in this iteration's tree; at a start, the points that were not finite
    window=int,  # the edges of windows that it has passed
    n_tuned=int,  # iterations since the step's tuning began
    n_steps=int,  # This and the next three count only after the warm-up.
    n_divergent=int,
    n_deepest=int,
    acceptance=float,
    step=float,
    log_mean_step=float,
    mean_miss=float,  # of the acceptance rate
    energy=float,  # at the tree's root
    weight=float,  # of the tree before this doubling
    new_weight=float,  # of this doubling
    accepted=float,  # the sum of this tree's acceptance probabilities
    offer_value=float,
    draw_value=float,
)


class ChainPhase:
    NEW, STARTING, LEAPING, DONE, FAILED = range(5)


class Slot:
    """The vectors of a chain on the GPU. A position's slot is followed by that of its gradient. The
    factor's columns are followed by the window's scatter, and by three vectors for each level."""

    END, OTHER_END, OFFER, DRAW = range(0, 8, 2)
    MOMENTUM, FIRST, SUM, MEAN, CENTRE, SLOPE, FORCE, FACTOR = range(8, 16)


def n_slots(size: int, is_dense: bool, max_depth: int) -> int:
    return Slot.FACTOR + 2 * (size if is_dense else 1) + 3 * (max_depth + 1)


class Sampling(NamedTuple):
    n_chains: int
    n_warmup: int
    n_draws: int
    max_depth: int
    target_acceptance: float


class Tuning:
    """The constants of the sampler. Those of the step's dual averaging are Hoffman and Gelman's."""

    FIRST_STEP, SHRINKAGE, DELAY, DECAY = 0.5, 0.05, 10.0, 0.75
    SCATTER = 2.0  # Chains start within so many deviations of the model's values.
    MOST_RETREATS = 64  # towards those, from a start that is not finite
    MOST_FALL = 600.0  # A larger fall in the energy, as early in a warm-up, counts as this one.
    DIVERGENT = 1000.0  # an error in the energy
    STUCK = 0.01  # the share of a variance that is kept if a window never moved


class Starts(NamedTuple):
    """Where each member's chains begin, in coordinates without bounds."""

    centre: Array  # (members, F)
    factor: Array  # a root of the metric's inverse: (members, F), or lower (members, F, F)
    edges: Array  # the iterations between which the metric's windows lie, and then -1


class Summary:
    """What is found of each entry's draws."""

    MEAN, SD, LOWER, UPPER, R_HAT, ESS_BULK, ESS_TAIL, COUNT = range(8)


def triangle_places(size: int) -> np.ndarray:
    """Where each entry of a symmetric matrix is in its lower triangle, packed by rows."""
    columns, rows = np.sort(np.indices((size, size)), axis=0)
    return rows * (rows + 1) // 2 + columns


def run_width(size: int) -> int:
    return Run.POINT + 2 * size + size * (size + 1) // 2
