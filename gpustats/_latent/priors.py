"""A conjugate prior, as the sums of its imaginary rows."""

from dataclasses import fields
from typing import NamedTuple

import numpy as np

from gpustats._fitting.conjugate import Prior
from gpustats._latent.records import Form, Solver, Term
from gpustats._latent.structure import Ellipses, Structure
from gpustats._runtime import checks
from gpustats._runtime.arrays import Array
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


class ImaginaryRows(NamedTuple):
    """What a prior adds to each run's sums."""

    constants: Array  # (sums,): all that does not depend on the point
    means: Array  # (classes, width) of an elliptical term
    means_weights: Array  # (classes,)

    @classmethod
    def of(cls, prior: Prior, structure: Structure) -> "ImaginaryRows":
        sums, means, weights = np.zeros((1, structure.n_sums)), np.zeros(1), np.zeros(1)
        for term in cls.terms(structure):
            names, own = _names_for(structure, term), term.sums(sums)[0]
            count, n = term.n_classes, term.width
            if term.form == Form.ELLIPTICAL:
                means = np.zeros((count, n)) + prior._for("means", (count, n))
                weights = np.zeros(count) + prior._for("means_weight", (count,))
                _add_scatter(prior, structure, term, own[:, 0])
            elif term.solver == Solver.COUNTS:
                own += np.broadcast_to(prior._for(names[0], (count, n)), (count, n))[:, None]
            else:
                shape = count, structure.outline.n_dims
                columns = term.first_column + np.arange(term.n_columns)
                own[..., 1], own[..., -2] = (
                    np.broadcast_to(prior._for(name, shape), shape)[:, columns] for name in names
                )
        return cls(sums[0], means, weights)

    @staticmethod
    def terms(structure: Structure) -> list[Term]:
        """Those that a prior can speak of."""
        return [term for term in structure.terms if _names_for(structure, term)]


def add(prior: ImaginaryRows, structure: Structure, points: np.ndarray, sums: np.ndarray) -> None:
    sums += prior.constants
    for term in prior.terms(structure):
        own = term.sums(sums)
        if term.form == Form.ELLIPTICAL:
            products = term.products(own[:, :, 0])
            vectors = np.zeros(products.shape[:-1])
            vectors[..., 0] = 1
            vectors[..., -term.width :] = (
                prior.means - Ellipses.of(term, points).coefficients[:, :, 0]
            )
            products += (
                prior.means_weights[:, None, None] * vectors[..., None] * vectors[..., None, :]
            )
        elif term.solver == Solver.RATE:
            exposure = term.sums(prior.constants[None])[..., -2]
            expected = exposure * np.exp(term.units(points)[..., 0])
            own[..., 0] += expected
            own[..., 1] -= expected


def _add_scatter(prior: Prior, structure: Structure, term: Term, sums: np.ndarray) -> None:
    count, n, kind = term.n_classes, term.width, structure.outline.covariance_type
    layout = Covariances(count, n, kind if kind in COVARIANCE_AXES else "full")
    scatter = prior._for("scatter", layout.covariance_shape)
    if not scatter.ndim and not layout.diagonal:
        scatter = scatter * np.eye(n)
    scatter = layout.as_matrices(np.broadcast_to(scatter, layout.covariance_shape))
    share = 1 / count if kind == "tied" else 1
    term.products(sums)[..., -n:, -n:] += share * (
        scatter[..., None] * np.eye(n) if layout.diagonal else scatter
    )
    sums[..., -4] += share * prior._for("scatter_weight", () if kind == "tied" else (count,))
