"""Expectation-maximisation: one step, or a whole fit."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpustats._core import checks, pieces
from gpustats._core.arrays import ArrayLike, as_array, to_host
from gpustats._core.device import Device
from gpustats._core.philox import Rng, key_from
from gpustats._core.progress import Progress
from gpustats._gaussian.covariances import COVARIANCE_AXES
from gpustats.mixture import _diagnosis, _restarts, _start
from gpustats.mixture._data import Sample
from gpustats.mixture._em import Runs, iterate, unpack
from gpustats.mixture._layout import Layout
from gpustats.mixture._opening import opened
from gpustats.mixture._records import Rule
from gpustats.mixture._restarts import Settings, Start
from gpustats.mixture.model import Model
from gpustats.mixture.results import EMStep, Fit


def em_step(
    x: ArrayLike,
    model: Model,
    *,
    reg_covar: float = 1e-6,
    reg_relative: bool = False,
    sample_weight: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> EMStep:
    """One iteration of EM.

    Parameters
    ----------
    x : (..., N, D) array
        NaN is missing. One data set may be a Dask array, or larger than the card.
    model : Model
    reg_covar, reg_relative, sample_weight, lengths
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
    sample = Sample.lazily(x, lengths, sample_weight).under(model)
    rule, layout = Rule(checks.as_number(reg_covar, "reg_covar", 0), 0.0, 1), model._layout
    with opened(sample, dtype, device, check) as data:
        data.require_rows(1)
        parts = []
        for span in data.each(_restarts.spans(data, layout)):
            variances = _restarts.floor_variances(data, span, reg_relative)
            runs = Runs.from_model(data, model, span)
            iterate(data, runs, rule, variances=variances, score=False)
            total = np.where(runs.failed, np.nan, runs.members["log_likelihood"])
            parts.append((*unpack(data, runs, rule)[:3], total))
        log_weights, means, covariances, total = (
            array.reshape(data.batch_shape + array.shape[1:]) for array in pieces.concatenate(parts)
        )
        updated = Model._of(log_weights, means, covariances, model.covariance_type)
        _diagnosis.report_failures(updated.failed & ~model.failed)
        return EMStep(updated, data.call.hand_over(total))


def fit(
    x: ArrayLike,
    n_components: int,
    *,
    covariance_type: str | None = None,
    init: str | Model = "kmeans",
    means_init: ArrayLike | None = None,
    labels_init: ArrayLike | None = None,
    n_init: int = 1,
    max_iter: int = 100,
    tol: float = 1e-3,
    reg_covar: float = 1e-6,
    reg_relative: bool = False,
    sample_weight: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    rng: Rng = None,
    progress: bool = True,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Fit:
    """Fit one mixture to each data set by EM. Ctrl-C stops the iterations and keeps the model.

    Parameters
    ----------
    x : (..., N, D) array
        NaN is missing. One data set may be a Dask array, or larger than the card.
    n_components : int
    covariance_type : "full", "tied", "diag" or "spherical"
        By default "full", or that of the model in `init`.
    init : str or Model
        The first components are the clusters of rows around some centres. "k-means++" and
        "random_from_data" draw those from the rows; "kmeans" then moves them by Lloyd's algorithm;
        "scale-free" does so in coordinates where the columns are standardised and uncorrelated,
        which finds stretched clusters. "random" shares each row out at random.
    means_init : (..., K, D) array, optional
        Start from these means. The rows nearest to each give its weight and covariance.
    labels_init : (..., N) array, optional
        Start from these clusters, numbered from 0. A row labelled -1 has no say in the start.
    n_init : int
        The number of starts, all run at once. Each member keeps the fit with the highest
        likelihood, and one with a collapsed component only if it has no other.
    max_iter : int
    tol : float
        A member has converged when its log-likelihood per row changes by less than this.
        0 runs `max_iter` iterations.
    reg_covar : float
        Added to the diagonal of each covariance.
    reg_relative : bool
        Whether `reg_covar` is a fraction of each column's variance, so that units do not matter.
    sample_weight : (..., N) array, optional
        How many times each row counts.
    lengths : (B,) array, optional
        The rows in each member of a ragged batch; `x` is then (rows, D).
    rng, progress, dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    Fit

    Examples
    --------
    >>> result = fit([-5.1, -4.9, 4.9, 5.1], 2, rng=0)
    >>> np.sort(result.model.means[:, 0]).round(3), bool(result.converged)
    (array([-5.,  5.]), True)
    """
    sample = Sample.lazily(x, lengths, sample_weight)
    if covariance_type is None:
        covariance_type = init.covariance_type if isinstance(init, Model) else "full"
    layout = checked_layout(n_components, sample, covariance_type)
    settings = Settings.checked(n_init, max_iter, tol, reg_covar, reg_relative)
    sample, start = checked_start(sample, layout, settings, init, means_init, labels_init)
    key = key_from(0 if rng is None and isinstance(start, Model) else rng)  # It draws nothing.
    bar = Progress("mixture.fit", settings.rule.max_iter, progress)
    with bar, opened(sample, dtype, device, check) as data:
        result = _restarts.fit(data, layout, start, settings, key, bar)

    bar.raise_if_interrupted(result)
    reasons = np.asarray(result.stop_reason)
    if np.count_nonzero(failed := reasons == "failed"):
        _diagnosis.report_failures(failed & ~init.failed if isinstance(init, Model) else failed)
    checks.report_unconverged(reasons, settings.rule.tol, settings.rule.max_iter)
    remedy = "lower reg_covar" if settings.relative else "rescale it, or pass reg_relative=True"
    _diagnosis.report_degenerate(result, settings.rule.reg_covar, remedy)
    return result


def checked_layout(n_components: Any, sample: Sample, covariance_type: Any) -> Layout:
    checks.require_choice(covariance_type, "covariance_type", *COVARIANCE_AXES)
    n_components = checks.as_integer(n_components, "n_components", 1)
    return Layout(n_components, sample.x.shape[-1], covariance_type)


def checked_start(
    sample: Sample,
    layout: Layout,
    settings: Settings,
    init: Any,
    means: ArrayLike | None = None,
    labels: ArrayLike | None = None,
) -> tuple[Sample, Start]:
    """The start, and the sample broadcast against it."""
    if isinstance(init, str):
        checks.require_choice(init, "init", *_start.NAMES)
    elif not isinstance(init, Model):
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
    if isinstance(init, str) and means is None and labels is None:
        return sample, lambda starter: starter.named(init)
    if settings.n_init != 1:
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


def _start_from_means(sample: Sample, layout: Layout, value: ArrayLike) -> tuple[Sample, Start]:
    means = checks.finite_parameter(value, "means_init", "D")
    means = means[:, None] if means.ndim == 1 else means
    checks.require_trailing(means, "means_init", layout[:2], "to match n_components and x")
    sample = sample.broadcast_with("means_init", means.shape[:-2])
    flat, positions = means.reshape(-1, *layout[:2]), sample.positions(means.shape[:-2])
    return sample, lambda starter: starter.from_means(flat[positions[starter.sources]])


def _start_from_labels(sample: Sample, layout: Layout, value: ArrayLike) -> tuple[Sample, Start]:
    labels = to_host(as_array(value, "labels_init"))
    valid = (labels >= -1) & (labels < layout.n_components) & (labels == np.round(labels))
    remedy = f"a label must be a whole number from 0 to {layout.n_components - 1}, or -1."
    checks.reject(~valid, labels, "labels_init", remedy)
    sample = sample.labelled(labels, "labels_init")
    if labels.size and (labels < 0).all(axis=-1).any():
        raise ValueError("labels_init is -1 for every row of a data set; label some of them.")
    return sample, lambda starter: starter.from_labels()
