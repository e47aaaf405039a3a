"""Predictions and marginal likelihoods, in one call that keeps nothing."""

from typing import NamedTuple

from numpy.typing import DTypeLike

from gpustats._core import checks
from gpustats._core.arrays import FLOAT64, Array, ArrayLike, Shape, as_rows
from gpustats._core.call import Call
from gpustats._core.device import Device
from gpustats.gp import _dense, _diagnosis, _priors
from gpustats.gp._data import Data, Extent, Queries
from gpustats.gp._plans import MOST_KEPT, plan_for
from gpustats.gp._records import SCALE, Group, Moments, Problem
from gpustats.gp._settings import BACKENDS, Settings
from gpustats.gp.model import Covariance
from gpustats.gp.results import Prediction, ValueAndGradient


class _Arrangement(NamedTuple):
    """All that follows from a call's hyperparameters and shapes."""

    layout: _priors.Layout
    priors: Array
    batch: Shape
    queries: Queries
    groups: list[Group]
    n_tasks: int


class _Regression:
    """One call's problem, tasks and summary."""

    def __init__(
        self,
        call: Call,
        data: Data,
        prior: _priors.Prior,
        settings: Settings,
        x_new: Array | None = None,
        lengths_new: ArrayLike | None = None,
        gradient: bool = False,
    ) -> None:
        covariance, noise, mean = prior
        _priors.require_covariance(covariance)
        self._call, self._data, self._covariance, self._x_new = call, data, covariance, x_new
        # Arranging a small call takes longer than its kernel, so the covariance keeps the result.
        key = None
        plain = data.lengths is lengths_new is data.point_noise is None and not data.outputs
        if plain and isinstance(noise, (float, int)) and isinstance(mean, (float, int)):
            shapes = data.x.shape, data.y.shape, None if x_new is None else x_new.shape
            key = shapes, noise, mean, settings, gradient, call.place, call.capacity(1)
        found: _Arrangement | None = covariance._derived.get(key)
        if found:
            self.problem = settings.problem(call, data, found.layout.form, found.priors, x_new)
        else:
            found, self.problem = self._arrange(prior, settings, lengths_new, gradient)
            on_chip = all(group.capacity for group in found.groups)
            if key and on_chip and found.n_tasks <= MOST_KEPT and not found.queries.folded:
                covariance._remember(key, found)
        self.layout, _, self.batch, self.queries, self.groups, n_tasks = found
        self.summary = call.xp.ndarray((n_tasks, 2), FLOAT64)

    def _arrange(
        self,
        prior: _priors.Prior,
        settings: Settings,
        lengths_new: ArrayLike | None,
        gradient: bool,
    ) -> tuple[_Arrangement, Problem]:
        call, data, n_dims = self._call, self._data, self._data.x.shape[-1]
        layout = self._covariance._derive(_priors.layout_of, n_dims)
        priors = _priors.on_backend(call, *prior, n_dims)
        batch = data.batch_with(priors.batch_shape)
        queries = Queries(None, Extent((), 0), (), ())
        if self._x_new is not None:
            queries = Queries.checked(self._x_new, lengths_new, batch, n_dims)
        problem = settings.problem(call, data, layout.form, priors.values.rows, queries.x_new)
        sizes = problem.n_outputs, problem.n_targets
        plan = plan_for(data.extents(), queries.extent, priors.batch_shape, batch, *sizes)
        groups = plan.groups(call, problem, settings.solver, gradient)
        queries = queries._replace(x_new=None)
        return _Arrangement(
            layout, problem.priors, batch, queries, groups, len(plan.tasks)
        ), problem

    def report(self, gradients: Array | None = None) -> None:
        if self._call.needs_a_look():
            dtype = self.problem.dtype
            self._data.require_valid(dtype)
            if self._x_new is not None:
                checks.require_finite(self._x_new, "x_new", dtype)
            _diagnosis.report(self.summary, self._data, self.batch, dtype, self._covariance.failed)
            if gradients is not None:
                _diagnosis.report_overflow(gradients, self.batch, dtype)

    def totals(self, rows: Array) -> Array:
        """The sum over each member's tasks."""
        return self._call.backend.totals(rows, self.problem.n_outputs // self.problem.n_targets)


def predict(
    x: ArrayLike,
    y: ArrayLike,
    x_new: ArrayLike,
    covariance: Covariance,
    *,
    noise: ArrayLike = 0.01,
    point_noise: ArrayLike | None = None,
    mean: ArrayLike = 0.0,
    lengths: ArrayLike | None = None,
    lengths_new: ArrayLike | None = None,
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
    y : (..., N) array, or (..., N, outputs) with as many axes as x
        NaN drops that point. Outputs are independent functions with the same prior.
    x_new : (..., M, D) array
    covariance : Covariance
    noise : float or (...) array
        The variance of the observation noise.
    point_noise : array shaped like y, optional
        Known variances of the single observations, added to `noise`.
    mean : float or (...) array
        The prior's constant mean.
    lengths, lengths_new : (B,) arrays, optional
        For a ragged batch: x, y and point_noise, or x_new, are then its members' rows in turn.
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
        work = _Regression(call, data, (covariance, noise, mean), settings, x_new, lengths_new)
        shape, new = work.queries.shape + data.outputs, call.xp.ndarray
        out = Moments(new(shape, settings.dtype), new(shape, settings.dtype))
        for group in work.groups:
            _dense.evaluate(call, work.problem, group, work.summary, out)
        work.report()
        return Prediction(*[call.hand_over(work.queries.unfold(a, data.outputs)) for a in out])


def log_marginal_likelihood(
    x: ArrayLike,
    y: ArrayLike,
    covariance: Covariance,
    *,
    noise: ArrayLike = 0.01,
    point_noise: ArrayLike | None = None,
    mean: ArrayLike = 0.0,
    lengths: ArrayLike | None = None,
    jitter: bool = True,
    solver: str = "auto",
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The log density of `y` under the prior and the noise. The arguments are those of `predict`.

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
        work = _Regression(call, data, (covariance, noise, mean), settings)
        for group in work.groups:
            _dense.evaluate(call, work.problem, group, work.summary)
        work.report()
        return call.give(work.totals(work.summary)[:, 0], work.batch)


def log_marginal_likelihood_and_gradient(
    x: ArrayLike,
    y: ArrayLike,
    covariance: Covariance,
    *,
    noise: ArrayLike = 0.01,
    point_noise: ArrayLike | None = None,
    mean: ArrayLike = 0.0,
    lengths: ArrayLike | None = None,
    jitter: bool = True,
    solver: str = "auto",
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> ValueAndGradient:
    """`log_marginal_likelihood`, and its derivatives.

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
        work = _Regression(call, data, (covariance, noise, mean), settings, gradient=True)
        rows = call.xp.ndarray((len(work.summary), len(work.layout.powers)), FLOAT64)
        for group in work.groups:
            _dense.differentiate(call, work.problem, group, work.summary, rows)
        rows = work.totals(rows)
        work.report(rows)
        rows = call.give(rows, work.batch)
        gradient = {name: view[()] for name, view in work.layout.split(rows).items()}
        return ValueAndGradient(rows[..., SCALE][()], gradient)
