"""The numbers behind the pictures of one mixture."""

from typing import Any

import numpy as np

from gpustats._latent.rows import Inputs
from gpustats._latent.rowwise import Rowwise, marginals_of
from gpustats._latent.scope import Scope
from gpustats.distributions import Distribution
from gpustats.mixture import _general
from gpustats.mixture.general import GeneralModel

_ROWS_AVERAGED = 200
_LINE_POINTS = 100


def ellipses(model: Any, columns: list[int]) -> tuple[np.ndarray, np.ndarray] | None:
    """The centres and matrices in those columns, if the components have such."""
    if type(model) is not GeneralModel:
        layout = model._layout
        matrices = layout.as_matrices(model.covariances)[:, columns]
        matrices = (
            matrices[..., None] * np.eye(len(columns))
            if layout.diagonal
            else matrices[..., columns]
        )
        return model.means[:, columns], np.broadcast_to(
            matrices, (model.n_components, *matrices.shape[1:])
        )
    column = model.outline.columns[0]
    if not column.is_elliptical or model.outline.is_regression:
        return None
    centres, matrices = (
        model.parameters[name] for name in (model.outline.linked(column), column.matrix_name)
    )
    return centres[:, columns], matrices[:, columns][..., columns]


def is_discrete(model: Any, column: int) -> bool:
    return (
        type(model) is GeneralModel
        and model.outline.columns[min(column, len(model.outline.columns) - 1)].kinds[-1].is_discrete
    )


@np.errstate(all="ignore")
def densities(inputs: Inputs, model: Any, column: int, grid: np.ndarray) -> np.ndarray:
    """(grid, classes): each one's share of a column's density, averaged over the predictors."""
    if type(model) is not GeneralModel:
        means, variances = (own.ravel() for own in ellipses(model, [column]) or ())
        return (
            model.weights
            * np.exp(-((grid[:, None] - means) ** 2) / (2 * variances))
            / np.sqrt(2 * np.pi * variances)
        )
    rows = Rowwise(Scope(inputs, model))
    some = np.s_[:: len(rows.members) // _ROWS_AVERAGED + 1]
    found = [
        np.exp(_marginal(rows, k, column, some).logpdf(grid[:, None]))
        for k in range(model.n_components)
    ]
    if (box := model.background) is not None:
        low, high = box.low[column], box.high[column]
        found.append(((grid >= low) & (grid <= high))[:, None] / (high - low))
    weights = np.exp(rows.log_gates()[some])
    return np.stack(
        [np.nanmean(own * weight, axis=1) for own, weight in zip(found, weights.T, strict=True)],
        axis=1,
    )


@np.errstate(all="ignore")
def medians(inputs: Inputs, model: Any, column: int) -> tuple[np.ndarray, np.ndarray]:
    """Of each component along the first predictor, with all else at its median."""
    named = Rowwise(_general.scope(inputs, model)).named
    usual = {
        name: np.nanmedian(own, axis=1) + np.zeros((_LINE_POINTS, 1)) for name, own in named.items()
    }
    z = usual["predictors"]
    z[:, 0] = np.linspace(
        np.nanmin(named["predictors"][0]), np.nanmax(named["predictors"][0]), len(z)
    )
    trials = np.ceil(usual["trials"]) if "trials" in usual else None
    rows = Rowwise(
        Scope(
            Inputs(
                usual["x"], None, z, usual.get("weight_predictors"), trials, usual.get("offset")
            ),
            model,
        )
    )
    half = np.full(len(z), np.log(0.5))
    return z[:, 0], np.stack(
        [
            _marginal(rows, k, column, np.s_[:])._quantile(half, half)
            for k in range(model.n_components)
        ]
    )


def _marginal(rows: Rowwise, k: int, column: int, chosen: slice) -> Distribution:
    return [own for whole in rows.distributions(k, chosen) for own in marginals_of(whole)][column]
