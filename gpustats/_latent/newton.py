"""Newton's step for a unit, from its sums. The twin of kernels/latent/maximise_units.cu."""

from typing import NamedTuple, Self

import numpy as np

from gpustats._latent.records import ALIASED, FLAT, LEAST_COUNT, LONGEST_STEP, Form, Solver, Term

# The unit of an elliptical term's log df, which is never the first local.
DEGREES = Term(0, Form.FORMULA, n_local=1, log_links=1)


class Factors(NamedTuple):
    """Some curvatures as ``lower diag(pivots) lower.T``, made positive semidefinite.

    A pivot is zero for a coordinate that is held, or that those before it explain. Where the
    density curves upwards, the squared slopes stand in.
    """

    lower: np.ndarray
    pivots: np.ndarray

    @classmethod
    def of(
        cls,
        curvatures: np.ndarray,
        squares: np.ndarray | float = 0.0,
        if_lost: np.ndarray | float = 0.0,
    ) -> Self:
        n = curvatures.shape[-1]
        lower, pivots = np.zeros(curvatures.shape), np.zeros(curvatures.shape[:-1])
        squares, if_lost = (np.broadcast_to(own, pivots.shape) for own in (squares, if_lost))
        for a in range(n):
            explained = lower[..., a:, :a] @ (lower[..., a, :a] * pivots[..., :a])[..., None]
            column, diagonal = curvatures[..., a:, a] - explained[..., 0], curvatures[..., a, a]
            pivot = column[..., 0]
            is_lost = (diagonal != 0) & (abs(pivot) <= ALIASED * abs(diagonal))
            pivot = np.where(
                is_lost,
                if_lost[..., a],
                np.where(pivot > 0, pivot, np.maximum(-pivot, squares[..., a])),
            )
            lower[..., a:, a] = np.where(pivot[..., None] == 0, 0, column / pivot[..., None])
            lower[..., a, a], pivots[..., a] = 1, pivot
        return cls(lower, pivots)

    def forward(self, columns: np.ndarray) -> np.ndarray:
        """The inverse of `lower` times some (..., n, m) columns."""
        found = columns.copy()
        for a in range(1, found.shape[-2]):
            found[..., a, :] -= (self.lower[..., a, None, :a] @ found[..., :a, :])[..., 0, :]
        return found

    def backward(self, columns: np.ndarray) -> np.ndarray:
        """Likewise for its transpose."""
        found = columns.copy()
        for a in reversed(range(found.shape[-2] - 1)):
            found[..., a, :] -= (self.lower.mT[..., a, None, a + 1 :] @ found[..., a + 1 :, :])[
                ..., 0, :
            ]
        return found

    def divided(self, columns: np.ndarray) -> np.ndarray:
        return np.where(self.pivots[..., None] == 0, 0, columns / self.pivots[..., None])


class Quadratic:
    """The sums of some units of a formula or a logit. `pulls` are the slopes, made independent."""

    def __init__(self, term: Term, sums: np.ndarray, ceilings: np.ndarray | float = np.inf) -> None:
        n = term.n_coordinates
        rows = sums[..., :-2].reshape(*sums.shape[:-1], n, n + 2)
        is_held = term.has(term.held)
        rows = np.where(is_held[:, None] | np.append(is_held, [False, False]), 0, rows)
        self.term, self.count, self.slopes = term, sums[..., -2], rows[..., n]
        curvatures = rows[..., :n].copy()
        if term.solver == Solver.NORMAL:  # The scale follows the location.
            curvatures[..., -1, :-1] = 0
        self.diagonal = np.diagonal(curvatures, 0, -2, -1)
        is_shape = term.has(term.log_links) & (term.locals >= term.n_linear)
        # A narrow gamma's shape and scale are all but one direction. Across it, each row adds a
        # half.
        self.factors = Factors.of(
            curvatures, rows[..., n + 1], is_shape * self.count[..., None] / 2
        )
        self.pulls = self.factors.forward(self.slopes[..., None])[..., 0]
        self.log_height = sums[..., -1] / self.count
        self.is_collapsed = self.log_height > ceilings
        level = FLAT * self.count[..., None]
        self.is_flat = is_shape & (abs(self.pulls) < level) & (self.factors.pivots < level)
        is_still = self.is_collapsed | ~(self.count > LEAST_COUNT)
        self.moves = (self.factors.pivots > 0) & ~self.is_flat & ~is_still[..., None]

    @classmethod
    def of_degrees(cls, sums: np.ndarray) -> Self:
        """From an elliptical term's."""
        return cls(DEGREES, sums[..., [-3, -2, -1, -4, -4]])

    def amounts(self) -> np.ndarray:
        """How much the whole step takes of each of the independent directions."""
        return np.where(self.moves, self.pulls / self.factors.pivots, 0)

    def whitened(self) -> np.ndarray:
        """The same, in the deviations of one row."""
        roots = np.sqrt(self.factors.pivots) * np.sqrt(self.count[..., None])
        return np.where(self.moves, self.pulls / roots, 0)

    def along(self, amounts: np.ndarray) -> np.ndarray:
        return self.factors.backward(amounts[..., None])[..., 0]

    def shortened(self, amounts: np.ndarray, deviations: np.ndarray | float = 0.0) -> np.ndarray:
        """`along`, but not too far. A slope counts by how far it moves the link.

        A local with no log or logit counts by its `deviations`.
        """
        term, pivots = self.term, self.factors.pivots
        step = lengths = self.along(amounts)
        if term.n_predictors:
            intercepts = pivots[..., np.searchsorted(term.locals, term.locals)]
            reach = np.where(intercepts == 0, 1, np.sqrt(pivots / intercepts))
            lengths = np.where(term.locals < term.n_linear, amounts * reach, step)
        lengths = np.where(term.has(term.log_links | term.logit_links), lengths, deviations)
        return step * (LONGEST_STEP / abs(lengths).max(axis=-1, initial=LONGEST_STEP))[..., None]

    def damped_step(self) -> np.ndarray:
        return self.shortened(self.amounts(), self.whitened())
