"""Choosing the number of states and the covariance type."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpustats._fitting.selection import Ranked, fit_each, listed
from gpustats._fitting.stopping import Limits
from gpustats._latent.rows import Inputs
from gpustats._runtime import checks, errors
from gpustats._runtime.arrays import ArrayLike
from gpustats._runtime.device import Device
from gpustats._runtime.philox import Rng, key_from
from gpustats._runtime.progress import Progress
from gpustats._runtime.spreading import Arguments, Work
from gpustats._runtime.tabular import tabular
from gpustats.hmm import _general, criteria, fitting
from gpustats.hmm.results import Fit


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Ranked):
    """The result of `select`. It indexes like an array of its batch shape.

    Attributes
    ----------
    fits : tuple of Fit
        One for each candidate.
    criterion : str
        The one that ranks them.
    bic, aic : (..., candidates) NumPy arrays
    """

    fits: tuple[Fit, ...]
    criterion: str
    bic: np.ndarray
    aic: np.ndarray

    _criteria = "bic", "aic"

    def _described(self, model: Any) -> dict[str, Any]:
        kind = getattr(model, "covariance_type", getattr(model.emission, "covariance_type", None))
        return {"n_states": model.n_states} | ({"covariance_type": kind} if kind else {})

    def _alike(self, models: list[Any]) -> list[Any]:
        return _general.alike(models)


def _work_of(arguments: Arguments) -> Work | None:
    own = arguments | {"init": None}
    work = fitting.work_of_fit(own)
    arguments.update({name: own[name] for name in arguments})
    return work


@tabular(fitting.FITTED, _work_of)
def select(
    observations: ArrayLike,
    n_states: int | Iterable[int] = range(1, 6),
    *,
    emission: Any = None,
    covariance_type: str | Iterable[str] | None = None,
    criterion: str = "bic",
    n_components: int | None = None,
    n_symbols: int | None = None,
    missing: int | str | None = None,
    initial: str | None = None,
    shared: bool | ArrayLike = True,
    n_init: int | None = None,
    max_iter: int | None = None,
    tol: float | None = None,
    predictors: ArrayLike | None = None,
    transition_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    rng: Rng = None,
    progress: bool = True,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Selection:
    """Fit every pairing of a number of states and a covariance type, and rank the fits.

    Parameters
    ----------
    observations : (..., T) or (..., T, D) array
    n_states : int or several
    covariance_type : str or several
        By default only that of `fit`.
    criterion : "bic" or "aic"
    emission, n_components, n_symbols, missing, initial, shared, n_init, max_iter, tol
        As for `fit`.
    predictors, transition_predictors, trials, offset, sample_weight, lengths, by
        Likewise.
    rng, progress, dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    Selection

    Examples
    --------
    >>> from gpustats.hmm import Poisson
    >>> counts = [1, 0, 2, 1, 1, 30, 28, 32, 30, 31]
    >>> select(counts, [1, 2], emission=Poisson, rng=0).best.model.n_states
    2
    """
    checks.require_choice(criterion, "criterion", *Selection._criteria)
    counts = [checks.as_integer(count, "n_states", 1) for count in listed(n_states, "n_states")]
    kinds = [None] if covariance_type is None else listed(covariance_type, "covariance_type")
    limits = Limits.checked(max_iter, tol)
    candidates = dict.fromkeys(itertools.product(counts, kinds))
    inputs = Inputs(
        observations, lengths, predictors, transition_predictors, trials, offset, sample_weight
    )
    data: dict[str, Any] = inputs.as_options(True) | {
        "dtype": dtype,
        "device": device,
        "check": check,
    }
    options: dict[str, Any] = data | {
        "emission": emission,
        "n_components": n_components,
        "n_symbols": n_symbols,
    }
    options |= {"missing": missing, "initial": initial, "shared": shared, "n_init": n_init}
    options |= {"max_iter": max_iter, "tol": tol, "rng": int(key_from(rng)), "progress": False}

    def fit_one(candidate: tuple[int, Any]) -> tuple[Fit, list[Any]]:
        fit = fitting.fit(observations, candidate[0], covariance_type=candidate[1], **options)
        bar.advance()
        return fit, [
            getattr(criteria, name)(observations, fit.model, **data) for name in Selection._criteria
        ]

    with Progress("hmm.select", len(candidates), progress) as bar, errors.silenced():
        fits, scores = fit_each(candidates, fit_one, bar)
    selection = Selection(fits, criterion, *scores)
    bar.raise_if_interrupted(selection)
    selection._report(limits, "states")
    return selection
