"""Conditioning a GP on data, once for any number of questions."""

from numpy.typing import DTypeLike

from gpustats._runtime.arrays import ArrayLike
from gpustats._runtime.device import Device
from gpustats._runtime.tabular import tabular
from gpustats.distributions import Distribution
from gpustats.gp import _diagnosis, _inputs, _priors
from gpustats.gp._data import Data, work_of
from gpustats.gp._settings import Settings
from gpustats.gp._tables import POINTS
from gpustats.gp.model import Covariance
from gpustats.gp.posterior import Posterior


@tabular(POINTS, work_of)
def condition(
    x: ArrayLike,
    y: ArrayLike,
    covariance: Covariance,
    *,
    noise: ArrayLike | None = None,
    point_noise: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    predictors: ArrayLike | None = None,
    likelihood: type[Distribution] | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    jitter: bool = True,
    solver: str = "auto",
    n_neighbours: int | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Posterior:
    """Solve for the training data once, for any number of questions.

    Parameters
    ----------
    x : (..., N, D) array
    y : (..., N) or (..., N, outputs) array
    predictors : (..., N, P) array, optional
        The mean is an intercept plus a multiple of each, by generalised least squares. Predictions
        carry the uncertainty of these coefficients. It computes in float64.
    likelihood : class of `gpustats.distributions`, optional
        `Bernoulli`, `Binomial`, `Poisson` or `NegativeBinomial`, in place of Gaussian noise. The
        function is then the log odds or the log of the mean, and its posterior is Laplace's
        approximation, in float64. A negative binomial's `noise` is one over its size.
    trials, offset : number or array shaped like y, optional
        A binomial's n; and what is added to the function, such as the log of an exposure.
    covariance, noise, point_noise, mean, lengths, by
        As for `predict`.
    jitter, solver, n_neighbours, dtype, device, check
        As for `predict`.

    Returns
    -------
    Posterior

    Examples
    --------
    >>> from gpustats.gp import RBF
    >>> posterior = condition([0, 1], [0, 1], RBF(), noise=0.1).append([2], [0])
    >>> posterior.predict_mean([1, 50]).round(3)
    array([0.802, 0.   ])
    """
    given = Data.checked(x, y, point_noise, lengths)
    settings = Settings.checked(jitter, solver, n_neighbours, dtype, given.x, given.y)
    data, settings = _inputs.described(given, settings, predictors, likelihood, trials, offset)
    _inputs.refuse_unused(settings, noise, mean)
    if noise is None and settings.likelihood == "NegativeBinomial":
        raise ValueError("A negative binomial needs noise, which is 1 / size.")
    noise = 0.0 if noise is None and settings.likelihood else noise
    prior = _priors.prior_of(covariance, noise, 0.0 if mean is None else mean, data)
    if check and settings.n_others:
        _diagnosis.report_rounded_points(given)
    return conditioned(
        data, prior, settings, device, check, mean is None and not settings.n_predictors
    )


def conditioned(
    data: Data, prior: _priors.Prior, settings: Settings, device: Device, check: bool, doubted: bool
) -> Posterior:
    """A prior is `doubted` if its mean was left at the default."""
    posterior = Posterior._of(data, prior, settings, device)
    with posterior._call() as call:
        summary = posterior._state(call).summarised(call)
        if check:
            posterior._report(summary)
            _diagnosis.report_rounded_points(data)
    if check and doubted:
        _diagnosis.report_far_level(
            posterior._as_regression() if settings.likelihood else data, prior
        )
    return posterior
