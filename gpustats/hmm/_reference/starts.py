"""The statistics of starts, from windows of the rows."""

import numpy as np

from gpustats._fitting import kmeans
from gpustats._runtime import philox
from gpustats.distributions._gaussian import moments
from gpustats.hmm._records import FEW_WINDOWS, RowKind, Sharing, WindowPlan, Windows


def prepare_starts() -> None:
    """Hears that starts are to be made. A GPU begins to compile."""


def describe_windows(
    rows: np.ndarray, starts: np.ndarray, plan: WindowPlan, key: np.uint64
) -> Windows:
    """A window from each equal stretch of a start's rows, or else all that there are.

    `starts` has the fields of START. In short data, a window repeats a few rows.
    """
    (first_rows, n_rows, _), each = starts.T[..., None], np.arange(plan.n_windows)
    spans = (n_rows // (4 * plan.n_states)).clip(1, plan.width)
    n_places = n_rows - spans + 1
    offsets = _words(starts, plan, key)[..., 0] * n_places.astype(np.uint64) >> np.uint64(32)
    drawn = (each * n_places + offsets.astype(np.int64)) // plan.n_windows
    firsts = np.where(n_places > plan.n_windows, drawn, each)
    places = (first_rows + firsts)[..., None] + np.arange(plan.width) % spans[..., None]
    places[firsts >= n_places] = -1
    values = _values(rows, places, plan)
    known = ~np.isnan(values)
    places[~known.any(axis=3)] = -1

    means = _mean(values, (1, 2))
    deviations = np.sqrt(_mean((values - means) ** 2, (1, 2)))
    deviations[deviations <= 1e-14 * abs(means)] = 1
    frames = np.concatenate([means, deviations, known.sum(axis=(1, 2), keepdims=True)], axis=2)
    standard = (values - means) / deviations if plan.kind == RowKind.GAUSSIANS else values
    return Windows(places, frames[:, 0], _features(standard, plan), known.mean(axis=(2, 3)))


def sum_windows(
    rows: np.ndarray,
    times: np.ndarray | None,
    starts: np.ndarray,
    windows: Windows,
    labels: np.ndarray | None,
    plan: WindowPlan,
    key: np.uint64,
) -> np.ndarray:
    """(B, classes, entries), as `emissions.tally` has them. Moments are about the frames' means.

    Windows without `labels` from k-means get them by rank. A class with few windows also gets some
    weight of all the rows, so that it is not too narrow.
    """
    seen = windows.seen
    if labels is None:
        keys = np.where(seen > 0, np.rint(2**20 * _keys(times, starts, windows, plan, key)), np.inf)
        labels = keys.argsort(axis=1, kind="stable").argsort(axis=1)
        if plan.sharing != Sharing.SEEDS:
            labels = plan.n_classes * labels // np.count_nonzero(seen, axis=1)[:, None].clip(1)
    shares = kmeans.shares_of(labels.reshape(seen.shape), seen, plan.n_classes)
    few = (shares.sum(axis=2) < FEW_WINDOWS) * (0.25 if plan.sharing == Sharing.SEEDS else 1)
    shares += few[..., None] * (seen / seen.sum(axis=1, keepdims=True).clip(1))[:, None]

    places = windows.places.reshape(len(seen), -1)
    weights = shares.repeat(plan.width, axis=2) * (places >= 0)[:, None]
    values = _values(rows, places, plan)
    gaps = np.isnan(values)
    if plan.kind == RowKind.SYMBOLS:
        return _counted(np.where(gaps, 0, values).mT.astype(int), weights, plan.n_entries)
    if plan.kind != RowKind.GAUSSIANS:
        return weights @ np.concatenate([~gaps, np.where(gaps, 0, values)], axis=2)
    away = np.where(gaps, 0, values - windows.frames[:, :1])
    unknown = weights @ gaps * windows.frames[:, 1:2] ** 2  # A gap has its column's variance.
    if plan.diagonal:
        second = weights @ away**2 + unknown
    else:
        second = (weights[:, :, None] * away.mT[:, None]) @ away[:, None]
        second += unknown[..., None] * np.eye(plan.n_dims)
    return moments.pack(weights.sum(axis=2), weights @ away, second)


def _words(starts: np.ndarray, plan: WindowPlan, key: np.uint64) -> np.ndarray:
    return philox.words_of(key, starts[:, 2], np.arange(plan.n_windows), 0, philox.Site.WINDOW)


def _values(rows: np.ndarray, places: np.ndarray, plan: WindowPlan) -> np.ndarray:
    """NaN for whatever is missing, or is left for the first pass to refuse."""
    values = rows[places]
    symbols = plan.kind == RowKind.SYMBOLS
    valid = (values >= 0) & (values < plan.n_entries) if symbols else np.isfinite(values)
    values = values if plan.kind == RowKind.GAUSSIANS else abs(values)
    return np.where(valid & (places >= 0)[..., None], values, np.nan)


def _mean(values: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """Of those that are not NaN, or else 0."""
    known = ~np.isnan(values)
    total = np.where(known, values, 0).sum(axis, keepdims=True)
    return total / known.sum(axis, keepdims=True).clip(1)


def _counted(symbols: np.ndarray, weights: np.ndarray, n_symbols: int) -> np.ndarray:
    """The weight of each symbol in each row of `weights`, to which the symbols broadcast."""
    n_rows = weights.size // weights.shape[-1]
    bins = symbols + n_symbols * np.arange(n_rows).reshape(*weights.shape[:-1], 1)
    totals = np.bincount(bins.ravel(), weights.ravel(), n_rows * n_symbols)
    return totals.reshape(*weights.shape[:-1], n_symbols)


def _features(values: np.ndarray, plan: WindowPlan) -> np.ndarray:
    """(B, windows, features) with about equal noise in each. Gaussians' values are standardised."""
    if plan.kind == RowKind.SYMBOLS:
        symbols = np.nan_to_num(values[..., 0]).astype(int) % plan.n_features
        means = _counted(symbols, ~np.isnan(values[..., 0]), plan.n_features)
    else:
        means = _mean(values, 2)[:, :, 0]
    if plan.kind == RowKind.RATES:
        return np.sqrt(means)
    if plan.kind != RowKind.GAUSSIANS:
        return np.sqrt(means / means.sum(axis=2, keepdims=True).clip(1e-9))
    if plan.width == 1:
        return means
    spreads = np.log(_mean((values - means[:, :, None]) ** 2, 2)[:, :, 0] + 1e-4) / 2
    return np.concatenate([means, spreads], axis=2)


def _keys(
    times: np.ndarray | None, starts: np.ndarray, windows: Windows, plan: WindowPlan, key: np.uint64
) -> np.ndarray:
    places, _, features, seen = windows
    if plan.sharing == Sharing.SEEDS:
        return _words(starts, plan, key)[..., 1].astype(float)
    if plan.sharing == Sharing.STAGES:
        assert times is not None
        return times[places.max(axis=2)]
    if plan.kind == RowKind.GAUSSIANS:
        return features[..., plan.n_dims :].sum(axis=2)
    away = features - seen[:, None] @ features / seen.sum(axis=1).clip(1e-9)[:, None, None]
    return np.vecdot(away, away)
