"""Choosing the number of components and the covariance type."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpustats._fitting.selection import Ranked, fit_each, listed
from gpustats._latent import eigenmodels
from gpustats._latent.fitting import families_of
from gpustats._latent.rows import Inputs
from gpustats._runtime import checks
from gpustats._runtime.arrays import ArrayLike, to_host
from gpustats._runtime.device import Device
from gpustats._runtime.errors import silenced
from gpustats._runtime.philox import Rng, key_from
from gpustats._runtime.progress import Progress
from gpustats._runtime.tabular import tabular
from gpustats.distributions._gaussian.covariances import COVARIANCE_AXES
from gpustats.mixture import _diagnosis, _general, _search, _starts, criteria, errors, fitting
from gpustats.mixture._data import ROWS, Data, Sample, work_of
from gpustats.mixture._opening import opened
from gpustats.mixture._search import Settings
from gpustats.mixture.results import Fit

# Below this many values in all restarts, compiling a kernel for each size costs more than it saves.
_VALUES_TO_SPECIALISE = 2**25


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Ranked):
    """The result of `select`. It indexes like an array of its batch shape.

    Attributes
    ----------
    fits : tuple of Fit
        One for each of the C candidates.
    criterion : str
    bic, aic, icl : (..., C) NumPy arrays
    """

    fits: tuple[Fit, ...]
    criterion: str
    bic: np.ndarray
    aic: np.ndarray
    icl: np.ndarray

    _criteria = criteria.NAMES

    def _described(self, model: Any) -> dict[str, Any]:
        kind = model.covariance_type
        return {"n_components": model.n_components} | ({"covariance_type": kind} if kind else {})

    def _alike(self, models: list[Any]) -> list[Any]:
        return _general.alike(models)


@tabular(ROWS._replace(afterwards=errors.refer), work_of)
def select(
    x: ArrayLike,
    n_components: int | Iterable[int] = range(1, 10),
    *,
    component: Any = None,
    covariance_type: str | Iterable[str] | None = None,
    background: bool | tuple[ArrayLike, ArrayLike] = False,
    criterion: str = "bic",
    init: str | None = None,
    n_init: int | None = None,
    max_iter: int | None = None,
    tol: float | None = None,
    reg_covar: float | None = None,
    reg_relative: bool = False,
    predictors: ArrayLike | None = None,
    weight_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    point_noise: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    rng: Rng = None,
    progress: bool = True,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Selection:
    """Fit every pairing of a number of components and a covariance type, and rank the fits.

    Parameters
    ----------
    x : (..., N, D) array
    n_components : int or several
    covariance_type : str or several
        By default the usual four, if the component has covariances. "all" is mclust's fourteen.
    criterion : "bic", "aic" or "icl"
    component, background, predictors, weight_predictors, trials, offset, point_noise
        As in `fit`.
    init, n_init, max_iter, tol, reg_covar, reg_relative, sample_weight, lengths, by, progress
        As in `fit`, with `init` the name of a start.
    rng, dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    Selection

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=300) + 9 * (np.arange(300) % 3)
    >>> select(x, range(1, 6), covariance_type="tied", rng=0).best.model.n_components
    3
    """
    checks.require_choice(criterion, "criterion", *criteria.NAMES)
    counts = [
        checks.as_integer(count, "n_components", 1)
        for count in listed(n_components, "n_components")
    ]
    candidates = list(dict.fromkeys(itertools.product(counts, _types(covariance_type, component))))
    if init is not None:
        checks.require_choice(init, "init", *_starts.NAMES)
    settings, key = Settings.checked(n_init, max_iter, tol, reg_covar, reg_relative), key_from(rng)
    inputs = Inputs(
        x, lengths, predictors, weight_predictors, trials, offset, sample_weight, point_noise
    )
    is_plain = component is None and background is False and inputs.is_plain
    if is_plain and all(kind in COVARIANCE_AXES for _, kind in candidates):
        sample = Sample.of(x, lengths, sample_weight)
        return _of_gaussians(
            sample, candidates, criterion, init, settings, key, progress, dtype, device, check
        )

    data: dict[str, Any] = inputs.as_options(False) | {
        "dtype": dtype,
        "device": device,
        "check": check,
    }
    options: dict[str, Any] = data | {
        "component": component,
        "background": background,
        "init": init,
    }
    options |= {"n_init": n_init, "max_iter": max_iter, "tol": tol, "reg_covar": reg_covar}
    options |= {"reg_relative": reg_relative, "rng": int(key), "progress": False}

    def fit_one(candidate: tuple[int, Any]) -> tuple[Fit, list[Any]]:
        fit = fitting.fit(x, candidate[0], covariance_type=candidate[1], **options)
        bar.advance()
        return fit, [getattr(criteria, name)(x, fit.model, **data) for name in criteria.NAMES]

    with Progress("mixture.select", len(candidates), progress) as bar, silenced():
        fits, scores = fit_each(candidates, fit_one, bar)
    selection = Selection(fits, criterion, *scores)
    bar.raise_if_interrupted(selection)
    selection._report(settings.limits, "components")
    return selection


def _types(covariance_type: Any, component: Any) -> list[str | None]:
    if covariance_type is None:
        has_matrices = (
            component is None or families_of(component, "component")[0].kinds[-1]._is_elliptical
        )
        return [*COVARIANCE_AXES] if has_matrices else [None]
    if isinstance(covariance_type, str) and covariance_type == "all":
        return [*COVARIANCE_AXES, *eigenmodels.OTHERS]
    return [eigenmodels.checked(kind) for kind in listed(covariance_type, "covariance_type")]


def _of_gaussians(
    sample: Sample,
    candidates: list[tuple[int, Any]],
    criterion: str,
    init: str | None,
    settings: Settings,
    key: np.uint64,
    progress: bool,
    dtype: DTypeLike | None,
    device: Device,
    check: bool,
) -> Selection:
    """The data is uploaded and surveyed once for all the candidates."""
    layouts = [fitting.checked_layout(count, sample, kind) for count, kind in candidates]

    def fit_one(layout: Any) -> tuple[Fit, list[np.ndarray]]:
        fit = _search.fit(data, layout, init, settings, key, bar)
        return fit, _criteria_of(data, fit)

    bar = Progress("mixture.select", len(layouts) * settings.n_steps(init), progress)
    with bar, opened(sample, dtype, device, check) as data:
        data.require_rows(max(layout.n_components for layout in layouts))
        values = (settings.n_init or 1) * data.n_dims * int(data.members["n_rows"].sum())
        data.rows = data.rows._replace(specialise=values >= _VALUES_TO_SPECIALISE)
        fits, scores = fit_each(layouts, fit_one, bar)

    selection = Selection(fits, criterion, *scores.reshape(3, *sample.batch_shape, len(fits)))
    bar.raise_if_interrupted(selection)
    data.require_rows(min(layout.n_components for layout in layouts))
    _diagnosis.report_failures(selection._of_winners("stop_reason") == "failed", data.unusable)
    selection._report(settings.limits, "components", failures=False)
    return selection


def _criteria_of(data: Data, fit: Fit) -> list[np.ndarray]:
    soft = np.reshape(to_host(fit.log_likelihood), math.prod(data.batch_shape))
    hard = criteria.total_log_likelihood(data, fit.model, hard=True)
    return [
        criteria.penalised(name, hard if name == "icl" else soft, data, fit.model)
        for name in criteria.NAMES
    ]
