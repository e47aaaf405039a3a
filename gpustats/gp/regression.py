"""Predictions and marginal likelihoods, in one call that keeps nothing."""

from numpy.typing import DTypeLike

from gpustats._runtime.arrays import Array, ArrayLike, as_rows
from gpustats._runtime.device import Device
from gpustats._runtime.tabular import tabular
from gpustats.gp import _priors
from gpustats.gp._backend import BACKENDS, Call
from gpustats.gp._data import Data, work_of
from gpustats.gp._records import SCALE
from gpustats.gp._regression import Regression
from gpustats.gp._settings import Settings
from gpustats.gp._tables import POINTS
from gpustats.gp.model import Covariance
from gpustats.gp.results import Prediction, ValueAndGradient


@tabular(POINTS, work_of)
def predict(
    x: ArrayLike,
    y: ArrayLike,
    x_new: ArrayLike,
    covariance: Covariance,
    *,
    noise: ArrayLike | None = None,
    point_noise: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    lengths_new: ArrayLike | None = None,
    by_new: ArrayLike | None = None,
    jitter: bool = True,
    solver: str = "auto",
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Prediction:
    """The posterior mean and variance of the latent function at new points.

    To predict more than once, or anything else, use `condition`.

    Parameters
    ----------
    x : (..., N, D) array
        Columns may be dates or durations, which count in days.
    y : (..., N) array, or (..., N, outputs) with as many axes as x
        NaN drops that point. Outputs are independent functions with the same prior.
    x_new : (..., M, D) array
    covariance : Covariance
    noise : float or (...) array, optional
        The variance of the observation noise. By default it is a hundredth of the prior variance,
        or zero if there is `point_noise`.
    point_noise : array shaped like y, optional
        Known variances of the single observations, added to `noise`.
    mean : float or (...) array, optional
        The prior's constant mean. By default it is zero, with a warning if y lies far from that.
    lengths, lengths_new : (B,) arrays, optional
        For a ragged batch: x, y and point_noise, or x_new, are then its members' rows in turn.
    by, by_new : keys, or several columns of them, optional
        In place of those, each point's member, in any order. See `gpustats`.
    jitter : bool
        Whether a member that cannot be factored is tried again, with a warning, with a small
        share of the prior variance added to its diagonal.
    solver : "auto" or "cusolver"
        On a GPU, "cusolver" factors with ``cupy.linalg.cholesky``. "auto" does the same unless a
        whole GP fits on chip, where one fused kernel does everything.
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    mean, variance : (..., M) or (..., M, outputs) arrays
        The variance is never negative. Add `noise` for that of a new observation.

    Examples
    --------
    >>> from gpustats.gp import RBF
    >>> mean, variance = predict([0, 1, 2], [0, 1, 0], [1, 50], RBF(), noise=0.1)
    >>> mean.round(3), variance.round(3)
    (array([0.802, 0.   ]), array([0.08, 1.  ]))
    """
    data, x_new = Data.checked(x, y, point_noise, lengths), as_rows(x_new, "x_new")
    settings = Settings.checked(jitter, solver, dtype, data.x, data.y, x_new)
    with Call(BACKENDS, device, check, *data[:3], x_new) as call:
        prior = _priors.prior_of(covariance, noise, 0.0 if mean is None else mean, data)
        work = Regression(call, data, prior, settings, x_new, lengths_new)
        out = work.predictions()
        work.report(doubted=prior if mean is None else None)
        return Prediction(*[call.hand_over(work.queries.unfold(a, data.outputs)) for a in out])


@tabular(POINTS, work_of)
def log_marginal_likelihood(
    x: ArrayLike,
    y: ArrayLike,
    covariance: Covariance,
    *,
    noise: ArrayLike | None = None,
    point_noise: ArrayLike | None = None,
    mean: ArrayLike = 0.0,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    jitter: bool = True,
    solver: str = "auto",
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The log density of `y` under the prior and the noise.

    Parameters
    ----------
    x : (..., N, D) array
    y : (..., N) or (..., N, outputs) array
    covariance, noise, point_noise, mean, lengths, by, jitter, solver, dtype, device, check
        As for `predict`.

    Returns
    -------
    (...) float64 array
        The total over a member's points and outputs.

    Examples
    --------
    >>> from gpustats.gp import RBF
    >>> print(log_marginal_likelihood([0, 1, 2], [0, 1, 0], RBF(), noise=0.1).round(6))
    -3.493578
    """
    data = Data.checked(x, y, point_noise, lengths)
    settings = Settings.checked(jitter, solver, dtype, data.x, data.y)
    with Call(BACKENDS, device, check, *data[:3]) as call:
        work = Regression(call, data, _priors.prior_of(covariance, noise, mean, data), settings)
        values = work.evaluate()
        work.report()
        return call.give(values, work.batch)


@tabular(POINTS, work_of)
def log_marginal_likelihood_and_gradient(
    x: ArrayLike,
    y: ArrayLike,
    covariance: Covariance,
    *,
    noise: ArrayLike | None = None,
    point_noise: ArrayLike | None = None,
    mean: ArrayLike = 0.0,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    jitter: bool = True,
    solver: str = "auto",
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> ValueAndGradient:
    """`log_marginal_likelihood`, and its derivatives.

    Parameters
    ----------
    x : (..., N, D) array
    y : (..., N) or (..., N, outputs) array
    covariance, noise, point_noise, mean, lengths, by, jitter, solver, dtype, device, check
        As for `predict`.

    Returns
    -------
    value : (...) float64 array
    gradient : dict of float64 arrays
        By the logarithm of each of ``covariance.hyperparameters`` and of "noise", and by "mean"
        itself. Each member has its own, even of hyperparameters that the batch shares.

    Examples
    --------
    >>> from gpustats.gp import RBF
    >>> value, gradient = log_marginal_likelihood_and_gradient([0, 1, 2], [0, 1, 0], RBF())
    >>> list(gradient)
    ['variance', 'lengthscale', 'noise', 'mean']
    """
    data = Data.checked(x, y, point_noise, lengths)
    settings = Settings.checked(jitter, solver, dtype, data.x, data.y)
    with Call(BACKENDS, device, check, *data[:3]) as call:
        work = Regression(
            call, data, _priors.prior_of(covariance, noise, mean, data), settings, gradient=True
        )
        rows = work.gradients()
        work.report(rows)
        rows = call.give(rows, work.batch)
        gradient = {name: view[()] for name, view in work.layout.split(rows).items()}
        return ValueAndGradient(rows[..., SCALE][()], gradient)
