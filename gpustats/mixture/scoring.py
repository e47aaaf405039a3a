"""What a mixture says of each row: its density, its component, and its missing entries."""

import numpy as np
from numpy.typing import DTypeLike

from gpustats._core import checks
from gpustats._core.arrays import Array, ArrayLike
from gpustats._core.device import Device
from gpustats._core.errors import warn
from gpustats.mixture import _restarts
from gpustats.mixture._data import Data, Sample, groups
from gpustats.mixture._records import Route, pick
from gpustats.mixture.model import Model, packed, routes


def logpdf(
    x: ArrayLike,
    model: Model,
    *,
    lengths: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The log density of each row's observed entries.

    Parameters
    ----------
    x : (..., N, D) array
        NaN is missing.
    model : Model
    lengths : (B,) array, optional
        The rows in each member of a ragged batch; `x` is then (rows, D).
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    (..., N) array

    Examples
    --------
    >>> logpdf([0.0], Model([0.5, 0.5], [-1, 1], np.ones((2, 1, 1)))).round(4)
    array([-1.4189])
    """
    return _score("log_density", Sample.of(x, lengths).under(model), model, dtype, device, check)


def responsibilities(
    x: ArrayLike,
    model: Model,
    *,
    lengths: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The probability that each row came from each component.

    Parameters
    ----------
    x : (..., N, D) array
        NaN is missing.
    model : Model
    lengths : (B,) array, optional
        The rows in each member of a ragged batch; `x` is then (rows, D).
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    (..., N, K) array

    Examples
    --------
    >>> responsibilities([0.0], Model([0.2, 0.8], [-1, 1], np.ones((2, 1, 1))))
    array([[0.2, 0.8]])
    """
    return _score(
        "responsibilities", Sample.of(x, lengths).under(model), model, dtype, device, check
    )


def predict(
    x: ArrayLike,
    model: Model,
    *,
    lengths: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The most probable component of each row.

    Parameters
    ----------
    x : (..., N, D) array
        NaN is missing.
    model : Model
    lengths : (B,) array, optional
        The rows in each member of a ragged batch; `x` is then (rows, D).
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    (..., N) int64 array
        -1 for the rows of a member whose model has failed.

    Examples
    --------
    >>> predict([-3.0, 0.5], Model([0.5, 0.5], [-1, 1], np.ones((2, 1, 1))))
    array([0, 1])
    """
    return _score("labels", Sample.of(x, lengths).under(model), model, dtype, device, check)


def impute(
    x: ArrayLike,
    model: Model,
    *,
    lengths: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The rows, with each missing entry replaced by its mean given the rest of its row.

    Parameters
    ----------
    x : (..., N, D) array
        NaN is missing.
    model : Model
    lengths : (B,) array, optional
        The rows in each member of a ragged batch; `x` is then (rows, D).
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    (..., N, D) array

    Examples
    --------
    >>> impute([[2.0, np.nan]], Model([1], [[0, 0]], [[[1, 0.5], [0.5, 1]]]))
    array([[2., 1.]])
    """
    return _score("filled", Sample.of(x, lengths).under(model), model, dtype, device, check)


def _score(
    wanted: str, sample: Sample, model: Model, dtype: DTypeLike | None, device: Device, check: bool
) -> Array:
    layout = model._layout
    with sample.call(device, check) as call:
        data = Data(call, sample, dtype, check)
        own_shape = {"responsibilities": layout[:1], "filled": layout[1:2]}.get(wanted, ())
        ends = data.members["n_rows"].cumsum()
        shape = (int(ends[-1]) if len(ends) else 0, *own_shape)
        result = call.xp.empty(shape, np.int64 if wanted == "labels" else data.dtype)
        if wanted == "filled":
            data.survey()
        slots = data.members["slot"] = sample.positions(model.batch_shape)
        data.members["first_entry"] = ends - data.members["n_rows"]
        parameters = call.derive(model, packed).values.parameters
        unresolved = np.zeros(len(slots), bool)

        for span in _restarts.spans(data, layout):
            members = pick(data.members, span)
            fastest = Route.EXACT if wanted == "filled" else model._derive(routes)[slots[span]]
            data.plan(members, layout, fastest, scoring=True)
            pending = members["n_rows"] > 0
            while pending.any():
                doubtful = np.zeros(len(members), bool)
                for chosen, group in groups(call, members, pending):
                    arguments = data.rows, group, layout, parameters, wanted, result
                    doubtful[chosen] = call.backend.score(*arguments)
                unresolved[span][pending] = doubtful[pending]
                pending = doubtful & (members["route"] < Route.EXACT)
                members["route"][pending] = Route.EXACT
                if doubtful.any():
                    pending |= data.found_gaps(members)
        if check and wanted != "log_density" and unresolved.any():
            _report_lost_rows(unresolved.reshape(sample.batch_shape) & ~model.failed)
        return call.hand_over(result.reshape(sample.rows_shape + own_shape))


def _report_lost_rows(members: np.ndarray) -> None:
    if members.any():
        warn(
            f"Some rows of x{checks.for_members(members)} are so far from every component that "
            "their squared distances overflow. Their results are NaN, or -1 for a label; logpdf "
            "gives -inf there."
        )
