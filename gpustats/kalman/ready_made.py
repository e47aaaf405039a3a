"""The usual models of one series."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpustats._runtime import checks
from gpustats._statespace.records import MOST_STATES
from gpustats.kalman._arima import Arima
from gpustats.kalman._structural import Structural
from gpustats.kalman.model import Model


def arima(
    order: Sequence[int] = (0, 0, 0),
    seasonal_order: Sequence[int] = (0, 0, 0, 0),
    *,
    mean: bool | None = None,
) -> Model:
    """A seasonal ARIMA model, to be fitted or to be given values with `Model.replace`.

    Its parameters are "ar", "ma", "seasonal_ar", "seasonal_ma", "variance" and perhaps "mean". The
    signs are those of R and statsmodels: y[t] = ar y[t - 1] + e[t] + ma e[t - 1].

    Parameters
    ----------
    order : (p, d, q)
        The orders of the autoregression, the differencing and the moving average.
    seasonal_order : (P, D, Q, season)
        The same for lags that are multiples of the season's length.
    mean : bool, optional
        Whether the differenced series has a mean, which after a difference is a drift. By default
        it has one if nothing is differenced.

    Returns
    -------
    Model

    Examples
    --------
    >>> arima((1, 0, 0)).replace(ar=[0.8], mean=10)
    kalman.Model(order=(1, 0, 0), ar=[0.8], mean=10, variance=1)
    """
    own, seasonal = _orders(order, "order", 3), _orders(seasonal_order, "seasonal_order", 4)
    if any(seasonal[:3]) and seasonal[3] < 2:
        raise ValueError(f"seasonal_order is {seasonal}; its season must be of at least 2 steps.")
    checks.require_type(mean, "mean", bool | np.bool | None, "a bool. Model.replace sets its value")
    has_mean = not own[1] + seasonal[1] if mean is None else mean
    form = Arima(own, seasonal if any(seasonal[:3]) else (0, 0, 0, 0), bool(has_mean))
    if form.size > MOST_STATES:
        raise ValueError(
            f"These orders take {form.size} states, and the limit is {MOST_STATES}. For a long "
            "season, pass sines and cosines as predictors."
        )
    return Model._of(form, variance=1)


def structural(*, slope: bool = False, season: int | None = None, cycle: bool = False) -> Model:
    """A level that takes a random walk, seen through noise, with any of three more components.

    The parameters "noise" and "level", and "slope" and "season" if it has those, are the variances
    of each one's shocks. To keep a component from changing, `Model.replace` its variance by 0 and
    hold that with ``fit(..., fixed=)``.

    Parameters
    ----------
    slope : bool
        Whether the level has a slope, which takes a random walk too.
    season : int, optional
        The length of a pattern that sums to zero over each season, apart from a shock.
    cycle : bool
        Whether to add a damped oscillation. Its parameters are "cycle", the variance of the
        oscillation itself; its "period" in steps; and the "damping" of each step, from 0 to 1.

    Returns
    -------
    Model

    Examples
    --------
    >>> structural(slope=True, season=4).state_names
    ('level', 'slope', 'season', 'season_lag_1', 'season_lag_2')
    """
    for name, value in {"slope": slope, "cycle": cycle}.items():
        checks.require_type(value, name, bool | np.bool, "a bool. Model.replace sets its variance")
    slope, cycle = bool(slope), bool(cycle)
    if season is not None:
        season = checks.as_integer(season, "season", 2, MOST_STATES - slope - 2 * cycle)
    variances = dict.fromkeys(("noise", "level", "slope", "season", "cycle"), 1.0)
    return Model._of(Structural(slope, season, cycle), **variances, period=10, damping=0.9)


def recipe_of(model: Model) -> dict[str, Any] | None:
    """What `from_recipe` takes to make it again, unless the model is the user's."""
    form = model._outline.form
    if not isinstance(form, Arima | Structural):
        return None
    return {"name": type(form).__name__.lower(), "options": dataclasses.asdict(form)}


def from_recipe(name: str, options: dict[str, Any]) -> Model:
    makers: dict[str, Callable[..., Model]] = {"arima": arima, "structural": structural}
    return makers[name](**options)


def _orders(value: Any, name: str, count: int) -> Any:
    if len(orders := checks.as_list(value)) != count:
        raise ValueError(f"{name} is {value!r}; it must be {count} whole numbers.")
    return tuple(checks.as_integer(own, name, 0) for own in orders)
