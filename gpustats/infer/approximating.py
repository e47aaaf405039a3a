"""Variational inference on a model's posterior."""

from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from gpustats._reparameterised import _backend as of_gaussians
from gpustats._reparameterised import variational as elbo
from gpustats._reparameterised.approximation import Approximation as Gaussians
from gpustats._runtime import checks, display, memory, share
from gpustats._runtime.arrays import FLOAT64, Array, ArrayLike, to_host
from gpustats._runtime.covariates import Covariates
from gpustats._runtime.device import Device
from gpustats._runtime.philox import Rng, key_from
from gpustats._runtime.progress import Progress
from gpustats._runtime.tabular import tabular
from gpustats.infer import _starts
from gpustats.infer._backend import Call
from gpustats.infer._bounds import Bounds
from gpustats.infer._data import ROWS, Batch, with_free, work_of
from gpustats.infer._problem import Intervals, Priors, Problem
from gpustats.infer._records import Rows, Summary
from gpustats.infer.model import Model
from gpustats.infer.results import Approximation

_KEPT = "log_weights", "elbo", "pareto_k", "history", "n_iter", "converged", "stop_reason"


@tabular(ROWS, work_of)
def variational(
    y: ArrayLike,
    model: Model,
    prior: Priors,
    *,
    bounds: Intervals | None = None,
    fixed: str | Iterable[str] = (),
    weights: ArrayLike | None = None,
    covariance_type: str | None = None,
    n_components: int | None = None,
    n_samples: int = 32,
    learning_rate: float = 0.1,
    max_iter: int = 10_000,
    tol: float = 0.03,
    n_draws: int = 1000,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    covariates: Covariates = None,
    rng: Rng = None,
    progress: bool = True,
    device: Device = None,
) -> Approximation:
    """Approximate each data set's posterior by a Gaussian, or by a mixture of them.

    The Gaussians are of the logarithm or the logit of any parameter that has bounds.

    Parameters
    ----------
    y, model, prior, bounds, fixed, weights, lengths, by, covariates
        As in `nuts`.
    covariance_type, n_components, n_samples, learning_rate, max_iter, tol, n_draws
        As in `normal.fit_variational`.
    rng, progress, device
        The common options; see `gpustats`.

    Returns
    -------
    Approximation

    Examples
    --------
    >>> from gpustats.distributions import Normal
    >>> level = Model(lambda p: Normal(p.mu, 1), {"mu": 0})
    >>> found = variational([3, 5, 4], level, {"mu": Normal(0, 1)}, rng=0)
    >>> print(found.mean["mu"].round(1), found.sd["mu"].round(1), found.elbo.round(3))
    3.0 0.5 -10.45
    """
    batch = Batch.of(y, model, weights, lengths, covariates)
    problem = Problem.of(batch.outline, prior, bounds, fixed, weights is not None, is_bayesian=True)
    problem.require_slopes()
    problem.require_inside(batch.values, strictly=True)
    options = elbo.Options(n_samples, learning_rate, max_iter, tol, n_draws).checked()
    n_gaussians = 1 if n_components is None else checks.as_integer(n_components, "n_components", 1)
    size, generator = problem.variables.size, np.random.default_rng(key_from(rng))
    is_full = elbo.is_full(covariance_type, share.n_members(batch.count) * n_gaussians, size)
    n_entries = batch.count * (options.n_draws + options.n_samples * n_gaussians) * (size + 1)
    memory.require_host(8 * n_entries, f"A fit with {batch.count * options.n_draws:,} draws")

    with batch.call(device) as call, np.errstate(all="ignore"):
        rows, below = batch.whole(call), call.using(of_gaussians.BACKENDS)
        batch.survey(call, problem.density, slice(None), rows)
        target = _Posterior(call, problem, rows, batch)
        centre, root = _starts.gaussians(call, problem, rows, is_full)
        kicks = _starts.kicks_for(n_gaussians, size) * (np.arange(n_gaussians) > 0)[:, None]
        means = centre[:, None] + (kicks @ root.mT if is_full else kicks * root[:, None])
        roots = root[:, None].repeat(n_gaussians, axis=1)
        q = Gaussians(below, means, roots, is_full, n_components is not None, FLOAT64)
        bar = Progress("infer.variational", options.max_iter, progress)
        fields = elbo.maximise(below, q, target, options, batch.shape, generator, bar)
        free = call.put(fields["draws"]).reshape(batch.count, 1, options.n_draws, size)
        draws = target.bounds.constrain(free)[0]
        summary = call.backend.summarise(draws, size)
        values = with_free(call, rows, problem.density, summary[..., Summary.MEAN])
        values, draws, summary = call.give_all([values, draws[:, 0], summary], batch.shape)
    kept = (fields[name] for name in _KEPT)
    found = model._replace(_values=values), problem.variables.split(draws)
    result = Approximation(*cast(Any, (*found, *kept, problem.variables.names, summary)))
    bar.raise_if_interrupted(result)
    checks.report_failures(
        np.asarray(result.stop_reason) == "failed", "The fit stopped", target.fault
    )
    elbo.report(fields, options)
    return result


class _Posterior:
    """The `elbo.Target` that is the log posterior in coordinates without bounds."""

    is_truncated = True

    def __init__(self, call: Call, problem: Problem, rows: Rows, batch: Batch) -> None:
        self._call, self._problem, self._rows, self._shape = call, problem, rows, batch.shape
        self.bounds, self.fault = Bounds(*map(call.send, problem.bounds)), ""
        self._ones = call.send(np.ones(problem.variables.size))
        self._owners: dict[int, Array] = {}

    def __call__(self, z: Array) -> tuple[Array, Array]:
        call, count = self._call, self._rows.count
        points, slopes, bends = self.bounds.constrain(call.put(z).reshape(-1, z.shape[-1]))
        if len(points) not in self._owners:
            self._owners[len(points)] = call.send(np.arange(len(points)) % max(count, 1))
        stage, owners = self._problem.density.slopes, self._owners[len(points)]
        totals = call.backend.sum_rows(stage, self._rows, call.put(points), owners)[:, 0]
        values = totals[:, 0] + call.xp.matmul(call.xp.log(slopes), self._ones)
        return values.reshape(z.shape[:-1]), call.put(totals[:, 1:] * slopes + bends).reshape(
            z.shape
        )

    def note_fault(self, when: str, member: int, z: Array, values: Array, gradients: Array) -> None:
        z, gradients = (to_host(a[..., member, :]).reshape(-1, a.shape[-1]) for a in (z, gradients))
        is_bad = ~np.isfinite(to_host(values[..., member]).ravel() + gradients.sum(axis=1))
        point = self._problem.variables.split(self._problem.bounds.constrain(z[is_bad.argmax()])[0])
        self.fault = self.fault or (
            f"{when}, too many draws fell where the log posterior or its gradient is not finite, "
            f"as at {display.spell(point)}. "
            "Give bounds that keep the model's distributions within their ranges."
        )
