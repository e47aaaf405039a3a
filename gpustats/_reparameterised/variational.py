"""Maximising the ELBO by Adam, for any density that gives its gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpustats._fitting.pareto import FEWEST_DRAWS, pareto_k
from gpustats._fitting.stopping import Limits
from gpustats._reparameterised._backend import Call
from gpustats._reparameterised.approximation import Approximation
from gpustats._reparameterised.arguments import noise_of
from gpustats._reparameterised.records import Noise, Report
from gpustats._reparameterised.schedule import Schedule
from gpustats._runtime import checks, pieces
from gpustats._runtime.arrays import Array, Shape, namespace, to_host
from gpustats._runtime.errors import warn
from gpustats._runtime.philox import key_from
from gpustats._runtime.progress import Progress

_MOST_FULL_DIMS, _MOST_FULL_ENTRIES = 100, 2**24  # for full covariances by default
_TRUSTED_K = 0.7
_MOST_CUT = 0.1  # the share of a truncated fit's draws that may fall where the density is zero
_EVEN = 0.95  # Weights whose effective number is this share of the draws need no warning.


class Target(Protocol):
    """Its arrays are on the back end, and have the batch on one axis."""

    # Whether a density that is not finite counts as zero, so that the fit is a Gaussian cut off
    # there. Otherwise it fails the member.
    is_truncated: bool

    def __call__(self, z: Array) -> tuple[Array, Array]:
        """The log densities and their gradients at z, (..., members, D)."""

    def note_fault(self, when: str, member: int, z: Array, values: Array, gradients: Array) -> None:
        """Hears where a member failed."""


class Options(NamedTuple):
    n_samples: int
    learning_rate: float
    max_iter: int
    tol: float
    n_draws: int

    def checked(self) -> "Options":
        noise_of(0, n_samples := checks.as_integer(self.n_samples, "n_samples", 2), True)
        return Options(
            n_samples,
            checks.as_number(self.learning_rate, "learning_rate", 1e-12, 1),
            checks.as_integer(self.max_iter, "max_iter", 0),
            checks.as_number(self.tol, "tol", 0),
            checks.as_integer(self.n_draws, "n_draws", FEWEST_DRAWS),
        )


def is_full(covariance_type: str | None, n_gaussians: int, n_dims: int) -> bool:
    if covariance_type is None:
        return n_dims <= _MOST_FULL_DIMS and n_gaussians * n_dims**2 <= _MOST_FULL_ENTRIES
    checks.require_choice(covariance_type, "covariance_type", "diag", "full")
    return covariance_type == "full"


def maximise(
    call: Call,
    q: Approximation,
    target: Target,
    options: Options,
    batch_shape: Shape,
    generator: np.random.Generator,
    bar: Progress,
    afterwards: Callable[[np.ndarray], None] = lambda reasons: None,
) -> dict[str, Any]:
    """The fields of a `normal.VariationalFit`. `afterwards` is shown each member's reason for
    stopping, and can be interrupted like the steps."""
    noise = noise_of(0, options.n_samples, True, q.is_mixture)
    schedule = Schedule(q.count, q.n_coordinates, options.learning_rate, options.tol)
    history: list[np.ndarray] = []
    log_weights = np.full((q.count, options.n_draws), np.nan)
    last_noise = noise_of(generator, options.n_draws, False)
    with bar.until_interrupted():
        with bar:
            while len(history) < options.max_iter and schedule.running.any():
                noise = noise._replace(key=key_from(generator))
                history.append(_step(q, target, schedule, noise, len(history) + 1))
                bar.advance()
        drawn = q.draw_for_user(last_noise)
        log_weights = _weigh(drawn, target, schedule, options.n_samples * q.n_components)
        afterwards(schedule.reasons)
    if bar.interrupted:
        schedule.interrupt()
        drawn = q.draw_for_user(last_noise)
    return _fields(call, q, drawn["z"], log_weights, history, schedule, batch_shape)


def report(fields: dict[str, Any], options: Options) -> None:
    """Warns of the members that ran out of steps, or whose fits miss some of their mass."""
    Limits(options.max_iter, options.tol).report(np.asarray(fields["stop_reason"]), "Adam")
    shapes, log_weights = np.asarray(to_host(fields["pareto_k"])), to_host(fields["log_weights"])
    heavy, doubtful = shapes > _TRUSTED_K, np.zeros(shapes.shape, bool)
    log_weights = log_weights[heavy]
    with np.errstate(invalid="ignore"):
        weights = np.exp(log_weights - log_weights.max(axis=-1, keepdims=True))
    doubtful[heavy] = weights.mean(axis=-1) ** 2 / (weights**2).mean(axis=-1) < _EVEN
    if doubtful.any():
        warn(
            f"Pareto k is above {_TRUSTED_K}{checks.for_members(doubtful)}, reaching "
            f"{shapes[doubtful].max():.2f}: the density has mass that the fit misses. Try full "
            "covariances, more components or other coordinates."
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
    if target.is_truncated:
        retreating, failed = schedule.reject(failed)
        if retreating.any():
            q.retreat(np.flatnonzero(retreating))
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
    spare = np.full(log_weights.shape[1], target.is_truncated * _MOST_CUT * len(log_weights))
    for span in pieces.spans(len(log_weights), at_once):
        values, gradients = target(drawn["z"][span])
        log_weights[span] += to_host(values)
        spare -= (~np.isfinite(log_weights[span])).sum(axis=0)
        failed = (schedule.reasons != "failed") & (spare < 0)
        if failed.any():
            member = int(failed.argmax())
            when = f"After step {schedule.n_iter[member]}"
            target.note_fault(when, member, drawn["z"][span], values, gradients)
            schedule.stop(failed, "failed")
    _truncate(drawn["z"], log_weights, schedule.reasons != "failed")
    return log_weights.T


def _truncate(z: Array, log_weights: np.ndarray, is_fitted: np.ndarray) -> None:
    """Puts a copy of another draw in the place of each that has no density, and gives the weights
    of a Gaussian that is cut off there."""
    is_cut = ~np.isfinite(log_weights) & is_fitted
    if len(members := np.flatnonzero(is_cut.any(axis=0))):
        is_cut = is_cut[:, members]
        draws, own = np.nonzero(is_cut)
        donors = np.argsort(is_cut, axis=0, kind="stable")[is_cut.cumsum(axis=0)[is_cut] - 1, own]
        for array in (z, log_weights):
            array[draws, members[own]] = array[donors, members[own]]
        log_weights[:, members] += np.log1p(-is_cut.mean(axis=0))


def _fields(
    call: Call,
    q: Approximation,
    z: Array,
    log_weights: np.ndarray,
    history: list[np.ndarray],
    schedule: Schedule,
    batch_shape: Shape,
) -> dict[str, Any]:
    failed = schedule.reasons == "failed"
    log_weights = log_weights.copy()
    log_weights[failed] = np.nan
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
    fields["history"] = steps.reshape(*batch_shape, steps.shape[1])
    return fields | {"stop_reason": schedule.reasons.reshape(batch_shape)[()]}
