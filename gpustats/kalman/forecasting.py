"""Forecasts of the observations."""

import math

import numpy as np

from gpustats._runtime import checks, memory
from gpustats._runtime.arrays import Array, ArrayLike, to_host
from gpustats._runtime.batch import positions
from gpustats._runtime.covariates import Covariates
from gpustats._runtime.device import Device
from gpustats._runtime.tabular import tabular
from gpustats._statespace.job import Series, Words, as_series_rows
from gpustats._statespace.passes import Passes
from gpustats._statespace.plans import Runs
from gpustats._statespace.records import Outputs
from gpustats.kalman import _validity, _winners
from gpustats.kalman._arguments import (
    SERIES,
    AnyModel,
    columns_for,
    job_of,
    n_predictors_of,
    require_model,
    source_of,
    work_of,
)
from gpustats.kalman.model import Model
from gpustats.kalman.results import Filtered, Forecast, Selection


@tabular(SERIES._replace(by_column={"mean": -1, "variance": -1}), work_of)
def forecast(
    y: ArrayLike,
    model: AnyModel | Selection,
    n_steps: int,
    *,
    predictors: ArrayLike | None = None,
    predictors_new: ArrayLike | None = None,
    covariates_new: Covariates = None,
    after: Filtered | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    covariates: Covariates = None,
    device: Device = None,
    check: bool = True,
) -> Forecast:
    """The mean and variance of the next observations of each series, under known parameters.

    Parameters
    ----------
    y, predictors, after, lengths, by, covariates, device, check
        As in `log_likelihood`.
    model : Model, LinearGaussian or Selection
        Under a selection, each series has its own winner.
    n_steps : int
    predictors_new : (..., n_steps, P) array
    covariates_new : dict of (..., n_steps) arrays
        Those of the steps to come: one set for all the series, or one for each in their order.

    Returns
    -------
    Forecast
        The pair (mean, variance), each of shape (..., n_steps, E).

    Examples
    --------
    >>> from gpustats.kalman import arima
    >>> mean, variance = forecast([3.0, 8.0], arima((1, 0, 0)).replace(ar=[0.5]), 2)
    >>> mean.ravel().round(6), variance.ravel().round(6)
    (array([4., 2.]), array([1.  , 1.25]))
    """
    n_steps = checks.as_integer(n_steps, "n_steps", 0, 2**40)
    if isinstance(model, Selection):
        n_channels, n_predictors = 1, model.parameters["coefficients"].shape[-1]
    else:
        require_model(model)
        n_channels, n_predictors = model.observation_size, n_predictors_of(model)
    y = as_series_rows(y, "y", n_channels)
    series = Series.of(
        y, lengths, columns_for(model, y.shape[-2], predictors, covariates, n_predictors)
    )
    count = max(math.prod(model.batch_shape), 1)
    memory.require_host(16 * count * n_steps * n_channels, "The forecast")
    new = columns_for(model, n_steps, predictors_new, covariates_new, n_predictors, "_new")
    future = Series.of(np.full((n_steps, n_channels), np.nan), None, new)
    if not isinstance(model, Selection):
        return _forecast(model, series, future, device, check, after)
    if after is not None:
        raise ValueError("after needs one model; pass the .best of one member of the selection.")
    return _winners.forecast(model, series, future, _forecast, device, check)


def _forecast(
    model: AnyModel,
    series: Series,
    future: Series,
    device: Device,
    check: bool,
    after: Filtered | None = None,
) -> Forecast:
    """Each piece is filtered to its end, and then on through steps that are all missing."""
    source, own_batch = source_of(model), future.extent.batch_shape
    n_steps, n_channels = future.extent.longest, model.observation_size
    future = future._replace(observations=to_host(future.observations))
    with series.call(device, check) as call:
        job = job_of(call, series, model, after, the_steps_to_come=own_batch)
        count = math.prod(job.batch_shape)
        memory.require_host(16 * count * n_steps * n_channels, "The forecast")
        first_rows = n_steps * positions(own_batch, job.batch_shape)
        runs = Runs(first_rows, np.full(count, n_steps), job.runs.model)
        if check and future.covariates is not None and isinstance(model, Model):
            _validity.require_valid_steps(model._outline, source.points, future, runs)

        def on_piece(span: slice, passes: Passes, points: Array) -> tuple[Array, Outputs]:
            size = span.stop - span.start
            states = call.xp.empty((size, source.layout.state_width))
            totals = passes.filter(points, Outputs(state=states))
            mean, variance = (call.xp.empty((size * n_steps, n_channels)) for _ in range(2))
            out = Outputs(expected=mean, spread=variance)
            part = future.part(call, runs.at(span)._replace(model=passes.runs.model))
            Passes(call, source.model, *part, states).filter(points, out)
            return totals, out

        layout = source.layout
        ahead = n_steps * (2 * n_channels + layout.n_varying)
        words = Words(layout.n_fixed + 2 * layout.state_width + ahead, 0)
        totals, out = job.over_pieces(on_piece, words, n_steps)
        job.examine(totals, out, n_steps)
        shape = count, n_steps, n_channels
        return Forecast(*(job.by_member(own.reshape(shape)) for own in (out.expected, out.spread)))
