"""Fitting hyperparameters by maximum marginal likelihood."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from gpustats._core import checks
from gpustats._core.arrays import FLOAT32, Array, ArrayLike, Shape
from gpustats._core.batch import Batched
from gpustats._core.device import Device
from gpustats._core.errors import ConvergenceWarning, warn
from gpustats._core.progress import Progress
from gpustats.gp._data import Data
from gpustats.gp._records import Rule, Stop
from gpustats.gp._restarts import Bounds, Fitter, full_names
from gpustats.gp._settings import Settings
from gpustats.gp.model import Covariance
from gpustats.gp.posterior import Posterior

_STOP_NAMES = np.array([stop.name.lower() for stop in Stop])


@dataclass(frozen=True, eq=False)
class Fit(Batched):
    """The result of `fit`. It indexes like an array of its batch shape, which is () if the
    hyperparameters are shared.

    Attributes
    ----------
    covariance : Covariance
    noise, mean : (...) NumPy arrays
    log_marginal_likelihood : (...) float64 array
    n_iter : (...) int64 array
        The steps that the best start took.
    converged : (...) bool array
    stop_reason : (...) NumPy array of str
        "converged", "max_iter", "interrupted", "failed", or "stalled" if rounding or jitter left no
        step that gains although the gradient promised one.
    history : (..., 1 + the largest n_iter) NumPy array
        The value at the best start, and after each of its steps. NaN once a member has stopped.
    posterior : Posterior
        Of every member. It is factored when first used.
    """

    covariance: Covariance
    noise: np.ndarray
    mean: np.ndarray
    log_marginal_likelihood: Array
    n_iter: Array
    converged: Array
    stop_reason: np.ndarray
    history: np.ndarray
    posterior: Posterior

    _shown = "covariance", "noise", "mean", "log_marginal_likelihood", "n_iter", "stop_reason"

    @property
    def batch_shape(self) -> Shape:
        return self.covariance.batch_shape


def fit(
    x: ArrayLike,
    y: ArrayLike,
    covariance: Covariance,
    *,
    noise: ArrayLike | Literal["fit"] = "fit",
    point_noise: ArrayLike | None = None,
    mean: ArrayLike | Literal["fit"] = "fit",
    lengths: ArrayLike | None = None,
    shared: bool = False,
    fixed: str | Iterable[str] = (),
    bounds: Bounds | None = None,
    n_init: int = 2,
    max_iter: int = 500,
    tol: float = 1e-4,
    jitter: bool = True,
    solver: str = "auto",
    progress: bool = True,
    dtype: DTypeLike | None = None,
    device: Device = None,
) -> Fit:
    """Find each member's hyperparameters, with L-BFGS on their logarithms.

    Parameters
    ----------
    x, y, point_noise, lengths, jitter, solver
        As in `predict`.
    covariance : Covariance
        Its form is kept, and its values are one of the starts.
    noise, mean : "fit", float or (...) array
        Numbers are held. For known error bars and no more, pass `point_noise` and ``noise=0``.
    shared : bool
        Whether one set of hyperparameters, the noise and the mean among them, serves the batch.
    fixed : names of ``covariance.hyperparameters``
        These keep their values. A short name, such as "period", stands for every part's.
    bounds : dict of (lower, upper)
        By such a name, or "noise" or "mean"; each end is a number, or shaped like the result. The
        defaults are far from the scales of the data, and include the given values.
    n_init : int
        The starts, of which the best wins. The first is the given values, and each other is the
        likeliest of a few from the data. A single start is the likeliest of them all.
    max_iter : int
    tol : float
        A start has converged when no derivative by a logarithm is above this, or when what is left
        to gain is lost in rounding.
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
    data = Data.checked(x, y, point_noise, lengths)
    settings = Settings.checked(jitter, solver, dtype, data.x, data.y)
    n_init = checks.as_integer(n_init, "n_init", 1)
    rule = Rule(
        checks.as_integer(max_iter, "max_iter", 0, 2**31),
        checks.as_number(tol, "tol", 0),
        3e-7 if settings.dtype == FLOAT32 else 1e-11,
    )
    offsets = {"noise": noise, "mean": mean}
    held = {name: value for name, value in offsets.items() if not _is_to_fit(value, name)}
    prior = covariance, held.get("noise", 0.0), held.get("mean", 0.0)
    start = Posterior._of(data, prior, settings, device)
    if shared and (
        covariance.batch_shape or any(map(np.ndim, held.values())) or start.noise.size == 0
    ):
        raise ValueError("shared=True needs some members, and hyperparameters with no batch axes.")
    with start._call() as call, np.errstate(all="ignore"):
        fitter = Fitter(
            call, start, bool(shared), [*full_names(covariance, fixed, "fixed"), *held], n_init
        )
        fitter.limit(bounds or {})
        with Progress("gp.fit", rule.max_iter, progress) as bar:
            outcome = fitter.verify(fitter.run(rule, bar))
        covariance, noises, means = fitter.hyperparameters(outcome)
        converged = np.asarray(outcome.stop == Stop.CONVERGED)
        value, n_iter, converged = call.hand_over_all(outcome.value, outcome.n_iter, converged)
    posterior = start._changed(
        covariance=covariance._broadcast_to(start.batch_shape),
        noise=np.broadcast_to(noises, start.batch_shape),
        mean=np.broadcast_to(means, start.batch_shape),
    )
    reasons = _STOP_NAMES[outcome.stop]
    found = value, n_iter, converged, reasons, outcome.history
    result = Fit(covariance, noises[()], means[()], *found, posterior)
    bar.raise_if_interrupted(result)
    _report(reasons, rule)
    return result


def _is_to_fit(value: Any, name: str) -> bool:
    if isinstance(value, str) and value != "fit":
        raise ValueError(f"{name} is {value!r}; it must be 'fit', or numbers to hold.")
    return isinstance(value, str)


def _report(reasons: np.ndarray, rule: Rule) -> None:
    checks.report_unconverged(np.asarray(reasons), rule.tol, rule.max_iter, "L-BFGS")
    if (stalled := np.asarray(reasons == "stalled")).any():
        warn(
            f"L-BFGS stalled short of a maximum{checks.for_members(stalled)}, since rounding or "
            "jitter made the likelihood too rough. Bound the noise from below, or use float64.",
            ConvergenceWarning,
        )
