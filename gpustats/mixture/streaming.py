"""EM in its two halves, for data that comes a chunk at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpustats._fitting.conjugate import Prior
from gpustats._latent import scope
from gpustats._latent.rows import Inputs
from gpustats._latent.scope import GeneralStatistics
from gpustats._runtime import checks
from gpustats._runtime.arrays import ArrayLike
from gpustats._runtime.device import Device
from gpustats._runtime.statistics import Additive
from gpustats._runtime.tabular import Roles, tabular
from gpustats.mixture import _adapting, _diagnosis, _general, _records
from gpustats.mixture._columns import Floor, with_default_floor
from gpustats.mixture._data import ROWS, Data, Sample, groups, work_of
from gpustats.mixture._em import Runs, spans
from gpustats.mixture._merging import whitened_sums
from gpustats.mixture._opening import opened
from gpustats.mixture._records import Mode, PrecisionPath, State
from gpustats.mixture._reference.maximisation import propose
from gpustats.mixture.general import GeneralModel
from gpustats.mixture.model import Model, packed, require_model


@dataclass(frozen=True, eq=False)
class Statistics(Additive):
    """All that some rows tell EM about a model, in NumPy. Those of different rows add up.

    Attributes
    ----------
    model : Model
        The one under which they were taken.
    log_likelihood : (...) array
        The weighted total over the rows.
    n_rows : (...) array
        How many have a weight above zero.
    moments : (..., K, M) array
        Each component's weighted moments of the rows, which are first whitened by that component.
    """

    model: Model
    log_likelihood: np.ndarray
    n_rows: np.ndarray
    moments: np.ndarray = field(repr=False)

    @property
    def counts(self) -> np.ndarray:
        """(..., K): the weight of the rows that each component is responsible for."""
        return self.moments[..., 0]


@tabular(ROWS._replace(keeps_members=True), work_of)
def statistics(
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
) -> Statistics | GeneralStatistics:
    """The E-step for any number of rows, even none. Its arithmetic is always float64.

    Parameters
    ----------
    x, model, sample_weight, lengths, by, dtype, device, check
        As in `em_step`.
    predictors, weight_predictors, trials, offset, point_noise
        As in `fit`.

    Returns
    -------
    Statistics
        Add those of all chunks, and pass the sum to `update`.

    Examples
    --------
    >>> model = Model([1.0], [0.0], [[[1.0]]])
    >>> total = sum(statistics(chunk, model) for chunk in ([1.0, 2.0], [6.0]))
    >>> update(total).means
    array([[3.]])
    """
    inputs = Inputs(
        x, lengths, predictors, weight_predictors, trials, offset, sample_weight, point_noise
    )
    if _general.is_needed(inputs, model):
        return _general.scope(inputs, model, may_be_lazy=True).statistics(device, check)[0]
    model = require_model(model)
    sample = Sample.lazily(x, lengths, sample_weight).under(model)
    with opened(sample, dtype, device, check) as data:
        return statistics_of(data, model)


def statistics_of(data: Data, model: Model) -> Statistics:
    layout, batch = model._layout, data.batch_shape
    n_rows, sums = data.survey().n_counted, np.zeros((len(data.members), *layout.sums_shape))
    for span in data.each(spans(data, layout)):
        runs = Runs.from_model(data, model, span)
        runs.members["path"] = np.maximum(runs.members["path"], PrecisionPath.EXACT)
        state = State(runs.parameters, None, None, None)
        for chosen, group in groups(data.call, runs.members, n_rows[span] > 0):
            found = whitened_sums(data.call, data.rows, group, layout, state, Mode.SOFT)
            sums[span][chosen] = found * group.members["weight_unit"][:, None, None]
    sums = sums.reshape(*batch, *layout.sums_shape)
    model = model._broadcast_to(batch)
    sums[model.failed] = np.nan
    n_rows = n_rows.astype(np.int64).reshape(batch)[()]
    return Statistics(model, sums[..., 0].sum(axis=-1), n_rows, sums[..., 1:])


@tabular(Roles(records=("statistics",)))
def update(
    statistics: Statistics | GeneralStatistics,
    *,
    fixed: str | Iterable[str] = (),
    prior: Prior | None = None,
    reg_covar: float | None = None,
) -> Any:
    """The M-step: the model that `em_step` would give for all the rows behind `statistics`.

    Parameters
    ----------
    statistics : Statistics
    fixed, prior
        As in `fit`.
    reg_covar : float, optional
        Added to the diagonal of each covariance. The default is 1e-12 of each column's variance.

    Returns
    -------
    Model

    Examples
    --------
    >>> update(statistics([1.0, 3.0], Model([1.0], [0.0], [[[9.0]]])), reg_covar=0).covariances
    array([[[1.]]])
    """
    reg_covar = Floor.checked(reg_covar).reg_covar
    if isinstance(statistics, GeneralStatistics) and type(statistics.model) is GeneralModel:
        return _general.lowered(scope.updated(statistics, fixed, prior, reg_covar))
    checks.require_type(statistics, "statistics", Statistics, "what mixture.statistics returns")
    assert isinstance(statistics, Statistics)
    if (unseen := np.asarray(statistics.n_rows == 0)).all() and unseen.size:
        raise ValueError("statistics holds no rows.")
    if options := _adapting.checked(fixed, prior):
        updated = _adapting.adapted(statistics.model, statistics.moments, options, reg_covar)
    else:
        updated = maximised(statistics, reg_covar)
    _diagnosis.report_failures(updated.failed & ~statistics.model.failed, unseen)
    return updated


def maximised(statistics: Statistics, reg_covar: float | None, single: bool = False) -> Model:
    """`single` is whether the rows are known to have been float32."""
    model = statistics.model
    layout, batch, count = model._layout, model.batch_shape, math.prod(model.batch_shape)
    with np.errstate(all="ignore"):
        mean_weight = np.asarray(statistics.counts.sum(axis=-1) / statistics.n_rows)
        sums = np.insert(statistics.moments / mean_weight[..., None, None], 0, 0, axis=-1)
        old = layout.split(model._derive(packed).parameters.reshape(count, layout.size))
        found = _records.Statistics(sums.reshape(count, *layout.sums_shape))
        parameters = propose(found, layout, old, reg_covar or 0.0)
    if reg_covar is None:
        parts = layout.split(parameters)[:3]
        parameters = layout.pack(*parts[:2], with_default_floor(model, *parts, single))
    new = layout.split(parameters)
    failed = np.isnan(new.offsets).any(axis=1) | ~np.isfinite(statistics.log_likelihood).ravel()
    parameters[failed] = np.nan
    arrays = new.log_weights, new.means, layout.as_covariances(new.covariances)
    log_weights, means, covariances = (a.reshape(batch + a.shape[1:]).copy() for a in arrays)
    return Model._of(log_weights, means, covariances, model.covariance_type)
