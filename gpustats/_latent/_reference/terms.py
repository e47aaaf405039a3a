"""Log densities and sums of formulas and choices. Arrays are (G, classes, columns, ..., L)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpustats._latent._reference.chains import log_sum
from gpustats._latent.records import Counted, Form, Solver, Table, Term
from gpustats._latent.structure import Structure


class Block(NamedTuple):
    table: Table  # whose values are (columns, G, L)
    structure: Structure
    points: np.ndarray  # (G, size)

    def columns(self, first: int, count: int) -> np.ndarray:
        """(G, count, L)."""
        return self.table.values[first : first + count].swapaxes(0, 1)

    def beside(self, name: str, term: Term) -> np.ndarray:
        """The "trials", "offsets" or "noise" of a term's columns."""
        table, first = self.table, self.table.first_trials
        for own in "trials", "offsets":
            count = getattr(table, f"n_{own}")
            if own == name:
                own_first = first + term.first_column * (count > 1)
                return self.columns(own_first, term.n_columns if count > 1 else count)
            first += count
        return self.columns(first, table.n_noise)


def weighted(weights: np.ndarray, values: Any) -> np.ndarray:
    """Zero where the weight is, whatever the value."""
    return np.where(weights == 0, 0, weights * values)


class Evaluated:
    """A term on a block."""

    def __init__(self, block: Block, term: Term) -> None:
        self.term, self.units = term, term.units(block.points)
        self.classes = slice(term.first_class, term.first_class + term.n_classes)
        predictors = block.columns(term.first_predictor, term.n_predictors)
        self.predictors = predictors - term.centres(self.units)[:, 0, 0, :, None]

    def log_densities(self) -> np.ndarray:
        raise NotImplementedError

    def sums(self, counts: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def design(self) -> np.ndarray:
        """(G, 1 + P, L). A row whose predictors are missing has no weight, or else NaN."""
        ones = np.ones((len(self.units), 1, self.predictors.shape[-1]))
        return np.concatenate([ones, np.nan_to_num(self.predictors)], axis=1)

    def _newton_sums(
        self,
        counts: np.ndarray,
        values: np.ndarray,
        slopes: list[np.ndarray],
        curvature: Callable[[int, int], np.ndarray],
    ) -> np.ndarray:
        """From each row's derivatives by the locals, which are weighted already."""
        term, n = self.term, self.term.n_coordinates
        design, rows = self.design()[:, None, None], np.zeros((*counts.shape[:3], n, n + 2))
        edges = np.searchsorted(term.locals, np.arange(term.n_local + 1))
        places = [slice(*edges[c : c + 2]) for c in range(term.n_local)]
        factors = [design[..., : own.stop - own.start, :] for own in places]
        for c, slope in enumerate(slopes):
            rows[..., places[c], n] = (factors[c] @ slope[..., None])[..., 0]
            squares = np.where(
                (counts > 0) & (term.form == Form.FORMULA), slope * (slope / counts), 0
            )
            rows[..., places[c], n + 1] = (factors[c] ** 2 @ squares[..., None])[..., 0]
            for b in range(c + 1):
                own = factors[c] @ (factors[b] * curvature(c, b)[..., None, :]).mT
                rows[..., places[c], places[b]], rows[..., places[b], places[c]] = own, own.mT
        totals = np.stack([counts.sum(axis=-1), values.sum(axis=-1)], axis=-1)
        return np.concatenate([rows.reshape(*counts.shape[:3], n * (n + 2)), totals], axis=-1)


class Formulas(Evaluated):
    def __init__(self, block: Block, term: Term) -> None:
        super().__init__(block, term)
        self._formula = block.structure.formulas[term.number]
        x = block.columns(term.first_column, term.n_columns * term.width)
        x = np.moveaxis(x.reshape(len(x), 1, term.n_columns, term.width, -1), 3, 0)
        self._is_seen = ~np.isnan(x).all(axis=0)
        self._shape = (*self.units.shape[:3], x.shape[-1])
        rise = (
            self.units[..., 1 : 1 + term.n_predictors] @ self.predictors[:, None]
            if term.n_predictors
            else 0.0
        )
        self._inputs = {
            "unit": np.moveaxis(self.units, -1, 0)[..., None],
            "x": x,
            "trials": block.beside("trials", term)[:, None],
            "rise": rise + (block.beside("offsets", term)[:, None] if block.table.n_offsets else 0),
        }

    def log_densities(self) -> np.ndarray:
        (self._values,) = self._formula.evaluate((self._formula.value,), self._inputs, self._shape)
        return np.broadcast_to(np.where(self._is_seen, self._values, 0), self._shape).sum(axis=2)

    def sums(self, counts: np.ndarray) -> np.ndarray:
        formula, n = self._formula, self.term.n_local
        if not n:
            return np.zeros((*self._shape[:3], 0))
        counts = counts[:, :, None] * self._is_seen
        found = formula.evaluate(formula.gradient + formula.curvature, self._inputs, self._shape)
        values, *found = (weighted(counts, own) for own in (self._values, *found))
        return self._newton_sums(
            counts, values, found[:n], lambda c, b: found[n + c * (c + 1) // 2 + b]
        )


class Choice(Evaluated):
    """`logs` are (G, units, columns, categories, L or 1)."""

    def __init__(self, block: Block, term: Term) -> None:
        super().__init__(block, term)
        if term.solver == Solver.COUNTS:
            self.logs = self.units[..., : term.width, None]
            return
        coefficients = self.units[..., : term.n_coordinates]
        coefficients = coefficients.reshape(*self.units.shape[:3], term.n_local, -1)
        linear = coefficients[..., :1] + coefficients[..., 1:] @ self.predictors[:, None, None]
        references = np.arange(term.n_classes) * (term.counted == Counted.MOVES)
        others = np.arange(term.n_local)
        self._others = (others + (others >= references[:, None]))[None, :, None, :, None]
        logits = np.zeros((*linear.shape[:3], term.width, linear.shape[-1]))
        np.put_along_axis(logits, self._others, linear, 3)
        self.logs = logits - log_sum(logits, 3)[:, :, :, None]

    def sums(self, counts: np.ndarray) -> np.ndarray:
        """From the counts of each category at each row."""
        if self.term.solver == Solver.COUNTS:
            return counts.sum(axis=-1)
        totals = counts.sum(axis=3)
        own, shares = (np.take_along_axis(a, self._others, 3) for a in (counts, np.exp(self.logs)))
        own, shares = np.moveaxis(own, 3, 0), np.moveaxis(shares, 3, 0)
        return self._newton_sums(
            totals,
            0 * totals,
            [*(own - weighted(totals, shares))],
            lambda c, b: weighted(totals, shares[c] * ((c == b) - shares[b])),
        )


class Symbols(Choice):
    def __init__(self, block: Block, term: Term) -> None:
        super().__init__(block, term)
        x = block.columns(term.first_column, term.n_columns)[:, None, :, None]
        self._is_own, self._is_seen = x == np.arange(term.width)[:, None], ~np.isnan(x[..., 0, :])

    def log_densities(self) -> np.ndarray:
        logs = np.where(self._is_own, self.logs, -np.inf).max(axis=3)
        return np.where(self._is_seen, logs, 0).sum(axis=2)

    def sums(self, counts: np.ndarray) -> np.ndarray:
        return super().sums(counts[:, :, None, None] * self._is_own)
