"""What is amiss with a point: classes that have collapsed, and coefficients that mean nothing."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpustats._fitting import racing
from gpustats._latent._reference.maximisation import Moments, is_on_floor
from gpustats._latent.newton import Quadratic
from gpustats._latent.records import Form, Held, Solver, Term
from gpustats._latent.sample import Sample
from gpustats._latent.structure import Ellipses, Structure
from gpustats.distributions._gaussian import factors

# With less information than this from all the rows, a logarithm or a logit is on its way to
# infinity.
LEAST_INFORMATION = 0.02


class Marks(NamedTuple):
    counts: np.ndarray  # (runs, classes), in rows
    collapsed: np.ndarray  # likewise
    coincident: np.ndarray
    collinear: np.ndarray  # (runs,)
    separated: np.ndarray


def _heights(
    structure: Structure, points: np.ndarray, sums: np.ndarray, row: np.ndarray
) -> Iterator[tuple[np.ndarray, ...]]:
    """The arguments of `racing.discount`, for each column that has a density."""
    for term in structure.free_terms:
        own = term.sums(sums)
        if term.form == Form.ELLIPTICAL and not term.held & Held.COVARIANCE:
            ellipses, rows = Ellipses.of(term, points), own[:, :, 0, -4] / row[:, None]
            heights = -np.log(factors.diagonal(factors.cholesky(ellipses.covariances))).sum(axis=-1)
            yield rows, heights, rows < 1.5 + term.width + term.n_predictors, is_on_floor(ellipses)
        elif term.form == Form.FORMULA and not structure.formulas[term.number].is_discrete:
            rows = own[..., -2] / row[:, None, None]
            heights = np.nan_to_num(own[..., -1] / own[..., -2])
            is_high = (heights > term.units(points)[..., -1]) & (rows > 0)
            is_lone = (rows < 0.5 + term.n_linear * term.n_predictors + 1) & (
                heights > heights.min(axis=1, keepdims=True) + 10
            )
            for j in range(term.n_columns):
                thin = rows[..., j] < 0.5 + term.n_coordinates
                yield rows[..., j], heights[..., j], thin, (is_high | is_lone)[..., j]


def discount(
    structure: Structure, points: np.ndarray, sums: np.ndarray, row: np.ndarray
) -> np.ndarray:
    """The nats, in rows' worth, by which each likelihood is an artefact."""
    each = (racing.discount(*own) for own in _heights(structure, points, sums, row))
    return sum(each, np.zeros(len(points)))


def class_counts(structure: Structure, sums: np.ndarray) -> np.ndarray:
    """(runs, classes): the most weight that any of a class's columns has."""
    found = np.zeros((len(sums), structure.outline.n_classes))
    for term in structure.of_columns:
        own = term.sums(sums)
        if term.solver == Solver.COUNTS:
            found = np.maximum(found, own.sum(axis=-1).max(axis=2))
        elif term.unit_sums:
            found = np.maximum(
                found, own[..., -4 if term.form == Form.ELLIPTICAL else -2].max(axis=2)
            )
    return found if any(term.unit_sums for term in structure.of_columns) else found + np.inf


def information(term: Term, found: Quadratic, sample: Sample, row: np.ndarray) -> np.ndarray:
    """That of all the rows by each coordinate, with the predictors made independent and standard.

    It is infinite unless the coordinate is of a log or a logit, and has predictors that vary.
    """
    spreads = np.ones((len(row), term.n_coordinates))
    if term.n_predictors:
        own = np.tile(sample.design_factors(term).pivots, term.n_linear)
        spreads[:, : own.shape[1]] = own
    own = found.factors.pivots / (spreads * row[:, None])[:, None, None]
    counts = term.has((term.log_links | term.logit_links) & ~term.held) & (
        spreads[:, None, None] > 0
    )
    return np.where(counts, own, np.inf)


def _lost_pivots(structure: Structure, sums: np.ndarray) -> Iterator[tuple[Term, np.ndarray]]:
    """Each regression, and the coefficients (runs, 1 + P) on which no class has information."""
    for term in structure.free_terms:
        if term.n_predictors and not term.held & Held.LOCATION:
            if term.form == Form.ELLIPTICAL:
                pivots = Moments(term, term.sums(sums)[:, :, 0]).design.pivots[:, :, None]
            else:
                pivots = Quadratic(term, term.sums(sums)).factors.pivots[
                    ..., : 1 + term.n_predictors
                ]
            yield term, (pivots == 0).all(axis=(1, 2))


def aliased(structure: Structure, sums: np.ndarray) -> np.ndarray:
    """Which runs have a slope that no M-step moves."""
    found = np.zeros(len(sums), bool)
    for _, own in _lost_pivots(structure, sums):
        found |= own.any(axis=1)
    return found


def of(
    structure: Structure, points: np.ndarray, sums: np.ndarray, sample: Sample, row: np.ndarray
) -> Marks:
    """Of one point for each of the sample's members."""
    counts = class_counts(structure, sums) / row[:, None]
    collapsed = np.zeros(counts.shape, bool)
    (collinear, separated) = np.zeros((2, len(points)), bool)
    for own in _heights(structure, points, sums, row):
        collapsed |= own[3]
    for term, is_lost in _lost_pivots(structure, sums):
        if term.form != Form.ELLIPTICAL:
            found, n = Quadratic(term, term.sums(sums)), term.n_linear * (1 + term.n_predictors)
            is_weak = information(term, found, sample, row)[..., :n] < LEAST_INFORMATION
            separated |= (is_weak.any(axis=-1) & (found.count > row[:, None, None])).any(
                axis=(1, 2)
            )
        # A sample can miss a rare dummy, and separation can hide a predictor, so both must agree.
        collinear |= ((sample.design_factors(term).pivots == 0) & is_lost).any(axis=1)
    return Marks(counts, collapsed, _coincident(structure, points, sums), collinear, separated)


def _coincident(structure: Structure, points: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """The classes that are another's to a hundredth of a deviation."""
    n = structure.outline.n_classes
    is_near = ~np.eye(n, dtype=bool) & np.ones((len(points), 1, 1), bool)
    for term in structure.of_columns:
        units = term.units(points)
        if term.form == Form.ELLIPTICAL:
            own = Ellipses.of(term, points)
            spreads = np.sqrt(factors.diagonal(own.covariances))[:, :, None]
            parts = [(own.coefficients, 1 / spreads), (own.covariances, 1 / (spreads * spreads.mT))]
        elif term.solver == Solver.COUNTS:
            parts = [(2 * np.sqrt(units[..., term.width :]), np.ones(units[..., :1].shape))]
        elif term.is_newton:
            found = Quadratic(term, term.sums(sums))
            parts = [
                (
                    units[..., : term.n_coordinates],
                    np.sqrt(abs(found.diagonal) / found.count[..., None]),
                )
            ]
        else:
            continue
        for values, scales in parts:
            for k in range(n):
                gaps = abs(values - values[:, k, None]) * np.maximum(scales, scales[:, k, None])
                is_near[:, k] &= (np.nan_to_num(gaps) < 0.01).all(axis=(2, 3))
    return np.logical_or.reduce(is_near, axis=2)
