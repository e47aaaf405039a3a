"""Maximum likelihood, or the mode of a posterior."""

import functools
from collections.abc import Iterable

import numpy as np

from gpustats._fitting.racing import checked_n_init
from gpustats._fitting.stopping import Limits, Stop
from gpustats._runtime import checks, share
from gpustats._runtime.arrays import Array, ArrayLike, namespace, to_host
from gpustats._runtime.covariates import Covariates
from gpustats._runtime.device import Device
from gpustats._runtime.errors import ConvergenceWarning, warn
from gpustats._runtime.progress import Progress
from gpustats._runtime.tabular import tabular
from gpustats.infer import _starts
from gpustats.infer._backend import Call
from gpustats.infer._data import ROWS, Batch, Places, with_free, work_of
from gpustats.infer._problem import Intervals, Priors, Problem
from gpustats.infer._records import Rows, Run, Search, Survey, run_width
from gpustats.infer.model import Model
from gpustats.infer.results import Fit

_N_STARTS = 5  # the model's values, and an opposite pair of each kind about them


@tabular(ROWS, work_of)
def fit(
    y: ArrayLike,
    model: Model,
    *,
    prior: Priors | None = None,
    bounds: Intervals | None = None,
    fixed: str | Iterable[str] = (),
    weights: ArrayLike | None = None,
    n_init: int | None = None,
    max_iter: int = 500,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    covariates: Covariates = None,
    progress: bool = True,
    device: Device = None,
) -> Fit:
    """Find each data set's parameters by maximum likelihood, or as the mode of their posterior.

    Parameters
    ----------
    y : (..., N) array, or (..., N, E) if the model gives a tuple or a vector
        NaN is missing. A row with no values is left out, whatever its covariates hold.
    model : Model
        Its values are the first start, so the fit is never worse than they are.
    prior : dict, optional
        As for `nuts`, but a parameter may be left without one.
    bounds : dict of (lower, upper), optional
        A fit may end on one. A parameter that is itself a distribution's scale or probability is
        kept in that range anyway.
    fixed : names of parameters
        These keep the model's values.
    weights : (..., N) array, optional
        A weight of 2 counts a row twice. Error bars belong in the model, as a covariate.
    n_init : int, optional
        The number of starts, by default 5, or 1 for over 16 free entries. The others are scattered
        about the first, in the same way at every call.
    max_iter : int
    lengths : (B,) integers, optional
        The members' rows then come one after another, on a first axis.
    covariates : dict of (..., N) arrays, or a data frame
        Those that the model names. The axes of a vector or a matrix come last.
    by, progress, device
        The common options; see `gpustats`.

    Returns
    -------
    Fit

    Examples
    --------
    >>> from gpustats.distributions import Poisson
    >>> decay = Model(lambda p: Poisson(p.a * np.exp(-p.rate * p.t)), {"a": 9, "rate": 1}, ["t"])
    >>> found = fit([96, 51, 22, 13], decay, covariates={"t": [0, 1, 2, 3]})
    >>> print(found.parameters["rate"].round(3), found.standard_errors()["rate"].round(3))
    0.69 0.08
    """
    batch = Batch.of(y, model, weights, lengths, covariates)
    problem = Problem.of(batch.outline, prior, bounds, fixed, weights is not None)
    problem.require_slopes()
    problem.require_inside(batch.values, strictly=False)
    max_iter = checks.as_integer(max_iter, "max_iter", 0, 2**31)
    n_starts = checked_n_init(n_init) or (_N_STARTS if problem.density.is_narrow else 1)
    search, size = Search(n_starts, max_iter), problem.variables.size

    def scratch_bytes(_: int) -> int:
        matrices = 0 if call.on_gpu and problem.density.is_narrow else 8 * size * size
        return 8 * search.n_starts * (run_width(size) + matrices)

    with batch.call(device) as call, Progress("infer.fit", batch.count, progress) as bar:
        work = functools.partial(_fit_piece, call, batch, problem, search, bar)
        with np.errstate(all="ignore"):
            runs, values, totals = batch.collect(call, scratch_bytes, work, bar)
            result = _result(model, problem, runs, values, totals)
    bar.raise_if_interrupted(result)
    _report(result, Limits(max_iter, None))
    return result


def _fit_piece(
    call: Call,
    batch: Batch,
    problem: Problem,
    search: Search,
    bar: Progress,
    places: Places,
    rows: Rows,
) -> tuple[Array, Array, Array]:
    """The best runs, the parameters with their estimates, and the survey of those."""
    density, size = problem.density, problem.variables.size
    survey = batch.survey(call, density, places, rows)
    kicks = _starts.kicks_for(search.n_starts, size)
    runs = call.backend.start_runs(density, rows, survey, problem.bounds, kicks, search)
    with bar.until_interrupted():
        while runs.advance():
            bar.advance(0)
        bar.advance(rows.count)
    best = runs.best()
    points = best[:, Run.POINT : Run.POINT + size]
    survey = call.backend.sum_rows(density.survey, rows, call.put(points))[:, 0]
    return best, with_free(call, rows, density, points), survey


def _result(model: Model, problem: Problem, runs: Array, values: Array, totals: Array) -> Fit:
    size, has_prior = problem.variables.size, problem.density.has_prior
    # A member that failed has NaN for its point, but may have no rows to pass that on.
    stop, value = runs[..., Run.STOP], totals[..., Survey.LIKELIHOOD] + 0 * runs[..., Run.POINT]
    xp, n_iter = namespace(runs), runs[..., Run.N_ITER]
    return Fit(
        model._replace(_values=values),
        value[()],
        (value + totals[..., Survey.PRIOR])[()] if has_prior else None,
        totals[..., Survey.WEIGHT][()],
        xp.where(n_iter > 0, n_iter, 0).astype(np.int64)[()],
        problem.variables.names,
        xp.where(stop > 0, stop, Stop.INTERRUPTED).astype(np.int8)[()],
        runs[..., Run.POINT + size : Run.POINT + 2 * size],
        runs[..., Run.POINT + 2 * size :],
    )


def _report(result: Fit, limits: Limits) -> None:
    stop = np.asarray(to_host(result._stop))
    if (stop == Stop.CONVERGED).all():
        return
    is_empty = (stop == Stop.FAILED).all() and not to_host(result.n_observations).any()
    if is_empty and share.current() is None:
        raise ValueError("y has no values, so there is nothing to fit.")
    checks.report_failures(
        stop == Stop.FAILED,
        "There are too few rows or no finite derivatives at the start",
        "Leave out what has fewer values than parameters, or start from other values.",
    )
    if (stop == Stop.MAX_ITER).any():  # The names of a million reasons take longer than the fits.
        limits.report(np.asarray(result.stop_reason), "The search")
    if (stalled := np.asarray(stop == Stop.STALLED)).any():
        warn(
            f"The search found no maximum{checks.for_members(stalled)}. The likelihood may rise "
            "for ever, as when classes are separated or a curve fits exactly, or may have a kink. "
            "Try bounds, a prior or a smaller model.",
            ConvergenceWarning,
        )
