"""Between a model's parameters by name and its point, and from sums to the gradient by name."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpustats._latent.outline import BACKGROUND, Outline, Values
from gpustats._latent.records import Counted, Form, Solver, Term
from gpustats._latent.structure import Ellipses, Structure
from gpustats.distributions import VonMises
from gpustats.distributions._gaussian import factors
from gpustats.distributions.regression import INVERSE_LINKS, LINKS

DEFAULT_FLOOR = 1e-12  # of a variance


class Frame(NamedTuple):
    """What a fit knows of each member's data, by the columns of its table."""

    centres: np.ndarray  # Coefficients are fitted about them, so that years are good predictors.
    floors: np.ndarray  # for the diagonal of a covariance
    ceilings: np.ndarray  # A mean log density above this has collapsed.


def pack(structure: Structure, values: Values, frame: Frame | None = None) -> np.ndarray:
    """(members, size), from a flat batch."""
    points = np.zeros((len(values[structure.outline.gates[0]]), structure.size))
    with np.errstate(all="ignore"):
        for term, j, own in _each(structure, values):
            units = term.units(points)[:, :, j]
            if frame is not None:
                last = term.first_predictor + term.n_predictors
                term.centres(units)[...] = frame.centres[:, None, term.first_predictor : last]
            if term.form == Form.ELLIPTICAL:
                _pack_ellipses(term, Ellipses.of(term, points), own, frame)
            elif term.form == Form.CHOICE:
                _pack_choice(term, units, own[0])
            else:
                _pack_formula(structure, term, units, own)
            if term.is_newton:
                column = term.first_column + j
                is_dense = (
                    term.form == Form.FORMULA and not structure.formulas[term.number].is_discrete
                )
                is_capped = frame is not None and is_dense and term.width == 1
                units[..., -1] = frame.ceilings[:, column, None] if frame and is_capped else np.inf
        _shift_intercepts(structure, points, 1)
    return points


def unpack(structure: Structure, points: np.ndarray) -> Values:
    values, points = structure.outline.blank(len(points)), points.copy()
    with np.errstate(all="ignore"):
        _shift_intercepts(structure, points, -1)
        for term, j, own in _each(structure, values):
            units = term.units(points)[:, :, j]
            if term.form == Form.ELLIPTICAL:
                found = Ellipses.of(term, points)
                _fill(own, found.coefficients, found.covariances, np.exp(found.log_df))
            elif term.form == Form.FORMULA:
                for place, view, link in _entries(structure, term, own):
                    view[...] = INVERSE_LINKS[link](units[..., place])
            elif term.solver != Solver.COUNTS:
                own[0][...] = _with_references(term, units[..., : term.n_coordinates])
            elif own[0].ndim == 3:  # Else they are the logits of a lone category.
                own[0][...] = units[..., term.width :]
    return values


def tidied(outline: Outline, values: Values, before: Values) -> Values:
    """With angles from -pi to pi, and what is held as it was `before`, to the last bit."""
    for number, column in enumerate(outline.columns):
        old = outline.of_column(before, number)
        for name, view in outline.of_column(values, number).items():
            if name in column.held:
                view[...] = old[name]
            elif column.kinds == (VonMises,) and name == outline.linked(column):
                angles = view[..., 0] if outline.is_regression else view
                angles -= 2 * np.pi * np.rint(angles / (2 * np.pi))
    return values


def gradient(structure: Structure, values: Values, points: np.ndarray, sums: np.ndarray) -> Values:
    """At some values, whose points have no frame. That by probabilities is by their logits."""
    found = {}
    for name, (places, is_log, is_logit) in _slopes_among_sums(structure).items():
        found[name], own = sums.take(places, axis=1), values[name]
        if name in structure.outline.shares:
            counts = np.where(places > 0, found[name], 0)
            found[name] = counts - counts.sum(axis=-1, keepdims=True) * own
            continue
        found[name] = np.where(
            places > 0,
            found[name] / np.where(is_log, own, np.where(is_logit, own * (1 - own), 1)),
            0,
        )
    if (term := structure.terms[0]).form == Form.ELLIPTICAL:
        views = next(_each(structure, found))[2]
        _fill(
            views, *_elliptical_gradient(term, Ellipses.of(term, points), term.sums(sums)[:, :, 0])
        )
    return found


@functools.lru_cache(maxsize=256)
def _slopes_among_sums(structure: Structure) -> dict[str, tuple[np.ndarray, ...]]:
    """The place of each entry's slope or count, or 0, and whether it is by a log or a logit."""
    places, links = structure.outline.blank(1), structure.outline.blank(1)
    for (term, j, own), (_, _, marks) in zip(
        _each(structure, places), _each(structure, links), strict=True
    ):
        found, n = term.sums(np.arange(structure.n_sums)[None])[:, :, j], term.n_coordinates
        slopes = found[..., n : n * (n + 2) : n + 2]
        if term.form == Form.FORMULA:
            each = zip(
                _entries(structure, term, own), _entries(structure, term, marks), strict=True
            )
            for (place, view, link), (_, mark, _) in itertools.islice(each, n):
                view[...], mark[...] = slopes[..., place], [*LINKS].index(link)
        elif term.is_newton:
            own[0][...] = _with_references(term, slopes)
        elif term.form == Form.CHOICE and own[0].ndim == 3:
            own[0][...] = found
    return {
        name: (own[0].astype(int), links[name] == 1, links[name] == 2)
        for name, own in places.items()
    }


def _each(structure: Structure, values: Values) -> Iterator[tuple[Term, int, list[np.ndarray]]]:
    """Each column of each term, with views of its parameters that start with (members, units)."""
    outline = structure.outline
    for term in structure.of_columns:
        for j in range(term.n_columns):
            own = outline.of_column(values, term.first_column + j)
            if term.form == Form.FORMULA:
                names = [
                    *dict.fromkeys(name for name, _ in structure.formulas[term.number].entries)
                ]
            else:
                names = sorted(own, key=lambda name: name == "df")
            yield term, j, [own[name] for name in names]
    for j in range(outline.n_dims * outline.has_background):
        yield structure.emissions[-1], j, [values[name][:, None, j] for name in BACKGROUND]
    for name, term in structure.gates.items():
        gate = values[name]
        yield term, 0, [np.moveaxis(gate, -2, 1) if name == "transition" else gate[:, None]]


def _fill(views: list[np.ndarray], *arrays: np.ndarray) -> None:
    for view, array in zip(views, arrays, strict=False):
        view[...] = array.reshape(view.shape)


def _entries(
    structure: Structure, term: Term, own: list[np.ndarray]
) -> Iterator[tuple[int, np.ndarray, str]]:
    """Each number of a formula's unit by its place, with a view of it and the link to there."""
    views = [array[:, :, *index] for array in own for index in np.ndindex(array.shape[2:])]
    links = [*structure.formulas[term.number].links]
    if structure.outline.is_regression and links:
        links[:1] = ["identity"] * (1 + term.n_predictors)
    for place, view in enumerate(views):
        yield place, view, links[place] if place < len(links) else "identity"


def _pack_formula(
    structure: Structure, term: Term, units: np.ndarray, own: list[np.ndarray]
) -> None:
    for place, view, link in _entries(structure, term, own):
        units[..., place] = LINKS[link](view)


def _references(term: Term) -> np.ndarray:
    """(units, categories): which one has logits of zero."""
    own = np.arange(term.n_classes) * (term.counted == Counted.MOVES)
    return own[:, None] == np.arange(term.width)


def _pack_choice(term: Term, units: np.ndarray, own: np.ndarray) -> None:
    if term.solver == Solver.COUNTS:
        probabilities = own if own.ndim == 3 else 1 + 0 * own[:, :, 0]
        units[..., term.width :] = probabilities / probabilities.sum(axis=-1, keepdims=True)
        units[..., : term.width] = np.log(units[..., term.width :])
        return
    logits, references = own.mT, _references(term)
    logits = logits - logits[:, references][:, :, None]
    _fill([units[..., : term.n_coordinates]], logits[:, ~references])


def _with_references(term: Term, coordinates: np.ndarray) -> np.ndarray:
    """(members, units, 1 + P, categories)."""
    count, rows = len(coordinates), 1 + term.n_predictors
    logits = np.zeros((count, term.n_classes, term.width, rows))
    logits[:, ~_references(term)] = coordinates.reshape(count, term.n_classes * term.n_local, rows)
    return logits.mT


def _pack_ellipses(term: Term, into: Ellipses, own: list[np.ndarray], frame: Frame | None) -> None:
    _fill([*into[:3]], *own[:2], *map(np.log, own[2:]))
    floors = DEFAULT_FLOOR * factors.diagonal(own[1]) if frame is None else frame.floors[:, None]
    into.floors[...] = floors[..., : term.width]


def _shift_intercepts(structure: Structure, points: np.ndarray, sign: int) -> None:
    """From predictors of zero to their centres, or back."""
    for term in structure.terms:
        if term.n_predictors:
            units, rows = term.units(points), 1 + term.n_predictors
            if term.form == Form.ELLIPTICAL:
                linear = Ellipses.of(term, points).coefficients.mT[:, :, None]
            else:
                linear = units[..., : term.n_linear * rows]
                linear = linear.reshape(*units.shape[:3], term.n_linear, rows)
            linear[..., 0] += sign * np.vecdot(linear[..., 1:], term.centres(units)[..., None, :])


def _elliptical_gradient(term: Term, own: Ellipses, sums: np.ndarray) -> tuple[np.ndarray, ...]:
    rows = 1 + term.n_predictors
    products = term.products(sums)
    whiteners = factors.whitener(factors.cholesky(own.covariances))
    precisions = whiteners.mT @ whiteners
    outer = precisions @ products[..., rows:, rows:] @ precisions
    return (
        products[..., :rows, rows:] @ precisions,
        (outer - sums[..., -4, None, None] * precisions) / 2,
        sums[..., -2] / np.exp(own.log_df),
    )
