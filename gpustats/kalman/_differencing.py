"""Deciding how often to difference each series."""

import numpy as np
from scipy import special

from gpustats.kalman._summary import Rows

_KPSS_AT_FIVE_PERCENT = 0.463  # Kwiatkowski, Phillips, Schmidt and Shin (1992), about a level
_STRONG_SEASON = 0.64  # the threshold of Hyndman and Athanasopoulos


def kpss(rows: Rows, values: np.ndarray) -> np.ndarray:
    """The statistic against a stationary level, for each series. Gaps are closed up.

    The long-run variance has Bartlett's weights, over 3 sqrt(n) / 13 lags.
    """
    is_seen = ~np.isnan(values)
    counts = rows.reduced(np.add, is_seen).astype(np.int64)
    rows, values = Rows(counts, counts), values[is_seen]
    values = values - rows.spread(rows.means(values)[0])
    values = np.nan_to_num(values / rows.spread(np.sqrt(rows.means(values**2)[0])))
    n_lags, long_run = (3 * np.sqrt(counts) / 13).astype(int), counts.astype(float)
    for lag in range(1, n_lags.max(initial=0) + 1):
        products = rows.reduced(np.add, np.nan_to_num(values * rows.lagged(values, lag)))
        long_run += 2 * np.maximum(1 - lag / (n_lags + 1), 0) * products
    return rows.reduced(np.add, _running_sums(rows, values) ** 2) / counts / long_run


def has_unit_root(rows: Rows, values: np.ndarray) -> np.ndarray:
    return kpss(rows, values) > _KPSS_AT_FIVE_PERCENT


def stable_season(rows: Rows, values: np.ndarray, season: int) -> tuple[np.ndarray, np.ndarray]:
    """The F test for a fixed pattern about a moving average over one season, as in X-11.

    It gives each series' p value, and the *strength*: the share of the variance that the pattern
    explains, adjusted for its degrees of freedom. Both are NaN short of two whole seasons.
    """
    values = values - rows.spread(rows.means(values)[0])
    values = values / rows.spread(np.sqrt(rows.means(values**2)[0]))
    is_seen = ~np.isnan(values)
    sums, counts = (_running_sums(rows, own) for own in (np.nan_to_num(values), 1.0 * is_seen))
    trend = (sums - rows.lagged(sums, season)) / (counts - rows.lagged(counts, season))
    trend = (trend + rows.lagged(trend, 1 - season % 2)) / 2
    rest = rows.lagged(values, season // 2) - trend
    mean, n_values = rows.means(rest)
    rest, is_seen = rest - rows.spread(mean), ~np.isnan(rest)
    cells = (rows.spread(np.arange(len(mean))) * season + rows.steps() % season)[is_seen]
    totals, sizes = (np.bincount(cells, own, len(mean) * season) for own in (rest[is_seen], None))
    explained = (totals**2 / np.maximum(sizes, 1)).reshape(-1, season).sum(axis=1)
    unexplained = 1 - explained / (n_values * rows.means(rest**2)[0])
    freedom = np.where(n_values > season + 1, n_values - season, np.nan)
    p_value = special.betainc(freedom / 2, (season - 1) / 2, unexplained.clip(0, 1))
    return p_value, 1 - unexplained * (n_values - 1) / freedom


def has_strong_season(rows: Rows, values: np.ndarray, season: int) -> np.ndarray:
    """A long series shows the faintest pattern, which seasonal terms fit without differencing. So
    it must be strong as well as significant."""
    p_value, strength = stable_season(rows, values, season)
    return (p_value < 0.05) & (strength > _STRONG_SEASON)


def _running_sums(rows: Rows, values: np.ndarray) -> np.ndarray:
    sums = np.r_[0, values.cumsum()]
    return sums[1:] - rows.spread(sums[rows.counts.cumsum() - rows.counts])
