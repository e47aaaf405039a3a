"""An outline as the back ends see it: its terms, and where each has its numbers.

A *point* is one model as a row of float64. Its sums are such a row too, and begin with the
log-likelihood.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpustats._latent import eigenmodels
from gpustats._latent.formulas import Formula, formula_of
from gpustats._latent.outline import Column, Outline
from gpustats._latent.records import Counted, Form, Held, Pooling, Solver, Term
from gpustats.distributions import Uniform

# A thread holds a row, a state's probabilities, or one row of a unit's curvatures.
MOST_DIMS, MOST_PREDICTORS, MOST_STATES, MOST_COORDINATES = 64, 64, 128, 256

TOTAL = Term(-1, Form.CHOICE, solver=Solver.COUNTS, counted=Counted.TOTAL, unit_sums=1)
_COUNTED = {"weights": Counted.CLASSES, "initial": Counted.OPENINGS, "transition": Counted.MOVES}


class Structure:
    """`emissions` are the terms of the data's columns, and of any background."""

    def __init__(self, outline: Outline) -> None:
        _require_limits(outline)
        self.outline, self.size, self.n_sums, self.n_prepared = outline, 0, 1, 0
        self.n_directions = 1  # The first is never used, since all may be held.
        self.terms: list[Term] = []
        self.formulas: dict[int, Formula] = {}
        first = 0
        for column, same in itertools.groupby(outline.columns):
            count = len([*same])
            self._add_columns(column, Term(0, 0, 0, outline.n_classes, first, count, column.width))
            first += count
        self.of_columns = self.terms.copy()
        if outline.has_background:
            plain = Outline((Column((Uniform,)),), 1, False)
            term = Term(0, 0, outline.n_classes, 1, 0, outline.n_dims)
            self._add_formula(formula_of(plain, plain.columns[0]), term)
        self.emissions = self.terms.copy()
        self.gates = {name: self._add_gate(name) for name in outline.gates}
        self.gate = self.terms[-1]
        self.free_terms = [term for term in self.terms if term.unit_directions]

    @property
    def is_exact(self) -> bool:
        """Whether every M-step is the maximum, and so cannot lose."""
        return not self.inexact.any()

    @functools.cached_property
    def inexact(self) -> np.ndarray:
        """Which numbers of a point an M-step may take too far."""
        marks = np.zeros((1, self.size), bool)
        for term in self.terms:
            if term.is_newton and term.solver == Solver.NEWTON:
                term.units(marks)[..., : term.n_coordinates] = True
            elif term.is_heavy:
                term.units(marks)[..., term.first_centre - 1] = True
        if self.outline.is_stationary:
            self.gate.units(marks)[...] = True
        return marks[0]

    @property
    def is_constrained(self) -> bool:
        """Whether covariances are fitted under one of mclust's rarer models."""
        first = self.terms[0]
        return first.pooling == Pooling.EIGENMODEL and not first.held & Held.COVARIANCE

    @property
    def first_distance(self) -> int:
        """In the work table."""
        n = self.outline.n_all
        return 2 + 3 * n if self.outline.is_chain else 1 + n

    @property
    def n_work_columns(self) -> int:
        return self.first_distance + self.terms[0].is_heavy * self.outline.n_classes

    def _add(self, term: Term) -> Term:
        if term.n_coordinates > MOST_COORDINATES:
            raise ValueError(
                f"A multinomial logit of {term.width} categories and {term.n_predictors} "
                "predictors "
                f"has {term.n_coordinates} coefficients; the most is {MOST_COORDINATES}."
            )
        places = {"first_value": self.size, "first_sum": self.n_sums}
        term = term._replace(number=len(self.terms), first_prepared=self.n_prepared, **places)
        term = term._replace(first_direction=self.n_directions, unit_directions=_directions(term))
        self.n_directions += term.n_units * term.unit_directions
        self.size += term.n_units * term.unit_size
        self.n_sums += term.n_units * term.unit_sums
        self.n_prepared += term.n_units * term.unit_prepared
        self.terms.append(term)
        return term

    def _add_columns(self, column: Column, term: Term) -> None:
        outline = self.outline
        term = term._replace(first_predictor=outline.n_dims, n_predictors=outline.n_predictors or 0)
        if column.is_elliptical:
            self._add(_elliptical(outline, column, term))
        elif column.is_categorical:
            term = term._replace(width=column.size, held=int(bool(column.held)))
            self._add(_choice(term, outline.is_regression))
        else:
            term = term._replace(solver=_solver(outline, column))
            self._add_formula(formula_of(outline, column), term)

    def _add_formula(self, formula: Formula, term: Term) -> None:
        n_local = len(formula.links)
        term = term._replace(
            form=Form.FORMULA,
            n_local=n_local,
            n_linear=min(n_local, 1),
            log_links=_bits(link == "log" for link in formula.links),
            logit_links=_bits(link == "logit" for link in formula.links),
            held=_bits(formula.held),
            unit_prepared=_even(2 * sum(not node.varies for node in formula.tape.nodes) + 1),
        )
        self.formulas[len(self.terms)] = formula
        self._add(_with_coordinates(term, len(formula.entries) - n_local))

    def _add_gate(self, name: str) -> Term:
        outline = self.outline
        n_predictors = None if name == "initial" else outline.n_gate_predictors
        term = Term(
            0,
            Form.CHOICE,
            n_classes=outline.n_all if name == "transition" else 1,
            width=outline.n_all,
            first_predictor=outline.n_dims + (outline.n_predictors or 0),
            n_predictors=n_predictors or 0,
            counted=_COUNTED[name],
            held=int(name in outline.held_gates or (name == "initial" and outline.is_stationary)),
        )
        return self._add(_choice(term, n_predictors is not None))


structure_of = functools.lru_cache(maxsize=256)(Structure)


class Ellipses(NamedTuple):
    """Views of an elliptical term's units, which start with (runs, classes)."""

    coefficients: np.ndarray  # (1 + P, D), about the predictors' centres
    covariances: np.ndarray
    log_df: np.ndarray
    floors: np.ndarray

    @classmethod
    def of(cls, term: Term, points: np.ndarray) -> "Ellipses":
        units, n = term.units(points)[:, :, 0], term.width
        matrices = units[..., : term.first_centre - 1].reshape(*units.shape[:2], -1, n)
        log_df = units[..., term.first_centre - 1]
        return cls(matrices[..., :-n, :], matrices[..., -n:, :], log_df, units[..., -n:])


def _bits(flags: Iterable[bool]) -> int:
    return sum(flag << i for i, flag in enumerate(flags))


def _even(count: int) -> int:
    """Kernels read prepared numbers in pairs."""
    return count + count % 2


def _directions(term: Term) -> int:
    """In how many a unit can move."""
    if term.form == Form.ELLIPTICAL:
        n = term.width
        sizes = {Held.LOCATION: (1 + term.n_predictors) * n, Held.COVARIANCE: n * (n + 1) // 2}
        return sum(size for bit, size in (sizes | {Held.DF: 1}).items() if not term.held & bit)
    if term.form == Form.CHOICE and term.held:
        return 0
    return term.width if term.solver == Solver.COUNTS else term.n_coordinates


def _with_coordinates(term: Term, n_unfitted: int) -> Term:
    n = term.n_coordinates
    return term._replace(
        first_centre=n + n_unfitted,
        unit_size=n + n_unfitted + term.n_predictors + 1,
        unit_sums=n and n * (n + 2) + 2,
    )


def _choice(term: Term, has_logits: bool) -> Term:
    term, n = term._replace(form=Form.CHOICE), term.width
    if has_logits and n > 1:
        return _with_coordinates(term._replace(n_local=n - 1, n_linear=n - 1, logit_links=1), 0)
    return term._replace(solver=Solver.COUNTS, n_predictors=0, unit_size=2 * n, unit_sums=n)


def _elliptical(outline: Outline, column: Column, term: Term) -> Term:
    n, rows = column.size, 1 + term.n_predictors
    names = outline.linked(column), column.matrix_name, "df"
    volumes, shapes, orientations = eigenmodels.letters(outline.covariance_type).encode()
    return term._replace(
        form=Form.ELLIPTICAL,
        pooling=getattr(Pooling, outline.covariance_type.upper(), Pooling.EIGENMODEL),
        volumes=volumes,
        shapes=shapes,
        orientations=orientations,
        held=_bits(name in column.held for name in names) | Held.DF * (not column.is_heavy),
        is_heavy=column.is_heavy,
        first_centre=(rows + n) * n + 1,
        unit_size=(rows + n) * n + rows + n,
        unit_sums=(rows + n) ** 2 + 4,
        unit_prepared=_even(2 * _even(n * n) + 3 * (n + 1) + 2),
    )


def _solver(outline: Outline, column: Column) -> int:
    """A closed form is for the class itself, since a subclass may have another density."""
    name = vars(column.kinds[0]).get("_closed_form", "")
    fits = name == "normal" or not (
        outline.n_predictors or (name == "share" and outline.has_offset)
    )
    return getattr(Solver, name.upper()) if name and fits else Solver.NEWTON


def _require_limits(outline: Outline) -> None:
    column = outline.columns[0]
    sizes = (
        (f"columns under {column}", column.size * column.is_elliptical, MOST_DIMS),
        (
            "predictors",
            max(outline.n_predictors or 0, outline.n_gate_predictors or 0),
            MOST_PREDICTORS,
        ),
        ("states", outline.n_classes * outline.is_chain, MOST_STATES),
    )
    for what, count, most in sizes:
        if count > most:
            raise ValueError(
                f"This model has {count} {what}; with these options the most is {most}."
            )
    eigenmodels.checked(outline.covariance_type)
