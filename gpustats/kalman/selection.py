"""Choosing each series' ARIMA orders."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpustats._fitting.selection import listed
from gpustats._fitting.stopping import Limits
from gpustats._runtime import checks, slices
from gpustats._runtime.arrays import ArrayLike, to_host
from gpustats._runtime.device import Device
from gpustats._runtime.progress import Progress
from gpustats._runtime.tabular import tabular
from gpustats._statespace.job import Series, as_series_rows
from gpustats._statespace.records import MOST_STATES
from gpustats.kalman import _differencing, fitting
from gpustats.kalman._arguments import SERIES, columns_for, work_of
from gpustats.kalman._summary import Regression, Rows, host_rows
from gpustats.kalman._winners import some_of
from gpustats.kalman.model import Model
from gpustats.kalman.results import CRITERIA, Fit, Selection, candidate

_MOST_CANDIDATES, _MAX_ITER, _ROWS_AT_ONCE = 10_000, 1000, 2**17
_COMPILED_AHEAD = 4  # candidates


@tabular(SERIES, work_of)
def select(
    y: ArrayLike,
    *,
    season: int | None = None,
    p: int | Iterable[int] = (0, 1, 2),
    d: int | None = None,
    q: int | Iterable[int] = (0, 1, 2),
    seasonal_p: int | Iterable[int] = (0, 1),
    seasonal_d: int | None = None,
    seasonal_q: int | Iterable[int] = (0, 1),
    criterion: str = "aicc",
    predictors: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    progress: bool = True,
    device: Device = None,
) -> Selection:
    """Fit every combination of some ARIMA orders to every series, and rank them.

    Likelihoods of different differences do not compare, so tests settle those first. A series that
    is not differenced has a mean, and one that is differenced once is tried with a drift too.

    Parameters
    ----------
    y, predictors, lengths, by
        As in `fit`, with one channel.
    season : int, optional
        The steps in a season. Without it there are no seasonal terms.
    p, q, seasonal_p, seasonal_q : int or ints
        The orders to try.
    d : int, optional
        By default a series is differenced, at most twice, while the KPSS test rejects at 5%.
    seasonal_d : int, optional
        By default it is 1 if an F test finds a fixed pattern about a moving average at 5%, and
        the pattern explains 64% of that variance.
    criterion : "aicc", "aic" or "bic"
    progress, device
        The common options; see `gpustats`.

    Returns
    -------
    Selection

    Examples
    --------
    >>> walk = np.random.default_rng(1).normal(size=100).cumsum()
    >>> select(walk, p=(0, 1), q=0, criterion="bic").winners["d"]
    array([1])
    """
    checks.require_choice(criterion, "criterion", *CRITERIA)
    y = as_series_rows(y, "y", 1)
    series = Series.of(y, lengths, columns_for(None, y.shape[-2], predictors, None, None))
    series.require_finite()
    if season is None and seasonal_d:
        raise ValueError("seasonal_d needs season, the number of steps in one.")
    season = 0 if season is None else checks.as_integer(season, "season", 2)
    grid = _grid(
        p=p, q=q, seasonal_p=seasonal_p if season else 0, seasonal_q=seasonal_q if season else 0
    )
    given = {"d": d, "seasonal_d": seasonal_d if season else 0}
    d, seasonal_d = (
        v if v is None else checks.as_integer(v, n, 0, MOST_STATES) for n, v in given.items()
    )
    with np.errstate(all="ignore"):
        differences = _differences(series, season, d, seasonal_d)
    table = _Table(series, grid, differences, criterion, season)
    bar = Progress("kalman.select", 0, progress)
    with series.call(device, False) as call, bar, bar.until_interrupted():
        work = list(table.work())
        for number, (members, place, model) in enumerate(work):
            for *_, coming in work[number : number + _COMPILED_AHEAD]:
                call.backend.prepare(coming._outline.program(coming._outline.variables.names))
            own = some_of(series, series.extent.batch_shape, members)
            found = fitting.fitted(call, own, model, False, [], None, _MAX_ITER, bar)
            if bar.interrupted:
                break
            table.enter(members, place, found)
    result = table.result()
    bar.raise_if_interrupted(result)
    reasons = np.take_along_axis(result.stop_reason, result.ranking[..., :1], -1)[..., 0]
    failures = np.where(result.failed, table.failures.reshape(result.batch_shape), "")
    fitting.report(failures, reasons, Limits(_MAX_ITER, None))
    return result


def _grid(**ranges: Any) -> np.ndarray:
    """(C, 5): p, q, their seasonal twins and whether there is a mean; the smallest first."""
    orders = [
        sorted({checks.as_integer(own, name, 0, MOST_STATES) for own in listed(value, name)})
        for name, value in ranges.items()
    ]
    if (count := math.prod(map(len, orders))) > _MOST_CANDIDATES:
        raise ValueError(
            f"That is {count:,} combinations of orders; the limit is {_MOST_CANDIDATES:,}."
        )
    return np.array(sorted(itertools.product(*orders, (0, 1)), key=sum))


def _differences(series: Series, season: int, d: int | None, seasonal_d: int | None) -> np.ndarray:
    """(members, 2): each series' d and D, judged on what its predictors leave."""
    firsts, counts = series.extent.locate(series.extent.batch_shape)
    found = np.tile([d or 0, seasonal_d or 0], (len(counts), 1))
    width = 0 if series.covariates is None else series.covariates.shape[1]
    for span in slices.spans_within(counts, _ROWS_AT_ONCE):
        rows, own = Rows(counts[span], counts[span]), found[span]
        y, x = host_rows(series, slices.index_of(firsts[span], counts[span]), width)
        values = Regression(rows, y, x, (), True).residuals[:, 0]
        if seasonal_d is None:
            own[:, 1] = _differencing.has_strong_season(rows, values, season)
        for order in range(own[:, 1].max(initial=0)):
            values = np.where(
                rows.spread(own[:, 1] > order), rows.differenced(values, (season,)), values
            )
        for order in range(2 * (d is None)):
            own[:, 0] += (own[:, 0] == order) & _differencing.has_unit_root(rows, values)
            values = rows.differenced(values, (1,))
    return found


class _Table:
    """The scores of the candidates as they come in, and the parameters of each member's best."""

    def __init__(
        self, series: Series, grid: np.ndarray, differences: np.ndarray, criterion: str, season: int
    ) -> None:
        self._batch, self._criterion, self._season = series.extent.batch_shape, criterion, season
        self._differences, shape = differences, (len(differences), len(grid))
        self._n_predictors = 0 if series.covariates is None else series.covariates.shape[1]
        self.orders = np.empty((*shape, 7), np.int16)
        self.orders[..., [0, 2, 3, 5, 6]], self.orders[..., [1, 4]] = grid, differences[:, None]
        self._scores = {name: np.full(shape, np.nan) for name in ("log_likelihood", *CRITERIA)}
        self._reasons = np.full(shape, "not tried", "U11")
        self.failures = np.zeros(shape[0], np.array([*fitting.FAILURES]).dtype)
        sizes = dict(
            zip(("ar", "ma", "seasonal_ar", "seasonal_ma"), grid.max(axis=0), strict=False)
        )
        self._shapes = {name: (size,) for name, size in sizes.items()}
        self._shapes |= {"mean": (), "variance": (), "coefficients": (self._n_predictors,)}  # type: ignore[dict-item]
        self._fits: list[tuple[np.ndarray, int, dict[str, np.ndarray]]] = []

    def work(self) -> Iterable[tuple[np.ndarray, int, Model]]:
        """The members that share their differences, and each candidate's place and model."""
        for own in np.unique(self._differences, axis=0):
            members = np.flatnonzero((self._differences == own).all(axis=1))
            means = {0: [1], 1: [0, 1]}.get(own.sum(), [0])
            for place in np.flatnonzero(np.isin(self.orders[members[0], :, -1], means)):
                model = candidate(self.orders[members[0], place], self._season)
                yield members, int(place), fitting.with_predictors(model, self._n_predictors)

    def enter(self, members: np.ndarray, place: int, fit: Fit) -> None:
        for name, scores in self._scores.items():
            scores[members, place] = to_host(getattr(fit, name))
        self._reasons[members, place] = fit.stop_reason
        is_news = (self.failures[members] == "") | (fit.failure == "constant")
        self.failures[members[is_news]] = fit.failure[is_news]
        self._fits.append((members, place, fit.parameters))

    def result(self) -> Selection:
        """A series that one candidate fits exactly has no best likelihood, and fails."""
        is_exact = self.failures == "constant"
        self._reasons[is_exact] = "failed"
        for scores in self._scores.values():
            scores[is_exact] = np.nan
        fields = {"orders": self.orders, **self._scores, "stop_reason": self._reasons}
        fields = {name: own.reshape(self._batch + own.shape[1:]) for name, own in fields.items()}
        found = Selection(self._criterion, self._season, **fields, parameters={})
        count, best = len(self.orders), found.ranking[..., 0].reshape(-1)
        winners = {name: np.full((count, *shape), np.nan) for name, shape in self._shapes.items()}
        for members, place, parameters in self._fits:
            wins = (best[members] == place) & ~np.isnan(parameters["variance"]) & ~is_exact[members]
            for name, values in winners.items():
                values[members[wins]] = 0
                if name in parameters:
                    own = parameters[name][wins]
                    values[members[wins], *map(slice, own.shape[1:])] = own
        for name, values in winners.items():
            found.parameters[name] = values.reshape(self._batch + values.shape[1:])
        return found
