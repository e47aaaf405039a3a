"""Predictions and marginal likelihoods, in one call that keeps nothing."""

from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from gpustats._runtime.arrays import Array, ArrayLike, as_rows
from gpustats._runtime.device import Device
from gpustats._runtime.tabular import tabular
from gpustats.gp import _priors, _solvers
from gpustats.gp._backend import BACKENDS, Call
from gpustats.gp._data import Data, work_of
from gpustats.gp._records import SCALE
from gpustats.gp._regression import Regression
from gpustats.gp._settings import Settings
from gpustats.gp._tables import POINTS
from gpustats.gp._vecchia.posterior import VecchiaGP
from gpustats.gp.conditioning import conditioned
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
    n_neighbours: int | None = None,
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
    solver : "auto", "cusolver", "series" or "vecchia"
        "auto" takes the quickest exact way. "cusolver" factors whole matrices, on a GPU with
        ``cupy.linalg.cholesky``. "series" is exact and linear in N, for one column under sums and
        products of `Matern`, `Oscillator`, `Constant`, `Linear` and `White`. "vecchia" is linear in
        N for any covariance, and is an approximation. It computes in float64.
    n_neighbours : int, optional
        Those on which "vecchia" conditions each point; by default 30.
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
    settings = Settings.checked(jitter, solver, n_neighbours, dtype, data.x, data.y, x_new)
    prior = _priors.prior_of(covariance, noise, 0.0 if mean is None else mean, data)
    if solver != "cusolver" and _is_linear(data, covariance, solver):
        posterior = conditioned(data, prior, settings, device, check, mean is None)
        return posterior.predict(x_new, lengths_new=lengths_new, check=check)
    with Call(BACKENDS, device, check, *data[:3], x_new) as call:
        work = Regression(call, data, prior, settings, x_new, lengths_new, False, mean is None)
        out = [call.hand_over(work.queries.unfold(a, data.outputs)) for a in work.predictions()]
        work.report()
        return Prediction(*out)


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
    n_neighbours: int | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The log density of `y` under the prior and the noise.

    Parameters
    ----------
    x : (..., N, D) array
    y : (..., N) or (..., N, outputs) array
    covariance, noise, point_noise, mean, lengths, by
        As for `predict`.
    jitter, solver, n_neighbours, dtype, device, check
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
    settings = Settings.checked(jitter, solver, n_neighbours, dtype, data.x, data.y)
    prior = _priors.prior_of(covariance, noise, mean, data)
    if solver == "vecchia":
        return conditioned(data, prior, settings, device, check, False).log_marginal_likelihood
    with Call(BACKENDS, device, check, *data[:3]) as call:
        work = Regression(call, data, prior, settings)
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
    n_neighbours: int | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> ValueAndGradient:
    """`log_marginal_likelihood`, and its derivatives.

    Parameters
    ----------
    x : (..., N, D) array
    y : (..., N) or (..., N, outputs) array
    covariance, noise, point_noise, mean, lengths, by
        As for `predict`.
    jitter, solver, n_neighbours, dtype, device, check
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
    settings = Settings.checked(jitter, solver, n_neighbours, dtype, data.x, data.y)
    prior = _priors.prior_of(covariance, noise, mean, data)
    with Call(BACKENDS, device, check, *data[:3]) as call:
        if solver == "vecchia":
            posterior = conditioned(data, prior, settings, device, check, False)
            state, batch = cast(VecchiaGP, posterior._state(call)), posterior.batch_shape
            rows = call.hand_over(
                state.totals(call)[1].reshape(*batch, posterior._rows().rows.shape[1])
            )
        else:
            work = Regression(call, data, prior, settings, gradient=True)
            rows = work.gradients()
            work.report(rows)
            rows = call.give(rows, work.batch)
        layout = covariance._derive(_priors.layout_of, data.x.shape[-1])
        gradient = {name: view[()] for name, view in layout.split(rows).items()}
        return ValueAndGradient(rows[..., SCALE][()], gradient)


def _is_linear(data: Data, covariance: Covariance, solver: str) -> bool:
    """Whether predictions come from a solver that takes linear time. No factor is kept here, so
    only the longest member matters."""
    if solver != "auto" or data.x.shape[-2] <= _solvers.MOST_FACTORED:
        return solver != "auto"
    _priors.require_covariance(covariance)
    n_dims, longest = data.x.shape[-1], np.array([data.extents()[0].longest])
    structure = covariance._derive(_priors.layout_of, n_dims).structure
    return _solvers.for_posterior(solver, structure, n_dims, longest) != solver
