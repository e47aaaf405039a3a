"""A first model, in which every class is a rough fit to all of a member's rows.

A formula's parameters are chosen among a few numbers that the data suggests. So a user's class
needs to say nothing of how to start.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from gpustats._latent._reference.maximisation import set_probabilities
from gpustats._latent.records import Form, Held, Solver, Term
from gpustats._latent.sample import Sample
from gpustats._latent.structure import Ellipses, Structure

_ROWS = 24
_USUAL_SHAPE = 8.0  # such as the degrees of freedom
_ONE = 1  # its place among a positive parameter's candidates. Those after it have units.
_NEARLY_AS_GOOD = 0.15  # nats a row, by which an earlier candidate may lose


def fill(structure: Structure, points: np.ndarray, sample: Sample) -> None:
    """Sets all that is not held, in a point for each member."""
    for term in structure.terms:
        if term.form == Form.ELLIPTICAL:
            own, n = Ellipses.of(term, points), term.width
            if not term.held & Held.LOCATION:
                own.coefficients[:, :, 0] = sample.medians[:n].T[:, None]
            if not term.held & Held.COVARIANCE:
                own.covariances[...] = sample.variances.T[:, None, None] * np.eye(n)
            if term.is_heavy and not term.held & Held.DF:
                own.log_df[...] = np.log(_USUAL_SHAPE)
        elif term.solver == Solver.COUNTS and not (term.held and term in structure.of_columns):
            set_probabilities(term.units(points), np.ones(term.width))
        elif term.form == Form.FORMULA and term.n_local:
            _search(structure, term, term.units(points), sample)


def _search(structure: Structure, term: Term, units: np.ndarray, sample: Sample) -> None:
    formula, first = structure.formulas[term.number], term.first_column
    columns = slice(first, first + term.n_columns * term.width)
    x = sample.x[columns].reshape(term.width, term.n_columns, *sample.weights.shape)
    is_seen = ~np.isnan(x).all(axis=0)
    # Rows that are spread over each column's values, its extremes among them.
    places = (np.linspace(0, 1, _ROWS) * (is_seen.sum(axis=-1, keepdims=True) - 1).clip(0)).round()
    rows = np.take_along_axis(np.argsort(x[0], axis=-1), places.astype(int), -1)

    def taken(name: str) -> np.ndarray:
        own = sample.named.get(name, np.zeros((1, *sample.weights.shape)))
        return np.take_along_axis(own[columns] if len(own) > 1 else own, rows, -1)

    inputs = {
        "x": np.take_along_axis(x, rows[None], -1),
        "trials": taken("trials"),
        "rise": taken("offset"),
    }
    unit = units[:, 0].T[..., None].copy()  # (unit_size, columns, members, 1)

    def score(own: np.ndarray) -> np.ndarray:
        (values,) = formula.evaluate((formula.value,), inputs | {"unit": own}, rows.shape)
        found = np.broadcast_to(values, rows.shape).mean(axis=-1, keepdims=True)
        # A density above the unit's ceiling has collapsed, or else is made of rounding errors.
        return np.where(np.isfinite(found) & (found <= own[-1]), found, -np.inf)

    candidates = {}
    for c, ((_, entry), link) in enumerate(zip(formula.entries, formula.links, strict=False)):
        if not formula.held[c]:
            own = _candidates(inputs["x"][entry % term.width], link)
            candidates[c and c + term.n_predictors] = (
                link,
                own - (0 if c else inputs["rise"].mean(axis=-1, keepdims=True)),
            )

    best = np.full(unit.shape[1:], -np.inf)
    for choices in _combinations(candidates):
        trial = unit.copy()
        for place, choice in choices.items():
            trial[place] = candidates[place][1][choice]
        unit, best = np.where((found := score(trial)) > best, trial, unit), np.maximum(found, best)
    # Then each parameter by itself.
    for place, (_, own) in [*candidates.items()][::-1]:
        options = np.concatenate([own, unit[place, None]])
        scores = np.stack(
            [score(np.concatenate([unit[:place], [o], unit[place + 1 :]])) for o in options]
        )
        chosen = (scores >= scores.max(axis=0) - _NEARLY_AS_GOOD).argmax(axis=0)
        unit[place] = np.take_along_axis(options, chosen[None], 0)[0]
    units[...] = unit[..., 0].T[:, None]


def _combinations(candidates: dict[int, tuple[str, np.ndarray]]) -> Iterator[dict[int, int]]:
    """Which candidate each place takes, or else it keeps the best so far.

    First all parameters with one link are alike. Then each positive one in turn carries the data's
    units, as a scale does, while the others are 1, as shapes.
    """
    sizes = {link: len(own) for link, own in candidates.values()}
    for choices in itertools.product(*map(range, sizes.values())):
        yield {place: choices[[*sizes].index(link)] for place, (link, _) in candidates.items()}
    positive = [place for place, (link, _) in candidates.items() if link == "log"]
    if len(positive) > 1:
        for place, choice in itertools.product(positive, range(_ONE + 1, sizes["log"])):
            yield dict.fromkeys(positive, _ONE) | {place: choice}


def _candidates(x: np.ndarray, link: str) -> np.ndarray:
    """On the link's scale, from some values in order."""
    median, ones = x[..., _ROWS // 2, None], np.ones((*x.shape[:-1], 1))
    if link == "logit":
        return np.stack([0 * ones, -3 * ones, 3 * ones])
    if link == "identity":
        return np.stack([median, np.log(abs(median)), 0 * ones])
    least = abs(x).min(axis=-1, keepdims=True, where=x != 0, initial=np.inf)
    spread, size, least = np.log([x.std(-1, keepdims=True), abs(x).mean(-1, keepdims=True), least])
    with_units = spread, size, -spread, -size, 2 * spread, -2 * spread, least
    return np.stack([np.log(_USUAL_SHAPE) * ones, 0 * ones, *with_units])
