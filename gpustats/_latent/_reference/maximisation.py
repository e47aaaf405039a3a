"""The M-step, unit by unit."""

import numpy as np

from gpustats._latent import eigenmodels, priors, stationary
from gpustats._latent.newton import Factors, Quadratic
from gpustats._latent.records import LEAST_COUNT, ROUNDING, STEEPEST_FALL, Form, Held, Solver, Term
from gpustats._latent.structure import Ellipses, Structure
from gpustats.distributions._gaussian import factors


@np.errstate(all="ignore")
def complete(
    structure: Structure, prior: priors.ImaginaryRows | None, points: np.ndarray, sums: np.ndarray
) -> np.ndarray:
    """The data's sums, with those of a stationary start and of the prior. A GPU adds in place."""
    sums = sums.copy()
    stationary.add_openings(structure, points, sums)
    if prior is not None:
        priors.add(prior, structure, points, sums)
    return sums


@np.errstate(all="ignore")
def maximise(structure: Structure, points: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """The points that follow. A GPU may overwrite the sums."""
    points = points.copy()
    for term in structure.free_terms:
        units, own = term.units(points), term.sums(sums)
        if term.form == Form.ELLIPTICAL:
            _maximise_ellipses(structure, term, Ellipses.of(term, points), own[:, :, 0])
        elif term.solver == Solver.COUNTS:
            set_probabilities(units, proportions(units, own))
        else:
            units[..., : term.n_coordinates] += _step(Quadratic(term, own, units[..., -1]), units)
    stationary.settle(structure, points)
    return points


def proportions(units: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A choice's next probabilities. Zeros stay zero."""
    old = units[..., counts.shape[-1] :]
    counts = np.where(old > 0, np.maximum(counts, 0), 0)
    totals = counts.sum(axis=-1, keepdims=True)
    return np.where(totals > LEAST_COUNT, counts / totals, old)


def set_probabilities(units: np.ndarray, amounts: np.ndarray) -> None:
    shares = amounts / amounts.sum(axis=-1, keepdims=True)
    units[...] = np.concatenate([np.log(shares), shares], axis=-1)


def _log_ratio(rise: np.ndarray) -> np.ndarray:
    return np.log1p(np.maximum(rise, STEEPEST_FALL - 1))


def _step(found: Quadratic, units: np.ndarray) -> np.ndarray:
    """Each closed form is the exact maximum, written with the slope and the curvature."""
    solver, count = found.term.solver, found.count[..., None]
    if solver == Solver.NEWTON:
        return found.damped_step()
    step = found.along(found.amounts())
    if solver == Solver.RATE:
        return _log_ratio(step)
    if solver == Solver.SHARE:
        p, q = 1 / (1 + np.exp(-units[..., :1])), 1 / (1 + np.exp(units[..., :1]))
        return _log_ratio(step * q) - _log_ratio(-step * p)
    explained = (step * found.slopes)[..., :-1].sum(axis=-1, keepdims=True)
    last = _log_ratio((found.slopes[..., -1:] - explained) / count) / (1 + (solver != Solver.MEAN))
    step[..., -1:] = np.where(found.moves[..., -1:], last, 0)
    return step


class Moments:
    """The sums of an elliptical term's units, (runs, classes, ...)."""

    def __init__(self, term: Term, sums: np.ndarray) -> None:
        rows = 1 + term.n_predictors
        products = term.products(sums)
        self.count, self.squares = sums[..., -4], products[..., rows:, rows:]
        self.design = Factors.of(products[..., :rows, :rows])
        self.pulls = self.design.forward(products[..., :rows, rows:])
        self.is_used = self.count > LEAST_COUNT


def _maximise_ellipses(structure: Structure, term: Term, own: Ellipses, sums: np.ndarray) -> None:
    found = Moments(term, sums)
    scatter, is_used = found.squares, found.is_used[..., None, None]
    if not term.held & Held.LOCATION:
        amounts = np.where(is_used, found.design.divided(found.pulls), 0)
        own.coefficients[...] += found.design.backward(amounts)
        explained = found.pulls.mT @ amounts
        scatter = scatter - (explained + explained.mT) / 2 * (1 - ROUNDING * np.eye(term.width))
    if not term.held & Held.COVARIANCE:
        spreads = scatter / found.count[..., None, None] + own.floors[..., None] * np.eye(
            term.width
        )
        spreads, counts = np.where(is_used, spreads, own.covariances), found.count.clip(LEAST_COUNT)
        kind = structure.outline.covariance_type
        own.covariances[...] = eigenmodels.likeliest(kind, spreads, counts, own.covariances)
    if not term.held & Held.DF:
        own.log_df[...] += Quadratic.of_degrees(sums).damped_step()[..., 0]


def is_on_floor(own: Ellipses) -> np.ndarray:
    """Which covariances are mostly their floor in some direction."""
    excess = own.covariances - 2 * own.floors[..., None] * np.eye(own.floors.shape[-1])
    return np.isnan(factors.cholesky(excess)[..., 0, 0]) & ~np.isnan(own.covariances[..., 0, 0])
