"""A whole fit: every start of every member as one batch, in pieces, and the best of each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpustats._fitting import driver, kmeans, racing
from gpustats._fitting.acceleration import Climbs
from gpustats._fitting.racing import Field, Schedule
from gpustats._fitting.stopping import Limits, Stop
from gpustats._runtime import executor, pieces, ties
from gpustats._runtime.arrays import Array, to_host
from gpustats._runtime.progress import Progress
from gpustats._runtime.tables import largest, pick
from gpustats.mixture import _diagnosis, _race, _starts
from gpustats.mixture._columns import Floor
from gpustats.mixture._data import Data
from gpustats.mixture._em import Runs, iterate_and_unpack, spans, unpack
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._records import IterationRule, Unpacked
from gpustats.mixture._starts import Starter
from gpustats.mixture._surface import Mixtures
from gpustats.mixture.model import Model
from gpustats.mixture.results import Fit

# A name, or None for a race, leaves the order of the components to us.
Start = Model | Callable[[Starter], Runs] | str | None


class Outcome(NamedTuple):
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


def _merits(outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
    return outcome.log_likelihood, np.asarray(outcome.collapsed.any(axis=1))


class Settings(NamedTuple):
    n_init: int | None
    limits: Limits
    floor: Floor
    # Among restarts of plain EM: their scores, and which of them are a last resort.
    merits: Callable[[Outcome], tuple[np.ndarray, np.ndarray]] = _merits

    @classmethod
    def checked(
        cls, n_init: Any, max_iter: Any, tol: Any, reg_covar: Any, relative: Any
    ) -> "Settings":
        floor, limits = Floor.checked(reg_covar, relative), Limits.checked(max_iter, tol)
        return cls(racing.checked_n_init(n_init), limits, floor)

    @property
    def rule(self) -> IterationRule:
        return IterationRule(self.floor.share, self.limits.tol or 0.0, self.limits.max_iter)

    def n_steps(self, start: Start) -> int:
        """For a progress bar: the most iterations of one piece, or 0 if that says little."""
        return 0 if start is None or self.limits.tol is None else self.limits.max_iter


def fit(
    data: Data,
    layout: ParameterLayout,
    start: Start,
    settings: Settings,
    key: np.uint64,
    bar: Progress,
) -> Fit:
    """Says nothing of trouble; the result shows it."""
    data.require_rows(layout.n_components)
    data.call.backend.prepare(data.rows, not isinstance(start, Model), settings.limits.tol is None)
    if not isinstance(start, Model):
        kmeans.prepare(data.call, data.dtype)
    with np.errstate(all="ignore"):
        fitter = _Fitter(data, layout, start, settings, key, bar)
        all_spans = spans(data, layout, fitter.plan.n_starts, fitter.start_bytes)
        bar.total += settings.n_steps(start) * (len(all_spans) - 1)

        def fit_piece(span: slice) -> Outcome:
            outcome = fitter.fit(span)
            if len(all_spans) > 1 and data.call.streams:
                outcome = outcome._replace(history=to_host(outcome.history))
            return outcome

        outcomes = driver.in_pieces(
            data.each(all_spans if len(data.members) else ()), fit_piece, bar
        )
        if rest := all_spans[len(outcomes) :]:
            outcomes.append(_unfitted(rest[-1].stop - rest[0].start, layout, Stop.INTERRUPTED))
        return _assemble(data, layout, outcomes)


class _Fitter:
    def __init__(
        self,
        data: Data,
        layout: ParameterLayout,
        start: Start,
        settings: Settings,
        key: np.uint64,
        bar: Progress,
    ) -> None:
        self._data, self._layout, self._start, self._settings = data, layout, start, settings
        self._key, self._bar, self._rule = key, bar, settings.rule
        self._units = settings.floor.units(data, layout)
        self.plan, self.start_bytes = Schedule(settings.n_init or 1, 0), 0
        if start is None:
            self.plan = _race.schedule(data, layout, settings.n_init, settings.limits.max_iter)
            n_sampled = _race.race_rows(data, layout) + self.plan.rematch_rows
            self.start_bytes = 8 * (data.n_dims + 1) * n_sampled // self.plan.n_starts
        elif not isinstance(start, Model):
            self.start_bytes = _starts.scratch_bytes(data, layout)
        if settings.limits.tol is None and data.call.on_gpu:
            n_climbs = (
                self.plan.n_starts
                if start is not None
                else min(self.plan.n_starts, racing.N_FINALISTS)
            )
            n_bytes = n_climbs * Climbs.run_bytes(layout.size, layout.n_coordinates)
            self.start_bytes = max(self.start_bytes, n_bytes // self.plan.n_starts)
        if not isinstance(start, Model) or settings.limits.tol is None:
            _ = data.columns  # They show which members are unusable.

    def fit(self, span: slice) -> Outcome:
        owners, unusable = np.arange(span.start, span.stop), self._data.unusable[span]
        if not np.count_nonzero(unusable):
            return self._fit(owners)
        outcomes = [_unfitted(int(unusable.sum()), self._layout, Stop.FAILED)]
        if not unusable.all():
            found = self._fit(owners[~unusable])
            outcomes.append(found._replace(history=to_host(found.history)))
        width, places = outcomes[-1].history.shape[1], (~unusable).argsort(kind="stable").argsort()
        outcomes[0] = outcomes[0]._replace(history=pieces.widened(outcomes[0].history, width))
        return Outcome._make(array[places] for array in pieces.concatenate(outcomes))

    def _fit(self, owners: np.ndarray) -> Outcome:
        data, layout, share = self._data, self._layout, self._rule.reg_covar
        plain = self._settings.limits.tol is not None
        if self._start is not None:
            runs, at_once = self._given(owners), self.plan.n_starts
            if plain:
                return self._plain(runs, owners.repeat(at_once), at_once)
            points = data.call.fetch(runs.parameters)
            points[runs.failed] = np.nan
            field = Field(
                points.reshape(len(owners), at_once, -1), np.zeros((len(owners), at_once))
            )
        else:
            search = _race.Search(data, owners, layout, share, self._units, self._key)
            field = search.finalists(self.plan, self._bar)
            if plain:
                return self._plain(self._runs(field.points[:, 0], owners), owners, 1)
            at_once = 1 if search.on_sample or self.plan.n_heats < 2 else field.n_contenders()
        surface = Mixtures(data, layout, share, self._units, self._bar)
        points, *ascent, history = driver.finish(
            surface, field, owners, at_once, self._rule.max_iter, self._bar
        )
        runs = self._runs(points, owners)
        runs.fail(np.isnan(ascent[0]))
        found = unpack(data, runs, self._rule, self._sent_units(owners))
        return self._outcome(found, owners, *ascent, history)

    def _runs(self, points: np.ndarray, owners: np.ndarray) -> Runs:
        return Runs.packed(self._data, pick(self._data.members, owners), self._layout, points)

    def _sent_units(self, owners: np.ndarray) -> Array | None:
        return None if self._units is None else self._data.call.send(self._units[owners])

    def _given(self, owners: np.ndarray) -> Runs:
        data, start, n_init = self._data, self._start, self.plan.n_starts
        assert start is not None
        if isinstance(start, Model):
            return Runs.from_model(data, start, owners)
        members = pick(data.members, owners.repeat(n_init))
        members["identity"] += data.n_in_batch * (np.arange(len(members)) % n_init)
        starter = Starter(data, members, self._layout, self._rule.reg_covar, self._units, self._key)
        return starter.named(start) if isinstance(start, str) else start(starter)

    def _plain(self, runs: Runs, owners: np.ndarray, n_init: int) -> Outcome:
        """Plain EM from every start to its end, and the best of each `n_init`."""
        units, members = self._sent_units(owners), runs.members
        if self._bar.interrupted:
            history, found = iterate_and_unpack(
                self._data, runs, IterationRule(0.0, 0.0, 0), units, self._bar
            )
            members["stop"][~runs.failed] = Stop.INTERRUPTED
        else:
            history, found = iterate_and_unpack(self._data, runs, self._rule, units, self._bar)
        n_iter, failed = members["n_iter"].copy(), runs.failed
        value = np.where(failed, np.nan, members["log_likelihood"])
        outcome = self._outcome(found, owners, value, n_iter, members["stop"], history)
        if n_init == 1:
            return outcome
        outcome = outcome._replace(history=to_host(history))
        value, flaws = self._settings.merits(outcome)
        scores = (value / members["weight_unit"]).reshape(-1, n_init)
        best = ties.first_best(scores, flaws.reshape(-1, n_init)) + n_init * np.arange(len(scores))
        return Outcome._make(array[best] for array in outcome)

    def _outcome(self, found: Unpacked, owners: np.ndarray, *ascent: Array) -> Outcome:
        """`ascent` is the log-likelihood, n_iter, stop and history."""
        if self._start is None or isinstance(self._start, str):
            found = _in_order(self._layout, found)
        floors = self._rule.reg_covar * (1 if self._units is None else self._units[owners])
        marks = _diagnosis.diagnose(
            self._layout, found, self._data.members["n_rows"][owners], floors
        )
        return Outcome._make([*found[:3], *ascent[:3], *marks, ascent[3]])


def _in_order(layout: ParameterLayout, found: Unpacked) -> Unpacked:
    """By the means in the first column in which they differ. The others break its ties."""
    variances, spans = (
        layout.variances(layout.as_matrices(found.covariances)),
        np.ptp(found.means, axis=1),
    )
    differ, each = spans**2 > 1e-8 * variances.min(axis=1), np.arange(len(spans))
    weights = np.where(differ, 1e-9 * 0.618 ** np.arange(layout.n_dims), 0)
    weights[each, differ.argmax(axis=1)] = 1
    keys = (found.means - found.means[:, :1]) @ (weights / np.where(spans > 0, spans, 1))[..., None]
    order = each[:, None], keys[..., 0].argsort(axis=1, kind="stable")
    covariances = (
        found.covariances if layout.covariance_type == "tied" else found.covariances[order]
    )
    return Unpacked(
        found.log_weights[order], found.means[order], covariances, found.suspects[order]
    )


def _unfitted(count: int, layout: ParameterLayout, stop: int) -> Outcome:
    shapes = layout[:1], layout[:2], layout.covariance_shape, ()
    results = [np.full((count, *shape), np.nan) for shape in shapes]
    results += [np.zeros(count, np.int64), np.full(count, stop)]
    return Outcome._make(
        [*results, *_diagnosis.no_marks(count, layout), np.full((count, 1), np.nan)]
    )


def _joined(data: Data, outcomes: list[Outcome], width: int) -> Outcome:
    """A history that the user will get on the GPU is joined there."""
    if len(outcomes) == 1:
        return outcomes[0]
    call, shape, start = data.call, (len(data.members), width), 0
    history = np.full(shape, np.nan) if call.streams else call.blank(shape)
    for outcome in outcomes:
        part = outcome.history[:, :width]
        executor.store(history, np.s_[start : start + len(part), : part.shape[1]], part)
        start += len(part)
    return Outcome._make([*pieces.concatenate([outcome[:-1] for outcome in outcomes]), history])


def _assemble(data: Data, layout: ParameterLayout, outcomes: list[Outcome]) -> Fit:
    width = 1 + max(largest(outcome.n_iter) for outcome in outcomes)
    batch, whole = data.batch_shape, _joined(data, outcomes, width)
    if len(batch) != 1:
        whole = Outcome._make([array.reshape(batch + array.shape[1:]) for array in whole])
    model = Model._of(whole.log_weights, whole.means, whole.covariances, layout.covariance_type)
    converged = np.asarray(whole.stop == Stop.CONVERGED)
    total, n_iter, converged = data.call.hand_over_all(
        whole.log_likelihood, whole.n_iter, converged
    )
    history = data.call.hand_over(whole.history)
    history = history if history.shape[-1] == width else history[..., :width]
    marks = whole.empty, whole.coincident, whole.collapsed, whole.drowned
    return Fit(model, total, n_iter, converged, Stop.NAMES[whole.stop], history, *marks)
