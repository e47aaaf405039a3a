"""Local coordinates about a point, in which the M-step is the gradient over a diagonal information.

They are those of `_fitting.coordinates`. A unit with curvatures has the directions that make those
independent, and measures each in the deviations of one row.
"""

from collections.abc import Iterator

import numpy as np

from gpustats._fitting import coordinates
from gpustats._fitting.coordinates import Part, Reader
from gpustats._latent import eigenmodels, stationary
from gpustats._latent._reference.maximisation import Moments, proportions, set_probabilities
from gpustats._latent.newton import Quadratic
from gpustats._latent.records import LEAST_COUNT, Form, Held, Pooling, Solver, Term
from gpustats._latent.structure import Ellipses, Structure
from gpustats.distributions._gaussian import factors

# Under a constraint, a small part of the M-step for the covariances points along the gradient.
NUDGE = 1e-3


def directions(structure: Structure, points: np.ndarray, sums: np.ndarray) -> Part:
    """The direction and the information, (runs, coordinates)."""
    parts: list[Part] = [(np.zeros((len(points), 1)), np.zeros(1))]  # All may be held.
    for term in structure.free_terms:
        units, own = term.units(points), term.sums(sums)
        if term.form == Form.ELLIPTICAL:
            parts += _of_ellipses(structure, term, Ellipses.of(term, points), own[:, :, 0])
        elif term.solver == Solver.COUNTS:
            totals = own.sum(axis=-1, keepdims=True).clip(0)
            parts.append(
                coordinates.rate_step(units[..., term.width :], proportions(units, own), totals)
            )
        else:
            parts.append(_of_quadratic(Quadratic(term, own, units[..., -1])))
    return coordinates.joined(parts)


def moved(
    structure: Structure, points: np.ndarray, sums: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    points, reader = points.copy(), Reader(steps[:, 1:])
    for term in structure.free_terms:
        units, own = term.units(points), term.sums(sums)
        if term.form == Form.ELLIPTICAL:
            _move_ellipses(structure, term, Ellipses.of(term, points), own[:, :, 0], reader)
        elif term.solver == Solver.COUNTS:
            set_probabilities(units, coordinates.moved_rates(units[..., term.width :], reader))
        else:
            units[..., : term.n_coordinates] += _step(Quadratic(term, own, units[..., -1]), reader)
    stationary.settle(structure, points)
    return points


def _of_quadratic(found: Quadratic) -> Part:
    return found.whitened(), np.where(found.moves, found.count[..., None], 0)


def _step(found: Quadratic, reader: Reader) -> np.ndarray:
    """A coordinate with no information can be moved too, so that standard errors can tell."""
    steps = np.where(found.term.has(found.term.held), 0, reader.take(found.pulls.shape))
    scales = np.where(
        found.moves, np.sqrt(found.count[..., None]) / np.sqrt(found.factors.pivots), 1
    )
    return found.shortened(steps * scales)


def _of_ellipses(
    structure: Structure, term: Term, own: Ellipses, sums: np.ndarray
) -> Iterator[Part]:
    found, identity = Moments(term, sums), np.eye(term.width)
    whiteners, counts = factors.whitener(factors.cholesky(own.covariances)), found.count[..., None]
    if not term.held & Held.LOCATION:
        moves = ((found.design.pivots > 0) & found.is_used[..., None])[..., None]
        roots = (np.sqrt(found.design.pivots) * np.sqrt(counts))[..., None]
        yield np.where(moves, found.pulls @ whiteners.mT / roots, 0), moves * counts[..., None]
    if not term.held & Held.COVARIANCE:
        spreads = found.squares / counts[..., None] + own.floors[..., None] * identity
        rise = np.where(found.is_used[..., None, None], spreads - own.covariances, 0)
        if term.pooling != Pooling.FULL:
            rise = (
                _constrained(structure, own, own.covariances + NUDGE * rise, found)
                - own.covariances
            ) / NUDGE
        lower = np.tri(term.width, dtype=bool)
        yield (whiteners @ rise @ whiteners.mT)[..., lower], counts * (1 - identity[lower] / 2)
    if not term.held & Held.DF:
        yield _of_quadratic(Quadratic.of_degrees(sums))


def _constrained(
    structure: Structure, own: Ellipses, spreads: np.ndarray, found: Moments
) -> np.ndarray:
    kind, counts = structure.outline.covariance_type, found.count.clip(LEAST_COUNT)
    return eigenmodels.likeliest(kind, spreads, counts, own.covariances)


def _move_ellipses(
    structure: Structure, term: Term, own: Ellipses, sums: np.ndarray, reader: Reader
) -> None:
    found, roots, n = Moments(term, sums), factors.cholesky(own.covariances), term.width
    if not term.held & Held.LOCATION:
        pivots = found.design.pivots
        scales = np.where(pivots > 0, np.sqrt(found.count[..., None]) / np.sqrt(pivots), 1)
        steps = reader.take(own.coefficients.shape) * scales[..., None]
        own.coefficients[...] += found.design.backward(steps @ roots.mT)
    if not term.held & Held.COVARIANCE:
        triangles = np.zeros(roots.shape)
        triangles[..., np.tri(n, dtype=bool)] = reader.take((*roots.shape[:2], n * (n + 1) // 2))
        diagonals = np.einsum("...ii->...i", triangles)
        diagonals[...] = np.exp(diagonals / 2)
        roots = roots @ triangles
        own.covariances[...] = _constrained(structure, own, roots @ roots.mT, found)
    if not term.held & Held.DF:
        own.log_df[...] += _step(Quadratic.of_degrees(sums), reader)[..., 0]
