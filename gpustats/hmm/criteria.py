"""Information criteria, for choosing between models. Lower is better."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpustats._latent.rows import Inputs
from gpustats._runtime import checks
from gpustats._runtime.arrays import Array, ArrayLike, is_on_gpu, namespace, to_host
from gpustats._runtime.device import Device
from gpustats._runtime.tabular import tabular
from gpustats.hmm import _general
from gpustats.hmm._data import Sequences
from gpustats.hmm._tables import POOLED
from gpustats.hmm.emissions import Precomputed
from gpustats.hmm.general import GeneralModel
from gpustats.hmm.inference import log_likelihood
from gpustats.hmm.model import Model


@tabular(POOLED)
def bic(
    observations: ArrayLike,
    model: Model | GeneralModel,
    *,
    n_emission_parameters: int | None = None,
    predictors: ArrayLike | None = None,
    transition_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """``n_parameters * log(rows) - 2 * log_likelihood``, over the sequences that share each model.

    Missing rows count among the rows.

    Parameters
    ----------
    observations : (..., T) or (..., T, D) array
        Symbols or values, as the emission takes them. NaN, or a masked entry, is missing.
    model : Model or GeneralModel
    n_emission_parameters : int
        For `Precomputed` emissions, and only those: how many were fitted to make the table.
    predictors, transition_predictors, trials, offset, sample_weight
        As for `fit`.
    lengths : (B,) array, optional
        For a ragged batch, `observations` is the B sequences one after another.
    by : (rows,) keys, or several columns of them, optional
        In place of `lengths`, each row's member, in any order. See `gpustats`.
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    float64 array of the model's batch shape

    Examples
    --------
    >>> from gpustats.hmm import Gaussian
    >>> model = Model([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], Gaussian([0, 3], [1, 1]))
    >>> bic([0, 0, 3, 3], model).round(3)
    np.float64(23.415)
    """
    inputs = Inputs(
        observations, lengths, predictors, transition_predictors, trials, offset, sample_weight
    )
    if _general.is_needed(inputs, model):
        return _general.scope(inputs, model, may_be_lazy=True).criterion("bic", device, check)
    return _criterion(
        observations,
        model,
        True,
        n_emission_parameters,
        lengths=lengths,
        dtype=dtype,
        device=device,
        check=check,
    )


@tabular(POOLED)
def aic(
    observations: ArrayLike,
    model: Model | GeneralModel,
    *,
    n_emission_parameters: int | None = None,
    predictors: ArrayLike | None = None,
    transition_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """``2 * n_parameters - 2 * log_likelihood``, over the sequences that share each model.

    Parameters
    ----------
    observations : (..., T) or (..., T, D) array
        Symbols or values, as the emission takes them. NaN, or a masked entry, is missing.
    model : Model or GeneralModel
    n_emission_parameters : int
        For `Precomputed` emissions, and only those: how many were fitted to make the table.
    predictors, transition_predictors, trials, offset, sample_weight
        As for `fit`.
    lengths : (B,) array, optional
        For a ragged batch, `observations` is the B sequences one after another.
    by : (rows,) keys, or several columns of them, optional
        In place of `lengths`, each row's member, in any order. See `gpustats`.
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    float64 array of the model's batch shape

    Examples
    --------
    >>> from gpustats.hmm import Gaussian
    >>> model = Model([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], Gaussian([0, 3], [1, 1]))
    >>> aic([0, 0, 3, 3], model).round(3)
    np.float64(27.711)
    """
    inputs = Inputs(
        observations, lengths, predictors, transition_predictors, trials, offset, sample_weight
    )
    if _general.is_needed(inputs, model):
        return _general.scope(inputs, model, may_be_lazy=True).criterion("aic", device, check)
    return _criterion(
        observations,
        model,
        False,
        n_emission_parameters,
        lengths=lengths,
        dtype=dtype,
        device=device,
        check=check,
    )


def _criterion(
    observations: ArrayLike, model: Any, by_rows: bool, n_given: int | None, **options: Any
) -> Array:
    tasks = Sequences.lazily(
        Sequences.under, observations, options["lengths"], model
    ).arrangement.tasks()

    if (n_given is not None) != isinstance(model.emission, Precomputed):
        raise ValueError(
            "n_emission_parameters must be given for Precomputed emissions, whose parameters we "
            "cannot count, and only for those."
        )
    n_parameters = model.n_parameters + checks.as_integer(n_given or 0, "n_emission_parameters", 0)

    def pooled(values: np.ndarray) -> np.ndarray:
        return np.bincount(tasks["model"], values, math.prod(model.batch_shape)).reshape(
            model.batch_shape
        )

    n_rows = pooled(tasks["n_steps"])
    if n_rows.size and not n_rows.any():
        raise ValueError("observations has no rows.")
    n_rows = np.where(n_rows > 0, n_rows, np.nan)
    totals, price = (
        log_likelihood(observations, model, **options),
        np.log(n_rows) if by_rows else 2 + 0 * n_rows,
    )
    found = price * n_parameters - 2 * pooled(np.ravel(to_host(totals)))
    return namespace(totals).asarray(found) if is_on_gpu(totals) else np.asarray(found)[()]
