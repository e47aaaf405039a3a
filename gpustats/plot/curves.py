"""Pictures of predictions, filters and the progress of fits."""

from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.ticker import AutoLocator, MaxNLocator

from gpustats import gp, hmm, infer, kalman, mixture, normal, smc
from gpustats._runtime import checks, dates, frames
from gpustats._runtime.arrays import ArrayLike, as_rows, to_host
from gpustats.plot._axes import (
    as_column,
    axes_for,
    literal,
    name_axes,
    place_of,
    require_one,
    shorten_dates,
    steps_of,
)

_MOST_CURVES = 200


_HISTORIES = {
    mixture.Fit: "Log-likelihood",
    mixture.GeneralFit: "Log-likelihood",
    hmm.Fit: "Log-likelihood",
    hmm.GeneralFit: "Log-likelihood",
    gp.Fit: "Log marginal likelihood",
    normal.VariationalFit: "ELBO",
    infer.Approximation: "ELBO",
    smc.IF2Result: "Log-likelihood",
    kalman.Fit: "Log-likelihood",
}
States = smc.FilterResult | smc.SmoothResult | smc.KalmanResult | kalman.Filtered | kalman.Smoothed


def prediction(
    x: ArrayLike, y: ArrayLike, x_new: ArrayLike, result: gp.Prediction, *, ax: Axes | None = None
) -> Axes:
    """A GP's points, and its mean within a band of two deviations.

    Parameters
    ----------
    x, y : (N,) arrays
        Columns of a data frame name the axes, and x may be dates.
    x_new : (M,) array
    result : gp.Prediction
        At `x_new`, in any order.

    Examples
    --------
    >>> data = [0, 1, 3], [0, 1, 0], np.linspace(-1, 5)
    >>> ax = prediction(*data, gp.predict(*data, gp.RBF()))
    """
    checks.require_type(result, "result", tuple, "the mean and the variance from predict")
    named = x, y
    x, x_new = as_column(dates.as_axis(x), "x"), as_column(dates.as_axis(x_new), "x_new")
    y = as_column(y, "y", len(x))
    mean, variance = (as_column(array, "result", len(x_new)) for array in result)
    ax, order = ax or plt.gca(), x_new.argsort()
    _band(ax, x_new[order], mean[order], variance[order])
    ax.plot(x, y, ".", color="0.15", markersize=np.clip(60 / (1 + len(x) ** 0.5), 1, 6), zorder=1.5)
    name_axes(ax, *named)
    shorten_dates(ax)
    return ax


def forecast(
    y: ArrayLike,
    result: kalman.Forecast,
    *,
    column: int | str = 0,
    times: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A series, and after it the forecast's mean within a band of two deviations.

    Parameters
    ----------
    y : (T, E) array, or (T,)
        Its last steps are enough.
    result : kalman.Forecast
    column : int, or a name in a data frame
    times : (T + steps,) numbers or dates, optional
        Of the series and then of the forecast.

    Examples
    --------
    >>> y = [1.0, 2, 4, 3, 5]
    >>> ax = forecast(y, kalman.forecast(y, kalman.structural(slope=True), 3))
    """
    checks.require_type(result, "result", tuple, "the mean and the variance from kalman.forecast")
    mean, variance = map(to_host, result)
    rows, names = to_host(as_rows(y, "y")), frames.names_of(y)
    require_one(y=rows.shape[:-2])
    if mean.ndim != 2 or mean.shape[1] != rows.shape[1]:
        raise ValueError(
            f"The forecast has shape {mean.shape}; pass that of one series with {rows.shape[1]} "
            "channels, as (result.mean[0], result.variance[0])."
        )
    column = place_of(column, names or ("",) * rows.shape[1], "column")
    ax, steps = ax or plt.gca(), steps_of(times, len(rows) + len(mean))
    ax.plot(steps[: len(rows)], rows[:, column], color="0.15", linewidth=1)
    _band(ax, steps[len(rows) :], mean[:, column], variance[:, column])
    ax.set_ylabel(literal(names[column]) if names else "")
    name_axes(ax, times, None)
    shorten_dates(ax)
    return ax


def filtered(
    result: States,
    *,
    column: int | str = 0,
    times: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """An entry of the state, in a band, with a filter's effective sample size along the bottom.

    The band joins the outermost quantiles, if the result has two, and is otherwise two deviations.

    Parameters
    ----------
    result : what `filter` or `smooth` returns, in `smc` or `kalman`, or `smc.kalman_filter`
    column : int, or a name of the state
    times : (T,) numbers or dates, optional

    Examples
    --------
    >>> ax = filtered(smc.filter([2, 9, 31, 80], smc.sir(763), rng=0), column="infected")
    """
    if not isinstance(result, States):
        raise TypeError(
            f"result is of type {type(result).__name__}; pass that of smc.filter or kalman.filter."
        )
    require_one(result=result.batch_shape)
    names = getattr(result, "state_names", None) or ()
    moments = [to_host(array).reshape(len(array), -1) for array in (result.mean, result.variance)]
    column = place_of(column, names or ("",) * moments[0].shape[1], "column")
    ax, steps, ends = axes_for(result, ax), steps_of(times, len(result.mean)), None
    quantiles = to_host(getattr(result, "quantiles", None))
    if quantiles is not None and quantiles.shape[1] > 1:
        own = quantiles.reshape(*quantiles.shape[:2], -1)[..., column]
        ends = own.min(axis=1), own.max(axis=1)
    _band(ax, steps, moments[0][:, column], moments[1][:, column], ends)
    ax.set_ylabel(literal(names[column]) if names else "State")
    name_axes(ax, times, None)
    if isinstance(result, smc.FilterResult):
        _underlay(ax, steps, to_host(result.ess))
    shorten_dates(ax)
    return ax


def convergence(fit: Any, *, ax: Axes | None = None) -> Axes:
    """What a fit maximises, after each iteration.

    Parameters
    ----------
    fit : the result of a variational fit, of `if2`, or of any `fit` but that of `infer`
        A batch gives each member's gain since its start, for an even sample of 200 at most.

    Examples
    --------
    >>> ax = convergence(mixture.fit([0.0, 1, 2, 8, 9, 11], 2, rng=0))
    """
    if type(fit) not in _HISTORIES:
        raise TypeError(
            f"fit is of type {type(fit).__name__}; pass what a fit returned, with a history."
        )
    ax, label, history = axes_for(fit, ax), _HISTORIES[type(fit)], to_host(fit.history)
    if fit.batch_shape:
        history = history.reshape(np.prod(fit.batch_shape), history.shape[-1])
        history = history[:: len(history) // (_MOST_CURVES + 1) + 1]
        opacity = np.clip(10 / max(len(history), 1), 0.15, 1)
        ax.plot((history - history[:, :1]).T, color="C0", alpha=opacity, linewidth=1)
    else:
        ax.plot(history, marker="." if len(history) <= 100 else None)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Iteration", ylabel=label + " gained" * bool(fit.batch_shape))
    return ax


def _band(
    ax: Axes,
    at: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    ends: tuple[np.ndarray, np.ndarray] | None = None,
) -> None:
    low, high = ends or (mean - 2 * variance**0.5, mean + 2 * variance**0.5)
    (line,) = ax.plot(at, mean)
    ax.fill_between(at, low, high, color=line.get_color(), alpha=0.25, linewidth=0)


def _underlay(ax: Axes, steps: np.ndarray, ess: np.ndarray) -> None:
    """In the lowest fifth of the axes, which is cleared for it."""
    # Another filter on this y axis has fixed its limits and ticks, perhaps short of this band.
    ax.yaxis.set_major_locator(AutoLocator())
    ax.autoscale(axis="y")
    low, high = ax.get_ylim()
    ax.set_yticks([tick for tick in ax.get_yticks() if low <= tick <= high])
    ax.set_ylim(low - (high - low) / 4, high)
    strip = ax.inset_axes((0, 0, 1, 0.18), sharex=ax)
    strip.fill_between(steps, ess, step="mid", color="0.75", linewidth=0)
    strip.set(ylim=(0, None), ylabel="ESS", facecolor="none")
    strip.yaxis.set(ticks_position="right", label_position="right", major_locator=MaxNLocator(2))
    strip.xaxis.set_visible(False)
    strip.spines[:].set_visible(False)
