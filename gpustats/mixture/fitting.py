"""Expectation-maximisation: one step, or a whole fit."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpustats._core import checks
from gpustats._core.arrays import Array, ArrayLike, Shape, as_rows, working_dtype
from gpustats._core.batch import Batched
from gpustats._core.call import Call
from gpustats._core.device import Device
from gpustats._core.errors import ConvergenceWarning, warn
from gpustats._core.philox import Rng, key_from
from gpustats._core.progress import Progress
from gpustats._gaussian.factors import diagonal
from gpustats.mixture._arguments import BACKENDS, batch_shape_of
from gpustats.mixture._em import Data
from gpustats.mixture._records import EMPTY_COUNT, Components, components_of, model_of
from gpustats.mixture._start import LLOYD_ROUNDS, start
from gpustats.mixture.model import Model


class EMStep(NamedTuple):
    model: Model
    log_likelihood: Array


@dataclass(frozen=True, eq=False)
class Fit(Batched):
    """The result of `fit`. It indexes like an array of its batch shape.

    Attributes
    ----------
    model : Model
    log_likelihood : (...) float64 array
        The total over the rows, under `model`.
    n_iter : (...) int64 array
    converged : (...) bool array
    stop_reason : (...) NumPy array of str
        "converged", "max_iter", "interrupted" or "failed".
    """

    model: Model
    log_likelihood: Array
    n_iter: Array
    converged: Array
    stop_reason: np.ndarray

    @property
    def batch_shape(self) -> Shape:
        return self.model.batch_shape


def em_step(
    x: ArrayLike,
    model: Model,
    *,
    reg_covar: float = 1e-6,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> EMStep:
    """One iteration of EM, in one pass over the data.

    Parameters
    ----------
    x : (..., N, D) array
    model : Model
    reg_covar : float
        Added to the diagonal of each new covariance.
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    model : Model
        The updated mixture. A component that no row belongs to keeps its mean and covariance.
    log_likelihood : (...) float64 array
        The total over the rows, under the model that was passed in.

    Examples
    --------
    >>> model, _ = em_step([1.0, 2.0, 6.0], Model([1.0], [0.0], [[[1.0]]]))
    >>> model.means
    array([[3.]])
    """
    x = as_rows(x, "x")
    batch = batch_shape_of(x, model)
    reg_covar = checks.as_number(reg_covar, "reg_covar", 0)
    _require_rows(x, 1)
    with Call(BACKENDS, device, check, x) as call:
        data = Data(call, x, batch, working_dtype(dtype, x), check)
        components, active = _given_start(data, model)
        updated, total, failed = data.iterate(components, active, reg_covar)
        _report_failures(failed.reshape(batch))
        total = call.give(call.put(np.where(active, total, np.nan)), batch)
        return EMStep(model_of(data.choose(failed, None, updated), batch), total)


def fit(
    x: ArrayLike,
    n_components: int,
    *,
    covariance_type: str = "full",
    init: str | Model = "kmeans",
    n_init: int = 1,
    max_iter: int = 100,
    tol: float = 1e-3,
    reg_covar: float = 1e-6,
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
    n_components : int
    covariance_type : "full"
    init : "kmeans", "k-means++" or Model
        "k-means++" clusters the rows around centres drawn from them; "kmeans" first moves those
        centres by up to ten rounds of Lloyd's algorithm.
    n_init : int
        The number of starts. Each member keeps the fit with the highest likelihood.
    max_iter : int
    tol : float
        A member has converged when its log-likelihood per row changes by less than this.
        0 runs `max_iter` iterations.
    reg_covar : float
        Added to the diagonal of each covariance.
    progress : bool
        Whether to show a progress bar after two seconds.
    rng, dtype, device, check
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
    x = as_rows(x, "x")
    n_components = checks.as_integer(n_components, "n_components", 1)
    checks.require_choice(covariance_type, "covariance_type", "full")
    n_init = checks.as_integer(n_init, "n_init", 1)
    settings = _Settings(
        checks.as_integer(max_iter, "max_iter", 0),
        checks.as_number(tol, "tol", 0),
        checks.as_number(reg_covar, "reg_covar", 0),
    )
    batch = _batch_shape_of_fit(x, n_components, init, n_init)
    _require_rows(x, n_components)
    key = key_from(rng)

    bar = Progress("mixture.fit", n_init * settings.max_iter, progress)
    with bar, Call(BACKENDS, device, check, x) as call:
        data = Data(call, x, batch, working_dtype(dtype, x), check)

        def run_from(restart: int) -> _Run:
            if isinstance(init, Model):
                return _run(data, *_given_start(data, init), settings, bar)
            components, _, failed = start(
                data, n_components, init, settings.reg_covar, key, restart
            )
            return _run(data, components, ~failed, settings, bar)

        best = latest = run_from(0)
        try:
            for restart in range(1, n_init):
                if (latest.stop_reason == "interrupted").any():
                    break
                latest = run_from(restart)
                best = _better(data, best, latest)
            interrupted = (latest.stop_reason == "interrupted").any()
        except KeyboardInterrupt:
            interrupted = True
        if interrupted:
            warn("The fit was interrupted; this is its best model so far.", ConvergenceWarning)
        return _conclude(data, best, settings, init)


class _Settings(NamedTuple):
    max_iter: int
    tol: float
    reg_covar: float


class _Run(NamedTuple):
    """EM from one start. All but the components are (B,) arrays on the host."""

    components: Components
    log_likelihood: np.ndarray
    n_iter: np.ndarray
    stop_reason: np.ndarray


def _run(
    data: Data, components: Components, active: np.ndarray, settings: _Settings, bar: Progress
) -> _Run:
    reasons = np.where(active, "max_iter", "failed").astype("U11")
    run = _Run(components, np.full(len(active), np.nan), np.zeros(len(active), np.int64), reasons)
    try:
        for _ in range(settings.max_iter):
            if not active.any():
                break
            updated, total, failed = data.iterate(
                run.components, active, settings.reg_covar, look_ahead=True
            )
            converged = active & (abs(total - run.log_likelihood) < settings.tol * data.n_rows)
            run = _Run(updated, total, run.n_iter + active, reasons)
            reasons[converged], reasons[failed] = "converged", "failed"
            active = active & ~(converged | failed)
            bar.advance()
    except KeyboardInterrupt:
        reasons[active] = "interrupted"
    # Each iteration scores the model before it, so the last model is yet to be scored.
    total = data.iterate(run.components, reasons != "failed", settings.reg_covar).log_likelihood
    reasons[~np.isfinite(total)] = "failed"
    return run._replace(log_likelihood=np.where(reasons == "failed", np.nan, total))


def _better(data: Data, best: _Run, other: _Run) -> _Run:
    wins = (other.log_likelihood > best.log_likelihood) | (best.stop_reason == "failed")
    rest = (np.where(wins, a, b) for a, b in zip(other[1:], best[1:], strict=True))
    return _Run(data.choose(wins, other.components, best.components), *rest)


def _conclude(data: Data, run: _Run, settings: _Settings, init: str | Model) -> Fit:
    call, batch = data.call, data.batch_shape
    reasons = run.stop_reason.reshape(batch)
    failed = reasons == "failed"
    _report_failures(failed & ~init.failed if isinstance(init, Model) else failed)
    model = model_of(data.choose(failed.reshape(-1), None, run.components), batch)
    if settings.tol > 0 and settings.max_iter > 0 and (reasons == "max_iter").any():
        warn(
            f"EM did not converge in {settings.max_iter} iterations"
            f"{checks.for_members(reasons == 'max_iter')}. Raise max_iter or tol.",
            ConvergenceWarning,
        )
    _report_degenerate_components(model, data.n_rows, settings.reg_covar)
    results = run.log_likelihood, run.n_iter, run.stop_reason == "converged"
    total, n_iter, converged = (call.give(call.put(array), batch) for array in results)
    return Fit(model, total, n_iter, converged, reasons[()])


def _batch_shape_of_fit(x: Array, n_components: int, init: str | Model, n_init: int) -> Shape:
    if isinstance(init, str):
        checks.require_choice(init, "init", *LLOYD_ROUNDS)
        return x.shape[:-2]
    batch = batch_shape_of(x, init, "init")
    if init.n_components != n_components:
        raise ValueError(f"init has {init.n_components} components, not {n_components}.")
    if n_init != 1:
        raise ValueError(f"n_init is {n_init}, but every start from init would be the same.")
    return batch


def _given_start(data: Data, model: Model) -> tuple[Components, np.ndarray]:
    """The model's components for every member, and which of those have not failed before."""
    model = model._broadcast_to(data.batch_shape)
    return data.call.derive(model, components_of).values, ~model.failed.reshape(-1)


def _require_rows(x: Array, least: int) -> None:
    if x.shape[-2] < least:
        raise ValueError(f"x has {x.shape[-2]} rows; at least {least} are needed.")


def _report_failures(failed: np.ndarray) -> None:
    checks.report_failures(
        failed,
        "EM failed",
        "A covariance became singular or overflowed: raise reg_covar, use fewer components, or "
        "rescale the data. Under check=False, x may also hold NaN or infinity.",
    )


def _report_degenerate_components(model: Model, n_rows: int, reg_covar: float) -> None:
    empty = model.weights * n_rows < EMPTY_COUNT
    floored = ~empty & (diagonal(model.covariances) < 2 * reg_covar).all(axis=-1)
    problems = (
        (empty, "are empty. Use fewer components or another start."),
        (
            floored,
            f"owe most of their variance to reg_covar={reg_covar:g}. They have collapsed onto "
            "repeated rows, or the data is on a small scale: use fewer components, rescale the "
            "data, or lower reg_covar.",
        ),
    )
    for marked, problem in problems:
        member = checks.first_index(marked.any(axis=-1))
        if member is not None:
            where = checks.for_members(marked.any(axis=-1))
            which = f"{np.flatnonzero(marked[member]).tolist()}{' of the first' * bool(where)}"
            warn(f"The fit is degenerate{where}: components {which} {problem}")
