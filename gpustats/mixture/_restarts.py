"""A whole fit: every restart of every member as one batch, in pieces, and the best of each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpustats._core import checks, pieces, ties
from gpustats._core.arrays import Array, to_host
from gpustats._core.progress import Progress
from gpustats._core.tables import largest, pick
from gpustats.mixture import _diagnosis, _start
from gpustats.mixture._data import Data
from gpustats.mixture._em import Runs, iterate_and_unpack
from gpustats.mixture._layout import Layout
from gpustats.mixture._records import Rule, Stop
from gpustats.mixture._start import Starter
from gpustats.mixture.model import Model
from gpustats.mixture.results import Fit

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
    """Of some members. All but the history, which has room to spare, is on the host."""

    log_weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray
    log_likelihood: np.ndarray
    n_iter: np.ndarray
    stop: np.ndarray
    empty: np.ndarray
    coincident: np.ndarray
    collapsed: np.ndarray
    drowned: np.ndarray
    history: np.ndarray


def spans(data: Data, layout: Layout, n_init: int = 1, start_bytes: int = 0) -> list[slice]:
    """The pieces of the batch."""
    run_bytes = data.call.backend.run_bytes(data.rows, layout, data.longest) + start_bytes
    return data.spans(n_init * run_bytes)


def floor_variances(data: Data, sources: np.ndarray | slice, relative: bool) -> Array | None:
    return data.call.send(data.columns[1][sources]) if relative else None


def fit(
    data: Data, layout: Layout, start: Start, settings: Settings, key: np.uint64, bar: Progress
) -> Fit:
    """Says nothing of trouble; the result shows it."""
    data.require_rows(layout.n_components)
    start_bytes = 0 if isinstance(start, Model) else _start.scratch_bytes(data, layout)
    data.call.backend.prepare(data.rows, drawing=start_bytes > 0)
    all_spans = spans(data, layout, settings.n_init, start_bytes)
    bar.total += settings.rule.max_iter * (len(all_spans) - 1)
    outcomes: list[_Outcome] = []
    with np.errstate(all="ignore"):
        try:
            for span in data.each(all_spans if len(data.members) else ()):
                outcome = _fit_piece(data, span, layout, start, settings, key, bar)
                if len(all_spans) > 1 and data.call.streams:
                    outcome = outcome._replace(history=to_host(outcome.history))
                outcomes.append(outcome)
                if bar.interrupted:
                    break
        except KeyboardInterrupt:
            if not outcomes:  # There is no model to hand back.
                raise
            bar.interrupted = True
        if rest := all_spans[len(outcomes) :]:
            outcomes.append(_never_started(rest[-1].stop - rest[0].start, layout))
        return _assemble(data, layout, outcomes)


def _fit_piece(
    data: Data,
    span: slice,
    layout: Layout,
    start: Start,
    settings: Settings,
    key: np.uint64,
    bar: Progress,
) -> _Outcome:
    n_init, rule, relative, by_lower_bound = settings
    sources = np.arange(span.start, span.stop).repeat(n_init)
    variances = floor_variances(data, sources, relative)
    if isinstance(start, Model):
        runs = Runs.from_model(data, start, span)
    else:
        data.survey()
        members = pick(data.members, sources)
        members["identity"] += len(data.members) * (np.arange(len(members)) % n_init)
        runs = start(Starter(data, members, layout, rule.reg_covar, variances, key))
    history, found = iterate_and_unpack(data, runs, rule, variances, bar)

    members = runs.members
    floors = rule.reg_covar * (data.columns[1][sources] if relative else 1)
    marks = _diagnosis.diagnose(layout, found, members["n_rows"], floors)
    n_iter, stop, failed = members["n_iter"], members["stop"], runs.failed
    log_likelihood = np.where(failed, np.nan, members["log_likelihood"])
    outcome = _Outcome._make([*found[:3], log_likelihood, n_iter.copy(), stop, *marks, history])
    if n_init > 1:
        history = to_host(history)
        scores, flaws = log_likelihood / members["weight_unit"], marks.collapsed.any(axis=1)
        if by_lower_bound:
            bounds = history[np.arange(len(members)), np.maximum(n_iter - 1, 0)]
            scores, flaws = bounds / members["weight_unit"], failed
        best = ties.first_best(scores.reshape(-1, n_init), flaws.reshape(-1, n_init))
        best += n_init * np.arange(len(best))
        outcome = _Outcome._make(array[best] for array in outcome._replace(history=history))
    return outcome


def _never_started(count: int, layout: Layout) -> _Outcome:
    shapes = layout[:1], layout[:2], layout.covariance_shape, ()
    results = [np.full((count, *shape), np.nan) for shape in shapes]
    results += [np.zeros(count, np.int64), np.full(count, Stop.INTERRUPTED)]
    return _Outcome._make(
        [*results, *_diagnosis.no_marks(count, layout), np.full((count, 1), np.nan)]
    )


def _joined(data: Data, outcomes: list[_Outcome], width: int) -> _Outcome:
    """A history that the user will get on the GPU is joined there."""
    if len(outcomes) == 1:
        return outcomes[0]
    call, shape, start = data.call, (len(data.members), width), 0
    history = np.full(shape, np.nan) if call.streams else call.blank(shape)
    for outcome in outcomes:
        part = outcome.history[:, :width]
        call.store(history, np.s_[start : start + len(part), : part.shape[1]], part)
        start += len(part)
    return _Outcome._make([*pieces.concatenate([outcome[:-1] for outcome in outcomes]), history])


def _assemble(data: Data, layout: Layout, outcomes: list[_Outcome]) -> Fit:
    width = 1 + max(largest(outcome.n_iter) for outcome in outcomes)
    batch, whole = data.batch_shape, _joined(data, outcomes, width)
    if len(batch) != 1:
        whole = _Outcome._make([array.reshape(batch + array.shape[1:]) for array in whole])
    model = Model._of(whole.log_weights, whole.means, whole.covariances, layout.covariance_type)
    converged = np.asarray(whole.stop == Stop.CONVERGED)
    total, n_iter, converged = data.call.hand_over_all(
        whole.log_likelihood, whole.n_iter, converged
    )
    history = data.call.hand_over(whole.history)
    history = history if history.shape[-1] == width else history[..., :width]
    marks = whole.empty, whole.coincident, whole.collapsed, whole.drowned
    return Fit(model, total, n_iter, converged, Stop.NAMES[whole.stop], history, *marks)
