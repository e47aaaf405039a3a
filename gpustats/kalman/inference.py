"""Likelihoods, gradients, filtering and smoothing."""

from gpustats._runtime.arrays import Array, ArrayLike
from gpustats._runtime.covariates import Covariates
from gpustats._runtime.device import Device
from gpustats._runtime.tabular import tabular
from gpustats._statespace import sources
from gpustats._statespace.passes import Passes
from gpustats._statespace.records import Total
from gpustats.kalman._arguments import SERIES, AnyModel, job_of, series_of, work_of
from gpustats.kalman.model import Model
from gpustats.kalman.results import Filtered, Smoothed, ValueAndGradient

_MOMENTS = {"mean": -2, "variance": -2}
_FILTERED = SERIES._replace(
    by_row=_MOMENTS | {"innovations": -2, "covariance": -3}, by_column={"innovations": -1}
)


@tabular(SERIES, work_of)
def log_likelihood(
    y: ArrayLike,
    model: AnyModel,
    *,
    predictors: ArrayLike | None = None,
    after: Filtered | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    covariates: Covariates = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The exact log-likelihood of each series. Like all of this family, it computes in float64.

    An observation adds nothing while a diffuse start leaves its variance infinite, as in R.

    Parameters
    ----------
    y : (..., T, E) array, or (T,) for one series of one channel
        NaN marks a missing entry.
    model : Model or LinearGaussian
    predictors : (..., T, P) array, optional
        For a model that has coefficients.
    after : Filtered, optional
        The series go on from where that filter ended, and their earlier steps are not counted.
    lengths : (B,) integers, optional
        Of a ragged batch, whose rows come one series after another.
    covariates : dict of (..., T) arrays, or a data frame
        Those that the model names.
    by, device, check
        The common options; see `gpustats`.

    Returns
    -------
    (...) float64 array

    Examples
    --------
    >>> from gpustats.kalman import structural
    >>> print(log_likelihood([1.0, 2.0], structural()).round(6))
    -1.634911
    """
    series = series_of(y, model, predictors, lengths, covariates)
    with series.call(device, check) as call:
        return job_of(call, series, model, after).score()


@tabular(SERIES, work_of)
def log_likelihood_and_gradient(
    y: ArrayLike,
    model: AnyModel,
    *,
    predictors: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    covariates: Covariates = None,
    device: Device = None,
    check: bool = True,
) -> ValueAndGradient:
    """Each series' log-likelihood, and its derivatives by the model's parameters or fields.

    Parameters
    ----------
    y, model, predictors, lengths, by, covariates, device, check
        As in `log_likelihood`.

    Returns
    -------
    ValueAndGradient
        The gradient is a dict of arrays with the batch's axes. That by a covariance is symmetric,
        and counts each entry off the diagonal once.

    Examples
    --------
    >>> from gpustats.kalman import structural
    >>> print(log_likelihood_and_gradient([1.0, 2.0], structural()).gradient["level"].round(6))
    -0.111111
    """
    series = series_of(y, model, predictors, lengths, covariates)
    with series.call(device, check) as call:
        job = job_of(call, series, model, is_gradient=True)
        totals = job.run(Passes.differentiate)[0]
        slopes = totals[:, Total.END :]
        if isinstance(model, Model):
            found = {
                name: own.copy() for name, own in model._outline.variables.split(slopes).items()
            }
        else:
            found = sources.by_field(sources.source_of(model, True).layout, slopes)
        gradient = {name: job.by_member(own) for name, own in found.items()}
        return ValueAndGradient(job.log_likelihood(totals), gradient)


@tabular(_FILTERED, work_of)
def filter(
    y: ArrayLike,
    model: AnyModel,
    *,
    predictors: ArrayLike | None = None,
    after: Filtered | None = None,
    covariance: bool = False,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    covariates: Covariates = None,
    device: Device = None,
    check: bool = True,
) -> Filtered:
    """The state at each step, given the observations up to it, and the standardised innovations.

    Parameters
    ----------
    y, model, predictors, after, lengths, by, covariates, device, check
        As in `log_likelihood`.
    covariance : bool
        Whether to keep each step's whole covariance.

    Returns
    -------
    Filtered

    Examples
    --------
    >>> from gpustats.kalman import structural
    >>> filter([1.0, 4.0], structural()).mean.round(6)
    array([[1.],
           [3.]])
    """
    series = series_of(y, model, predictors, lengths, covariates)
    names = "mean", "variance", "innovations", "state", *["covariance"] * bool(covariance)
    with series.call(device, check) as call:
        job = job_of(call, series, model, after)
        totals, out = job.run(Passes.filter, names)
        mean, variance, matrices, innovations = job.by_step(out[:4])
        value, state = job.log_likelihood(totals), job.by_member(out.state)
        return Filtered(value, mean, variance, matrices, innovations, state, model.state_names)


@tabular(SERIES._replace(by_row=_MOMENTS), work_of)
def smooth(
    y: ArrayLike,
    model: AnyModel,
    *,
    predictors: ArrayLike | None = None,
    after: Filtered | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    covariates: Covariates = None,
    device: Device = None,
    check: bool = True,
) -> Smoothed:
    """The state at each step, given the whole series.

    Parameters
    ----------
    y, model, predictors, after, lengths, by, covariates, device, check
        As in `log_likelihood`.

    Returns
    -------
    Smoothed

    Examples
    --------
    >>> from gpustats.kalman import structural
    >>> smooth([1.0, 4.0], structural()).mean.round(6)
    array([[2.],
           [3.]])
    """
    series = series_of(y, model, predictors, lengths, covariates)
    with series.call(device, check) as call:
        job = job_of(call, series, model, after)
        totals, out = job.run(Passes.smooth, _MOMENTS)
        mean, variance = job.by_step(out[:2])
        return Smoothed(job.log_likelihood(totals), mean, variance, model.state_names)
