"""Fitting hyperparameters by maximum marginal likelihood."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from gpustats._fitting.lbfgs import StoppingRule
from gpustats._fitting.racing import checked_n_init
from gpustats._fitting.stopping import FINE_GAIN, Limits, Stop
from gpustats._runtime import checks, share
from gpustats._runtime.arrays import FLOAT32, ArrayLike
from gpustats._runtime.device import Device
from gpustats._runtime.errors import ConvergenceWarning, warn
from gpustats._runtime.progress import Progress
from gpustats._runtime.tabular import tabular
from gpustats.distributions import Distribution
from gpustats.gp import _inputs
from gpustats.gp._bounds import Bounds, full_names
from gpustats.gp._data import Data, work_of
from gpustats.gp._diagnosis import report_rounded_points
from gpustats.gp._priors import (
    refuse_one_for_each_point,
    short_name,
)
from gpustats.gp._scales import Owners
from gpustats.gp._settings import Settings
from gpustats.gp._tables import POINTS
from gpustats.gp._turns import Search, for_members
from gpustats.gp.fitted import Fit
from gpustats.gp.model import Covariance, Pair, Sum
from gpustats.gp.posterior import Posterior

_FLAT = 1e-7  # a slope that counts as none


@tabular(POINTS, work_of)
def fit(
    x: ArrayLike,
    y: ArrayLike,
    covariance: Covariance,
    *,
    noise: ArrayLike | Literal["fit"] = "fit",
    noise_init: ArrayLike | None = None,
    point_noise: ArrayLike | None = None,
    mean: ArrayLike | Literal["fit"] = "fit",
    predictors: ArrayLike | None = None,
    likelihood: type[Distribution] | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    shared: bool | ArrayLike = False,
    fixed: str | Iterable[str] = (),
    bounds: Bounds | None = None,
    n_init: int | None = None,
    max_iter: int = 500,
    tol: float | None = None,
    jitter: bool = True,
    solver: str = "auto",
    n_neighbours: int | None = None,
    progress: bool = True,
    dtype: DTypeLike | None = None,
    device: Device = None,
) -> Fit:
    """Find each member's hyperparameters, with L-BFGS on their logarithms.

    Parameters
    ----------
    x, y, point_noise, lengths, by, jitter, solver, n_neighbours
        As in `predict`.
    predictors, likelihood, trials, offset
        As in `condition`. Each member has its own coefficients, even if the rest is `shared`.
    covariance : Covariance
        Its form is kept. Its values are one of the starts, so the fit is never worse than they are.
    noise, mean : "fit", float or (...) array
        Numbers are held. For known error bars and no more, pass `point_noise` and ``noise=0``.
    noise_init : float or (...) array, optional
        The noise of that start. By default a few shares of the data's variance are tried.
    shared : bool, or keys
        Whether one set of hyperparameters, the noise and the mean among them, serves the batch.
        With a key for each row or each member, one set serves those with the same key.
    fixed : names of ``covariance.hyperparameters``
        These keep their values. A short name, such as "period", stands for every part's.
    bounds : dict of (lower, upper)
        By such a name, or "noise" or "mean"; each end is a number, or shaped like the result. The
        defaults are far from the scales of the data, and include the given values.
    n_init : int, optional
        The least number of starts that race; by default 3 to 12, by the size of the job. With 1,
        the only start is the likeliest of a few candidates.
    max_iter : int
    tol : float, optional
        By default a start has converged when a step gains, and the next promises, under 1e-7 nats.
        With a `tol`, it has when no derivative by a logarithm is above that. Either way, it has
        when what is left to gain is lost in rounding.
    progress, dtype, device
        The common options; see `gpustats`.

    Returns
    -------
    Fit

    Examples
    --------
    >>> from gpustats.gp import RBF
    >>> x = 100.0 * np.arange(30)
    >>> found = fit(x, np.sin(x / 400) + 0.01 * np.cos(x), RBF())
    >>> found.posterior.predict_mean([650]).round(1)
    array([1.])
    """
    given = Data.checked(x, y, point_noise, lengths)
    settings = Settings.checked(jitter, solver, n_neighbours, dtype, given.x, given.y)
    data, settings = _inputs.described(given, settings, predictors, likelihood, trials, offset)
    n_init = checked_n_init(n_init)
    limits = Limits.checked(checks.as_integer(max_iter, "max_iter", 0, 2**31), tol)
    resolution = 3e-7 if settings.dtype == FLOAT32 else 1e-11
    rule = StoppingRule(limits.max_iter, _FLAT, resolution, FINE_GAIN)
    rule = rule if limits.tol is None else rule._replace(tol=limits.tol, least_gain=0.0)
    offsets = {"noise": noise, "mean": mean}
    held = {name: value for name, value in offsets.items() if not _is_to_fit(value, name)}
    _inputs.refuse_unused(
        settings, held.get("noise", noise_init), held.get("mean", (bounds or {}).get("mean"))
    )
    held |= {"noise": 0.0} if settings.likelihood not in ("", "NegativeBinomial") else {}
    first_noise: Any = held.get("noise", _checked_noise_init(noise_init, "noise" in held))
    prior, shared = (covariance, first_noise, held.get("mean", 0.0)), _checked_shared(shared, data)
    if not isinstance(shared, np.ndarray):
        refuse_one_for_each_point(covariance, data, **held, noise_init=noise_init)
    start = Posterior._of(data, for_members(prior, shared), settings, device)
    report_rounded_points(given)
    owners = Owners.of(start.batch_shape, shared)
    kept = [*full_names(covariance, fixed, "fixed"), *held]
    with start._call() as call:
        if data.n_outputs > 1 and _has_no_units(start, kept, bounds or {}):
            start = start._with_units_by_output(own_means="mean" not in held, owners=owners)
        unusable = _unusable(start, owners)
        with Progress("gp.fit", 0, progress) as bar:
            search = Search(call, owners, shared, kept, bounds or {}, rule, bar)
            outcome, (covariance, noises, means) = search.run(
                start, n_init, noise_init is None and "noise" not in held, unusable
            )
        converged, extra = np.asarray(outcome.stop == Stop.CONVERGED), start._log_jacobian()
        extra = owners.pooled(np.add, extra.reshape(-1)).reshape(owners.shape)
        value, n_iter, converged = call.hand_over_all(
            np.asarray(outcome.value + extra), outcome.n_iter, converged
        )
    posterior = start._under(for_members((covariance, noises, means), shared))
    free = tuple(name for name in (*covariance.hyperparameters, *offsets) if name not in kept)
    reasons = Stop.NAMES[outcome.stop]
    found = value, n_iter, converged, reasons, outcome.history + extra[..., None]
    result = Fit(covariance, noises[()], means[()], *found, posterior, free)
    bar.raise_if_interrupted(result)
    checks.besides_unusable(
        np.asarray(reasons == "failed"), unusable, "y has fewer than two values"
    )
    _report(np.asarray(reasons), limits)
    return result


def _checked_shared(shared: Any, data: Data) -> bool | np.ndarray:
    """Keys have become each member's pool by now."""
    if not isinstance(shared, np.ndarray):
        shared = bool(shared)
    elif data.batch_with(()) != shared.shape:
        raise ValueError(f"shared has {len(shared)} keys, for a batch of {data.batch_with(())}.")
    if shared is not False and 0 in data.batch_with(()):
        raise ValueError("shared needs some members.")
    return shared


def _unusable(start: Posterior, owners: Owners) -> np.ndarray:
    """The owners in a batch that have too few values to tell a variance from a mean.

    A single GP may have one value, as at the start of a Bayesian optimisation.
    """
    first, counts = start._data.member_rows()
    unseen = np.flatnonzero(np.isnan(start._data.y).reshape(-1, start._data.n_outputs).all(axis=1))
    counts = counts - (unseen.searchsorted(first + counts) - unseen.searchsorted(first))
    counts = owners.pooled(np.add, counts).reshape(owners.shape)
    few = np.asarray(counts < (2 if owners.shape else 1))
    if few.size and few.all() and share.current() is None:
        raise ValueError(
            "y has fewer than two values for every member; there is nothing to fit."
            if owners.shape
            else "y has no values; there is nothing to fit."
        )
    return few


def _checked_noise_init(noise_init: ArrayLike | None, held: bool) -> ArrayLike:
    if noise_init is None:
        return 0.0
    if held:
        raise ValueError("noise_init starts a noise that is fitted, but noise is held.")
    values = checks.finite_parameter(noise_init, "noise_init")
    checks.reject(values <= 0, values, "noise_init", "it must be positive.")
    return values


def _has_no_units(start: Posterior, kept: list[str], bounds: Bounds) -> bool:
    """Whether the user has held no variance that would tie all the outputs to one unit."""
    bounded = full_names(start.covariance, bounds, "bounds", "noise", "mean")
    if ("noise" in kept and start.noise.any()) or {"noise", "mean"} & {*bounded}:
        return False
    names = [name for name in start.covariance.hyperparameters if short_name(name) == "variance"]
    return _is_resizable(start.covariance, iter(name not in kept + bounded for name in names))


def _is_resizable(covariance: Covariance, free: Iterator[bool]) -> bool:
    """`free` says it of each part."""
    if not isinstance(covariance, Pair):
        return next(free)
    sides = [_is_resizable(side, free) for side in (covariance.left, covariance.right)]
    return all(sides) if isinstance(covariance, Sum) else any(sides)


def _is_to_fit(value: Any, name: str) -> bool:
    if isinstance(value, str) and value != "fit":
        raise ValueError(f"{name} is {value!r}; it must be 'fit', or numbers to hold.")
    return isinstance(value, str)


def _report(reasons: np.ndarray, limits: Limits) -> None:
    limits.report(reasons, "L-BFGS")
    if (bounded := np.asarray(reasons == "bounded")).any():
        warn(
            f"The likelihood still rises at a default bound{checks.for_members(bounded)}. Pass "
            "bounds of your own or, if the noise is too small for float32, use float64.",
            ConvergenceWarning,
        )
    if (stalled := np.asarray(reasons == "stalled")).any():
        warn(
            f"L-BFGS stalled short of a maximum{checks.for_members(stalled)}, since rounding or "
            "jitter made the likelihood too rough. Bound the noise from below, or use float64.",
            ConvergenceWarning,
        )
