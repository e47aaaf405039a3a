"""The E-step, and scoring. All of it is in float64."""

import math
from collections.abc import Iterator

import numpy as np

from gpustats._fitting.stopping import Stop
from gpustats._runtime import philox
from gpustats.distributions._gaussian import moments
from gpustats.distributions._gaussian.densities import Correlated, Spherical, Tied, Uncorrelated
from gpustats.mixture._layout import Components, ParameterLayout
from gpustats.mixture._records import (
    TIED_LOG_JOINTS,
    Assignment,
    Group,
    Mode,
    PrecisionPath,
    Rows,
    State,
    Statistics,
    Worst,
)
from gpustats.mixture._reference.rows import Window, windows

# Shorter windows would spend their time on the model, not on the rows.
_LEAST_WINDOW = 256


def fastest(rows: Rows, layout: ParameterLayout, scoring: bool) -> int:
    """The fastest precision path that this back end has for EM, or for scoring."""
    return PrecisionPath.EXACT


def prepare(rows: Rows, drawing: bool, accelerating: bool) -> None:
    """Hears that a fit is coming, and whether it draws a start. A GPU begins to compile."""


def run_bytes(rows: Rows, layout: ParameterLayout, longest: int) -> int:
    """The memory that one member needs."""
    model_bytes = 48 * (layout.size + math.prod(layout.sums_shape))
    return model_bytes + min(longest, _LEAST_WINDOW) * _row_bytes(rows, layout)


def _row_bytes(rows: Rows, layout: ParameterLayout, tied: bool = False) -> int:
    n_components, n_dims = layout[:2]
    if layout.diagonal:  # Its features are read three times, so they get room in a nearer cache.
        return 32 * n_components + 192 * n_dims
    if tied:
        return 32 * (n_components + n_dims + 1)
    return 16 * n_components * (n_dims + 1) * (3 + rows.most_missing)


def density_of(
    layout: ParameterLayout, parts: Components, gaps: bool
) -> Correlated | Spherical | Tied | Uncorrelated:
    centre = (np.exp(parts.log_weights)[:, None] @ parts.means)[:, 0]
    # A spherical fit may start from covariances that are only diagonal.
    if layout.diagonal and layout.pooled and not gaps and not np.diff(parts.whiteners).any():
        spherical = Spherical(parts.means, parts.whiteners[..., :1], centre)
        if spherical.in_reach:
            return spherical
    if layout.diagonal:
        return Uncorrelated(parts.means, parts.whiteners, centre, gaps)
    if layout.pooled and not gaps and (tied := Tied(parts.means, parts.whiteners, centre)).in_reach:
        return tied
    return Correlated(parts.means, parts.factors, parts.whiteners, centre, gaps)


class _Pass:
    """A group's rows under its mixtures."""

    def __init__(
        self, rows: Rows, group: Group, layout: ParameterLayout, parameters: np.ndarray
    ) -> None:
        parts, gaps = (
            layout.split(parameters[group.members["slot"]]),
            group.path == PrecisionPath.GAPS,
        )
        self.offsets = (parts.offsets + parts.shift)[..., None]
        self.density = density_of(layout, parts, gaps)
        row_bytes = _row_bytes(rows, layout, isinstance(self.density, Tied))
        least = _LEAST_WINDOW // (1 + rows.most_missing * (not layout.diagonal)) + 1
        self.windows: Iterator[Window] = windows(rows, group, row_bytes, least)

    def weigh(self, x: np.ndarray, hard: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Log densities (B, W), responsibilities (B, K, W) before division, and their sums."""
        table = self.density.distances(x)
        table *= -0.5
        table += self.offsets
        peaks = np.maximum(table.max(axis=1), -np.finfo(float).max)
        table -= peaks[:, None]
        if hard:
            table = (table >= -TIED_LOG_JOINTS).astype(float)
            totals = table.sum(axis=1)
            return np.where(totals > 0, peaks, np.nan), table, totals
        totals = np.exp(table, out=table).sum(axis=1)
        return peaks + np.log(totals), table, totals


def accumulate(
    rows: Rows, group: Group, layout: ParameterLayout, state: State, mode: int
) -> Statistics:
    """The statistics of the group's rows. Members that have all stopped get no moments."""
    over = _Pass(rows, group, layout, state.parameters)
    running = (group.members["stop"] == Stop.RUNNING).any()
    sums = np.zeros((len(group.members), *layout.sums_shape))
    totals_of_moments: list[np.ndarray] = []
    for window in over.windows:
        counts = window.weights > 0
        x = window.x if counts.all() else np.where(counts[..., None], window.x, 0)
        log_density, shares, totals = over.weigh(x, hard=mode != Mode.SOFT)
        if state.assignment is not None:
            shares = _assigned(state.assignment, group, window, layout.n_components)
            totals = np.maximum(shares.sum(axis=1), 1e-300)
        sums[:, 0, 0] += np.vecdot(window.weights, np.where(counts, log_density, 0))
        if running:
            shares *= (window.weights / totals)[:, None]
            found = [shares.sum(axis=2), *over.density.moments(shares)]
            for new, before in zip(found, totals_of_moments, strict=False):
                new += before
            totals_of_moments = found
    if running:
        sums[..., 1:] = moments.pack(*totals_of_moments)
    return Statistics(sums)


def _assigned(assignment: Assignment, group: Group, window: Window, count: int) -> np.ndarray:
    components = np.arange(count)[:, None]
    if assignment.labels is not None:
        return (assignment.labels[window.entries][:, None] == components).astype(float)
    counter = window.numbers, components, philox.Site.SHARE
    return philox.uniform(
        philox.words_of(assignment.key, group.members["identity"], *counter)[..., 0]
    )


def score(
    rows: Rows,
    group: Group,
    layout: ParameterLayout,
    parameters: np.ndarray,
    wanted: str,
    out: np.ndarray,
) -> np.ndarray:
    """Writes what is `wanted` at the members' entries. Returns which had a doubtful row."""
    over, doubtful = _Pass(rows, group, layout, parameters), np.zeros(len(group.members), bool)
    for window in over.windows:
        values, shares, totals = over.weigh(window.x)
        doubtful |= ~np.isfinite(values).all(axis=1)
        if wanted == "labels":
            values = np.where(totals > 0, shares.argmax(axis=1), -1)
        elif wanted == "responsibilities":
            values = (shares / totals[:, None]).mT
        elif wanted == "filled":
            expected = over.density.expected_rows(shares / totals[:, None])
            values = np.where(np.isnan(window.x), expected, window.x)
        out[window.entries[window.exists]] = values[window.exists]
    return doubtful


def worst_rows(
    rows: Rows,
    group: Group,
    layout: ParameterLayout,
    parameters: np.ndarray,
    blanks: np.ndarray,
    size: int,
) -> Worst:
    """Row n of a data set runs for place n % size, and the first of the most surprising wins.

    A missing entry adds its column's surprise in `blanks` (B, D).
    """
    over, count = _Pass(rows, group, layout, parameters), len(group.members)
    surprises = np.full((count, -(-group.longest // size) * size), -np.inf, np.float32)
    for window in over.windows:
        values = -over.weigh(window.x)[0]
        if group.path == PrecisionPath.GAPS:
            values += (np.isnan(window.x) @ blanks[..., None])[..., 0]
        values = np.fmin(values, np.finfo(np.float32).max)
        surprises[:, window.numbers - rows.first_number] = np.where(
            window.weights > 0, values, -np.inf
        )
    by_place = surprises.reshape(count, -1, size)
    return Worst.of(rows, group, by_place.max(axis=1), by_place.argmax(axis=1))
