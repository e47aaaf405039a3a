"""Changes to a point that EM would not make: away from a boundary, or onto a constraint."""

from collections.abc import Iterator

import numpy as np

from gpustats._latent import eigenmodels, stationary
from gpustats._latent._reference.maximisation import proportions, set_probabilities
from gpustats._latent.newton import Quadratic
from gpustats._latent.records import Form, Held, Solver, Term
from gpustats._latent.structure import Ellipses, Structure

_AWAKE = 0.02  # a probability, or a row's information by a log or a logit
_ASLEEP = 1e-4


def constrain(structure: Structure, points: np.ndarray) -> None:
    """Makes them models of the outline."""
    if (term := structure.terms[0]).form == Form.ELLIPTICAL and not term.held & Held.COVARIANCE:
        own, kind = Ellipses.of(term, points).covariances, structure.outline.covariance_type
        own[...] = eigenmodels.likeliest(kind, own, np.ones(own.shape[:2]), own)
    stationary.settle(structure, points)


def _linked(
    structure: Structure, points: np.ndarray, sums: np.ndarray, first: np.ndarray
) -> Iterator[tuple[Quadratic, np.ndarray, np.ndarray]]:
    """The sums of each term that has logs or logits, with its coordinates and those of `first`."""
    for term in structure.free_terms:
        if term.is_newton:
            own, home = (term.units(each)[..., : term.n_coordinates] for each in (points, first))
            yield Quadratic(term, term.sums(sums)), own, home
        elif not term.held & Held.DF and term.is_heavy:
            own, home = (Ellipses.of(term, each).log_df[..., None] for each in (points, first))
            yield Quadratic.of_degrees(term.sums(sums)[:, :, 0]), own, home


def _information(found: Quadratic) -> np.ndarray:
    """One row's, by each coordinate's local. It is infinite for a local with no log or logit."""
    term = found.term
    own = (
        found.factors.pivots[..., np.searchsorted(term.locals, term.locals)]
        / found.count[..., None]
    )
    return np.where(
        term.has((term.log_links | term.logit_links) & ~term.held), np.nan_to_num(own), np.inf
    )


def _choices(structure: Structure) -> list[Term]:
    return [term for term in structure.free_terms if term.solver == Solver.COUNTS]


def woken(
    structure: Structure, points: np.ndarray, sums: np.ndarray, first: np.ndarray
) -> np.ndarray:
    """With whatever has run towards a boundary brought back towards `first`, whose zeros stay."""
    points = points.copy()
    for found, own, home in _linked(structure, points, sums, first):
        term, away = found.term, np.nan_to_num(own - home, posinf=0, neginf=0)
        # Information falls as exp(-distance), so this much of the distance restores it.
        excess = np.log(_AWAKE / _information(found)).clip(0)
        distance = abs(away[..., np.searchsorted(term.locals, term.locals)])
        own -= np.where(excess > 0, np.fmin(excess / distance, 1), 0) * away
    for term in _choices(structure):
        units = term.units(points)
        least = _AWAKE / term.width * (term.units(first)[..., term.width :] > 0)
        set_probabilities(units, np.maximum(units[..., term.width :], least))
    stationary.settle(structure, points)
    return points


def would_wake(
    structure: Structure, points: np.ndarray, sums: np.ndarray, first: np.ndarray
) -> np.ndarray:
    """Which points would leave a boundary that they are too near for the slope to show."""
    marks = [np.zeros(len(points), bool)]
    for found, own, home in _linked(structure, points, sums, first):
        inwards = np.sign(home - own) * found.pulls > _ASLEEP * found.factors.pivots
        marks.append(inwards & (_information(found) < _ASLEEP))
    for term in _choices(structure):
        units = term.units(points)
        old = units[..., term.width :]
        marks.append((old < _ASLEEP) & (proportions(units, term.sums(sums)) > (1 + _ASLEEP) * old))
    return np.any([own.reshape(len(points), -1).any(axis=1) for own in marks], axis=0)
