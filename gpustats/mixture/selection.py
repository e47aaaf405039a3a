"""Choosing the number of components and the covariance type."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpustats._runtime import checks, display, summaries, ties
from gpustats._runtime.arrays import ArrayLike, Shape, to_host
from gpustats._runtime.batch import Batched, labelled
from gpustats._runtime.device import Device
from gpustats._runtime.errors import warn
from gpustats._runtime.labels import NO_LABELS
from gpustats._runtime.philox import Rng, key_from
from gpustats._runtime.progress import Progress
from gpustats._runtime.tabular import tabular
from gpustats.distributions._gaussian.covariances import COVARIANCE_AXES
from gpustats.mixture import _diagnosis, _restarts, _start, criteria
from gpustats.mixture._data import ROWS, WORK, Data, Sample
from gpustats.mixture._opening import opened
from gpustats.mixture._restarts import Settings
from gpustats.mixture._winners import chosen_fits
from gpustats.mixture.fitting import checked_layout
from gpustats.mixture.results import Fit

# Below this many values in all restarts, compiling a kernel for each size costs more than it saves.
_VALUES_TO_SPECIALISE = 2**25


@dataclass(frozen=True, eq=False)
class Selection(Batched):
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

    def __repr__(self) -> str:
        shown = self._heading() | {"criterion": self.criterion}
        best = None if self.batch_shape else labelled(self.best, NO_LABELS)
        return display.record(type(self), shown | {"candidates": len(self.fits), "best": best})

    @property
    def batch_shape(self) -> Shape:
        return self.bic.shape[:-1]

    @property
    def ranking(self) -> np.ndarray:
        """(..., C) indices into `fits`, best first. Degenerate fits come after all sound ones."""
        return ties.ranking(-getattr(self, self.criterion) / 2, self._each("degenerate"))

    @property
    def best(self) -> Fit:
        """The winner, or each member's.

        In a batch the winners share one size and one covariance type. Components of no weight pad
        the smaller ones, so `winners` has their true sizes.
        """
        if not self.batch_shape:
            return self.fits[self.ranking[0]]
        return labelled(chosen_fits(self.fits, self.ranking[..., 0]), self._labels)

    @property
    def winners(self) -> dict[str, np.ndarray]:
        """The rows of `table` that have rank 1: one for each member."""
        return {
            name: values[:: len(self.fits)] for name, values in self.table.items() if name != "rank"
        }

    @property
    def table(self) -> dict[str, np.ndarray]:
        """Columns for a data frame: a row for each member and candidate, in rank order."""
        ranking, count = self.ranking, len(self.fits)
        table = {"rank": 1 + np.arange(ranking.size) % count}
        for name in ("n_components", "covariance_type", "n_parameters"):
            table[name] = np.array([getattr(fit.model, name) for fit in self.fits])[ranking.ravel()]
        columns = {name: getattr(self, name) for name in criteria.NAMES}
        for name in ("log_likelihood", "n_iter", "stop_reason", "degenerate"):
            columns[name] = self._each(name)
        for name, values in columns.items():
            table[name] = np.take_along_axis(values, ranking, -1).ravel()
        members = {name: own.repeat(count) for name, own in summaries.members(self).items()}
        return summaries.beside(members, table)

    def _each(self, name: str) -> np.ndarray:
        return np.stack([to_host(getattr(fit, name)) for fit in self.fits], axis=-1)


@tabular(ROWS, WORK)
def select(
    x: ArrayLike,
    n_components: int | Iterable[int] = range(1, 10),
    *,
    covariance_type: str | Iterable[str] = tuple(COVARIANCE_AXES),
    criterion: str = "bic",
    init: str | None = None,
    n_init: int | None = None,
    max_iter: int | None = None,
    tol: float | None = None,
    reg_covar: float | None = None,
    reg_relative: bool = False,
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
        All four by default.
    criterion : "bic", "aic" or "icl"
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
    sample = Sample.of(x, lengths, sample_weight)
    pairs = itertools.product(
        _listed(n_components, "n_components"), _listed(covariance_type, "covariance_type")
    )
    layouts = list(dict.fromkeys(checked_layout(count, sample, kind) for count, kind in pairs))
    checks.require_choice(criterion, "criterion", *criteria.NAMES)
    if init is not None:
        checks.require_choice(init, "init", *_start.NAMES)
    settings, key = Settings.checked(n_init, max_iter, tol, reg_covar, reg_relative), key_from(rng)

    fits: list[Fit] = []
    scores = []
    bar = Progress("mixture.select", len(layouts) * settings.n_steps(init), progress)
    with bar, opened(sample, dtype, device, check) as data:
        data.require_rows(max(layout.n_components for layout in layouts))
        values = (settings.n_init or 1) * data.n_dims * int(data.members["n_rows"].sum())
        data.rows = data.rows._replace(specialise=values >= _VALUES_TO_SPECIALISE)
        with bar.until_interrupted():
            for layout in layouts:
                fit = _restarts.fit(data, layout, init, settings, key, bar)
                if fits and np.any(fit.stop_reason == "interrupted"):
                    break
                scores.append(_criteria_of(data, fit))
                fits.append(fit)
                if bar.interrupted:
                    break
    bar.require_a_result(fits)
    stacked = np.stack(scores[: len(fits)], axis=-1).reshape(3, *sample.batch_shape, len(fits))
    selection = Selection(tuple(fits), criterion, *stacked)
    bar.raise_if_interrupted(selection)
    data.require_rows(min(layout.n_components for layout in layouts))
    _report(selection, settings, data.unusable)
    return selection


def _listed(value: Any, name: str) -> list[Any]:
    values = checks.as_list(value)
    if not values:
        raise ValueError(f"{name} is empty; pass at least one candidate.")
    return values


def _criteria_of(data: Data, fit: Fit) -> list[np.ndarray]:
    soft = np.reshape(to_host(fit.log_likelihood), math.prod(data.batch_shape))
    hard = criteria.total_log_likelihood(data, fit.model, hard=True)
    return [
        criteria.penalised(name, hard if name == "icl" else soft, data, fit.model)
        for name in criteria.NAMES
    ]


def _report(selection: Selection, settings: Settings, unusable: np.ndarray) -> None:
    """Speaks of the winners only; the table shows the others' troubles."""
    first = selection.ranking[..., :1]
    reasons, degenerate = (
        np.take_along_axis(selection._each(name), first, -1)[..., 0]
        for name in ("stop_reason", "degenerate")
    )
    _diagnosis.report_failures(reasons == "failed", unusable)
    settings.limits.report(reasons)
    if degenerate.any():
        warn(
            f"Every candidate is degenerate{checks.for_members(degenerate)}, so the ranking means "
            "little. Try fewer components."
        )
