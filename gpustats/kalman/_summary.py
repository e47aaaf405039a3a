"""What the starts of a fit, and the tests of a selection, need to know of the series.

It is all worked out on the host, on rows that lie one series after another.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from gpustats._runtime.arrays import to_host
from gpustats._runtime.pieces import concatenate
from gpustats._runtime.slices import index_of, row_numbers, spans_within
from gpustats._statespace.job import Series
from gpustats._statespace.plans import Runs

_ROWS, _THREADS = 2**19, 4  # at a time, on so many threads
_ROUNDING = 64 * np.finfo(float).eps
_COLLINEAR = 1e-13  # an eigenvalue of the predictors' correlations


class Rows(NamedTuple):
    """Each member has a run of rows, which holds one series or several."""

    lengths: np.ndarray  # of the series
    counts: np.ndarray  # each member's rows

    def lagged(self, values: np.ndarray, lag: int) -> np.ndarray:
        """NaN where that is before the start of a series."""
        found = np.empty_like(values)
        found[lag:] = values[: max(len(values) - lag, 0)]
        found[index_of(self.lengths.cumsum() - self.lengths, self.lengths.clip(max=lag))] = np.nan
        return found

    def differenced(self, values: np.ndarray, lags: tuple[int, ...]) -> np.ndarray:
        for lag in lags:
            values = values - self.lagged(values, lag)
        return values

    def steps(self) -> np.ndarray:
        """Each row's number within its series."""
        return row_numbers(np.zeros_like(self.lengths), self.lengths)

    def reduced(self, ufunc: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Over each member's rows; 0 if it has none."""
        found, has_rows = np.zeros((len(self.counts), *values.shape[1:])), self.counts > 0
        firsts = (self.counts.cumsum() - self.counts)[has_rows]
        found[has_rows] = ufunc.reduceat(values, firsts, dtype=float)
        return found

    def means(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of each member's values that are not NaN, and how many those are."""
        if not (is_missing := np.isnan(values)).any():
            counts = self.counts.reshape(-1, *[1] * (values.ndim - 1)) + np.zeros(values.shape[1:])
        else:
            values, counts = np.where(is_missing, 0, values), self.reduced(np.add, ~is_missing)
        return self.reduced(np.add, values) / np.maximum(counts, 1), counts

    def spread(self, by_member: np.ndarray) -> np.ndarray:
        return by_member.repeat(self.counts, axis=0)


class Summary(NamedTuple):
    """Of each member's regression. Most arrays have a second axis of channels."""

    n_values: np.ndarray
    is_exact: np.ndarray  # whether the residuals are nothing but rounding
    mean: np.ndarray
    variance: np.ndarray  # of the residuals
    errors: np.ndarray  # the standard error of a mean of them
    coefficients: np.ndarray
    centres: np.ndarray  # of the differenced predictors, if there is a mean
    whitener: np.ndarray  # It takes standard normals to the coefficients' errors, over `errors`.
    autocorrelations: np.ndarray  # of the first channel's residuals, at the lags that were asked

    @classmethod
    def of(
        cls,
        series: Series,
        runs: Runs,
        counts: np.ndarray,
        n_predictors: int,
        differences: tuple[int, ...],
        has_mean: bool,
        lags: tuple[int, ...],
    ) -> "Summary":
        """The members have `counts` of the runs each."""
        rows, edges = index_of(*runs[:2]), np.r_[0, counts.cumsum()]
        y, x = host_rows(series, rows, n_predictors)
        ends = np.r_[0, runs.n_steps.cumsum()][edges]
        sizes = np.diff(ends)

        def summarise(span: slice) -> Summary:
            lengths = runs.n_steps[edges[span.start] : edges[span.stop]]
            own, n_rows = slice(ends[span.start], ends[span.stop]), sizes[span]
            with np.errstate(all="ignore"):
                found = Regression(Rows(lengths, n_rows), y[own], x[own], differences, has_mean)
                correlations = np.reshape(
                    [*map(found.autocorrelation, lags)], (len(lags), len(n_rows))
                )
            return cls._make([*(getattr(found, name) for name in cls._fields[:-1]), correlations.T])

        with ThreadPoolExecutor(_THREADS) as pool:
            return concatenate([*pool.map(summarise, spans_within(sizes, _ROWS))])


def host_rows(series: Series, rows: slice | np.ndarray, n_predictors: int) -> list[np.ndarray]:
    """Those of the observations, and of the predictors."""
    y = np.asarray(to_host(series.observations[rows]), np.float64)
    if series.covariates is None or not n_predictors:
        return [y, y[:, :0]]
    return [y, to_host(series.covariates[rows][:, -n_predictors:])]


class Regression:
    """Least squares of the differenced series on their differenced predictors. It has the fields
    of a `Summary`, and the `residuals` of each row."""

    def __init__(
        self, rows: Rows, y: np.ndarray, x: np.ndarray, lags: tuple[int, ...], has_mean: bool
    ) -> None:
        self._rows, n_channels = rows, y.shape[1]
        self.n_values = rows.reduced(np.add, ~np.isnan(y)).sum(axis=1)
        changes, x = rows.differenced(y, lags), rows.differenced(x, lags)
        mean, counts = rows.means(changes)
        self.mean = mean * has_mean
        self.residuals = changes - rows.spread(self.mean) if has_mean else changes.copy()
        self.coefficients = np.zeros((*mean.shape, x.shape[1]))
        self.centres = np.zeros_like(self.coefficients)
        self.whitener = np.zeros((*self.coefficients.shape, x.shape[1]))
        for e in range(n_channels * bool(x.shape[1])):
            self._regress(e, x, has_mean)
        self.variance = rows.means(self.residuals**2)[0]
        # Where gaps leave next to no differences, the values themselves must give the scale.
        if (is_sparse := counts < 3 + x.shape[1]).any():
            own = rows.means((y - rows.spread(rows.means(y)[0])) ** 2)[0]
            self.variance = np.where(is_sparse, own, self.variance)
        largest = np.nan_to_num(rows.reduced(np.fmax, abs(y)))
        self.is_exact = (self.variance <= (_ROUNDING * largest) ** 2).all(axis=1)
        self.errors = np.sqrt(self.variance / np.maximum(counts, 1))  # of a mean

    def autocorrelation(self, lag: int) -> np.ndarray:
        """Of the first channel's residuals."""
        own = self.residuals[:, 0]
        products = self._rows.means(own * self._rows.lagged(own, lag))[0]
        return np.nan_to_num(products / self.variance[:, 0])

    def _regress(self, e: int, x: np.ndarray, has_mean: bool) -> None:
        rows, target = self._rows, self.residuals[:, e]
        x = np.where(np.isnan(target[:, None]), np.nan, x)
        sizes = np.sqrt(rows.means(x**2)[0])
        self.centres[:, e] = rows.means(x)[0] * has_mean
        x = x - rows.spread(self.centres[:, e])
        gram = np.stack([rows.means(x * own[:, None])[0] for own in x.T], axis=1)
        scale = np.sqrt(gram.diagonal(0, 1, 2))
        scale = np.where(scale > _ROUNDING * sizes, scale, np.where(sizes > 0, sizes, 1))
        values, vectors = np.linalg.eigh(gram / scale[:, None] / scale[..., None])
        is_known, vectors = values > _COLLINEAR, vectors / scale[..., None]
        self.whitener[:, e] = whitener = vectors / np.sqrt(np.where(is_known, values, 1))[:, None]
        moments = rows.means(x * target[:, None])[0][:, None] @ whitener * is_known[:, None]
        self.coefficients[:, e] = found = np.vecdot(whitener, moments)
        self.residuals[:, e] = target - np.vecdot(x, rows.spread(found))
        self.mean[:, e] -= np.vecdot(self.centres[:, e], found)
