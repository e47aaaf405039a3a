"""What Python shares with the kernels of kernels/latent."""

from typing import NamedTuple

import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.records import record

LEAST_COUNT = 1e-280  # With less weight than this, a unit keeps its parameters.
ALIASED = 1e-11  # A pivot is lost if it is so small a part of its diagonal entry.
LONGEST_STEP = 2.0  # of Newton's, in logs, in logits, or in the deviations of one row
STEEPEST_FALL = 1e-6  # of a rate or a scale, in one step
# A shape such as the degrees of freedom stops on its way to infinity once a row has so little
# slope and curvature by its logarithm. Further on, both are lost in rounding.
FLAT = 1e-7
SLACK = 1e-13  # A good step may seem to lose that share of the value and the rows' weight.
ROUNDING = 1e-14  # of a sum of squares. It is left in a covariance, which it keeps regular.


class Form:
    """The three forms of a term."""

    FORMULA = 0  # a compiled distribution
    CHOICE = 1  # probabilities, or a multinomial logit
    ELLIPTICAL = 2  # the multivariate normal or t


class Counted:
    """What a choice counts."""

    CLASSES = 0
    OPENINGS = 1  # the classes of the sequences' first rows
    MOVES = 2
    SYMBOLS = 3
    TOTAL = 4  # the log-likelihood, as the count of a single category


class Solver:
    """The M-step of a formula or a choice."""

    NEWTON = 0
    COUNTS = 1
    RATE = 2
    SHARE = 3
    MEAN = 4
    DEVIATION = 5
    NORMAL = 6


class Pooling:
    FULL = 0
    TIED = 1
    DIAG = 2
    SPHERICAL = 3
    EIGENMODEL = 4  # another of mclust's


class Held:
    """The bits of an elliptical term. The first is also that of any other term's regression."""

    LOCATION = 1
    COVARIANCE = 2
    DF = 4


class Mode:
    """What a pass makes of the classes' log densities."""

    DENSITIES = 0  # nothing
    SOFT = 1  # their posterior probabilities
    BEST = 2  # the likeliest class's number, and its joint log density
    ASSIGNED = 3  # 1 for the class of the row's label


class Depth:
    """Which sums a pass takes."""

    NONE = 0
    VALUE = 1
    GRADIENT = 2
    CURVATURE = 3


class Term(NamedTuple):
    """A factor of the likelihood. It has a *unit* for each of its classes and columns.

    A unit is some numbers of a point, with its own sums and M-step. With n coordinates, they are:

    =============  ===================================  ==========================================
    formula        coordinates, parameters that are     n rows of (curvatures, slope, squared
                   never fitted, the predictors'        slope), the count, the sum of the log
                   centres, a ceiling on the density    densities
    logit          likewise                             likewise
    probabilities  their logs, and they themselves      the counts
    elliptical     coefficients, covariance, log df,    products of (1, predictors, residuals), the
                   the predictors' centres, floors      count, and df's row as for a formula
    =============  ===================================  ==========================================

    A *local* is a parameter on its link's scale. The first `n_linear` of them have an intercept
    and a slope for each predictor as their coordinates, and the others are coordinates themselves.
    """

    number: int
    form: int
    first_class: int = 0
    n_classes: int = 1
    first_column: int = 0
    n_columns: int = 1
    width: int = 1  # the entries of one observation, or the categories of a choice
    first_predictor: int = 0  # in the table
    n_predictors: int = 0
    n_local: int = 0
    n_linear: int = 0
    solver: int = Solver.NEWTON
    counted: int = Counted.SYMBOLS
    pooling: int = Pooling.FULL
    volumes: int = 0  # the codes of an eigenmodel's three letters
    shapes: int = 0
    orientations: int = 0
    log_links: int = 0  # a bit for each local
    logit_links: int = 0
    held: int = 0  # likewise, or those of `Held`
    is_heavy: int = 0  # whether it is a t
    first_value: int = 0  # in a point
    unit_size: int = 0
    first_centre: int = 0  # in a unit
    first_sum: int = 0
    unit_sums: int = 0
    first_prepared: int = 0  # among what the kernels derive from a point
    unit_prepared: int = 0
    first_direction: int = 0  # among the local coordinates of `charts`
    unit_directions: int = 0

    @property
    def n_units(self) -> int:
        return self.n_classes * self.n_columns

    @property
    def n_coordinates(self) -> int:
        return self.n_local + self.n_linear * self.n_predictors

    @property
    def is_newton(self) -> bool:
        """Whether its sums are slopes and curvatures."""
        return self.form != Form.ELLIPTICAL and self.solver != Solver.COUNTS and self.n_local > 0

    @property
    def locals(self) -> np.ndarray:
        """The local of each coordinate."""
        own = np.arange(self.n_local)
        return own.repeat(np.where(own < self.n_linear, 1 + self.n_predictors, 1))

    def has(self, bits: int) -> np.ndarray:
        """Which coordinates have their local among the `bits`. A logit has one bit for all."""
        return bits >> (self.locals * (self.form == Form.FORMULA)) & 1 > 0

    def units(self, points: np.ndarray) -> np.ndarray:
        """A view of (runs, classes, columns, unit_size)."""
        return self._view(points, self.first_value, self.unit_size)

    def sums(self, sums: np.ndarray) -> np.ndarray:
        return self._view(sums, self.first_sum, self.unit_sums)

    def products(self, sums: np.ndarray) -> np.ndarray:
        """A view of the square matrices among some elliptical units' sums."""
        size = 1 + self.n_predictors + self.width
        return sums[..., :-4].reshape(*sums.shape[:-1], size, size)

    def centres(self, units: np.ndarray) -> np.ndarray:
        return units[..., self.first_centre : self.first_centre + self.n_predictors]

    def _view(self, rows: np.ndarray, first: int, size: int) -> np.ndarray:
        own = rows[:, first : first + self.n_units * size]
        return own.reshape(len(rows), self.n_classes, self.n_columns, size)


# Consecutive rows under one point, whose sums go to one run. In a chain it is a sequence. A kernel
# takes it in *parts*: the segments of a sequence, or the rows that one warp adds up.
SPAN = record(
    run=int,
    point=int,
    first_row=int,
    first_weight=int,
    first_label=int,
    first_work=int,
    n_rows=int,
    first_part=int,
    part_rows=int,
)


class Table(NamedTuple):
    """Some rows on a back end."""

    values: Array  # (columns, rows): x, predictors, the gate's predictors, trials, offsets, noise
    weights: Array | None
    n_trials: int  # columns: 0, 1, or one for each of x's
    n_offsets: int
    n_noise: int  # 0, D variances, or a D x D matrix
    is_incomplete: bool  # whether an elliptical term meets gaps or noise
    labels: Array | None = None

    @property
    def first_trials(self) -> int:
        return len(self.values) - self.n_noise - self.n_offsets - self.n_trials


class Layout(NamedTuple):
    """The sizes of one pass. Its *work table* has a row for each row of each span.

    The work table's columns are the log-likelihood, the classes' probabilities, and then for a
    chain a mark on first rows, the filtered probabilities and the ratios of smoothed to predicted
    ones. Last come a t's squared distances.
    """

    n_table_rows: int
    n_work_rows: int
    n_classes: int
    n_dims: int
    point_size: int
    n_sums: int
    n_prepared: int
    first_trials: int
    trials_step: int
    first_offset: int  # or -1
    offset_step: int
    first_noise: int
    n_noise: int
    first_distance: int
