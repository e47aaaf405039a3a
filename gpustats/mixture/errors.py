"""Standard errors of a mixture's parameters."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gpustats._fitting.errors import StandardErrors
from gpustats._latent import errors
from gpustats._latent.rows import Inputs
from gpustats._runtime.arrays import ArrayLike
from gpustats._runtime.device import Device
from gpustats._runtime.tabular import tabular
from gpustats.mixture import _general
from gpustats.mixture._data import ROWS, work_of
from gpustats.mixture.general import GeneralModel
from gpustats.mixture.model import Model


@tabular(ROWS, work_of)
def standard_errors(
    x: ArrayLike,
    model: Model | GeneralModel,
    *,
    fixed: str | Iterable[str] = (),
    predictors: ArrayLike | None = None,
    weight_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    point_noise: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    device: Device = None,
    check: bool = True,
) -> StandardErrors:
    """Standard errors from the observed information, for a model that was fitted to these rows.

    ``fit.standard_errors()`` calls this with the fit's own data. It takes two passes over the data
    for each parameter, in float64.

    Parameters
    ----------
    x : (..., N, D) array
    model : Model or GeneralModel
    fixed, predictors, weight_predictors, trials, offset, point_noise, sample_weight, lengths, by
        As they were for `fit`. A row's weight counts as that many rows.
    device, check
        The common options; see `gpustats`.

    Returns
    -------
    StandardErrors
        A dict by "weights", "means" and "covariances", or by the names of a general model's
        `parameters`. Where an error is NaN, its `reasons` say why. The others are then given that
        whatever is held or on a boundary stays there.

    Examples
    --------
    >>> standard_errors([1.0, 3.0, 5.0, 7.0], Model([1], [4], [[[5]]]))["means"].round(3)
    array([[1.118]])
    """
    inputs = Inputs(
        x, lengths, predictors, weight_predictors, trials, offset, sample_weight, point_noise
    )
    scope = _general.scope(inputs, model, may_be_lazy=True)
    found = errors.standard_errors(scope, fixed, device, check)
    if type(model) is GeneralModel:
        return found

    def renamed(own: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        covariances = scope.model._typed_covariances(own["covariance"])
        return {"weights": own["weights"], "means": own["mean"], "covariances": covariances}

    return found.mapped(renamed)


def refer(result: Any, arguments: Callable[[], dict[str, Any]]) -> None:
    """Lets a fit, or each of a selection's, find its standard errors."""
    for fit in getattr(result, "fits", [result]):
        fit._refer_to(standard_errors, arguments)
