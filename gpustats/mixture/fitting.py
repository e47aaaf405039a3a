"""Expectation-maximisation: one step, or a whole fit."""

from collections.abc import Iterable, Sized
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpustats._fitting.conjugate import Prior
from gpustats._latent import eigenmodels, scope, search
from gpustats._latent.rows import Inputs
from gpustats._runtime import checks, frames, pieces
from gpustats._runtime.arrays import FLOAT32, ArrayLike, as_array, to_host, working_dtype
from gpustats._runtime.device import Device
from gpustats._runtime.philox import Rng, key_from
from gpustats._runtime.progress import Progress
from gpustats._runtime.tabular import Translation, tabular
from gpustats.distributions import MultivariateNormal
from gpustats.distributions._gaussian.covariances import COVARIANCE_AXES
from gpustats.mixture import _adapting, _diagnosis, _general, _search, _starts, errors, streaming
from gpustats.mixture._columns import Floor, with_default_floor
from gpustats.mixture._data import ROWS, Data, Sample, work_of
from gpustats.mixture._em import Runs, iterate, spans, unpack
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._opening import opened
from gpustats.mixture._records import IterationRule
from gpustats.mixture._search import Settings, Start
from gpustats.mixture.general import GeneralModel
from gpustats.mixture.model import Model, require_model
from gpustats.mixture.results import EMStep, Fit


def _match_means(call: Translation) -> None:
    means = call.arguments["means_init"]
    call.arguments["means_init"] = frames.in_order(means, call.labels.columns, "means_init")


_FIT = ROWS._replace(after_columns=_match_means, afterwards=errors.refer)


@tabular(ROWS, work_of)
def em_step(
    x: ArrayLike,
    model: Model | GeneralModel,
    *,
    fixed: str | Iterable[str] = (),
    prior: Prior | None = None,
    reg_covar: float | None = None,
    reg_relative: bool = False,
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
) -> EMStep:
    """One iteration of EM.

    Parameters
    ----------
    x : (..., N, D) array
        NaN is missing. One data set may be a Dask array, or larger than the card.
    model : Model or GeneralModel
    predictors, weight_predictors, trials, offset, point_noise
        As in `fit`.
    fixed, prior, reg_covar, reg_relative, sample_weight, lengths, by
        As in `fit`.
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    model : Model
        The updated mixture. A component that no row belongs to keeps its mean and covariance.
    log_likelihood : (...) float64 array
        The weighted total over the rows, under the model that was passed in.

    Examples
    --------
    >>> model, _ = em_step([1.0, 2.0, 6.0], Model([1.0], [0.0], [[[1.0]]]))
    >>> model.means
    array([[3.]])
    """
    inputs = Inputs(
        x, lengths, predictors, weight_predictors, trials, offset, sample_weight, point_noise
    )
    floor, is_general = Floor.checked(reg_covar, reg_relative), _general.is_needed(inputs, model)
    options = None if is_general else _adapting.checked(fixed, prior)
    if floor.relative and (is_general or options):
        raise ValueError("With these options, em_step takes reg_covar only in the data's units.")
    if is_general:
        sums, call = _general.scope(inputs, model, may_be_lazy=True).statistics(device, check)
        following = _general.lowered(scope.updated(sums, fixed, prior, floor.reg_covar))
        return EMStep(following, call.hand_over(np.array(sums.log_likelihood)))
    model = require_model(model)
    sample = Sample.lazily(x, lengths, sample_weight).under(model)
    with opened(sample, dtype, device, check) as data:
        data.require_rows(1)
        if options:
            found = streaming.statistics_of(data, model)
            updated = _adapting.adapted(found.model, found.moments, options, floor.reg_covar)
            _diagnosis.report_failures(updated.failed & ~model.failed, data.unusable)
            return EMStep(updated, data.call.hand_over(np.array(found.log_likelihood)))
        updated, total = _stepped(data, model, floor)
        if floor.reg_covar is None and np.any(updated.failed & ~model.failed):
            found = streaming.statistics_of(data, model)  # They outlast a singular covariance.
            updated = streaming.maximised(found, None, sample.x.dtype == FLOAT32)
            total = np.where(updated.failed, np.nan, found.log_likelihood)
        _diagnosis.report_failures(updated.failed & ~model.failed, data.unusable)
        return EMStep(updated, data.call.hand_over(total))


def _stepped(data: Data, model: Model, floor: Floor) -> tuple[Model, np.ndarray]:
    """The default floor is added afterwards, which saves the passes that would survey the data."""
    layout, rule, parts = model._layout, IterationRule(floor.reg_covar or 0.0, 0.0, 1), []
    for span in data.each(spans(data, layout)):
        variances = data.call.send(data.columns.variances[span]) if floor.relative else None
        runs = Runs.from_model(data, model, span)
        iterate(data, runs, rule, variances=variances, score=False)
        total = np.where(runs.failed, np.nan, runs.members["log_likelihood"])
        parts.append((*unpack(data, runs, rule)[:3], total))
    log_weights, means, covariances, total = pieces.concatenate(parts)
    if floor.reg_covar is None:
        found = log_weights, means, layout.as_matrices(covariances)
        before = model._broadcast_to(data.batch_shape)
        matrices = with_default_floor(before, *found, data.sample.x.dtype == FLOAT32)
        covariances = layout.as_covariances(matrices)
    log_weights, means, covariances, total = (
        array.reshape(data.batch_shape + array.shape[1:])
        for array in (log_weights, means, covariances, total)
    )
    return Model._of(log_weights, means, covariances, model.covariance_type), total


@tabular(_FIT, work_of)
def fit(
    x: ArrayLike,
    n_components: int,
    *,
    component: Any = None,
    covariance_type: str | None = None,
    background: bool | tuple[ArrayLike, ArrayLike] = False,
    init: str | Model | GeneralModel | None = None,
    means_init: ArrayLike | None = None,
    labels_init: ArrayLike | None = None,
    n_init: int | None = None,
    max_iter: int | None = None,
    tol: float | None = None,
    fixed: str | Iterable[str] = (),
    prior: Prior | None = None,
    reg_covar: float | None = None,
    reg_relative: bool = False,
    predictors: ArrayLike | None = None,
    weight_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    point_noise: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    rng: Rng = None,
    progress: bool = True,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Fit:
    """Fit one mixture to each data set by maximum likelihood.

    Parameters
    ----------
    x : (..., N, D) array
        NaN is missing. One data set may be a Dask array, or larger than the card.
    n_components : int
    component : class of `distributions`, or a tuple with one for each column
        Gaussians by default. A class of one number is fitted to each column. ``given`` holds some
        of its parameters, as in ``MultivariateT.given(df=5)``.
    covariance_type : "full", "tied", "diag", "spherical", or one of mclust's, such as "VEV"
        For the multivariate normal and t. By default "full", or that of the model in `init`.
    background : bool or (low, high)
        Adds a last component for outliers, uniform over the data's range or over that box.
    init : str, Model or GeneralModel, optional
        By default, starts of several kinds race. A name chooses one kind instead, whose
        components are the clusters of rows around some centres. "k-means++" and
        "random_from_data" draw those from the rows; "kmeans" then moves them by Lloyd's algorithm;
        "scale-free" does so in coordinates where the columns are standardised and uncorrelated,
        which finds stretched clusters. "random" shares each row out at random.
    means_init : (..., K, D) array, optional
        Start from these means. The rows nearest to each give its weight and covariance.
    labels_init : (..., N) array, optional
        Start from these clusters, numbered from 0. A row labelled -1 has no say in the start.
    n_init : int, optional
        The number of starts of a named `init`; one by default. A race has 6 to 128 by the size of
        the job, or at least this many, or just one if this is 1.
        What a component gains by collapsing onto a few rows does not count.
    max_iter : int, optional
        The most iterations after the race: 2,000, or 100 beside a `tol`.
    tol : float, optional
        By default EM is accelerated, and stops within 0.1 nats of its maximum. With a `tol` it
        takes plain steps, until the log-likelihood per row changes by less than that. 0 runs
        `max_iter` iterations.
    fixed : str or list of str
        Parameters that keep their values in `init`: "weights", "component", or one of its own, such
        as "means". Without `init`, the weights can be held equal.
    prior : Prior, optional
    reg_covar : float, optional
        Added to the diagonal of each covariance. The default is 1e-12 of each column's variance.
    reg_relative : bool
        Whether a `reg_covar` that is passed is a fraction of each column's variance.
    predictors : (..., N, P) array, optional
        Makes each component a `distributions.Regression` on these. An intercept is always added.
    weight_predictors : (..., N, Q) array, optional
        Makes the weights a multinomial logit of these.
    trials, offset : number, (..., N) or (..., N, D) array, optional
        Each row's binomial n, and what is added on the link's scale: the log of an exposure.
    point_noise : (..., N, D) or (..., N, D, D) array, optional
        The variances or the covariance of each row's measurement error. The Gaussians that are
        fitted are those of the true values.
    sample_weight : (..., N) array, optional
        How many times each row counts.
    lengths : (B,) array, optional
        The rows in each member of a ragged batch; `x` is then (rows, D).
    by : (rows,) keys, or several columns of them, optional
        In place of `lengths`, each row's member, in any order. See `gpustats`.
    rng, progress, dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    Fit
        Unless the start was given, the components are in order of their first mean.

    Examples
    --------
    >>> result = fit([-5.1, -4.9, 4.9, 5.1], 2, rng=0)
    >>> result.model.means[:, 0].round(3), bool(result.converged)
    (array([-5.,  5.]), True)
    """
    inputs = Inputs(
        x, lengths, predictors, weight_predictors, trials, offset, sample_weight, point_noise
    )
    settings = Settings.checked(n_init, max_iter, tol, reg_covar, reg_relative)
    kind = None if covariance_type is None else eigenmodels.checked(covariance_type)
    is_gaussian = component is None or component is MultivariateNormal
    has_options = (
        background is not False
        or prior is not None
        or not isinstance(fixed, Sized)
        or len(fixed) > 0
    )
    if (
        has_options
        or not is_gaussian
        or kind in eigenmodels.OTHERS
        or _general.is_needed(inputs, init)
    ):
        if isinstance(init, str) or means_init is not None or labels_init is not None:
            raise ValueError(
                "With these options the only start that can be given is a model, as init."
            )
        working_dtype(dtype)
        request = _general.request(n_components, component, kind, background, init, fixed)
        floor, key = settings.floor, key_from(rng if init is None else 0)
        own = search.Settings(
            settings.limits, settings.n_init, prior, key, floor.reg_covar, floor.relative
        )
        return _general.fit(inputs, request, own, progress, device, check)

    sample = Sample.lazily(x, lengths, sample_weight)
    layout = checked_layout(
        n_components, sample, kind or (init.covariance_type if isinstance(init, Model) else "full")
    )
    sample, start = checked_start(sample, layout, settings, init, means_init, labels_init)
    key = key_from(0 if rng is None and isinstance(start, Model) else rng)  # It draws nothing.
    bar = Progress("mixture.fit", settings.n_steps(start), progress)
    with bar, opened(sample, dtype, device, check) as data:
        result = _search.fit(data, layout, start, settings, key, bar)

    bar.raise_if_interrupted(result)
    reasons = np.asarray(result.stop_reason)
    if np.count_nonzero(failed := reasons == "failed"):
        failed = failed & ~init.failed if isinstance(init, Model) else failed
        _diagnosis.report_failures(failed, data.unusable)
    settings.limits.report(reasons)
    _diagnosis.report_degenerate(result, settings.floor.reg_covar)
    return result


def checked_layout(n_components: Any, sample: Sample, covariance_type: Any) -> ParameterLayout:
    checks.require_choice(covariance_type, "covariance_type", *COVARIANCE_AXES)
    n_components = checks.as_integer(n_components, "n_components", 1)
    return ParameterLayout(n_components, sample.x.shape[-1], covariance_type)


def checked_start(
    sample: Sample,
    layout: ParameterLayout,
    settings: Settings,
    init: Any,
    means: ArrayLike | None = None,
    labels: ArrayLike | None = None,
) -> tuple[Sample, Start]:
    """The start, and the sample broadcast against it."""
    if isinstance(init, str):
        checks.require_choice(init, "init", *_starts.NAMES)
    elif init is not None and not isinstance(init, Model):
        raise TypeError(
            f"init is of type {type(init).__name__}; pass the name of a start or a mixture.Model. "
            "Arrays go in means_init or labels_init."
        )
    options = {
        "init": init if init != "kmeans" else None,
        "means_init": means,
        "labels_init": labels,
    }
    given = [name for name, value in options.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} each give a start; pass only one of them.")
    if not isinstance(init, Model) and means is None and labels is None:
        return sample, init
    if settings.n_init not in (None, 1):
        raise ValueError(
            f"n_init is {settings.n_init}, but every start from {given[0]} would be the same."
        )
    if means is not None:
        return _start_from_means(sample, layout, means)
    if labels is not None:
        return _start_from_labels(sample, layout, labels)
    if init.n_components != layout.n_components:
        raise ValueError(f"init has {init.n_components} components, not {layout.n_components}.")
    if init.covariance_type != layout.covariance_type:
        raise ValueError(
            f"init has covariance_type {init.covariance_type!r}, not {layout.covariance_type!r}. "
            "To change the type, pass its means as means_init."
        )
    return sample.under(init, "init"), init


def _start_from_means(
    sample: Sample, layout: ParameterLayout, value: ArrayLike
) -> tuple[Sample, Start]:
    means = checks.finite_parameter(value, "means_init", "D")
    means = means[:, None] if means.ndim == 1 else means
    checks.require_trailing(means, "means_init", layout[:2], "to match n_components and x")
    sample = sample.broadcast_with("means_init", means.shape[:-2])
    flat, positions = means.reshape(-1, *layout[:2]), sample.positions(means.shape[:-2])
    return sample, lambda starter: starter.from_means(flat[positions[starter.sources]])


def _start_from_labels(
    sample: Sample, layout: ParameterLayout, value: ArrayLike
) -> tuple[Sample, Start]:
    labels = to_host(as_array(value, "labels_init"))
    valid = (labels >= -1) & (labels < layout.n_components) & (labels == np.round(labels))
    remedy = f"a label must be a whole number from 0 to {layout.n_components - 1}, or -1."
    checks.reject(~valid, labels, "labels_init", remedy)
    sample = sample.labelled(labels, "labels_init")
    if labels.size and (labels < 0).all(axis=-1).any():
        raise ValueError("labels_init is -1 for every row of a data set; label some of them.")
    return sample, lambda starter: starter.from_labels()
