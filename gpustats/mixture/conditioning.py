"""The mixture of some columns, given the values of the others."""

from dataclasses import replace

import numpy as np
from scipy.special import log_softmax

from gpustats._runtime import checks, frames
from gpustats._runtime.arrays import ArrayLike, as_array, as_parameter, to_host
from gpustats._runtime.batch import broadcast_batches, labelled
from gpustats._runtime.frames import Names
from gpustats.distributions._gaussian import factors
from gpustats.mixture import _general
from gpustats.mixture.model import Model, require_model


def condition(values: ArrayLike, model: Model, columns: ArrayLike) -> Model:
    """The mixture of the other columns, in their order, given that `columns` have `values`.

    It is computed on the host, where models live.

    Parameters
    ----------
    values : (..., C) array
        Leading axes broadcast with the model's, so N rows give a batch of N mixtures. NaN is
        missing; with all NaN, the result is the marginal mixture of the other columns.
    model : Model
    columns : (C,) integers or names
        Distinct, and not all of the model's.

    Returns
    -------
    Model
        Of the same covariance type.

    Examples
    --------
    >>> given = condition([2.0], Model([1], [[0, 0]], [[[1, 0.5], [0.5, 1]]]), columns=[0])
    >>> given.means, given.covariances
    (array([[1.]]), array([[[0.75]]]))
    """
    model = require_model(_general.as_gaussians(model, "condition"))
    given, rest = _split_columns(_numbered(columns, names := model.column_names), model.n_dims)
    values = frames.in_order(values, names and tuple(names[i] for i in given), "values")
    values = np.atleast_1d(as_parameter(values, "values"))
    checks.require_trailing(values, "values", given.shape, "to match columns")
    checks.require_finite(values, "values", missing=True)
    batch = broadcast_batches(values=values.shape[:-1], model=model.batch_shape)

    layout = model._layout
    matrices, means = layout.as_matrices(model.covariances), model.means[..., rest]
    seen = ~np.isnan(values[..., None, :])
    away = np.where(seen, values[..., None, :] - model.means[..., given], 0)
    seen = seen if not seen.all() else np.ones(len(given), bool)
    if layout.diagonal:
        inverse_deviations = np.where(seen, matrices[..., given] ** -0.5, 1)
        y, matrices = away * inverse_deviations, matrices[..., rest]
    else:
        # A missing column is made independent of all others, and so tells nothing.
        block = matrices[..., given[:, None], given]
        block = np.where(seen[..., None] & seen[..., None, :], block, np.eye(len(given)))
        whiteners = factors.whitener(factors.cholesky(block, epsilon=0))
        links = whiteners @ (seen[..., None] * matrices[..., given[:, None], rest])
        y, inverse_deviations = whiteners @ away[..., None], factors.diagonal(whiteners)
        means, y = means + (links.mT @ y)[..., 0], y[..., 0]
        matrices = matrices[..., rest[:, None], rest] - links.mT @ links
        matrices = (matrices + matrices.mT) / 2

    with np.errstate(all="ignore"):
        evidence = (np.log(inverse_deviations) - y**2 / 2).sum(axis=-1)
        log_weights = log_softmax(model.log_weights + evidence, axis=-1)
    failed = np.isnan(log_weights[..., 0])
    checks.report_failures(failed & ~model.failed, "Conditioning overflowed", "Rescale the values.")
    covariances = layout.as_covariances(matrices)
    own_shape = covariances.shape[covariances.ndim - len(layout.covariance_shape) :]
    found = Model._of(
        log_weights,
        np.broadcast_to(means, batch + means.shape[-2:]),
        np.broadcast_to(covariances, batch + own_shape),
        model.covariance_type,
    )
    others = names and tuple(names[i] for i in rest)
    return labelled(found, model._labels and replace(model._labels, columns=others))


def _numbered(columns: ArrayLike, names: Names | None) -> ArrayLike:
    wanted = tuple(checks.as_list(columns))
    if not any(isinstance(column, str) for column in wanted):
        return columns
    if names is None:
        raise ValueError(f"columns is {columns!r}, but the model was not fitted to a data frame.")
    return frames.places_of(tuple(map(str, wanted)), names, "The model")


def _split_columns(columns: ArrayLike, n_dims: int) -> tuple[np.ndarray, np.ndarray]:
    given = np.atleast_1d(to_host(as_array(columns, "columns")))
    if given.ndim > 1 or given.size == 0 or given.dtype.kind not in "iu":
        raise ValueError(f"columns is {columns!r}; pass a list of one or more column numbers.")
    outside = (given < -n_dims) | (given >= n_dims)
    checks.reject(outside, given, "columns", f"the model has {n_dims} columns.")
    given = given.astype(np.int64) % n_dims
    rest = np.setdiff1d(np.arange(n_dims), given)
    if len(rest) + len(given) != n_dims or len(rest) == 0:
        raise ValueError(f"columns is {given.tolist()}; they must be distinct, and leave one out.")
    return given, rest
