"""Information criteria, for choosing between models. Lower is better."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpustats._runtime import checks
from gpustats._runtime.arrays import Array, ArrayLike, is_on_gpu, namespace, to_host
from gpustats._runtime.device import Device
from gpustats.hmm._sequences import Sequences
from gpustats.hmm.inference import log_likelihood
from gpustats.hmm.model import Model


def bic(
    observations: ArrayLike,
    model: Model,
    *,
    lengths: ArrayLike | None = None,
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
    model : Model
    lengths : (B,) array, optional
        For a ragged batch, `observations` is the B sequences one after another.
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
    return _criterion(
        observations, model, True, lengths=lengths, dtype=dtype, device=device, check=check
    )


def aic(
    observations: ArrayLike,
    model: Model,
    *,
    lengths: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """``2 * n_parameters - 2 * log_likelihood``, over the sequences that share each model.

    Parameters
    ----------
    observations : (..., T) or (..., T, D) array
        Symbols or values, as the emission takes them. NaN, or a masked entry, is missing.
    model : Model
    lengths : (B,) array, optional
        For a ragged batch, `observations` is the B sequences one after another.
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
    return _criterion(
        observations, model, False, lengths=lengths, dtype=dtype, device=device, check=check
    )


def _criterion(observations: ArrayLike, model: Model, by_rows: bool, **options: Any) -> Array:
    tasks = Sequences.lazily(
        Sequences.under, observations, options["lengths"], model
    ).arrangement.tasks()

    def pooled(values: np.ndarray) -> np.ndarray:
        return np.bincount(tasks["model"], values, math.prod(model.batch_shape)).reshape(
            model.batch_shape
        )

    n_rows = pooled(tasks["n_steps"])
    if not n_rows.all():
        raise ValueError(f"observations has no rows{checks.for_members(n_rows == 0)}.")
    totals, price = log_likelihood(observations, model, **options), np.log(n_rows) if by_rows else 2
    found = price * model.n_parameters - 2 * pooled(np.ravel(to_host(totals)))
    return namespace(totals).asarray(found) if is_on_gpu(totals) else np.asarray(found)[()]
