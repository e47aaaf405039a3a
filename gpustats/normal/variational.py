"""Variational inference: the Gaussian, or mixture of them, that is nearest to a given density."""

import math

import numpy as np
from numpy.typing import DTypeLike

from gpustats._fitting.pareto import FEWEST_DRAWS, pareto_k
from gpustats._fitting.stopping import Limits
from gpustats._runtime import checks, pieces
from gpustats._runtime.arrays import (
    Array,
    ArrayLike,
    Shape,
    as_array,
    namespace,
    to_host,
    working_dtype,
)
from gpustats._runtime.batch import broadcast_batches
from gpustats._runtime.device import Device
from gpustats._runtime.errors import warn
from gpustats._runtime.philox import Rng, key_from
from gpustats._runtime.progress import Progress
from gpustats.normal._approximation import Approximation
from gpustats.normal._arguments import noise_of
from gpustats.normal._backend import BACKENDS, Call
from gpustats.normal._gradient_check import check_gradient
from gpustats.normal._records import Noise, Report
from gpustats.normal._schedule import Schedule
from gpustats.normal._target import LogDensity, Target
from gpustats.normal.results import VariationalFit
from gpustats.normal.sampling import sample

_MOST_FULL_DIMS, _MOST_FULL_ENTRIES = 100, 2**24  # for full covariances by default
_TRUSTED_K = 0.7
_EVEN = 0.95  # Weights whose effective number is this share of the draws need no warning.


def fit_variational(
    log_density: LogDensity,
    init: ArrayLike,
    *,
    covariance_type: str | None = None,
    n_components: int | None = None,
    scale: ArrayLike = 1.0,
    means_init: ArrayLike | None = None,
    n_samples: int = 32,
    learning_rate: float = 0.1,
    max_iter: int = 10_000,
    tol: float = 0.03,
    n_draws: int = 1000,
    rng: Rng = None,
    progress: bool = True,
    dtype: DTypeLike | None = None,
    device: Device = None,
) -> VariationalFit:
    """Maximise the ELBO by Adam, for each problem of a batch.

    Parameters
    ----------
    log_density : function
        From points of shape (n, ..., D), it returns their log densities, (n, ...), and the
        gradients of those, (n, ..., D). The density needs no normalising, but must be positive
        everywhere. The points are CuPy's if `init` is, and otherwise NumPy's. The gradient is
        checked once against the values, and a wrong entry is an error.
    init : (..., D) array
        The first mean of each problem. Its dtype sets the precision.
    covariance_type : "full" or "diag", optional
        By default "full", unless there are over 100 dimensions, or over 2^24 entries in the batch's
        covariances.
    n_components : int, optional
        Fit a mixture of that many Gaussians.
    scale : (..., D) array
        The first standard deviations. A mixture's means are scattered this far about `init`.
    means_init : (..., K, D) array, optional
        The first means of a mixture, in place of those.
    n_samples : int
        The draws from each component at each step. They come in antithetic pairs.
    learning_rate : float
        The first steps, in standard deviations of the fit. It halves as a member settles.
    max_iter : int
    tol : float
        A member has converged when it has settled, and the steps leave less noise than this in its
        parameters, in standard deviations of the fit. 0 runs `max_iter` steps.
    n_draws : int
        The draws that are kept, and that give `elbo` and `pareto_k`.
    rng, progress, dtype, device
        The common options; see `gpustats`.

    Returns
    -------
    VariationalFit

    Examples
    --------
    >>> def log_density(z):
    ...     return -0.5 * (((z - 3) / 0.1) ** 2).sum(axis=-1), -(z - 3) / 0.1**2
    >>> fit = fit_variational(log_density, np.zeros(2), rng=0)
    >>> print(fit.mean.round(6), fit.cholesky.diagonal().round(6))
    [3. 3.] [0.1 0.1]
    """
    if not callable(log_density):
        raise TypeError(f"log_density is of type {type(log_density).__name__}; pass a function.")
    generator, init = np.random.default_rng(key_from(rng)), as_array(init, "init")
    means, deviations, is_mixture = _starts(init, scale, means_init, n_components, generator)
    batch_shape, own_shape = means.shape[:-2], means.shape[-2:]
    if covariance_type is None:
        n_dims = own_shape[-1]
        affordable = n_dims <= _MOST_FULL_DIMS and means.size * n_dims <= _MOST_FULL_ENTRIES
        covariance_type = "full" if affordable else "diag"
    checks.require_choice(covariance_type, "covariance_type", "diag", "full")
    count, dtype = math.prod(batch_shape), working_dtype(dtype, init)
    noise = noise_of(0, checks.as_integer(n_samples, "n_samples", 2), True, is_mixture)
    learning_rate = checks.as_number(learning_rate, "learning_rate", 1e-12, 1)
    max_iter, tol = checks.as_integer(max_iter, "max_iter", 0), checks.as_number(tol, "tol", 0)
    n_draws = checks.as_integer(n_draws, "n_draws", FEWEST_DRAWS)

    with Call(BACKENDS, device, False, init) as call:
        target = Target(call, log_density, batch_shape, dtype)
        means, deviations = means.reshape(count, *own_shape), deviations.reshape(count, *own_shape)
        q = Approximation(call, means, deviations, covariance_type == "full", is_mixture, dtype)
        schedule = Schedule(count, q.n_coordinates, learning_rate, tol)
        history: list[np.ndarray] = []
        log_weights, last_noise = (
            np.full((count, n_draws), np.nan),
            noise_of(generator, n_draws, False),
        )
        bar = Progress("normal.fit_variational", max_iter, progress)
        with bar.until_interrupted():
            with bar:
                while len(history) < max_iter and schedule.running.any():
                    noise = noise._replace(key=key_from(generator))
                    history.append(_step(q, target, schedule, noise, len(history) + 1))
                    bar.advance()
            drawn = q.draw_for_user(last_noise)
            log_weights = _weigh(drawn, target, schedule, n_samples * q.n_components)
            if count:
                # An error that matters shows in the fit's own deviations. Without a fit, those of
                # the start must do.
                settled = (schedule.reasons == "converged")[:, None]
                with np.errstate(all="ignore"):
                    around = np.where(settled, q.first_component(), (means[:, 0], deviations[:, 0]))
                    check_gradient(target, around[0], around[1], batch_shape, n_samples, generator)
        if bar.interrupted:
            schedule.interrupt()
            drawn = q.draw_for_user(last_noise)
        fit = _result(call, q, drawn["z"], log_weights, history, schedule, batch_shape)
    bar.raise_if_interrupted(fit)
    target.report(np.asarray(fit.stop_reason) == "failed")
    Limits(max_iter, tol).report(np.asarray(fit.stop_reason), "Adam")
    _report_heavy_tails(np.asarray(to_host(fit.pareto_k)), log_weights)
    return fit


def _starts(
    init: Array,
    scale: ArrayLike,
    means_init: ArrayLike | None,
    n_components: int | None,
    generator: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Means and deviations, both (..., K, D), and whether they are a mixture's."""
    init = checks.finite_parameter(init, "init", "D")
    scale = checks.finite_parameter(scale, "scale")
    checks.reject(scale <= 0, scale, "scale", "a standard deviation must be positive.")
    if scale.shape[-1:] not in ((), (1,), init.shape[-1:]):
        checks.require_trailing(scale, "scale", init.shape[-1:], "like init")
    batch_shape = broadcast_batches(init=init.shape[:-1], scale=scale.shape[:-1])
    if n_components is not None:
        n_components = checks.as_integer(n_components, "n_components", 1)
    if means_init is not None:
        means = checks.finite_parameter(means_init, "means_init", "K", "D")
        wanted = n_components or means.shape[-2], init.shape[-1]
        checks.require_trailing(means, "means_init", wanted, "for these components and init")
        batch_shape = broadcast_batches(init=batch_shape, means_init=means.shape[:-2])
    elif n_components is not None and n_components > 1:
        even, log_var = n_components + n_components % 2, 2 * np.log(scale)
        scattered = sample(
            init, log_var, n_samples=even, antithetic=True, rng=generator, device="cpu"
        ).z
        means = np.moveaxis(scattered[:n_components], 0, -2)
    else:
        means = init[..., None, :]
    shape = batch_shape + means.shape[-2:]
    deviations = np.broadcast_to(np.atleast_1d(scale)[..., None, :], shape)
    return (
        np.broadcast_to(means, shape),
        deviations,
        not (n_components is None and means_init is None),
    )


def _step(
    q: Approximation, target: Target, schedule: Schedule, noise: Noise, step: int
) -> np.ndarray:
    """Moves the running members, and returns their ELBOs from before."""
    drawn = q.draw(noise)
    values, gradients = target(drawn["z"])
    controls, negligible = schedule.controls, schedule.negligible
    report = q.ascend(noise, drawn["log_q"], values, gradients, controls, step, negligible)
    failed = schedule.running & ~np.isfinite(report[:, Report.ELBO])
    if failed.any():
        target.note_fault(f"In step {step}", int(failed.argmax()), drawn["z"], values, gradients)
        schedule.stop(failed, "failed")
    elbo = np.where(schedule.running, report[:, Report.ELBO], np.nan)
    schedule.advance(report)
    return elbo


def _weigh(drawn: dict[str, Array], target: Target, schedule: Schedule, at_once: int) -> np.ndarray:
    """The draws' log weights, (members, draws), from calls no larger than a step's."""
    log_weights = -to_host(drawn["log_q"]).astype(float)
    if (schedule.reasons == "failed").all():
        return log_weights.T
    for span in pieces.spans(len(log_weights), at_once):
        values, gradients = target(drawn["z"][span])
        log_weights[span] += to_host(values)
        failed = (schedule.reasons != "failed") & ~np.isfinite(log_weights[span]).all(axis=0)
        if failed.any():
            member = int(failed.argmax())
            when = f"After step {schedule.n_iter[member]}"
            target.note_fault(when, member, drawn["z"][span], values, gradients)
            schedule.stop(failed, "failed")
    return log_weights.T


def _result(
    call: Call,
    q: Approximation,
    z: Array,
    log_weights: np.ndarray,
    history: list[np.ndarray],
    schedule: Schedule,
    batch_shape: Shape,
) -> VariationalFit:
    failed = schedule.reasons == "failed"
    log_weights = np.where(failed[:, None], np.nan, log_weights)
    arrays = {name: call.put(array).copy() for name, array in q.parameters().items()}
    arrays["draws"] = namespace(z).ascontiguousarray(z.swapaxes(0, 1))
    if failed.any():
        for array in arrays.values():
            array[np.flatnonzero(failed)] = np.nan
    arrays |= {
        "log_weights": log_weights,
        "elbo": log_weights.mean(axis=1),
        "pareto_k": pareto_k(log_weights),
        "n_iter": schedule.n_iter,
        "converged": schedule.reasons == "converged",
    }
    fields: dict[str, Array] = dict.fromkeys(("log_var", "cholesky", "logits"))
    for name, array in arrays.items():
        fields[name] = call.hand_over(array.reshape(batch_shape + array.shape[1:]))
    steps = np.reshape(history, (len(history), len(failed))).T[:, : schedule.n_iter.max(initial=0)]
    return VariationalFit(
        **fields,
        history=steps.reshape(*batch_shape, steps.shape[1]),
        stop_reason=schedule.reasons.reshape(batch_shape)[()],
    )


def _report_heavy_tails(shapes: np.ndarray, log_weights: np.ndarray) -> None:
    with np.errstate(invalid="ignore"):
        weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
    evenness = weights.mean(axis=1) ** 2 / (weights**2).mean(axis=1)
    doubtful = (shapes > _TRUSTED_K) & (evenness.reshape(shapes.shape) < _EVEN)
    if doubtful.any():
        warn(
            f"Pareto k is above {_TRUSTED_K}{checks.for_members(doubtful)}, reaching "
            f"{shapes[doubtful].max():.2f}: the density has mass that the fit misses. Try full "
            "covariances, more components or other coordinates."
        )
