"""Information criteria, for choosing between mixtures. Lower is better."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpustats._latent.rows import Inputs
from gpustats._runtime.arrays import Array, ArrayLike
from gpustats._runtime.device import Device
from gpustats._runtime.tabular import tabular
from gpustats.mixture import _general
from gpustats.mixture._data import ROWS, Data, Sample, work_of
from gpustats.mixture._em import Runs, iterate, spans
from gpustats.mixture._opening import opened
from gpustats.mixture._records import IterationRule, Mode
from gpustats.mixture.general import GeneralModel
from gpustats.mixture.model import Model

NAMES = ("bic", "aic", "icl")


@tabular(ROWS, work_of)
def bic(
    x: ArrayLike,
    model: Model | GeneralModel,
    *,
    predictors: ArrayLike | None = None,
    weight_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    point_noise: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """-2 log-likelihood + parameters * log(N), where N is the total weight of the rows.

    Parameters
    ----------
    x : (..., N, D) array
    model : Model or GeneralModel
    predictors, weight_predictors, trials, offset, point_noise
        As in `fit`.
    sample_weight, lengths, by
        As in `fit`.
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    (...) float64 array

    Examples
    --------
    >>> bic([-1.0, 1.0], Model([0.5, 0.5], [-1, 1], [1, 1], "spherical")).round(2)
    np.float64(9.41)
    """
    inputs = Inputs(
        x, lengths, predictors, weight_predictors, trials, offset, sample_weight, point_noise
    )
    return _criterion("bic", inputs, model, dtype, device, check)


@tabular(ROWS, work_of)
def aic(
    x: ArrayLike,
    model: Model | GeneralModel,
    *,
    predictors: ArrayLike | None = None,
    weight_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    point_noise: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """-2 log-likelihood + 2 * parameters.

    Parameters
    ----------
    x : (..., N, D) array
    model : Model or GeneralModel
    predictors, weight_predictors, trials, offset, point_noise
        As in `fit`.
    sample_weight, lengths, by
        As in `fit`.
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    (...) float64 array

    Examples
    --------
    >>> aic([-1.0, 1.0], Model([0.5, 0.5], [-1, 1], [1, 1], "spherical")).round(2)
    np.float64(15.94)
    """
    inputs = Inputs(
        x, lengths, predictors, weight_predictors, trials, offset, sample_weight, point_noise
    )
    return _criterion("aic", inputs, model, dtype, device, check)


@tabular(ROWS, work_of)
def icl(
    x: ArrayLike,
    model: Model | GeneralModel,
    *,
    predictors: ArrayLike | None = None,
    weight_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    point_noise: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The integrated completed likelihood: `bic` with each row given to its likeliest component.

    It favours components that do not overlap, and so counts clusters where `bic` counts Gaussians.

    Parameters
    ----------
    x : (..., N, D) array
    model : Model or GeneralModel
    predictors, weight_predictors, trials, offset, point_noise
        As in `fit`.
    sample_weight, lengths, by
        As in `fit`.
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    (...) float64 array

    Examples
    --------
    >>> icl([-1.0, 1.0], Model([0.5, 0.5], [-1, 1], [1, 1], "spherical")).round(2)
    np.float64(9.91)
    """
    inputs = Inputs(
        x, lengths, predictors, weight_predictors, trials, offset, sample_weight, point_noise
    )
    return _criterion("icl", inputs, model, dtype, device, check)


def _criterion(
    name: str, inputs: Inputs, model: Any, dtype: DTypeLike | None, device: Device, check: bool
) -> Array:
    if _general.is_needed(inputs, model):
        return _general.scope(inputs, model, may_be_lazy=True).criterion(name, device, check)
    sample = Sample.of(inputs.x, inputs.lengths, inputs.weights).under(model)
    with opened(sample, dtype, device, check) as data:
        data.require_rows(1)
        total = total_log_likelihood(data, model, hard=name == "icl")
        return data.call.hand_over(penalised(name, total, data, model).reshape(data.batch_shape))


def penalised(name: str, log_likelihood: np.ndarray, data: Data, model: Model) -> np.ndarray:
    price = 2 if name == "aic" else np.log(np.where(data.unusable, 1, data.total_weight))
    return price * model.n_parameters - 2 * log_likelihood


def total_log_likelihood(data: Data, model: Model, hard: bool = False) -> np.ndarray:
    """For each member, flattened. If `hard`, a row counts under its likeliest component only."""
    totals = np.empty(len(data.members))
    for span in data.each(spans(data, model._layout)):
        runs = Runs.from_model(data, model, span)
        iterate(data, runs, IterationRule(0.0, 0.0, 0, Mode.HARD if hard else Mode.SOFT))
        totals[span] = runs.members["log_likelihood"]
    return totals
