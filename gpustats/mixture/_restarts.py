"""A whole fit: every restart of every member as one batch, in pieces, and the best of each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpustats._core import checks, pieces
from gpustats._core.arrays import Array
from gpustats._core.progress import Progress
from gpustats.mixture import _diagnosis, _start
from gpustats.mixture._data import Data
from gpustats.mixture._em import Runs, iterate
from gpustats.mixture._layout import Components, Layout
from gpustats.mixture._records import Rule, Stop
from gpustats.mixture._start import Starter
from gpustats.mixture.model import Model
from gpustats.mixture.results import Fit

_REASONS = np.array([stop.name.lower() for stop in Stop])

Start = Model | Callable[[Starter], Runs]


class Settings(NamedTuple):
    n_init: int
    rule: Rule
    relative: bool
    # scikit-learn's choice among restarts: by the likelihood before the last update alone.
    by_lower_bound: bool = False

    @classmethod
    def checked(
        cls, n_init: Any, max_iter: Any, tol: Any, reg_covar: Any, relative: Any
    ) -> "Settings":
        rule = Rule(
            checks.as_number(reg_covar, "reg_covar", 0),
            checks.as_number(tol, "tol", 0),
            checks.as_integer(max_iter, "max_iter", 0, 2**62),
        )
        return cls(checks.as_integer(n_init, "n_init", 1), rule, bool(relative))


class _Outcome(NamedTuple):
    """Of some members, on the host."""

    log_weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray
    log_likelihood: np.ndarray
    n_iter: np.ndarray
    stop: np.ndarray
    empty: np.ndarray
    coincident: np.ndarray
    collapsed: np.ndarray
    history: np.ndarray


def spans(data: Data, layout: Layout, n_init: int = 1, start_bytes: int = 0) -> list[slice]:
    """The pieces of the batch."""
    longest = int(data.members["n_rows"].max(initial=0))
    run_bytes = data.call.backend.run_bytes(data.rows, layout, longest) + start_bytes
    return list(data.call.spans(len(data.members), n_init * run_bytes))


def floor_variances(data: Data, sources: np.ndarray | slice, relative: bool) -> Array | None:
    return data.call.put(data.columns[1][sources]) if relative else None


def fit(
    data: Data, layout: Layout, start: Start, settings: Settings, key: np.uint64, bar: Progress
) -> Fit:
    """Says nothing of trouble; the result shows it."""
    data.require_rows(layout.n_components)
    start_bytes = 0 if isinstance(start, Model) else _start.scratch_bytes(data, layout)
    all_spans = spans(data, layout, settings.n_init, start_bytes)
    bar.total += settings.rule.max_iter * (len(all_spans) - 1)
    outcomes: list[_Outcome] = []
    interrupted = False
    with np.errstate(all="ignore"):
        for span in all_spans:
            if not interrupted and span.stop > span.start:
                try:
                    outcome, interrupted = _fit_piece(data, span, layout, start, settings, key, bar)
                    outcomes.append(outcome)
                    continue
                except KeyboardInterrupt:
                    if not outcomes:  # There is no model to hand back.
                        raise
                    interrupted = True
            outcomes.append(_never_started(span.stop - span.start, layout))
        return _assemble(data, layout, outcomes)


def _fit_piece(
    data: Data,
    span: slice,
    layout: Layout,
    start: Start,
    settings: Settings,
    key: np.uint64,
    bar: Progress,
) -> tuple[_Outcome, bool]:
    """Also returns whether it was interrupted."""
    call, (n_init, rule, relative, by_lower_bound) = data.call, settings
    sources = np.arange(span.start, span.stop).repeat(n_init)
    variances = floor_variances(data, sources, relative)
    if isinstance(start, Model):
        runs = Runs.from_model(data, start, span)
    else:
        data.survey()
        members = data.members[sources]
        members["identity"] += len(data.members) * (np.arange(len(members)) % n_init)
        runs = start(Starter(data, members, layout, rule.reg_covar, variances, key))
    history = call.fetch(iterate(data, runs, rule, variances=variances, bar=bar))

    members, parts = runs.members, fetch_components(data, runs)
    floors = rule.reg_covar * (data.columns[1][sources] if relative else 1)
    empty = _diagnosis.empty(parts, data.n_counted[sources])
    collapsed = _diagnosis.collapsed(layout, parts, floors) & ~empty
    log_likelihood = np.where(runs.failed, np.nan, members["log_likelihood"])
    best: np.ndarray | slice = slice(None)
    if n_init > 1:
        keys: tuple[np.ndarray, ...] = -log_likelihood, collapsed.any(axis=1), runs.failed
        if by_lower_bound:
            bounds = history[np.arange(len(members)), np.maximum(members["n_iter"] - 1, 0)]
            keys = -bounds, runs.failed
        best = np.lexsort([key.reshape(-1, n_init) for key in keys])[:, 0]
        best += n_init * np.arange(len(best))
        parts = Components._make(array[best] for array in parts)
    n_iter, stop = members["n_iter"][best], members["stop"][best]
    recorded = n_iter + (stop != Stop.FAILED)
    history = history[best, : n_iter.max() + 1]
    outcome = _Outcome(
        *(array.copy() for array in (*parts[:2], layout.as_covariances(parts.covariances))),
        *(log_likelihood[best], n_iter, stop, empty[best]),
        _diagnosis.coincident(layout, parts) & ~empty[best],
        collapsed[best],
        np.where(np.arange(history.shape[1]) < recorded[:, None], history, np.nan),
    )
    return outcome, bool((members["stop"] == Stop.INTERRUPTED).any())


def fetch_components(data: Data, runs: Runs) -> Components:
    """NaN for the members that failed."""
    parameters = data.call.fetch(runs.parameters)
    parameters[runs.failed] = np.nan
    return runs.layout.split(parameters)


def _never_started(count: int, layout: Layout) -> _Outcome:
    shapes = layout[:1], layout[:2], layout.covariance_shape, ()
    return _Outcome(
        *(np.full((count, *shape), np.nan) for shape in shapes),
        *(np.zeros(count, np.int64), np.full(count, Stop.INTERRUPTED)),
        *np.zeros((3, count, layout.n_components), bool),
        np.full((count, 1), np.nan),
    )


def _assemble(data: Data, layout: Layout, outcomes: list[_Outcome]) -> Fit:
    width = max(outcome.history.shape[1] for outcome in outcomes)
    for i, outcome in enumerate(outcomes):
        if missing := width - outcome.history.shape[1]:
            padded = np.pad(outcome.history, [(0, 0), (0, missing)], constant_values=np.nan)
            outcomes[i] = outcome._replace(history=padded)
    call, batch, flat = data.call, data.batch_shape, pieces.concatenate(outcomes)
    whole = _Outcome._make(array.reshape(batch + array.shape[1:]) for array in flat)
    results = whole.log_likelihood, whole.n_iter, whole.stop == Stop.CONVERGED
    return Fit(
        Model._of(*whole[:3], layout.covariance_type),
        *map(call.hand_over, results),
        *(_REASONS[whole.stop], whole.history, whole.empty, whole.coincident, whole.collapsed),
    )
