"""A conjugate prior, as the sums of its imaginary rows."""

from dataclasses import fields

import numpy as np

from gpustats._fitting.conjugate import Prior
from gpustats._latent.records import Form, Solver, Term
from gpustats._latent.structure import Ellipses, Structure
from gpustats._runtime import checks
from gpustats.distributions._gaussian.covariances import COVARIANCE_AXES, Covariances

_GAUSSIAN = "means", "means_weight", "scatter", "scatter_weight"


def checked(prior: Prior | None, structure: Structure) -> Prior | None:
    """None if it says nothing."""
    if prior is None:
        return None
    checks.require_type(prior, "prior", Prior, "a Prior")
    names = [field.name for field in fields(prior) if np.any(getattr(prior, field.name))]
    usable = {name for term in structure.terms for name in _names_for(structure, term)}
    for name in [name for name in names if name not in usable]:
        raise ValueError(
            f"prior.{name} does not apply to this model, which takes only {sorted(usable)}."
        )
    return prior if names else None


def _names_for(structure: Structure, term: Term) -> tuple[str, ...]:
    if term.form == Form.ELLIPTICAL:
        return _GAUSSIAN[2 * structure.outline.is_regression :]
    if term.solver == Solver.COUNTS:
        return (
            next((name for name, own in structure.gates.items() if own is term), "probabilities"),
        )
    return ("events", "exposure") * (term.solver == Solver.RATE)


def add(prior: Prior, structure: Structure, points: np.ndarray, sums: np.ndarray) -> None:
    for term in structure.terms:
        names, own = _names_for(structure, term), term.sums(sums)
        if term.form == Form.ELLIPTICAL:
            _add_to_ellipses(prior, structure, term, Ellipses.of(term, points), own[:, :, 0])
        elif term.solver == Solver.COUNTS:
            shape = (term.n_classes, term.width)
            own += np.broadcast_to(prior._for(names[0], shape), shape)[:, None]
        elif names:
            shape = (term.n_classes, structure.outline.n_dims)
            columns = term.first_column + np.arange(term.n_columns)
            events, exposure = (
                np.broadcast_to(prior._for(name, shape), shape)[:, columns] for name in names
            )
            expected = exposure * np.exp(term.units(points)[..., 0])
            own[..., 0] += expected
            own[..., 1] += events - expected
            own[..., -2] += exposure


def _add_to_ellipses(
    prior: Prior, structure: Structure, term: Term, own: Ellipses, sums: np.ndarray
) -> None:
    count, n, size = term.n_classes, term.width, 1 + term.n_predictors + term.width
    products = sums[..., :-4].reshape(*sums.shape[:2], size, size)
    vectors = np.zeros(products.shape[:-1])
    vectors[..., 0] = 1
    vectors[..., -n:] = prior._for("means", (count, n)) - own.coefficients[:, :, 0]
    products += (
        prior._for("means_weight", (count,))[..., None, None]
        * vectors[..., None]
        * vectors[..., None, :]
    )

    kind = structure.outline.covariance_type
    layout = Covariances(count, n, kind if kind in COVARIANCE_AXES else "full")
    scatter = prior._for("scatter", layout.covariance_shape)
    if not scatter.ndim and not layout.diagonal:
        scatter = scatter * np.eye(n)
    scatter = layout.as_matrices(np.broadcast_to(scatter, layout.covariance_shape))
    share = 1 / count if kind == "tied" else 1
    products[..., -n:, -n:] += share * (
        scatter[..., None] * np.eye(n) if layout.diagonal else scatter
    )
    sums[..., -4] += share * prior._for("scatter_weight", () if kind == "tied" else (count,))
