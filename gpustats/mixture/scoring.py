"""What a mixture says of each row: its density, its component, and its missing entries."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpustats._latent.rows import Inputs
from gpustats._runtime import checks, executor, slices
from gpustats._runtime.arrays import Array, ArrayLike, Shape, working_dtype
from gpustats._runtime.device import Device
from gpustats._runtime.errors import warn
from gpustats._runtime.members import Extent
from gpustats._runtime.tables import pick
from gpustats._runtime.tabular import tabular
from gpustats.mixture import _general, _search
from gpustats.mixture._backend import Call
from gpustats.mixture._data import ROWS, Data, Sample, groups, refuse_bad_values, work_of
from gpustats.mixture._records import PrecisionPath
from gpustats.mixture.general import GeneralModel
from gpustats.mixture.model import Model, packed, paths

_ONE_A_ROW, _SEVERAL_A_ROW = (ROWS._replace(by_row={"": axis}) for axis in (-1, -2))


@tabular(_ONE_A_ROW, work_of)
def logpdf(
    x: ArrayLike,
    model: Model | GeneralModel,
    *,
    predictors: ArrayLike | None = None,
    weight_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    point_noise: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The log density of each row's observed entries.

    Parameters
    ----------
    x : (..., N, D) array
        NaN is missing.
    model : Model or GeneralModel
    predictors, weight_predictors, trials, offset, point_noise
        As in `fit`.
    lengths : (B,) array, optional
        The rows in each member of a ragged batch; `x` is then (rows, D).
    by : (rows,) keys, or several columns of them, optional
        In place of `lengths`, each row's member, in any order. See `gpustats`.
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
    inputs = Inputs(x, lengths, predictors, weight_predictors, trials, offset, None, point_noise)
    return _score("log_density", inputs, model, dtype, device, check)


@tabular(_SEVERAL_A_ROW, work_of)
def responsibilities(
    x: ArrayLike,
    model: Model | GeneralModel,
    *,
    predictors: ArrayLike | None = None,
    weight_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    point_noise: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The probability that each row came from each component.

    Parameters
    ----------
    x : (..., N, D) array
        NaN is missing.
    model : Model or GeneralModel
    predictors, weight_predictors, trials, offset, point_noise
        As in `fit`.
    lengths : (B,) array, optional
        The rows in each member of a ragged batch; `x` is then (rows, D).
    by : (rows,) keys, or several columns of them, optional
        In place of `lengths`, each row's member, in any order. See `gpustats`.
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
    inputs = Inputs(x, lengths, predictors, weight_predictors, trials, offset, None, point_noise)
    return _score("responsibilities", inputs, model, dtype, device, check)


@tabular(_ONE_A_ROW, work_of)
def predict(
    x: ArrayLike,
    model: Model | GeneralModel,
    *,
    predictors: ArrayLike | None = None,
    weight_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    point_noise: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The most probable component of each row.

    Parameters
    ----------
    x : (..., N, D) array
        NaN is missing.
    model : Model or GeneralModel
    predictors, weight_predictors, trials, offset, point_noise
        As in `fit`.
    lengths : (B,) array, optional
        The rows in each member of a ragged batch; `x` is then (rows, D).
    by : (rows,) keys, or several columns of them, optional
        In place of `lengths`, each row's member, in any order. See `gpustats`.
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
    inputs = Inputs(x, lengths, predictors, weight_predictors, trials, offset, None, point_noise)
    return _score("labels", inputs, model, dtype, device, check)


@tabular(_SEVERAL_A_ROW._replace(by_column={"": -1}), work_of)
def impute(
    x: ArrayLike,
    model: Model,
    *,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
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
    by : (rows,) keys, or several columns of them, optional
        In place of `lengths`, each row's member, in any order. See `gpustats`.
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
    return _score(
        "filled", Inputs(x, lengths), _general.as_gaussians(model, "impute"), dtype, device, check
    )


def _score(
    wanted: str, inputs: Inputs, model: Any, dtype: DTypeLike | None, device: Device, check: bool
) -> Array:
    if _general.is_needed(inputs, model):
        return _general.score(wanted, inputs, model, dtype, device, check)
    sample = Sample.of(inputs.x, inputs.lengths).under(model)
    real = working_dtype(dtype, sample.x)
    own_shape, own_dtype = _result_type(wanted, model, real)
    shape, written = sample.rows_shape + own_shape, math.prod(own_shape) * own_dtype.itemsize
    with sample.call(device, check) as call:
        n_bytes = real.itemsize * sample.x.size + written * math.prod(sample.rows_shape)
        if most_rows := executor.slice_items(call, n_bytes, real.itemsize * model.n_dims + written):
            result, unresolved = _in_slices(wanted, call, sample, model, real, check, most_rows)
        else:
            data = Data(call, sample, dtype, check)
            slots = data.members["slot"] = sample.positions(model.batch_shape)
            parameters = call.derive(model, packed).values.parameters
            result, unresolved = _scores(wanted, data, model, parameters, slots)
        if check and wanted != "log_density" and unresolved.any():
            _report_lost_rows(unresolved.reshape(sample.batch_shape) & ~model.failed)
        return call.hand_over(result.reshape(shape))


def _result_type(wanted: str, model: Model, dtype: np.dtype) -> tuple[Shape, np.dtype]:
    """Of one row's."""
    shapes = {"responsibilities": (model.n_components,), "filled": (model.n_dims,)}
    return shapes.get(wanted, ()), np.dtype(np.int64) if wanted == "labels" else dtype


def _scores(
    wanted: str, data: Data, model: Model, parameters: Array, models: np.ndarray
) -> tuple[Array, np.ndarray]:
    """The results of all rows, and which members have rows that even float64 could not resolve.
    `models` are the members' own, and their slots point into `parameters`."""
    call, layout, ends = data.call, model._layout, data.members["n_rows"].cumsum()
    own_shape, dtype = _result_type(wanted, model, data.dtype)
    result = call.xp.empty((int(ends[-1]) if len(ends) else 0, *own_shape), dtype)
    if wanted == "filled":
        data.survey()
    data.members["first_entry"] = ends - data.members["n_rows"]
    unresolved = np.zeros(len(ends), bool)
    for span in _search.spans(data, layout):
        members = pick(data.members, span)
        fastest = PrecisionPath.EXACT if wanted == "filled" else model._derive(paths)[models[span]]
        data.plan(members, layout, fastest, scoring=True)
        pending = members["n_rows"] > 0
        while pending.any():
            doubtful = np.zeros(len(members), bool)
            for chosen, group in groups(call, members, pending):
                arguments = data.rows, group, layout, parameters, wanted, result
                doubtful[chosen] = call.backend.score(*arguments)
            unresolved[span][pending] = doubtful[pending]
            pending = doubtful & (members["path"] < PrecisionPath.EXACT)
            members["path"][pending] = PrecisionPath.EXACT
            if doubtful.any():
                pending |= data.found_gaps(members)
    return result, unresolved


def _in_slices(
    wanted: str,
    call: Call,
    sample: Sample,
    model: Model,
    dtype: np.dtype,
    check: bool,
    most_rows: int,
) -> tuple[np.ndarray, np.ndarray]:
    """`_scores`, of data that stays on the host."""
    members, models = sample.members(), sample.positions(model.batch_shape)
    rows, counts = sample.x.reshape(-1, model.n_dims), members["n_rows"]
    parameters = model._derive(packed).parameters.reshape(-1, model._layout.size)
    unresolved, places = np.zeros(len(members), bool), counts.cumsum() - counts

    def fetched(segment: slices.Segment) -> tuple[slices.Segment, Data]:
        firsts = members["first_row"][segment.members] + segment.start
        x, firsts = executor.put_runs(call, rows, firsts, segment.counts, dtype)
        own = Sample(x, Extent.ragged(segment.counts), None, None, firsts.shape)
        data = Data(call, own, dtype, check)
        data.members["first_row"] = firsts  # Members that broadcast share their rows.
        return segment, data

    def scored(part: tuple[slices.Segment, Data]) -> tuple[slice | np.ndarray, Array]:
        segment, data = part
        chosen = segment.members
        used, data.members["slot"] = np.unique(models[chosen], return_inverse=True)
        try:
            found, lost = _scores(wanted, data, model, call.send(parameters[used]), models[chosen])
        except ValueError:
            refuse_bad_values(sample.x, None, dtype, check)  # with its place in the whole
            raise
        unresolved[chosen] |= lost
        return segment.among(places), found

    segments = slices.segments(counts, most_rows, overhead=1 + model._layout.size // model.n_dims)
    parts = executor.fed(call, segments, fetched)
    return executor.gather(parts, scored, int(counts.sum()), np), unresolved


def _report_lost_rows(members: np.ndarray) -> None:
    if members.any():
        warn(
            f"Some rows of x{checks.for_members(members)} are so far from every component that "
            "their squared distances overflow. Their results are NaN, or -1 for a label; logpdf "
            "gives -inf there."
        )
