"""Finding the value to blame when a likelihood is not finite."""

import functools

import numpy as np

from gpustats._latent.outline import Column
from gpustats._latent.records import Form, Term
from gpustats._latent.rows import Rows
from gpustats._latent.structure import Structure
from gpustats._runtime.tables import pick
from gpustats.distributions import Beta, ZeroInflated


@np.errstate(all="ignore")
def refuse(
    rows: Rows,
    spans: np.ndarray,
    structure: Structure,
    points: np.ndarray,
    suspects: np.ndarray,
    fits: bool = True,
) -> None:
    """Examines the rows of the points in `suspects`. Only a fit refuses an impossible value."""
    if suspects.any():
        spans = pick(spans, suspects[spans["point"]])
        rows.screen(spans, functools.partial(_examine, rows, spans, structure, points, fits))


def _examine(
    rows: Rows,
    spans: np.ndarray,
    structure: Structure,
    points: np.ndarray,
    fits: bool,
    owners: np.ndarray,
    numbers: np.ndarray,
    x: np.ndarray,
    beside: dict[str, np.ndarray],
) -> None:
    for term in structure.of_columns:
        column = structure.outline.columns[term.first_column]
        if term.form == Form.FORMULA and term.width > 1:
            remedy = f"{column} takes a row whole or not at all, so make all of it missing."
            rows.reject(rows.name, np.isnan(x) & ~np.isnan(x).all(axis=0), numbers, x, remedy)
        elif fits and term.form != Form.ELLIPTICAL:
            own = slice(term.first_column, term.first_column + term.n_columns)
            bad = np.zeros(x.shape, bool)
            trials = beside.get("trials", x[:1])
            units = term.units(points)[spans["point"][owners]]
            bad[own] = ~_is_possible(
                structure, term, units, x[own], trials[own] if len(trials) > 1 else trials
            )
            bad &= ~np.isnan(x)
            if bad.any():
                rows.reject(rows.name, bad, numbers, x, _remedy(column, x.T[bad.T][0]))


def _is_possible(
    structure: Structure, term: Term, units: np.ndarray, x: np.ndarray, trials: np.ndarray
) -> np.ndarray:
    """Under any class, for (columns, rows) values and each row's units."""
    if term.form == Form.CHOICE:
        return (x >= 0) & (x < term.width) & (x % 1 == 0)
    formula, shape = structure.formulas[term.number], (term.n_classes, *x.shape)
    inputs = {"unit": units.transpose(3, 1, 2, 0), "x": x[None], "trials": trials, "rise": 0.0}
    (found,) = formula.evaluate((formula.is_possible,), inputs, shape)
    return np.logical_or.reduce(np.broadcast_to(found, shape))


def _remedy(column: Column, value: float) -> str:
    problem = f"no parameters of {column} could give that."
    if value == 0 and ZeroInflated not in column.kinds and not column.is_categorical:
        return (
            f"{problem} If zeros are real, use ZeroInflated.given({column}); if not, make them NaN."
        )
    if issubclass(column.kinds[-1], Beta):
        return f"{problem} Its values lie strictly between 0 and 1."
    kind = (
        "Its values are whole numbers from 0, and no more than any trials. "
        * column.kinds[-1].is_discrete
    )
    return f"{problem} {kind}Correct it, make it NaN, or choose a distribution that allows it."
